//! inotify: watches on files and directories.

use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::proc::word;
use crate::restore::Restore;
use crate::sys::{self, IntegerRequest};
use crate::types::{BytePath, busy};
use anyhow::{Context, Result};
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::inotify::{self, AddWatchFlags, InitFlags};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;

const INOTIFY_IOC_SETNEXTWD: u64 = 0x4004_4900;

#[derive(Debug, Encode, Decode)]
pub struct Inotify {
    #[n(0)]
    id: DescriptionId,
    /// The number, events and path of each watch, in the order of their numbers.
    #[n(1)]
    watches: Vec<(i32, u32, BytePath)>,
}

impl Resource for Inotify {
    fn claims(held: &Held) -> bool {
        held.is_anonymous("inotify")
    }

    fn capture(held: &[&Held], _: &Table, capture: &mut Capture) -> Result<Vec<Self>> {
        each(held, |held| {
            if sys::request(&held.fd, IntegerRequest::Unread, 0)? > 0 {
                busy!("it has unread events, which cannot be saved");
            }
            let watches = held.info.text().lines().filter(|line| line.starts_with("inotify ")).map(|line| {
                let inode = word(line, " ino", 16)?;
                let mut paths = capture.witness.watched.get(&inode).into_iter().flatten();
                let path = paths.find(|path| path.symlink_metadata().is_ok_and(|file| file.ino() == inode));
                Ok((
                    word(line, "wd", 16)? as i32,
                    word(line, " mask", 16)? as u32,
                    path.context("it watches a file whose path is not known")?.into(),
                ))
            });
            let mut watches = watches.collect::<Result<Vec<_>>>()?;
            watches.sort();
            Ok(Self { id: held.id, watches })
        })
    }

    fn open(&self, restore: &mut Restore) -> Result<Made> {
        self.watches.iter().for_each(|(_, _, path)| restore.witness.watching(&restore.map.apply(path)));
        Ok(vec![(self.id, inotify::Inotify::init(InitFlags::IN_CLOEXEC)?.into())])
    }

    /// The watches come last, so that they see nothing of the restart.
    fn attach(&self, restore: &Restore) -> Result<()> {
        let fd = restore.description(self.id)?.try_clone_to_owned()?;
        // SAFETY: it is an inotify descriptor.
        let watcher = unsafe { inotify::Inotify::from_owned_fd(fd) };
        for (number, events, path) in &self.watches {
            let path = restore.map.apply(path);
            // SAFETY: the request takes a number, not a pointer.
            Errno::result(unsafe { libc::ioctl(watcher.as_fd().as_raw_fd(), INOTIFY_IOC_SETNEXTWD, *number) })?;
            watcher
                .add_watch(&path, AddWatchFlags::from_bits_retain(*events))
                .with_context(|| format!("cannot watch {}", path.display()))?;
        }
        Ok(())
    }
}
