//! Removing checkpoints. Each step leaves a sign that the next is due, so a kill only delays the work.

use std::fs;

use crate::error::{Context, if_present};
use crate::manifest::{Listing, State};
use crate::pack::Pack;
use crate::turn::Turn;
use crate::{CheckpointId, Result, Store, collect, file};

pub(crate) fn run(store: &Store, wanted: impl Fn(CheckpointId) -> bool) -> Result<u64> {
    if !store.manifests().try_exists().cannot("examine", &store.manifests())? {
        return Ok(0);
    }
    let turn = Turn::take(store)?;
    for id in Listing::read(store)?.ids(State::Committed).filter(|id| !wanted(*id)) {
        let path = State::Committed.path(store, id);
        if_present(fs::rename(&path, State::Removed.path(store, id))).cannot("remove", &path)?;
    }
    let (listing, packs) = (Listing::read(store)?, Pack::list(store)?);
    // A transfer that was called off leaves a pack without a manifest.
    let is_stray = |pack: &Pack| pack.marked || Some(pack.generation) > listing.highest();
    let mut freed = 0;
    if listing.ids(State::Removed).next().is_some() || turn.has_displaced || packs.iter().any(is_stray) {
        // No power failure may bring back a manifest whose chunks are gone.
        file::sync_dir(&store.manifests())?;
        freed += collect::run(&turn, listing.ids(State::Committed))?;
        freed += forget(store, &listing)?;
    }
    let names = file::list(&store.packs(), store.access.trust)?;
    for mark in names.iter().filter_map(|name| Pack::stale_mark(&store.packs(), name)) {
        file::delete(&mark)?;
    }
    Ok(freed)
}

/// Deletes what remains of removed checkpoints, but for the highest number.
fn forget(store: &Store, listing: &Listing) -> Result<u64> {
    let mut freed = 0;
    for &(id, state) in listing.entries.iter().filter(|(_, state)| *state != State::Committed) {
        let path = state.path(store, id);
        if Some(id) != listing.highest() {
            freed += file::delete(&path)?;
        } else if state == State::Removed {
            // Until there is room for the empty file, the removed manifest holds the number.
            let last = State::Last.path(store, id);
            if last.exists() || file::create_empty(&last).is_ok() {
                file::sync_dir(&store.manifests())?;
                freed += file::delete(&path)?;
            }
        }
    }
    Ok(freed)
}
