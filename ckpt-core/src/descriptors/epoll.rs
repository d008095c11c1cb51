//! epoll: a set of watched descriptions.

use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::call;
use crate::capture::Capture;
use crate::proc::{Fields, word};
use crate::remote::{Call, Remote, data, room};
use crate::restore::Restore;
use crate::sys;
use crate::types::TaskId;
use anyhow::{Context, Result, ensure};
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::epoll::{self, EpollCreateFlags};
use nix::unistd::Pid;
use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt;

const EITHER_WAY: u32 = (libc::EPOLLIN | libc::EPOLLOUT) as u32;
const EVENTS_AT_ONCE: usize = 256;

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

impl Watch {
    /// Whether it is a one-shot watch that has fired. Every other one waits for a hang-up, asked or not.
    fn is_spent(&self) -> bool {
        self.events & libc::EPOLLHUP as u32 == 0
    }

    fn call(&self, set: RawFd, operation: i32, more_events: u32) -> Call {
        let event = [&(self.events | more_events).to_ne_bytes()[..], &self.data.to_ne_bytes()].concat();
        call!(SYS_epoll_ctl, set, operation, self.number, data(event.as_slice())).may_fail()
    }
}

fn add(watches: &[&Watch], more_events: u32, remote: &Remote, set: RawFd) -> Result<()> {
    // A stream that was a pipe may now be a file, which cannot be watched and is always ready.
    let replies = remote.run(watches.iter().map(|watch| watch.call(set, libc::EPOLL_CTL_ADD, more_events)))?;
    let failure = replies.iter().find(|reply| reply.ok().is_none() && !reply.failed_with(Errno::EPERM));
    failure
        .map_or(Ok(()), |reply| Err(Errno::from_raw(-reply.result as i32)))
        .context("cannot add a watch to an epoll set")
}

/// Only firing makes a watch deaf to hang-ups, so each is fired by whatever its file is ready for. The set must be
/// empty, and `own` is our descriptor for it.
fn add_spent(watches: &[&Watch], remote: &Remote, set: RawFd, own: BorrowedFd) -> Result<()> {
    if watches.is_empty() {
        return Ok(());
    }
    add(watches, EITHER_WAY, remote, set)?;
    let wait = |_| call!(SYS_epoll_wait, set, room(EVENTS_AT_ONCE * size_of::<libc::epoll_event>()), EVENTS_AT_ONCE, 0);
    remote.run(watches.chunks(EVENTS_AT_ONCE).map(wait))?;
    let info = Fields::of_descriptor(Pid::this(), own.as_raw_fd())?;
    let armed =
        info.text().lines().filter(|line| word(line, "events", 16).is_ok_and(|events| events as u32 & EITHER_WAY != 0));
    let armed = armed.map(|line| Ok(word(line, "tfd", 10)? as RawFd)).collect::<Result<HashSet<_>>>()?;
    let unfired = watches.iter().filter(|watch| armed.contains(&watch.number));
    remote.run(unfired.map(|watch| watch.call(set, libc::EPOLL_CTL_MOD, 0))).map(drop)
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
        let (remote, is_empty) = (restore.remote(process)?, self.watches.iter().all(|watch| watch.displaced.is_none()));
        let in_place = self.watches.iter().filter(|watch| watch.displaced.is_none());
        let (spent, others): (Vec<_>, Vec<_>) = in_place.partition(|watch| is_empty && watch.is_spent());
        add_spent(&spent, remote, set, restore.description(self.id)?)?;
        add(&others, 0, remote, set)
    }
}
