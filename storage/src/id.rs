//! The names of chunks and of checkpoints.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::num::ParseIntError;
use std::str::FromStr;

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

/// The BLAKE3 hash of a chunk's plain bytes, keyed if they are encrypted.
#[derive(Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct ChunkId(#[cbor(n(0), with = "minicbor::bytes")] [u8; 32]);

impl From<blake3::Hash> for ChunkId {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl ChunkId {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Two numbers that are as good as random.
    pub(crate) fn words(self) -> [u64; 2] {
        [0, 1].map(|word| u64::from_le_bytes(self.0.as_chunks().0[word]))
    }
}

/// An id is a hash already, so a part of it spreads as well as the whole.
impl Hash for ChunkId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.words()[0]);
    }
}

impl fmt::Display for ChunkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&blake3::Hash::from(self.0).to_hex()[..16])
    }
}

impl fmt::Debug for ChunkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ChunkId({self})")
    }
}

/// The number of a checkpoint, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct CheckpointId(#[n(0)] pub u64);

impl CheckpointId {
    #[allow(missing_docs)]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for CheckpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for CheckpointId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

/// What tells a checkpoint from every other. A number alone may be given again if its first bearer is out of reach.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Label {
    #[allow(missing_docs)]
    #[n(0)]
    pub id: CheckpointId,
    /// Whatever its writer has to say of it.
    #[n(1)]
    pub summary: ByteVec,
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}
