//! The regular files that a job has open or mapped, has read as inputs, or keeps as scratch.

mod aside;
mod capture;
mod refill;
mod restore;

pub use aside::Aside;
pub use capture::{Files, Known, Unsynced};
pub(crate) use refill::LAUNCHER_DELAY;
pub(crate) use restore::cut_unsynced;
pub use restore::{Finding, Opened, Rollback, put_back_outputs, rewind_streams};

use crate::contents::ContentId;
use crate::types::{BytePath, Span};
use minicbor::{Decode, Encode};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

/// A file that may be rewritten in place is stored with each checkpoint up to this size. A larger one is only hashed.
pub const REWRITABLE_LIMIT: u64 = 1 << 30;
/// Up to this size, a file that is only written is stored, and a file that is only read is hashed.
pub const SMALL_LIMIT: u64 = 64 << 20;

/// An index into an image's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct FileId(#[n(0)] pub usize);

#[derive(Clone, Debug, Encode, Decode)]
pub struct File {
    #[n(0)]
    pub path: BytePath,
    #[n(1)]
    pub mode: u32,
    #[n(2)]
    pub stamp: Stamp,
    #[n(3)]
    pub role: Role,
    /// What the file held within `covered`, stored or hashed.
    #[n(4)]
    pub content: Option<ContentId>,
    #[n(5)]
    pub covered: Vec<Span>,
    /// Whether the job has it open or mapped.
    #[n(6)]
    pub held: bool,
    /// Whether a change from outside makes the job another job.
    #[n(7)]
    pub input: bool,
    /// Whether the job has made it in one of the node's own temporary directories.
    #[n(8)]
    pub scratch: bool,
    /// The stream that a launcher on another host has been found to write to it.
    #[n(9)]
    pub sought: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub enum Role {
    /// Only read.
    #[n(0)]
    Source,
    /// Code or system data. The mapped parts are stored, and stand in for a file that has been updated or removed.
    #[n(1)]
    Library,
    /// Written. A restart puts it back as it was.
    #[n(2)]
    Output {
        #[n(0)]
        append_only: bool,
    },
    /// A standard stream. It is stored whole, since a shell truncates it before ckpt runs again. One that is not
    /// held is where the job's output is forwarded to.
    #[n(3)]
    Stream {
        /// Others may append to it too, so it is never cut.
        #[n(0)]
        shared: bool,
    },
    /// It has no name, and lives on a disk.
    #[n(4)]
    Deleted,
    /// It has no name, and lives in memory.
    #[n(5)]
    Memory {
        #[n(0)]
        seals: i32,
    },
}

/// What tells one state of a file from another without reading it. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Stamp {
    #[n(0)]
    pub size: u64,
    #[n(1)]
    pub modified: i64,
    #[n(2)]
    pub changed: i64,
    #[n(3)]
    pub device: u64,
    #[n(4)]
    pub inode: u64,
}

const SECOND: i64 = 1_000_000_000;

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        let time = |seconds: i64, nanoseconds| seconds.saturating_mul(SECOND).saturating_add(nanoseconds);
        let (modified, changed) = (time(file.mtime(), file.mtime_nsec()), time(file.ctime(), file.ctime_nsec()));
        Self { size: file.len(), modified, changed, device: file.dev(), inode: file.ino() }
    }

    /// Whether the two could be copies of each other. Some tools keep only whole seconds.
    pub fn resembles(&self, other: &Self) -> bool {
        let whole = |time: i64| time - time.rem_euclid(SECOND);
        self.size == other.size && (self.modified == other.modified || whole(self.modified) == other.modified)
    }

    pub fn modified(&self) -> SystemTime {
        let distance = Duration::from_nanos(self.modified.unsigned_abs());
        if self.modified < 0 { SystemTime::UNIX_EPOCH - distance } else { SystemTime::UNIX_EPOCH + distance }
    }

    /// Whether a later change is sure to show. Timestamps are coarse, so one that comes soon after another may not.
    pub fn is_settled(&self) -> bool {
        crate::sys::nanoseconds(libc::CLOCK_REALTIME) as i64 - self.changed > 2 * SECOND
    }
}

/// Opens a file of this user's whatever its mode: a job may hold a descriptor that its file's mode no longer allows.
pub fn open_own(path: &std::path::Path, flags: i32) -> std::io::Result<fs::File> {
    use std::os::unix::fs::PermissionsExt;
    let flags = nix::fcntl::OFlag::from_bits_retain(flags | libc::O_CLOEXEC);
    let open = || {
        Ok(fs::File::from(nix::fcntl::open(
            path,
            flags,
            nix::sys::stat::Mode::S_IRUSR | nix::sys::stat::Mode::S_IWUSR,
        )?))
    };
    open().or_else(|denied: std::io::Error| {
        let Some(mode) = fs::metadata(path)
            .ok()
            .filter(|_| denied.raw_os_error() == Some(libc::EACCES))
            .map(|file| file.permissions())
        else {
            return Err(denied);
        };
        fs::set_permissions(path, fs::Permissions::from_mode(mode.mode() | 0o600)).map_err(|_| denied)?;
        let opened = open();
        fs::set_permissions(path, mode).and(opened)
    })
}

/// Makes the changes to a file's directory durable.
pub fn sync_parent(path: &std::path::Path) {
    _ = path.parent().map(|parent| fs::File::open(parent).and_then(|parent| parent.sync_all()));
}
