//! Writing a checkpoint.

use std::collections::HashSet;
use std::io;
use std::sync::{Mutex, MutexGuard};

use crate::catalog::Catalog;
use crate::codec::Encoder;
use crate::error::Context;
use crate::file::{self, Draft};
use crate::manifest::{Contents, Listing, State, Summary};
use crate::pack::{Entry, Pack, PackWriter};
use crate::record::{self, Kind};
use crate::{CHUNK_BYTES, CheckpointId, ChunkId, Error, Result, Store};

/// A checkpoint in the making. Dropping it removes what it has written.
pub struct Writer {
    store: Store,
    id: CheckpointId,
    /// Whether `packs` and `manifests` may not be durable yet.
    new_dirs: bool,
    earlier: Catalog,
    members: Mutex<Members>,
    /// The first failure stays, since other lanes may count on the chunk that it concerned.
    pack: Mutex<Result<PackWriter>>,
}

/// The chunks of the checkpoint so far.
#[derive(Default)]
struct Members {
    order: Vec<ChunkId>,
    set: HashSet<ChunkId>,
    /// How many of them the new pack is to hold.
    fresh: usize,
    /// The earlier packs that hold the rest.
    bases: HashSet<usize>,
}

impl Writer {
    pub(crate) fn begin(store: &Store) -> Result<Self> {
        let created = file::make_dir(&store.packs())? | file::make_dir(&store.manifests())?;
        let highest = Listing::read(store)?.highest();
        let next = highest.map_or(Some(1), |id| id.0.checked_add(1));
        Ok(Self {
            store: store.clone(),
            id: CheckpointId(next.ok_or_else(|| Error::damaged(&store.manifests(), "it holds an impossible number"))?),
            new_dirs: created || highest.is_none(),
            earlier: Catalog::load(store, |_| true)?,
            members: Mutex::default(),
            pack: Mutex::new(Ok(PackWriter::new(store))),
        })
    }

    /// The means for one thread to add chunks.
    pub fn lane(&self) -> WriteLane<'_> {
        WriteLane { writer: self, encoder: None }
    }

    /// Makes a chunk part of this checkpoint if the store holds it, and has no reason to doubt its copy.
    pub fn reuse(&self, id: ChunkId) -> bool {
        self.adopt(&mut lock(&self.members), id)
    }

    fn adopt(&self, members: &mut Members, id: ChunkId) -> bool {
        if members.set.contains(&id) {
            return true;
        }
        let Some(place) = self.earlier.find(id).filter(|place| !self.earlier.packs[place.pack].marked) else {
            return false;
        };
        members.bases.insert(place.pack);
        members.add(id);
        true
    }

    /// Makes a chunk part of this checkpoint, and returns whether the caller has to store it.
    fn claim(&self, id: ChunkId) -> bool {
        let mut members = lock(&self.members);
        let fresh = !self.adopt(&mut members, id);
        if fresh {
            members.add(id);
            members.fresh += 1;
        }
        fresh
    }

    /// Makes the checkpoint exist, atomically and durably.
    ///
    /// `summary` is called once the chunks are durable, with the bytes that the checkpoint adds to the store, apart
    /// from the summary itself.
    pub fn commit(self, body: &[u8], summary: impl FnOnce(u64) -> Vec<u8>) -> Result<CheckpointId> {
        let mut lane = self.lane();
        let body = body.chunks(CHUNK_BYTES).map(|piece| lane.put(piece)).collect::<Result<_>>()?;
        let Self { store, id, new_dirs, earlier, members, pack } = self;
        let (members, pack) = (members.into_inner().expect(POISONED), pack.into_inner().expect(POISONED)?);
        let path = State::Committed.path(&store, id);
        if pack.chunks() != members.fresh {
            return Err(io::Error::other("a lane has stopped in the middle of a chunk")).cannot("commit", &path);
        }
        let contents = record::encode(Kind::Contents(id), Contents { chunks: members.order, body }, &path)?;

        // From here on a kill leaves a pack that nothing needs. This draft then tells `remove` to look for it.
        let draft = Draft::create(&store.manifests())?;
        let pack = pack.finish(id)?;
        let added = pack.as_ref().map_or(0, |pack| pack.len) + contents.len() as u64;
        let publish = || {
            // Even with no new pack: an earlier one may come from a writer that was killed before this step.
            file::sync_dir(&store.packs())?;
            if new_dirs {
                file::sync_dir(&store.dir)?;
            }
            Pack::check_still_sound(&store, members.bases.iter().map(|&base| &earlier.packs[base]))?;
            let head = record::encode(Kind::Summary(id), Summary { bytes: summary(added) }, &path)?;
            draft.write_sparingly(&[head, contents].concat(), 0)?;
            draft.sync()
        };
        if let Err(error) = publish() {
            if let Some(pack) = pack {
                let _ = file::delete(&pack.path);
            }
            return Err(error);
        }
        // A network file system may report a failure for a rename that took place, so the pack stays from here on.
        draft.publish(&path)?;
        file::sync_dir(&store.manifests())?;
        Ok(id)
    }
}

impl Members {
    fn add(&mut self, id: ChunkId) {
        self.set.insert(id);
        self.order.push(id);
    }
}

const POISONED: &str = "no lane has panicked";

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect(POISONED)
}

/// One thread's access to a [`Writer`].
pub struct WriteLane<'a> {
    writer: &'a Writer,
    encoder: Option<Encoder>,
}

impl WriteLane<'_> {
    /// Adds a chunk of 1 to [`CHUNK_BYTES`] bytes. If it cannot be stored, the checkpoint cannot be committed.
    pub fn put(&mut self, data: &[u8]) -> Result<ChunkId> {
        if !(1..=CHUNK_BYTES).contains(&data.len()) {
            return Err(Error::ChunkLength(data.len()));
        }
        let id = ChunkId::of(data);
        if self.writer.claim(id) {
            let stored = self.encoder.get_or_insert_with(Encoder::new).encode(data);
            let entry = Entry::new(id, data.len(), stored);
            let mut pack = lock(&self.writer.pack);
            if let Err(error) = pack.as_mut().map_err(|error| error.clone())?.append(entry, stored) {
                // This also gives the space back at once.
                *pack = Err(error.clone());
                return Err(error);
            }
        }
        Ok(id)
    }
}
