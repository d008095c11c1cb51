//! The handle on a directory of checkpoints.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::Context;
use crate::manifest::{Listing, Manifest, State};
use crate::{CheckpointId, Error, Reader, Result, Trust, Writer, private, remove, verify};

/// The checkpoints in a directory. Holds no descriptor and caches nothing.
///
/// The caller ensures that one [`Writer`] or [`Store::remove`] runs at a time. All else is safe beside either.
#[derive(Clone, Debug)]
pub struct Store {
    pub(crate) dir: Arc<Path>,
    pub(crate) trust: Trust,
}

impl Store {
    /// Opens an existing directory, which may hold other files too. Writes nothing.
    pub fn open(dir: &Path, trust: Trust) -> Result<Self> {
        private::check(dir, trust)?;
        // A process that is being restored changes its working directory.
        Ok(Self { dir: std::path::absolute(dir).cannot("locate", dir)?.into(), trust })
    }

    /// The checkpoints, oldest first, damaged ones included.
    pub fn ids(&self) -> Result<Vec<CheckpointId>> {
        Ok(Listing::read(self)?.ids(State::Committed).collect())
    }

    /// The summary given to [`Writer::commit`], verified. Reads nothing else.
    pub fn summary(&self, id: CheckpointId) -> Result<Vec<u8>> {
        Ok(Manifest::open(self, id)?.summary.bytes)
    }

    /// Begins a checkpoint.
    pub fn writer(&self) -> Result<Writer> {
        Writer::begin(self)
    }

    /// Opens a checkpoint, reads its body, and checks that each of its chunks is in a pack.
    pub fn reader(&self, id: CheckpointId) -> Result<Reader> {
        Reader::open(self, id)
    }

    /// Reads, decodes and hashes every chunk of every checkpoint, on all cores, and returns the damaged checkpoints.
    ///
    /// `progress` gets the stored bytes done and in all. What prevents a verdict, such as a file that is untrusted or
    /// in a newer format, fails the whole call.
    pub fn verify(&self, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Vec<(CheckpointId, Error)>> {
        verify::run(self, progress)
    }

    /// Removes those of `ids` that exist, clears up after killed writers, and returns the bytes freed.
    pub fn remove(&self, ids: &[CheckpointId]) -> Result<u64> {
        remove::run(self, ids)
    }

    pub(crate) fn packs(&self) -> PathBuf {
        self.dir.join("packs")
    }

    pub(crate) fn manifests(&self) -> PathBuf {
        self.dir.join("manifests")
    }
}
