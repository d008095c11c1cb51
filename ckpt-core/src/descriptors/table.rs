//! Each process's descriptors, and which of them share a description.

use super::locks::Lock;
use super::unix::{self, Message};
use super::{DescriptionId, Inherited};
use crate::call;
use crate::capture::Job;
use crate::freeze::{Parked, describe};
use crate::proc::{self, Fields};
use crate::remote::{FDS_AT_ONCE, Remote, data, room};
use crate::restore::Restore;
use crate::sys;
use crate::types::TaskId;
use anyhow::{Context, Result, ensure};
use minicbor::{Decode, Encode};
use nix::unistd::Pid;
use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::fs::{self, Metadata};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;
const F_SETOWN_EX: i32 = 15;
const F_GETOWN_EX: i32 = 16;

/// A description, through our own descriptor for it.
pub struct Held {
    pub id: DescriptionId,
    pub fd: OwnedFd,
    pub link: PathBuf,
    pub file: Metadata,
    pub flags: i32,
    pub info: Fields,
    /// The first process found to have it, and its number there. One that is only in flight has none.
    pub holder: Option<(TaskId, Pid, RawFd)>,
    /// The descriptor that the job was given, if this is that one, or was opened anew from the same pipe or terminal.
    pub inherited: Option<RawFd>,
    pub reopened: bool,
    /// For a Unix socket, what waits to be read.
    pub(super) queue: Vec<Message>,
}

impl Held {
    pub fn is_anonymous(&self, kind: &str) -> bool {
        self.link
            .to_str()
            .and_then(|link| link.strip_prefix("anon_inode:"))
            .is_some_and(|name| name.trim_matches(['[', ']']) == kind)
    }

    pub fn socket_family(&self) -> Option<i32> {
        self.file.file_type().is_socket().then(|| sys::option(&self.fd, libc::SOL_SOCKET, libc::SO_DOMAIN).ok())?
    }

    pub fn file_system(&self) -> i64 {
        nix::sys::statfs::fstatfs(&self.fd).map_or(0, |system| system.filesystem_type().0)
    }
}

impl fmt::Display for Held {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.holder, self.inherited) {
            (Some((_, pid, number)), _) => write!(out, "{}: fd {number}", describe(pid)),
            (None, Some(number)) => write!(out, "the job's fd {number}"),
            (None, None) => write!(out, "a descriptor in flight"),
        }
    }
}

#[derive(Debug, Default, Encode, Decode)]
pub struct Descriptors {
    /// In the order of their numbers.
    #[n(0)]
    pub list: Vec<Descriptor>,
    /// The numbers of io_urings, which cannot be passed to another process.
    #[n(1)]
    pub rings: Vec<RawFd>,
}

#[derive(Debug, Encode, Decode)]
pub struct Descriptor {
    #[n(0)]
    pub number: RawFd,
    #[n(1)]
    pub description: DescriptionId,
    #[n(2)]
    close_on_exec: bool,
    #[n(3)]
    locks: Vec<Lock>,
    /// The signal for `O_ASYNC`, and the kind and id of who gets that and `SIGURG`, if any of this has been set.
    #[n(4)]
    owner: Option<[i32; 3]>,
}

/// All of a job's descriptions.
#[derive(Default)]
pub struct Table {
    pub held: Vec<Held>,
    /// The descriptions of each inode, in the kernel's order. Those that the job was given may appear more than once.
    by_inode: HashMap<(u64, u64), Vec<DescriptionId>>,
    pub(super) numbers: HashMap<(TaskId, RawFd), DescriptionId>,
    pub(super) rings: HashSet<(TaskId, RawFd)>,
    ring_inodes: HashMap<u64, TaskId>,
}

impl Table {
    /// Each descriptor that the job was given is entered by itself: one terminal may be replaced by three files.
    pub fn new(inherited: &[Inherited]) -> Result<Self> {
        let mut table = Self::default();
        for given in inherited.iter().filter(|given| given.is_stream()) {
            let fd = given.fd.try_clone()?;
            let info = Fields::of_descriptor(Pid::this(), fd.as_raw_fd())?;
            let (file, place) = table.look_up(&fd)?;
            let id = table.insert(fd, file, info, place.unwrap_or_else(|place| place))?;
            table.held[id.0].inherited = Some(given.number);
        }
        Ok(table)
    }

    fn look_up(&self, fd: &OwnedFd) -> Result<(Metadata, Result<usize, usize>)> {
        let (file, mut failure) = (fs::metadata(proc::own(fd))?, Ok(()));
        let same_inode = self.by_inode.get(&(file.dev(), file.ino())).map_or(&[][..], Vec::as_slice);
        let place = same_inode.binary_search_by(|id| {
            sys::compare_descriptions(&self.held[id.0].fd, fd).unwrap_or_else(|error| {
                failure = Err(error);
                Ordering::Equal
            })
        });
        failure.context("cannot compare descriptors, since `kcmp` is denied here")?;
        Ok((file, place))
    }

    fn insert(&mut self, fd: OwnedFd, file: Metadata, info: Fields, place: usize) -> Result<DescriptionId> {
        let id = DescriptionId(self.held.len());
        self.by_inode.entry((file.dev(), file.ino())).or_default().insert(place, id);
        let (link, flags) = (fs::read_link(proc::own(&fd))?, info.radix("flags", 8)? as i32 & !libc::O_CLOEXEC);
        self.held.push(Held {
            id,
            fd,
            link,
            file,
            flags,
            info,
            holder: None,
            inherited: None,
            reopened: false,
            queue: Vec::new(),
        });
        Ok(id)
    }

    /// `number` is the descriptor's own, which picks among streams that share a description.
    fn enter(&mut self, fd: OwnedFd, info: Fields, number: Option<RawFd>) -> Result<DescriptionId> {
        let (file, place) = self.look_up(&fd)?;
        let given = self.held.iter().take_while(|held| held.inherited.is_some() && !held.reopened);
        let mut given: Vec<&Held> =
            given.filter(|held| (held.file.dev(), held.file.ino()) == (file.dev(), file.ino())).collect();
        given.sort_by_key(|held| (held.inherited != number, held.inherited == Some(0)));
        let place = match place {
            Ok(place) => {
                let stream = given.iter().find(|held| sys::compare_descriptions(&held.fd, &fd) == Ok(Ordering::Equal));
                return Ok(stream.map_or(self.by_inode[&(file.dev(), file.ino())][place], |held| held.id));
            }
            Err(place) => place,
        };
        let reopened = given.first().filter(|_| !file.is_file()).and_then(|held| held.inherited);
        let id = self.insert(fd, file, info, place)?;
        (self.held[id.0].inherited, self.held[id.0].reopened) = (reopened, reopened.is_some());
        if self.held[id.0].socket_family() == Some(libc::AF_UNIX) {
            for (mut message, in_flight) in unix::peek(&self.held[id.0].fd)? {
                for fd in in_flight {
                    let info = Fields::of_descriptor(Pid::this(), fd.as_raw_fd())?;
                    message.descriptions.push(self.enter(fd, info, None)?);
                }
                self.held[id.0].queue.push(message);
            }
        }
        Ok(id)
    }

    pub fn add_process(&mut self, parked: &Parked, process: TaskId) -> Result<Descriptors> {
        let (remote, mut descriptors) = (&parked.remote, Descriptors::default());
        let mut entries = Vec::new();
        for number in
            proc::numbers(remote.pid, "fd")?.into_iter().filter(|number| !parked.own_descriptors.contains(number))
        {
            let info = Fields::of_descriptor(remote.pid, number)?;
            if proc::link(remote.pid, &format!("fd/{number}"))? != Path::new("anon_inode:[io_uring]") {
                entries.push((number, info));
            } else if self.ring_inodes.insert(info.number("ino")?, process).is_some() {
                crate::types::busy!("fd {number} is an io_uring that another descriptor leads to as well");
            } else {
                self.rings.insert((process, number));
                descriptors.rings.push(number);
            }
        }
        for batch in entries.chunks(FDS_AT_ONCE) {
            let copies = remote.take(&batch.iter().map(|(number, _)| *number).collect::<Vec<_>>())?;
            ensure!(copies.len() == batch.len(), "not all of its descriptors could be passed");
            for ((number, info), copy) in batch.iter().zip(copies) {
                let (number, flags) = (*number, info.radix("flags", 8)? as i32);
                let locks = Lock::capture(info).with_context(|| format!("fd {number}"))?;
                let has_owner = flags & libc::O_ASYNC != 0 || has_owner(&copy);
                let description =
                    self.enter(copy, info.clone(), Some(number)).with_context(|| format!("fd {number}"))?;
                self.held[description.0].holder.get_or_insert((process, remote.pid, number));
                self.numbers.insert((process, number), description);
                // Asking for this makes the process the owner, which is all that shows of it.
                ensure!(
                    !(has_owner && self.held[description.0].file.is_dir()),
                    "fd {number} is a directory that is watched with `F_NOTIFY`, which cannot be saved"
                );
                let owner = has_owner.then(|| owner(remote, number)).transpose()?;
                descriptors.list.push(Descriptor {
                    number,
                    description,
                    close_on_exec: flags & libc::O_CLOEXEC != 0,
                    locks,
                    owner,
                });
            }
        }
        Ok(descriptors)
    }
}

fn has_owner(fd: &OwnedFd) -> bool {
    let mut owner = [0i32; 2];
    // SAFETY: there is room for an `f_owner_ex`.
    unsafe {
        libc::fcntl(fd.as_raw_fd(), F_GETSIG) > 0
            || libc::fcntl(fd.as_raw_fd(), F_GETOWN_EX, owner.as_mut_ptr()) == 0 && owner[1] != 0
    }
}

fn owner(remote: &Remote, number: RawFd) -> Result<[i32; 3]> {
    let [signal, owner] =
        remote.each([call!(SYS_fcntl, number, F_GETSIG), call!(SYS_fcntl, number, F_GETOWN_EX, room(8))])?;
    let [kind, id] = owner.get();
    Ok([signal.result as i32, kind, id])
}

impl Descriptor {
    pub(super) fn has_flock(&self) -> bool {
        self.locks.iter().any(Lock::is_flock)
    }
}

impl Descriptors {
    /// Gives each owner the id by which the job knows it.
    pub fn name_owners(&mut self, job: &Job) {
        for [_, _, id] in self.list.iter_mut().filter_map(|descriptor| descriptor.owner.as_mut()) {
            *id = job.known(*id).0;
        }
    }

    /// Gives a process that has no descriptor but the agent's its own, at their numbers.
    pub fn restore(&self, remote: &Remote, restore: &Restore) -> Result<()> {
        let wanted: HashSet<RawFd> =
            self.list.iter().map(|descriptor| descriptor.number).chain(self.rings.iter().copied()).collect();
        if wanted.contains(&remote.far_end()) {
            remote.move_far_end((0..).find(|number| !wanted.contains(number)).unwrap_or_default())?;
        }
        for batch in self.list.chunks(FDS_AT_ONCE) {
            let ours = batch.iter().map(|descriptor| Ok(restore.description(descriptor.description)?.as_raw_fd()));
            // Each arrives at or below its place, so moving the highest first overwrites none.
            let arrived = remote.give(&ours.collect::<Result<Vec<_>>>()?)?;
            let moves = batch.iter().zip(arrived).rev().flat_map(|(descriptor, arrived)| {
                let flags = if descriptor.close_on_exec { libc::O_CLOEXEC } else { 0 };
                match arrived == descriptor.number {
                    true => vec![call!(SYS_fcntl, arrived, libc::F_SETFD, descriptor.close_on_exec)],
                    false => vec![call!(SYS_dup3, arrived, descriptor.number, flags), call!(SYS_close, arrived)],
                }
            });
            remote.run(moves).context("cannot give it its descriptors; `ulimit -Hn` may be lower than it was")?;
        }
        // Closing any descriptor of a file drops the process's record locks on it, so these come after all moves.
        for Descriptor { number, description, locks, owner, .. } in &self.list {
            let description = &restore.image.descriptions[description.0];
            let name = description.name.display();
            remote
                .run(locks.iter().map(|lock| lock.call(*number)))
                .with_context(|| format!("cannot lock {name} again; something else holds it"))?;
            if let Some([signal, kind, id]) = owner {
                let calls = [
                    call!(SYS_fcntl, *number, F_SETSIG, *signal),
                    call!(SYS_fcntl, *number, F_SETOWN_EX, data(&[*kind, restore.inner(TaskId(*id))])).may_fail(),
                ];
                let start = (description.flags & libc::O_ASYNC != 0)
                    .then(|| call!(SYS_fcntl, *number, libc::F_SETFL, description.flags));
                remote.run(calls.into_iter().chain(start))?;
            }
        }
        Ok(())
    }
}
