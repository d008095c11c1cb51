//! Several sources as one. A later source is not touched until an earlier one has failed.

use std::collections::HashSet;
use std::path::Path;
use std::sync::OnceLock;

use crate::manifest::Manifest;
use crate::{CheckpointId, ChunkId, Entry, Error, Label, Result, Sources, Supply, Take, Tap};

/// The first manifest that has this label and passes `check`.
pub(crate) fn find_manifest(
    sources: &Sources,
    label: &Label,
    check: impl Fn(&Manifest) -> Result<()>,
) -> Result<Manifest> {
    let (id, mut failures) = (label.id, Vec::new());
    for source in sources {
        match source.manifest(id).and_then(|bytes| Manifest::parse(&source.name(id), id, bytes)) {
            Ok(other) if other.label != *label => {
                failures.push(Error::damaged(&other.path, "it is of another checkpoint"))
            }
            found => match found.and_then(|manifest| check(&manifest).map(|()| manifest)) {
                Ok(manifest) => return Ok(manifest),
                Err(error) => failures.push(error),
            },
        }
    }
    Err(Error::gravest(failures).unwrap_or_else(|| Error::NoCheckpoint { path: "its manifest".into(), id }))
}

#[allow(missing_docs)]
pub struct Chain {
    sources: Sources,
    id: CheckpointId,
    wanted: HashSet<ChunkId>,
    supplies: Vec<OnceLock<Result<Box<dyn Supply>>>>,
}

impl Chain {
    /// Touches no source yet.
    pub fn new(sources: &Sources, id: CheckpointId, wanted: &[ChunkId]) -> Self {
        let supplies = sources.iter().map(|_| OnceLock::new()).collect();
        Self { sources: sources.clone(), id, wanted: wanted.iter().copied().collect(), supplies }
    }

    fn supplies(&self) -> impl Iterator<Item = std::result::Result<&dyn Supply, &Error>> {
        let both = self.sources.iter().zip(&self.supplies);
        both.map(|(source, supply)| supply.get_or_init(|| source.open(self.id, &self.wanted)).as_deref())
    }

    /// Fails if no source has the chunk.
    pub fn find(&self, id: ChunkId) -> Result<Entry> {
        self.entry(id).ok_or_else(|| self.why_missing())
    }
}

impl Supply for Chain {
    fn entry(&self, id: ChunkId) -> Option<Entry> {
        self.wanted.get(&id).and_then(|_| self.supplies().find_map(|supply| supply.ok()?.entry(id)))
    }

    fn why_missing(&self) -> Error {
        let causes = self.supplies().map(|supply| supply.map_or_else(Error::clone, Supply::why_missing));
        Error::gravest(causes).unwrap_or_else(|| Error::damaged(Path::new("a checkpoint"), "no copy is within reach"))
    }

    fn tap(&self) -> Box<dyn Tap + '_> {
        Box::new(Taps { chain: self, taps: self.sources.iter().map(|_| None).collect() })
    }

    fn locate(&self, id: ChunkId) -> Option<(&std::fs::File, u64, Entry)> {
        self.supplies().flatten().find(|supply| supply.entry(id).is_some())?.locate(id)
    }

    fn prefetch(&self) {
        self.supplies.iter().filter_map(OnceLock::get).flatten().for_each(|supply| supply.prefetch());
    }
}

struct Taps<'a> {
    chain: &'a Chain,
    taps: Vec<Option<Box<dyn Tap + 'a>>>,
}

impl Tap for Taps<'_> {
    fn read(&mut self, id: ChunkId, exactly: Option<&Entry>, take: Take) -> Result<()> {
        let mut failures = Vec::new();
        for (supply, tap) in self.chain.supplies().zip(&mut self.taps) {
            let Some(supply) = supply.ok().filter(|supply| supply.entry(id).is_some()) else { continue };
            match tap.get_or_insert_with(|| supply.tap()).read(id, exactly, take) {
                Ok(()) => return Ok(()),
                Err(error) => failures.push(error),
            }
        }
        Err(Error::gravest(failures).unwrap_or_else(|| self.chain.why_missing()))
    }
}

/// Checks that each chunk of a checkpoint has a copy that matches its checksum. Needs no key.
pub fn read_through(sources: &Sources, label: &Label) -> Result<()> {
    let chunks = find_manifest(sources, label, |_| Ok(()))?.chunks();
    let chain = Chain::new(sources, label.id, &chunks);
    let mut tap = chain.tap();
    chunks.into_iter().try_for_each(|id| tap.read(id, None, &mut |_, _| Ok(())))
}
