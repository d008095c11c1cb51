//! A job under a batch scheduler.
//!
//! Each `ckpt-run` or `ckpt restart` is a [`Line`] of a [`script`]. The lines of one scheduler job find each other in its
//! [`roster`], so that it is requeued once, when all are saved. The [`hooks`] tend a node's disk between jobs.

pub mod hooks;
mod roster;
mod script;

use crate::control::{self, Request};
use crate::job::JobDir;
use crate::job::owner::Owner;
use crate::output::{alert, event};
use crate::ranks::hub::spawn;
use anyhow::Result;
use ckpt_policy::scheduler::{Allocation, Fate, Outlook, PATIENCE, Scheduler};
use roster::{Roster, Verdict};
use script::Script;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

/// A signal in the second half of an allocation, and this near its end, is the one that the job has ordered for then.
const AHEAD: Duration = Duration::from_secs(15 * 60);
/// How long a task outlives the requeue, so that the script on another node has been ended first.
const LINGER: Duration = Duration::from_secs(3);
/// The line that speaks for all is taken for dead if it has had nothing to wait for, and has said nothing, for this long.
const LEADER: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(2);

pub struct Line {
    pub allocation: Allocation,
    pub scheduler: &'static dyn Scheduler,
    script: Script,
    roster: OnceLock<Roster>,
    began: Instant,
    /// Whether the script's later lines would act on half-done work if this one failed.
    pub is_under_way: AtomicBool,
    pub has_requeued: AtomicBool,
    /// Whether a requeue would lose what the job's output has gone into.
    pub is_forgetful: AtomicBool,
    /// The node that a requeue is to keep the job off.
    pub excluded: OnceLock<String>,
}

/// What becomes of a scheduler's job when a line must not return to its script.
pub enum Departure {
    Requeue,
    /// The scheduler is ending it, and has requeued it if that is to be.
    Going,
    /// It is not requeued, for this reason, and ends with this status.
    End(String, u8),
}

/// The signal that this process's scheduler warns with, or 0.
pub fn warning() -> i32 {
    ckpt_policy::scheduler::warning().unwrap_or(0)
}

impl Line {
    /// Nothing outside a scheduler, or within a job that another ckpt protects.
    pub fn here() -> Option<Arc<Self>> {
        let allocation = Allocation::here().filter(|_| !crate::ranks::stand_in::has_agent())?;
        let scheduler = allocation.scheduler()?;
        let script = if allocation.is_batch { Script::find(scheduler.id_variable()) } else { Script::default() };
        let (is_under_way, has_requeued, is_forgetful) = Default::default();
        Some(Arc::new(Self {
            allocation,
            scheduler,
            script,
            roster: OnceLock::new(),
            began: Instant::now(),
            is_under_way,
            has_requeued,
            is_forgetful,
            excluded: OnceLock::new(),
        }))
    }

    /// Its job is about to run. The caller has one thread.
    pub fn begin(&self, dir: &JobDir, notices: u64) {
        if self.allocation.is_batch {
            _ = self.script.guard(notices).inspect_err(|error| alert(format_args!("{error:#}")));
            _ = Roster::enter(&self.allocation, &dir.path).map(|roster| self.roster.set(roster));
        }
    }

    /// Its job has ended by itself.
    pub fn finish(&self) {
        _ = self.roster.get().map(Roster::strike_off);
    }

    pub fn shell(&self) -> Option<nix::unistd::Pid> {
        self.script.top()
    }

    pub fn warn_if_exposed(&self) {
        if self.script.is_exposed() {
            alert(
                "ptrace is denied here, so the batch script will die at a preemption before a checkpoint is taken; begin it with `trap : TERM`",
            );
        }
    }

    pub fn outlook(&self, patience: Duration) -> Result<Outlook> {
        self.scheduler.outlook(&self.allocation, patience)
    }

    /// The same, and what a signal to the job means. If the scheduler cannot be asked, nothing is known to be amiss.
    pub fn fate(&self, is_signalled: bool) -> (Fate, Option<Outlook>) {
        let again = |_| (std::thread::sleep(POLL), self.outlook(PATIENCE)).1;
        let Ok(outlook) = self.outlook(PATIENCE).or_else(again).or_else(again) else { return (Fate::Running, None) };
        let is_near = outlook.left().is_some_and(|left| left < self.began.elapsed().min(AHEAD));
        let fate = match outlook.fate {
            Fate::Running if is_signalled && is_near && self.scheduler.shows_endings() => Fate::Evicted,
            fate => fate,
        };
        (fate, Some(outlook))
    }

    /// Whether an earlier run of the script was cut short in another line than the one in `dir`.
    pub fn has_gone_on(&self, dir: &JobDir) -> bool {
        Roster::unfinished(&self.allocation).iter().any(|other| other.path != dir.path)
    }

    pub fn abandoned_runs(&self) -> usize {
        self.roster.get().map_or(0, Roster::abandoned_runs)
    }

    /// Whether a later line of the script may have changed this file, before the run that it was in was cut short.
    pub fn excuses(&self) -> impl Fn(&Path) -> bool + use<> {
        let until = Roster::unfinished(&self.allocation).iter().filter_map(|dir| Owner::of(dir)?.died()).max();
        move |file| {
            let changed = file.metadata().map(|file| ckpt_core::files::Stamp::of(&file).changed.max(0) as u64);
            until.is_some_and(|until| {
                changed.ok().is_none_or(|changed| SystemTime::UNIX_EPOCH + Duration::from_nanos(changed) <= until)
            })
        }
    }

    /// Gives the status with which the script is to end.
    pub fn requeue(&self) -> u8 {
        match self.scheduler.requeue(&self.allocation, self.script.can_be_ended()) {
            Ok(status) => {
                self.has_requeued.store(true, Relaxed);
                if let Some((node, Err(error))) =
                    self.excluded.get().map(|node| (node, self.scheduler.exclude(&self.allocation, node)))
                {
                    alert(format_args!("cannot keep the job off {node}: {error:#}"));
                }
                event(format_args!("requeueing {}", self.allocation.title()));
                status.unwrap_or(crate::STOPPED)
            }
            Err(error) => {
                self.refuse(&format!("{error:#}"));
                crate::STOPPED
            }
        }
    }

    fn refuse(&self, why: &str) {
        alert(format_args!("{} is not requeued: {why}", self.allocation.title()));
    }

    fn runs_in(&self, dir: &JobDir) -> bool {
        let claim = Owner::of(dir).filter(Owner::is_lively).and_then(|owner| owner.claim);
        claim.and_then(|claim| claim.allocation).is_some_and(|theirs| theirs.is_same_run(&self.allocation))
    }

    /// Returns when the other lines are saved and stopped, or there is no more time for one that cannot be.
    fn stop_others(&self, mut others: Vec<JobDir>) {
        let has_time =
            |outlook: Outlook| outlook.fate == Fate::Running && outlook.left().is_none_or(|left| left > 2 * RETRY);
        let (failures, failed) = channel();
        let ask = |dir: JobDir| {
            let failures = failures.clone();
            _ = spawn("line", move || {
                if control::ask(&dir, Request::Leave, |_, _| ()).is_err() {
                    _ = failures.send(dir);
                }
            });
        };
        others.retain(|dir| self.runs_in(dir));
        others.iter().cloned().for_each(ask);
        // One that has stopped by itself never answers.
        while let Some(dir) = others.last() {
            match failed.recv_timeout(POLL) {
                Ok(dir) if self.runs_in(&dir) && !self.outlook(PATIENCE).is_ok_and(has_time) => {
                    others.retain(|other| other.path != dir.path)
                }
                Ok(dir) => (std::thread::sleep(RETRY), ask(dir)).1,
                Err(_) if self.runs_in(dir) => {}
                Err(_) => others.retain(|dir| self.runs_in(dir)),
            }
        }
    }

    /// The first line to leave has the others stop, and speaks for all. Gives the exit status.
    pub fn leave(&self, departure: Departure) -> u8 {
        let (roster, mut since) = (self.roster.get(), Instant::now());
        let others = || roster.map(Roster::others).unwrap_or_default();
        let status = loop {
            match roster.map(Roster::verdict) {
                Some(Verdict::Status(status)) => break status,
                Some(Verdict::Awaited) if since.elapsed() < LEADER => std::thread::sleep(POLL),
                Some(Verdict::Awaited) if others().iter().any(|dir| self.runs_in(dir)) => since = Instant::now(),
                _ => {
                    let others = others();
                    let has_waited = !others.is_empty();
                    self.stop_others(others);
                    let status = self.depart(&departure, has_waited);
                    _ = roster.map(|roster| roster.announce(status));
                    break status;
                }
            }
        };
        self.end_script(status, matches!(departure, Departure::End(..)))
    }

    fn depart(&self, departure: &Departure, has_waited: bool) -> u8 {
        match departure {
            Departure::Requeue if has_waited && matches!(self.fate(false).0, Fate::Requeued | Fate::Ended) => {
                crate::STOPPED
            }
            Departure::Requeue if !self.has_requeued.load(Relaxed) => self.requeue(),
            Departure::Requeue | Departure::Going => crate::STOPPED,
            Departure::End(why, status) => (self.refuse(why), *status).1,
        }
    }

    /// With `cuts_grace`, a job that is being preempted does not run on either.
    fn end_script(&self, status: u8, cuts_grace: bool) -> u8 {
        if self.allocation.is_task {
            let is_in_grace =
                |outlook: Outlook| outlook.fate == Fate::Evicted && outlook.left().is_some_and(|left| !left.is_zero());
            let is_running = self
                .outlook(PATIENCE)
                .is_ok_and(|outlook| outlook.fate == Fate::Running || cuts_grace && is_in_grace(outlook));
            _ = is_running.then(|| self.scheduler.cancel(&self.allocation));
            std::thread::sleep(LINGER);
        }
        self.script.end(status);
        status
    }

    /// The line has failed, and said why.
    pub fn fail(&self) {
        if self.allocation.is_batch && self.is_under_way.load(Relaxed) {
            _ = self
                .script
                .has_more_lines(&self.allocation)
                .then(|| alert("the batch script is ended, since its next lines would act on half-done work"));
            self.end_script(crate::REFUSED, false);
        }
    }
}
