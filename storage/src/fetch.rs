//! Getting a chunk's plain bytes from whichever copy is intact.

use std::collections::HashSet;
use std::path::Path;

use crate::catalog::{Catalog, Place};
use crate::codec::Decoder;
use crate::file::Input;
use crate::pack::Pack;
use crate::{ChunkId, Error, Result, Store, Trust};

/// How far a chunk is checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Check {
    /// The checksum of the stored bytes.
    Stored,
    /// That, and the hash of the plain bytes.
    Plain,
}

/// One thread's means of reading chunks. Takes no lock and shares no file offset, so it is unaffected by `fork`.
pub(crate) struct Fetcher<'a> {
    store: &'a Store,
    catalog: &'a Catalog,
    /// Replaces `catalog` once chunks have moved.
    reloaded: Option<Catalog>,
    source: Source<'a>,
}

impl<'a> Fetcher<'a> {
    /// `shared` holds packs that are open already.
    pub fn new(store: &'a Store, catalog: &'a Catalog, shared: &'a [Input], check: Check) -> Self {
        let files = OpenPacks::new(store.trust, shared);
        Self { store, catalog, reloaded: None, source: Source { files, check, stored: Vec::new(), decoder: None } }
    }

    /// The chunk is in the catalog, and `out` has its plain length.
    pub fn get(&mut self, id: ChunkId, out: &mut [u8]) -> Result<()> {
        loop {
            let catalog = self.reloaded.as_ref().unwrap_or(self.catalog);
            let Err(error) = self.source.any_copy(self.store, catalog, id, out) else { return Ok(()) };
            // A prune may have moved the chunk, or a checkpoint stored it afresh. Either makes a new pack.
            let known: HashSet<&Path> = catalog.packs.iter().map(|pack| &*pack.path).collect();
            let packs = Pack::list(self.store)?;
            if packs.iter().all(|pack| known.contains(&*pack.path)) {
                return Err(error);
            }
            self.reloaded = Some(Catalog::load(self.store, |&id| self.catalog.find(id).is_some())?);
        }
    }

    /// Reads one particular copy in the catalog.
    pub fn get_copy(&mut self, place: &Place, out: &mut [u8]) -> Result<()> {
        self.source.copy(&self.catalog.packs[place.pack], place, out)
    }
}

struct Source<'a> {
    files: OpenPacks<'a>,
    check: Check,
    stored: Vec<u8>,
    decoder: Option<Decoder>,
}

impl Source<'_> {
    fn any_copy(&mut self, store: &Store, catalog: &Catalog, id: ChunkId, out: &mut [u8]) -> Result<()> {
        let mut failures = Vec::new();
        for place in catalog.copies(id) {
            match self.copy(&catalog.packs[place.pack], place, out) {
                Ok(()) => return Ok(()),
                Err(error) => failures.push(error),
            }
        }
        let gone = || Error::damaged(&store.packs(), format!("no pack holds chunk {id} any more"));
        Err(failures.into_iter().min_by_key(Error::is_damage).unwrap_or_else(gone))
    }

    fn copy(&mut self, pack: &Pack, Place { slot, .. }: &Place, out: &mut [u8]) -> Result<()> {
        let input = self.files.get(pack)?;
        let result = slot.read(input, &mut self.stored).and_then(|stored| {
            if self.decoder.get_or_insert_with(Decoder::new).decode(stored, out).is_none() {
                Err(slot.damaged(input, "cannot be decoded"))
            } else if self.check == Check::Plain && ChunkId::of(out) != slot.entry.id {
                Err(slot.damaged(input, "does not match its hash"))
            } else {
                Ok(())
            }
        });
        result.inspect_err(|error| pack.mark_if_damaged(error))
    }
}

/// Opens packs on demand, and keeps the latest open.
struct OpenPacks<'a> {
    trust: Trust,
    shared: &'a [Input],
    latest: Option<Input>,
}

impl<'a> OpenPacks<'a> {
    fn new(trust: Trust, shared: &'a [Input]) -> Self {
        Self { trust, shared, latest: None }
    }

    fn get(&mut self, pack: &Pack) -> Result<&Input> {
        let is_it = |input: &Input| input.path.as_os_str() == pack.path.as_os_str();
        if let Some(input) = self.shared.iter().find(|input| is_it(input)) {
            return Ok(input);
        }
        let input = self.latest.take().filter(is_it).map_or_else(|| pack.open(self.trust), Ok)?;
        Ok(self.latest.insert(input))
    }
}
