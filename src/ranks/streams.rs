//! The standard streams that a launcher forwards. It is not saved, so at a checkpoint it must hold nothing.

use anyhow::{Result, ensure};
use ckpt_core::capture::lock;
use ckpt_core::proc;
use ckpt_core::sys::{self, IntegerRequest};
use ckpt_core::types::Busy;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, tee};
use nix::unistd::Pid;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long the processes on the way must have slept: on one node, and with a network between them.
const QUIET: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(60)];
/// One that is still awake after this long is taken to be polling.
const RESTLESS: Duration = Duration::from_secs(1);
const SAMPLE: Duration = Duration::from_micros(250);
/// How much input is taken from the launcher ahead of the rank.
const BACKLOG: usize = 64 << 20;
const PIECE: usize = 64 << 10;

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

/// In a rank's supervisor: waits until the launcher's daemon has taken the rank's output, and passed it on.
pub fn await_daemon() -> Result<()> {
    let (began, outputs) = (Instant::now(), [1, 2].map(|number| proc::path(Pid::this(), &format!("fd/{number}"))));
    let is_pipe = |number: usize| outputs[number].metadata().is_ok_and(|found| found.file_type().is_fifo());
    let has_unread = |number, fd: BorrowedFd| {
        is_pipe(number) && sys::request(fd, IntegerRequest::Unread, 0).is_ok_and(|bytes| bytes > 0)
    };
    while has_unread(0, std::io::stdout().as_fd()) || has_unread(1, std::io::stderr().as_fd()) {
        ensure!(began.elapsed() < RESTLESS, Busy("the launcher is not taking its output".into()));
        std::thread::sleep(SAMPLE);
    }
    await_quiet(&[nix::unistd::getppid()], QUIET[0] / 2);
    Ok(())
}

/// In the first supervisor: waits until each launcher has written out what it has got. Each comes as its stand-in and
/// its runner, and whether it has ranks beyond a network.
pub fn await_launchers(launchers: &[([Pid; 2], bool)]) -> Result<()> {
    let processes: Vec<Pid> = launchers.iter().flat_map(|([_, runner], _)| proc::children(*runner)).collect();
    await_quiet(&processes, QUIET[usize::from(launchers.iter().any(|(_, is_far)| *is_far))]);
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
    Ok(())
}

/// Stands between the launcher and a rank's standard input, and takes all that the launcher has to give.
pub struct Input {
    source: File,
    /// The rank's end.
    outlet: PipeReader,
    state: Mutex<Backlog>,
}

struct Backlog {
    bytes: VecDeque<u8>,
    has_ended: bool,
    inlet: Option<PipeWriter>,
}

impl Input {
    /// Replaces this process's standard input, if that is a pipe or a socket. `saved` is what came before.
    pub fn interpose(saved: Option<(Vec<u8>, bool)>) -> Result<Option<Arc<Self>>> {
        let source = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let kind = source.metadata()?.file_type();
        if !kind.is_fifo() && !kind.is_socket() && saved.as_ref().is_none_or(|(bytes, _)| bytes.is_empty()) {
            return Ok(None);
        }
        let ((outlet, inlet), (bytes, has_ended)) = (std::io::pipe()?, saved.unwrap_or_default());
        fcntl(&inlet, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        nix::unistd::dup2_stdin(&outlet)?;
        Ok(Some(Arc::new(Self {
            source,
            outlet,
            state: Mutex::new(Backlog { bytes: bytes.into(), has_ended, inlet: Some(inlet) }),
        })))
    }

    /// Moves what can be moved without waiting.
    fn exchange(&self, backlog: &mut Backlog) {
        let mut piece = vec![0; PIECE];
        while !backlog.has_ended
            && backlog.bytes.len() < BACKLOG
            && sys::ready(&self.source, libc::POLLIN, Duration::ZERO) != 0
        {
            let length = (&self.source).read(&mut piece).unwrap_or(0);
            backlog.bytes.extend(&piece[..length]);
            backlog.has_ended = length == 0;
        }
        while let Some(Ok(length @ 1..)) =
            backlog.inlet.as_ref().map(|mut inlet| inlet.write(backlog.bytes.as_slices().0))
        {
            backlog.bytes.drain(..length);
        }
        backlog.inlet.take_if(|_| backlog.has_ended && backlog.bytes.is_empty());
    }

    pub fn relay(&self) {
        use nix::poll::{PollFd, PollFlags, poll};
        loop {
            let mut backlog = lock(&self.state);
            self.exchange(&mut backlog);
            let Some(Ok(inlet)) = backlog.inlet.as_ref().map(PipeWriter::try_clone) else { return };
            let source = (!backlog.has_ended && backlog.bytes.len() < BACKLOG)
                .then(|| PollFd::new(self.source.as_fd(), PollFlags::POLLIN));
            let mut sources: Vec<_> = source
                .into_iter()
                .chain((!backlog.bytes.is_empty()).then(|| PollFd::new(inlet.as_fd(), PollFlags::POLLOUT)))
                .collect();
            drop(backlog);
            // A checkpoint may have added to the backlog meanwhile.
            _ = poll(&mut sources, 500u16);
        }
    }

    /// What the rank has yet to read, and whether that is all. The rank is frozen.
    pub fn unread(&self) -> Result<(Vec<u8>, bool)> {
        let (mut backlog, mut bytes) = (lock(&self.state), Vec::new());
        self.exchange(&mut backlog);
        ensure!(
            backlog.bytes.len() < BACKLOG,
            "it has yet to read more than {} MiB of standard input, which the launcher holds",
            BACKLOG >> 20
        );
        let (mut copy, inlet) = std::io::pipe()?;
        _ = fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(fcntl(&self.outlet, FcntlArg::F_GETPIPE_SZ)?));
        _ = tee(&self.outlet, &inlet, i32::MAX as usize, SpliceFFlags::SPLICE_F_NONBLOCK);
        drop(inlet);
        copy.read_to_end(&mut bytes)?;
        bytes.extend(&backlog.bytes);
        Ok((bytes, backlog.has_ended))
    }
}
