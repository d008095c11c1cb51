//! Removing checkpoints. Each step leaves a sign that the next is due, so a kill only delays the work.

use std::fs;

use crate::error::{Context, if_present};
use crate::file::{self, Draft};
use crate::manifest::{Listing, State};
use crate::pack::Pack;
use crate::{CheckpointId, Result, Store, collect};

pub(crate) fn run(store: &Store, ids: &[CheckpointId]) -> Result<u64> {
    for &id in ids {
        // A rename works on a full disk.
        let path = State::Committed.path(store, id);
        if_present(fs::rename(&path, State::Removed.path(store, id))).cannot("remove", &path)?;
    }
    let listing = Listing::read(store)?;
    let names = file::list(&store.packs(), store.trust)?;
    let mut freed = 0;
    for draft in Draft::among(&store.packs(), &names) {
        freed += file::delete(&draft)?;
    }
    if listing.ids(State::Removed).next().is_some() || !listing.drafts.is_empty() {
        // No power failure may bring back a manifest whose chunks are gone.
        file::sync_dir(&store.manifests())?;
        freed += collect::run(store, listing.ids(State::Committed))?;
        freed += forget(store, &listing)?;
    }
    for mark in names.iter().filter_map(|name| Pack::stale_mark(&store.packs(), name)) {
        file::delete(&mark)?;
    }
    Ok(freed)
}

/// Deletes what remains of removed and unfinished checkpoints, but for the highest number.
fn forget(store: &Store, listing: &Listing) -> Result<u64> {
    let mut freed = 0;
    for draft in &listing.drafts {
        freed += file::delete(draft)?;
    }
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
