//! Open descriptors, and the kernel objects behind them.
//!
//! To support a new kind, write a module whose state implements [`Resource`], and add it to the list below. A
//! descriptor that no kind claims fails the checkpoint by name.

mod epoll;
mod eventfd;
mod inet;
mod inotify;
mod io_uring;
mod locks;
mod mqueue;
mod netlink;
mod path;
mod pidfd;
mod pipe;
mod relay;
mod signalfd;
mod socket;
mod stream;
mod table;
mod terminal;
mod timerfd;
mod unix;

pub use io_uring::{Rings, ring_queue};
pub use relay::{LastWords, Relay};
pub use stream::{Inherited, Outlet};
pub use table::{Descriptor, Descriptors, Held, Table};

use crate::capture::Capture;
use crate::files::FileId;
use crate::freeze::Frozen;
use crate::restore::Restore;
use crate::types::BytePath;
use anyhow::{Context, Result, bail};
use minicbor::{Decode, Encode};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::os::fd::OwnedFd;
use std::path::Path;

/// An index into an image's descriptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct DescriptionId(#[n(0)] pub usize);

/// An open file description, which several descriptors may share.
#[derive(Debug, Encode, Decode)]
pub struct Description {
    /// As `F_GETFL` gives them.
    #[n(0)]
    pub flags: i32,
    /// What `/proc` called it.
    #[n(1)]
    pub name: BytePath,
}

type Made = Vec<(DescriptionId, OwnedFd)>;

/// One kind of kernel object.
trait Resource: Sized {
    fn claims(held: &Held) -> bool;

    /// Describes all of the job's descriptions of this kind, leaving them as they were.
    fn capture(held: &[&Held], table: &Table, capture: &mut Capture) -> Result<Vec<Self>>;

    /// Makes the object again, in the supervisor.
    fn open(&self, restore: &mut Restore) -> Result<Made>;

    /// Finishes it, once every description exists.
    fn fill(&self, _: &Restore) -> Result<()> {
        Ok(())
    }

    /// Does what only the job's own processes can, or what is best done last, once they have their descriptors.
    fn attach(&self, _: &Restore) -> Result<()> {
        Ok(())
    }
}

macro_rules! kinds {
    ($($number:literal $variant:ident($state:ty),)*) => {
        #[derive(Debug, Encode, Decode)]
        pub enum Object {
            $(#[n($number)] $variant(#[n(0)] $state),)*
        }

        impl Object {
            /// Lets each kind, in order, take the descriptions that it claims.
            fn capture(unclaimed: &mut Vec<&Held>, table: &Table, capture: &mut Capture) -> Result<Vec<Self>> {
                let mut objects = Vec::new();
                $(
                    let claimed: Vec<&Held> = unclaimed.extract_if(.., |held| <$state>::claims(held)).collect();
                    if !claimed.is_empty() {
                        objects.extend(<$state>::capture(&claimed, table, capture)?.into_iter().map(Self::$variant));
                    }
                )*
                Ok(objects)
            }

            fn open(&self, restore: &mut Restore) -> Result<Made> {
                match self { $(Self::$variant(state) => state.open(restore),)* }
            }

            fn fill(&self, restore: &Restore) -> Result<()> {
                match self { $(Self::$variant(state) => state.fill(restore),)* }
            }

            pub fn attach(&self, restore: &Restore) -> Result<()> {
                match self { $(Self::$variant(state) => state.attach(restore),)* }
            }
        }
    };
}

kinds! {
    0 Stream(stream::Stream),
    1 MessageQueue(mqueue::MessageQueue),
    2 PidFd(pidfd::PidFd),
    3 Path(path::Opened),
    4 Pipe(pipe::Pipe),
    5 Terminal(terminal::Terminal),
    6 Unix(unix::Sockets),
    7 Inet(inet::Sockets),
    8 Netlink(netlink::Netlink),
    9 EventFd(eventfd::EventFd),
    10 TimerFd(timerfd::TimerFd),
    11 SignalFd(signalfd::SignalFd),
    12 Inotify(inotify::Inotify),
    13 Epoll(epoll::Epoll),
}

pub fn capture(table: &Table, capture: &mut Capture) -> Result<(Vec<Description>, Vec<Object>)> {
    let mut unclaimed: Vec<&Held> = table.held.iter().collect();
    let objects = Object::capture(&mut unclaimed, table, capture)?;
    if let Some(held) = unclaimed.first() {
        bail!("{held} is {}, {}", held.link.display(), why_not(&held.link));
    }
    let descriptions = table.held.iter().map(|held| Description { flags: held.flags, name: (&held.link).into() });
    Ok((descriptions.collect(), objects))
}

/// Adds the data in Unix connections that have yet to be accepted. The table is out of date afterwards.
pub fn read_waiting(objects: &mut [Object], table: &Table, frozen: &Frozen, capture: &Capture) -> Result<()> {
    objects.iter_mut().try_for_each(|object| match object {
        Object::Unix(sockets) => sockets.read_waiting(table, frozen, &capture.tasks),
        _ => Ok(()),
    })
}

/// Says what kind of unsupported thing has this name.
pub fn why_not(name: &Path) -> &'static str {
    let name = name.to_string_lossy();
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    if starts(&["/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel/"]) {
        "a GPU, whose state cannot be saved"
    } else if starts(&["/dev/"]) {
        "a device whose state cannot be saved"
    } else {
        "which cannot be saved"
    }
}

/// Makes every description again, in the supervisor.
pub fn open_all(restore: &mut Restore) -> Result<()> {
    let image = restore.image;
    for object in &image.objects {
        let made = object.open(restore)?;
        restore.descriptions.extend(made);
    }
    image.objects.iter().try_for_each(|object| object.fill(restore))?;
    // What stood in for the far ends of sockets goes, which leaves those closed.
    restore.descriptions.retain(|id, _| id.0 < image.descriptions.len());
    let streams: Vec<DescriptionId> = image
        .objects
        .iter()
        .filter_map(|object| if let Object::Stream(stream) = object { Some(stream.id) } else { None })
        .collect();
    for (id, fd) in restore.descriptions.iter().filter(|(id, _)| !streams.contains(id)) {
        let Description { flags, name } = &image.descriptions[id.0];
        let set = |flags| fcntl(fd, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags & !libc::O_ASYNC)));
        if flags & libc::O_PATH == 0 {
            set(*flags)
                .or_else(|_| set(flags & !(libc::O_DIRECT | libc::O_NOATIME)))
                .with_context(|| format!("cannot set the flags of {}", name.display()))?;
        }
    }
    Ok(())
}

/// The files of output streams that this restart sends to other files.
pub fn redirected(image: &crate::image::Image, inherited: &[Inherited], map: &crate::types::PathMap) -> Vec<FileId> {
    let streams =
        image.objects.iter().filter_map(|object| if let Object::Stream(stream) = object { Some(stream) } else { None });
    streams.filter_map(|stream| stream.redirected(image, inherited, map)).collect()
}

/// Captures each description by itself, naming it in any error.
fn each<T>(held: &[&Held], mut capture: impl FnMut(&Held) -> Result<T>) -> Result<Vec<T>> {
    held.iter().map(|held| capture(held).with_context(|| format!("{held} ({})", held.link.display()))).collect()
}

/// The directories and devices that the job has open.
pub fn needed_paths(image: &crate::image::Image) -> impl Iterator<Item = &Path> {
    image.objects.iter().filter_map(|object| if let Object::Path(opened) = object { opened.needs() } else { None })
}
