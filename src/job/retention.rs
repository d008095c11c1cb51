//! Removing what a ledger no longer lists. The caller owns the directory.

use super::places::NODES;
use super::{Checkpoint, JobDir, Ledger, PARITY, Shard, StepId, TOP};
use anyhow::{Context, Result};
use ckpt_storage::{CheckpointId, Standing, Store};
use minicbor::{Decode, Encode};
use std::collections::BTreeSet;
use std::sync::Arc;

/// What the stores of one level are to keep.
#[derive(Clone, Encode, Decode)]
pub struct Retention {
    #[n(0)]
    ids: BTreeSet<CheckpointId>,
    /// This and later ones may have been taken since.
    #[n(1)]
    next: CheckpointId,
    /// The steps whose depots tend their own stores.
    #[n(2)]
    pub running: BTreeSet<StepId>,
}

impl Retention {
    pub fn shared(ledger: &Ledger, running: BTreeSet<StepId>) -> Self {
        Self { ids: ledger.entries.keys().copied().collect(), next: ledger.next, running }
    }

    pub fn local(ledger: &Ledger, running: BTreeSet<StepId>) -> Self {
        let ids = ledger.readable().filter(|checkpoint| checkpoint.is_local).map(Checkpoint::id).collect();
        Self { ids, next: ledger.next, running }
    }

    pub fn apply(&self, store: &Store) -> Result<u64> {
        Ok(store.retain(|id| id >= self.next || self.ids.contains(&id))?)
    }

    /// Whether no running step has a store of this name.
    pub fn is_orphan(&self, name: &str) -> bool {
        Shard::step_of(name).is_some_and(|step| !self.running.contains(&step))
    }
}

impl JobDir {
    /// Removes from `DIR` the checkpoints that the ledger lacks, and the part of the journal that only they need. Gives
    /// the bytes freed. The stores that `is_tended` are left to their depots.
    pub fn sweep_shared(&self, ledger: &Ledger, standing: Standing, is_tended: impl Fn(&str) -> bool) -> Result<u64> {
        let retention = Retention::shared(ledger, BTreeSet::new());
        self.publish(ledger)?;
        let mut freed = retention.apply(&self.store.with_standing(standing))?;
        self.forget_dropped(ledger)?;
        let mut needed = BTreeSet::new();
        for (entry, shard) in
            ledger.readable().flat_map(|entry| entry.summary.shards.iter().map(move |shard| (entry, shard)))
        {
            // A flush may have left parity, for a node that is lost.
            needed.extend(
                [shard.name.clone()].into_iter().chain((!entry.is_shared).then(|| shard.name.clone() + PARITY)),
            );
        }
        for name in self.shared_names().filter(|name| !is_tended(name)) {
            let store = self.shared(&name).with_standing(standing);
            freed += if needed.contains(&name) { retention.apply(&store)? } else { remove_store(&store)? };
        }
        if ledger.entries.is_empty() {
            _ = std::fs::remove_dir(self.path.join(NODES));
        }
        // Segments begin in the order of the checkpoints, and one that cannot be read cannot be restarted.
        let oldest = ledger.readable().next().map(|oldest| oldest.summary.segment);
        // With no checkpoint at all in sight, some node may hold one that `DIR` has never heard of.
        let has_unseen = || {
            self.levels.has_local()
                && self.record().is_ok_and(|record| record.is_some_and(|record| !record.has_finished()))
        };
        self.journal().forget_before(oldest.unwrap_or_else(|| if has_unseen() { 0 } else { u64::MAX }))?;
        Ok(freed)
    }

    /// The same for those of this node's stores that `is_ours`.
    pub fn sweep_local(&self, retention: &Retention, is_ours: impl Fn(&str) -> bool) -> Result<u64> {
        let mut freed = 0;
        for (name, store) in self.tended().into_iter().filter(|(name, _)| is_ours(name)) {
            freed += retention.apply(&store)?;
            if (retention.is_orphan(&name) || retention.ids.is_empty()) && store.ids()?.is_empty() {
                remove_store(&store)?;
            }
        }
        self.clear_former_runs();
        Ok(freed)
    }

    /// At each level, the checkpoint that a restart would use, as far as this node can tell.
    pub fn restartable(&self, ledger: &Ledger) -> Result<Vec<CheckpointId>> {
        let record = self.record()?;
        let reads = |entry: &Checkpoint, stores: &dyn Fn(&str) -> Vec<Store>| {
            entry.stores().all(|(name, label)| {
                let sources = stores(name).into_iter().map(|store| Arc::new(store) as _).collect();
                ckpt_storage::read_through(&sources, &label).is_ok()
            })
        };
        let newest_first = || ledger.current(record.as_ref()).rev();
        let shared = newest_first().find(|entry| entry.is_shared && reads(entry, &|name| vec![self.shared(name)]));
        let is_here = |entry: &Checkpoint| {
            entry.stores().all(|(name, label)| self.held(name).iter().any(|store| store.holds(&label)))
        };
        let local =
            newest_first().find(|entry| entry.is_local && (!is_here(entry) || reads(entry, &|name| self.held(name))));
        Ok(shared.into_iter().chain(local).map(Checkpoint::id).collect())
    }

    /// Whether a store's name is one that the first supervisor tends on its own node.
    pub fn is_roots(retention: &Retention, name: &str) -> bool {
        name == TOP || retention.is_orphan(name)
    }
}

fn remove_store(store: &Store) -> Result<u64> {
    let freed = store.retain(|_| false)?;
    std::fs::remove_dir_all(store.path()).with_context(|| format!("cannot remove {}", store.path().display()))?;
    Ok(freed)
}
