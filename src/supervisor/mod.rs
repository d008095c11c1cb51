//! Watches over a running job: takes its checkpoints, answers requests, and records how it ends.
//!
//! The main thread does one thing at a time. Other threads only listen, and tell it what they hear.

mod new_code;
mod notices;
mod signals;

pub use signals::hold_signals;

use crate::commands::prune;
use crate::control::{Asker, Report, Request};
use crate::job::owner::{HEARTBEAT, Lease};
use crate::job::{Ending, JobDir, Record, Summary};
use crate::output::{Progress, alert, detail, event};
use anyhow::{Context, Result, anyhow, bail, ensure};
use ckpt_core::capture::{Checkpointer, Job, Taken, Then, lock};
use ckpt_core::contents::Meter;
use ckpt_core::process::Life;
use ckpt_core::sys::Listener;
use ckpt_core::witness::Witness;
use ckpt_restart::{Keeper, Order, end_descendants};
use ckpt_storage::CheckpointId;
use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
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

/// A job that has just been started or restored.
pub struct Supervised {
    pub job: Job,
    pub keeper: Keeper,
    pub witness: Witness,
}

enum Event {
    Request(Request, Asker),
    Terminate,
    /// Nothing if the keeper was killed.
    Ended(Option<ExitStatus>),
    Superseded,
    /// No checkpoint can be restarted any more.
    Unprotected,
}

/// What all threads share.
struct Shared {
    dir: JobDir,
    lease: Lease,
    job: Job,
    keeper: Keeper,
    witness: Mutex<Witness>,
    /// Whether a `SIGTERM` is being answered with a checkpoint.
    terminating: AtomicBool,
    events: Sender<Event>,
}

impl Shared {
    fn journalled(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            alert(format_args!("{error:#}; taking one now"));
            _ = self.events.send(Event::Unprotected);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Interval,
    Asked { stop: bool },
    Terminated,
}

struct Supervisor {
    shared: Arc<Shared>,
    record: Record,
    checkpointer: Checkpointer,
    /// The files that the user has been told of.
    warned: Mutex<HashSet<PathBuf>>,
}

/// Returns the exit status when the job has ended or been stopped.
pub fn supervise(dir: JobDir, lease: Lease, sockets: Sockets, record: Record, supervised: Supervised) -> Result<u8> {
    let (Supervised { job, keeper, witness }, (sender, events)) = (supervised, channel());
    signals::hold_all()?;
    _ = lease.running(job.keeper, job.top);
    let shared = Arc::new(Shared {
        dir,
        lease,
        job,
        keeper,
        witness: Mutex::new(witness),
        terminating: AtomicBool::new(false),
        events: sender,
    });
    let outcome = listen(&shared, sockets).and_then(|()| {
        let checkpointer = Checkpointer::new(record.segment + 1);
        Supervisor { shared: shared.clone(), record, checkpointer, warned: Mutex::default() }.run(&events)
    });
    if outcome.is_err() {
        end_descendants();
    }
    shared.lease.release();
    outcome
}

/// The threads last as long as the process.
fn listen(shared: &Arc<Shared>, Sockets { control, notices }: Sockets) -> Result<()> {
    let spawn = |name: &str, body: Box<dyn FnOnce(&Shared) + Send>| {
        let shared = shared.clone();
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || body(&shared))
            .map(drop)
            .context("cannot start a thread")
    };
    let (starts, started) = channel();
    spawn("starts", Box::new(move |shared| new_code::follow_starts(started, shared)))?;
    spawn("notices", Box::new(move |shared| notices::serve(&notices, &starts, shared)))?;
    spawn("signals", Box::new(signals::relay))?;
    spawn("keeper", Box::new(|shared| _ = shared.events.send(Event::Ended(shared.keeper.wait()))))?;
    spawn("requests", Box::new(move |shared| take_requests(&control, shared)))
}

fn take_requests(control: &Listener, shared: &Shared) {
    loop {
        let next_beat = Instant::now() + HEARTBEAT;
        while let Some(left) = next_beat.checked_duration_since(Instant::now()) {
            _ = Asker::accept(control, left).map(|(request, asker)| shared.events.send(Event::Request(request, asker)));
        }
        shared.lease.renew();
        _ = shared.witness.try_lock().map(|mut witness| shared.journalled(witness.journal.yield_space()));
        let requests = Asker::collect(&shared.dir, shared.lease.generation)
            .into_iter()
            .map(|(request, asker)| Event::Request(request, asker));
        requests
            .chain(shared.lease.is_superseded().then_some(Event::Superseded))
            .for_each(|event| _ = shared.events.send(event));
    }
}

impl Supervisor {
    fn run(mut self, events: &Receiver<Event>) -> Result<u8> {
        let (shared, mut cost) = (self.shared.clone(), None);
        let mut due = self.record.interval.next(cost).map(|interval| Instant::now() + interval);
        loop {
            let heard = due.map_or_else(
                || Ok(events.recv()?),
                |due| events.recv_timeout(due.saturating_duration_since(Instant::now())),
            );
            let (reason, asker) = match heard {
                Ok(Event::Unprotected) | Err(_) => (Reason::Interval, None),
                Ok(Event::Request(Request::Checkpoint { stop }, asker)) => (Reason::Asked { stop }, Some(asker)),
                Ok(Event::Terminate) => (Reason::Terminated, None),
                Ok(Event::Request(Request::Prune { keep }, asker)) => {
                    asker.answer(ensure_spared(keep).and_then(|()| prune(&shared.dir, keep)));
                    continue;
                }
                Ok(Event::Ended(status)) => return self.ended(status),
                Ok(Event::Superseded) => {
                    bail!("another ckpt has taken over {}, so this job is ended", shared.dir.name.display())
                }
            };
            let began = Instant::now();
            let saved = self.save(reason, asker.as_ref());
            let stops = saved.is_ok() && reason.then() == Then::Stop;
            if stops {
                end_descendants();
                self.record_ending(Ending::Stopped);
                shared.lease.release();
            }
            match &saved {
                Ok((id, summary)) => {
                    event(format_args!("{}{}", summary.saved(*id), if stops { "; stopped" } else { "" }))
                }
                Err(_) if reason != Reason::Asked { stop: false } && !shared.job.is_running() => {}
                Err(error) => alert(format_args!("cannot checkpoint: {error:#}; the job runs on")),
            }
            if saved.is_err() && reason == Reason::Terminated {
                shared.terminating.store(false, Relaxed);
                shared.keeper.order(Order::Forward(libc::SIGTERM));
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
                cost = saved.map(|_| began.elapsed()).ok().or(cost).or(Some(Duration::ZERO));
                due = self.record.interval.next(cost).map(|interval| Instant::now() + interval);
            }
        }
    }

    fn save(&mut self, reason: Reason, asker: Option<&Asker>) -> Result<(CheckpointId, Summary)> {
        let (Shared { dir, lease, job, witness, .. }, record) = (&*self.shared, &self.record);
        let warned = &self.warned;
        let (began, created, meter) = (Instant::now(), SystemTime::now(), Meter::default());
        let commit = |writer: ckpt_storage::Writer, Taken { mut image, pause }| {
            ensure!(!lease.is_superseded(), "another ckpt has taken over {}", dir.name.display());
            for process in image.processes.iter_mut().filter(|_| reason == Reason::Terminated) {
                match &mut process.life {
                    Life::Live(live) => live.signals.forget_termination(),
                    Life::Zombie(libc::SIGTERM) => {
                        bail!("the signal has already ended pid {} ({})", process.id, process.name)
                    }
                    Life::Zombie(_) => {}
                }
            }
            let is_new = |path: &&std::path::Path| lock(warned).insert(path.to_path_buf());
            for path in image.unprotected_files().filter(is_new) {
                alert(format_args!(
                    "{} is open for update and too large to store; if the job changes it in place, a restart is refused",
                    path.display()
                ));
            }
            let mut summary =
                Summary::of(&image, created, pause, matches!(reason, Reason::Asked { .. }), record.clone());
            let id = writer.commit(&image.encode()?, |stored_bytes| {
                (summary.stored_bytes, summary.save) = (stored_bytes, began.elapsed());
                minicbor::to_vec(&summary).unwrap_or_default()
            })?;
            Ok((id, summary))
        };
        let progress = Progress::new("saving", began);
        let tick = || {
            let (done, total) = meter.read();
            // Whoever asked shows the progress, perhaps on the same terminal.
            asker.map_or_else(|| progress.update(done, total), |asker| asker.progress(done, total));
        };
        let saved =
            self.checkpointer.take(job, witness, (reason.then(), &meter, &tick), || Ok(dir.store.writer()?), commit)?;
        _ = dir
            .surplus(record.keep)
            .and_then(|surplus| dir.remove(&surplus))
            .inspect_err(|error| alert(format_args!("cannot remove older checkpoints: {error:#}")));
        Ok(saved)
    }

    fn record_ending(&mut self, ending: Ending) -> bool {
        self.record.ending = Some(ending);
        self.shared
            .dir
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
        if status.is_none()
            || ending != Ending::Exited(0) && self.shared.dir.store.ids().is_ok_and(|ids| !ids.is_empty())
        {
            end_descendants();
        }
        self.shared.keeper.order(Order::Leave);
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
        let store = self.shared.dir.outputs()?;
        let earlier = store.ids()?;
        if !earlier.is_empty() {
            store.remove(&earlier)?;
        }
        let writer = store.writer()?;
        let image = self.checkpointer.remains(&self.shared.job, &mut lock(&self.shared.witness), &writer)?;
        Ok(writer.commit(&image.encode()?, |_| Vec::new()).map(drop)?)
    }

    fn clean(&self) -> Result<()> {
        let (dir, clean) = (&self.shared.dir, self.record.clean);
        let mut ids = dir.store.ids()?;
        ids.retain(|id| clean.unwrap_or_else(|| !dir.summary(*id).is_ok_and(|summary| summary.by_hand)));
        if ids.is_empty() { Ok(()) } else { dir.remove(&ids).map(drop) }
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
