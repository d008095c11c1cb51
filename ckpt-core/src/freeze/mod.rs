//! Stops a job invisibly, with every thread parked in the agent.
//!
//! Threads get there by ptrace ([`traced`]), or by a signal where that is denied ([`signalled`]). From then on there is
//! one way of capturing a process.

mod guest;
mod hook;
mod inject;
mod signalled;
mod traced;
mod tracer;

use crate::agent::{Agent, LEFTOVER};
use crate::arch::interrupted::{Position, Stop};
use crate::arch::registers::{Context, Registers};
use crate::arch::vector::Vector;
use crate::call;
use crate::listener::Listener;
use crate::proc::{self, Area, Fields, Memory};
use crate::remote::{Remote, Seat};
use crate::sys;
use crate::types::{Span, busy};
use anyhow::{Context as _, Result, bail};
use ckpt_abi::settings::Settings;
use nix::unistd::Pid;
use std::collections::{HashMap, HashSet};
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};
use tracer::Tracer;

pub use hook::{hook_next_program, is_go};

/// How long a process may take to stop. One that takes longer is usually waiting for a file server.
const PATIENCE: Duration = Duration::from_secs(5);
const NAMESPACES: [&str; 7] = ["user", "pid", "pid_for_children", "mnt", "net", "ipc", "uts"];
const PF_IO_WORKER: u32 = 0x10;

/// A parked thread, as the program sees it.
pub struct Thread {
    pub tid: Pid,
    pub seat: Seat,
    pub position: Position,
    pub vector: Vector,
    pub mask: u64,
    /// The address, length and signature of its rseq area, if ptrace has told them.
    pub rseq: Option<[u64; 3]>,
    /// Its own FS and GS bases, if it has borrowed others.
    pub bases: Option<[u64; 2]>,
}

/// A process whose threads are all parked. They go on when it is dropped.
pub struct Parked {
    pub pid: Pid,
    pub remote: Remote,
    /// In the order of their ids, the first thread first if it lives.
    pub threads: Vec<Thread>,
    /// Whether a signal had stopped it.
    pub stopped: bool,
    /// What the agent has added for the stop, which is no part of the job.
    pub own_descriptors: Vec<RawFd>,
    pub own_memory: Span,
    /// The same for an MPI guest. Its descriptors are among the agent's.
    pub guest_memory: Vec<Span>,
    guest_threads: Vec<Thread>,
    hold: Hold,
}

enum Hold {
    Traced(traced::Tracees),
    /// Where each thread really is, which for one that holds back a signal is not where the program sees it.
    Signalled(HashMap<Pid, Position>),
}

impl Drop for Parked {
    fn drop(&mut self) {
        self.threads.append(&mut self.guest_threads);
        match &mut self.hold {
            Hold::Traced(tracees) => tracees.release(&self.remote, self.own_memory),
            Hold::Signalled(positions) => signalled::release(&self.remote, &self.threads, positions),
        }
    }
}

pub enum Member {
    Live(Box<Parked>),
    Zombie(Pid),
}

impl Member {
    pub fn pid(&self) -> Pid {
        match self {
            Self::Live(parked) => parked.pid,
            Self::Zombie(pid) => *pid,
        }
    }
}

/// A job that stands still. Parents come before their children.
pub struct Frozen(pub Vec<Member>, #[expect(dead_code, reason = "it is only held")] MutexGuard<'static, ()>);

impl Frozen {
    pub fn live(&self) -> impl Iterator<Item = &Parked> {
        self.0.iter().filter_map(|member| if let Member::Live(parked) = member { Some(&**parked) } else { None })
    }

    /// How many threads were running rather than waiting.
    pub fn busy_threads(&self) -> usize {
        self.live().flat_map(|parked| &parked.threads).filter(|thread| thread.position.call.is_none()).count()
    }

    /// Ends the job without letting it run another instruction.
    pub fn kill(self) {
        for parked in self.live() {
            _ = nix::sys::signal::kill(parked.pid, nix::sys::signal::SIGKILL);
        }
        self.live().for_each(|parked| _ = sys::free_memory(parked.pid));
    }
}

/// Held by whoever is tracing.
static TURN: Mutex<()> = Mutex::new(());

#[derive(Default)]
pub struct Freezer {
    /// The call that each thread was last seen in. After one stop the kernel shows only `restart_syscall`.
    calls: HashMap<Pid, (i64, Registers)>,
}

impl Freezer {
    /// Stops every descendant of `keeper`. Call it on a thread that ends with the checkpoint: that lets go of any
    /// thread that never stopped.
    ///
    /// A parent stops before its children are looked for, so none is missed, and a child of `vfork` runs on until
    /// its parent can stop.
    pub fn freeze(&mut self, keeper: Pid, settings: &Settings) -> Result<Frozen> {
        let turn = crate::lock(&TURN);
        Tracer::get()?.keep_running();
        let earlier = std::mem::take(&mut self.calls);
        let (mut frozen, mut seen) = (Frozen(Vec::new(), turn), HashSet::new());
        let (namespaces, began) = (namespaces(keeper), Instant::now());
        // A process that ends hands its children to an ancestor that has been looked at already, hence the rounds. And a
        // listing can miss a child whose thread is in `exec`, so there are at least two.
        for round in 1.. {
            let known = frozen.0.len();
            let mut waiting: Vec<Pid> =
                [keeper].into_iter().chain(frozen.live().map(|parked| parked.pid)).flat_map(proc::children).collect();
            let mut vanished = false;
            while let Some(pid) = waiting.pop() {
                if !seen.insert(pid) || guest::is_guests(pid) {
                    continue;
                }
                let name = || describe(pid);
                match self.stop(pid, &namespaces, &earlier).with_context(name)? {
                    Some(mut parked) => {
                        hook::own_calls(&mut parked.remote, settings).with_context(name)?;
                        waiting.extend(proc::children(pid));
                        frozen.0.push(Member::Live(Box::new(parked)));
                    }
                    None => match as_zombie(pid).and(as_zombie(pid)) {
                        Some(stat) if stat.ppid != keeper.as_raw() => frozen.0.push(Member::Zombie(pid)),
                        Some(_) => vanished = true,
                        // It is still ending, or it only seemed to, as when one of its threads calls `exec`.
                        None if began.elapsed() < PATIENCE * (1 + frozen.0.len() as u32) => {
                            vanished = seen.remove(&pid)
                        }
                        None => return overdue(pid),
                    },
                }
            }
            if frozen.0.len() == known && !vanished && round > 1 {
                break;
            }
        }
        Ok(frozen)
    }

    /// Gives nothing if the process has no thread that runs the program.
    fn stop(
        &mut self,
        pid: Pid,
        expected: &[Option<std::path::PathBuf>],
        earlier: &traced::Calls,
    ) -> Result<Option<Parked>> {
        let mut pairs = NAMESPACES.iter().zip(namespaces(pid)).zip(expected);
        if let Some(((kind, _), _)) = pairs.find(|((_, own), expected)| own.is_some() && own != *expected) {
            bail!("it is in a {kind} namespace of its own, as in a container; start ckpt-run inside the container");
        }
        let (listener, deadline) = (Listener::new()?, Instant::now() + PATIENCE);
        let mut parked = match traced::park(pid, Tracer::get()?, &listener, deadline, earlier, &mut self.calls) {
            Err(error) if error.is::<traced::Denied>() => signalled::park(pid, &listener, deadline),
            traced => traced,
        };
        if parked.is_err() && !proc::threads(pid).into_iter().any(runs_program) {
            parked = Ok(None);
        }
        let Some(mut parked) = parked? else { return Ok(None) };
        parked.tidy()?;
        guest::set_aside(&mut parked)?;
        Ok(Some(parked))
    }
}

impl Parked {
    /// Its threads are added as they take their seats.
    fn new(pid: Pid, remote: Remote, stopped: bool, hold: Hold) -> Self {
        Self {
            pid,
            remote,
            threads: Vec::new(),
            stopped,
            own_descriptors: Vec::new(),
            own_memory: Span::default(),
            guest_memory: Vec::new(),
            guest_threads: Vec::new(),
            hold,
        }
    }

    /// Removes what the last restart left, and shows each thread that holds back a signal as it was before that.
    fn tidy(&mut self) -> Result<()> {
        let (remote, leftover) = (&self.remote, self.remote.agent.variable(LEFTOVER));
        if let [address @ (1..), length] = remote.memory.get::<[u64; 2]>(leftover)? {
            remote.one(call!(SYS_munmap, address, length))?;
            remote.memory.put(leftover, &[0u64; 2])?;
        }
        self.own_descriptors.push(remote.far_end());
        for thread in &mut self.threads {
            if let Some((socket, context)) = thread.position.holds_signal(&remote.agent) {
                self.own_descriptors.push(socket);
                (thread.position, thread.vector, thread.mask) =
                    from_signal_frame(context, &remote.agent, &remote.memory, thread.tid)?;
                thread.position.refine(remote)?;
            }
        }
        self.threads.sort_by_key(|thread| (thread.tid != self.pid, thread.tid));
        Ok(())
    }
}

fn from_signal_frame(address: u64, agent: &Agent, memory: &Memory, task: Pid) -> Result<(Position, Vector, u64)> {
    let context: Context = memory.get(address)?;
    Ok((Position::read(context.registers, Stop::Signalled, agent, memory, task), context.vector(memory)?, context.mask))
}

fn namespaces(task: Pid) -> Vec<Option<std::path::PathBuf>> {
    NAMESPACES.iter().map(|kind| proc::link(task, &format!("ns/{kind}")).ok()).collect()
}

/// When a thread calls `exec`, its process can look like this for one reading.
fn as_zombie(pid: Pid) -> Option<proc::Stat> {
    proc::stat(pid).ok().filter(|stat| stat.state == 'Z' && stat.num_threads == 1)
}

/// How messages name a process.
pub fn describe(pid: Pid) -> String {
    match proc::stat(pid) {
        Ok(stat) => format!("pid {pid} ({})", stat.comm),
        Err(_) => format!("pid {pid}"),
    }
}

/// False for a thread that has ended, and for one that the kernel runs on behalf of an io_uring.
fn runs_program(task: Pid) -> bool {
    proc::stat_of_thread(task).is_ok_and(|stat| !matches!(stat.state, 'Z' | 'X') && stat.flags & PF_IO_WORKER == 0)
}

/// Whether the dynamic linker has yet to start the preloaded agent.
fn awaits_agent(task: Pid, areas: &[Area]) -> bool {
    let linked = proc::read(task, "auxv").is_ok_and(|vector| proc::auxiliary(&vector, libc::AT_BASE) != Some(0));
    let (environment, marker) =
        (proc::read(task, "environ").unwrap_or_default(), ckpt_abi::settings::MARKER.to_bytes());
    let promised = environment.is_empty() || environment.split(|byte| *byte == 0).any(|entry| entry == marker);
    // The agent is the first library to be mapped, and the first to start.
    linked
        && (areas.iter().any(Agent::maps)
            || promised && !areas.iter().any(|area| area.name.to_string_lossy().contains("/libc.")))
}

fn overdue<T>(task: Pid) -> Result<T> {
    let state = Fields::read(task, "status").ok().and_then(|status| status.get("State").map(str::to_owned));
    busy!(
        "thread {task} did not come to a place where it can be saved within {PATIENCE:?}; its state is {}",
        state.unwrap_or_default()
    )
}
