//! Starts a job from its command line.

use crate::fork::{block_signals, fork, pipe};
use crate::keeper::{self, Keeper};
use anyhow::{Context, Result};
use ckpt_abi::elf;
use ckpt_abi::settings::MARKER;
use ckpt_core::agent::Preload;
use ckpt_core::arch::cpu::Level;
use ckpt_core::capture::Job;
use ckpt_core::descriptors::Inherited;
use ckpt_core::freeze::hook_next_program;
use ckpt_core::listener::Listener;
use ckpt_core::sys::exit_now;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, execvpe, read, write};
use std::ffi::{CString, OsStr, OsString};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores `SIGPIPE` before `main`, so what it was is noted earlier than that.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_PIPE: extern "C" fn() = {
    extern "C" fn note() {
        PIPE_WAS_IGNORED.store(set_ignored(Signal::SIGPIPE, true), Relaxed);
    }
    note
};

/// Says whether it was ignored before.
fn set_ignored(which: Signal, ignored: bool) -> bool {
    let action = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: no handler is installed.
    let earlier = unsafe { signal(which, action) };
    matches!(earlier, Ok(SigHandler::SigIgn))
}

/// What the job would have inherited, and the supervisor changes for itself.
pub struct Birthright {
    mask: SigSet,
    open_files: (u64, u64),
    children_ignored: bool,
}

impl Birthright {
    /// Makes this process fit to supervise: it may hold copies of all the job's descriptors, and collects orphans.
    pub fn set_aside() -> Result<Self> {
        let open_files = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, open_files.1, open_files.1)?;
        nix::sys::prctl::set_child_subreaper(true)?;
        Ok(Self { mask: SigSet::thread_get_mask()?, open_files, children_ignored: set_ignored(Signal::SIGCHLD, false) })
    }

    pub fn hand_over(&self) -> nix::Result<()> {
        set_ignored(Signal::SIGCHLD, self.children_ignored);
        set_ignored(Signal::SIGPIPE, PIPE_WAS_IGNORED.load(Relaxed));
        setrlimit(Resource::RLIMIT_NOFILE, self.open_files.0, self.open_files.1)?;
        self.mask.thread_set_mask()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run {}: {}", program.display(), cause.desc())]
pub struct NotRun {
    pub program: OsString,
    pub cause: Errno,
}

/// The environment, then the two entries that bring in the agent. It hides them again.
fn environment(preload: &Preload, cpu_level: Option<Level>) -> Result<Vec<CString>> {
    let mut libraries = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    libraries.push(if libraries.is_empty() { "" } else { ":" });
    libraries.push(preload.path(Pid::this()));
    let limits: Vec<_> = cpu_level
        .into_iter()
        .flat_map(Level::environment)
        .map(|(name, value)| (OsString::from(name), value.into()))
        .collect();
    let own = std::env::vars_os().filter(|(name, _)| limits.iter().all(|(limit, _)| limit != name));
    let entries = own.chain(limits.clone()).chain([("LD_PRELOAD".into(), libraries)]);
    let entries = entries.map(|(name, value)| CString::new([name.as_bytes(), value.as_bytes()].join(&b'=')));
    Ok(entries.chain([Ok(MARKER.to_owned())]).collect::<Result<_, _>>()?)
}

fn bypasses_libc(program: &Path) -> bool {
    let mut head = Vec::new();
    let is_plain = program.metadata().is_ok_and(|file| file.mode() & (libc::S_ISUID | libc::S_ISGID) == 0);
    is_plain
        && std::fs::File::open(program)
            .and_then(|file| file.take(elf::HEAD_BYTES as u64).read_to_end(&mut head))
            .is_ok()
        && elf::bypasses_libc(&head)
}

pub struct Command<'a> {
    /// A path, or a name to look for.
    pub file: &'a OsStr,
    pub words: &'a [OsString],
    /// The executable that it leads to.
    pub program: Option<&'a Path>,
}

/// Returns when the command is running.
pub fn launch(
    Command { file, words: command, program }: Command,
    cpu_level: Option<Level>,
    birthright: &Birthright,
    inherited: Vec<Inherited>,
    mut preload: Preload,
    notices: &Listener,
) -> Result<(Job, Keeper)> {
    let words = command.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let path = CString::new(file.as_bytes())?;
    let ((keeper, link), (news, reporter)) = (keeper::link()?, pipe()?);
    let (gate, opener) = pipe()?;
    let report = |number: i32| _ = write(&reporter, &number.to_ne_bytes());
    let keeper_pid = fork(|| {
        block_signals();
        let started = link.adopt().and_then(|()| {
            let environment = environment(&preload, cpu_level)?;
            fork(|| {
                report(Pid::this().as_raw());
                _ = read(&gate, &mut [0]);
                for given in inherited.iter().filter(|given| given.relay.is_some()) {
                    // SAFETY: nothing else in this process uses the number, and it is about to run the job.
                    unsafe { libc::dup2(given.fd.as_raw_fd(), given.number) };
                }
                let ready = birthright.hand_over().and_then(|()| nix::sys::prctl::set_pdeathsig(Signal::SIGKILL));
                let Err(error) = ready.and_then(|()| execvpe(&path, &words, &environment));
                report(error as i32);
                exit_now(127);
            })
        });
        if let Err(error) = started.and_then(|top| link.keep(top, &preload, notices)) {
            eprintln!("ckpt: {error:#}");
        }
    })?;
    drop(reporter);
    let next = || {
        let mut number = [0; 4];
        (read(&news, &mut number) == Ok(number.len())).then(|| i32::from_ne_bytes(number))
    };
    let top = Pid::from_raw(next().context("cannot start the job")?);
    preload.publish(keeper_pid)?;
    let go_on = || _ = write(&opener, &[0]);
    if program.is_some_and(bypasses_libc) {
        // What cannot be hooked is named by the first checkpoint.
        _ = hook_next_program(top, top, &preload.settings, go_on)
    } else {
        go_on()
    }
    if let Some(error) = next() {
        return Err(NotRun { program: file.to_owned(), cause: Errno::from_raw(error) }.into());
    }
    Ok((Job { keeper: keeper_pid, top, inherited, preload, cpu_level }, keeper))
}
