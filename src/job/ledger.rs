//! Which checkpoints a job has, and at which levels.
//!
//! One that has its manifest in `DIR` is whole there, unless it has a note under `pending/`. The note comes first, and
//! shows the checkpoint to hosts that do not hold it. One that is given up has its note renamed before anything else, so
//! that no late flush brings it back.

use super::{JobDir, Record, Summary, TOP, entries};
use anyhow::{Context, Result};
use ckpt_storage::{CheckpointId, Label, private};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

pub(super) const PENDING: &str = "pending";
const DROPPED: &str = "dropped";

#[derive(Clone)]
pub struct Checkpoint {
    pub label: Arc<Label>,
    /// With a key, only its open fields.
    pub summary: Arc<Summary>,
    pub is_local: bool,
    pub is_shared: bool,
}

impl Checkpoint {
    pub fn new(label: Label) -> Result<Self, ckpt_storage::Error> {
        let name = PathBuf::from(format!("the summary of checkpoint {}", label.id));
        let summary: Summary =
            minicbor::decode(&label.summary).map_err(|error| ckpt_storage::Error::damaged(&name, error))?;
        summary.check_times().map_err(|error| ckpt_storage::Error::damaged(&name, error))?;
        let is_local = summary.is_local || summary.shards.iter().any(|shard| shard.is_local);
        Ok(Self { label: label.into(), summary: summary.into(), is_local, is_shared: !is_local })
    }

    pub fn id(&self) -> CheckpointId {
        self.label.id
    }

    pub fn levels(&self) -> Vec<&'static str> {
        [("local", self.is_local), ("shared", self.is_shared)]
            .into_iter()
            .filter_map(|(name, has)| has.then_some(name))
            .collect()
    }

    /// For one that has just been taken. If the job `stops`, it should have drained.
    pub fn report(&self, stops: bool) -> String {
        self.summary.saved(self.id()) + if stops && !self.is_shared { ", on the local disk alone" } else { "" }
    }

    pub fn json(&self) -> Value {
        let mut json = self.summary.json(self.id());
        json["levels"] = self.levels().into();
        json
    }
}

#[derive(Clone)]
pub struct Ledger {
    /// One whose summary cannot be read is in `DIR`.
    pub entries: BTreeMap<CheckpointId, Result<Checkpoint, ckpt_storage::Error>>,
    /// Higher numbers are not the ledger's to judge.
    pub next: CheckpointId,
}

impl Ledger {
    /// Oldest first.
    pub fn readable(&self) -> impl DoubleEndedIterator<Item = &Checkpoint> {
        self.entries.values().flatten()
    }

    /// Less those that a restart from an older one has left behind.
    pub fn current(&self, record: Option<&Record>) -> impl DoubleEndedIterator<Item = &Checkpoint> {
        self.readable().filter(move |entry| record.is_none_or(|record| !record.is_left_behind(entry.summary.segment)))
    }

    pub fn get(&self, id: CheckpointId) -> Result<&Checkpoint> {
        Ok(self
            .entries
            .get(&id)
            .with_context(|| format!("there is no checkpoint {id}"))?
            .as_ref()
            .map_err(Clone::clone)?)
    }

    pub fn newest(&self) -> Option<CheckpointId> {
        self.entries.keys().next_back().copied()
    }

    pub fn add(&mut self, checkpoint: Checkpoint) {
        self.next = self.next.max(checkpoint.id().next());
        self.entries.insert(checkpoint.id(), Ok(checkpoint));
    }

    /// Keeps the newest `keep` of each level, and the `spared`. Gives those that have gone.
    pub fn trim(&mut self, keep: u32, spared: &[CheckpointId]) -> Vec<CheckpointId> {
        let (mut local, mut shared, mut gone) = (0, 0, Vec::new());
        for (newer, (id, entry)) in (0..).zip(self.entries.iter_mut().rev()) {
            let (is_local, is_shared) = entry.as_ref().map_or((false, true), |entry| (entry.is_local, entry.is_shared));
            // While the local level takes nothing, all but its last would only hold on to the journal.
            let stays_local = is_local && (newer < keep || local == 0 && keep > 0 || spared.contains(id));
            if !(stays_local || is_shared && shared < keep || spared.contains(id)) {
                gone.insert(0, *id);
            }
            _ = entry.as_mut().map(|entry| entry.is_local = stays_local);
            (local, shared) = (local + u32::from(stays_local), shared + u32::from(is_shared));
        }
        self.entries.retain(|id, _| gone.binary_search(id).is_err());
        gone
    }
}

impl JobDir {
    fn note(&self, id: CheckpointId) -> PathBuf {
        self.path.join(PENDING).join(id.to_string())
    }

    /// Says of each whether it is dropped.
    fn notes(&self) -> BTreeMap<CheckpointId, bool> {
        let paths = entries(&self.path.join(PENDING));
        paths.filter_map(|path| Some((path.file_stem()?.to_str()?.parse().ok()?, path.extension().is_some()))).collect()
    }

    fn noted_label(&self, id: CheckpointId) -> Option<Label> {
        minicbor::decode(&private::read(&self.note(id), self.access.trust).ok()??).ok()
    }

    pub fn is_pending(&self, id: CheckpointId) -> bool {
        fs::File::open(self.note(id)).is_ok()
    }

    /// A note without a label is for a manifest that is about to be written to `DIR`.
    pub fn write_note(&self, id: CheckpointId, label: Option<&Label>) -> Result<()> {
        private::check(&self.path, self.access.trust)?;
        private::create_dir(&self.path.join(PENDING))?;
        Ok(private::write(&self.note(id), &minicbor::to_vec(label)?)?)
    }

    /// The checkpoint is whole in `DIR`.
    pub fn remove_note(&self, id: CheckpointId) -> Result<()> {
        Ok(private::remove(&self.note(id))?)
    }

    /// Every checkpoint that `DIR` or this node knows of.
    pub fn ledger(&self) -> Result<Ledger> {
        let (mut notes, ids) = (self.notes(), self.store.ids()?);
        notes.extend(self.notes());
        let next = notes.keys().map(|id| id.next()).fold(self.store.next_id()?, CheckpointId::max);
        let (mut labels, local) = (BTreeMap::new(), self.held_for_us(TOP));
        for id in ids {
            match self.store.label(id) {
                // The running job has just removed it.
                Err(ckpt_storage::Error::NoCheckpoint { .. }) => {}
                label => {
                    _ = labels.insert(
                        id,
                        label.or_else(|error| local.iter().find_map(|store| store.label(id).ok()).ok_or(error)),
                    )
                }
            }
        }
        for (id, is_dropped) in &notes {
            match is_dropped {
                true => _ = labels.remove(id),
                false => labels.extend(
                    self.noted_label(*id)
                        .or_else(|| local.iter().find_map(|store| store.label(*id).ok()))
                        .map(|label| (*id, Ok(label))),
                ),
            }
        }
        let (mut ledger, held) = (Ledger { entries: BTreeMap::new(), next }, self.held(TOP));
        for (id, label) in labels {
            let entry = label.and_then(Checkpoint::new).map(|checkpoint| {
                let is_shared = !notes.contains_key(&id);
                let is_local =
                    !is_shared || checkpoint.is_local && held.iter().any(|store| store.holds(&checkpoint.label));
                Checkpoint { is_local, is_shared, ..checkpoint }
            });
            ledger.entries.insert(id, entry);
        }
        // `DIR` may have been unable to hear of the newest. Those of earlier attempts have been left behind.
        let unheard = local.iter().flat_map(|store| {
            store.ids().into_iter().flatten().filter(|id| *id >= next).flat_map(|id| store.label(id))
        });
        for checkpoint in unheard.flat_map(Checkpoint::new).collect::<Vec<_>>() {
            if self.record()?.is_some_and(|record| checkpoint.summary.segment > record.segment) {
                ledger.add(checkpoint);
            }
        }
        Ok(ledger)
    }

    /// Brings the notes in line with the ledger.
    pub fn publish(&self, ledger: &Ledger) -> Result<()> {
        for checkpoint in ledger.readable().filter(|checkpoint| !checkpoint.is_shared) {
            if self.noted_label(checkpoint.id()).as_ref() != Some(&checkpoint.label) {
                self.write_note(checkpoint.id(), Some(&checkpoint.label))?;
            }
        }
        for (id, _) in self.notes().into_iter().filter(|(id, is_dropped)| *id < ledger.next && !is_dropped) {
            match ledger.entries.get(&id) {
                None => private::rename(&self.note(id), &self.note(id).with_extension(DROPPED))?,
                Some(Ok(checkpoint)) if checkpoint.is_shared => self.remove_note(id)?,
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Their manifests have been removed. The highest number stays, since a node may still hold lower ones.
    pub(super) fn forget_dropped(&self, ledger: &Ledger) -> Result<()> {
        let mut dropped = self.notes().into_iter().filter(|(id, is_dropped)| *is_dropped && id.next() < ledger.next);
        Ok(dropped.try_for_each(|(id, _)| private::remove(&self.note(id).with_extension(DROPPED)))?)
    }
}
