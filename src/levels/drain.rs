//! Brings a job's newest checkpoint to `DIR` in the background. Those that are taken meanwhile are skipped, but for the
//! newest.

use super::depots::Key;
use super::flush;
use super::mover::Mover;
use super::protocol::{Down, Task};
use super::vault::Books;
use crate::job::Checkpoint;
use crate::output::{alert, detail, event};
use anyhow::{Result, ensure};
use ckpt_core::lock;
use ckpt_storage::{CheckpointId, Standing};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

/// The pauses between tries, while `DIR` takes nothing.
const RETRY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

pub enum Wish {
    /// There is a new checkpoint.
    Drain,
    /// The job has been restarted from this one, which may have shown damage.
    Heal(CheckpointId),
    /// The answer comes when the newest is in `DIR`, or cannot be. At the job's end, so are those that are to stay.
    Finish { is_end: bool, answer: Sender<Result<(), String>> },
    /// A depot waits to be dismissed; with whether its ranks have ended well.
    Dismiss(Key, bool),
}

pub struct Drain {
    pub books: Arc<Books>,
    pub mover: Arc<Mover>,
}

impl Drain {
    pub fn run(self, wishes: &Receiver<Wish>) {
        let (mut pause, name) = (None::<Duration>, self.books.dir.name.display());
        loop {
            let first = match wishes.recv_timeout(pause.unwrap_or(Duration::MAX)) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let wishes: Vec<Wish> = first.into_iter().chain(wishes.try_iter()).collect();
            let outcome = self.catch_up(&wishes).map_err(|error| format!("{error:#}"));
            let is_overtaken = std::mem::take(&mut lock(&self.books.state).is_called_off);
            match (&outcome, pause) {
                (Err(_), _) if is_overtaken => {}
                (Err(cause), None) => {
                    alert(format_args!(
                        "cannot drain to {name}: {cause}; the checkpoints stay on the local disk, and it is tried again"
                    ));
                    pause = Some(RETRY[0]);
                }
                (Err(_), Some(last)) => pause = Some((2 * last).min(RETRY[1])),
                (Ok(()), _) => _ = pause.take().map(|_| event(format_args!("{name} has caught up"))),
            }
            for wish in wishes {
                match wish {
                    Wish::Finish { answer, .. } => _ = answer.send(outcome.clone()),
                    Wish::Dismiss(key, has_ended_well) => self.books.dismiss(key, has_ended_well && outcome.is_ok()),
                    Wish::Drain | Wish::Heal(_) => {}
                }
            }
        }
    }

    fn catch_up(&self, wishes: &[Wish]) -> Result<()> {
        let has = |test: &dyn Fn(&Wish) -> bool| wishes.iter().any(test);
        let is_thorough = has(&|wish| matches!(wish, Wish::Finish { is_end: true, .. } | Wish::Dismiss(_, true)));
        let is_awaited = has(&|wish| matches!(wish, Wish::Finish { .. }));
        let is_healed = |id| has(&|wish| matches!(wish, Wish::Heal(healed) if *healed == id));
        let mut state = lock(&self.books.state);
        let newest = state.ledger.current(Some(&state.record)).next_back().map(Checkpoint::id);
        let is_due = |entry: &&Checkpoint| {
            is_healed(entry.id())
                || !entry.is_shared && (Some(entry.id()) == newest || is_thorough && state.record.stays(&entry.summary))
        };
        let due: Vec<Checkpoint> = state.ledger.readable().rev().filter(is_due).cloned().collect();
        state.draining = due.iter().map(Checkpoint::id).collect();
        drop(state);
        let outcome =
            due.iter().try_for_each(|checkpoint| self.drain(checkpoint, is_healed(checkpoint.id()), is_awaited));
        lock(&self.books.state).draining.clear();
        if due.iter().any(|checkpoint| !checkpoint.is_shared) && !is_thorough {
            self.books.trim();
        }
        // What a drain that was called off has moved is of use to the next, which follows at once.
        if !lock(&self.books.state).is_called_off {
            let books = self.books.clone();
            let swept = self.mover.in_shared(move |_, _| books.sweep_shared(Standing::Background));
            if let (Ok(()), Err(error)) = (&outcome, swept.and_then(|swept| self.books.sweep_theirs(swept))) {
                alert(format_args!("cannot remove older checkpoints: {error:#}"));
            }
        }
        outcome
    }

    fn drain(&self, checkpoint: &Checkpoint, heals: bool, is_awaited: bool) -> Result<()> {
        let (began, books, id) = (Instant::now(), self.books.clone(), checkpoint.id());
        self.mover.in_shared(move |_, _| books.publish())?;
        lock(&self.books.state).drain_times.1 = Some(began).filter(|_| !checkpoint.is_shared);
        let mut moved = self.move_stores(checkpoint, heals);
        let mut state = lock(&self.books.state);
        let (longest, timed) = &mut state.drain_times;
        *longest = timed.take().filter(|_| moved.is_ok()).map_or(*longest, |began| began.elapsed().max(*longest));
        drop(state);
        // The nodes' depots have ended with their launcher, and nobody else can reach their disks.
        if moved.is_err()
            && is_awaited
            && self.books.depots.steps().is_empty()
            && flush::on_allocation(&self.books.dir, checkpoint)
        {
            moved = self.move_stores(checkpoint, false);
        }
        moved?;
        let mut state = lock(&self.books.state);
        let skipped = state.ledger.readable().filter(|entry| entry.id() > id).count();
        _ = state.ledger.entries.get_mut(&id).map(|entry| entry.as_mut().map(|entry| entry.is_shared = true));
        drop(state);
        let books = self.books.clone();
        self.mover.in_shared(move |_, _| books.publish())?;
        let (name, seconds) = (self.books.dir.name.display(), began.elapsed().as_secs_f64());
        match skipped {
            _ if checkpoint.is_shared => {}
            0 | 1 => detail(format_args!("drained checkpoint {id} to {name} in {seconds:.2} s")),
            _ => event(format_args!(
                "draining checkpoint {id} to {name} took {seconds:.0} s, longer than the interval; it skips to the newest"
            )),
        }
        Ok(())
    }

    fn move_stores(&self, checkpoint: &Checkpoint, heals: bool) -> Result<()> {
        let (depots, mut ways) = (&self.books.depots, self.books.depots.directions(checkpoint).into_iter());
        let top = ways.next();
        let given =
            checkpoint.summary.shards.iter().zip(ways).map(|(shard, way)| {
                (depots.of(shard).map(|key| depots.give(key, Task::Drain(way.clone(), heals))), way)
            });
        let given: Vec<_> = given.collect();
        let mut outcome = top.map_or(Ok(()), |top| self.mover.drain(top, heals));
        for (pending, way) in given {
            outcome = match pending.and_then(|pending| depots.wait(pending)) {
                Some(theirs) => outcome.and(theirs.map(drop).map_err(crate::ranks::protocol::Failure::into_error)),
                None => outcome.and_then(|()| {
                    ensure!(!lock(&self.books.state).is_called_off, ckpt_storage::Error::CalledOff);
                    self.mover.drain(way, false).map_err(|error| flush::explain(checkpoint, error))
                }),
            };
        }
        outcome
    }
}

impl Books {
    /// Ends a drain that is of no more use, since a newer checkpoint is waited for or its own has been removed.
    pub(super) fn hurry(&self, mover: &Mover) {
        let mut state = lock(&self.state);
        let is_overtaken = |id: &CheckpointId| {
            !state.ledger.entries.contains_key(id)
                || state.ledger.readable().any(|entry| entry.id() > *id && !entry.is_shared)
        };
        if state.draining.first().is_some_and(is_overtaken) {
            state.is_called_off = true;
            mover.call_off();
            self.depots.tell_all(&Down::CallOffDrain);
        }
    }
}
