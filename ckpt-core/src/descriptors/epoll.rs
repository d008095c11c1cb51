//! epoll: a set of watched descriptions.

use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::call;
use crate::capture::Capture;
use crate::proc::word;
use crate::remote::data;
use crate::restore::Restore;
use crate::sys;
use crate::types::TaskId;
use anyhow::{Context, Result, ensure};
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::epoll::{self, EpollCreateFlags};
use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;

#[derive(Debug, Encode, Decode)]
pub struct Epoll {
    #[n(0)]
    id: DescriptionId,
    /// The process that adds the watches again, and the set's number there. A signalfd's watch works only for it.
    #[n(1)]
    holder: Option<(TaskId, RawFd)>,
    #[n(2)]
    watches: Vec<Watch>,
}

#[derive(Debug, Encode, Decode)]
struct Watch {
    /// The number under which it was added, which is part of its identity.
    #[n(0)]
    number: RawFd,
    #[n(1)]
    events: u32,
    #[n(2)]
    data: u64,
    /// The description, if the holder no longer has it under that number.
    #[n(3)]
    displaced: Option<DescriptionId>,
}

impl Resource for Epoll {
    fn claims(held: &Held) -> bool {
        held.is_anonymous("eventpoll")
    }

    fn capture(held: &[&Held], table: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        each(held, |epoll| {
            let (holder, mut seen) = (epoll.holder.map(|(process, _, number)| (process, number)), HashMap::new());
            let mut watches = Vec::new();
            for line in epoll.info.text().lines().filter(|line| line.starts_with("tfd:")) {
                let (number, inode) = (word(line, "tfd", 10)? as RawFd, word(line, "ino", 16)?);
                let nth = *seen.entry(number).and_modify(|nth| *nth += 1).or_insert(0);
                // Comparing walks the whole set, so it is done only where the inode does not tell.
                let is_target = |held: &Held| {
                    held.file.ino() == inode
                        && (held.socket_family().is_some() || sys::is_epoll_target(&held.fd, &epoll.fd, number, nth))
                };
                let key = holder.map(|(process, _)| (process, number));
                let in_place = key.is_some_and(|key| {
                    table.rings.contains(&key) || table.numbers.get(&key).is_some_and(|id| is_target(&table.held[id.0]))
                });
                let displaced = (!in_place).then(|| table.held.iter().find(|held| is_target(held)).map(|held| held.id));
                // What only an outsider keeps open is closed after a restart, which ends its watch.
                if displaced != Some(None) {
                    watches.push(Watch {
                        number,
                        events: word(line, "events", 16)? as u32,
                        data: word(line, "data", 16)?,
                        displaced: displaced.flatten(),
                    });
                }
            }
            Ok(Self { id: epoll.id, holder, watches })
        })
    }

    fn open(&self, _: &mut Restore) -> Result<Made> {
        Ok(vec![(self.id, epoll::Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.0)])
    }

    /// Borrows each displaced watch's number in this process, which has no other thread yet.
    fn fill(&self, restore: &Restore) -> Result<()> {
        for (watch, target) in self.watches.iter().filter_map(|watch| Some((watch, watch.displaced?))) {
            let (set, target) = (restore.description(self.id)?, restore.description(target)?.as_fd().as_raw_fd());
            let mut event = libc::epoll_event { events: watch.events, u64: watch.data };
            // SAFETY: whatever has the number is put back before anything else can use it.
            let added = unsafe {
                let set = sys::adopt(libc::fcntl(set.as_raw_fd(), libc::F_DUPFD_CLOEXEC, watch.number + 1))?;
                let flags = libc::fcntl(watch.number, libc::F_GETFD);
                let earlier = sys::adopt(libc::fcntl(watch.number, libc::F_DUPFD_CLOEXEC, watch.number + 1));
                ensure!(flags < 0 || earlier.is_ok(), "ckpt has no descriptor to spare; raise `ulimit -Hn`");
                libc::dup2(target, watch.number);
                let added =
                    Errno::result(libc::epoll_ctl(set.as_raw_fd(), libc::EPOLL_CTL_ADD, watch.number, &mut event));
                match earlier {
                    Ok(earlier) => libc::dup3(earlier.as_raw_fd(), watch.number, flags * libc::O_CLOEXEC),
                    Err(_) => libc::close(watch.number),
                };
                added
            };
            added.context("cannot add a watch to an epoll set")?;
        }
        Ok(())
    }

    fn attach(&self, restore: &Restore) -> Result<()> {
        let Some((process, set)) = self.holder else { return Ok(()) };
        let adds = self.watches.iter().filter(|watch| watch.displaced.is_none()).map(|watch| {
            let event = [&watch.events.to_ne_bytes()[..], &watch.data.to_ne_bytes()].concat();
            call!(SYS_epoll_ctl, set, libc::EPOLL_CTL_ADD, watch.number, data(event.as_slice())).may_fail()
        });
        // A stream that was a pipe may now be a file, which cannot be watched and is always ready.
        let replies = restore.remote(process)?.run(adds)?;
        let failure = replies.iter().find(|reply| reply.ok().is_none() && !reply.failed_with(Errno::EPERM));
        failure
            .map_or(Ok(()), |reply| Err(Errno::from_raw(-reply.result as i32)))
            .context("cannot add a watch to an epoll set")
    }
}
