//! Watches over a running job: takes its checkpoints, answers requests, and records how it ends.
//!
//! The main thread does one thing at a time. Other threads only listen, and tell it what they hear.

mod new_code;
mod notices;
mod ranks;
mod signals;
mod watch;

pub use ranks::{Cast, Restarting, resumed_steps};
pub use signals::hold_signals;
pub use watch::{Event, Supervised, Watch};

use crate::commands::prune;
use crate::control::{Asker, Report, Request};
use crate::job::owner::{HEARTBEAT, Lease};
use crate::job::{Ending, JobDir, Record, StepId, Summary, Totals};
use crate::output::{Progress, alert, detail, event};
use crate::ranks::conductor::Conductor;
use crate::ranks::hub::spawn;
use crate::ranks::protocol::{Order, Plan};
use crate::ranks::steps::Steps;
use anyhow::{Context, Result, anyhow, bail, ensure};
use ckpt_core::capture::{Checkpointer, Occasion, Taken, Then, lock};
use ckpt_core::contents::Meter;
use ckpt_core::image::Image;
use ckpt_core::sys::Listener;
use ckpt_core::types::Busy;
use ckpt_restart::end_descendants;
use ckpt_storage::CheckpointId;
use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

/// How long a job that is in a passing state is given to leave it.
const RETRY_FOR: Duration = Duration::from_secs(3);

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
    record: Record,
    (supervised, cast): (Supervised, Cast),
) -> Result<u8> {
    let ((sender, events), lease) = (channel(), Arc::new(lease));
    _ = lease.running(supervised.job.keeper, supervised.job.top);
    let (facts, alarm) = (ranks::facts(&dir, &record, supervised.job.cpu_level), sender.clone());
    let alarm = move |cause: Option<String>| _ = alarm.send(cause.map_or(Event::Failed, Event::Unprotected));
    let steps =
        Arc::new(Steps::new(dir.clone(), (facts, record.first_site.clone()), (cast.board, cast.channels), alarm));
    let outcome =
        Watch::begin(supervised, sockets.notices, steps.hub.clone(), Some(steps.clone()), sender).and_then(|watch| {
            let listening = (dir.clone(), lease.clone(), watch.clone());
            spawn("requests", move || take_requests(&sockets.control, &listening.0, &listening.1, &listening.2))?;
            let (checkpointer, segment, warned) = (Mutex::default(), record.segment, Mutex::default());
            let mut supervisor =
                Supervisor { dir, lease: lease.clone(), watch, steps, record, checkpointer, segment, warned };
            cast.restart.map_or(Ok(()), |restart| supervisor.resume_ranks(restart))?;
            supervisor.run(&events)
        });
    if outcome.is_err() {
        end_descendants();
    }
    lease.release();
    outcome
}

fn take_requests(control: &Listener, dir: &JobDir, lease: &Lease, watch: &Watch) {
    loop {
        let next_beat = Instant::now() + HEARTBEAT;
        while let Some(left) = next_beat.checked_duration_since(Instant::now()) {
            _ = Asker::accept(control, left).map(|(request, asker)| watch.events.send(Event::Request(request, asker)));
        }
        lease.renew();
        _ = watch.witness.try_lock().map(|mut witness| watch.journalled(witness.journal.yield_space()));
        let requests =
            Asker::collect(dir, lease.generation).into_iter().map(|(request, asker)| Event::Request(request, asker));
        requests
            .chain(lease.is_superseded().then_some(Event::Superseded))
            .for_each(|event| _ = watch.events.send(event));
    }
}

/// What the user should know of a checkpoint.
pub fn warnings(image: &Image) -> impl Iterator<Item = String> {
    image.unprotected_files().map(|path| {
        format!(
            "{} is open for update and too large to store; if the job changes it in place, a restart is refused",
            path.display()
        )
    })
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
            watch.check_running().and_then(|()| {
                Ok(ensure!(!watch.terminating.load(std::sync::atomic::Ordering::Relaxed), "it has been asked to stop"))
            })
        };
        match restart.finish(&Conductor::new(&self.steps, self.record.began, &check, &|_| ())) {
            Err(error) if restart.falls_back && ckpt_restart::is_damage(&error) => {
                self.record.damaged.push(self.dir.summary(id)?.segment);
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
                    asker.answer(
                        ensure_spared(keep).and_then(|()| self.pruning(|running| prune(&self.dir, keep, running))),
                    );
                    continue;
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
                let remove = |running: &[StepId]| self.dir.remove(&self.dir.surplus(self.record.keep)?, running);
                let removed = if stops { remove(&[]) } else { self.pruning(remove) };
                _ = removed.inspect_err(|error| alert(format_args!("cannot remove older checkpoints: {error:#}")));
            }
            if stops {
                self.record_ending(Ending::Stopped);
                self.lease.release();
            }
            match &saved {
                Ok((id, summary)) => {
                    event(format_args!("{}{}", summary.saved(*id), if stops { "; stopped" } else { "" }))
                }
                Err(_) if reason != Reason::Asked { stop: false } && !watch.job.is_running() => {}
                Err(error) => alert(format_args!("cannot checkpoint: {error:#}; the job runs on")),
            }
            if saved.is_err() && reason == Reason::Terminated {
                watch.pass_on_termination();
            }
            if let Some(asker) = asker {
                let report =
                    saved.as_ref().map(|(id, summary)| Report { json: summary.json(*id), text: summary.saved(*id) });
                asker.answer(report.map_err(|error| anyhow!("cannot checkpoint: {error:#}")));
            }
            if stops {
                return Ok(Ending::Stopped.exit_status());
            }
            if saved.is_ok() || reason == Reason::Interval {
                cost =
                    saved.map(|(_, summary)| summary.save.min(began.elapsed())).ok().or(cost).or(Some(Duration::ZERO));
                due = self.record.interval.next(cost).map(|interval| Instant::now() + interval);
            }
        }
    }

    /// Lets `remove` remove checkpoints, and then has the running ranks remove their parts of them.
    fn pruning<T>(&self, remove: impl FnOnce(&[StepId]) -> Result<T>) -> Result<T> {
        let running: Vec<StepId> = self.steps.board().steps.keys().copied().collect();
        let removed = remove(&running)?;
        if !running.is_empty() {
            self.steps.hub.order(0, Order::Keep(self.dir.needed_parts()?.into_values().flatten().collect()));
        }
        Ok(removed)
    }

    /// Whatever fails, the job runs on.
    fn save(&mut self, reason: Reason, asker: Option<&Asker>) -> Result<(CheckpointId, Summary)> {
        let (watch, steps) = (self.watch.clone(), self.steps.clone());
        let (check, say) =
            (|| watch.check_running(), |note: &str| (event(note), asker.map(|asker| asker.note(note))).0);
        let conductor = Conductor::new(&steps, self.record.began, &check, &say);
        let (mut busy_since, mut delay) = (None, Duration::from_millis(2));
        loop {
            match self.try_to_save(reason, asker, &conductor).inspect_err(|_| conductor.abandon(&watch.witness)) {
                Err(error)
                    if error.is::<Busy>() && busy_since.get_or_insert_with(Instant::now).elapsed() < RETRY_FOR =>
                {
                    std::thread::sleep(delay)
                }
                outcome => return outcome,
            }
            delay = (delay * 2).min(RETRY_FOR / 10);
        }
    }

    fn try_to_save(
        &mut self,
        reason: Reason,
        asker: Option<&Asker>,
        conductor: &Conductor,
    ) -> Result<(CheckpointId, Summary)> {
        self.segment += 1;
        let Self { dir, lease, watch, record, warned, segment, .. } = &*self;
        let (then, segment, answers_sigterm) = (reason.then(), *segment, reason == Reason::Terminated);
        conductor.prepare(Plan { segment, stops: then == Then::Stop, answers_sigterm, sharers: 1 })?;
        let (began, created, meter) = (Instant::now(), SystemTime::now(), Meter::default());
        let commit = |writer: ckpt_storage::Writer, Taken { mut image, pause }| {
            let (mut totals, steps, notes) = conductor.stored()?;
            ensure!(!lease.is_superseded(), "another ckpt has taken over {}", dir.name.display());
            if answers_sigterm {
                image.forget_termination()?;
            }
            warnings(&image).chain(notes).filter(|warning| lock(warned).insert(warning.clone())).for_each(alert);
            totals.add(Totals::of(&image, pause));
            let (by_hand, save, record) = (matches!(reason, Reason::Asked { .. }), Duration::ZERO, record.clone());
            let mut summary = Summary { created, totals, steps, save, by_hand, segment, record };
            let id = writer.commit(&image.encode()?, |stored_bytes| {
                (summary.totals.stored_bytes, summary.save) = (totals.stored_bytes + stored_bytes, began.elapsed());
                minicbor::to_vec(&summary).unwrap_or_default()
            })?;
            _ = (then == Then::Stop).then(|| conductor.ask(Order::Stop));
            Ok((id, summary))
        };
        let progress = Progress::new("saving", began);
        let tick = || {
            let (done, total) = meter.read();
            // Whoever asked shows the progress, perhaps on the same terminal.
            asker.map_or_else(|| progress.update(done, total), |asker| asker.progress(done, total));
        };
        let (occasion, mut checkpointer) =
            (Occasion { then, segment, meter: &meter, company: conductor }, lock(&self.checkpointer));
        checkpointer.take((&watch.job, &watch.witness), occasion, &tick, dir.store.writer()?, commit)
    }

    fn record_ending(&mut self, ending: Ending) -> bool {
        self.record.ending = Some(ending);
        self.dir
            .write_record(&self.record)
            .inspect_err(|error| alert(format_args!("cannot record how the job ended: {error:#}")))
            .is_ok()
    }

    fn ended(mut self, status: Option<ExitStatus>) -> Result<u8> {
        let ending = match status.map(|status| status.code().ok_or(status.signal().unwrap_or(libc::SIGKILL))) {
            Some(Ok(code)) => Ending::Exited(code as u8),
            Some(Err(signal)) => Ending::Killed(signal as u8),
            None => Ending::Killed(libc::SIGKILL as u8),
        };
        // What is left of a job that can be continued would run beside its restart.
        if status.is_none() || ending != Ending::Exited(0) && self.dir.store.ids().is_ok_and(|ids| !ids.is_empty()) {
            end_descendants();
        }
        self.watch.keeper.order(ckpt_restart::Order::Leave);
        detail(format_args!("the job ended with status {}", ending.exit_status()));
        let has_finished = ending == Ending::Exited(0);
        let is_durable = has_finished
            && self
                .keep_remains()
                .inspect_err(|error| alert(format_args!("cannot record the job's results: {error:#}")))
                .is_ok();
        if self.record_ending(ending) && is_durable {
            _ = self.clean().inspect_err(|error| alert(format_args!("cannot remove the checkpoints: {error:#}")));
        }
        Ok(ending.exit_status())
    }

    fn keep_remains(&mut self) -> Result<()> {
        let store = self.dir.outputs()?;
        let earlier = store.ids()?;
        if !earlier.is_empty() {
            store.remove(&earlier)?;
        }
        let writer = store.writer()?;
        let image = lock(&self.checkpointer).remains(&self.watch.job, &mut lock(&self.watch.witness), &writer)?;
        Ok(writer.commit(&image.encode()?, |_| Vec::new()).map(drop)?)
    }

    fn clean(&self) -> Result<()> {
        let (dir, clean) = (&self.dir, self.record.clean);
        let mut ids = dir.store.ids()?;
        ids.retain(|id| clean.unwrap_or_else(|| !dir.summary(*id).is_ok_and(|summary| summary.by_hand)));
        if ids.is_empty() && !dir.path.join("ranks").exists() { Ok(()) } else { dir.remove(&ids, &[]).map(drop) }
    }
}

impl Reason {
    fn then(self) -> Then {
        if matches!(self, Self::Asked { stop: true } | Self::Terminated) { Then::Stop } else { Then::RunOn }
    }
}

/// Removing every checkpoint would also remove the journal segment that is being written.
fn ensure_spared(keep: u32) -> Result<()> {
    ensure!(keep > 0, "a running job keeps at least one checkpoint");
    Ok(())
}
