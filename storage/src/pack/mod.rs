//! A pack: stored chunks, then their index, then the offset of that index.

mod spool;
mod write;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use minicbor::{Decode, Encode};

pub(crate) use self::spool::{Outlet, Spool};
pub(crate) use self::write::NewPack;
use crate::codec::grown;
use crate::file::{self, Input};
use crate::record::{self, Checksum, Kind};
use crate::{CHUNK_BYTES, CheckpointId, ChunkId, Error, Key, Result, Store, Trust};

const EXTENSION: &str = "pack";
/// An empty file with this in place of a pack's extension says that damage has been found in the pack.
const MARK_EXTENSION: &str = "damaged";

/// What an index says of one chunk.
#[derive(Clone, Copy, PartialEq, Encode, Decode)]
pub struct Entry {
    #[n(0)]
    pub(crate) id: ChunkId,
    #[n(1)]
    pub(crate) plain_len: u32,
    #[n(2)]
    pub(crate) stored_len: u32,
    /// Its seed comes from the id, so that the bytes of one chunk never pass for another's.
    #[cbor(n(3), with = "minicbor::bytes")]
    checksum: Checksum,
}

impl Entry {
    pub(crate) fn new(id: ChunkId, plain_len: usize, stored: &[u8]) -> Self {
        let checksum = record::checksum(id.words()[0], stored);
        Self { id, plain_len: plain_len as u32, stored_len: stored.len() as u32, checksum }
    }

    #[allow(missing_docs)]
    pub fn id(&self) -> ChunkId {
        self.id
    }

    /// Whether these are the chunk's stored bytes.
    pub fn matches(&self, stored: &[u8]) -> bool {
        Self::new(self.id, self.plain_len as usize, stored) == *self
    }

    /// What an encrypted chunk is bound to.
    pub(crate) fn context(&self) -> Vec<u8> {
        [self.id.bytes(), &self.plain_len.to_le_bytes()].concat()
    }

    /// The parity of encrypted chunks is as long as they are.
    pub(crate) fn is_possible(&self) -> bool {
        let [plain, stored] = [self.plain_len, self.stored_len].map(|len| len as usize);
        plain <= CHUNK_BYTES + Key::OVERHEAD && (1..=plain.min(CHUNK_BYTES) + Key::OVERHEAD).contains(&stored)
    }
}

/// In the order of their offsets.
#[derive(Encode, Decode)]
#[cbor(map)]
struct Index {
    #[n(0)]
    slots: Vec<Slot>,
}

/// A chunk's place in a pack.
#[derive(Clone, Copy, Encode, Decode)]
pub(crate) struct Slot {
    #[n(0)]
    pub offset: u64,
    #[n(1)]
    pub entry: Entry,
}

impl Slot {
    fn end(&self) -> u64 {
        self.offset + u64::from(self.entry.stored_len)
    }

    /// Reads the stored bytes into `buffer`, which grows as needed, and checks them.
    pub fn read<'b>(&self, pack: &Input, buffer: &'b mut Vec<u8>) -> Result<&'b mut [u8]> {
        let stored = grown(buffer, self.entry.stored_len as usize, 0);
        pack.read_at(stored, self.offset)?;
        if self.entry.matches(stored) { Ok(stored) } else { Err(self.damaged(pack, "does not match its checksum")) }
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
    fn new_path(dir: &Path, generation: CheckpointId) -> PathBuf {
        dir.join(format!("{generation}-{:016x}.{EXTENSION}", u64::from_le_bytes(crate::id::random())))
    }

    /// The packs of a store: those without a mark first, and among them the newest.
    pub fn list(store: &Store) -> Result<Vec<Self>> {
        let dir = store.packs();
        let names = file::list(&dir, store.access.trust)?;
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
        let Index { slots } = record::read_last(&input, Kind::Index, start..end)?;
        let mut offset = 0u64;
        for slot in &slots {
            if !slot.entry.is_possible()
                || ![offset, offset.next_multiple_of(spool::BLOCK_BYTES as u64)].contains(&slot.offset)
            {
                return Err(Error::damaged(&self.path, "its index gives a chunk an impossible place"));
            }
            offset = slot.end();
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
