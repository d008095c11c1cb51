//! Where the chunks of a checkpoint can come from. Chunks pass as they are stored, so none of this needs a key.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{CheckpointId, ChunkId, Entry, Error, Result};

/// The places that may hold a copy of one store's checkpoints, nearest first.
pub type Sources = Vec<Arc<dyn Source>>;

/// A place that may hold a checkpoint.
pub trait Source: Send + Sync {
    /// What messages call the manifest.
    fn name(&self, id: CheckpointId) -> PathBuf;
    /// The bytes of the manifest, unchecked.
    fn manifest(&self, id: CheckpointId) -> Result<Vec<u8>>;
    /// Finds out which of these chunks of a checkpoint it has.
    fn open(&self, id: CheckpointId, wanted: &HashSet<ChunkId>) -> Result<Box<dyn Supply>>;
}

/// Owns no thread and shares no file offset or connection, so it keeps working in a child after `fork`.
pub trait Supply: Send + Sync {
    /// The copy that is tried first.
    fn entry(&self, id: ChunkId) -> Option<Entry>;
    /// The likeliest reason why it lacks a chunk.
    fn why_missing(&self) -> Error;
    /// The means for one thread to read.
    fn tap(&self) -> Box<dyn Tap + '_>;
    /// Reading is about to begin.
    fn prefetch(&self) {}
    /// The file and the offset of the copy that is tried first, if that file is open.
    fn locate(&self, _: ChunkId) -> Option<(&std::fs::File, u64, Entry)> {
        None
    }
}

/// Is given stored bytes that match their checksum, and may change them. It says what is wrong with them, if anything.
pub type Take<'a> = &'a mut dyn FnMut(&Entry, &mut [u8]) -> std::result::Result<(), &'static str>;

/// One thread's access to a [`Supply`].
pub trait Tap {
    /// Offers the copies of a chunk until one is taken. With `exactly`, only a copy with those very bytes will do.
    fn read(&mut self, id: ChunkId, exactly: Option<&Entry>, take: Take) -> Result<()>;
}
