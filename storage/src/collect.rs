//! Freeing the space of chunks that no checkpoint needs.

use std::collections::HashSet;

use crate::catalog::{Catalog, Place};
use crate::holding::Fetcher;
use crate::manifest::Manifest;
use crate::pack::{NewPack, Pack, Slot};
use crate::turn::Turn;
use crate::{CheckpointId, ChunkId, Error, Invitation, Result, Store, Writer, file};

/// A pack is rewritten once one part in so many is dead, so packs take at most 1.5 times what is needed.
const DEAD_ONE_IN: u64 = 3;
/// A smaller gain is not worth two more syncs.
const MIN_GAIN_BYTES: u64 = 1 << 20;
/// Packs that keep fewer bytes are merged once there are more than `MAX_SMALL_PACKS` of them.
const SMALL_PACK_BYTES: u64 = 1 << 20;
const MAX_SMALL_PACKS: usize = 32;

/// A pack that may be deleted once the chunks that it has to keep are elsewhere.
struct Candidate<'a> {
    pack: &'a Pack,
    keep: Vec<Slot>,
    live: u64,
    dead: u64,
}

/// Returns the bytes freed.
pub(crate) fn run(turn: &Turn, survivors: impl Iterator<Item = CheckpointId>) -> Result<u64> {
    let (store, mut live) = (&turn.store, HashSet::new());
    // A checkpoint whose manifest cannot be read may need any pack up to its own generation, but no later one.
    let mut pinned = None;
    for id in survivors {
        match Manifest::read(store, id) {
            Ok(manifest) => live.extend(manifest.parts().iter().flat_map(|part| &part.chunks)),
            Err(_) => pinned = pinned.max(Some(id)),
        }
    }
    let catalog = Catalog::load(store, |id| live.contains(id))?;
    let (keep, all_found) = choose_copies(store, &catalog, &live)?;

    let mut freed = 0;
    let mut movable = Vec::new();
    for (number, (pack, keep)) in catalog.packs.iter().zip(keep).enumerate() {
        // Without its index, a pack is known to be of no use only if nothing is missing.
        let unknown = catalog.unreadable.get(&number).is_some_and(|error| !(error.is_damage() && all_found));
        if unknown || Some(pack.generation) <= pinned {
            continue;
        }
        if keep.is_empty() {
            freed += turn.delete(&pack.path)?;
        } else if !pack.marked {
            // A marked pack stays as it is, since its chunks would lose the mark by moving.
            let live = keep.iter().map(|slot| u64::from(slot.entry.stored_len)).sum();
            movable.push(Candidate { pack, keep, live, dead: catalog.sizes[number] - live });
        }
    }
    match repack(turn, worth_repacking(movable)) {
        Ok(gain) => Ok(freed + gain),
        // The sources are untouched, and the next removal tries again with those that have no mark.
        Err(Error::NoSpace { .. } | Error::Damaged { .. }) => Ok(freed),
        Err(error) => Err(error),
    }
}

/// Returns the chunks that each pack has to keep, and whether every live chunk has a copy.
fn choose_copies(store: &Store, catalog: &Catalog, live: &HashSet<ChunkId>) -> Result<(Vec<Vec<Slot>>, bool)> {
    let mut keep = vec![Vec::new(); catalog.packs.len()];
    let mut fetcher = Fetcher::new(store, catalog, &[]);
    let (mut all_found, mut duplicates) = (true, false);
    for &id in live {
        let mut copies: Vec<&Place> = catalog.copies(id).collect();
        all_found &= !copies.is_empty();
        if copies.len() > 1 {
            duplicates = true;
            // A copy goes only in favour of one that has just proved intact.
            if let Some(place) =
                copies.iter().copied().find(|place| fetcher.read_copy(place, &mut |_, _| Ok(())).is_ok())
            {
                copies = vec![place];
            }
        }
        for place in copies {
            keep[place.pack].push(place.slot);
        }
    }
    if duplicates {
        // The copy that stays may come from a process that was killed before the name of its pack was durable.
        file::sync_dir(&store.packs())?;
    }
    Ok((keep, all_found))
}

fn worth_repacking(mut candidates: Vec<Candidate>) -> Vec<Candidate> {
    let is_small = |candidate: &Candidate| candidate.live < SMALL_PACK_BYTES;
    let is_sparse = |candidate: &Candidate| candidate.dead * DEAD_ONE_IN >= candidate.live + candidate.dead;
    let crowded = candidates.iter().filter(|candidate| is_small(candidate)).count() > MAX_SMALL_PACKS;
    candidates.retain(|candidate| is_sparse(candidate) || (crowded && is_small(candidate)));
    if !crowded && candidates.iter().map(|candidate| candidate.dead).sum::<u64>() < MIN_GAIN_BYTES {
        candidates.clear();
    }
    candidates
}

/// Moves what the sources keep into one new pack, and returns the bytes gained.
fn repack(turn: &Turn, mut sources: Vec<Candidate>) -> Result<u64> {
    sources.sort_by_key(|source| source.pack.generation);
    let Some(generation) = sources.first().map(|source| source.pack.generation) else { return Ok(0) };
    let (store, new) = (&turn.store, NewPack::create(turn, 0)?);
    new.check_room(sources.iter().map(|source| source.live).sum())?;
    let writer = Writer::join(&Invitation::new(store, 1, std::time::Duration::MAX), new.descriptors()?, &store.access)?;
    let mut buffer = Vec::new();
    for Candidate { pack, keep, .. } in &mut sources {
        let input = pack.open(store.access.trust)?;
        keep.sort_unstable_by_key(|slot| slot.offset);
        for slot in keep {
            let stored = slot.read(&input, &mut buffer).inspect_err(|error| pack.mark_if_damaged(error))?;
            writer.append(slot.entry, stored)?;
        }
    }
    Pack::check_still_sound(store, sources.iter().map(|source| source.pack))?;
    let added = new.finish(writer.into_slots()?, generation)?.map_or(0, |pack| pack.len);
    file::sync_dir(&store.packs())?;
    let deleted = sources.iter().map(|source| turn.delete(&source.pack.path)).sum::<Result<u64>>()?;
    Ok(deleted.saturating_sub(added))
}
