//! Pipes and FIFOs, with their unread data.

use super::{DescriptionId, Held, Made, Resource, Table};
use crate::capture::Capture;
use crate::files::open_own;
use crate::proc;
use crate::restore::Restore;
use crate::sys::{self, IntegerRequest};
use crate::types::{BytePath, Bytes};
use anyhow::{Context, Result, ensure};
use libc::{O_ACCMODE, O_DIRECT, O_NONBLOCK, O_RDONLY, O_RDWR, O_WRONLY};
use minicbor::{Decode, Encode};
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, tee};
use nix::sys::stat::Mode;
use nix::unistd::{mkfifo, pipe2, read, write};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

#[derive(Debug, Encode, Decode)]
pub struct Pipe {
    #[n(0)]
    ends: Vec<DescriptionId>,
    /// A FIFO's path and mode.
    #[n(1)]
    name: Option<(BytePath, u32)>,
    #[n(2)]
    capacity: i32,
    /// What each read gives. There are several only in packet mode.
    #[n(3)]
    unread: Vec<Bytes>,
    /// Whether its other end was outside the job.
    #[n(4)]
    leads_outside: bool,
    /// The readers of a FIFO that have yet to see a writer, and so do not find it hung up.
    #[cbor(n(5), default)]
    early: Vec<DescriptionId>,
}

fn new_pipe() -> nix::Result<(OwnedFd, OwnedFd)> {
    pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)
}

fn resize(pipe: impl AsFd, capacity: i32) -> Result<()> {
    if fcntl(&pipe, FcntlArg::F_GETPIPE_SZ)? != capacity {
        fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(capacity)).context("this user's pipes may hold no more")?;
    }
    Ok(())
}

/// Copies a pipe's data without taking it.
fn unread(ends: &[&Held], capacity: i32) -> Result<Vec<Bytes>> {
    let waiting = sys::request(&ends[0].fd, IntegerRequest::Unread, 0)? as usize;
    // Data that nothing in the job can read is not the job's any more, unless a reader opens the FIFO later.
    let reader = ends.iter().find(|end| end.flags & O_ACCMODE != O_WRONLY);
    let Some(reader) = reader.filter(|_| waiting > 0) else { return Ok(Vec::new()) };
    let (copy, inlet) = new_pipe()?;
    resize(&inlet, capacity)?;
    ensure!(tee(&reader.fd, &inlet, waiting, SpliceFFlags::SPLICE_F_NONBLOCK)? == waiting, "cannot copy its data");
    let mut buffer = vec![0; waiting];
    Ok(std::iter::from_fn(|| read(&copy, &mut buffer).ok().map(|length| buffer[..length].to_vec().into())).collect())
}

fn is_alone(end: &Held) -> bool {
    sys::ready(&end.fd, 0, Duration::ZERO) & (libc::POLLHUP | libc::POLLERR) != 0
}

/// A copy of an empty pipe ends at once only if it has no writer.
fn lacks_writer(readers: &[&Held]) -> Result<bool> {
    if readers.iter().any(|reader| is_alone(reader)) {
        return Ok(true);
    }
    let (_copy, inlet) = new_pipe()?;
    Ok(tee(&readers[0].fd, &inlet, 1, SpliceFFlags::SPLICE_F_NONBLOCK) == Ok(0))
}

impl Resource for Pipe {
    fn claims(held: &Held) -> bool {
        held.file.file_type().is_fifo()
    }

    fn capture(held: &[&Held], _: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        let mut pipes: BTreeMap<_, Vec<&Held>> = BTreeMap::new();
        held.iter().for_each(|end| pipes.entry((end.file.dev(), end.file.ino())).or_default().push(end));
        let capture = |ends: Vec<&Held>| {
            let (first, all) = (ends[0], |access| ends.iter().all(|end| end.flags & O_ACCMODE == access));
            let capacity = fcntl(&first.fd, FcntlArg::F_GETPIPE_SZ)?;
            let name =
                (first.link.is_absolute() && first.file.nlink() > 0).then(|| ((&first.link).into(), first.file.mode()));
            let unwritten = first.link.is_absolute() && all(O_RDONLY) && lacks_writer(&ends)?;
            Ok(Self {
                unread: unread(&ends, capacity).with_context(|| format!("{first} (a pipe)"))?,
                leads_outside: (all(O_RDONLY) || all(O_WRONLY)) && !unwritten && !is_alone(first),
                early: ends.iter().filter(|end| unwritten && !is_alone(end)).map(|end| end.id).collect(),
                ends: ends.iter().map(|end| end.id).collect(),
                name,
                capacity,
            })
        };
        pipes.into_values().map(capture).collect()
    }

    fn open(&self, restore: &mut Restore) -> Result<Made> {
        // While both ends are held here, opening either does not wait.
        let (_reader, writer) = match &self.name {
            None => new_pipe().map(|(reader, writer)| (Some(reader), writer))?,
            Some((path, mode)) => {
                let path = restore.map.apply(path);
                if path.symlink_metadata().is_err() {
                    mkfifo(&path, Mode::from_bits_truncate(*mode))
                        .with_context(|| format!("cannot make {}", path.display()))?;
                }
                ckpt_storage::private::check_way(&path)?;
                ensure!(path.metadata()?.file_type().is_fifo(), "{} is no longer a FIFO", path.display());
                (None, open_own(&path, O_RDWR | O_NONBLOCK)?.into())
            }
        };
        resize(&writer, self.capacity)?;
        if self.unread.len() > 1 {
            fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK | OFlag::O_DIRECT))?;
        }
        for packet in &self.unread {
            ensure!(write(&writer, packet)? == packet.len(), "a pipe's data does not fit in it");
        }
        if self.leads_outside {
            restore.notes.push(match &self.name {
                None => "a pipe led outside the job, and now reads as closed".into(),
                Some((path, _)) => format!(
                    "the FIFO {} led outside the job, and reads as closed unless its other end is open again",
                    restore.map.apply(path).display()
                ),
            });
        }
        let open = |id: &DescriptionId| {
            let flags = restore.image.description(*id)?.flags & !O_DIRECT;
            Ok((*id, open_own(&proc::own(&writer), flags)?.into()))
        };
        let mut made = self.ends.iter().filter(|id| !self.early.contains(id)).map(open).collect::<Result<Made>>()?;
        if !self.early.is_empty() {
            // They are opened while there is no writer.
            let open_reader = |end: &OwnedFd| open_own(&proc::own(end), O_RDONLY | O_NONBLOCK).map(OwnedFd::from);
            let reader = open_reader(&writer)?;
            drop(writer);
            for id in &self.early {
                made.push((*id, open_reader(&reader)?));
            }
        }
        Ok(made)
    }
}
