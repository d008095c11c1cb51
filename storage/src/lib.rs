//! Stores checkpoints as content-addressed chunks. Knows nothing of processes.
//!
//! A [`Batch`] is a checkpoint in the making: its [`Writer`]s, in any processes of one node, append the chunks that the
//! [`Store`] lacks to one new pack, and it commits by renaming a manifest into place. A [`Reader`] takes each chunk from
//! the first [`Source`] that has it intact: a store, another node, or [`Parity`]. A [`Transfer`] completes a checkpoint in
//! one store from such sources, which is how it is drained, mirrored and healed. `docs/format.md` describes the files.

#![deny(unsafe_code)]
#![warn(missing_docs)]

mod access;
mod batch;
mod catalog;
mod chain;
mod claims;
mod codec;
mod collect;
mod errand;
mod error;
mod file;
#[cfg(test)]
mod fuzz;
mod holding;
mod id;
mod inflow;
mod key;
mod manifest;
mod pack;
mod parity;
mod planted;
pub mod private;
mod reader;
mod record;
mod remove;
mod source;
mod store;
mod transfer;
mod turn;
mod verify;
mod writer;

pub use access::{Access, Trust};
pub use batch::{Batch, Invitation};
pub use chain::{Chain, read_through};
pub use errand::{Errand, Pulse};
pub use error::{Error, Result};
pub use file::reserve;
pub use id::{CheckpointId, ChunkId, Label};
pub use inflow::Inflow;
pub use key::{Fingerprint, Key};
pub use pack::Entry;
pub use parity::{Copies, Group, Parity};
pub use reader::{ReadLane, Reader};
pub use source::{Source, Sources, Supply, Take, Tap};
pub use store::Store;
pub use transfer::Transfer;
pub use turn::Standing;
pub use writer::{Part, WriteLane, Writer};

/// The most plain bytes that a chunk holds.
pub const CHUNK_BYTES: usize = 256 << 10;

/// Whether every byte is zero.
pub fn is_zero(bytes: &[u8]) -> bool {
    // A fold without branches compiles to vector instructions; the exit is taken between blocks.
    let zero = |block: &[u8]| block.iter().fold(0, |seen, byte| seen | byte) == 0;
    let (blocks, rest) = bytes.as_chunks::<128>();
    blocks.iter().all(|block| zero(block)) && zero(rest)
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Runs `work` on this thread and on as many more as can be started, and gives the first error.
fn on_threads(threads: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads).flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, &work)).collect();
        let own = work();
        others
            .into_iter()
            .map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .fold(own, Result::and)
    })
}
