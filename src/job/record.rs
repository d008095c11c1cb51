//! What is remembered of a job from one attempt to the next.

use super::lines::Mark;
use super::{Checkpoint, Identity, JobDir, Ledger, Levels, Summary};
use crate::arguments::Options;
use crate::ranks::environment::Sites;
use crate::start::Place;
use anyhow::Result;
use ckpt_core::types::{BytePath, Bytes, PathMap};
use ckpt_policy::recovery::{Attempt, Chronicle, Failure, Milestone, Outcome, Symptom};
use ckpt_policy::scheduler::Allocation;
use ckpt_policy::{Cost, Interval};
use ckpt_storage::CheckpointId;
use minicbor::{Decode, Encode};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

const DEFAULT_KEEP: u32 = 2;

#[derive(Clone, Debug, Encode, Decode)]
pub struct Record {
    #[n(0)]
    pub identity: Identity,
    #[n(1)]
    pub interval: Interval,
    #[n(2)]
    pub keep: u32,
    /// Whether all checkpoints or none go when the job ends well. Otherwise those asked for by hand stay.
    #[n(3)]
    pub clean: Option<bool>,
    #[n(4)]
    pub attempts: u32,
    /// Nothing while an attempt runs, or if it died.
    #[n(5)]
    pub ending: Option<Ending>,
    /// The journal segment that this attempt began with. Checkpoints are ordered by the segments that they begin.
    #[n(6)]
    pub segment: u64,
    #[n(7)]
    pub restarts: Vec<Restart>,
    /// Where the job's `TMPDIR` is now.
    #[n(8)]
    pub temporary: BytePath,
    #[n(9)]
    pub began: SystemTime,
    #[n(10)]
    pub sites: Sites,
    /// The segments of the checkpoints in which a rank has found damage.
    #[n(11)]
    pub damaged: Vec<u64>,
    #[n(12)]
    pub levels: Levels,
    /// Tells this run from others in the same working directory.
    #[n(13)]
    run: u64,
    /// With a key, the whole record. The fields that may hold secrets are then empty here.
    #[n(14)]
    pub(super) sealed: Option<Bytes>,
    #[n(15)]
    pub course: Course,
    #[n(16)]
    pub chronicle: Chronicle,
}

/// What an attempt tells the one that it starts in its own place.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Directive {
    /// The newest checkpoint to use. Without one, the job starts again.
    #[n(0)]
    pub from: Option<CheckpointId>,
    /// Why. It is said once the job's files are back, since standard error may be one of them.
    #[n(1)]
    pub note: String,
    /// Since the command was given.
    #[n(2)]
    pub elapsed: Duration,
}

/// A job's way through its allocations.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Course {
    /// That of the last attempt.
    #[n(0)]
    pub allocation: Option<Allocation>,
    #[n(1)]
    pub stop_after: Option<Duration>,
    #[n(2)]
    pub requeues: bool,
    #[n(3)]
    pub max_requeues: Option<u32>,
    /// How often it has had the scheduler's present job requeued, and how many of the last times without progress.
    #[n(4)]
    pub requeued: u32,
    #[n(5)]
    pub stalls: u32,
    #[n(6)]
    pub cost: Cost,
    /// That of the line of a batch script that last had it.
    #[n(7)]
    pub mark: Mark,
    #[n(8)]
    pub retries: u32,
    #[n(9)]
    pub retried: u32,
    #[n(10)]
    pub hang_timeout: Option<Duration>,
    /// Whether a trial is still to come.
    #[n(11)]
    pub owes_trial: bool,
    /// The nodes of this allocation that have been given up, and those that the ranks are to use instead.
    #[n(12)]
    pub avoided: Vec<String>,
    #[n(13)]
    pub placement: Vec<String>,
    #[n(14)]
    pub directive: Option<Directive>,
    /// When it was last found to have read from a pipe that it was given.
    #[n(15)]
    pub input_read: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub enum Ending {
    /// Checkpointed and stopped on request.
    #[n(0)]
    Stopped,
    #[n(1)]
    Exited(#[n(0)] u8),
    #[n(2)]
    Killed(#[n(0)] u8),
}

/// How an attempt has ended that could not say so itself.
#[derive(Encode, Decode)]
pub struct Obituary {
    #[n(0)]
    pub attempt: u32,
    #[n(1)]
    pub host: String,
    #[n(2)]
    pub found: SystemTime,
    /// Follows the word "killed".
    #[n(3)]
    pub cause: String,
    #[n(4)]
    pub is_time_limit: bool,
}

/// A restart that changed what the checkpoints before it mean.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Restart {
    /// The segment of the checkpoint that it used, and the one that it began. Those between were left behind.
    #[n(0)]
    pub segments: [u64; 2],
    /// The first segment whose changes to files it undid. Checkpoints after that one need those changes.
    #[n(1)]
    pub undid: Option<u64>,
    #[n(2)]
    pub moved: Vec<(BytePath, BytePath)>,
}

fn temporary_directory() -> PathBuf {
    let directory = std::env::temp_dir();
    std::path::absolute(&directory).unwrap_or(directory).components().collect()
}

impl Course {
    /// Why the job's options rule out another requeue, if they do.
    pub fn bar_to_requeue(&self) -> Option<String> {
        if !self.requeues {
            return Some("ckpt has been given --no-requeue".into());
        }
        let is_spent = self.max_requeues.is_some_and(|most| self.requeued >= most);
        is_spent.then(|| format!("--max-requeues {} has been reached", self.requeued))
    }
}

impl Ending {
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Stopped => crate::STOPPED,
            Self::Exited(status) => status,
            Self::Killed(signal) => signal.saturating_add(128),
        }
    }
}

impl Record {
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            interval: Interval::default(),
            keep: DEFAULT_KEEP,
            clean: None,
            attempts: 0,
            ending: None,
            segment: 0,
            restarts: Vec::new(),
            temporary: (&temporary_directory()).into(),
            // The clock of a file server may lag.
            began: SystemTime::now() - Duration::from_secs(60),
            sites: Sites::new(),
            damaged: Vec::new(),
            levels: Levels::default(),
            run: rand::random(),
            sealed: None,
            course: Course { requeues: true, ..Course::default() },
            chronicle: Chronicle::default(),
        }
    }

    /// What is given now beats what was recorded.
    pub fn begin_attempt(&mut self, options: &Options, dir: &JobDir, place: &Place) -> Result<()> {
        let (allocation, mark, is_retry) = (place.allocation(), &place.mark, place.continues_in.is_some());
        let is_requeued = self.is_requeued_into(allocation);
        self.levels.choose_local(&dir.path, options.local_dir.as_deref())?;
        self.levels.redundancy = options.redundancy.unwrap_or(self.levels.redundancy);
        self.levels.drain_rate = options.drain_rate.map_or(self.levels.drain_rate, |rate| rate.0);
        if let Some((file, key)) = options.access.key_file.as_ref().zip(dir.access.key.as_ref()) {
            self.levels.key = Some(((&std::path::absolute(file)?).into(), key.fingerprint()));
        }
        self.interval = options.interval.unwrap_or(self.interval);
        self.keep = options.keep.map_or(self.keep, u32::from);
        self.clean = options.clean()?.or(self.clean);
        let course = &mut self.course;
        if !allocation.zip(course.allocation.as_ref()).is_some_and(|(now, then)| now.is_same_job(then)) {
            (course.requeued, course.stalls) = (0, 0);
        }
        (course.allocation, course.mark) = (allocation.cloned(), mark.clone());
        course.stop_after = options.stop_after.map_or(course.stop_after, |time| time.0);
        course.requeues = options.requeue()?.unwrap_or(course.requeues);
        course.max_requeues = options.max_requeues.or(course.max_requeues);
        course.retries = options.retries.unwrap_or(course.retries);
        course.hang_timeout = options.hang_timeout.map_or(course.hang_timeout, |time| time.0);
        course.directive = None;
        if !is_retry {
            (course.avoided, course.placement, course.input_read) = Default::default();
            course.retried = if is_requeued { course.retried } else { 0 };
            course.owes_trial |= options.trial()? && !is_requeued;
        }
        self.sites.visit();
        (self.attempts, self.ending) = (self.attempts + 1, None);
        Ok(())
    }

    /// The job is about to run, from this checkpoint or from its start.
    pub fn open_chapter(&mut self, from: Option<CheckpointId>) {
        let (from, is_in_cluster) = (from.map(|id| id.0), self.course.allocation.is_some());
        let position = from.and_then(|id| self.chronicle.position_of(id)).unwrap_or_default();
        let (number, began, nodes) = (self.attempts, SystemTime::now(), vec![super::owner::node()]);
        self.chronicle.begin(Attempt {
            number,
            began,
            ran: Duration::ZERO,
            from,
            position,
            nodes,
            is_in_cluster,
            outcome: Outcome::Open,
        });
    }

    /// Adds to the chronicle what an attempt that runs, or has died without a word, has left only in its checkpoints.
    pub fn catch_up(&mut self, dir: &JobDir, ledger: &Ledger, died: Option<SystemTime>, is_running: bool) {
        let obituary = dir.obituary(self);
        if self.ending.is_some() {
            return;
        }
        if let Some(newest) =
            ledger.readable().next_back().filter(|newest| newest.summary.record.attempts == self.attempts)
        {
            let theirs =
                newest.summary.record.clone().unveiled(&dir.access).map(|record| record.chronicle).unwrap_or_default();
            _ = self
                .chronicle
                .attempts
                .last_mut()
                .zip(theirs.attempts.last())
                .map(|(own, theirs)| own.nodes.clone_from(&theirs.nodes));
            theirs.milestones.into_iter().for_each(|milestone| self.chronicle.add(milestone));
            self.add_milestone(newest);
        }
        let last_saved = self.chronicle.milestones.last().map(|milestone| milestone.created);
        let Some(attempt) =
            self.chronicle.attempts.last_mut().filter(|attempt| matches!(attempt.outcome, Outcome::Open))
        else {
            return;
        };
        let end = if is_running {
            Some(SystemTime::now())
        } else {
            died.map(|died| died.min(SystemTime::now())).max(last_saved)
        };
        attempt.ran = end.and_then(|end| end.duration_since(attempt.began).ok()).unwrap_or_default();
        let symptom = if obituary.is_some_and(|obituary| obituary.is_time_limit) {
            Symptom::TimeLimit
        } else {
            Symptom::Vanished
        };
        if !is_running {
            attempt.outcome =
                Outcome::Failed(Failure::new(symptom, attempt.nodes.first().cloned().unwrap_or_default()));
        }
    }

    /// For a checkpoint of the last attempt.
    pub fn add_milestone(&mut self, checkpoint: &Checkpoint) {
        let (Summary { created, totals, save, .. }, id) = (&*checkpoint.summary, checkpoint.id().0);
        let Some(attempt) = self.chronicle.attempts.last() else { return };
        let (position, memory_bytes, stored_bytes) = (
            attempt.position + created.duration_since(attempt.began).unwrap_or_default(),
            totals.memory_bytes,
            totals.stored_bytes,
        );
        self.chronicle.add(Milestone {
            id,
            attempt: attempt.number,
            created: *created,
            position,
            memory_bytes,
            stored_bytes,
            pause: totals.pause,
            save: *save,
        });
    }

    /// Applies what the user says has moved. A scheduler gives each allocation its own `TMPDIR`, so if the job's is not
    /// there, that is added as having moved to this one's.
    pub fn relocate(&mut self, moved: &mut PathMap) {
        self.identity.relocate(moved);
        self.temporary.0 = moved.apply(&self.temporary);
        if !self.temporary.exists() && !self.temporary.starts_with(&*self.identity.directory) {
            moved.0.push((std::mem::replace(&mut self.temporary.0, temporary_directory()), temporary_directory()));
        }
    }

    /// Where the journal goes while `DIR` cannot take it. Without the key, that cannot be known.
    pub fn spill(&self) -> Option<PathBuf> {
        self.sealed.is_none().then(|| self.identity.directory.join(format!(".ckpt-journal-{:016x}", self.run)))
    }

    /// Whether a checkpoint outlasts a job that ends well.
    pub fn stays(&self, summary: &Summary) -> bool {
        self.clean.map_or(summary.by_hand, |clean| !clean)
    }

    /// Whether the scheduler's job that last had it has been requeued into this allocation.
    pub fn is_requeued_into(&self, allocation: Option<&Allocation>) -> bool {
        allocation.zip(self.course.allocation.as_ref()).is_some_and(|(now, then)| now.continues(then))
    }

    pub fn has_finished(&self) -> bool {
        self.ending == Some(Ending::Exited(0))
    }

    /// Whether the job has since been restarted from an older checkpoint than this one.
    pub fn is_left_behind(&self, segment: u64) -> bool {
        self.restarts.iter().any(|restart| restart.segments[0] < segment && segment < restart.segments[1])
    }

    /// Whether such a restart has undone changes to files that this checkpoint builds on.
    pub fn is_undone(&self, segment: u64) -> bool {
        self.restarts
            .iter()
            .any(|restart| restart.undid.is_some_and(|undid| undid < segment && segment < restart.segments[1]))
    }

    /// Where the paths of a segment, and of the checkpoint that began it, are now.
    pub fn map(&self, segment: u64) -> PathMap {
        let later =
            self.restarts.iter().filter(|restart| segment < restart.segments[1]).flat_map(|restart| &restart.moved);
        PathMap(later.map(|(old, new)| (old.0.clone(), new.0.clone())).collect())
    }

    pub fn add_restart(&mut self, segments: [u64; 2], undid: Option<u64>, moved: &PathMap, oldest_segment: u64) {
        self.restarts.retain(|restart| restart.segments[1] > oldest_segment || !restart.moved.is_empty());
        self.restarts.push(Restart { segments, undid, moved: moved.pairs() });
        self.segment = segments[1];
    }
}
