//! The keeper: a small process between the supervisor and the job.
//!
//! It is the parent of the job's top process and of its orphans, so the job is exactly its descendants. If the
//! supervisor is killed it ends the job: a job that ran on unwatched would change files unrecorded, beside its own restart.

use crate::fork::{close_all_but, rename};
use anyhow::{Context, Result};
use ckpt_core::listener::Listener;
use ckpt_core::sys;
use ckpt_core::{agent::Preload, proc};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::unistd::{Pid, getpgid};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

/// How long after the supervisor's copy of a signal the keeper's may come, when both were sent it.
const ECHO: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 20_000_000 };

#[derive(Clone, Copy)]
pub enum Order {
    /// Sends the top process a signal, unless the keeper has had it too: then it went to the whole job.
    Forward(i32),
    /// The job has ended. Whatever it has left running is left alone.
    Leave,
}

/// The supervisor's end of the link. Dropping it ends the job.
pub struct Keeper(OwnedFd);

/// The keeper's end.
pub struct Link(OwnedFd);

pub fn link() -> Result<(Keeper, Link)> {
    let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
        .context("cannot make a socket")?;
    Ok((Keeper(ours), Link(theirs)))
}

impl Keeper {
    pub fn order(&self, order: Order) {
        _ = sys::send(&self.0, &[if let Order::Forward(signal) = order { signal as u8 } else { 0 }], &[], 0);
    }

    /// Waits for the top process to end. Gives nothing if the keeper has gone first.
    pub fn wait(&self) -> Option<ExitStatus> {
        let mut status = [0; 4];
        (sys::receive(&self.0, &mut status, 0).ok()?.0 == status.len())
            .then(|| ExitStatus::from_raw(i32::from_ne_bytes(status)))
    }
}

/// Kills and collects every descendant of this process, which must be a subreaper.
pub fn end_descendants() {
    loop {
        let alive = proc::descendants(Pid::this());
        // Stopping them first keeps any from acting on another's death.
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            alive.iter().for_each(|process| _ = kill(*process, signal));
        }
        while reap(libc::WNOHANG).is_some() {}
        if proc::children(Pid::this()).is_empty() {
            return;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub fn reap(flags: i32) -> Option<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: there is room for the status.
    let process = unsafe { libc::waitpid(-1, &mut status, flags) };
    (process > 0).then(|| (Pid::from_raw(process), status))
}

impl Link {
    /// Becomes the keeper. It must do so before it has children, with every signal blocked.
    pub fn adopt(&self) -> Result<()> {
        rename(c"ckpt-keeper");
        Ok(nix::sys::prctl::set_child_subreaper(true)?)
    }

    /// Holds the agent's file for as long as any process may preload it, and the socket for notices until the job ends.
    pub fn keep(self, top: Pid, preload: &Preload, notices: &Listener) -> Result<()> {
        let (link, agent) = (self.0.as_raw_fd(), preload.file().as_raw_fd());
        close_all_but(&[link, agent, notices.as_fd().as_raw_fd()]);
        std::env::set_current_dir("/")?;
        let children = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_NONBLOCK)?;
        let mut running = true;
        loop {
            _ = children.read_signal();
            while let Some((_, status)) =
                std::iter::from_fn(|| reap(libc::WNOHANG)).find(|(process, _)| running && *process == top)
            {
                running = false;
                _ = sys::send(&self.0, &status.to_ne_bytes(), &[], 0);
            }
            _ = poll(
                &mut [self.0.as_fd(), children.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
                PollTimeout::NONE,
            );
            let mut order = [0];
            match sys::receive(&self.0, &mut order, libc::MSG_DONTWAIT) {
                Err(nix::Error::EAGAIN) => {}
                Ok((1, _)) if order != [0] => forward(order[0].into(), Some(top).filter(|_| running)),
                Ok((1, _)) => {
                    close_all_but(&[agent]);
                    while reap(0).is_some() {}
                    sys::exit_now(0);
                }
                _ => {
                    end_descendants();
                    sys::exit_now(0);
                }
            }
        }
    }
}

fn forward(signal: i32, top: Option<Pid>) {
    // SAFETY: the set is 8 bytes long, and the rest are integers.
    unsafe {
        let echoed = libc::syscall(libc::SYS_rt_sigtimedwait, &(1u64 << (signal - 1)), 0, &ECHO, 8) > 0;
        if let Some(top) = top.filter(|top| !echoed || getpgid(Some(*top)) != getpgid(None)) {
            libc::kill(top.as_raw(), signal);
        }
    }
}
