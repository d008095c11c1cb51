//! Tells what the job does to a file that it appends to or updates from what something outside the job does.
//!
//! The job announces each time that it opens the file, and inotify reports each close. A file that grows, or is
//! closed, while the job does not have it open has another writer, on this node or any other.

use super::Appending;
use crate::files::Stamp;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Appends {
    inotify: Option<Inotify>,
    directories: HashMap<WatchDescriptor, PathBuf>,
    files: HashMap<PathBuf, Tracked>,
}

struct Tracked {
    open: u32,
    appended: bool,
    state: Appending,
}

fn stamp(path: &Path) -> Stamp {
    path.metadata().map(|file| Stamp::of(&file)).unwrap_or_default()
}

impl Appends {
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn state(&self, path: &Path) -> Option<Appending> {
        self.files.get(path).map(|tracked| tracked.state)
    }

    pub fn shared(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(|(_, tracked)| tracked.state == Appending::Shared).map(|(path, _)| path)
    }

    /// The job is about to open a file for writing. Gives the file's state if that has changed.
    pub fn opening(&mut self, path: &Path, appends: bool, updates: bool) -> Option<Appending> {
        if (appends || updates) && !self.files.contains_key(path) {
            self.watch(path);
            self.files.insert(path.to_owned(), Tracked { open: 0, appended: appends, state: Appending::Open });
        }
        let tracked = self.files.get_mut(path)?;
        (tracked.open, tracked.appended) = (tracked.open + 1, appends);
        let Appending::Closed(left) = tracked.state else { return None };
        tracked.state = if appends && stamp(path).size > left.size { Appending::Shared } else { Appending::Open };
        Some(tracked.state)
    }

    pub fn known_shared(&mut self, path: &Path) {
        self.files.insert(path.to_owned(), Tracked { open: 0, appended: true, state: Appending::Shared });
    }

    pub fn forget_closed(&mut self) {
        self.files.retain(|_, tracked| tracked.state == Appending::Open);
    }

    /// Says whether the file was being followed.
    pub fn forget(&mut self, path: &Path) -> bool {
        self.files.remove(path).is_some()
    }

    /// Without a watch the file counts as always open, and its tail as the job's.
    fn watch(&mut self, path: &Path) -> Option<()> {
        if self.inotify.is_none() {
            self.inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        }
        // Opens are watched only so that two closes in a row are not merged into one event.
        let (directory, events) = (path.parent()?, AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE_WRITE);
        self.directories.insert(self.inotify.as_ref()?.add_watch(directory, events).ok()?, directory.to_owned());
        Some(())
    }

    /// The files whose states have changed by being closed.
    pub fn catch_up(&mut self) -> Vec<(PathBuf, Appending)> {
        let events = std::iter::from_fn(|| self.inotify.as_ref()?.read_events().ok()).flatten();
        let closes = events.filter(|event| event.mask.contains(AddWatchFlags::IN_CLOSE_WRITE));
        let closed: Vec<PathBuf> =
            closes.filter_map(|event| Some(self.directories.get(&event.wd)?.join(event.name?))).collect();
        let changes = closed.into_iter().filter_map(|path| {
            let tracked = self.files.get_mut(&path).filter(|tracked| tracked.state != Appending::Shared)?;
            tracked.state = match (tracked.open, tracked.state) {
                (0, Appending::Closed(left)) if tracked.appended && stamp(&path).size > left.size => Appending::Shared,
                (0, _) => return None,
                (1, _) => Appending::Closed(stamp(&path)),
                _ => Appending::Open,
            };
            tracked.open = tracked.open.saturating_sub(1);
            (tracked.state != Appending::Open).then_some((path, tracked.state))
        });
        changes.collect()
    }
}
