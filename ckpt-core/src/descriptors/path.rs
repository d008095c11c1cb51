//! What is simply opened again by its path: regular files, directories, and devices that have no state.

use super::locks::Lock;
use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::files::{FileId, open_own};
use crate::proc::{self, Fields};
use crate::restore::Restore;
use crate::types::{BytePath, Bytes, TaskId};
use anyhow::{Context, Result};
use minicbor::{Decode, Encode};
use nix::unistd::{Pid, Whence, lseek};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// `null`, `zero`, `full`, `random` and `urandom`, under major number 1.
const STATELESS_MINORS: [u32; 5] = [3, 5, 7, 8, 9];
const KERNEL_FILE_SYSTEMS: [i64; 4] =
    [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC, libc::CGROUP_SUPER_MAGIC, libc::CGROUP2_SUPER_MAGIC];

#[derive(Debug, Encode, Decode)]
pub struct Opened {
    #[n(0)]
    id: DescriptionId,
    #[n(1)]
    target: Target,
    #[n(2)]
    offset: i64,
    /// For a directory that is being listed, the name that comes next, which is empty at the end.
    #[n(3)]
    next: Option<Bytes>,
}

#[derive(Debug, Encode, Decode)]
enum Target {
    #[n(0)]
    File(#[n(0)] FileId),
    #[n(1)]
    Path(#[n(0)] BytePath),
    /// A view of the kernel, such as a file in `/proc`, with the ids that the job knows.
    #[n(2)]
    Kernel(#[n(0)] BytePath),
    #[n(3)]
    RemovedDirectory,
}

/// Changes the process and thread ids in a path under `/proc`.
fn with_ids(path: &Path, change: impl Fn(i32) -> i32) -> PathBuf {
    let previous = [None].into_iter().chain(path.iter().map(Some));
    let parts =
        path.iter().zip(previous).map(|(part, previous)| match part.to_str().and_then(|digits| digits.parse().ok()) {
            Some(id) if previous.is_some_and(|previous| previous == "proc" || previous == "task") => {
                change(id).to_string().into()
            }
            _ => part.to_owned(),
        });
    parts.collect()
}

/// Reads on in a directory, and gives the first name, which is empty at the end.
fn read_names(directory: impl AsFd) -> Option<Bytes> {
    const NAME: usize = std::mem::offset_of!(libc::dirent64, d_name);
    let mut entries = [0u8; 1024];
    // SAFETY: there is room for that many bytes.
    let length = unsafe {
        libc::syscall(libc::SYS_getdents64, directory.as_fd().as_raw_fd(), entries.as_mut_ptr(), entries.len())
    };
    (length >= 0).then(|| entries[NAME..].iter().copied().take_while(|byte| *byte != 0).collect::<Vec<_>>().into())
}

/// Leaves the place of `directory` itself alone.
fn name_at(directory: impl AsFd, offset: i64) -> Option<Bytes> {
    let own = std::fs::File::open(proc::own(&directory)).ok()?;
    lseek(&own, offset, Whence::SeekSet).ok()?;
    read_names(own)
}

impl Resource for Opened {
    fn claims(held: &Held) -> bool {
        let (kind, device) = (held.file.file_type(), held.file.rdev());
        let stateless =
            kind.is_char_device() && libc::major(device) == 1 && STATELESS_MINORS.contains(&libc::minor(device));
        held.link.is_absolute() && (kind.is_file() || kind.is_dir() || stateless || held.flags & libc::O_PATH != 0)
    }

    fn capture(held: &[&Held], _: &Table, capture: &mut Capture) -> Result<Vec<Self>> {
        each(held, |held| {
            let target = if KERNEL_FILE_SYSTEMS.contains(&held.file_system()) {
                Target::Kernel((&with_ids(&held.link, |inner| capture.job.known(inner).0)).into())
            } else if held.file.is_file() {
                Target::File(capture.files.opened(&held.fd, held.flags)?)
            } else if held.file.is_dir() && held.file.nlink() == 0 {
                Target::RemovedDirectory
            } else {
                Target::Path((&held.link).into())
            };
            let offset = held.info.number("pos")?;
            let is_listed = offset != 0 && held.file.is_dir() && matches!(target, Target::Path(_));
            Ok(Self { id: held.id, target, offset, next: is_listed.then(|| name_at(&held.fd, offset)).flatten() })
        })
    }

    fn open(&self, restore: &mut Restore) -> Result<Made> {
        let flags = restore.image.description(self.id)?.flags;
        let file = match &self.target {
            Target::File(file) => {
                if flags & libc::O_APPEND != 0 || flags & libc::O_ACCMODE == libc::O_RDWR {
                    restore.witness.journal.held_open(restore.files.path(*file)?, flags & libc::O_APPEND != 0);
                }
                restore.files.open(*file, flags)?
            }
            Target::Path(path) => {
                let path = restore.map.apply(path);
                restore.files.open_inside(&path, flags).with_context(|| format!("cannot open {}", path.display()))?
            }
            Target::Kernel(path) => restore
                .files
                .open_inside(&with_ids(path, |known| restore.inner(TaskId(known))), flags)
                .or_else(|_| {
                    restore.notes.push(format!("{} is not there any more, and now reads as empty", path.display()));
                    open_own("/dev/null".as_ref(), flags & libc::O_ACCMODE)
                })?,
            Target::RemovedDirectory => open_own(tempfile::tempdir()?.path(), flags)?,
        };
        let given = self.locked_for_restart(&file, flags, restore);
        let file: OwnedFd = given.map_or(Ok(file.into()), OwnedFd::try_clone)?;
        if self.offset != 0 || given.is_some() {
            let sought = lseek(&file, self.offset, Whence::SeekSet);
            if matches!(self.target, Target::File(_)) {
                sought.context("cannot find the job's place in a file")?;
            }
        }
        // A place in a directory means something else in a copy of it.
        match (&self.next, &self.target) {
            (Some(next), _) if next.is_empty() => while read_names(&file).is_some_and(|name| !name.is_empty()) {},
            (Some(_), Target::Path(path)) if name_at(&file, self.offset) != self.next => restore.notes.push(format!(
                "the job was listing {}, whose order has changed; it may now miss names, or get them twice",
                restore.map.apply(path).display()
            )),
            _ => {}
        }
        Ok(vec![(self.id, file)])
    }
}

impl Opened {
    /// The restart's own descriptor for `file`, if it holds the job's lock under the same number, as after
    /// `flock FILE ckpt-run --resume`. No other could take that lock.
    fn locked_for_restart<'a>(&self, file: &std::fs::File, flags: i32, restore: &'a Restore) -> Option<&'a OwnedFd> {
        let identity = |file: std::io::Result<std::fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let had_lock = |number| {
            let mut all = restore.image.live().flat_map(|(_, live)| &live.descriptors.list);
            all.any(|own| (own.number, own.description) == (number, self.id) && own.has_flock())
        };
        let has_lock = |fd: &OwnedFd| -> Result<bool> {
            let info = Fields::of_descriptor(Pid::this(), fd.as_raw_fd())?;
            Ok((info.radix("flags", 8)? as i32 ^ flags) & libc::O_ACCMODE == 0
                && Lock::capture(&info)?.iter().any(Lock::is_flock))
        };
        let given = restore.inherited.iter().find(|given| {
            given.number > 2
                && identity(proc::own(&given.fd).metadata()) == identity(file.metadata())
                && has_lock(&given.fd).unwrap_or(false)
                && had_lock(given.number)
        });
        given.map(|given| &given.fd)
    }

    /// A path that must exist before the job can be restarted.
    pub(super) fn needs(&self) -> Option<&Path> {
        if let Target::Path(path) = &self.target { Some(path) } else { None }
    }
}
