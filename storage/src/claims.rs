//! The memory that the writers of one pack share: where the pack ends, and which chunks need not be stored again.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

use crate::ChunkId;

/// A chunk that finds no place this near its own is stored by each writer that has it.
const PROBES: usize = 64;

/// The end of the pack, then a hash table. That holds 64 bits of each id, so the commit checks the whole ids.
pub(crate) struct Claims {
    pub file: File,
    memory: MmapRaw,
}

impl Claims {
    /// Only the pages that are used take memory.
    pub fn with_room_for(chunks: u64) -> io::Result<Self> {
        let file = File::from(memfd_create(c"ckpt-claims", MFdFlags::MFD_CLOEXEC)?);
        let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
        file.set_len(((2 * chunks + 2) * size_of::<u64>() as u64).min(limit).max(16))?;
        Self::map(file.into())
    }

    pub fn map(file: OwnedFd) -> io::Result<Self> {
        let file = File::from(file);
        Ok(Self { memory: MmapRaw::map_raw(&file)?, file })
    }

    #[allow(unsafe_code)]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, its file keeps its length, and every process uses it only through atomics.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / size_of::<u64>()) }
    }

    /// Gives the offset of `bytes` that are the caller's alone.
    pub fn reserve(&self, bytes: u64) -> u64 {
        self.words()[0].fetch_add(bytes, Relaxed)
    }

    fn places(&self, id: ChunkId) -> (u64, impl Iterator<Item = &AtomicU64>) {
        let (table, [mark, place]) = (&self.words()[1..], id.words());
        let (before, after) = table.split_at(place as usize % table.len());
        (mark.max(1), after.iter().chain(before).take(PROBES))
    }

    pub fn has(&self, id: ChunkId) -> bool {
        let (mark, places) = self.places(id);
        places.map(|place| place.load(Relaxed)).take_while(|found| *found != 0).any(|found| found == mark)
    }

    /// Whether the caller is the one to store the chunk.
    pub fn claim(&self, id: ChunkId) -> bool {
        let (mark, places) = self.places(id);
        let mut outcomes = places.map(|place| place.compare_exchange(0, mark, Relaxed, Relaxed));
        outcomes.find(|outcome| outcome.is_ok() || *outcome == Err(mark)).is_none_or(|outcome| outcome.is_ok())
    }
}
