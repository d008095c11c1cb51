//! What is simply opened again by its path: regular files, directories, and devices that have no state.

use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::files::{FileId, open_own};
use crate::restore::Restore;
use crate::types::{BytePath, TaskId};
use anyhow::{Context, Result};
use minicbor::{Decode, Encode};
use nix::unistd::{Whence, lseek};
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
            Ok(Self { id: held.id, target, offset: held.info.number("pos")? })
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
        if self.offset != 0 {
            let sought = lseek(&file, self.offset, Whence::SeekSet);
            if matches!(self.target, Target::File(_)) {
                sought.context("cannot find the job's place in a file")?;
            }
        }
        Ok(vec![(self.id, file.into())])
    }
}

impl Opened {
    /// A path that must exist before the job can be restarted.
    pub(super) fn needs(&self) -> Option<&Path> {
        if let Target::Path(path) = &self.target { Some(path) } else { None }
    }
}
