//! Checking every checkpoint of a store.

use std::collections::{HashMap, HashSet};
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

use crate::catalog::Catalog;
use crate::fetch::{Check, Fetcher};
use crate::manifest::Manifest;
use crate::{CHUNK_BYTES, CheckpointId, ChunkId, Error, Result, Store};

type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

pub(crate) fn run(store: &Store, progress: Progress) -> Result<Vec<(CheckpointId, Error)>> {
    let ids = store.ids()?;
    let mut wanted = HashSet::new();
    let mut unread = HashMap::new();
    for &id in &ids {
        match Manifest::contents(store, id) {
            Ok(contents) => wanted.extend(contents.chunks),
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
        let failure = match Manifest::contents(store, id) {
            Err(Error::NoCheckpoint { .. }) => None,
            Err(error) => Some(error),
            Ok(contents) => unread.remove(&id).or_else(|| contents.chunks.iter().find_map(chunk_failure)),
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

    let next = AtomicUsize::new(0);
    let tally = Mutex::new((0, HashMap::new()));
    let work = || {
        let mut fetcher = Fetcher::new(store, catalog, &[], Check::Plain);
        let mut plain = vec![0; CHUNK_BYTES];
        while let Some(place) = places.get(next.fetch_add(1, Ordering::Relaxed)) {
            let entry = place.slot.entry;
            let outcome = fetcher.get(entry.id, &mut plain[..entry.plain_len as usize]);
            // Reporting under the lock keeps the count from going backwards.
            let (done, failures) = &mut *tally.lock().unwrap_or_else(PoisonError::into_inner);
            failures.extend(outcome.err().map(|error| (entry.id, error)));
            *done += u64::from(entry.stored_len);
            progress(*done, total);
        }
    };
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, NonZero::get).min(places.len()) {
            // If no thread can be started, this one does all the work.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    tally.into_inner().unwrap_or_else(PoisonError::into_inner).1
}
