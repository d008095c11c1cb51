//! Stores checkpoints as content-addressed chunks. Knows nothing of processes.
//!
//! A [`Writer`] appends the chunks that the [`Store`] lacks to one new pack, and commits by renaming a manifest into
//! place. A [`Reader`] finds a manifest's chunks through the indexes of the packs, so chunks can move between packs
//! while manifests never change. `docs/format.md` describes the files.

#![deny(unsafe_code)]
#![warn(missing_docs)]

mod catalog;
mod codec;
mod collect;
mod error;
mod fetch;
mod file;
mod id;
mod manifest;
mod pack;
pub mod private;
mod reader;
mod record;
mod remove;
mod store;
mod verify;
mod writer;

pub use error::{Error, Result};
pub use file::{Trust, reserve};
pub use id::{CheckpointId, ChunkId};
pub use reader::{ReadLane, Reader};
pub use store::Store;
pub use writer::{WriteLane, Writer};

/// The most plain bytes that a chunk holds.
pub const CHUNK_BYTES: usize = 256 << 10;

/// Whether every byte is zero.
pub fn is_zero(bytes: &[u8]) -> bool {
    // A fold without branches compiles to vector instructions; the exit is taken between blocks.
    let zero = |block: &[u8]| block.iter().fold(0, |seen, byte| seen | byte) == 0;
    let (blocks, rest) = bytes.as_chunks::<128>();
    blocks.iter().all(|block| zero(block)) && zero(rest)
}
