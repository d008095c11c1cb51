//! Where the chunks of a store are, gathered from the indexes of its packs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::pack::{Pack, Slot};
use crate::{CheckpointId, ChunkId, Error, Result, Store};

/// A prune changes the directory in one short burst, so a few tries find it at rest.
const TRIES: usize = 8;

/// One copy of a chunk.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// A position in [`Catalog::packs`].
    pub pack: usize,
    pub slot: Slot,
}

#[derive(Default)]
pub(crate) struct Catalog {
    /// In order of preference.
    pub packs: Vec<Pack>,
    /// The packs whose index cannot be read, and why.
    pub unreadable: HashMap<usize, Error>,
    /// The bytes of chunks in each pack, wanted or not.
    pub sizes: Vec<u64>,
    preferred: HashMap<ChunkId, Place>,
    others: HashMap<ChunkId, Vec<Place>>,
}

impl Catalog {
    /// Finds every copy of the chunks that are `wanted`.
    pub fn load(store: &Store, wanted: impl Fn(&ChunkId) -> bool) -> Result<Self> {
        let mut catalog = Self::read(store, Pack::list(store)?, &wanted);
        // If chunks move to a new pack meanwhile, a single pass can miss both their old place and their new one.
        for _ in 1..TRIES {
            let packs = Pack::list(store)?;
            if packs == catalog.packs {
                break;
            }
            catalog = Self::read(store, packs, &wanted);
        }
        Ok(catalog)
    }

    fn read(store: &Store, packs: Vec<Pack>, wanted: impl Fn(&ChunkId) -> bool) -> Self {
        let mut catalog = Self::default();
        for (number, pack) in packs.iter().enumerate() {
            let slots = pack.slots(store.access.trust).unwrap_or_else(|error| {
                catalog.unreadable.insert(number, error);
                Vec::new()
            });
            catalog.sizes.push(slots.iter().map(|slot| u64::from(slot.entry.stored_len)).sum());
            for slot in slots.into_iter().filter(|slot| wanted(&slot.entry.id)) {
                let place = Place { pack: number, slot };
                match catalog.preferred.entry(slot.entry.id) {
                    Entry::Vacant(first) => drop(first.insert(place)),
                    Entry::Occupied(_) => catalog.others.entry(slot.entry.id).or_default().push(place),
                }
            }
        }
        Self { packs, ..catalog }
    }

    /// The copy to try first: one in a pack without a mark, if there is any.
    pub fn find(&self, id: ChunkId) -> Option<&Place> {
        self.preferred.get(&id)
    }

    /// That copy of every chunk.
    pub fn places(&self) -> impl ExactSizeIterator<Item = &Place> {
        self.preferred.values()
    }

    pub fn is_sound(&self, place: &Place) -> bool {
        !self.packs[place.pack].marked
    }

    pub fn copies(&self, id: ChunkId) -> impl Iterator<Item = &Place> {
        self.find(id).into_iter().chain(self.others.get(&id).into_iter().flatten())
    }

    /// The likeliest reason why a chunk of `checkpoint` is in no pack.
    pub fn why_missing(&self, store: &Store, checkpoint: CheckpointId) -> Error {
        let candidates = self.unreadable.iter().filter(|&(&pack, _)| self.packs[pack].generation <= checkpoint);
        // While a pack is merely out of reach, nothing is known to be lost.
        match candidates.min_by_key(|&(pack, error)| (error.is_damage(), pack)) {
            Some((_, error)) => error.clone(),
            None => Error::damaged(&store.packs(), format!("a pack that checkpoint {checkpoint} needs is missing")),
        }
    }
}
