//! What is left of a job when it has ended.

use super::{Reason, Supervisor};
use crate::control::Asker;
use crate::job::owner::node;
use crate::job::{Checkpoint, Ending};
use crate::output::{alert, detail, event};
use anyhow::Result;
use ckpt_core::lock;
use ckpt_policy::recovery::{Failure, Outcome, Symptom};
use ckpt_policy::scheduler::Fate;
use ckpt_restart::end_descendants;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

impl Supervisor {
    fn record_ending(&mut self, ending: Ending) -> bool {
        self.record.ending = Some(ending);
        self.dir
            .write_record(&self.record)
            .inspect_err(|error| alert(format_args!("cannot record how the job ended: {error:#}")))
            .is_ok()
    }

    /// The checkpoint that began then has been the job's last in this attempt. Gives the exit status.
    pub(super) fn stopped(
        mut self,
        saved: &Checkpoint,
        (reason, began): (Reason, Instant),
        asker: Option<Asker>,
    ) -> u8 {
        self.deadline.await_requeue();
        end_descendants();
        self.measure(saved, began, saved.summary.save);
        self.deadline.await_requeue();
        let why = if reason == Reason::Deadline { " in time" } else { "" };
        event(format_args!("{}; stopped{why}", saved.report(true)));
        let departure =
            (!matches!(reason, Reason::Asked { .. })).then(|| self.departure(reason == Reason::Deadline).1).flatten();
        self.tidy(true);
        self.note(Outcome::Stopped);
        self.record_ending(Ending::Stopped);
        self.lease.release();
        _ = asker.map(|asker| super::answer(asker, Ok(saved), true));
        self.leave(departure, Ending::Stopped.exit_status())
    }

    /// It has been asked to stop while its ranks were restored. The checkpoint that it came from stands.
    pub(super) fn cut_short(mut self, error: &anyhow::Error) -> Result<u8> {
        end_descendants();
        event(format_args!("{error:#}"));
        let departure = self.departure(false).1;
        self.note(Outcome::Interrupted);
        self.record_ending(Ending::Stopped);
        self.lease.release();
        Ok(self.leave(departure, Ending::Stopped.exit_status()))
    }

    /// The job has been stopped at its first checkpoint, to be restarted at once.
    pub(super) fn tried(mut self, saved: &Checkpoint, asker: Option<Asker>) -> Result<u8> {
        end_descendants();
        self.note(Outcome::Stopped);
        (self.record.course.owes_trial, self.record.ending) = (false, Some(Ending::Stopped));
        _ = asker.map(|asker| super::answer(asker, Ok(saved), false));
        self.again(Some(saved.id()), format!("{}; restarting from it as a trial", saved.report(false)))
            .map(|never| match never {})
    }

    /// The job has failed, and would not end by itself.
    pub(super) fn aborted(mut self, failure: Failure, status: u8) -> Result<u8> {
        self.deadline.await_requeue();
        let failure = self.with_findings(failure);
        self.end_everything();
        let ending = if status > 128 { Ending::Killed(status - 128) } else { Ending::Exited(status) };
        self.conclude(ending, Some(failure))
    }

    pub(super) fn ended(mut self, status: Option<ExitStatus>) -> Result<u8> {
        let ending = match status.map(|status| status.code().ok_or(status.signal().unwrap_or(libc::SIGKILL))) {
            Some(Ok(code)) => Ending::Exited(code as u8),
            Some(Err(signal)) => Ending::Killed(signal as u8),
            None => Ending::Killed(libc::SIGKILL as u8),
        };
        self.deadline.await_requeue();
        let has_failed =
            ending != Ending::Exited(0) && !self.is_interrupted(ending.exit_status().checked_sub(128).map(i32::from));
        let failure = has_failed.then(|| self.with_findings(self.find_failure(status)));
        // What is left of a job that can be continued would run beside its restart.
        if status.is_none() || has_failed && self.may_retry() {
            self.end_everything();
        }
        self.conclude(ending, failure)
    }

    fn conclude(mut self, ending: Ending, failure: Option<Failure>) -> Result<u8> {
        // A program that is told to end may well do so with status 0, and its work half done.
        let is_doubtful = ending != Ending::Exited(0) || self.deadline.is_signalled || self.watch.is_terminating();
        let (fate, mut departure) = if is_doubtful { self.departure(false) } else { (Fate::Running, None) };
        let (status_shown, mut is_cut_short) = (ending.exit_status(), fate != Fate::Running);
        let silence = self.steps.check_sound(false).is_err().then(|| self.find_failure(None));
        let is_out_of_time = fate == Fate::Evicted && self.deadline.has_passed();
        let failure = silence
            .or(is_out_of_time.then(|| Failure::new(Symptom::TimeLimit, node())))
            .or(failure.filter(|_| !is_cut_short));
        let is_finished = ending == Ending::Exited(0) && !is_cut_short;
        self.note(if is_finished {
            Outcome::Finished
        } else {
            failure.clone().map_or(Outcome::Interrupted, Outcome::Failed)
        });
        if !is_finished && !self.vault.books.ledger().entries.is_empty() {
            end_descendants();
        }
        if let Some(failure) = failure.filter(|_| !is_finished && !is_cut_short) {
            self.record.ending = Some(ending);
            departure = self.recover(&failure)?;
            is_cut_short = departure.is_some();
        }
        let ending = if is_cut_short && matches!(ending, Ending::Exited(_)) {
            Ending::Killed(libc::SIGTERM as u8)
        } else {
            ending
        };
        self.watch.keeper.order(ckpt_restart::Order::Leave);
        detail(format_args!("the job ended with status {status_shown}"));
        // A script that is run again may pass over a line that has failed, and needs its output then too.
        let is_in_script = self.line.as_ref().is_some_and(|line| line.allocation.is_batch);
        let is_durable = (ending == Ending::Exited(0) || is_in_script && matches!(ending, Ending::Exited(_)))
            && self
                .keep_remains()
                .inspect_err(|error| alert(format_args!("cannot record the job's results: {error:#}")))
                .is_ok();
        if self.record_ending(ending) && is_durable && ending == Ending::Exited(0) {
            _ = self.clean().inspect_err(|error| alert(format_args!("{error:#}")));
        } else {
            _ = self.vault.finish(false).inspect_err(|error| alert(format_args!("{error:#}")));
        }
        _ = self.line.as_ref().filter(|_| !is_cut_short).map(|line| line.finish());
        self.lease.release();
        Ok(self.leave(departure, status_shown))
    }

    fn keep_remains(&mut self) -> Result<()> {
        let store = self.dir.outputs();
        let id = store.next_id()?;
        let batch = store.begin(id)?;
        let writer = batch.writer(Duration::MAX)?;
        let image = lock(&self.checkpointer).remains(&self.watch.job, &mut lock(&self.watch.witness), &writer)?;
        batch.commit(vec![writer.finish(0, &image.encode()?)?], |_| Vec::new())?;
        Ok(if id.0 > 1 { store.retain(|other| other == id).map(drop) } else { Ok(()) }?)
    }

    /// The checkpoints that stay are drained, and then the node's disk is free for others.
    fn clean(&self) -> Result<()> {
        let (vault, record) = (&self.vault, &self.record);
        if self.segment == 0 {
            return Ok(());
        }
        let stays = |entry: &Result<Checkpoint, _>| {
            entry.as_ref().map_or(record.clean == Some(false), |entry| record.stays(&entry.summary))
        };
        let removed = vault.remove(|ledger| ledger.entries.retain(|_, entry| stays(entry)));
        removed.map_err(|error| error.context("cannot remove the checkpoints"))?;
        if self.dir.levels.has_local() {
            vault.finish(true)?;
            vault.remove(|ledger| {
                ledger.entries.values_mut().flatten().for_each(|entry| entry.is_local &= !entry.is_shared)
            })?;
        }
        Ok(())
    }
}
