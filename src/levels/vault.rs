//! The first supervisor's hold on the job's checkpoints: it commits them across all nodes, has them protected and
//! drained, and decides which stay.

use super::depots::{Depots, Key};
use super::drain::{Drain, Wish};
use super::mover::Mover;
use super::protocol::{Done, Down, Task};
use super::shelf::{Begun, Shelf};
use crate::job::owner::{Lease, host};
use crate::job::{Checkpoint, JobDir, Ledger, Record, Redundancy, Retention, Summary, TOP};
use crate::output::alert;
use crate::ranks::hub::spawn;
use crate::ranks::protocol::{Failure, Plan};
use anyhow::{Context, Result, anyhow, ensure};
use ckpt_core::lock;
use ckpt_core::types::Busy;
use ckpt_storage::{CheckpointId, Errand, Part, Standing};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// How long a checkpoint waits for `DIR` to hear of it.
const GLANCE: Duration = Duration::from_secs(2);

pub struct Vault {
    pub books: Arc<Books>,
    shelf: Mutex<Shelf>,
    announcer: Mutex<Errand>,
    /// Held during a commit, so that no depot is dismissed with a part that the ledger has yet to hear of.
    committing: Mutex<()>,
    /// Only with a local level.
    drain: Option<(Sender<Wish>, Arc<Mover>)>,
}

/// What the vault shares with its drain.
pub struct Books {
    pub(super) dir: JobDir,
    lease: Arc<Lease>,
    pub depots: Arc<Depots>,
    pub(super) state: Mutex<State>,
    /// Held while `DIR` is told of the ledger, so that an older state never follows a newer.
    publishing: Mutex<()>,
}

pub(super) struct State {
    pub ledger: Ledger,
    pub record: Record,
    /// These are not removed meanwhile.
    pub draining: Vec<CheckpointId>,
    /// The newest that the job has been seen to get on from.
    proven: Option<CheckpointId>,
    pub is_called_off: bool,
    /// The longest that a drain has taken, and when the one under way began.
    pub drain_times: (Duration, Option<Instant>),
}

impl Books {
    pub fn ledger(&self) -> Ledger {
        lock(&self.state).ledger.clone()
    }

    pub fn spare(&self, proven: Option<CheckpointId>) {
        lock(&self.state).proven = proven;
    }

    pub(super) fn trim(&self) {
        let State { ledger, record, draining, proven, .. } = &mut *lock(&self.state);
        // Those that have been left behind are no reason to remove the one that the job has come from.
        let current = ledger.current(Some(record)).rfind(|entry| entry.is_shared);
        ledger.trim(record.keep, &[&draining[..], proven.as_slice(), current.map(Checkpoint::id).as_slice()].concat());
    }

    fn check_owner(&self) -> Result<()> {
        ensure!(!self.lease.is_superseded(), "another ckpt has taken over {}", self.dir.name.display());
        ensure!(self.lease.is_in_place(), "{} has gone", self.dir.name.display());
        Ok(())
    }

    pub(super) fn publish(&self) -> Result<()> {
        let _publishing = lock(&self.publishing);
        self.check_owner().and_then(|()| self.dir.publish(&self.ledger()))
    }

    /// The caller then has the depots [`sweep_theirs`](Self::sweep_theirs) by the same ledger. Gives the bytes freed.
    pub(super) fn sweep_shared(&self, standing: Standing) -> Result<(u64, Ledger)> {
        let _publishing = lock(&self.publishing);
        self.check_owner()?;
        let (ledger, tended) = (self.ledger(), self.depots.tended());
        Ok((self.dir.sweep_shared(&ledger, standing, |name| tended.contains(name))?, ledger))
    }

    pub(super) fn sweep_theirs(&self, (freed, ledger): (u64, Ledger)) -> Result<u64> {
        let retention = Retention::shared(&ledger, Default::default());
        Ok(freed + self.depots.sweep(|_| Task::SweepShared(retention.clone()))?)
    }

    pub(super) fn dismiss(&self, key: Key, clears: bool) {
        let is_far = self.depots.all().iter().any(|(other, place)| *other == key && *place != host());
        let is_last = self.depots.steps().len() == 1;
        self.depots.tell(key, &Down::Dismiss((clears && self.dir.levels.has_local(), is_far && is_last)));
    }
}

impl Vault {
    /// `restarted` is the checkpoint that this attempt continues from.
    pub fn open(
        dir: &JobDir,
        lease: Arc<Lease>,
        record: &Record,
        ledger: Ledger,
        restarted: Option<CheckpointId>,
    ) -> Result<Arc<Self>> {
        let restarted = restarted.and_then(|id| ledger.get(id).ok().cloned());
        let ((sender, wishes), mover) = (channel(), Arc::new(Mover::new(dir)));
        let vault = Arc::new_cyclic(|vault: &Weak<Self>| {
            let vault = vault.clone();
            let depots = Depots::new(dir, restarted, move |key, step, has_ended_well| {
                _ = vault.upgrade().map(|vault| spawn("idle", move || vault.idle(key, step, has_ended_well)))
            });
            let state = State {
                ledger,
                record: record.clone(),
                draining: Vec::new(),
                proven: None,
                is_called_off: false,
                drain_times: Default::default(),
            }
            .into();
            let books = Arc::new(Books { dir: dir.clone(), lease, depots, state, publishing: Mutex::default() });
            let drain = dir.levels.has_local().then(|| (sender, mover.clone()));
            Self {
                books,
                shelf: Shelf::new(dir, alert).into(),
                announcer: Mutex::default(),
                committing: Mutex::default(),
                drain,
            }
        });
        let drain = Drain { books: vault.books.clone(), mover };
        _ = vault.drain.is_some().then(|| spawn("drain", move || drain.run(&wishes))).transpose()?;
        Ok(vault)
    }

    fn wish(&self, wish: Wish) {
        _ = self.drain.as_ref().map(|(wishes, _)| wishes.send(wish));
    }

    /// The job runs again from this checkpoint.
    pub fn heal(&self, id: CheckpointId) {
        self.wish(Wish::Heal(id));
    }

    fn idle(&self, key: Key, step: crate::job::StepId, has_ended_well: bool) {
        let _committing = lock(&self.committing);
        let awaits =
            |entry: &Checkpoint| !entry.is_shared && entry.summary.shards.iter().any(|shard| shard.step == step);
        match &self.drain {
            Some((_, mover)) if self.books.ledger().readable().any(awaits) => {
                self.books.hurry(mover);
                self.wish(Wish::Dismiss(key, has_ended_well));
            }
            _ => self.books.dismiss(key, has_ended_well),
        }
    }

    /// One that is under way counts with what it has taken so far.
    pub fn slowest_drain(&self) -> Duration {
        let (longest, began) = lock(&self.books.state).drain_times;
        began.map_or(longest, |began| began.elapsed().max(longest))
    }

    pub fn next_id(&self) -> CheckpointId {
        lock(&self.books.state).ledger.next
    }

    pub fn begin(&self, plan: Plan) -> Result<Begun> {
        self.books.depots.listen_afresh();
        lock(&self.shelf).begin(TOP, plan.id, plan.avoids_local)
    }

    /// The top store could not be written.
    pub fn failed(&self, begun: (CheckpointId, bool), error: anyhow::Error) -> anyhow::Error {
        lock(&self.shelf).failed(begun, error)
    }

    pub fn abandon(&self, plan: Plan) {
        self.books.depots.tell_all(&Down::Abandon(plan.nonce));
    }

    /// Has every node commit its ranks' parts, and then commits the checkpoint itself.
    pub fn commit(&self, begun: Begun, part: Part, mut summary: Summary, began: Instant) -> Result<Checkpoint> {
        let (Books { dir, depots, .. }, id, _committing) = (&*self.books, self.next_id(), lock(&self.committing));
        for (key, outcome) in depots.ask_all(|_| Task::Commit(summary.nonce)) {
            let Done::Committed(shard, bytes) = outcome.map_err(Failure::into_error)? else { continue };
            depots.add_holder(key, shard.name.clone());
            summary.totals.stored_bytes += bytes;
            summary.shards.push(shard);
        }
        summary.shards.sort_by_key(|shard| (shard.step, shard.ranks.first().copied()));
        let parts: usize = summary.shards.iter().map(|shard| shard.ranks.len()).sum();
        let expected: usize = summary.steps.iter().map(|step| step.ranks as usize - step.ended.len()).sum();
        ensure!(
            parts == expected,
            Busy(format!("only {parts} of its {expected} ranks have been stored, since a node's depot has gone"))
        );
        if !begun.is_local {
            self.books.check_owner()?;
            _ = summary.shards.iter().any(|shard| shard.is_local).then(|| dir.write_note(id, None)).transpose()?;
        }
        summary.is_local = begun.is_local;
        let mut summary = summary.veiled(&dir.access)?;
        let label = lock(&self.shelf).commit(begun, vec![part], move |bytes| {
            (summary.totals.stored_bytes, summary.save) = (summary.totals.stored_bytes + bytes, began.elapsed());
            minicbor::to_vec(&summary).unwrap_or_default()
        })?;
        let checkpoint = Checkpoint::new(label)?;
        lock(&self.books.state).ledger.add(checkpoint.clone());
        if !checkpoint.is_shared {
            self.announce(&checkpoint);
            _ = self.protect(&checkpoint).inspect_err(|error| {
                alert(format_args!(
                    "until it has drained, checkpoint {id} may not survive the loss of a node: {error:#}"
                ))
            });
        }
        Ok(checkpoint)
    }

    /// Tells `DIR` of a checkpoint. A restart needs the top store before it can reach any other node, so with ranks on
    /// other nodes that is drained at once.
    fn announce(&self, checkpoint: &Checkpoint) {
        let (books, top) = (self.books.clone(), checkpoint.top_here());
        let is_spread = checkpoint.hosts().len() > 1;
        books.trim();
        _ = lock(&self.announcer).run(&self.books.dir.name, GLANCE, move |_| {
            let store = books.dir.store.with_standing(Standing::Background);
            let is_wanted = |bytes| bytes > 0 || books.dir.is_pending(top.trail.label.id);
            _ = books.publish().map(|()| is_spread.then(|| top.transfer(&books.dir, &store, &is_wanted)));
        });
    }

    /// Returns when any one node can be lost.
    fn protect(&self, checkpoint: &Checkpoint) -> Result<()> {
        let (depots, summary) = (&self.books.depots, &checkpoint.summary);
        let ways: std::collections::HashMap<_, _> =
            depots.directions(checkpoint).into_iter().map(|way| (way.trail.name.clone(), way)).collect();
        let mut duties = Vec::new();
        for group in checkpoint.groups() {
            for (shard, before) in group.iter().zip(group.iter().cycle().skip(group.len() - 1)) {
                duties.push(match ways[&shard.name].circle.clone() {
                    Some(circle) => (*shard, circle.holders[circle.own].name.clone(), Task::KeepParity(circle)),
                    None => (*shard, before.name.clone(), Task::Mirror(ways[&before.name].clone())),
                });
            }
        }
        let far = summary.shards.iter().find(|shard| shard.is_local && shard.host != summary.host);
        let far = far.filter(|_| summary.is_local && summary.record.levels.redundancy != Redundancy::None);
        duties.extend(far.map(|shard| (shard, TOP.into(), Task::Mirror(ways[TOP].clone()))));
        let given = duties
            .into_iter()
            .map(|(shard, name, task)| (shard, name, depots.of(shard).map(|key| (key, depots.give(key, task)))));
        let outcomes = given.collect::<Vec<_>>().into_iter().map(|(shard, name, given)| {
            let outcome = given.and_then(|(key, pending)| Some((key, depots.wait(pending)?)));
            let (key, outcome) = outcome.with_context(|| format!("the depot of {} has gone", shard.host))?;
            outcome.map(|_| depots.add_holder(key, name)).map_err(Failure::into_error)
        });
        outcomes.fold(Ok(()), Result::and)
    }

    fn sweep_local(&self) -> Result<u64> {
        let (retention, depots) =
            (Retention::local(&self.books.ledger(), self.books.depots.steps()), &self.books.depots);
        let theirs = depots.sweep(|place| Task::SweepLocal(retention.clone(), place != host()));
        Ok(lock(&self.shelf).sweep(retention, JobDir::is_roots)? + theirs?)
    }

    fn sweep_shared(&self) -> Result<u64> {
        self.books.sweep_theirs(self.books.sweep_shared(Standing::Owner)?)
    }

    /// After a checkpoint: removes those that are too many, and has it drained if that is due.
    pub fn tidy(&self, drains: bool) -> Result<()> {
        self.books.trim();
        if self.drain.is_none() {
            return self.sweep_shared().map(drop);
        }
        _ = drains.then(|| self.wish(Wish::Drain));
        self.sweep_local().map(drop)
    }

    /// Removes now whatever `choose` takes out of the ledger, and gives what that gives and the bytes freed.
    pub fn remove<T>(&self, choose: impl FnOnce(&mut Ledger) -> T) -> Result<(T, u64)> {
        let chosen = choose(&mut lock(&self.books.state).ledger);
        let local = self.drain.as_ref().map(|(_, mover)| (self.books.hurry(mover), self.sweep_local()).1);
        // A drain that is cut short by this is tried again.
        Ok((chosen, self.sweep_shared()? + local.unwrap_or(Ok(0))?))
    }

    /// Returns when the newest checkpoint is in `DIR`, and gives it. With `is_end`, so are all that are to stay.
    pub fn finish(&self, is_end: bool) -> Result<Option<Checkpoint>> {
        let (newest, (answer, answered)) = (self.books.ledger().readable().next_back().map(Checkpoint::id), channel());
        if let Some((_, mover)) = &self.drain {
            self.books.hurry(mover);
            self.wish(Wish::Finish { is_end, answer });
            if let Err(cause) = answered.recv()? {
                let (id, name) = (newest.map(|id| id.to_string()).unwrap_or_default(), self.books.dir.name.display());
                return Err(anyhow!(
                    "checkpoint {id} is only on the local disk, since {name} cannot take it: {cause}; `ckpt flush` finishes the drain"
                ));
            }
        }
        Ok(self.books.ledger().readable().rfind(|entry| entry.is_shared).cloned())
    }

    /// `DIR` has been removed, and the journal with it, so no checkpoint so far can be restarted.
    pub fn forget_all(&self) {
        lock(&self.books.state).ledger.entries.clear();
        _ = self.drain.as_ref().map(|(_, mover)| self.books.hurry(mover));
    }
}
