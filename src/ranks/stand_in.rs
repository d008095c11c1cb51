//! Takes a launcher's place in the job. It has the launcher's descriptors, passes signals on to it, and ends as it does.
//!
//! It is saved like any other process. After a restart it finds its connection ended, and asks for the launcher again.
//! So what it says here is part of the stored format.

use super::environment::{self, Variables};
use crate::job::StepId;
use anyhow::{Context, Result};
use ckpt_abi::notice::STEP;
use ckpt_core::descriptors::Inherited;
use ckpt_core::proc::Fields;
use ckpt_core::sys;
use ckpt_core::types::BytePath;
use ckpt_mpi_coord::Link;
use minicbor::{Decode, Encode};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The first message: the step, if it has been given one, and the launcher's name. The answer is the step.
pub type Hello = (Option<StepId>, BytePath);

/// How the launcher was called. It follows a packet that has the descriptors. After it come the numbers of signals,
/// and the answer is the launcher's wait status.
#[derive(Encode, Decode)]
pub struct Call {
    #[n(0)]
    pub file: BytePath,
    #[n(1)]
    pub words: Vec<BytePath>,
    #[n(2)]
    pub variables: Variables,
    #[n(3)]
    pub directory: BytePath,
    #[n(4)]
    pub descriptors: Vec<RawFd>,
    #[n(5)]
    pub limits: Vec<[u64; 2]>,
    #[n(6)]
    pub umask: u32,
    #[n(7)]
    pub ignored_signals: u64,
    #[n(8)]
    pub cores: Vec<u32>,
}

impl Call {
    fn here(file: &OsString, words: &[OsString], descriptors: &[RawFd]) -> Result<Self> {
        let status = Fields::read(Pid::this(), "status")?;
        let limit = |resource| {
            let mut limit = [0; 2];
            // SAFETY: there is room for both limits.
            unsafe { libc::getrlimit(resource, (&raw mut limit).cast()) };
            limit
        };
        Ok(Self {
            file: file.into(),
            words: words.iter().map(BytePath::from).collect(),
            variables: environment::all(),
            directory: (&std::env::current_dir().context("cannot find the working directory")?).into(),
            descriptors: descriptors.to_vec(),
            limits: (0..=libc::RLIMIT_RTTIME).map(limit).collect(),
            umask: status.radix("Umask", 8)? as u32,
            // Rust's runtime has ignored this one.
            ignored_signals: status.radix("SigIgn", 16)? & !(1 << (libc::SIGPIPE - 1)),
            cores: ckpt_core::process::threads::cores_of(Pid::from_raw(0))?,
        })
    }
}

type Attach = extern "C" fn(u32, i32) -> i32;

fn agent() -> Option<Attach> {
    // SAFETY: the agent's function has this type.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"ckpt_agent_attach".as_ptr())) }
}

pub fn has_agent() -> bool {
    agent().is_some()
}

fn attach() -> Option<OwnedFd> {
    // SAFETY: it makes a descriptor.
    unsafe { sys::adopt(agent()?(STEP, 0)).ok() }
}

/// A bit for each signal that has been caught, and has yet to be passed on.
static CAUGHT: AtomicU64 = AtomicU64::new(0);

/// The agent can hold back the signals that end a scheduler's job only from a handler. Gives the mask that lets them in.
fn catch_fatal_signals(mut mask: SigSet) -> Result<SigSet> {
    extern "C" fn note(signal: i32) {
        CAUGHT.fetch_or(1 << signal, Relaxed);
    }
    for fatal in [Signal::SIGTERM, Signal::SIGUSR2] {
        // SAFETY: the handler only changes an atomic word.
        match unsafe { signal(fatal, SigHandler::Handler(note)) }? {
            // SAFETY: the launcher is to inherit this.
            SigHandler::SigIgn => _ = unsafe { signal(fatal, SigHandler::SigIgn) },
            _ => mask.remove(fatal),
        }
    }
    Ok(mask)
}

pub fn run(file: &OsString, words: &[OsString]) -> Result<u8> {
    let descriptors: Vec<RawFd> = Inherited::all()?.iter().map(|given| given.number).collect();
    let mut passed = SigSet::all();
    // The terminal stops the launcher itself, and this process must stop with it for the shell to notice.
    [nix::sys::signal::SIGTSTP, nix::sys::signal::SIGCONT].into_iter().for_each(|signal| passed.remove(signal));
    passed.thread_block()?;
    let passed = catch_fatal_signals(passed)?;
    let (signals, mut step) = (SignalFd::with_flags(&passed, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?, None);
    loop {
        let Link { mut inbox, mut outbox } = Link::new(attach().context("the job's supervisor has gone")?);
        let hello: Hello = (step, words.first().map(BytePath::from).unwrap_or_default());
        let Ok(granted) = outbox.send(&hello).and_then(|()| inbox.receive()) else { continue };
        step = Some(granted);
        match sys::send(&inbox, &[0], &descriptors, 0) {
            Err(nix::Error::EINVAL) => anyhow::bail!("a launcher can be given at most 253 descriptors"),
            _ => _ = outbox.send(&Call::here(file, words, &descriptors)?),
        }
        loop {
            let mut sources = [inbox.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            _ = ppoll(&mut sources, None, Some(passed));
            if sources[0].any() == Some(true) {
                break;
            }
            // What the terminal sends has reached the launcher too.
            let signal = signals.read_signal()?.filter(|signal| signal.ssi_code != libc::SI_KERNEL);
            let caught = CAUGHT.swap(0, Relaxed);
            let numbers = signal
                .map(|signal| signal.ssi_signo)
                .into_iter()
                .chain((1..32).filter(|number| caught >> number & 1 != 0));
            numbers.for_each(|number| _ = outbox.send(&number));
        }
        if let Ok(status) = inbox.receive() {
            super::end_like(ExitStatus::from_raw(status));
        }
    }
}
