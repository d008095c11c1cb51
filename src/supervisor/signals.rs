//! Signals sent to the supervisor: `SIGTERM` asks for a checkpoint and a stop, and the rest are the job's.

use super::{Event, Watch};
use anyhow::Result;
use libc::*;
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use std::sync::atomic::Ordering::Relaxed;

/// Faults are the supervisor's own. It also ignores `SIGPIPE`, and holds back `SIGXFSZ` for good.
const OWN: [i32; 9] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGCHLD, SIGPIPE, SIGXFSZ, SIGTTIN, SIGTTOU];

fn set_of(signals: impl Iterator<Item = i32>) -> SigSet {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: the set is initialised, and libc refuses a number that is not a signal's.
    unsafe {
        signals.for_each(|signal| _ = sigaddset(&mut set, signal));
        SigSet::from_sigset_t_unchecked(set)
    }
}

fn relayed() -> impl Iterator<Item = i32> {
    (1..=SIGRTMAX()).filter(|signal| !OWN.contains(signal))
}

/// Until the job runs, signals wait for it. Those of the keyboard still act at once, and end a restart.
pub fn hold_signals() -> Result<()> {
    Ok(set_of(relayed().filter(|signal| ![SIGINT, SIGQUIT, SIGTSTP].contains(signal)).chain([SIGXFSZ]))
        .thread_block()?)
}

pub fn hold_all() -> Result<()> {
    Ok(set_of(relayed()).thread_block()?)
}

pub fn relay(watch: &Watch) {
    let wanted = set_of(relayed());
    loop {
        // SAFETY: the details are plain integers, which the call fills in.
        let (signal, sender) = unsafe {
            let mut info: siginfo_t = std::mem::zeroed();
            (sigwaitinfo(wanted.as_ref(), &mut info), Pid::from_raw(info.si_pid()))
        };
        match signal {
            ..=0 => {}
            // A job that signals its own process group, as `kill 0` does, is not asking for a checkpoint.
            _ if [SIGTERM, watch.job.preload.settings.warning as i32].contains(&signal) && !watch.job.has(sender) => {
                if watch.terminating.fetch_max(signal, Relaxed) < signal {
                    _ = watch.events.send(Event::Terminate);
                }
            }
            _ => watch.forward(signal),
        }
        if signal == SIGTSTP {
            stop_like_the_job();
        }
    }
}

/// The shell takes the job for stopped only when its own child is. The signal is the same, so that it is ignored in
/// the same cases.
fn stop_like_the_job() {
    let stop = SigSet::from(nix::sys::signal::SIGTSTP);
    _ = nix::sys::signal::raise(nix::sys::signal::SIGTSTP)
        .and_then(|()| stop.thread_unblock())
        .and_then(|()| stop.thread_block());
}
