//! Tells whether a job has used the pipes that it was given, which no restart can put back.

use ckpt_core::descriptors::Inherited;
use ckpt_core::proc;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::os::unix::fs::FileTypeExt;

#[derive(Default)]
pub struct Pipes {
    watcher: Option<Inotify>,
    /// A user may have only so many watchers.
    is_blind: bool,
}

fn worth_knowing(given: &Inherited) -> Option<AddWatchFlags> {
    proc::own(&given.fd).metadata().ok().filter(|file| file.file_type().is_fifo() || file.file_type().is_socket())?;
    match given.number {
        1 => Some(AddWatchFlags::IN_MODIFY),
        2 => None,
        _ => (fcntl(&given.fd, FcntlArg::F_GETFL).ok()? & libc::O_ACCMODE != libc::O_WRONLY)
            .then_some(AddWatchFlags::IN_ACCESS),
    }
}

impl Pipes {
    pub fn watch(given: &[Inherited]) -> Self {
        let mut pipes = Self::default();
        for (pipe, events) in given.iter().filter_map(|given| Some((proc::own(&given.fd), worth_knowing(given)?))) {
            pipes.watcher =
                pipes.watcher.or_else(|| Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok());
            let added = events | AddWatchFlags::from_bits_retain(libc::IN_MASK_ADD);
            let is_watched = pipes.watcher.as_ref().is_some_and(|watcher| watcher.add_watch(&pipe, added).is_ok());
            pipes.is_blind |= !is_watched && events == AddWatchFlags::IN_ACCESS;
        }
        pipes
    }

    /// Whether an input has been read since the last look, and whether standard output has been written to.
    pub fn look(&self) -> (bool, bool) {
        let batches =
            self.watcher.iter().flat_map(|watcher| std::iter::from_fn(|| watcher.read_events().ok()).take(1000));
        let seen = batches.flatten().fold(AddWatchFlags::empty(), |seen, event| seen | event.mask);
        (
            self.is_blind || seen.intersects(AddWatchFlags::IN_ACCESS | AddWatchFlags::IN_Q_OVERFLOW),
            seen.contains(AddWatchFlags::IN_MODIFY),
        )
    }
}
