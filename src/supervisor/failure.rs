//! Notices that a job has failed or hangs, and finds out how.

use super::Supervisor;
use crate::job::owner::node;
use crate::output::alert;
use ckpt_core::lock;
use ckpt_policy::recovery::{Failure, Outcome, Symptom, Trouble};
use ckpt_storage::CheckpointId;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// How long a launcher is given to end by itself when one of its ranks has died. The job's script may allow for that.
const GRACE: Duration = Duration::from_secs(3);
/// How often a job's pulse is taken: so many times within its timeout, and within these bounds.
const PULSES: u32 = 6;
const PULSE: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(30)];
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
    pub proven: Option<CheckpointId>,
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

impl Supervisor {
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
}
