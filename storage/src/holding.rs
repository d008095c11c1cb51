//! A store as a source of chunks.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::catalog::{Catalog, Place};
use crate::file::Input;
use crate::manifest::{self, State};
use crate::pack::Pack;
use crate::{CheckpointId, ChunkId, Entry, Error, Result, Source, Store, Supply, Take, Tap};

/// So many packs stay open; each tap opens at most one more.
const OPEN_PACKS: usize = 8;

impl Source for Store {
    fn name(&self, id: CheckpointId) -> PathBuf {
        State::Committed.path(self, id)
    }

    fn manifest(&self, id: CheckpointId) -> Result<Vec<u8>> {
        manifest::bytes(self, id)
    }

    fn open(&self, id: CheckpointId, wanted: &HashSet<ChunkId>) -> Result<Box<dyn Supply>> {
        let catalog = Catalog::load(self, |chunk| wanted.contains(chunk))?;
        let mut shares: Vec<_> = catalog.packs.iter().map(|pack| (pack, 0)).collect();
        catalog.places().for_each(|place| shares[place.pack].1 += u64::from(place.slot.entry.stored_len));
        shares.retain(|&(_, bytes)| bytes > 0);
        shares.sort_by_key(|&(_, bytes)| Reverse(bytes));
        // A pack that cannot be opened now is left to the tap that needs it, which looks for other copies.
        let open = shares.iter().take(OPEN_PACKS).flat_map(|(pack, _)| pack.open(self.access.trust)).collect();
        Ok(Box::new(Holding { store: self.clone(), id, catalog, open }))
    }
}

struct Holding {
    store: Store,
    id: CheckpointId,
    catalog: Catalog,
    /// The packs that hold most of what is wanted.
    open: Vec<Input>,
}

impl Supply for Holding {
    fn entry(&self, id: ChunkId) -> Option<Entry> {
        self.catalog.find(id).map(|place| place.slot.entry)
    }

    fn why_missing(&self) -> Error {
        self.catalog.why_missing(&self.store, self.id)
    }

    fn tap(&self) -> Box<dyn Tap + '_> {
        Box::new(Fetcher::new(&self.store, &self.catalog, &self.open))
    }

    fn locate(&self, id: ChunkId) -> Option<(&std::fs::File, u64, Entry)> {
        let Place { pack, slot } = self.catalog.find(id)?;
        let input =
            self.open.iter().find(|input| input.path.as_os_str() == self.catalog.packs[*pack].path.as_os_str())?;
        Some((&input.file, slot.offset, slot.entry))
    }

    /// Asking for the data outright, with `POSIX_FADV_WILLNEED`, makes a cold restart slower.
    fn prefetch(&self) {
        for input in &self.open {
            let _ = posix_fadvise(&input.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_SEQUENTIAL);
        }
    }
}

pub(crate) struct Fetcher<'a> {
    catalog: &'a Catalog,
    /// Replaces `catalog` once chunks have moved.
    reloaded: Option<Catalog>,
    packs: OpenPacks<'a>,
}

impl<'a> Fetcher<'a> {
    /// `shared` holds packs that are open already.
    pub fn new(store: &'a Store, catalog: &'a Catalog, shared: &'a [Input]) -> Self {
        Self { catalog, reloaded: None, packs: OpenPacks { store, shared, latest: None, buffer: Vec::new() } }
    }

    /// Reads one particular copy in the catalog.
    pub fn read_copy(&mut self, place: &Place, take: Take) -> Result<()> {
        self.packs.read(&self.catalog.packs[place.pack], place, take)
    }
}

impl Tap for Fetcher<'_> {
    fn read(&mut self, id: ChunkId, exactly: Option<&Entry>, take: Take) -> Result<()> {
        let store = self.packs.store;
        loop {
            let (catalog, mut failures) = (self.reloaded.as_ref().unwrap_or(self.catalog), Vec::new());
            for place in catalog.copies(id).filter(|place| exactly.is_none_or(|entry| *entry == place.slot.entry)) {
                match self.packs.read(&catalog.packs[place.pack], place, take) {
                    Ok(()) => return Ok(()),
                    Err(error) => failures.push(error),
                }
            }
            // A prune may have moved the chunk, or a checkpoint stored it afresh. Either makes a new pack.
            let known: HashSet<&Path> = catalog.packs.iter().map(|pack| &*pack.path).collect();
            if Pack::list(store)?.iter().all(|pack| known.contains(&*pack.path)) {
                let gone = || Error::damaged(&store.packs(), format!("no pack holds chunk {id} any more"));
                return Err(Error::gravest(failures).unwrap_or_else(gone));
            }
            self.reloaded = Some(Catalog::load(store, |&id| self.catalog.find(id).is_some())?);
        }
    }
}

/// Opens packs on demand, and keeps the latest open.
struct OpenPacks<'a> {
    store: &'a Store,
    shared: &'a [Input],
    latest: Option<Input>,
    buffer: Vec<u8>,
}

impl OpenPacks<'_> {
    fn read(&mut self, pack: &Pack, Place { slot, .. }: &Place, take: Take) -> Result<()> {
        let is_it = |input: &Input| input.path.as_os_str() == pack.path.as_os_str();
        let input = match self.shared.iter().find(|input| is_it(input)) {
            Some(input) => input,
            None => {
                let input = self.latest.take().filter(is_it).map_or_else(|| pack.open(self.store.access.trust), Ok)?;
                self.latest.insert(input)
            }
        };
        let stored = slot.read(input, &mut self.buffer);
        let taken = stored.and_then(|stored| take(&slot.entry, stored).map_err(|cause| slot.damaged(input, cause)));
        taken.inspect_err(|error| pack.mark_if_damaged(error))
    }
}
