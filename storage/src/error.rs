//! What can go wrong, and whether it means that stored data is lost.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::libc;

use crate::{CHUNK_BYTES, CheckpointId, ChunkId, record};

/// The result of an operation on a store.
pub type Result<T> = std::result::Result<T, Error>;

/// Each message is complete in itself: it names the file and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("{} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, cause: String },

    #[error("there is no checkpoint {id}: {} is missing", path.display())]
    NoCheckpoint { path: PathBuf, id: CheckpointId },

    #[error("{} {cause}; if you trust everyone who could have written it, pass --trust", path.display())]
    Untrusted { path: PathBuf, cause: String },

    #[error(
        "{} belongs to another user (uid {owner}), who may have planted it in a shared directory; have it removed, or use another path",
        path.display()
    )]
    Planted { path: PathBuf, owner: u32 },

    #[error(
        "{} is in storage format {version}, and this ckpt reads up to format {}; use a newer ckpt",
        path.display(),
        record::VERSION
    )]
    NewerFormat { path: PathBuf, version: u32 },

    #[error("no space for {}: {cause}; free some space or keep fewer checkpoints", path.display())]
    NoSpace { path: PathBuf, cause: String },

    #[error("{} {cause}", path.display())]
    WrongKey { path: PathBuf, cause: &'static str },

    #[error("{} has not answered for {seconds} s", path.display())]
    Stalled { path: PathBuf, seconds: u64 },

    #[error("{} has been removed, or taken over by another ckpt, while this one was changing it", path.display())]
    Displaced { path: PathBuf },

    #[error("the transfer has been called off")]
    CalledOff,

    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: Arc<io::Error> },

    #[error("a chunk holds 1 to {CHUNK_BYTES} bytes, not {0}")]
    ChunkLength(usize),

    #[error("the description of one part of a checkpoint holds up to 2 GiB, not {0} bytes")]
    BodyLength(usize),

    #[error("{} has no chunk {id} of {len} bytes", path.display())]
    NoChunk { path: PathBuf, id: ChunkId, len: usize },
}

impl Error {
    /// Whether stored data is corrupt, truncated or missing, so that only another checkpoint can help.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::NoCheckpoint { .. })
    }

    /// Of the reasons why no copy would do: while one is merely out of reach, nothing is known to be lost.
    pub(crate) fn gravest(errors: impl IntoIterator<Item = Self>) -> Option<Self> {
        errors.into_iter().min_by_key(|error| (error.is_damage(), matches!(error, Self::NoCheckpoint { .. })))
    }

    #[allow(missing_docs)]
    pub fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.into(), cause: cause.to_string() }
    }
}

/// Attaches a file's name to an error of the operating system.
pub(crate) trait Context<T> {
    /// `action` completes "cannot ... PATH".
    fn cannot(self, action: &'static str, path: &Path) -> Result<T>;

    /// For reads of stored bytes, where some errors mean that the bytes are gone.
    fn reading(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(Into::into).map_err(|cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Error::NoSpace { path: path.into(), cause: cause.to_string() }
            }
            _ => Error::Io { action, path: path.into(), cause: Arc::new(cause) },
        })
    }

    fn reading(self, path: &Path) -> Result<T> {
        match self.map_err(Into::into) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(Error::damaged(path, "it is cut short")),
            // Bad sectors and the checksums of file systems show as these.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN)) => {
                Err(Error::damaged(path, cause))
            }
            other => other.cannot("read", path),
        }
    }
}

/// Turns "no such file" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
