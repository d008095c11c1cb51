//! `ckpt verify`: reads every stored byte that this node can reach, and heals a damaged copy from a good one.

use crate::control::Report;
use crate::job::owner::Owner;
use crate::job::{Checkpoint, JobDir, Ledger, PARITY, TOP};
use crate::levels::directions::Directions;
use crate::output::{Progress, alert};
use anyhow::Result;
use ckpt_storage::{CheckpointId, Standing, Store};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::Instant;

/// The checkpoints that need a store of some name, with the way to its other copies.
type Needs<'a> = Vec<(&'a Checkpoint, Directions)>;

struct Verifier<'a> {
    dir: &'a JobDir,
    progress: Progress,
    damaged: BTreeMap<CheckpointId, String>,
    healed: Vec<String>,
}

impl Verifier<'_> {
    /// In `DIR`, a checkpoint that is whole there must be found.
    fn faults(&self, store: &Store, needs: &Needs, is_shared: bool) -> Result<BTreeMap<CheckpointId, String>> {
        let found = store.verify(&|done, total| self.progress.update(done, total))?;
        let mut faults: BTreeMap<_, _> = found.into_iter().map(|(id, error)| (id, error.to_string())).collect();
        for (checkpoint, _) in
            needs.iter().filter(|(entry, way)| is_shared && entry.is_shared && !store.holds(&way.trail.label))
        {
            faults
                .entry(checkpoint.id())
                .or_insert_with(|| format!("its part in {} is missing", store.path().display()));
        }
        faults.retain(|id, _| needs.iter().any(|(checkpoint, _)| checkpoint.id() == *id));
        Ok(faults)
    }

    fn check(&mut self, store: &Store, needs: &Needs, is_shared: bool, may_heal: bool) -> Result<()> {
        let mut faults = self.faults(store, needs, is_shared)?;
        if may_heal && !faults.is_empty() {
            let store = store
                .with_standing(Standing::Guest { owner_lives: Owner::of(self.dir).is_some_and(|owner| owner.lives()) });
            let heal = |(checkpoint, way): &&(&Checkpoint, Directions)| {
                // A checkpoint that the job has just removed must not come back.
                let exists = |bytes| {
                    bytes > 0 || way.trail.name != TOP || store.ids().is_ok_and(|ids| ids.contains(&checkpoint.id()))
                };
                faults.contains_key(&checkpoint.id()) && way.transfer(self.dir, &store, &exists).is_ok()
            };
            if needs.iter().filter(heal).count() > 0 {
                _ = store.retain(|_| true);
                let left = self.faults(&store, needs, is_shared)?;
                let healed =
                    std::mem::replace(&mut faults, left).into_iter().filter(|(id, _)| !faults.contains_key(id));
                self.healed.extend(
                    healed.map(|(id, cause)| format!("checkpoint {id} has been healed from another copy: {cause}")),
                );
            }
        }
        faults.into_iter().for_each(|(id, cause)| _ = self.damaged.entry(id).or_insert(cause));
        Ok(())
    }

    fn check_stores(&mut self, ledger: &Ledger) -> Result<()> {
        let mut stores = BTreeMap::<String, Needs>::new();
        for (checkpoint, way) in
            ledger.readable().flat_map(|entry| entry.directions_here().into_iter().map(move |way| (entry, way)))
        {
            way.parity()
                .into_iter()
                .chain([way])
                .for_each(|way| stores.entry(way.trail.name.clone()).or_default().push((checkpoint, way)));
        }
        let (dir, tended, held) = (self.dir, self.dir.tended(), self.dir.held_names());
        for (name, needs) in &stores {
            for store in dir.held(name).into_iter().filter(|_| held.contains(name)) {
                self.check(&store, needs, false, tended.iter().any(|(_, own)| own.path() == store.path()))?;
            }
            if !name.ends_with(PARITY) {
                self.check(&dir.shared(name), needs, true, dir.levels.has_local())?;
            }
        }
        Ok(())
    }
}

pub fn verify(dir: &JobDir, is_sound: &mut bool) -> Result<Report> {
    let (ledger, progress) = (dir.ledger()?, Progress::new("verifying", Instant::now()));
    let mut verifier = Verifier { dir, progress, damaged: BTreeMap::new(), healed: Vec::new() };
    for (id, error) in ledger.entries.iter().filter_map(|(id, entry)| Some((id, entry.as_ref().err()?))) {
        anyhow::ensure!(error.is_damage(), error.clone());
        verifier.damaged.insert(*id, error.to_string());
    }
    verifier.check_stores(&ledger)?;
    let Verifier { progress, mut damaged, healed, .. } = verifier;
    for (segment, error) in dir.journal().verify() {
        let needing = ledger.readable().filter(|entry| entry.summary.segment <= segment);
        needing.for_each(|entry| _ = damaged.entry(entry.id()).or_insert_with(|| format!("{error:#}")));
    }
    let outputs = dir.outputs().verify(&|_, _| ())?.into_iter().map(|(_, error)| error.to_string());
    let others: Vec<String> = outputs.chain(dir.verify_record().err().map(|error| format!("{error:#}"))).collect();
    drop(progress);

    // The running job may have removed some meanwhile.
    let now = dir.ledger()?;
    damaged.retain(|id, _| now.entries.contains_key(id));
    let is_in_sight = |entry: &Checkpoint| {
        entry
            .stores()
            .all(|(name, label)| dir.held(name).iter().chain([&dir.shared(name)]).any(|store| store.holds(&label)))
    };
    let sound = ledger.readable().filter(|entry| !damaged.contains_key(&entry.id()));
    let (intact, elsewhere): (Vec<_>, Vec<_>) = sound.partition(|entry| entry.is_shared || is_in_sight(entry));
    healed.iter().chain(&others).for_each(alert);
    damaged.iter().for_each(|(id, error)| alert(format_args!("checkpoint {id} is damaged: {error}")));
    *is_sound = damaged.is_empty() && others.is_empty();
    let mut text = format!("{} of {} checkpoints are intact", intact.len(), ledger.entries.len());
    if !elsewhere.is_empty() {
        text += &format!("; {} have parts on other nodes' disks, which were not checked", elsewhere.len());
    }
    let [intact, elsewhere] =
        [intact, elsewhere].map(|entries| entries.iter().map(|entry| entry.id().0).collect::<Vec<_>>());
    let damaged: Vec<Value> = damaged.iter().map(|(id, error)| json!({"id": id.0, "error": error})).collect();
    Ok(Report {
        json: json!({"intact": intact, "damaged": damaged, "unchecked": elsewhere, "healed": healed, "other_errors": others}),
        text,
    })
}
