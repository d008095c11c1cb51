//! Completing a checkpoint in one store from others: draining, mirroring and healing are all this.

use std::sync::Mutex;
use std::time::Duration;

use crate::chain::{Chain, find_manifest};
use crate::manifest::Manifest;
use crate::{Batch, Error, Label, Result, Sources, Store, Supply, lock, on_threads};

/// Moves only the chunks that the store lacks or has reason to doubt, checks each on the way, and needs no key.
pub struct Transfer<'a> {
    /// They may include the store itself, whose intact chunks then replace its damaged packs.
    pub sources: &'a Sources,
    #[allow(missing_docs)]
    pub label: &'a Label,
    /// Whether the store is to have the very bytes that the sources have, as parity over them needs.
    pub is_exact: bool,
    /// How many chunks are fetched at once.
    pub threads: usize,
    /// Is told of the bytes that are about to be moved, and may wait. It is also called, with 0, when nothing else can
    /// change the store. If it gives false the transfer fails with [`Error::CalledOff`], and the next builds on it.
    pub pace: &'a (dyn Fn(u64) -> bool + Sync),
}

impl Transfer<'_> {
    /// Returns the bytes moved, once the checkpoint is durable in `store`.
    pub fn to(&self, store: &Store) -> Result<u64> {
        let (id, manifest) = (self.label.id, find_manifest(self.sources, self.label, |_| Ok(()))?);
        let chunks = manifest.chunks();
        let chain = Chain::new(self.sources, id, &chunks);
        let exactly = chunks.iter().filter(|_| self.is_exact).map(|id| chain.find(*id)).collect::<Result<Vec<_>>>()?;
        let batch = Batch::begin(store, id, &exactly)?;
        let missing = chunks
            .iter()
            .filter(|id| batch.base(**id).is_none())
            .map(|id| chain.find(*id))
            .collect::<Result<Vec<_>>>()?;
        let pace = |bytes| if (self.pace)(bytes) { Ok(()) } else { Err(Error::CalledOff) };
        pace(0)?;
        if missing.is_empty() && Manifest::read(store, id).is_ok_and(|own| own.bytes == manifest.bytes) {
            // Whoever put it there may have been killed before that was durable.
            return crate::file::sync_dir(&store.manifests()).map(|()| 0);
        }
        let bytes = missing.iter().map(|entry| u64::from(entry.stored_len)).sum();
        batch.check_room(bytes)?;
        chain.prefetch();
        let (writer, queue) = (batch.writer(Duration::MAX)?, Mutex::new(missing.iter()));
        let moved = on_threads(self.threads, || {
            let mut tap = chain.tap();
            let mut entries = std::iter::from_fn(|| lock(&queue).next());
            let outcome = entries.try_for_each(|entry| {
                let mut appended = pace(entry.stored_len.into()).map(Ok)?;
                tap.read(entry.id, None, &mut |entry, stored| {
                    appended = writer.append(*entry, stored);
                    Ok(())
                })?;
                appended
            });
            outcome.inspect_err(|_| *lock(&queue) = [].iter())
        });
        match (moved, writer.into_slots()) {
            (Err(Error::CalledOff), Ok(slots)) => batch.leave(slots).and(Err(Error::CalledOff)),
            (moved, slots) => batch.publish(moved.and(slots)?, |_| Ok(manifest)).map(|_| bytes),
        }
    }
}
