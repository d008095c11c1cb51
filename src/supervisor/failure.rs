//! Notices that a job has failed or hangs, finds out how, and has it started again.

use super::{Again, Supervisor};
use crate::batch::Departure;
use crate::job::owner::node;
use crate::job::{Checkpoint, Directive};
use crate::output::{alert, event};
use anyhow::{Context, Result, ensure};
use ckpt_core::capture::lock;
use ckpt_core::files::{Aside, rewind_streams};
use ckpt_core::journal::History;
use ckpt_policy::recovery::{Failure, Means, Outcome, Remedy, Symptom, Trouble};
use ckpt_storage::CheckpointId;
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

/// How long a launcher is given to end by itself when one of its ranks has died. The job's script may allow for that.
const GRACE: Duration = Duration::from_secs(3);
/// How often a job's pulse is taken: so many times within its timeout, and within these bounds.
const PULSES: u32 = 6;
const PULSE: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(30)];
/// How long a full or failing file system is given before each retry.
const RECUPERATION: Duration = Duration::from_secs(10);
/// A failure this soon after a signal from the keyboard is the user's wish.
const WISH: Duration = Duration::from_secs(60);
/// Of the nodes of an attempt, so many are remembered besides those that have failed.
const NODES: usize = 32;

pub struct Vigil {
    /// When to look for a failure again.
    pub next: Option<Instant>,
    /// When a rank was first seen dead.
    bereaved: Option<Instant>,
    moved: Instant,
    /// The newest checkpoint, and the newest that the job has been seen to get on from.
    saved: Option<CheckpointId>,
    proven: Option<CheckpointId>,
    /// Whether the last pulse has shown no progress or a newly stopped process, and whether it has shown a stopped one.
    is_still: bool,
    had_stopped_process: bool,
    /// Whether a checkpoint has found it hung, and has left its ranks held.
    pub is_wedged: bool,
}

impl Vigil {
    pub fn new(from: Option<CheckpointId>) -> Self {
        let now = Instant::now();
        Self {
            next: Some(now),
            bereaved: None,
            moved: now,
            saved: from,
            proven: from,
            is_still: false,
            had_stopped_process: false,
            is_wedged: false,
        }
    }

    /// A hung job's state is not worth the place of a good checkpoint.
    pub fn is_doubtful(&self) -> bool {
        self.saved != self.proven || self.is_still
    }
}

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
        let is_usable = |entry: &&Checkpoint| {
            !self.record.is_left_behind(entry.summary.segment) && !self.record.damaged.contains(&entry.summary.segment)
        };
        self.vault.books.ledger().readable().rev().filter(is_usable).cloned().collect()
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

    /// Brings the chronicle up to date.
    pub(super) fn note(&mut self, outcome: Outcome) {
        let chronicle = &mut self.record.chronicle;
        let has_failed = |node: &&String| {
            chronicle.attempts.iter().filter_map(|attempt| attempt.failure()).any(|failure| failure.node == **node)
        };
        let used =
            Some(self.steps.board().nodes.clone()).filter(|nodes| !nodes.is_empty()).unwrap_or_else(|| [node()].into());
        let nodes = used.iter().take(NODES).chain(used.iter().skip(NODES).filter(has_failed)).cloned().collect();
        // A launcher takes its time over ending the other ranks.
        let since_death = self
            .steps
            .board()
            .casualty
            .as_ref()
            .filter(|dead| dead.is_fatal && matches!(outcome, Outcome::Failed(_)))
            .map(|dead| dead.heard.elapsed());
        if let Some(attempt) = chronicle.attempts.last_mut() {
            attempt.is_in_cluster |= used.len() > 1;
            (attempt.ran, attempt.nodes, attempt.outcome) = (
                attempt.began.elapsed().unwrap_or_default().saturating_sub(since_death.unwrap_or_default()),
                nodes,
                outcome,
            );
        }
    }

    /// The work of a checkpoint that began then is no progress, and its time does not count against the job.
    pub(super) fn discount(&mut self, began: Instant, saved: Option<CheckpointId>) {
        self.vigil.saved = saved.or(self.vigil.saved);
        match self.record.course.hang_timeout {
            Some(_) => _ = (self.watch.pulse(), self.conductor().pulse(), self.vigil.moved += began.elapsed()),
            None => self.vigil.proven = self.vigil.saved,
        }
    }

    /// Gives the failure if the job has got nowhere for too long.
    pub(super) fn take_pulse(&mut self) -> Option<Failure> {
        let (timeout, mut pulse) = (self.record.course.hang_timeout.filter(|_| !self.debugs)?, self.watch.pulse());
        pulse.merge(self.conductor().pulse());
        // This process has been stopped with the job.
        let was_away = self.vigil.next.is_some_and(|due| due.elapsed() > timeout / 2 + GRACE);
        if pulse.has_progress() || was_away {
            (self.vigil.moved, self.vigil.proven) =
                (Instant::now(), if was_away { self.vigil.proven } else { self.vigil.saved });
        }
        self.vault.books.spare(self.vigil.proven);
        let is_newly_stopped = !std::mem::replace(&mut self.vigil.had_stopped_process, pulse.has_stopped_process())
            && pulse.has_stopped_process();
        // One that is taken early covers too little time.
        let is_due = self.vigil.next.is_some_and(|due| due <= Instant::now());
        self.vigil.is_still = is_due && !pulse.has_progress() || is_newly_stopped;
        pulse
            .suspect
            .map(|(_, failure)| failure)
            .filter(|_| self.vigil.is_wedged || self.vigil.moved.elapsed() > timeout)
    }

    /// Gives a failure that the job would not end of by itself, and the status that it comes to.
    pub(super) fn keep_watch(&mut self) -> Option<(Failure, u8)> {
        let (killed, hang) = (128 + libc::SIGKILL as u8, self.take_pulse());
        let board = self.steps.board();
        let silent = board.silent.first().map(|node| (Failure::new(Symptom::Silence, node.clone()), killed));
        let dead =
            board.casualty.clone().filter(|casualty| casualty.is_fatal && board.steps.contains_key(&casualty.step));
        drop(board);
        self.vigil.bereaved = dead.as_ref().map(|_| self.vigil.bereaved.unwrap_or_else(Instant::now));
        let is_due = |failure: &Failure| {
            matches!(failure.symptom, Symptom::Killed(_))
                || self.vigil.bereaved.is_some_and(|since| since.elapsed() >= GRACE)
        };
        let dead = dead.map(|casualty| (casualty.failure, casualty.status)).filter(|(failure, _)| is_due(failure));
        let pulse = self
            .record
            .course
            .hang_timeout
            .map(|timeout| Instant::now() + (timeout / PULSES).clamp(PULSE[0], PULSE[1]));
        self.vigil.next = pulse
            .into_iter()
            .chain(self.vigil.bereaved.map(|since| since + GRACE).filter(|due| *due > Instant::now()))
            .min();
        // The scheduler may end this process next.
        let was_silent = self.record.chronicle.attempts.last().is_some_and(|attempt| attempt.failure().is_some());
        if silent.is_some() != was_silent {
            self.note(silent.clone().map_or(Outcome::Open, |(failure, _)| Outcome::Failed(failure)));
            alert(silent.as_ref().map_or("all nodes answer again".into(), |(failure, _)| failure.to_string()));
            _ = self.dir.write_record(&self.record);
        }
        let acts = (self.may_retry() || self.is_experiment || hang.is_some()) && !self.is_interrupted(None);
        silent.or(dead).or(hang.map(|failure| (failure, killed))).filter(|_| acts)
    }

    pub(super) fn has_dying_step(&self) -> bool {
        let board = self.steps.board();
        board.casualty.as_ref().is_some_and(|casualty| casualty.is_fatal && board.steps.contains_key(&casualty.step))
    }

    /// Whether the job's user has had it ended.
    pub(super) fn is_interrupted(&self, signal: Option<i32>) -> bool {
        let is_wish = |relayed: i32| {
            [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP, libc::SIGTERM].contains(&relayed) || signal == Some(relayed)
        };
        signal == Some(libc::SIGPIPE)
            || self.watch.is_terminating()
            || lock(&self.watch.relayed).is_some_and(|(relayed, when)| is_wish(relayed) && when.elapsed() < WISH)
    }

    /// The first death among the ranks is the cause of the others, and of the launcher's.
    pub(super) fn find_failure(&self, status: Option<ExitStatus>) -> Failure {
        let board = self.steps.board();
        let silent = board.silent.first().map(|node| Failure::new(Symptom::Silence, node.clone()));
        let known = silent.or(board.casualty.as_ref().map(|casualty| casualty.failure.clone()));
        drop(board);
        known.unwrap_or_else(|| self.watch.symptom(status))
    }

    /// Adds what this node can tell. Of a failure elsewhere, that is only what is used up on the file systems.
    pub(super) fn with_findings(&self, mut failure: Failure) -> Failure {
        let is_here = failure.node == node();
        let mut findings = self.watch.examine(&failure.symptom);
        let local = self.dir.levels.has_local().then(|| (self.dir.local_name().to_owned(), true));
        findings.extend(
            super::health::check_directories(local.into_iter().collect())
                .into_iter()
                .filter(|finding| finding.trouble == Trouble::Broken),
        );
        findings.retain(|finding| {
            (is_here || finding.trouble == Trouble::OutOfSpace) && !failure.findings.contains(finding)
        });
        failure.findings.extend(findings);
        failure
    }

    /// Returns when no rank changes files any more, but those that have been cut off and end themselves.
    pub(super) fn end_everything(&self) {
        self.conductor().end_ranks();
        ckpt_restart::end_descendants();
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
            std::thread::sleep(PULSE[0]);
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
