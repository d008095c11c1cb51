//! The standard input that a launcher forwards. It is not saved, so at a checkpoint it must hold none.

use anyhow::{Result, ensure};
use ckpt_core::lock;
use ckpt_core::sys;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, tee};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How much input is taken from the launcher ahead of the rank.
const BACKLOG: usize = 64 << 20;
const PIECE: usize = 64 << 10;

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
