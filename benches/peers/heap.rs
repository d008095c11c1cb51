//! Talks to a running `heap.c`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{getpid, setsid};

use crate::family::Family;

/// The letters that the heap understands.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Request {
    Ping = b'p',
    /// Answers with the seconds, of ten, that went on rewriting the heap or on not running.
    Work = b'w',
    /// Answers 1 if the heap holds what it should.
    Verify = b'v',
}

/// Dropping it kills every process that the benchmark has started.
pub struct Heap {
    pid: u32,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Heap {
    pub fn attach(mut command: Command) -> Result<Self> {
        // SAFETY: `setsid` is safe between fork and exec. CRIU saves only whole sessions.
        unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
        let (requests, answers) = child.stdin.take().zip(child.stdout.take()).context("the pipes are missing")?;
        Ok(Self { pid: child.id(), requests, answers: BufReader::new(answers) })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The kernel's names for the two pipes.
    pub fn pipes(&self) -> Result<[String; 2]> {
        let name = |fd| fs::read_link(format!("/proc/self/fd/{fd}")).map(|link| link.display().to_string());
        Ok([name(self.requests.as_raw_fd())?, name(self.answers.get_ref().as_raw_fd())?])
    }

    pub fn tell(&mut self, request: Request) -> Result<()> {
        self.requests.write_all(&[request as u8]).context("the heap has died")
    }

    pub fn answer(&mut self) -> Result<f64> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        line.trim().parse().context("the heap has died")
    }

    pub fn ask(&mut self, request: Request) -> Result<f64> {
        self.tell(request)?;
        self.answer()
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        Family::of(getpid().as_raw()).kill();
        // CRIU needs the old process id to be free.
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|status| status != WaitStatus::StillAlive) {}
    }
}
