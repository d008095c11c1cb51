//! What every supervisor does for the processes under its keeper: it hears their notices, relays signals, and waits for
//! their end. These threads only listen, and tell the main thread what they hear.

use super::calls::Calls;
use super::health::Health;
use super::pulse::Sample;
use super::{new_code, notices, signals};
use crate::control::{Asker, Request};
use crate::job::StepId;
use crate::ranks::hub::{Hub, spawn};
use crate::ranks::protocol::{Order, Plan};
use crate::ranks::steps::Steps;
use anyhow::Result;
use ckpt_core::capture::Job;
use ckpt_core::image::Image;
use ckpt_core::listener::Listener;
use ckpt_core::lock;
use ckpt_core::witness::Witness;
use ckpt_policy::scheduler::Outlook;
use ckpt_restart::Keeper;
use std::process::ExitStatus;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// A job that has just been started or restored.
pub struct Supervised {
    pub job: Job,
    pub keeper: Keeper,
    pub witness: Witness,
}

pub enum Event {
    /// `SIGTERM`, or the scheduler's warning.
    Terminate,
    /// Nothing if the keeper was killed.
    Ended(Option<ExitStatus>),
    /// No checkpoint can be restarted any more, for this reason.
    Unprotected(String),
    /// A program waits in `ckpt_checkpoint`: in this step, or with 0 under this supervisor.
    Called(StepId),
    /// These come only to the first supervisor.
    Request(Request, Asker),
    Superseded,
    /// `DIR` has been removed.
    Evicted,
    /// Some rank cannot go on.
    Failed,
    RankSignalled,
    /// A rank has died, or a node has fallen silent or answers again.
    Casualty,
    Outlook(Outlook),
    /// These come only to a rank's.
    Order(u64, Order),
    Orphaned,
}

pub struct Watch {
    pub job: Job,
    pub keeper: Keeper,
    pub witness: Mutex<Witness>,
    /// The signal that may be answered with a checkpoint, or 0. `SIGTERM` is the higher, and displaces a warning.
    pub terminating: AtomicI32,
    pub hub: Arc<Hub>,
    /// Only the first supervisor runs launchers.
    pub steps: Option<Arc<Steps>>,
    pub events: Sender<Event>,
    pub calls: Calls,
    pub health: Health,
    pub(super) sample: Mutex<Option<Sample>>,
    /// The last signal that has been passed on to the job.
    pub relayed: Mutex<Option<(i32, Instant)>>,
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
        let (witness, terminating) = (Mutex::new(witness), AtomicI32::new(0));
        let (health, (calls, sample, relayed)) = (Health::new(steps.is_none()), Default::default());
        let watch =
            Arc::new(Self { job, keeper, witness, terminating, hub, steps, events, calls, health, sample, relayed });
        let ([hooking, hearing, relaying, waiting], (starts, started)) = ([(); 4].map(|()| watch.clone()), channel());
        spawn("starts", move || new_code::follow_starts(started, &hooking))?;
        spawn("notices", move || notices::serve(&notices, &starts, &hearing))?;
        spawn("signals", move || signals::relay(&relaying))?;
        for relay in watch.job.relays().map(|(_, relay)| relay.clone()) {
            spawn("output", move || relay.run())?;
        }
        spawn("keeper", move || {
            let status = waiting.keeper.wait();
            waiting.job.relays().for_each(|(_, relay)| relay.flush());
            _ = waiting.events.send(Event::Ended(status));
        })?;
        Ok(watch)
    }

    pub fn journalled(&self, outcome: Result<()>) {
        _ = outcome.map_err(|error| self.events.send(Event::Unprotected(format!("{error:#}"))));
    }

    pub fn is_terminating(&self) -> bool {
        self.terminating.load(Relaxed) != 0
    }

    /// Makes the image of a checkpoint that began then fit to be committed, or refuses it.
    pub fn approve(&self, image: &mut Image, plan: Plan, began: Instant) -> Result<()> {
        self.check_unharmed(began)?;
        self.forget_termination(image, plan)
    }

    /// The restarted job is not to get the signal that has ended this run of it.
    fn forget_termination(&self, image: &mut Image, plan: Plan) -> Result<()> {
        let signals =
            [libc::SIGTERM, self.job.preload.settings.warning as i32].into_iter().filter(|signal| *signal != 0);
        signals
            .filter(|_| plan.answers_sigterm || self.is_terminating())
            .try_for_each(|signal| image.forget_termination(signal))
    }

    /// No checkpoint has come of the signal, so the job gets it.
    pub fn pass_on_termination(&self) {
        let signal = self.terminating.swap(0, Relaxed);
        _ = (signal != 0).then(|| self.forward(signal));
    }

    pub fn forward(&self, signal: i32) {
        if ![libc::SIGWINCH, libc::SIGCONT, libc::SIGTSTP, libc::SIGURG].contains(&signal) {
            *lock(&self.relayed) = Some((signal, Instant::now()));
        }
        self.keeper.order(ckpt_restart::Order::Forward(signal));
    }
}

/// For a job whose working processes have come back stopped.
pub fn invite_debugger(job: &Job) {
    let leaves = ckpt_core::proc::descendants(job.keeper)
        .into_iter()
        .filter(|process| ckpt_core::proc::children(*process).is_empty());
    for process in leaves {
        let (name, host) = (ckpt_core::freeze::describe(process), crate::job::owner::host());
        crate::output::alert(format_args!(
            "{name} on {host} is stopped; run `gdb -p {process}`, or `kill -CONT {process}`"
        ));
    }
}
