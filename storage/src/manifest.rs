//! The file that makes a checkpoint exist, and the other names in its directory.

use std::path::PathBuf;

use minicbor::{Decode, Encode};

use crate::file::{self, Draft, Input};
use crate::record::{self, Kind};
use crate::{CheckpointId, ChunkId, Error, Result, Store};

/// The first record, which is all that a listing reads.
#[derive(Encode, Decode)]
#[cbor(map)]
pub(crate) struct Summary {
    #[cbor(n(0), with = "minicbor::bytes")]
    pub bytes: Vec<u8>,
}

/// The second record.
#[derive(Encode, Decode)]
#[cbor(map)]
pub(crate) struct Contents {
    /// Every chunk that the checkpoint needs, once, in the order in which they were given.
    #[n(0)]
    pub chunks: Vec<ChunkId>,
    /// The chunks that, joined, are the body.
    #[n(1)]
    pub body: Vec<ChunkId>,
}

/// An open manifest whose summary has been verified.
pub(crate) struct Manifest {
    input: Input,
    contents_at: u64,
    pub summary: Summary,
}

impl Manifest {
    pub fn open(store: &Store, id: CheckpointId) -> Result<Self> {
        let path = State::Committed.path(store, id);
        let input = Input::open(&path, store.trust)?.ok_or(Error::NoCheckpoint { path, id })?;
        let (summary, contents_at) = record::read(&input, Kind::Summary(id), 0..input.len)?;
        Ok(Self { input, contents_at, summary })
    }

    pub fn contents(store: &Store, id: CheckpointId) -> Result<Contents> {
        let Self { input, contents_at, .. } = Self::open(store, id)?;
        record::read_last(&input, Kind::Contents(id), contents_at..input.len)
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
    pub drafts: Vec<PathBuf>,
}

impl Listing {
    pub fn read(store: &Store) -> Result<Self> {
        let dir = store.manifests();
        let names = file::list(&dir, store.trust)?;
        let mut entries: Vec<_> = names.iter().filter_map(|name| State::parse(name)).collect();
        entries.sort_by_key(|&(id, _)| id);
        Ok(Self { entries, drafts: Draft::among(&dir, &names) })
    }

    pub fn ids(&self, wanted: State) -> impl Iterator<Item = CheckpointId> {
        self.entries.iter().filter(move |(_, state)| *state == wanted).map(|&(id, _)| id)
    }

    pub fn highest(&self) -> Option<CheckpointId> {
        self.entries.last().map(|&(id, _)| id)
    }
}
