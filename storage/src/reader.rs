//! Reading a checkpoint.

use std::cmp::Reverse;
use std::collections::HashSet;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::catalog::Catalog;
use crate::fetch::{Check, Fetcher};
use crate::file::Input;
use crate::manifest::{Manifest, State};
use crate::{CheckpointId, ChunkId, Error, Result, Store};

/// So many packs stay open; each lane opens at most one more.
const OPEN_PACKS: usize = 8;

/// An open checkpoint. It owns no thread and no lock, and keeps working in a child after `fork`.
pub struct Reader {
    store: Store,
    id: CheckpointId,
    catalog: Catalog,
    /// The packs that hold most of the checkpoint.
    open: Vec<Input>,
    body: Vec<u8>,
}

impl Reader {
    pub(crate) fn open(store: &Store, id: CheckpointId) -> Result<Self> {
        let contents = Manifest::contents(store, id)?;
        let wanted: HashSet<_> = contents.chunks.iter().collect();
        let catalog = Catalog::load(store, |id| wanted.contains(id))?;
        let find = |chunk| catalog.find(chunk).ok_or_else(|| catalog.why_missing(store, id));

        let mut shares: Vec<_> = catalog.packs.iter().map(|pack| (pack, 0)).collect();
        for &chunk in &contents.chunks {
            let place = find(chunk)?;
            shares[place.pack].1 += u64::from(place.slot.entry.stored_len);
        }
        shares.retain(|&(_, bytes)| bytes > 0);
        shares.sort_by_key(|&(_, bytes)| Reverse(bytes));
        // A pack that cannot be opened now is left to the lane that needs it, which looks for other copies.
        let open: Vec<_> = shares.iter().take(OPEN_PACKS).flat_map(|(pack, _)| pack.open(store.trust)).collect();

        let mut body = Vec::new();
        let mut fetcher = Fetcher::new(store, &catalog, &open, Check::Stored);
        for &chunk in &contents.body {
            let start = body.len();
            body.resize(start + find(chunk)?.slot.entry.plain_len as usize, 0);
            fetcher.get(chunk, &mut body[start..])?;
        }
        Ok(Self { store: store.clone(), id, catalog, open, body })
    }

    /// The body given to [`Writer::commit`](crate::Writer::commit), verified.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The bytes that a chunk takes on disk; `None` if it is not part of this checkpoint.
    pub fn stored_len(&self, id: ChunkId) -> Option<u32> {
        self.catalog.find(id).map(|place| place.slot.entry.stored_len)
    }

    /// Has the kernel read further ahead of the lanes. Does not block.
    ///
    /// Asking for the data outright, with `POSIX_FADV_WILLNEED`, makes a cold restart slower.
    pub fn prefetch(&self) {
        for input in &self.open {
            let _ = posix_fadvise(&input.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_SEQUENTIAL);
        }
    }

    /// The means for one thread to read chunks.
    pub fn lane(&self) -> ReadLane<'_> {
        ReadLane { reader: self, fetcher: Fetcher::new(&self.store, &self.catalog, &self.open, Check::Stored) }
    }
}

/// One thread's access to a [`Reader`].
pub struct ReadLane<'a> {
    reader: &'a Reader,
    fetcher: Fetcher<'a>,
}

impl ReadLane<'_> {
    /// Verifies a chunk and decodes it into `out`, which has its exact length. After an error, `out` holds anything.
    pub fn get(&mut self, id: ChunkId, out: &mut [u8]) -> Result<()> {
        let reader = self.reader;
        if reader.catalog.find(id).is_none_or(|place| place.slot.entry.plain_len as usize != out.len()) {
            return Err(Error::NoChunk { path: State::Committed.path(&reader.store, reader.id), id, len: out.len() });
        }
        self.fetcher.get(id, out)
    }
}
