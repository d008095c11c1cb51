//! A pack: stored chunks end to end, then their index, then the offset of that index.

mod spool;
mod write;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use minicbor::{Decode, Encode};

pub(crate) use self::write::PackWriter;
use crate::codec::grown;
use crate::error::Context;
use crate::file::{self, Input};
use crate::record::{self, Checksum, Kind};
use crate::{CHUNK_BYTES, CheckpointId, ChunkId, Error, Result, Store, Trust};

const EXTENSION: &str = "pack";
/// An empty file with this in place of a pack's extension says that damage has been found in the pack.
const MARK_EXTENSION: &str = "damaged";

/// What an index says of one chunk.
#[derive(Clone, Copy, Encode, Decode)]
pub(crate) struct Entry {
    #[n(0)]
    pub id: ChunkId,
    #[n(1)]
    pub plain_len: u32,
    #[n(2)]
    pub stored_len: u32,
    #[cbor(n(3), with = "minicbor::bytes")]
    checksum: Checksum,
}

impl Entry {
    pub fn new(id: ChunkId, plain_len: usize, stored: &[u8]) -> Self {
        let checksum = record::checksum(id.seed(), stored);
        Self { id, plain_len: plain_len as u32, stored_len: stored.len() as u32, checksum }
    }
}

/// The entries in the order of their chunks, which gives the offsets.
#[derive(Default, Encode, Decode)]
#[cbor(map)]
struct Index {
    #[n(0)]
    entries: Vec<Entry>,
}

/// A chunk's place in a pack.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub entry: Entry,
    pub offset: u64,
}

impl Slot {
    /// Reads the stored bytes into `buffer`, which grows as needed, and checks them.
    pub fn read<'b>(&self, pack: &Input, buffer: &'b mut Vec<u8>) -> Result<&'b [u8]> {
        let stored = grown(buffer, self.entry.stored_len as usize, 0);
        pack.read_at(stored, self.offset)?;
        if record::checksum(self.entry.id.seed(), stored) != self.entry.checksum {
            return Err(self.damaged(pack, "does not match its checksum"));
        }
        Ok(stored)
    }

    pub fn damaged(&self, pack: &Input, cause: &str) -> Error {
        Error::damaged(&pack.path, format!("the chunk at byte {} {cause}", self.offset))
    }
}

/// A pack as its directory shows it.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Pack {
    pub path: PathBuf,
    /// No checkpoint older than this was written with the chunks in the pack.
    pub generation: CheckpointId,
    /// One bad chunk casts doubt on its neighbours, so a mark stands for the whole pack.
    pub marked: bool,
}

impl Pack {
    fn new_path(dir: &Path, generation: CheckpointId) -> Result<PathBuf> {
        let unique = getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()));
        Ok(dir.join(format!("{generation}-{:016x}.{EXTENSION}", unique.cannot("name a file in", dir)?)))
    }

    /// The packs of a store: those without a mark first, and among them the newest.
    pub fn list(store: &Store) -> Result<Vec<Self>> {
        let dir = store.packs();
        let names = file::list(&dir, store.trust)?;
        let parse = |name: &String| {
            let (stem, _) = name.rsplit_once('.').filter(|&(_, extension)| extension == EXTENSION)?;
            let generation = stem.split_once('-')?.0.parse().ok()?;
            let marked = names.binary_search(&format!("{stem}.{MARK_EXTENSION}")).is_ok();
            Some(Self { path: dir.join(name), generation, marked })
        };
        let mut packs: Vec<_> = names.iter().filter_map(parse).collect();
        packs.sort_by_key(|pack| (pack.marked, std::cmp::Reverse(pack.generation)));
        Ok(packs)
    }

    /// Fails if any of `packs`, which had no mark when they were listed, has been lost or marked since.
    pub fn check_still_sound<'a>(store: &Store, mut packs: impl Iterator<Item = &'a Self>) -> Result<()> {
        let now: HashSet<_> = Self::list(store)?.into_iter().collect();
        match packs.find(|pack| !now.contains(pack)) {
            Some(pack) => Err(Error::damaged(&pack.path, "this has only just come to light; try again")),
            None => Ok(()),
        }
    }

    pub fn open(&self, trust: Trust) -> Result<Input> {
        Input::open(&self.path, trust)?.ok_or_else(|| Error::damaged(&self.path, "it is missing"))
    }

    /// Reads the index. It accounts for every byte before it, so success means that the pack has its full length.
    pub fn slots(&self, trust: Trust) -> Result<Vec<Slot>> {
        let input = self.open(trust)?;
        let mut trailer = [0; size_of::<u64>()];
        let end = input.len.saturating_sub(trailer.len() as u64);
        input.read_at(&mut trailer, end)?;
        let start = u64::from_le_bytes(trailer);
        if start >= end {
            return Err(Error::damaged(&self.path, "it does not end with an index; it may be cut short"));
        }
        let Index { entries } = record::read_last(&input, Kind::Index, start..end)?;
        let mut slots = Vec::with_capacity(entries.len());
        let mut offset = 0;
        for entry in entries {
            if entry.plain_len as usize > CHUNK_BYTES || !(1..=entry.plain_len).contains(&entry.stored_len) {
                return Err(Error::damaged(&self.path, "its index gives a chunk an impossible length"));
            }
            slots.push(Slot { entry, offset });
            offset += u64::from(entry.stored_len);
        }
        if offset != start {
            return Err(Error::damaged(&self.path, "its index does not add up to its length"));
        }
        Ok(slots)
    }

    /// Keeps later checkpoints from building on this pack. The store may be read-only or full, so this may do nothing.
    pub fn mark_if_damaged(&self, error: &Error) {
        if error.is_damage() && file::create_empty(&self.path.with_extension(MARK_EXTENSION)).is_ok() {
            let _ = file::sync_dir(file::parent(&self.path));
        }
    }

    /// The path of `name` in `dir`, if that is the mark of a pack that is gone.
    pub fn stale_mark(dir: &Path, name: &str) -> Option<PathBuf> {
        let stem = name.strip_suffix(MARK_EXTENSION)?.strip_suffix('.')?;
        matches!(dir.join(format!("{stem}.{EXTENSION}")).try_exists(), Ok(false)).then(|| dir.join(name))
    }
}
