//! Checking every checkpoint of a store.

use std::collections::{HashMap, HashSet};
use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

use crate::catalog::Catalog;
use crate::codec::grown;
use crate::holding::Fetcher;
use crate::manifest::Manifest;
use crate::reader::Opener;
use crate::{CheckpointId, ChunkId, Error, Result, Store, Tap, lock, on_threads};

type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

pub(crate) fn run(store: &Store, progress: Progress) -> Result<Vec<(CheckpointId, Error)>> {
    let ids = store.ids()?;
    let chunks = |id| {
        Manifest::read(store, id).and_then(|manifest| manifest.authenticate(&store.access).map(|()| manifest.chunks()))
    };
    let mut wanted = HashSet::new();
    let mut unread = HashMap::new();
    for &id in &ids {
        match chunks(id) {
            Ok(chunks) => wanted.extend(chunks),
            Err(error) if error.is_damage() => drop(unread.insert(id, error)),
            Err(error) => return Err(error),
        }
    }
    let catalog = Catalog::load(store, |id| wanted.contains(id))?;
    let failures = check_chunks(store, &catalog, &wanted, progress);

    // Reading the manifests again saves holding them all, and shows which have been removed meanwhile.
    let mut damaged = Vec::new();
    for id in ids {
        let chunk_failure = |&chunk: &ChunkId| match catalog.find(chunk) {
            Some(_) => failures.get(&chunk).cloned(),
            None => Some(catalog.why_missing(store, id)),
        };
        let failure = match chunks(id) {
            Err(Error::NoCheckpoint { .. }) => None,
            Err(error) => Some(error),
            Ok(chunks) => unread.remove(&id).or_else(|| chunks.iter().find_map(chunk_failure)),
        };
        match failure {
            Some(error) if error.is_damage() => damaged.push((id, error)),
            Some(error) => return Err(error),
            None => {}
        }
    }
    Ok(damaged)
}

/// Returns the chunks that have copies, but none intact.
fn check_chunks(
    store: &Store,
    catalog: &Catalog,
    wanted: &HashSet<ChunkId>,
    progress: Progress,
) -> HashMap<ChunkId, Error> {
    let mut places: Vec<_> = wanted.iter().filter_map(|&id| catalog.find(id)).collect();
    places.sort_unstable_by_key(|place| (place.pack, place.slot.offset));
    let total = places.iter().map(|place| u64::from(place.slot.entry.stored_len)).sum();
    progress(0, total);

    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(places.len());
    let (queue, tally) = (Mutex::new(places.into_iter()), Mutex::new((0, HashMap::new())));
    let _ = on_threads(threads, || {
        let (mut fetcher, mut opener, mut buffer) =
            (Fetcher::new(store, catalog, &[]), Opener::new(&store.access), Vec::new());
        for entry in std::iter::from_fn(|| Some(lock(&queue).next()?.slot.entry)) {
            let outcome = fetcher.read(entry.id, None, &mut |entry, stored| {
                let plain = grown(&mut buffer, entry.plain_len as usize, 0);
                opener.open(entry, stored, plain)?;
                (store.access.id_of(plain) == entry.id).then_some(()).ok_or("does not match its hash")
            });
            // Reporting under the lock keeps the count from going backwards.
            let (done, failures) = &mut *lock(&tally);
            failures.extend(outcome.err().map(|error| (entry.id, error)));
            *done += u64::from(entry.stored_len);
            progress(*done, total);
        }
        Ok(())
    });
    std::mem::take(&mut lock(&tally).1)
}
