//! What it takes to read a file: trust in whoever could have written it, and perhaps a key.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use minicbor::{Decode, Encode};
use nix::unistd::geteuid;

use crate::{ChunkId, Error, Fingerprint, Key, Result};

/// Whose files may be read. A checkpoint is code that runs with the rights of the user who restarts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Trust {
    /// Only files that this user owns and nobody else may write.
    #[default]
    #[n(0)]
    OwnerOnly,
    /// Any file.
    #[n(1)]
    Anyone,
}

impl Trust {
    /// [`check_way`](crate::private::check_way), unless anyone is trusted.
    pub fn check_way(self, path: &Path) -> Result<()> {
        if self == Self::Anyone { Ok(()) } else { crate::private::check_way(path) }
    }

    pub(crate) fn admit(self, path: &Path, metadata: &Metadata) -> Result<()> {
        let cause = if self == Self::Anyone {
            return Ok(());
        } else if metadata.uid() != geteuid().as_raw() {
            format!("belongs to another user (uid {})", metadata.uid())
        } else if metadata.mode() & 0o022 != 0 {
            format!("may be written by other users (mode {:o})", metadata.mode() & 0o7777)
        } else {
            return Ok(());
        };
        Err(Error::Untrusted { path: path.into(), cause })
    }
}

/// Listing, copying and removing checkpoints need no key, even if they were written with one.
#[derive(Clone, Default)]
pub struct Access {
    /// Whose files may be read.
    pub trust: Trust,
    /// What new data is encrypted with, and what data that is read must be authenticated by.
    pub key: Option<Key>,
}

impl Access {
    /// The id that a chunk with these bytes has.
    pub fn id_of(&self, plain: &[u8]) -> ChunkId {
        ChunkId::from(self.key.as_ref().map_or_else(|| blake3::hash(plain), |key| key.hash(plain)))
    }

    /// Fails unless the key is the one with which `path` was written, or there is none on either side.
    pub fn check_key(&self, path: &Path, written_with: Option<Fingerprint>) -> Result<()> {
        let cause = match (self.key.as_ref().map(Key::fingerprint), written_with) {
            (ours, theirs) if ours == theirs => return Ok(()),
            (None, _) => "is encrypted; give its key with --key-file",
            (_, None) => "is not encrypted, so no key can vouch for it; leave out --key-file and CKPT_KEY_FILE",
            _ => "is encrypted with another key; give that one with --key-file",
        };
        Err(Error::WrongKey { path: path.into(), cause })
    }
}
