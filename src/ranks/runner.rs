//! Runs a launcher outside the job, as its stand-in was called. If the stand-in or the supervisor goes, it ends the
//! launcher and all that it has started.
//!
//! Its standard input leads to the stand-in, and its standard output to the supervisor.

use super::environment::{self, MPI_RANKS, SLURM_RANK, Sites};
use super::stand_in::Call;
use crate::job::Launcher;
use crate::output::alert;
use anyhow::{Context, Result};
use ckpt_abi::mpi::RANK;
use ckpt_core::sys;
use ckpt_core::types::BytePath;
use ckpt_mpi_coord::Link;
use ckpt_restart::{block_signals, close_all_but, end_descendants, fork};
use minicbor::{Decode, Encode};
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;

pub const NAME: &std::ffi::CStr = c"ckpt-launcher";

/// From the supervisor. The answer is the launcher's wait status.
#[derive(Encode, Decode)]
pub struct Commission {
    #[n(0)]
    pub launcher: Launcher,
    #[n(1)]
    pub ticket: BytePath,
    /// The agent that hands ranks over, and a file that has Open MPI pass it to other nodes.
    #[n(2)]
    pub trap: BytePath,
    #[n(3)]
    pub tuning: BytePath,
    #[n(4)]
    pub sites: Sites,
    #[n(5)]
    pub resumed_ranks: Option<u32>,
    #[n(6)]
    pub placement: super::placement::Placement,
}

impl Commission {
    fn apply(self, call: &mut Call) {
        let rank =
            [&super::own_program(), OsStr::from_bytes(RANK.to_bytes()), self.ticket.as_os_str()].map(BytePath::from);
        let words = match self.launcher {
            Launcher::AsCalled => None,
            Launcher::Line(words) => Some(words),
            Launcher::Given(words) => Some([&words[..], &rank].concat()),
            Launcher::Outside => {
                (call.words, call.variables) =
                    ([&rank[..], std::slice::from_ref(&call.file), &call.words].concat(), environment::all());
                return call.file = call.words[0].clone();
            }
        };
        if let Some(words) = words {
            (call.file, call.words) = (words[0].clone(), words);
        }
        // The launcher may be told to give its ranks a list of its own.
        for place in 2..call.words.len() {
            let word = |back: usize| call.words[place - back].as_os_str().as_bytes();
            let follows = |back: usize, options: &[&str]| options.iter().any(|option| option.as_bytes() == word(back));
            if follows(1, &["-x"]) && word(0).starts_with(b"LD_PRELOAD=")
                || follows(2, &["-env", "-genv"]) && word(1) == b"LD_PRELOAD"
            {
                [":".as_ref(), self.trap.as_os_str()]
                    .into_iter()
                    .for_each(|part: &OsStr| call.words[place].0.as_mut_os_string().push(part));
            }
        }
        let variables = &mut call.variables;
        self.sites.renew_launch(variables, &mut call.words);
        self.placement.apply(&mut call.words, variables, self.resumed_ranks);
        MPI_RANKS.into_iter().chain([SLURM_RANK]).for_each(|name| _ = variables.remove(&name.into()));
        environment::append(variables, "LD_PRELOAD", ":", self.trap.as_os_str());
        environment::append(variables, "OMPI_MCA_mca_base_envar_file_prefix", ",", self.tuning.as_os_str());
        if variables
            .get(&"SLURM_EXPORT_ENV".into())
            .is_some_and(|list| !list.as_os_str().as_bytes().starts_with(b"ALL"))
        {
            let list = variables.remove(&"SLURM_EXPORT_ENV".into()).filter(|list| list.as_os_str() != "NONE");
            variables.extend(list.map(|list| ("SLURM_EXPORT_ENV".into(), list)));
            environment::append(variables, "SLURM_EXPORT_ENV", ",", "LD_PRELOAD".as_ref());
        }
        // What `srun` has written to files of its own must not be lost.
        if self.resumed_ranks.is_some() {
            variables.insert("SLURM_OPEN_MODE".into(), "a".into());
            for place in 1..call.words.len() {
                let word = |back: usize| call.words[place - back].as_os_str().as_bytes();
                if word(0).starts_with(b"--open-mode=") {
                    call.words[place] = "--open-mode=append".into();
                } else if word(1) == b"--open-mode" {
                    call.words[place] = "append".into();
                }
            }
        }
        // With Slurm's own choice, ranks may leave Open MPI's `MPI_Init` before a slow one is ready for messages, which
        // then crashes it.
        variables.entry("SLURM_PMIX_FENCE".into()).or_insert("ring".into());
    }
}

fn strings<'a>(words: impl Iterator<Item = Vec<&'a BytePath>>) -> Vec<CString> {
    let joined =
        words.map(|parts| parts.iter().map(|part| part.as_os_str().as_bytes()).collect::<Vec<_>>().join(&b'='));
    joined.filter_map(|bytes| CString::new(bytes).ok()).collect()
}

fn become_launcher(call: &Call, given: &[OwnedFd], kept: &[RawFd]) -> Result<std::convert::Infallible> {
    let above = call.descriptors.iter().chain(kept).max().map_or(0, |highest| highest + 1);
    let moved = given.iter().map(|fd| fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(above))).collect::<Result<Vec<_>, _>>()?;
    close_all_but(&[&moved, kept].concat());
    let mut cores = nix::sched::CpuSet::new();
    call.cores.iter().for_each(|core| _ = cores.set(*core as usize));
    _ = nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &cores);
    // SAFETY: this process is about to run another program, and no handler is installed.
    unsafe {
        moved.iter().zip(&call.descriptors).for_each(|(fd, number)| _ = libc::dup2(*fd, *number));
        call.limits
            .iter()
            .zip(0..)
            .for_each(|(limit, resource)| _ = libc::setrlimit(resource, std::ptr::from_ref(limit).cast()));
        libc::umask(call.umask);
        for signal in 1..=libc::SIGRTMAX() {
            libc::signal(
                signal,
                if call.ignored_signals >> (signal - 1) & 1 != 0 { libc::SIG_IGN } else { libc::SIG_DFL },
            );
        }
    }
    SigSet::empty().thread_set_mask()?;
    std::env::set_current_dir(&*call.directory)
        .with_context(|| format!("cannot enter {}", call.directory.display()))?;
    let (file, words) = (strings([vec![&call.file]].into_iter()), strings(call.words.iter().map(|word| vec![word])));
    let variables = strings(call.variables.iter().map(|(name, value)| vec![name, value]));
    nix::unistd::execvpe(&file[0], &words, &variables).with_context(|| format!("cannot run {}", call.file.display()))
}

pub fn run() -> Result<u8> {
    block_signals();
    ckpt_restart::rename(NAME);
    nix::sys::prctl::set_child_subreaper(true)?;
    let (stand_in, supervisor) =
        (std::io::stdin().as_fd().try_clone_to_owned()?, std::io::stdout().as_fd().try_clone_to_owned()?);
    let (_, given) = sys::receive(&stand_in, &mut [0], 0)?;
    let (mut stand_in, mut supervisor) = (Link::new(stand_in), Link::new(supervisor));
    let (Ok(mut call), Ok(commission)) = (stand_in.inbox.receive::<Call>(), supervisor.inbox.receive::<Commission>())
    else {
        return Ok(1);
    };
    let channels = environment::channels().into_iter().filter(|_| matches!(commission.launcher, Launcher::Outside));
    let kept: Vec<RawFd> = channels.map(|(_, fd)| fd).collect();
    commission.apply(&mut call);
    let children = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), nix::sys::signalfd::SfdFlags::SFD_NONBLOCK)?;
    let launcher = fork(|| {
        let Err(error) = become_launcher(&call, &given, &kept);
        alert(format_args!("{error:#}"));
        sys::exit_now(127);
    })?;
    drop(given);
    let sources = [stand_in.inbox.as_fd(), supervisor.inbox.as_fd(), children.as_fd()].map(|fd| fd.as_raw_fd());
    close_all_but(&sources);
    loop {
        let mut sources = [stand_in.inbox.as_fd(), supervisor.inbox.as_fd(), children.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        _ = poll(&mut sources, if stand_in.inbox.has_backlog() { PollTimeout::ZERO } else { PollTimeout::NONE });
        let [has_signal, is_orphan, _] = sources.map(|source| source.any() == Some(true));
        _ = children.read_signal();
        if let Some((_, status)) =
            std::iter::from_fn(|| ckpt_restart::reap(libc::WNOHANG)).find(|(child, _)| *child == launcher)
        {
            _ = supervisor.outbox.send(&status);
            sys::exit_now(0);
        }
        match (has_signal || stand_in.inbox.has_backlog()).then(|| stand_in.inbox.receive::<i32>()) {
            // SAFETY: it is our child, and has not been collected.
            Some(Ok(signal)) if !is_orphan => _ = unsafe { libc::kill(launcher.as_raw(), signal) },
            None if !is_orphan => {}
            _ => {
                end_descendants();
                sys::exit_now(0);
            }
        }
    }
}
