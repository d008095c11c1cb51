//! Watches over a running job: takes its checkpoints, answers requests, and records how it ends.
//!
//! The main thread does one thing at a time. Other threads only listen, and tell it what they hear.

mod calls;
mod deadline;
mod ending;
mod failure;
mod health;
mod new_code;
mod notices;
mod pipes;
mod pulse;
mod ranks;
mod retry;
mod save;
mod schedule;
mod signals;
mod watch;

pub use calls::Held;
pub use health::shown;
pub use pulse::Pulse;
pub use ranks::{Cast, Restarting, resumed_steps};
pub use save::warnings;
pub use signals::hold_signals;
pub use watch::{Event, Supervised, Watch, invite_debugger};

use crate::batch::Line;
use crate::commands::{flushed, pruned, spared};
use crate::control::{Asker, Report, Request};
use crate::job::owner::{HEARTBEAT, Lease};
use crate::job::{Checkpoint, JobDir, Ledger, Record, StepId};
use crate::levels::vault::Vault;
use crate::output::{alert, event};
use crate::ranks::conductor::Conductor;
use crate::ranks::hub::spawn;
use crate::ranks::placement::Placement;
use crate::ranks::protocol::Order;
use crate::ranks::steps::Steps;
use anyhow::{Context, Result, anyhow, bail, ensure};
use ckpt_core::capture::{Checkpointer, Then};
use ckpt_core::listener::Listener;
use ckpt_policy::recovery::{Failure, Outcome, Symptom};
use ckpt_restart::end_descendants;
use deadline::Deadline;
use failure::Vigil;
pub use pipes::Pipes;
use schedule::Schedule;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

/// They exist before the job does, so that whatever comes early waits its turn.
pub struct Sockets {
    pub control: Listener,
    pub notices: Listener,
}

impl Sockets {
    pub fn new() -> Result<Self> {
        Ok(Self { control: Listener::new()?, notices: Listener::new()? })
    }
}

/// The job is gone, and its record says how a new process is to continue it.
#[derive(Debug, thiserror::Error)]
#[error("the job is to be restarted")]
pub struct Again;

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Interval,
    Asked { stop: bool },
    Terminated,
    Deadline,
    Called(StepId),
}

struct Supervisor {
    dir: JobDir,
    lease: Arc<Lease>,
    watch: Arc<Watch>,
    steps: Arc<Steps>,
    vault: Arc<Vault>,
    record: Record,
    checkpointer: Mutex<Checkpointer>,
    /// The last that a checkpoint has tried to begin.
    segment: u64,
    /// What the user has been told of files.
    warned: Mutex<HashSet<String>>,
    line: Option<Arc<Line>>,
    deadline: Deadline,
    vigil: Vigil,
    pipes: Pipes,
    is_outside: bool,
    is_experiment: bool,
    debugs: bool,
}

/// Returns the exit status when the job has ended or been stopped.
pub fn supervise(
    dir: JobDir,
    lease: Lease,
    sockets: Sockets,
    (record, ledger): (Record, Ledger),
    (supervised, mut cast): (Supervised, Cast),
    (line, began): (Option<Arc<Line>>, Instant),
) -> Result<u8> {
    let ((sender, events), lease) = (channel(), Arc::new(lease));
    _ = lease.running(supervised.job.keeper, supervised.job.top);
    let facts = ranks::facts(&dir, &record, &supervised.job, cast.is_experiment);
    // The drain's thread must not take the job's signals.
    signals::hold_all()?;
    let vault = Vault::open(&dir, lease.clone(), &record, ledger, cast.from).inspect_err(|_| end_descendants())?;
    cast.board.placement = Placement { nodes: record.course.placement.clone(), is_retry: cast.is_retry };
    let steps = Arc::new(Steps::new(
        (dir.clone(), vault.books.depots.clone()),
        (facts, record.sites.clone(), supervised.job.preload.settings),
        (cast.board, cast.channels),
        sender.clone(),
    ));
    let outcome =
        Watch::begin(supervised, sockets.notices, steps.hub.clone(), Some(steps.clone()), sender).and_then(|watch| {
            let (listening, beating) = (watch.clone(), (dir.clone(), lease.clone(), watch.clone()));
            spawn("requests", move || take_requests(&sockets.control, &listening))?;
            spawn("heartbeat", move || beat(&beating.0, &beating.1, &beating.2))?;
            let (checkpointer, segment, warned) = (Mutex::default(), record.segment, Mutex::default());

            let mut supervisor = Supervisor {
                vigil: Vigil::new(cast.from),
                pipes: cast.pipes,
                is_outside: cast.is_outside,
                is_experiment: cast.is_experiment,
                debugs: cast.debugs,
                dir,
                lease: lease.clone(),
                watch,
                steps,
                vault,
                record,
                checkpointer,
                segment,
                warned,
                line,
                deadline: Deadline::new(began),
            };
            match cast.restart.map_or(Ok(()), |restart| supervisor.resume_ranks(restart)) {
                Err(error) if supervisor.watch.is_terminating() => return supervisor.cut_short(&error),
                Err(error)
                    if !error.is::<Again>()
                        && supervisor.may_retry()
                        && (cast.is_retry
                            || supervisor.line.as_ref().is_some_and(|line| line.allocation.is_rerun)
                            || supervisor.steps.board().casualty.is_some()) =>
                {
                    return supervisor.not_restarted(&error);
                }
                resumed => resumed?,
            }
            _ = cast.from.map(|id| supervisor.vault.heal(id));
            supervisor.run(&events)
        });
    if outcome.is_err() {
        end_descendants();
    }
    lease.release();
    outcome
}

fn take_requests(control: &Listener, watch: &Watch) {
    loop {
        _ = Asker::accept(control, 60 * HEARTBEAT)
            .map(|(request, asker)| watch.events.send(Event::Request(request, asker)));
    }
}

/// All of this hangs while `DIR` does.
fn beat(dir: &JobDir, lease: &Lease, watch: &Watch) {
    let mut was_removed = false;
    loop {
        std::thread::sleep(HEARTBEAT);
        lease.renew();
        _ = watch.witness.try_lock().map(|mut witness| watch.journalled(witness.journal.yield_space()));
        let requests =
            Asker::collect(dir, lease.generation).into_iter().map(|(request, asker)| Event::Request(request, asker));
        requests
            .chain(lease.is_superseded().then_some(Event::Superseded))
            .for_each(|event| _ = watch.events.send(event));
        let is_removed = dir.levels.has_local() && lease.is_removed();
        if !std::mem::replace(&mut was_removed, is_removed) && is_removed {
            _ = watch.events.send(Event::Evicted);
        }
    }
}

impl Watch {
    fn check_running(&self) -> Result<()> {
        ensure!(self.job.is_running(), "the job has ended");
        Ok(())
    }
}

impl Supervisor {
    fn resume_ranks(&mut self, restart: Restarting) -> Result<()> {
        let (watch, steps, id, retries) = (self.watch.clone(), self.steps.clone(), restart.id, self.may_retry());
        let check = || {
            ensure!(watch.terminating.load(Relaxed) != libc::SIGTERM, "it has been asked to stop");
            watch.check_running().and_then(|()| steps.check_sound(retries))
        };
        let checkpoint = self.vault.books.ledger().get(id)?.clone();
        let explain = |error: anyhow::Error| match ckpt_restart::is_damage(&error) && !checkpoint.is_shared {
            true => error.context(crate::levels::flush::whereabouts(&checkpoint)),
            false => error,
        };
        match restart.finish(&Conductor::new(&self.steps, self.record.began, &check, &|_| ())).map_err(explain) {
            Err(error) if restart.falls_back && ckpt_restart::is_damage(&error) => {
                self.record.damaged.push(checkpoint.summary.segment);
                let note = format!("checkpoint {id} is damaged, so an older one is tried: {error:#}");
                self.note(Outcome::Interrupted);
                if self.is_outside {
                    return self
                        .dir
                        .write_record(&self.record)
                        .and(Err(anyhow!(note).context("start the ranks again")));
                }
                self.again(Some(id), note).map(drop)
            }
            outcome => outcome.with_context(|| format!("cannot restart from checkpoint {id}")),
        }
    }

    fn run(mut self, events: &Receiver<Event>) -> Result<u8> {
        self.start_clock()?;
        _ = self.record.chronicle.attempts.last_mut().map(|attempt| attempt.began = SystemTime::now());
        let mut schedule = Schedule::new(&self.record);
        loop {
            let due = schedule.due.filter(|_| !self.vigil.is_doubtful());
            let wake = [due, self.deadline.next, self.vigil.next].into_iter().flatten().min();
            let heard =
                events.recv_timeout(wake.map_or(Duration::MAX, |wake| wake.saturating_duration_since(Instant::now())));
            let wanted = match heard {
                Err(_) if wake == self.deadline.next => self.look().map(|reason| (reason, None)),
                Err(_) if wake == due => Some((Reason::Interval, None)),
                Err(_) | Ok(Event::Casualty) => match self.keep_watch() {
                    Some((failure, status)) => return self.aborted(failure, status),
                    None => None,
                },
                Ok(Event::Ended(status)) => return self.ended(status),
                Ok(Event::Failed) if self.may_retry() => {
                    let cause = self.steps.board().failure.take().map(|failure| failure.text).unwrap_or_default();
                    return self.not_restarted(&anyhow!(cause));
                }
                Ok(event) => self.hear(event)?,
            };
            let Some((reason, asker)) = wanted else { continue };
            self.take_pulse();
            if reason == Reason::Interval && wake == due && self.vigil.is_doubtful() {
                continue;
            }
            self.look_at_pipes();
            self.note(Outcome::Open);
            let began = Instant::now();
            let saved = self.save(reason, asker.as_ref());
            _ = saved.as_ref().map(|saved| self.record.add_milestone(saved));
            match &saved {
                Ok(saved) if reason.then() == Then::Stop => return Ok(self.stopped(saved, (reason, began), asker)),
                Ok(saved) if self.record.course.owes_trial => return self.tried(saved, asker),
                Ok(saved) => {
                    self.measure(saved, began, began.elapsed());
                    self.tidy(schedule.drains(&self.record, reason == Reason::Interval && asker.is_none()));
                    event(saved.report(false));
                }
                Err(error) => self.failed(error, reason),
            }
            self.discount(began, saved.as_ref().ok().map(Checkpoint::id));
            _ = asker.map(|asker| answer(asker, saved.as_ref(), false));
            match reason {
                Reason::Called(0) => self.watch.calls.answer(saved.is_ok()),
                Reason::Called(step) => self.conductor().order(Order::Answer(step, saved.is_ok())),
                _ => {}
            }
            if saved.is_ok() || reason == Reason::Interval {
                schedule.plan(&self.record, saved.is_ok());
            }
        }
    }

    fn conductor(&self) -> Conductor<'_> {
        Conductor::new(&self.steps, self.record.began, &|| Ok(()), &|_| ())
    }

    /// A trial ends the job at its first checkpoint, whatever the reason for that.
    fn then(&self, reason: Reason) -> Then {
        if self.record.course.owes_trial { Then::Stop } else { reason.then() }
    }

    fn not_restarted(self, error: &anyhow::Error) -> Result<u8> {
        let is_known = self.steps.check_sound(false).is_err() || self.steps.board().casualty.is_some();
        let failure = if is_known {
            self.find_failure(None)
        } else {
            Failure::new(Symptom::NoRestart(format!("{error:#}")), crate::job::owner::node())
        };
        self.aborted(failure, crate::REFUSED)
    }

    /// Says whether a checkpoint is to be taken, and who has asked for it.
    fn hear(&mut self, event: Event) -> Result<Option<(Reason, Option<Asker>)>> {
        let reason = match event {
            Event::Request(Request::Checkpoint { stop }, asker) => {
                return Ok(Some((Reason::Asked { stop }, Some(asker))));
            }
            Event::Request(Request::Leave, asker) => return Ok(Some((Reason::Deadline, Some(asker)))),
            Event::Request(Request::Prune { keep }, asker) => (asker.answer(self.prune(keep)), None).1,
            Event::Request(Request::Flush, asker) => {
                let (vault, dir) = (self.vault.clone(), self.dir.clone());
                _ = spawn("flush", move || asker.answer(vault.finish(false).map(|newest| flushed(&dir, newest))));
                None
            }
            Event::Unprotected(cause) => {
                alert(format_args!("{cause}; taking one now"));
                Some(Reason::Interval)
            }
            Event::Evicted => {
                let outcome =
                    self.move_back_in().map_or_else(|error| format!("{error:#}"), |()| "it is made again".into());
                alert(format_args!(
                    "{} has been removed, and the job's checkpoints with it; {outcome}",
                    self.dir.name.display()
                ));
                Some(Reason::Interval)
            }
            Event::Terminate | Event::RankSignalled => self.judge_signal(&event),
            Event::Outlook(outlook) => self.line.as_ref().and_then(|line| (self.deadline.hear(outlook, line), None).1),
            Event::Superseded => bail!("another ckpt has taken over {}, so this job is ended", self.dir.name.display()),
            Event::Failed => bail!(
                "cannot restart: {}",
                self.steps.board().failure.take().map(|failure| failure.text).unwrap_or_default()
            ),
            Event::Called(0) => self.watch.calls.has_callers().then_some(Reason::Called(0)),
            Event::Called(id) => {
                self.steps.board().steps.get_mut(&id).map(|step| (step.is_calling = false, Reason::Called(id)).1)
            }
            Event::Ended(_) | Event::Casualty | Event::Order(..) | Event::Orphaned => None,
        };
        Ok(reason.map(|reason| (reason, None)))
    }

    /// A warning, or a `SIGTERM` that only ranks have had, is the job's own unless the scheduler is ending it.
    fn judge_signal(&mut self, event: &Event) -> Option<Reason> {
        let is_own = || self.watch.terminating.load(Relaxed) == libc::SIGTERM;
        let is_stale = match event {
            Event::RankSignalled => !self.steps.board().is_signalled,
            _ => !self.watch.is_terminating(),
        };
        // This process's own may be a moment behind.
        if !is_stale
            && (is_own()
                || self.is_being_ended(matches!(event, Event::RankSignalled))
                || (std::thread::sleep(notices::HOLD), is_own()).1)
        {
            self.deadline.is_signalled = true;
            return Some(Reason::Terminated);
        }
        _ = (!is_stale).then(|| self.release_signal());
        None
    }

    fn release_signal(&self) {
        self.steps.board().is_signalled = false;
        self.conductor().order(Order::Release);
        self.watch.pass_on_termination();
    }

    fn tidy(&self, drains: bool) {
        _ = self
            .vault
            .tidy(drains)
            .inspect_err(|error| alert(format_args!("cannot remove older checkpoints: {error:#}")));
    }

    fn failed(&mut self, error: &anyhow::Error, reason: Reason) {
        if reason == (Reason::Asked { stop: false }) || self.watch.job.is_running() && !self.has_dying_step() {
            alert(format_args!("cannot checkpoint: {error:#}; the job runs on"));
        }
        match reason {
            Reason::Terminated => self.release_signal(),
            Reason::Deadline => self.try_again(),
            Reason::Interval | Reason::Asked { .. } | Reason::Called(_) => {}
        }
    }

    fn prune(&self, keep: u32) -> Result<Report> {
        // Removing every checkpoint would also remove the journal segment that is being written.
        ensure!(keep > 0, "a running job keeps at least one checkpoint");
        let spared = spared(&self.dir, &self.vault.books.ledger(), keep)?;
        self.vault.remove(|ledger| ledger.trim(keep, &spared)).map(|(ids, freed)| pruned(&ids, freed))
    }

    /// Makes `DIR` again.
    fn move_back_in(&mut self) -> Result<()> {
        self.vault.forget_all();
        self.lease.reclaim()?;
        self.record.levels.follow(&self.dir.path);
        self.dir.write_record(&self.record)
    }
}

fn answer(asker: Asker, saved: Result<&Checkpoint, &anyhow::Error>, stops: bool) {
    let report = saved.map(|saved| Report { json: saved.json(), text: saved.report(stops) });
    asker.answer(report.map_err(|error| anyhow!("cannot checkpoint: {error:#}")));
}

impl Reason {
    fn then(self) -> Then {
        if matches!(self, Self::Asked { stop: true } | Self::Terminated | Self::Deadline) {
            Then::Stop
        } else {
            Then::RunOn
        }
    }
}
