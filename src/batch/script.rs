//! The batch script that ckpt is a line of.
//!
//! A scheduler signals all of a job's processes, and kills the rest as soon as the script has died. So a guard traces the
//! script's shell, and holds that signal back for as long as the job's own processes do. It can also end the script with
//! any status, before its next line.

use anyhow::Result;
use ckpt_abi::notice::{Notice, TERMINATE};
use ckpt_core::listener::Listener;
use ckpt_core::proc::{self, Fields};
use ckpt_core::sys;
use ckpt_policy::scheduler::Allocation;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::ptrace;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::unistd::Pid;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::time::Duration;
use zerocopy::IntoBytes;

const GUARD: &std::ffi::CStr = c"ckpt-guard";
/// These have the job's variables, and some run as its user.
const DAEMONS: [&str; 5] = ["slurmstepd", "sge_shepherd", "pbs_mom", "sbatchd", "res"];
/// In milliseconds. A shell has one tracer at a time, and another line's may still be there.
const RETRIES: [u16; 2] = [2, 500];
/// How long another line's guard is given to end the script.
const COURTESY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Script {
    /// This process's ancestors within the scheduler's job, the nearest first. None if it has been run by `exec`.
    shells: Vec<Pid>,
    guard: OnceLock<OwnedFd>,
}

fn has_signal(process: Pid, mask: &str, signal: i32) -> bool {
    Fields::read(process, "status")
        .and_then(|status| status.radix(mask, 16))
        .is_ok_and(|mask| mask >> (signal - 1) & 1 != 0)
}

fn survives(process: Pid, signal: i32) -> bool {
    has_signal(process, "SigCgt", signal) || has_signal(process, "SigIgn", signal)
}

impl Script {
    /// The job's processes are those that have started with the same value of this variable.
    pub fn find(variable: &str) -> Self {
        let entry = [variable.as_bytes(), std::env::var_os(variable).unwrap_or_default().as_bytes()].join(&b'=');
        let is_in_job = |process: &Pid| {
            proc::stat(*process).is_ok_and(|stat| !DAEMONS.contains(&&*stat.comm))
                && proc::read(*process, "environ")
                    .is_ok_and(|entries| entries.split(|byte| *byte == 0).any(|other| other == entry))
        };
        Self { shells: proc::ancestors(Pid::this()).take_while(is_in_job).collect(), guard: OnceLock::new() }
    }

    pub fn top(&self) -> Option<Pid> {
        self.shells.last().copied()
    }

    /// `notices` is the token of the supervisor's socket. The caller has one thread.
    pub fn guard(&self, notices: u64) -> Result<()> {
        let Some((top, inner)) = self.shells.split_last() else { return Ok(()) };
        let (ours, link) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        let guard = Guard { top: *top, supervisor: Pid::this(), notices, warning: super::warning(), link, held: None };
        _ = self.guard.set(ours);
        ckpt_restart::detach(GUARD, guard.link.as_raw_fd(), || _ = guard.run(inner))
    }

    /// Whether this process is the script, or some line's guard has it.
    pub fn can_be_ended(&self) -> bool {
        let tracer =
            |top: &Pid| proc::stat(Pid::from_raw(Fields::read(*top, "status").ok()?.number("TracerPid").ok()?)).ok();
        self.shells
            .last()
            .is_none_or(|top| tracer(top).is_some_and(|tracer| tracer.comm.as_bytes() == GUARD.to_bytes()))
    }

    pub fn is_exposed(&self) -> bool {
        !self.can_be_ended() && self.shells.last().is_some_and(|top| !survives(*top, libc::SIGTERM))
    }

    pub fn has_more_lines(&self, allocation: &Allocation) -> bool {
        !self.shells.is_empty() || allocation.is_task
    }

    pub fn end(&self, status: u8) {
        let Some(top) = self.shells.last() else { return };
        // A line that fails before its job runs has no guard yet, and no thread either.
        _ = self.guard.get().is_none().then(|| self.guard(0));
        _ = self
            .guard
            .get()
            .map(|guard| sys::send(guard, &[status], &[], 0).and_then(|_| sys::receive(guard, &mut [0], 0)));
        let (began, lives) = (std::time::Instant::now(), || proc::stat(*top).is_ok_and(|stat| stat.state != 'Z'));
        while lives() && self.can_be_ended() && began.elapsed() < COURTESY {
            std::thread::sleep(Duration::from_millis(10));
        }
        // From the top, so that none runs on after its child.
        self.shells
            .iter()
            .rev()
            .filter(|shell| is_ancestor(**shell))
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|shell| _ = kill(*shell, Signal::SIGKILL));
    }
}

/// The id of one that has ended may be another's by now.
fn is_ancestor(process: Pid) -> bool {
    proc::ancestors(Pid::this()).any(|ancestor| ancestor == process)
}

struct Guard {
    top: Pid,
    supervisor: Pid,
    notices: u64,
    warning: i32,
    /// A byte on it is the status to end the script with.
    link: OwnedFd,
    /// The signal at which the shell is stopped, until the supervisor closes the socket.
    held: Option<(i32, OwnedFd)>,
}

impl Guard {
    /// The library's calls take no real-time signals.
    fn resume(&self, request: libc::c_uint, signal: i32) {
        // SAFETY: these requests take only integers.
        unsafe { libc::ptrace(request, self.top.as_raw(), 0, signal as libc::c_long) };
    }

    fn run(mut self, inner: &[Pid]) -> Result<()> {
        let stops = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_NONBLOCK)?;
        let (mut has_seized, mut pause) = (false, RETRIES[0]);
        loop {
            has_seized = has_seized || ptrace::seize(self.top, ptrace::Options::empty()).is_ok();
            let sources = [self.link.as_fd(), stops.as_fd()]
                .into_iter()
                .chain(self.held.iter().map(|(_, socket)| socket.as_fd()));
            let mut sources: Vec<PollFd> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            _ = poll(&mut sources, if has_seized { PollTimeout::NONE } else { pause.into() });
            let [has_order, _, is_released] =
                [0, 1, 2].map(|index| sources.get(index).and_then(PollFd::any) == Some(true));
            pause = (2 * pause).min(RETRIES[1]);
            if has_order {
                let mut status = [0];
                match sys::receive(&self.link, &mut status, 0) {
                    Ok((1, _)) if has_seized || ptrace::seize(self.top, ptrace::Options::empty()).is_ok() => {
                        self.end(inner, status[0])?
                    }
                    _ => _ = self.held.take().map(|(signal, _)| self.resume(libc::PTRACE_DETACH, signal)),
                }
                return Ok(());
            }
            _ = self.held.take_if(|_| is_released).map(|(signal, _)| self.resume(libc::PTRACE_CONT, signal));
            _ = stops.read_signal();
            while let Some((_, status)) = ckpt_restart::reap(libc::WNOHANG | libc::__WALL) {
                match (status >> 16, libc::WSTOPSIG(status)) {
                    _ if !libc::WIFSTOPPED(status) => return Ok(()),
                    (0, signal) => self.pass_on(signal),
                    (_, libc::SIGTRAP) => self.resume(libc::PTRACE_CONT, 0),
                    _ => self.resume(libc::PTRACE_LISTEN, 0),
                }
            }
        }
    }

    fn pass_on(&mut self, signal: i32) {
        let socket = [libc::SIGTERM, self.warning].contains(&signal).then(|| Listener::connect(self.notices)).flatten();
        let Some(socket) = socket else { return self.resume(libc::PTRACE_CONT, signal) };
        // The job would not outlive its script, even if the signal is for that alone.
        _ = (!survives(self.top, signal)).then(|| kill(self.supervisor, Signal::SIGTERM));
        _ = sys::send(&socket, Notice { kind: TERMINATE, detail: 0, directories: [0; 2] }.as_bytes(), &[], 0);
        self.held = Some((signal, socket));
    }

    fn end(&self, inner: &[Pid], status: u8) -> Result<()> {
        let has_stopped = || ckpt_restart::reap(libc::__WALL).is_some_and(|(_, status)| libc::WIFSTOPPED(status));
        if self.held.is_some() || ptrace::interrupt(self.top).is_ok() && has_stopped() {
            let family = proc::descendants(self.top);
            inner
                .iter()
                .rev()
                .filter(|shell| family.contains(shell))
                .for_each(|shell| _ = kill(*shell, Signal::SIGKILL));
            ckpt_core::arch::force_exit(self.top, status)?;
            self.resume(libc::PTRACE_CONT, 0);
            while has_stopped() {
                self.resume(libc::PTRACE_CONT, 0);
            }
        }
        Ok(())
    }
}
