//! Talks to a running `heap.c`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{getpid, setsid};

use crate::family::Family;

/// The letters that the heap understands.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Request {
    Ping = b'p',
    /// Rewrites a tenth.
    #[allow(dead_code, reason = "only the benchmark of growth asks for it")]
    Touch = b't',
    /// Answers with the seconds, of ten, that went on rewriting the heap or on not running.
    Work = b'w',
    /// The same with a busy thread on every other core, and the mean of all threads.
    Crowd = b'c',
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
        self.requests.write_all(&[request as u8]).context("the job has died")
    }

    pub fn answer(&mut self) -> Result<f64> {
        loop {
            let (mut line, mut pipe) =
                (String::new(), [PollFd::new(self.answers.get_ref().as_fd(), PollFlags::POLLIN)]);
            ensure!(
                !self.answers.buffer().is_empty() || poll(&mut pipe, PollTimeout::from(60_000u16))? == 1,
                "the job does not answer"
            );
            ensure!(self.answers.read_line(&mut line)? > 0, "the job has died");
            // A real program has things of its own to say.
            if let Ok(number) = line.trim().parse() {
                return Ok(number);
            }
        }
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
