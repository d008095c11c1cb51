//! What passes between a shim and its supervisor. A restored process holds its old shim, so this is part of the stored
//! format.

use crate::{Instruction, Tally};
use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

/// The supervisor's first message. Until it comes, a checkpoint may be under way that does not know of the library.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Greeting {
    /// Keeps the teams of one launch apart from another's.
    #[n(0)]
    pub step: u64,
    /// The rank that the launcher has started here, and how many it has started.
    #[n(1)]
    pub rank: u32,
    #[n(2)]
    pub ranks: u32,
    /// What the launcher has given this rank, as `NAME=VALUE`.
    #[n(3)]
    pub environment: Vec<ByteVec>,
    /// This node's `AT_HWCAP` and `AT_HWCAP2`. A restored process remembers those of the node that it started on.
    #[n(4)]
    pub hardware: [u64; 2],
    /// If the rank has been restarted, what its first launcher gave it. Its processes still have that.
    #[n(5)]
    pub first_environment: Option<Vec<ByteVec>>,
}

/// Every later one: the number of a wave, and its instruction.
pub type ToLibrary = (u64, Instruction);

#[derive(Debug, Encode, Decode)]
pub enum FromLibrary {
    /// MPI has started, so instructions can be followed from now on. At this address are three words: one that is not
    /// zero while a thread has the shim's lock, how many threads wait in the library, and a count of finished work.
    #[n(0)]
    Ready(#[n(0)] u64),
    #[n(1)]
    Report(#[n(0)] u64, #[n(1)] Tally),
    /// The job cannot go on from its checkpoint, for this reason.
    #[n(2)]
    Failed(#[n(0)] String),
    /// MPI has been finalized.
    #[n(3)]
    Finished,
    /// The program is about to end the job, with this status.
    #[n(4)]
    Aborting(#[n(0)] u8),
}
