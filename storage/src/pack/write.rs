//! A new pack, which any number of spools fill.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Index, Pack, Slot};
use crate::claims::Claims;
use crate::error::Context;
use crate::file::{self, Draft};
use crate::record::{self, Kind};
use crate::turn::Turn;
use crate::{CheckpointId, Result};

/// Leaves no file unless it is finished.
pub(crate) struct NewPack {
    dir: PathBuf,
    draft: Draft,
    pub claims: Arc<Claims>,
}

/// A pack whose bytes are durable. Its name is durable once its directory is synced.
pub(crate) struct Finished {
    pub path: PathBuf,
    pub len: u64,
}

impl NewPack {
    /// The writers are to tell each other of so many `chunks`.
    pub fn create(turn: &Turn, chunks: u64) -> Result<Self> {
        let dir = turn.store.packs();
        let claims = Claims::with_room_for(chunks).cannot("allocate a table for", &dir)?;
        Ok(Self { draft: turn.draft()?, claims: claims.into(), dir })
    }

    /// The claims, the file, and where the file system allows it the file again, for direct writes.
    pub fn descriptors(&self) -> Result<Vec<OwnedFd>> {
        let direct = File::options().write(true).custom_flags(nix::libc::O_DIRECT).open(self.draft.path());
        let files =
            [self.claims.file.try_clone(), self.draft.file().try_clone()].into_iter().chain(direct.ok().map(Ok));
        files.map(|file| file.map(OwnedFd::from).cannot("open", self.draft.path())).collect()
    }

    pub fn check_room(&self, bytes: u64) -> Result<()> {
        file::check_room(self.draft.file(), &self.dir, bytes)
    }

    /// Adds the index. `None` if there is no chunk.
    pub fn finish(&self, mut slots: Vec<Slot>, generation: CheckpointId) -> Result<Option<Finished>> {
        slots.sort_unstable_by_key(|slot| slot.offset);
        let Some(index_at) = slots.last().map(Slot::end) else { return Ok(None) };
        let path = Pack::new_path(&self.dir, generation);
        let tail = [record::encode(Kind::Index, Index { slots }, &path)?, index_at.to_le_bytes().into()].concat();
        let len = index_at + tail.len() as u64;
        self.check_room(tail.len() as u64)?;
        self.draft.write_at(&tail, index_at)?;
        // A direct write may have gone a little further.
        self.draft.file().set_len(len).cannot("write", &path)?;
        self.draft.sync()?;
        self.draft.publish(&path).map(|()| Some(Finished { path, len }))
    }
}
