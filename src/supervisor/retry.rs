//! Chooses how a job that has failed is started again, and has that done.

use super::{Again, Supervisor};
use crate::batch::Departure;
use crate::job::{Checkpoint, Directive};
use crate::output::{alert, event};
use anyhow::{Context, Result, ensure};
use ckpt_core::files::{Aside, rewind_streams};
use ckpt_core::journal::History;
use ckpt_policy::recovery::{Failure, Means, Remedy, Symptom, Trouble};
use ckpt_storage::CheckpointId;
use std::time::{Duration, Instant, SystemTime};

/// How long a full or failing file system is given before each retry.
const RECUPERATION: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);

impl Means for Supervisor {
    fn can_do_without(&self, node: &str) -> bool {
        let is_avoided = self.record.course.avoided.iter().any(|avoided| avoided == node);
        !is_avoided && self.steps.board().nodes.contains(node) && !self.nodes_without(node).is_empty()
    }

    fn has_older_checkpoint(&self) -> bool {
        self.older_checkpoint().is_some_and(|older| self.can_repeat(Some(&older)))
    }

    fn can_requeue_without(&self, node: &str) -> bool {
        let line = self.line.as_ref().filter(|line| line.allocation.is_batch && self.objection().is_none());
        line.is_some_and(|line| line.scheduler.can_exclude(&line.allocation, node))
    }
}

impl Supervisor {
    pub(super) fn may_retry(&self) -> bool {
        self.record.course.retried < self.record.course.retries && !self.is_experiment && !self.debugs
    }

    /// Says whether the job has written to a pipe on its standard output since the last look.
    pub(super) fn look_at_pipes(&mut self) -> bool {
        let (has_read, has_written) = self.pipes.look();
        _ = has_read.then(|| self.record.course.input_read = Some(SystemTime::now()));
        has_written
    }

    fn can_repeat(&self, checkpoint: Option<&Checkpoint>) -> bool {
        self.record
            .course
            .input_read
            .is_none_or(|read| checkpoint.is_some_and(|checkpoint| checkpoint.summary.created >= read))
    }

    /// The newest first.
    fn usable_checkpoints(&self) -> Vec<Checkpoint> {
        let is_sound = |entry: &&Checkpoint| !self.record.damaged.contains(&entry.summary.segment);
        self.vault.books.ledger().current(Some(&self.record)).rev().filter(is_sound).cloned().collect()
    }

    /// The one before that which this attempt has come from.
    fn older_checkpoint(&self) -> Option<Checkpoint> {
        let from = self.record.chronicle.attempts.last()?.from?;
        self.usable_checkpoints().into_iter().find(|checkpoint| checkpoint.id().0 < from)
    }

    /// Those that the ranks have had, and spares in place of any that are given up.
    fn nodes_without(&self, node: &str) -> Vec<String> {
        let course = &self.record.course;
        let used = Some(course.placement.clone())
            .filter(|nodes| !nodes.is_empty())
            .unwrap_or_else(|| self.steps.board().nodes.iter().cloned().collect());
        let spares = self
            .line
            .iter()
            .flat_map(|line| line.scheduler.node_names(&line.allocation))
            .filter(|spare| !used.contains(spare));
        used.iter()
            .cloned()
            .chain(spares)
            .filter(|other| other != node && !course.avoided.contains(other))
            .take(used.len())
            .collect()
    }

    /// Undoes all that a job without a checkpoint has done.
    fn go_back_to_the_start(&self) -> Result<Option<String>> {
        let journal = self.dir.journal();
        ensure!(!journal.has_nodes(), "it has changed files on other nodes' own disks");
        let (mut aside, mut notes) = (Aside::new(self.dir.kept(self.record.attempts + 1)), Vec::new());
        let history = History::read(&journal, self.record.segment, |_| Default::default(), None)?;
        history.check().and_then(|_| history.undo(&mut aside, &mut notes))?;
        rewind_streams(&self.watch.job.inherited, &mut aside, &mut notes)?;
        notes.into_iter().for_each(alert);
        Ok(aside.note())
    }

    /// The job has failed, and is gone. Fails with [`Again`] if it is to be restarted here, and gives nothing if it is
    /// not to be restarted at all.
    pub(super) fn recover(&mut self, failure: &Failure) -> Result<Option<Departure>> {
        let cause = |supervisor: &Self| {
            let verdict = supervisor.record.chronicle.verdict();
            format!(
                "the cause is {}, so {}",
                match verdict.cause.name() {
                    "program" => "the program",
                    "system" => "the system",
                    "resources" => "a lack of resources",
                    other => other,
                },
                verdict.next_step
            )
        };
        let checkpoints = self.usable_checkpoints();
        if !self.may_retry() {
            if !checkpoints.is_empty()
                || self.record.course.retries > 0
                || !failure.findings.is_empty()
                || failure.place.is_some()
            {
                event(format_args!(
                    "{failure}{}",
                    if self.record.course.retries > 0 {
                        format!("; no retry is left; {}", cause(self))
                    } else {
                        String::new()
                    }
                ));
            }
            return Ok(None);
        }
        let has_written = self.look_at_pipes();
        let is_hang = matches!(failure.symptom, Symptom::Hang | Symptom::Frozen);
        let newest = checkpoints
            .iter()
            .position(|checkpoint| !is_hang || Some(checkpoint.id()) <= self.vigil.proven)
            .unwrap_or(0);
        let remedy = match self.record.chronicle.remedy(self) {
            Remedy::None => Remedy::None,
            _ if self.is_outside => {
                if self.line.is_some() && self.objection().is_none() {
                    Remedy::Requeue
                } else {
                    Remedy::None
                }
            }
            remedy => remedy,
        };
        let older = (remedy == Remedy::OlderCheckpoint).then(|| self.older_checkpoint()).flatten();
        let from = older.as_ref().or(checkpoints.get(newest));
        let hindrance = match remedy {
            Remedy::None if self.is_outside => Some("its launcher stands outside ckpt-run".into()),
            Remedy::None => Some(format!("it keeps coming back; {}", cause(self))),
            _ => (!self.can_repeat(from))
                .then(|| "what it has read from a pipe that it was given cannot be read again".into()),
        };
        if let Some(hindrance) = hindrance {
            alert(format_args!("{failure}; it is not retried: {hindrance}"));
            return Ok(None);
        }
        // What only the failing node holds is about to be out of reach.
        if remedy == Remedy::Requeue || remedy == Remedy::Elsewhere && failure.symptom != Symptom::Silence {
            _ = self.vault.finish(false);
        }
        if remedy == Remedy::Elsewhere {
            self.record.course.placement = self.nodes_without(&failure.node);
            self.record.course.avoided.push(failure.node.clone());
        }
        let course = &mut self.record.course;
        course.retried += 1;
        let how = match (remedy, from) {
            (Remedy::Requeue, _) => format!("in another allocation, without {}", failure.node),
            (Remedy::Elsewhere, _) => format!("on {}", ckpt_policy::plan::host_list(&course.placement)),
            (Remedy::OlderCheckpoint, _) => "from an older checkpoint".into(),
            (_, None) => "from the start, since it has no checkpoint".into(),
            _ => "in place".into(),
        };
        let note = format!("{failure}; retry {} of {}, {how}", course.retried, course.retries);
        if has_written {
            alert("its standard output is a pipe, whose reader may get some of the output twice; a file would not");
        }
        if let Some(line) = self.line.as_ref().filter(|_| remedy == Remedy::Requeue) {
            alert(note);
            _ = (!self.is_outside || line.scheduler.can_exclude(&line.allocation, &failure.node))
                .then(|| line.excluded.set(failure.node.clone()));
            return Ok(Some(Departure::Requeue));
        }
        let kept = from.is_none().then(|| self.go_back_to_the_start()).transpose().context("cannot start it again");
        match kept {
            Ok(kept) => kept.into_iter().flatten().for_each(alert),
            Err(error) => return Ok((alert(format_args!("{failure}; {error:#}")), None).1),
        }
        let needs_rest = failure.has(Trouble::OutOfSpace) || failure.has(Trouble::Broken) && remedy == Remedy::InPlace;
        let until = Instant::now() + if needs_rest { RECUPERATION } else { self.record.chronicle.back_off() };
        while Instant::now() < until && !self.is_interrupted(None) {
            std::thread::sleep(POLL);
        }
        if self.is_interrupted(None) {
            return Ok((alert(format_args!("{failure}; it is not retried, since it has been told to end")), None).1);
        }
        self.again(from.map(Checkpoint::id), note).map(|never| match never {})
    }

    /// Has this process started anew, to continue from that checkpoint or an older one.
    pub(super) fn again(&mut self, from: Option<CheckpointId>, note: String) -> Result<std::convert::Infallible> {
        self.record.course.directive = Some(Directive { from, note, elapsed: self.deadline.began.elapsed() });
        self.dir.write_record(&self.record).context("cannot restart the job")?;
        Err(Again.into())
    }
}
