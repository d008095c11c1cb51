//! Stops a job just in time, and decides what then becomes of its scheduler's job.

use super::{Event, Reason, Supervisor, Watch};
use crate::batch::{Departure, Line};
use crate::job::Checkpoint;
use crate::output::{alert, detail, event};
use crate::ranks::hub::spawn;
use ckpt_core::lock;
use ckpt_policy::scheduler::{Fate, Outlook, PATIENCE};
use ckpt_policy::{Cost, Load, Margin};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How often the scheduler is asked, which spares it: by a job that needs a preemption's grace time, and by any other.
const POLLS: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(300)];
/// A job needs it if a stop costs more than this.
const DEAR: Duration = Duration::from_secs(5);
/// Schedulers count in whole seconds, and must hear of a requeue before the limit.
const LEEWAY: Duration = Duration::from_secs(2);
/// The job is weighed each time that half of what was left has passed, within these bounds.
const LOOKS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(300)];
/// The pauses between tries at a stop that fails.
const RETRIES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// An attempt has got somewhere if it has saved this much running time, and a twentieth of what its restart took.
const PROGRESS: Duration = Duration::from_millis(100);
/// The first attempt without progress may have had little of its allocation.
const STALLS: u32 = 2;

pub struct Deadline {
    /// When this process began, and when the job began to run under it.
    pub began: Instant,
    resumed: Instant,
    /// The scheduler's.
    limit: Option<Instant>,
    is_evicted: bool,
    /// When to look at the clock and the job again.
    pub next: Option<Instant>,
    retry: Duration,
    /// What this attempt has measured. Until it has, the last attempt's stands in.
    cost: Option<Cost>,
    has_rehearsed: bool,
    has_progress: bool,
    is_dear: Arc<AtomicBool>,
    /// Whether a signal that announces the job's end has come.
    pub is_signalled: bool,
    /// Whether nothing speaks against a requeue. It is locked while one is asked for ahead of a checkpoint.
    may_requeue: Arc<Mutex<bool>>,
}

impl Deadline {
    pub fn new(began: Instant) -> Self {
        let now = Instant::now();
        Self {
            began,
            resumed: now,
            limit: None,
            is_evicted: false,
            next: Some(now),
            retry: RETRIES[0],
            cost: None,
            has_rehearsed: false,
            has_progress: false,
            is_dear: Arc::default(),
            is_signalled: false,
            may_requeue: Arc::default(),
        }
    }

    /// The scheduler's commands are this process's descendants too, and must not be ended with the job.
    pub fn await_requeue(&mut self) {
        *lock(&self.may_requeue) = false;
    }

    pub fn has_passed(&self) -> bool {
        self.limit.is_some_and(|limit| limit <= Instant::now())
    }

    pub fn hear(&mut self, outlook: Outlook, line: &Line) {
        // Variables may outlast their job, as in a terminal multiplexer.
        self.is_evicted = outlook.fate == Fate::Evicted && (line.allocation.is_batch || self.limit.is_some());
        let limit = outlook
            .left()
            .filter(|_| outlook.fate == Fate::Running)
            .map(|left| Instant::now() + left.saturating_sub(LEEWAY));
        if let (None, Some(left)) = (self.limit, limit.and(outlook.left())) {
            detail(format_args!(
                "{} has {} left",
                line.allocation.title(),
                humantime::format_duration(Duration::from_secs(left.as_secs()))
            ));
        }
        (self.limit, self.next) = (limit, Some(Instant::now()));
    }
}

/// Administrators change limits, and a preemption with a grace time tells a batch script nothing.
fn follow_scheduler(line: &Line, watch: &Watch, is_dear: &AtomicBool, (needs_limit, requeues): (bool, bool)) {
    let (mut pause, mut has_begun) = (RETRIES[0], false);
    loop {
        let asked = Instant::now();
        match line.outlook(PATIENCE) {
            Ok(outlook) => (_, pause) = (watch.events.send(Event::Outlook(outlook)), POLLS[1]),
            Err(error) => {
                if needs_limit && !has_begun && watch.job.is_running() {
                    alert(format_args!(
                        "cannot learn the time limit of {}: {error:#}; give it with --stop-after",
                        line.allocation.title()
                    ));
                }
                pause = (2 * pause).min(POLLS[1]);
            }
        }
        if !std::mem::replace(&mut has_begun, true) && line.allocation.is_batch {
            std::thread::sleep(RETRIES[0]);
            line.warn_if_exposed();
            _ = requeues.then(|| line.scheduler.allow_reruns(&line.allocation));
        }
        while asked.elapsed() < if is_dear.load(Relaxed) { pause.min(POLLS[0]) } else { pause } {
            std::thread::sleep(pause.min(POLLS[0]) / 4);
        }
    }
}

/// A job that is past its limit may be killed before its checkpoint is done, and then continues from the last.
fn requeue_ahead(line: &Line, watch: &Watch, may_requeue: &Mutex<bool>) {
    let is_over =
        |outlook: Outlook| outlook.fate == Fate::Evicted && outlook.is_batch && outlook.left() == Some(Duration::ZERO);
    while !line.has_requeued.load(Relaxed) {
        std::thread::sleep(RETRIES[0] / 2);
        let may_requeue = lock(may_requeue);
        if *may_requeue && watch.is_terminating() && line.outlook(PATIENCE).is_ok_and(is_over) {
            line.requeue();
            return;
        }
    }
}

impl Supervisor {
    pub(super) fn start_clock(&mut self) -> anyhow::Result<()> {
        self.deadline.resumed = Instant::now();
        let Some(line) = self.line.clone() else { return Ok(()) };
        let (watch, is_dear, wishes) = (
            self.watch.clone(),
            self.deadline.is_dear.clone(),
            (self.record.course.stop_after.is_none(), self.record.course.requeues),
        );
        let (ending, signalled, may_requeue) = (line.clone(), watch.clone(), self.deadline.may_requeue.clone());
        _ = line
            .scheduler
            .shows_endings()
            .then(|| spawn("requeue", move || requeue_ahead(&ending, &signalled, &may_requeue)))
            .transpose()?;
        spawn("scheduler", move || follow_scheduler(&line, &watch, &is_dear, wishes))
    }

    /// A checkpoint that began then has been taken in this time, its drain aside.
    pub(super) fn measure(&mut self, checkpoint: &Checkpoint, began: Instant, time: Duration) {
        let Deadline { cost, began: started, resumed, has_progress, is_dear, .. } = &mut self.deadline;
        let cost = cost.get_or_insert_default();
        (cost.save, cost.memory) = (cost.save.max(time), cost.memory.max(checkpoint.summary.totals.memory_bytes));
        cost.drain = self.vault.slowest_drain();
        is_dear.store(cost.save + cost.drain > DEAR, Relaxed);
        self.record.course.cost = *cost;
        *has_progress |= self.record.attempts == 1 || began - *resumed > PROGRESS.max((*resumed - *started) / 20);
        *lock(&self.deadline.may_requeue) = self.deadline.has_progress && self.objection().is_none();
    }

    fn margin(&self, deadline: Instant) -> Margin {
        let (memory, nodes) =
            (self.watch.job.weigh() + self.conductor().weigh(), self.vault.books.depots.all().len() as u64);
        let levels = &self.dir.levels;
        let drain_rate = levels.has_local().then(|| levels.drain_rate.map_or(u64::MAX, u64::from));
        let cost = self.record.course.cost;
        Cost { drain: cost.drain.max(self.vault.slowest_drain()), ..cost }
            .margin(Load { memory, nodes, drain_rate }, deadline.saturating_duration_since(self.deadline.began))
    }

    /// How long an experiment has yet to run, to be well past the last failure.
    fn experiment_left(&self) -> Option<Duration> {
        let chronicle = Some(&self.record.chronicle).filter(|_| self.is_experiment && !self.deadline.is_evicted)?;
        let (horizon, own) = (chronicle.last_failed()?.horizon() + LOOKS[0], chronicle.attempts.last()?);
        Some(horizon.saturating_sub(own.position + own.began.elapsed().unwrap_or_default()))
    }

    /// Says whether it is time for a checkpoint.
    pub(super) fn look(&mut self) -> Option<Reason> {
        let own = self.record.course.stop_after.map(|time| self.deadline.began + time);
        self.deadline.next = None;
        if let Some(left) = self.experiment_left() {
            self.deadline.next = Some(Instant::now() + left.max(LOOKS[0]));
            return left.is_zero().then_some(Reason::Asked { stop: true });
        }
        if self.deadline.is_evicted {
            return Some(Reason::Deadline);
        }
        let deadline = own.into_iter().chain(self.deadline.limit).min()?;
        let (margin, now) = (self.margin(deadline), Instant::now());
        if let Some(left) = deadline.checked_duration_since(now + margin.time) {
            self.deadline.next = Some(now + (left / 2).clamp(LOOKS[0], LOOKS[1]).min(left));
            return None;
        }
        // The limit may have been extended since the scheduler was last asked.
        if let Some(line) = self.line.clone().filter(|_| Some(deadline) != own) {
            _ = line
                .outlook((margin.time / 4).clamp(RETRIES[0], PATIENCE))
                .map(|outlook| self.deadline.hear(outlook, &line));
            if self.deadline.limit.is_none_or(|limit| limit > deadline + 2 * RETRIES[0]) {
                return None;
            }
        }
        let rehearses = margin.is_mostly_guessed && deadline.saturating_duration_since(now) > margin.time / 2;
        if rehearses && !std::mem::replace(&mut self.deadline.has_rehearsed, true) {
            detail("the time limit draws near; taking a checkpoint to learn what one costs");
            self.deadline.next = Some(now);
            return Some(Reason::Interval);
        }
        Some(Reason::Deadline)
    }

    /// The stop has failed.
    pub(super) fn try_again(&mut self) {
        let Deadline { next, retry, .. } = &mut self.deadline;
        (*next, *retry) = (Some(Instant::now() + *retry), (2 * *retry).min(RETRIES[1]));
    }

    /// Whether a signal that is not the supervisor's own `SIGTERM` announces the job's end.
    pub(super) fn is_being_ended(&self, by_default: bool) -> bool {
        self.line
            .as_ref()
            .map(|line| line.fate(true))
            .is_some_and(|(fate, outlook)| fate != Fate::Running || outlook.is_none() && by_default)
    }

    pub(super) fn objection(&self) -> Option<Departure> {
        let course = &self.record.course;
        match () {
            () if self.vault.books.ledger().entries.is_empty() => {
                Some(Departure::End("it has no checkpoint, and would only start over".into(), crate::REFUSED))
            }
            () if self.line.as_ref().is_some_and(|line| line.is_forgetful.load(Relaxed)) => {
                Some(Departure::End("the rest of its pipeline would start over; `ckpt restart` continues it".into(), crate::STOPPED))
            }
            () if self.record.attempts == 1 && self.line.as_ref().is_some_and(|line| line.abandoned_runs() >= STALLS as usize) => Some(Departure::End(
                "it has made no progress, since its command line or directory differs in each allocation, and so it starts over".into(),
                crate::REFUSED,
            )),
            () if let Some(bar) = course.bar_to_requeue() => {
                Some(Departure::End(bar + "; `--resume` continues it", crate::STOPPED))
            }
            () if !self.deadline.has_progress && course.stalls + 1 >= STALLS => Some(Departure::End(
                format!(
                    "it has made no progress in its last {STALLS} allocations; give it time to restart, work and be saved, and add `--resume`"
                ),
                crate::REFUSED,
            )),
            () => None,
        }
    }

    /// For a job that is gone: what the scheduler says of it, and unless it may return to its script, what follows.
    pub(super) fn departure(&mut self, is_deadline: bool) -> (Fate, Option<Departure>) {
        let Some(line) = self.line.clone() else { return (Fate::Running, None) };
        let is_signalled = self.deadline.is_signalled || self.watch.is_terminating();
        let (fate, outlook) = line.fate(is_signalled);
        let is_batch =
            line.allocation.is_batch || line.allocation.is_task && outlook.is_some_and(|outlook| outlook.is_batch);
        // Where a job that is being deleted shows as running, a signal may mean just that.
        let is_wanted = is_deadline && (!is_signalled || line.scheduler.shows_endings() && outlook.is_some());
        let departure = match fate {
            _ if !is_batch => None,
            _ if line.has_requeued.load(Relaxed) => Some(Departure::Requeue),
            Fate::Requeued => {
                (event(format_args!("{} has been requeued", line.allocation.title())), Some(Departure::Going)).1
            }
            Fate::Ended => is_signalled.then_some(Departure::Going),
            Fate::Running if !is_wanted => None,
            Fate::Running | Fate::Evicted => self.objection().or(Some(Departure::Requeue)),
        };
        let course = &mut self.record.course;
        course.requeued += u32::from(matches!(departure, Some(Departure::Requeue)));
        course.stalls = if self.deadline.has_progress {
            0
        } else {
            course.stalls + u32::from(matches!(departure, Some(Departure::Requeue)))
        };
        // A signal that the scheduler cannot be asked about may be its own.
        let fate = if is_signalled && outlook.is_none() { Fate::Ended } else { fate };
        (fate, departure)
    }

    /// Gives the exit status.
    pub(super) fn leave(&self, departure: Option<Departure>, status: u8) -> u8 {
        departure.zip(self.line.as_ref()).map_or(status, |(departure, line)| line.leave(departure))
    }
}
