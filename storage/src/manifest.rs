//! The file that makes a checkpoint exist, and the other names in its directory.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use minicbor::bytes::{ByteArray, ByteVec};
use minicbor::{Decode, Encode};

use crate::file::{self, Input};
use crate::record::{self, Kind};
use crate::{Access, CheckpointId, ChunkId, Error, Fingerprint, Key, Label, Result, Store};

/// The first record, which is all that a listing reads.
#[derive(Encode, Decode)]
#[cbor(map)]
struct Summary {
    #[n(0)]
    bytes: ByteVec,
}

/// A body is held in memory, as a record is.
pub(crate) const MAX_BODY_BYTES: u64 = record::MAX_CBOR_BYTES;

/// What one writer has added to a checkpoint.
#[derive(Clone, Encode, Decode)]
#[cbor(map)]
pub(crate) struct Contents {
    #[n(0)]
    pub number: u32,
    /// Every chunk that the part needs, once, in the order in which they were given.
    #[n(1)]
    pub chunks: Vec<ChunkId>,
    /// The chunks that, joined, are the body.
    #[n(2)]
    pub body: Vec<ChunkId>,
}

/// The second record.
#[derive(Encode, Decode)]
#[cbor(map)]
struct Parts {
    #[n(0)]
    parts: Vec<Contents>,
    #[n(1)]
    signature: Option<(Fingerprint, ByteArray<32>)>,
}

/// A whole manifest, checked against damage.
pub(crate) struct Manifest {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    pub label: Label,
    rest: Parts,
}

fn open(store: &Store, id: CheckpointId) -> Result<Input> {
    let path = State::Committed.path(store, id);
    Input::open(&path, store.access.trust)?.ok_or(Error::NoCheckpoint { path, id })
}

pub(crate) fn label(store: &Store, id: CheckpointId) -> Result<Label> {
    let input = open(store, id)?;
    let (summary, _): (Summary, _) = record::read(&input, Kind::Summary(id), 0..input.len)?;
    Ok(Label { id, summary: summary.bytes })
}

pub(crate) fn bytes(store: &Store, id: CheckpointId) -> Result<Vec<u8>> {
    let input = open(store, id)?;
    // The first record is read before a length is trusted.
    let (_, end): (Summary, _) = record::read(&input, Kind::Summary(id), 0..input.len)?;
    let rest = record::measure(&input, Kind::Contents(id), end..input.len)?;
    record::ensure_end(end + rest as u64 == input.len, &input.path)?;
    let mut bytes = vec![0; input.len as usize];
    input.read_at(&mut bytes, 0).map(|()| bytes)
}

fn sign(key: &Key, label: &Label, parts: &[Contents]) -> blake3::Hash {
    let mut signer = key.signer();
    let _ = minicbor::encode((label, parts), minicbor::encode::write::Writer::new(&mut signer));
    signer.finalize()
}

impl Manifest {
    pub fn new(store: &Store, label: Label, parts: Vec<Contents>) -> Result<Self> {
        let (id, key) = (label.id, store.access.key.as_ref());
        let signature = key.map(|key| (key.fingerprint(), (*sign(key, &label, &parts).as_bytes()).into()));
        let (path, rest) = (State::Committed.path(store, id), Parts { parts, signature });
        let head = record::encode(Kind::Summary(id), Summary { bytes: label.summary.clone() }, &path)?;
        Ok(Self { bytes: [head, record::encode(Kind::Contents(id), &rest, &path)?].concat(), path, label, rest })
    }

    pub fn read(store: &Store, id: CheckpointId) -> Result<Self> {
        Self::parse(&State::Committed.path(store, id), id, bytes(store, id)?)
    }

    /// `path` only serves error messages.
    pub fn parse(path: &Path, id: CheckpointId, bytes: Vec<u8>) -> Result<Self> {
        let (summary, after): (Summary, _) = record::parse(&bytes, Kind::Summary(id), path)?;
        let (rest, after) = record::parse(after, Kind::Contents(id), path)?;
        record::ensure_end(after.is_empty(), path)?;
        Ok(Self { path: path.into(), label: Label { id, summary: summary.bytes }, rest, bytes })
    }

    /// Fails unless it was written with this key and is unchanged, or there is no key on either side.
    pub fn authenticate(&self, access: &Access) -> Result<()> {
        access.check_key(&self.path, self.rest.signature.map(|(fingerprint, _)| fingerprint))?;
        match access.key.as_ref().zip(self.rest.signature) {
            Some((key, (_, signature))) if sign(key, &self.label, &self.rest.parts) != *signature => {
                Err(Error::damaged(&self.path, "it has been changed by someone who lacks the key"))
            }
            _ => Ok(()),
        }
    }

    pub fn parts(&self) -> &[Contents] {
        &self.rest.parts
    }

    /// Every chunk, once, in about the order in which they were written.
    pub fn chunks(&self) -> Vec<ChunkId> {
        let mut seen = HashSet::new();
        self.parts().iter().flat_map(|part| &part.chunks).copied().filter(|id| seen.insert(*id)).collect()
    }
}

/// What has become of a checkpoint, as the name of its file tells.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Committed,
    /// The packs may still hold chunks that only it needed.
    Removed,
    /// Gone but for its number, which is the highest given so far.
    Last,
}

impl State {
    fn name(self, id: CheckpointId) -> String {
        let suffix = match self {
            Self::Committed => "manifest",
            Self::Removed => "removed",
            Self::Last => "last",
        };
        format!("{id}.{suffix}")
    }

    pub fn path(self, store: &Store, id: CheckpointId) -> PathBuf {
        store.manifests().join(self.name(id))
    }

    fn parse(name: &str) -> Option<(CheckpointId, Self)> {
        let id = name.split_once('.')?.0.parse().ok()?;
        let state = [Self::Committed, Self::Removed, Self::Last].into_iter().find(|state| state.name(id) == name)?;
        Some((id, state))
    }
}

/// The directory of manifests at one moment.
pub(crate) struct Listing {
    /// Oldest first.
    pub entries: Vec<(CheckpointId, State)>,
}

impl Listing {
    pub fn read(store: &Store) -> Result<Self> {
        let names = file::list(&store.manifests(), store.access.trust)?;
        let mut entries: Vec<_> = names.iter().filter_map(|name| State::parse(name)).collect();
        entries.sort_by_key(|&(id, _)| id);
        Ok(Self { entries })
    }

    pub fn ids(&self, wanted: State) -> impl Iterator<Item = CheckpointId> {
        self.entries.iter().filter(move |(_, state)| *state == wanted).map(|&(id, _)| id)
    }

    pub fn highest(&self) -> Option<CheckpointId> {
        self.entries.last().map(|&(id, _)| id)
    }
}
