//! One process's share of a checkpoint.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use minicbor::{Decode, Encode};

use crate::claims::Claims;
use crate::codec::Encoder;
use crate::manifest::{Contents, MAX_BODY_BYTES};
use crate::pack::{Entry, Outlet, Slot, Spool};
use crate::{Access, CHUNK_BYTES, ChunkId, Error, Invitation, Result, lock};

/// Adds to the pack of a [`Batch`](crate::Batch) the chunks that neither the store nor another writer has.
pub struct Writer {
    access: Access,
    claims: Arc<Claims>,
    members: Mutex<Members>,
    /// The first failure stays, since other lanes may count on the chunk that it concerned.
    spool: Mutex<Result<Spool>>,
}

#[derive(Default)]
struct Members {
    order: Vec<ChunkId>,
    set: HashSet<ChunkId>,
}

/// What a writer has done, for [`Batch::commit`](crate::Batch::commit).
#[derive(Encode, Decode)]
pub struct Part {
    #[n(0)]
    pub(crate) contents: Contents,
    #[n(1)]
    pub(crate) slots: Vec<Slot>,
}

impl Part {
    /// As given to [`Writer::finish`].
    pub fn number(&self) -> u32 {
        self.contents.number
    }
}

impl Writer {
    /// Takes part in a batch, with the descriptors that came with the invitation.
    pub fn join(invitation: &Invitation, descriptors: Vec<OwnedFd>, access: &Access) -> Result<Self> {
        let outlet = Outlet::join(invitation, descriptors)?;
        let (claims, spool) = (outlet.claims.clone(), Mutex::new(Ok(Spool::new(outlet))));
        Ok(Self { access: access.clone(), claims, members: Mutex::default(), spool })
    }

    /// Prepares for much data while the caller does something else.
    pub fn warm_up(&self) -> Result<()> {
        lock(&self.spool).as_mut().map_err(|error| error.clone())?.warm_up()
    }

    /// The means for one thread to add chunks.
    pub fn lane(&self) -> WriteLane<'_> {
        WriteLane { writer: self, encoder: None, sealed: Vec::new() }
    }

    /// The id that these bytes would have in this checkpoint.
    pub fn id_of(&self, plain: &[u8]) -> ChunkId {
        self.access.id_of(plain)
    }

    /// Makes a chunk part of this checkpoint if the store holds it, and has no reason to doubt its copy.
    pub fn reuse(&self, id: ChunkId) -> bool {
        let is_held = self.claims.has(id);
        if is_held {
            self.enter(id);
        }
        is_held
    }

    /// Whether the chunk is new to this writer.
    fn enter(&self, id: ChunkId) -> bool {
        let mut members = lock(&self.members);
        let is_new = members.set.insert(id);
        members.order.extend(is_new.then_some(id));
        is_new
    }

    /// Makes a chunk part of this checkpoint, and returns whether the caller has to [`append`](Self::append) it.
    pub(crate) fn claim(&self, id: ChunkId) -> bool {
        self.enter(id) && self.claims.claim(id)
    }

    pub(crate) fn append(&self, entry: Entry, stored: &[u8]) -> Result<()> {
        let mut spool = lock(&self.spool);
        let appended = spool.as_mut().map_err(|error| error.clone())?.append(entry, stored);
        appended.inspect_err(|error| *spool = Err(error.clone()))
    }

    /// Returns when all of the part has been written, though not synced. A reader asks for it by `number`.
    pub fn finish(self, number: u32, body: &[u8]) -> Result<Part> {
        if body.len() as u64 > MAX_BODY_BYTES {
            return Err(Error::BodyLength(body.len()));
        }
        let mut lane = self.lane();
        let body = body.chunks(CHUNK_BYTES).map(|piece| lane.put(piece)).collect::<Result<_>>()?;
        let chunks = std::mem::take(&mut lock(&self.members).order);
        Ok(Part { contents: Contents { number, chunks, body }, slots: self.into_slots()? })
    }

    pub(crate) fn into_slots(self) -> Result<Vec<Slot>> {
        self.spool.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner)?.finish()
    }
}

/// One thread's access to a [`Writer`].
pub struct WriteLane<'a> {
    writer: &'a Writer,
    encoder: Option<Encoder>,
    sealed: Vec<u8>,
}

impl WriteLane<'_> {
    /// Adds a chunk of 1 to [`CHUNK_BYTES`] bytes. If it cannot be stored, the checkpoint cannot be committed.
    pub fn put(&mut self, data: &[u8]) -> Result<ChunkId> {
        if !(1..=CHUNK_BYTES).contains(&data.len()) {
            return Err(Error::ChunkLength(data.len()));
        }
        let id = self.writer.id_of(data);
        if self.writer.claim(id) {
            let mut stored = self.encoder.get_or_insert_with(Encoder::new).encode(data);
            if let Some(key) = &self.writer.access.key {
                stored = key.seal_into(&Entry::new(id, data.len(), &[]).context(), stored, &mut self.sealed);
            }
            self.writer.append(Entry::new(id, data.len(), stored), stored)?;
        }
        Ok(id)
    }
}
