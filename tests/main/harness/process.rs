//! A command running in a session of its own, which ends, with all that it has started, when it is dropped.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, setsid};
use serde_json::Value;

use super::comes_true;
use super::family::Family;

/// What has come through a pipe or a terminal so far.
pub(super) struct Capture {
    source: File,
    bytes: Vec<u8>,
}

impl Capture {
    pub(super) fn new(source: impl Into<OwnedFd>) -> Self {
        let source = File::from(source.into());
        fcntl(&source, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        Self { source, bytes: Vec::new() }
    }

    pub(super) fn text(&mut self) -> String {
        // The error that ends this says only that no more has come yet.
        let _ = self.source.read_to_end(&mut self.bytes);
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

pub struct Process {
    line: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
    reaped: bool,
}

/// Sheds what the tests themselves inherited: a process group, ignored signals and stray descriptors.
fn start_afresh() -> std::io::Result<()> {
    setsid()?;
    // Nothing is dropped when the tests are interrupted.
    set_pdeathsig(Signal::SIGKILL)?;
    for number in 1..32 {
        // SAFETY: the default action runs no code of this program.
        unsafe { libc::signal(number, libc::SIG_DFL) };
    }
    // SAFETY: the call takes no pointer, and closes nothing before exec.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Ok(())
}

impl Process {
    /// All three standard streams are pipes. `line` is what failures call the command.
    pub(super) fn start(command: &mut Command, line: &str) -> Self {
        // SAFETY: `start_afresh` makes only system calls, which are safe between fork and exec.
        unsafe { command.pre_exec(start_afresh) };
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, stderr) = (Capture::new(child.stdout.take().unwrap()), Capture::new(child.stderr.take().unwrap()));
        Self { line: line.into(), child, stdout, stderr, reaped: false }
    }

    pub fn pid(&self) -> Pid {
        assert!(!self.reaped, "`{}` is gone, and its id may be another's", self.line);
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn signal_group(&self, signal: Signal) {
        killpg(self.pid(), signal).unwrap();
    }

    /// The command and everything that it has started so far.
    pub fn family(&self) -> Family {
        Family::of(self.pid().as_raw())
    }

    pub fn feed(&mut self, text: &str) {
        self.child.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn stdout(&mut self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&mut self) -> String {
        self.stderr.text()
    }

    /// The exit status, or minus the fatal signal. The process stays a zombie, so that its id is not reused.
    fn status(&mut self) -> Option<i32> {
        // A command that has filled a pipe cannot end.
        let _ = (self.stdout(), self.stderr());
        match waitid(Id::Pid(self.pid()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT).unwrap() {
            WaitStatus::Exited(_, status) => Some(status),
            WaitStatus::Signaled(_, signal, _) => Some(-(signal as i32)),
            _ => None,
        }
    }

    pub fn has_ended(&mut self) -> bool {
        self.status().is_some()
    }

    /// Waits for something that the command must live to see.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let in_time = comes_true(|| self.has_ended() || condition(self));
        let (status, said) = (self.status(), self.stderr());
        assert!(in_time, "gave up waiting for {what} under `{}`:\n{said}", self.line);
        assert!(status.is_none(), "`{}` ended with {status:?} before {what}:\n{said}", self.line);
    }

    /// Closes the standard input, and waits for the command to end.
    #[track_caller]
    pub fn wait(&mut self) -> Outcome {
        self.child.stdin.take();
        let in_time = comes_true(|| self.has_ended());
        assert!(in_time, "`{}` does not end:\n{}", self.line.clone(), self.stderr());
        Outcome {
            line: self.line.clone(),
            status: self.status().unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// `kill -9` of the whole family. Returns when all are dead.
    pub fn crash(&mut self) {
        if !self.reaped {
            self.family().kill();
            let _ = self.child.wait();
            self.reaped = true;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.crash();
    }
}

/// How a command ended.
pub struct Outcome {
    line: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "the exit status of `{}`, which said:\n{}", self.line, self.stderr);
        self
    }

    /// The words appear on standard error.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "`{}` does not say {words:?}:\n{}", self.line, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let parsed = serde_json::from_str(&self.stdout);
        assert!(parsed.is_ok(), "`{}` does not print JSON:\n{}", self.line, self.stdout);
        parsed.unwrap()
    }
}
