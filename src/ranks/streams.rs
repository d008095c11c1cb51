//! The output that a launcher forwards. It is not saved, so at a checkpoint it must hold none.

use super::protocol::Facts;
use anyhow::{Result, bail, ensure};
use ckpt_core::descriptors::Inherited;
use ckpt_core::proc::{self, Fields};
use ckpt_core::sys::{self, IntegerRequest};
use ckpt_core::types::Busy;
use nix::unistd::Pid;
use procfs::net::TcpState;
use std::cell::LazyCell;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::IsTerminal;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How long the processes on the way must have slept: on one node, and with a network between them.
const QUIET: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(60)];
/// One that is still awake after this long is taken to be polling.
const RESTLESS: Duration = Duration::from_secs(1);
/// How the names of the directories start in which Open MPI keeps its own records.
const SESSIONS: [&str; 5] = ["ompi.", "prte.", "prted.", "prterun.", "pmix"];
const SAMPLE: Duration = Duration::from_micros(250);

fn await_quiet(processes: &[Pid], quiet: Duration) {
    let is_awake = |thread| proc::stat(thread).is_ok_and(|stat| matches!(stat.state, 'R' | 'D'));
    let (began, mut since) = (Instant::now(), Instant::now());
    while since.elapsed() < quiet && began.elapsed() < RESTLESS {
        std::thread::sleep(SAMPLE);
        if processes.iter().flat_map(|process| proc::threads(*process)).any(is_awake) {
            since = Instant::now();
        }
    }
}

fn stream_of(process: Pid, number: RawFd) -> Option<Metadata> {
    proc::path(process, &format!("fd/{number}")).metadata().ok()
}

/// The `slurmstepd` that reads this process's stream, if it collects lines. With `--unbuffered` the output is a terminal.
fn slurms_daemon(number: RawFd) -> Option<Pid> {
    let is_daemon = |process: &Pid| proc::stat(*process).is_ok_and(|stat| stat.comm == "slurmstepd");
    let own =
        stream_of(Pid::this(), number).filter(|own| own.file_type().is_fifo() && !std::io::stdout().is_terminal())?;
    std::env::var_os("SLURM_STEP_ID")?;
    let line = Vec::from_iter(proc::ancestors(Pid::this()));
    let place = line.iter().position(is_daemon)?;
    let task = place.checked_sub(1).map_or(Pid::this(), |before| line[before]);
    (stream_of(task, number)?.ino() == own.ino()).then_some(line[place])
}

/// The outputs that something forwards to no known file.
pub fn unplaced(streams: &[Inherited]) -> Vec<RawFd> {
    let outputs = streams.iter().filter(|given| matches!(given.number, 1 | 2) && given.is_channel());
    outputs.filter(|given| given.outlet.is_none()).map(|given| given.number).collect()
}

/// Puts a relay before each output that Slurm reads. Checkpoints look for the files of those that are `sought`.
pub fn relayed(mut streams: Vec<Inherited>, sought: &[RawFd]) -> Result<Vec<Inherited>> {
    for given in streams.iter_mut().filter(|given| matches!(given.number, 1 | 2)) {
        if slurms_daemon(given.number).is_some() {
            given.interpose_relay(sought.contains(&given.number))?;
        }
    }
    Ok(streams)
}

/// What the supervisor of a rank gives it.
pub fn for_rank(rank: u32, job: &Facts) -> Result<Vec<Inherited>> {
    relayed(Inherited::all()?, if rank == 0 { &job.unplaced } else { &[] })
}

/// The inodes of a process's sockets, if it is this user's.
fn sockets(process: Pid) -> impl Iterator<Item = u64> {
    let files =
        proc::numbers(process, "fd").unwrap_or_default().into_iter().filter_map(move |fd| stream_of(process, fd));
    files.filter(|file| file.file_type().is_socket()).map(|socket| socket.ino())
}

/// This user's TCP connections whose peers have yet to acknowledge something: the inode and the peer of each.
fn sending() -> impl Iterator<Item = (u64, IpAddr)> {
    let all = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let own =
        all.filter(|socket| socket.uid == nix::unistd::geteuid().as_raw() && socket.state == TcpState::Established);
    own.filter(|socket| socket.tx_queue > 0).map(|socket| (socket.inode, socket.remote_address.ip().to_canonical()))
}

/// Waits until what a daemon has sent has arrived. Slurm's does not show its descriptors, so its connections are those
/// to `srun`'s host that no process of this user has.
fn await_arrival(daemon: Pid, is_slurms: bool) -> Result<()> {
    let (began, mut awaited) = (Instant::now(), Vec::from_iter(sending()));
    if !is_slurms {
        awaited.retain(|(inode, _)| sockets(daemon).any(|own| own == *inode));
    } else {
        let host = std::env::var("SLURM_LAUNCH_NODE_IPADDR").ok().and_then(|address| address.parse().ok());
        awaited.retain(|(_, peer)| Some(*peer) == host);
        let everyone = LazyCell::new(|| {
            procfs::process::all_processes()
                .into_iter()
                .flatten()
                .flatten()
                .flat_map(|process| sockets(Pid::from_raw(process.pid)))
                .collect::<HashSet<_>>()
        });
        awaited.retain(|(inode, _)| !everyone.contains(inode));
    }
    while !awaited.is_empty() {
        ensure!(began.elapsed() < RESTLESS, Busy("its output has yet to reach the launcher".into()));
        std::thread::sleep(QUIET[0]);
        let still = Vec::from_iter(sending());
        awaited.retain(|socket| still.contains(socket));
    }
    Ok(())
}

/// The files that a launcher or its daemon has opened itself, and written to.
fn own_files(process: Pid, given: &[u64]) -> Vec<PathBuf> {
    let written = |number: RawFd| {
        let file = stream_of(process, number).filter(|file| number > 2 && file.is_file() && file.nlink() > 0)?;
        let about = Fields::of_descriptor(process, number).ok()?;
        let (access, path) = (
            about.radix("flags", 8).ok()? as i32 & libc::O_ACCMODE,
            proc::link(process, &format!("fd/{number}")).ok()?,
        );
        let is_session = |part: &OsStr| SESSIONS.iter().any(|start| part.as_bytes().starts_with(start.as_bytes()));
        let is_output = access != libc::O_RDONLY && !path.starts_with("/dev") && !path.parent()?.iter().any(is_session);
        let is_used = about.number::<u64>("pos").ok()? > 0 || is_srun(process);
        (is_output && is_used && !given.contains(&file.ino())).then_some(path)
    };
    proc::numbers(process, "fd").unwrap_or_default().into_iter().filter_map(written).collect()
}

pub fn is_launcher(process: Pid) -> bool {
    proc::read(process, "cmdline")
        .is_ok_and(|words| words.split(|byte| *byte == 0).next().is_some_and(ckpt_abi::mpi::is_launcher))
}

fn is_srun(process: Pid) -> bool {
    proc::stat(process).is_ok_and(|stat| ckpt_abi::mpi::is_srun(stat.comm))
}

/// Only `srun` can be told to continue its files.
fn refuse_own_files(process: Pid, given: &[u64]) -> Result<()> {
    own_files(process, given).first().map_or(Ok(()), |file| {
        bail!(
            "the launcher writes to {}, and would empty it at a restart; redirect its output with `>` instead",
            file.display()
        )
    })
}

fn given_to(process: Pid) -> Vec<u64> {
    proc::numbers(process, "fd")
        .unwrap_or_default()
        .into_iter()
        .filter_map(|fd| Some(stream_of(process, fd)?.ino()))
        .collect()
}

/// In the supervisor of a rank or a task: waits until the launcher's daemon has taken its output, and passed it on.
pub fn await_daemon(is_far: bool) -> Result<()> {
    let began = Instant::now();
    let has_unread = |number, fd: BorrowedFd| {
        stream_of(Pid::this(), number).is_some_and(|found| found.file_type().is_fifo())
            && sys::request(fd, IntegerRequest::Unread, 0).is_ok_and(|bytes| bytes > 0)
    };
    while has_unread(1, std::io::stdout().as_fd()) || has_unread(2, std::io::stderr().as_fd()) {
        ensure!(began.elapsed() < RESTLESS, Busy("the launcher is not taking its output".into()));
        std::thread::sleep(SAMPLE);
    }
    let slurms = slurms_daemon(1).or_else(|| slurms_daemon(2));
    let daemon = slurms.unwrap_or_else(nix::unistd::getppid);
    await_quiet(&[daemon], QUIET[0] / 2);
    if proc::stat(daemon).is_ok_and(|stat| ["orted", "prted"].contains(&stat.comm.as_str())) {
        refuse_own_files(daemon, &[])?;
    }
    if is_far || slurms.is_some() { await_arrival(daemon, slurms.is_some()) } else { Ok(()) }
}

/// In the first supervisor: waits until each launcher has written out what it has got, and gives the files of its own that
/// it has gone to. Each comes as its stand-in and its runner, and whether its daemons may be passing on one another's.
pub fn await_launchers(launchers: &[([Pid; 2], bool)]) -> Result<Vec<PathBuf>> {
    let processes: Vec<Pid> = launchers.iter().flat_map(|([_, runner], _)| proc::children(*runner)).collect();
    await_quiet(&processes, QUIET[usize::from(launchers.iter().any(|(_, is_far)| *is_far))]);
    let (mut files, given) =
        (Vec::new(), Vec::from_iter(launchers.iter().flat_map(|([stand_in, _], _)| given_to(*stand_in))));
    for process in processes.into_iter().filter(|process| is_launcher(*process)) {
        if is_srun(process) { files.extend(own_files(process, &given)) } else { refuse_own_files(process, &given)? }
    }
    for path in launchers
        .iter()
        .flat_map(|([stand_in, _], _)| [1, 2].map(|number| proc::path(*stand_in, &format!("fd/{number}"))))
    {
        let is_pipe = path.metadata().is_ok_and(|found| found.file_type().is_fifo());
        let pipe =
            is_pipe.then(|| File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&path).ok()).flatten();
        let has_room = pipe.is_none_or(|pipe| sys::ready(&pipe, libc::POLLOUT, Duration::ZERO) != 0);
        ensure!(has_room, Busy("the launcher's output is not being read".into()));
    }
    Ok(files)
}
