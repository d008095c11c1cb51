//! Writing a new pack.

use std::path::PathBuf;

use super::spool::Spool;
use super::{Entry, Index, Pack};
use crate::record::{self, Kind};
use crate::{CheckpointId, Result, Store};

/// Creates no file until it is given a chunk, and leaves none unless it is finished.
pub(crate) struct PackWriter {
    dir: PathBuf,
    spool: Option<Spool>,
    index: Index,
}

/// A pack whose bytes are durable. Its name is durable once its directory is synced.
pub(crate) struct Finished {
    pub path: PathBuf,
    pub len: u64,
}

impl PackWriter {
    pub fn new(store: &Store) -> Self {
        Self { dir: store.packs(), spool: None, index: Index::default() }
    }

    /// After an error, the pack is only good for dropping.
    pub fn append(&mut self, entry: Entry, stored: &[u8]) -> Result<()> {
        let spool = match &mut self.spool {
            Some(spool) => spool,
            empty => empty.insert(Spool::create(&self.dir)?),
        };
        spool.append(stored)?;
        self.index.entries.push(entry);
        Ok(())
    }

    pub fn chunks(&self) -> usize {
        self.index.entries.len()
    }

    /// `None` if there is no chunk.
    pub fn finish(self, generation: CheckpointId) -> Result<Option<Finished>> {
        let Some(mut spool) = self.spool else { return Ok(None) };
        let path = Pack::new_path(&self.dir, generation)?;
        let index_at = spool.len();
        spool.append(&record::encode(Kind::Index, &self.index, &path)?)?;
        spool.append(&index_at.to_le_bytes())?;
        let len = spool.len();
        let draft = spool.finish()?;
        draft.sync()?;
        draft.publish(&path)?;
        Ok(Some(Finished { path, len }))
    }
}
