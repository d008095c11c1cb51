//! Watches over a running job: takes its checkpoints, answers requests, and records how it ends.
//!
//! The main thread does one thing at a time. Other threads only listen, and tell it what they hear.

mod ending;
mod new_code;
mod notices;
mod ranks;
mod save;
mod signals;
mod watch;

pub use ranks::{Cast, Restarting, resumed_steps};
pub use save::warnings;
pub use signals::hold_signals;
pub use watch::{Event, Supervised, Watch};

use crate::commands::{flushed, pruned, spared};
use crate::control::{Asker, Report, Request};
use crate::job::owner::{HEARTBEAT, Lease};
use crate::job::{Checkpoint, Ending, JobDir, Ledger, Record};
use crate::levels::vault::Vault;
use crate::output::{alert, event};
use crate::ranks::conductor::Conductor;
use crate::ranks::hub::spawn;
use crate::ranks::steps::Steps;
use anyhow::{Context, Result, anyhow, bail, ensure};
use ckpt_core::capture::{Checkpointer, Then};
use ckpt_core::sys::Listener;
use ckpt_restart::end_descendants;
use ckpt_storage::CheckpointId;
use std::collections::HashSet;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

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

/// A rank has found its part of the checkpoint damaged. That is recorded, and another attempt takes an older one.
#[derive(Debug, thiserror::Error)]
#[error("checkpoint {0} is damaged, so an older one is tried")]
pub struct FallBack(CheckpointId);

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Interval,
    Asked { stop: bool },
    Terminated,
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
}

/// Returns the exit status when the job has ended or been stopped.
pub fn supervise(
    dir: JobDir,
    lease: Lease,
    sockets: Sockets,
    (record, ledger): (Record, Ledger),
    (supervised, cast): (Supervised, Cast),
) -> Result<u8> {
    let ((sender, events), lease) = (channel(), Arc::new(lease));
    _ = lease.running(supervised.job.keeper, supervised.job.top);
    let (facts, alarm) = (ranks::facts(&dir, &record, supervised.job.cpu_level), sender.clone());
    let alarm = move |cause: Option<String>| _ = alarm.send(cause.map_or(Event::Failed, Event::Unprotected));
    // The drain's thread must not take the job's signals.
    signals::hold_all()?;
    let vault = Vault::open(&dir, lease.clone(), &record, ledger, cast.from).inspect_err(|_| end_descendants())?;
    let steps = Arc::new(Steps::new(
        (dir.clone(), vault.books.depots.clone()),
        (facts, record.first_site.clone()),
        (cast.board, cast.channels),
        alarm,
    ));
    let outcome =
        Watch::begin(supervised, sockets.notices, steps.hub.clone(), Some(steps.clone()), sender).and_then(|watch| {
            let (listening, beating) = (watch.clone(), (dir.clone(), lease.clone(), watch.clone()));
            spawn("requests", move || take_requests(&sockets.control, &listening))?;
            spawn("heartbeat", move || beat(&beating.0, &beating.1, &beating.2))?;
            let (checkpointer, segment, warned) = (Mutex::default(), record.segment, Mutex::default());
            let mut supervisor =
                Supervisor { dir, lease: lease.clone(), watch, steps, vault, record, checkpointer, segment, warned };
            cast.restart.map_or(Ok(()), |restart| supervisor.resume_ranks(restart))?;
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
        let (watch, id) = (&self.watch, restart.id);
        let check = || {
            ensure!(!watch.terminating.load(std::sync::atomic::Ordering::Relaxed), "it has been asked to stop");
            watch.check_running()
        };
        let checkpoint = self.vault.books.ledger().get(id)?.clone();
        let explain = |error: anyhow::Error| match ckpt_restart::is_damage(&error) && !checkpoint.is_shared {
            true => error.context(crate::levels::flush::whereabouts(&checkpoint)),
            false => error,
        };
        match restart.finish(&Conductor::new(&self.steps, self.record.began, &check, &|_| ())).map_err(explain) {
            Err(error) if restart.falls_back && ckpt_restart::is_damage(&error) => {
                self.record.damaged.push(checkpoint.summary.segment);
                self.dir.write_record(&self.record).and(Err(error.context(FallBack(id))))
            }
            outcome => outcome.with_context(|| format!("cannot restart from checkpoint {id}")),
        }
    }

    fn run(mut self, events: &Receiver<Event>) -> Result<u8> {
        let (watch, mut cost) = (self.watch.clone(), None);
        let mut due = self.record.interval.next(cost).map(|interval| Instant::now() + interval);
        loop {
            let heard = due.map_or_else(
                || Ok(events.recv()?),
                |due| events.recv_timeout(due.saturating_duration_since(Instant::now())),
            );
            let (reason, asker) = match heard {
                Err(_) => (Reason::Interval, None),
                Ok(Event::Unprotected(cause)) => {
                    alert(format_args!("{cause}; taking one now"));
                    (Reason::Interval, None)
                }
                Ok(Event::Request(Request::Checkpoint { stop }, asker)) => (Reason::Asked { stop }, Some(asker)),
                Ok(Event::Terminate) => (Reason::Terminated, None),
                Ok(Event::Request(Request::Prune { keep }, asker)) => {
                    asker.answer(self.prune(keep));
                    continue;
                }
                Ok(Event::Request(Request::Flush, asker)) => {
                    let (vault, dir) = (self.vault.clone(), self.dir.clone());
                    _ = spawn("flush", move || asker.answer(vault.finish(false).map(|newest| flushed(&dir, newest))));
                    continue;
                }
                Ok(Event::Evicted) => {
                    let outcome =
                        self.move_back_in().map_or_else(|error| format!("{error:#}"), |()| "it is made again".into());
                    alert(format_args!(
                        "{} has been removed, and the job's checkpoints with it; {outcome}",
                        self.dir.name.display()
                    ));
                    (Reason::Interval, None)
                }
                Ok(Event::Ended(status)) => return self.ended(status),
                Ok(Event::Superseded) => {
                    bail!("another ckpt has taken over {}, so this job is ended", self.dir.name.display())
                }
                Ok(Event::Failed) => {
                    bail!(
                        "cannot restart: {}",
                        self.steps.board().failure.take().map(|failure| failure.text).unwrap_or_default()
                    )
                }
                Ok(Event::Order(..) | Event::Orphaned) => continue,
            };
            let began = Instant::now();
            let saved = self.save(reason, asker.as_ref());
            let stops = saved.is_ok() && reason.then() == Then::Stop;
            if stops {
                end_descendants();
            }
            if saved.is_ok() {
                _ = self
                    .vault
                    .tidy()
                    .inspect_err(|error| alert(format_args!("cannot remove older checkpoints: {error:#}")));
            }
            if stops {
                self.record_ending(Ending::Stopped);
                self.lease.release();
            }
            match &saved {
                Ok(saved) => event(format_args!("{}{}", saved.report(stops), if stops { "; stopped" } else { "" })),
                Err(_) if reason != Reason::Asked { stop: false } && !watch.job.is_running() => {}
                Err(error) => alert(format_args!("cannot checkpoint: {error:#}; the job runs on")),
            }
            if saved.is_err() && reason == Reason::Terminated {
                watch.pass_on_termination();
            }
            if let Some(asker) = asker {
                let report = saved.as_ref().map(|saved| Report { json: saved.json(), text: saved.report(stops) });
                asker.answer(report.map_err(|error| anyhow!("cannot checkpoint: {error:#}")));
            }
            if stops {
                return Ok(Ending::Stopped.exit_status());
            }
            if saved.is_ok() || reason == Reason::Interval {
                cost = saved
                    .map(|saved: Checkpoint| saved.summary.save.min(began.elapsed()))
                    .ok()
                    .or(cost)
                    .or(Some(Duration::ZERO));
                due = self.record.interval.next(cost).map(|interval| Instant::now() + interval);
            }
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

impl Reason {
    fn then(self) -> Then {
        if matches!(self, Self::Asked { stop: true } | Self::Terminated) { Then::Stop } else { Then::RunOn }
    }
}
