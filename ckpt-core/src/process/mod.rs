//! One process of the job.

mod attributes;
mod numa;
mod semaphores;
pub mod signals;
pub mod threads;
mod timers;

use crate::agent::INHERITS_PRIORITY;
use crate::capture::Capture;
use crate::descriptors::{Descriptors, Rings};
use crate::freeze::{Parked, is_go};
use crate::memory::AddressSpace;
use crate::proc::{self, Fields, Stat};
use crate::remote::room;
use crate::types::{TaskId, busy};
use crate::{call, own_calls, sys};
use anyhow::{Context, Result, bail, ensure};
use minicbor::{Decode, Encode};
use nix::unistd::Pid;

pub use attributes::Attributes;
pub use numa::Policies;
pub use semaphores::Adjustments;
pub use signals::Signals;
pub use threads::Thread;
pub use timers::Timers;

#[derive(Debug, Encode, Decode)]
pub struct Process {
    #[n(0)]
    pub id: TaskId,
    #[n(1)]
    pub parent: TaskId,
    /// Nothing for the group that the job was started in.
    #[n(2)]
    pub group: Option<TaskId>,
    #[n(3)]
    pub session: Option<TaskId>,
    #[n(4)]
    pub name: String,
    #[n(5)]
    pub life: Life,
}

#[derive(Debug, Encode, Decode)]
pub enum Life {
    #[n(0)]
    Live(#[n(0)] Box<Live>),
    /// It has ended with this status, which its parent has yet to collect.
    #[n(1)]
    Zombie(#[n(0)] i32),
}

#[derive(Debug, Encode, Decode)]
pub struct Live {
    #[n(0)]
    pub memory: AddressSpace,
    /// The first thread comes first, unless it has exited.
    #[n(1)]
    pub threads: Vec<Thread>,
    #[n(2)]
    pub descriptors: Descriptors,
    #[n(3)]
    pub rings: Rings,
    #[n(4)]
    pub signals: Signals,
    #[n(5)]
    pub timers: Timers,
    #[n(6)]
    pub attributes: Attributes,
    /// Whether a signal had stopped it.
    #[n(7)]
    pub stopped: bool,
    /// Whether its ids and clocks can be translated by the agent. Those of a static or Go program cannot.
    #[n(8)]
    pub hooked: bool,
    /// The stopped children whose stops it has yet to wait for.
    #[n(9)]
    pub unheard_stops: Vec<TaskId>,
    /// Whether it has priority-inheriting mutexes.
    #[n(10)]
    pub inherits_priority: bool,
    #[cbor(n(11), default)]
    pub adjustments: Adjustments,
    #[cbor(n(12), default)]
    pub numa: Policies,
}

impl Process {
    pub fn live(&self) -> Option<&Live> {
        if let Life::Live(live) = &self.life { Some(live) } else { None }
    }

    fn placed(pid: Pid, stat: &Stat, life: Life, keeper: &Fields, capture: &Capture) -> Result<Self> {
        ensure!(stat.exit_signal == Some(libc::SIGCHLD), "it was made by `clone`, and does not end with SIGCHLD");
        let status = Fields::read(pid, "status")?;
        let own = |key| -> Result<_> {
            Ok((status.get(key) != keeper.get(key)).then_some(capture.job.known(status.number(key)?)))
        };
        let Some(parent) = capture.tasks.get(&Pid::from_raw(stat.ppid)) else { busy!("its parent has just ended") };
        Ok(Self {
            id: capture.tasks[&pid],
            parent: *parent,
            group: own("NSpgid")?,
            session: own("NSsid")?,
            name: stat.comm.clone(),
            life,
        })
    }

    pub fn capture_zombie(pid: Pid, keeper: &Fields, capture: &Capture) -> Result<Self> {
        let stat = proc::stat(pid)?;
        Self::placed(
            pid,
            &stat,
            Life::Zombie(stat.exit_code.context("the kernel does not tell its status")?),
            keeper,
            capture,
        )
    }

    pub fn capture(
        parked: &Parked,
        mut descriptors: Descriptors,
        stopped_processes: &[Pid],
        keeper: &Fields,
        capture: &mut Capture,
    ) -> Result<Self> {
        let (pid, task) = (parked.pid, parked.remote.pid);
        let (stat, status, mut areas) = (proc::stat(task)?, Fields::read(task, "status")?, proc::areas(task, "smaps")?);
        areas.retain(|area| !parked.guest_memory.iter().any(|guest| guest.contains(area.span.start)));
        let parent = Pid::from_raw(stat.ppid);
        if [sys::KCMP_VM, sys::KCMP_FILES, sys::KCMP_FS]
            .into_iter()
            .any(|kind| sys::differ([task, parent], kind) == Some(false))
        {
            bail!("it was made by `clone`, and shares memory or descriptors with its parent");
        }
        let attributes = Attributes::capture(parked, &status, keeper, capture.job)?;
        let mut threads = Thread::capture_all(parked, capture.job)?;
        // Timers run on while the job stands still. One that fires in between would be saved as both armed and fired.
        let (timers, signals) = loop {
            let timers = Timers::capture(parked, capture)?;
            let signals = Signals::capture(parked, &mut threads)?;
            if !timers.one_has_fired(&parked.remote)? {
                break (timers, signals);
            }
        };
        descriptors.name_owners(capture.job);
        let rings = Rings::capture(parked, &descriptors, &areas)?;
        let memory = AddressSpace::capture(parked, &areas, &stat, capture)?;
        let (stopped, hooked) = (parked.stopped, parked.remote.agent.clock_gettime != 0 && !is_go(&parked.remote)?);
        let mut unheard_stops = Vec::new();
        for child in stopped_processes {
            let (inner, flags) = (proc::inner_id(*child)?, libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT);
            let news = parked.remote.one(call!(SYS_waitid, libc::P_PID, inner, room(128), flags, 0).may_fail())?;
            unheard_stops.extend((news.get::<i32>() != 0).then(|| capture.tasks[child]));
        }
        let inherits_priority = parked.remote.memory.get::<u64>(parked.remote.agent.variable(INHERITS_PRIORITY))? != 0;
        if own_calls::has_some(&parked.remote.agent) {
            capture.witness.found_own_calls();
        }
        let live = Live {
            memory,
            threads,
            descriptors,
            rings,
            signals,
            timers,
            attributes,
            stopped,
            hooked,
            unheard_stops,
            inherits_priority,
            adjustments: Adjustments::capture(&parked.remote, parent, capture)?,
            numa: Policies::capture(parked, &areas, capture.job)?,
        };
        Self::placed(
            pid,
            &if task == pid { stat } else { proc::stat(pid)? },
            Life::Live(Box::new(live)),
            keeper,
            capture,
        )
    }
}
