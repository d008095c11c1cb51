//! The descriptors that the job was given: its standard streams, and any other pipe, socket or terminal.

use super::{DescriptionId, Held, Made, Relay, Resource, Table, each};
use crate::capture::Capture;
use crate::files::{FileId, Role, Stamp, open_own};
use crate::image::Image;
use crate::proc;
use crate::restore::Restore;
use crate::sys;
use crate::types::PathMap;
use anyhow::Result;
use minicbor::{Decode, Encode};
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::unistd::{AccessFlags, Pid, Whence, access, geteuid, lseek};
use std::fs::{self, Metadata};
use std::io::IsTerminal;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A descriptor that the job gets from whoever starts it.
pub struct Inherited {
    pub number: RawFd,
    pub fd: OwnedFd,
    /// Whether it came in append mode, which means that others may write to it. `make` turns that mode on for itself.
    appends: bool,
    pub outlet: Option<Outlet>,
    pub relay: Option<Arc<Relay>>,
    /// For a regular file that is not appended to: its offset and its state when it was given.
    pub(crate) start: Option<(u64, Stamp)>,
    /// For one that is: its length then.
    pub(crate) appended_at: Option<u64>,
}

/// The file that something outside the job forwards a stream to.
#[derive(Clone)]
pub struct Outlet {
    pub path: PathBuf,
    pub appends: bool,
}

impl Inherited {
    /// Those that this process was given, and that a program which it starts gets too.
    pub fn all() -> Result<Vec<Self>> {
        let inherited = proc::numbers(Pid::this(), "fd")?.into_iter().filter_map(|number| {
            // SAFETY: no other thread runs yet, and a number that is no longer open only makes the call fail.
            let fd = unsafe { BorrowedFd::borrow_raw(number) };
            fcntl(fd, FcntlArg::F_GETFD).ok().filter(|flags| flags & FdFlag::FD_CLOEXEC.bits() == 0)?;
            let appends = fcntl(fd, FcntlArg::F_GETFL).ok()? & libc::O_APPEND != 0;
            let file = fs::metadata(proc::own(&fd)).ok().filter(Metadata::is_file);
            let appended_at = file.as_ref().filter(|_| appends).map(Metadata::len);
            let start = file
                .filter(|_| !appends)
                .and_then(|file| Some((lseek(fd, 0, Whence::SeekCur).ok()? as u64, Stamp::of(&file))));
            Some(fd.try_clone_to_owned().map(|fd| Self {
                number,
                fd,
                appends,
                outlet: None,
                relay: None,
                start,
                appended_at,
            }))
        });
        Ok(inherited.collect::<Result<_, _>>()?)
    }

    pub fn interpose_relay(&mut self, seeks: bool) -> Result<()> {
        let (relay, inlet) = Relay::to(self.fd.try_clone()?, seeks)?;
        (self.relay, self.fd) = (Some(Arc::new(relay)), inlet);
        Ok(())
    }

    /// Where what the job writes ends up.
    pub(crate) fn sink(&self) -> BorrowedFd<'_> {
        self.relay.as_ref().map_or(self.fd.as_fd(), |relay| relay.sink())
    }

    fn metadata(&self) -> Option<Metadata> {
        fs::metadata(proc::own(&self.fd)).ok()
    }

    /// Anything else, such as `/dev/null` or a file at a higher number, is like what the job opens itself.
    pub(super) fn is_stream(&self) -> bool {
        self.is_channel() || self.number <= 2 && self.metadata().is_some_and(|file| file.is_file())
    }

    pub fn is_channel(&self) -> bool {
        self.metadata().is_some_and(|file| file.file_type().is_fifo() || file.file_type().is_socket())
            || self.fd.is_terminal()
    }

    /// Whether this is a regular file, and if so whether it is the one at `path`.
    pub(crate) fn is_file(&self, path: &Path) -> Option<bool> {
        let own = self.metadata().filter(Metadata::is_file)?;
        Some(path.metadata().is_ok_and(|other| (other.dev(), other.ino()) == (own.dev(), own.ino())))
    }
}

#[derive(Debug, Encode, Decode)]
pub struct Stream {
    #[n(0)]
    pub id: DescriptionId,
    #[n(1)]
    number: RawFd,
    /// If it was a regular file: which, and the offset.
    #[n(2)]
    file: Option<(FileId, u64)>,
    /// An earlier stream with the same description, as after `2>&1`.
    #[n(3)]
    twin: Option<(DescriptionId, RawFd)>,
    #[n(4)]
    reopened: bool,
}

/// Another user may have opened the file for the job. It is then like a pipe: a restart cannot get at it.
fn can_reopen(held: &Held) -> bool {
    let wanted = if held.flags & libc::O_ACCMODE == libc::O_RDONLY { AccessFlags::R_OK } else { AccessFlags::W_OK };
    held.file.nlink() == 0
        || access(&held.link, wanted).is_ok()
        || held.link.metadata().is_ok_and(|file| file.uid() == geteuid().as_raw())
}

impl Stream {
    /// Its file, if the restart sends the rest to another.
    pub(super) fn redirected(&self, image: &Image, inherited: &[Inherited], map: &PathMap) -> Option<FileId> {
        let (id, _) = self.file?;
        let file = image
            .files
            .get(id.0)
            .filter(|file| matches!(file.role, Role::Stream { .. } | Role::Deleted | Role::Memory { .. }))?;
        let given = inherited.iter().find(|given| given.number == self.number && self.number != 0)?;
        (given.is_file(&map.apply(&file.path)) == Some(false)).then_some(id)
    }

    fn continue_file(&self, (file, offset): (FileId, u64), flags: i32, restore: &Restore) -> Result<OwnedFd> {
        let path = restore.files.path(file)?;
        let given =
            |number| restore.inherited.iter().find(|given| given.number == number && given.is_file(path) == Some(true));
        // If the restart's own stream leads to the file, they share it, so that ckpt's messages overwrite nothing.
        let fd = match given(self.number).or_else(|| given(self.twin?.1)) {
            Some(given) => given.fd.try_clone()?,
            None => restore.files.open(file, flags)?.into(),
        };
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags & (libc::O_APPEND | libc::O_NONBLOCK))))?;
        lseek(&fd, offset as i64, Whence::SeekSet)?;
        Ok(fd)
    }
}

impl Resource for Stream {
    fn claims(held: &Held) -> bool {
        held.inherited.is_some()
    }

    fn capture(streams: &[&Held], _: &Table, capture: &mut Capture) -> Result<Vec<Self>> {
        each(streams, |held| {
            let (number, mut file) = (held.inherited.unwrap_or_default(), None);
            if let Some(given) = capture
                .job
                .inherited
                .iter()
                .find(|given| given.number == number && held.file.is_file() && can_reopen(held))
            {
                file = Some((capture.files.stream(&given.fd, held.flags, given.appends)?, held.info.number("pos")?));
            }
            let shares = |other: &&&Held| {
                other.id < held.id && sys::compare_descriptions(&other.fd, &held.fd).is_ok_and(|order| order.is_eq())
            };
            let twin = streams.iter().find(shares).and_then(|other| Some((other.id, other.inherited?)));
            Ok(Self { id: held.id, number, file, twin, reopened: held.reopened })
        })
    }

    fn open(&self, restore: &mut Restore) -> Result<Made> {
        let description = restore.image.description(self.id)?;
        let given = restore.inherited.iter().find(|given| given.number == self.number);
        if let Some(file) =
            self.file.filter(|_| self.redirected(restore.image, &restore.inherited, restore.map).is_none())
        {
            let fd = self.continue_file(file, description.flags, restore)?;
            restore.inherited.retain(|given| given.number != self.number);
            let appends =
                restore.image.files.get(file.0.0).is_some_and(|file| file.role == Role::Stream { shared: true });
            restore.inherited.push(Inherited {
                number: self.number,
                fd: fd.try_clone()?,
                appends,
                outlet: None,
                relay: None,
                start: None,
                appended_at: None,
            });
            return Ok(vec![(self.id, fd)]);
        }
        let Some(given) = given.filter(|given| self.number <= 2 || given.is_stream()) else {
            restore.notes.push(format!(
                "the job's fd {} led outside it, to {}, and now reads as closed",
                self.number,
                description.name.display()
            ));
            return Ok(vec![(self.id, super::socket::closed()?)]);
        };
        let own_flags = self.reopened && given.metadata().is_some_and(|file| !file.is_file());
        let anew =
            own_flags.then(|| open_own(&proc::own(&given.fd), description.flags | libc::O_NOCTTY).ok()).flatten();
        let fd = anew.map_or_else(|| given.fd.try_clone(), |file| Ok(file.into()))?;
        if description.flags & libc::O_NONBLOCK != 0 {
            fcntl(&fd, FcntlArg::F_SETFL(OFlag::from_bits_retain(fcntl(&fd, FcntlArg::F_GETFL)?) | OFlag::O_NONBLOCK))?;
        }
        Ok(vec![(self.id, fd)])
    }
}
