//! The supervisor's side of the calls that a program may make: holds, hooks, and checkpoints that it asks for.

use anyhow::{Result, ensure};
use ckpt_abi::calls::*;
use ckpt_core::capture::{Company, Then};
use ckpt_core::freeze::describe;
use ckpt_core::lock;
use ckpt_core::types::Busy;
use ckpt_core::witness::Witness;
use ckpt_core::{proc, sys};
use nix::unistd::Pid;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long the processes without a hold are kept from beginning one, while others have theirs.
const TRY: Duration = Duration::from_secs(1);
const HOOKS: Duration = Duration::from_secs(600);

/// The job is not ready for a checkpoint, and may not be for some time.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Held(pub String);

#[derive(Default)]
pub struct Calls {
    /// Only the thread that takes a checkpoint has this, and may wait meanwhile.
    asked: Mutex<Vec<(Pid, OwnedFd)>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_closed: bool,
    greeted: Vec<(Pid, OwnedFd)>,
    /// Liaisons that have come during a checkpoint.
    waiting: Vec<(Pid, OwnedFd)>,
    callers: Vec<OwnedFd>,
    accepted: Vec<OwnedFd>,
}

fn tell(socket: &OwnedFd, byte: u8) -> bool {
    sys::send(socket, &[byte], &[], libc::MSG_DONTWAIT).is_ok()
}

fn has_ended(socket: &OwnedFd) -> bool {
    sys::ready(socket, 0, Duration::ZERO) != 0
}

/// Whether the other end has sent this byte back by then, or has gone.
fn echoes(socket: &OwnedFd, byte: u8, until: Instant) -> bool {
    let mut heard = [0];
    while sys::ready(socket, libc::POLLIN, until.saturating_duration_since(Instant::now())) != 0 {
        if !matches!(sys::receive(socket, &mut heard, libc::MSG_DONTWAIT), Ok((1, _))) || heard == [byte] {
            return true;
        }
    }
    false
}

/// Gives the first process that is late.
fn ask(liaisons: &[(Pid, OwnedFd)], byte: u8, patience: Duration) -> Option<Pid> {
    liaisons.iter().for_each(|(_, socket)| _ = tell(socket, byte));
    let until = Instant::now() + patience;
    liaisons.iter().find(|(_, socket)| !echoes(socket, byte, until)).map(|(process, _)| *process)
}

impl State {
    fn greet(&mut self) {
        let greeted = self.waiting.drain(..).filter(|(_, socket)| tell(socket, GREETING));
        self.greeted.extend(greeted);
        // A job may start any number of processes between two checkpoints.
        if self.greeted.len().is_power_of_two() {
            self.greeted.retain(|(_, socket)| !has_ended(socket));
        }
    }
}

impl Calls {
    pub fn add_liaison(&self, process: Pid, socket: OwnedFd) {
        let mut state = lock(&self.state);
        state.waiting.push((process, socket));
        _ = (!state.is_closed).then(|| state.greet());
    }

    /// Says whether it is the first.
    pub fn add_caller(&self, socket: OwnedFd) -> bool {
        let callers = &mut lock(&self.state).callers;
        (callers.is_empty(), callers.push(socket)).0
    }

    pub fn has_callers(&self) -> bool {
        !lock(&self.state).callers.is_empty()
    }

    /// Returns when the hooks of the checkpoint have run, and the callers know how it has gone.
    pub fn answer(&self, is_saved: bool) {
        let state = &mut *lock(&self.state);
        let refused = if is_saved { Vec::new() } else { std::mem::take(&mut state.callers) };
        state
            .accepted
            .drain(..)
            .chain(refused)
            .for_each(|socket| _ = tell(&socket, if is_saved { SAVED } else { FAILED }));
    }

    /// Makes a checkpoint wait for the program's consent. With `is_called_for`, it is the one that callers wait for.
    pub fn around<'a>(&'a self, company: &'a dyn Company, is_called_for: bool) -> Consent<'a> {
        Consent { calls: self, company, is_called_for }
    }

    fn open(&self) {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.is_closed) {
            lock(&self.asked).retain(|(_, socket)| tell(socket, OPEN));
            state.greet();
        }
    }
}

/// Dropping it waits for the hooks that follow a checkpoint.
pub struct Consent<'a> {
    calls: &'a Calls,
    company: &'a dyn Company,
    is_called_for: bool,
}

impl Company for Consent<'_> {
    fn sharers(&self) -> usize {
        self.company.sharers()
    }

    fn prepared(&self) -> Result<()> {
        let mut state = lock(&self.calls.state);
        state.is_closed = true;
        let (greeted, callers) = (
            std::mem::take(&mut state.greeted),
            if self.is_called_for { std::mem::take(&mut state.callers) } else { Vec::new() },
        );
        drop(state);
        let asked = &mut *lock(&self.calls.asked);
        asked.extend(greeted);
        // A child may hold the socket of a parent that has ended.
        asked.retain(|(process, _)| proc::stat(*process).is_ok_and(|stat| stat.state != 'Z' || stat.num_threads > 1));
        callers.iter().for_each(|socket| _ = tell(socket, ACCEPTED));
        let until = Instant::now() + 10 * TRY;
        let are_ready = callers.iter().all(|socket| echoes(socket, ACCEPTED, until));
        lock(&self.calls.state).accepted.extend(callers);
        ensure!(are_ready, Busy("a caller of ckpt_checkpoint does not answer".into()));
        ask(asked, CLOSE, TRY)
            .map_or(Ok(()), |process| Err(Held(format!("{} is in a ckpt_hold", describe(process)))))?;
        // Its process has run another program, or has closed the descriptor and is about to connect again.
        if let Some(lost) = asked.iter().position(|(_, socket)| has_ended(socket)) {
            let process = asked[lost].0;
            asked.retain(|(_, socket)| !has_ended(socket));
            return Err(Held(format!("{} has closed its connection", describe(process))).into());
        }
        ask(asked, ANNOUNCE, HOOKS)
            .map_or(Ok(()), |process| Err(anyhow::anyhow!("a hook of {} does not return", describe(process))))?;
        self.company.prepared()
    }

    fn frozen(&self, witness: &Mutex<Witness>) -> Result<()> {
        self.company.frozen(witness)
    }

    fn copied(&self, then: Then) -> Result<()> {
        self.company.copied(then).inspect(|()| _ = (then == Then::RunOn).then(|| self.calls.open()))
    }
}

impl Drop for Consent<'_> {
    fn drop(&mut self) {
        self.calls.open();
        // Only a caller needs the hooks done, and a hook may need the other ranks, whom this would keep waiting.
        let until = Instant::now() + if self.is_called_for { HOOKS } else { Duration::ZERO };
        lock(&self.calls.asked).iter().for_each(|(_, socket)| _ = echoes(socket, OPEN, until));
    }
}
