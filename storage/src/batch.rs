//! A checkpoint in the making, and its commit.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::catalog::{Catalog, Place};
use crate::error::Context;
use crate::manifest::{Listing, Manifest, State};
use crate::pack::{NewPack, Pack, Slot};
use crate::turn::Turn;
use crate::{CHUNK_BYTES, CheckpointId, ChunkId, Entry, Label, Part, Result, Store, Writer, file};

/// What each chunk of a part adds to a manifest.
const ID_BYTES: usize = 34;

/// Dropping it removes what has been written.
pub struct Batch {
    id: CheckpointId,
    earlier: Catalog,
    /// Earlier chunks that will not do, since other bytes are wanted for them.
    spurned: HashSet<ChunkId>,
    pack: NewPack,
    turn: Turn,
}

/// The terms on which a [`Writer`] takes part.
#[derive(Encode, Decode)]
pub struct Invitation {
    /// The directory of packs, for messages.
    #[n(0)]
    pub(crate) place: ByteVec,
    #[n(1)]
    pub(crate) writers: usize,
    #[n(2)]
    pub(crate) patience: Duration,
}

impl Invitation {
    pub(crate) fn new(store: &Store, writers: usize, patience: Duration) -> Self {
        Self { place: store.packs().into_os_string().into_encoded_bytes().into(), writers, patience }
    }
}

impl Batch {
    /// Of the chunks in `exactly`, only those very bytes count as held already.
    pub(crate) fn begin(store: &Store, id: CheckpointId, exactly: &[Entry]) -> Result<Self> {
        let turn = Turn::take(store)?;
        let earlier = Catalog::load(store, |_| true)?;
        let differs = |entry: &&Entry| {
            !earlier.copies(entry.id).any(|place| place.slot.entry == **entry && earlier.is_sound(place))
        };
        let spurned = exactly.iter().filter(differs).map(|entry| entry.id).collect();
        let memory = nix::sys::sysinfo::sysinfo().map_or(0, |system| system.ram_total());
        let pack = NewPack::create(&turn, earlier.places().len() as u64 + memory / CHUNK_BYTES as u64)?;
        let batch = Self { id, earlier, spurned, pack, turn };
        let held = batch.earlier.places().map(|place| place.slot.entry.id).filter(|id| batch.base(*id).is_some());
        held.for_each(|id| _ = batch.pack.claims.claim(id));
        Ok(batch)
    }

    /// The copy that the checkpoint can build on.
    pub(crate) fn base(&self, id: ChunkId) -> Option<&Place> {
        self.earlier.find(id).filter(|place| self.earlier.is_sound(place) && !self.spurned.contains(&id))
    }

    /// For [`Writer::join`], in any process of this node. There will be so many `writers`, and each fails if the disk
    /// takes nothing for `patience`.
    pub fn invite(&self, writers: usize, patience: Duration) -> Result<(Invitation, Vec<OwnedFd>)> {
        Ok((Invitation::new(&self.turn.store, writers, patience), self.pack.descriptors()?))
    }

    /// The only writer.
    pub fn writer(&self, patience: Duration) -> Result<Writer> {
        let (invitation, descriptors) = self.invite(1, patience)?;
        Writer::join(&invitation, descriptors, &self.turn.store.access)
    }

    /// Makes the checkpoint exist, atomically and durably.
    ///
    /// `summary` is called once the chunks are durable, with about the bytes that the checkpoint adds to the store.
    pub fn commit(self, parts: Vec<Part>, summary: impl FnOnce(u64) -> Vec<u8>) -> Result<Label> {
        let (parts, slots): (Vec<_>, Vec<_>) = parts.into_iter().map(|part| (part.contents, part.slots)).unzip();
        let (store, id) = (self.turn.store.clone(), self.id);
        let listed = parts.iter().map(|part| ID_BYTES * (part.chunks.len() + part.body.len())).sum::<usize>() as u64;
        self.publish(slots.concat(), |added| {
            Manifest::new(&store, Label { id, summary: summary(added + listed).into() }, parts)
        })
    }

    /// Gives the new chunks their place in the store without a manifest, so that a later batch can build on them.
    pub(crate) fn leave(self, slots: Vec<Slot>) -> Result<()> {
        self.pack.finish(slots, self.id).map(drop)
    }

    /// `manifest` is given the length of the new pack.
    pub(crate) fn publish(self, slots: Vec<Slot>, manifest: impl FnOnce(u64) -> Result<Manifest>) -> Result<Label> {
        let (turn, store) = (&self.turn, &self.turn.store);
        let path = State::Committed.path(store, self.id);
        let fresh: HashSet<_> = slots.iter().map(|slot| slot.entry.id).collect();
        // From here on a kill leaves a pack that nothing needs. The turn's directory then says to look for it.
        let pack = self.pack.finish(slots, self.id).map_err(|error| turn.explain(error))?;
        let prepare = || {
            let manifest = manifest(pack.as_ref().map_or(0, |pack| pack.len))?;
            let older = manifest.parts().iter().flat_map(|part| &part.chunks).filter(|id| !fresh.contains(id));
            let bases = older.map(|id| self.base(*id).map(|place| place.pack)).collect::<Option<HashSet<_>>>();
            let bases =
                bases.ok_or_else(|| io::Error::other("a writer has left out a chunk")).cannot("commit", &path)?;
            // Even with no new pack: an earlier one may come from a writer that was killed before this step.
            file::sync_dir(&store.packs())?;
            if Listing::read(store)?.highest().is_none() {
                store.sync_dirs()?;
            }
            Pack::check_still_sound(store, bases.iter().map(|&base| &self.earlier.packs[base]))?;
            let draft = turn.draft()?;
            file::check_room(draft.file(), &path, manifest.bytes.len() as u64)?;
            draft.write_at(&manifest.bytes, 0).and_then(|()| draft.sync()).map(|()| (draft, manifest.label))
        };
        let (draft, label) = prepare().inspect_err(|_| pack.iter().for_each(|pack| _ = turn.delete(&pack.path)))?;
        // A network file system may report a failure for a rename that took place, so the pack stays from here on.
        draft.publish(&path).map_err(|error| turn.explain(error))?;
        file::sync_dir(&store.manifests()).map(|()| label)
    }

    pub(crate) fn check_room(&self, bytes: u64) -> Result<()> {
        self.pack.check_room(bytes)
    }
}
