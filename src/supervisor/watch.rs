//! What every supervisor does for the processes under its keeper: it hears their notices, relays signals, and waits for
//! their end. These threads only listen, and tell the main thread what they hear.

use super::{new_code, notices, signals};
use crate::control::{Asker, Request};
use crate::ranks::hub::{Hub, spawn};
use crate::ranks::protocol::Order;
use crate::ranks::steps::Steps;
use anyhow::Result;
use ckpt_core::capture::Job;
use ckpt_core::sys::Listener;
use ckpt_core::witness::Witness;
use ckpt_restart::Keeper;
use std::process::ExitStatus;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

/// A job that has just been started or restored.
pub struct Supervised {
    pub job: Job,
    pub keeper: Keeper,
    pub witness: Witness,
}

pub enum Event {
    Terminate,
    /// Nothing if the keeper was killed.
    Ended(Option<ExitStatus>),
    /// No checkpoint can be restarted any more, for this reason.
    Unprotected(String),
    /// These come only to the first supervisor.
    Request(Request, Asker),
    Superseded,
    /// `DIR` has been removed.
    Evicted,
    /// Some rank cannot go on.
    Failed,
    /// These come only to a rank's.
    Order(u64, Order),
    Orphaned,
}

pub struct Watch {
    pub job: Job,
    pub keeper: Keeper,
    pub witness: Mutex<Witness>,
    /// Whether a `SIGTERM` is being answered with a checkpoint.
    pub terminating: AtomicBool,
    pub hub: Arc<Hub>,
    /// Only the first supervisor runs launchers.
    pub steps: Option<Arc<Steps>>,
    pub events: Sender<Event>,
}

impl Watch {
    /// The threads last as long as the process.
    pub fn begin(
        Supervised { job, keeper, witness }: Supervised,
        notices: Listener,
        hub: Arc<Hub>,
        steps: Option<Arc<Steps>>,
        events: Sender<Event>,
    ) -> Result<Arc<Self>> {
        signals::hold_all()?;
        let (witness, terminating) = (Mutex::new(witness), AtomicBool::new(false));
        let watch = Arc::new(Self { job, keeper, witness, terminating, hub, steps, events });
        let ([hooking, hearing, relaying, waiting], (starts, started)) = ([(); 4].map(|()| watch.clone()), channel());
        spawn("starts", move || new_code::follow_starts(started, &hooking))?;
        spawn("notices", move || notices::serve(&notices, &starts, &hearing))?;
        spawn("signals", move || signals::relay(&relaying))?;
        spawn("keeper", move || _ = waiting.events.send(Event::Ended(waiting.keeper.wait())))?;
        Ok(watch)
    }

    pub fn journalled(&self, outcome: Result<()>) {
        _ = outcome.map_err(|error| self.events.send(Event::Unprotected(format!("{error:#}"))));
    }

    /// No checkpoint has come of a `SIGTERM`, so the job gets it.
    pub fn pass_on_termination(&self) {
        self.terminating.store(false, Relaxed);
        self.keeper.order(ckpt_restart::Order::Forward(libc::SIGTERM));
    }
}
