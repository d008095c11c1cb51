//! Brings threads into the agent, and back, with ptrace.

use super::tracer::{self, Event, Tracer};
use super::{Hold, Parked, Thread, awaits_agent, inject, overdue, runs_program};
use crate::agent::{Agent, RSEQ_OFFSET, SEATS};
use crate::arch::RSEQ_SIGNATURE;
use crate::arch::interrupted::{ERESTARTNOHAND, Position, Stop, as_if_blocked, kernel_restarts, was_cut_short};
use crate::arch::registers::{CODE_SEGMENT, RAX, RIP, RSP, Registers};
use crate::arch::vector::Vector;
use crate::call;
use crate::listener::Listener;
use crate::proc::{self, Fields, Memory};
use crate::remote::Remote;
use crate::types::{PAGE, Span};
use anyhow::{Context, Result, bail, ensure};
use ckpt_abi::arch::SYSCALL;
use ckpt_abi::notice::FILE_CALLS;
use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A following thread only waits and makes calls.
const FOLLOWER_STACK: u64 = 2048;
/// A thread can end, or take another's id by `exec`, without an event.
const RECHECK: Duration = Duration::from_millis(2);

/// This many failures to attach mean that ptrace is denied.
const REFUSALS: u32 = 16;

pub type Calls = HashMap<Pid, (i64, Registers)>;

#[derive(Debug, thiserror::Error)]
#[error("ptrace is denied")]
pub struct Denied;

/// A stopped thread.
struct Tracee {
    /// The registers to go on with.
    user: user_regs_struct,
    /// Its vector state and signal mask, once it has been sent elsewhere.
    saved: Option<(Vec<u8>, u64)>,
    position: Option<Position>,
    rseq: Option<[u64; 3]>,
}

/// The traced threads of a process. Dropping them puts each back as it was, and lets go.
pub struct Tracees {
    pid: Pid,
    tracer: &'static Tracer,
    stopped: BTreeMap<Pid, Tracee>,
    /// Those of `stopped` that run in the agent.
    away: BTreeSet<Pid>,
    by_signal: bool,
    server: Pid,
}

pub fn park(
    pid: Pid,
    tracer: &'static Tracer,
    listener: &Listener,
    deadline: Instant,
    earlier: &Calls,
    calls: &mut Calls,
) -> Result<Option<Parked>> {
    let (stopped, away) = Default::default();
    let mut tracees = Tracees { pid, tracer, stopped, away, by_signal: false, server: pid };
    let Some((agent, memory)) = tracees.settle(deadline, earlier)? else { return Ok(None) };
    let server = tracees.server;
    let followers: Vec<Pid> = tracees.threads().filter(|task| *task != server).collect();
    tracees.send_to_agent(server, &agent, agent.layout.stack, listener.token)?;
    let socket = loop {
        match listener.accept(RECHECK) {
            Some((socket, peer)) if peer.pid == pid => break socket,
            _ if Instant::now() > deadline || !runs_program(server) => return overdue(server),
            _ if proc::read(server, "syscall")?.starts_with(b"34 ") => {
                bail!("it has no descriptor to spare, or may not make a socket")
            }
            _ => tracer.keep_running(),
        }
    };
    let remote = Remote::greet(server, socket, Some(memory), Box::new(|| tracer.keep_running()))?;
    let (stopped, hold) = (tracees.by_signal, Hold::Traced(tracees));
    let mut parked = Parked::new(pid, remote, stopped, hold);
    let Parked { remote, threads, own_memory, hold: Hold::Traced(tracees), .. } = &mut parked else { unreachable!() };

    if !followers.is_empty() {
        let length = (followers.len() as u64 * FOLLOWER_STACK).next_multiple_of(PAGE);
        // A shared mapping never merges with one of the program's.
        let (rights, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        *own_memory = Span::at(remote.one(call!(SYS_mmap, 0, length, rights, kind, -1, 0))?.result as u64, length);
    }
    for (index, task) in (1..).zip(&followers) {
        tracees.send_to_agent(*task, &agent, own_memory.start + index * FOLLOWER_STACK, listener.token)?;
    }
    let mut seats = Vec::new();
    while remote.update_seats(&mut seats).map(|()| seats.len() <= followers.len())? {
        if Instant::now() > deadline + super::PATIENCE {
            return overdue(server);
        }
        tracer.keep_running();
        std::thread::sleep(Duration::from_micros(20));
    }
    for seat in seats {
        let on_own_stack = own_memory.contains(seat.address);
        let tid = if on_own_stack {
            followers[((seat.address - own_memory.start) / FOLLOWER_STACK) as usize]
        } else {
            server
        };
        let tracee = tracees.stopped.get_mut(&tid).context("a thread has gone")?;
        let (Some((xsave, mask)), Some(position)) = (&tracee.saved, &mut tracee.position) else {
            bail!("a thread has gone")
        };
        position.refine(remote)?;
        if let Some(call) = &position.call {
            calls.insert(tid, (call.number, position.registers));
        }
        let rseq = tracee.rseq;
        threads.push(Thread {
            bases: None,
            tid,
            seat,
            position: position.clone(),
            vector: Vector::from_xsave(xsave)?,
            mask: *mask,
            rseq,
        });
    }
    Ok(Some(parked))
}

impl Tracees {
    /// The threads that run the program. Those of an io_uring have no instruction pointer.
    fn threads(&self) -> impl Iterator<Item = Pid> {
        self.stopped.iter().filter(|(_, tracee)| tracee.user.rip != 0).map(|(task, _)| *task)
    }

    /// Stops every thread where it can be saved, and finds or places an agent. Gives nothing if the process has ended.
    fn settle(&mut self, deadline: Instant, earlier: &Calls) -> Result<Option<(Agent, Arc<Memory>)>> {
        let mut moving = BTreeSet::new();
        for round in 1u32.. {
            self.stop_all(moving, deadline)?;
            let Some(first) = self.threads().next() else { return Ok(None) };
            self.server = if self.threads().any(|task| task == self.pid) { self.pid } else { first };
            let (memory, areas) = (Memory::open(self.server)?, proc::areas(self.server, "maps")?);
            ensure!(self.stopped[&self.server].user.cs == CODE_SEGMENT, "it is a 32-bit program");
            let agent = match Agent::find(&memory, &areas) {
                None if awaits_agent(self.server, &areas) && round < 200 => None,
                None => Some(inject::inject(self, self.server, &memory, &areas)?),
                found => found,
            };
            moving = self.threads().collect();
            if let Some(agent) = &agent {
                // The vDSO may be another after a restart.
                let vdso = areas.iter().find(|area| area.named("[vdso]")).map(|area| area.span).unwrap_or_default();
                let rseq_offset: u64 = memory.get(agent.variable(RSEQ_OFFSET))?;
                moving.retain(|task| {
                    let Some(tracee) = self.stopped.get_mut(task) else { return false };
                    let position = tracee.locate(*task, agent, &memory, rseq_offset, earlier);
                    !position.is_settled(agent) || vdso.contains(position.registers[RIP]) && !self.by_signal
                });
            }
            agent.as_ref().map(|agent| agent.linger(&memory, moving.len())).transpose()?;
            let Some(straggler) = moving.first() else { return Ok(agent.map(|agent| (agent, Arc::new(memory)))) };
            if Instant::now() > deadline {
                return overdue(*straggler);
            }
            for task in &moving {
                let Some(mut tracee) = self.stopped.remove(task) else { continue };
                if let Some(agent) = &agent {
                    tracee.hide_stop(*task, agent, &memory);
                }
                // A process that is stopped may leave the agent, which ends with a call, but must run none of the program.
                let proceed = if self.by_signal && agent.is_some() { tracer::proceed_to_call } else { tracer::proceed };
                _ = tracee.put_back(*task).and_then(|()| proceed(*task));
            }
            // One that has been asked twice to stop does so again at once, and asking it now would keep that going.
            let until = Instant::now() + Duration::from_micros(10 * u64::from(round.min(100)));
            while let Some(event) = self.tracer.next(until.saturating_duration_since(Instant::now())) {
                self.take_in(event, &mut moving);
            }
            moving.iter().for_each(|task| _ = tracer::interrupt(*task));
        }
        unreachable!()
    }

    /// Waits for `asked`, and attaches to every other thread, until there is no new one.
    fn stop_all(&mut self, mut asked: BTreeSet<Pid>, deadline: Instant) -> Result<()> {
        let mut refusals = 0;
        loop {
            self.wait_for(&mut asked, deadline)?;
            // A thread that is stopped can still be killed, by a sibling's `exec` or exit. After an `exec`, the first
            // thread's id is that sibling's.
            self.stopped.retain(|task, tracee| match ptrace::getregs(*task) {
                Ok(user) if *task == self.pid && tracee.saved.is_none() => {
                    *tracee = Tracee::new(user);
                    true
                }
                found => found.is_ok(),
            });
            let mut new = proc::threads(self.pid);
            new.retain(|task| !self.stopped.contains_key(task));
            let mut ending = false;
            for task in new {
                match self.tracer.seize(task) {
                    Ok(()) => _ = asked.insert(task),
                    // Only a first thread stays, once it has ended, for as long as the others run.
                    Err(_) if !runs_program(task) => {
                        ending |= task != self.pid
                            && !proc::stat_of_thread(task).is_ok_and(|stat| stat.flags & super::PF_IO_WORKER != 0)
                    }
                    Err(Errno::ESRCH) => ending = true,
                    Err(_) if tracer::interrupt(task).is_ok() => _ = asked.insert(task),
                    Err(_) => match Fields::read(task, "status").and_then(|status| status.number::<i32>("TracerPid")) {
                        // The same error comes from a first thread that another is replacing by `exec`.
                        Ok(0) if self.stopped.is_empty() && asked.is_empty() && refusals >= REFUSALS => {
                            return Err(Denied.into());
                        }
                        Ok(0) | Err(_) => (refusals, ending) = (refusals + 1, true),
                        Ok(debugger) => bail!("pid {debugger} is tracing it"),
                    },
                }
            }
            if asked.is_empty() && !ending {
                return Ok(());
            }
            if Instant::now() > deadline {
                return overdue(self.pid);
            }
        }
    }

    fn wait_for(&mut self, asked: &mut BTreeSet<Pid>, deadline: Instant) -> Result<()> {
        while let Some(first) = asked.first().copied() {
            match self.tracer.next(RECHECK) {
                Some(event) => self.take_in(event, asked),
                None if Instant::now() > deadline => return overdue(first),
                None => asked.retain(|task| {
                    proc::stat_of_thread(*task).is_ok_and(|stat| stat.state != 'Z') && tracer::interrupt(*task).is_ok()
                }),
            }
        }
        Ok(())
    }

    fn take_in(&mut self, (task, event): (Pid, Event), asked: &mut BTreeSet<Pid>) {
        match event {
            Event::Stopped { by_signal } if asked.contains(&task) || self.is_member(task) => {
                // The event may be of a first thread whose id another has taken since, and that one may be running.
                let Ok(user) = ptrace::getregs(task) else { return };
                (self.by_signal, _) = (by_signal, asked.remove(&task));
                if !self.away.remove(&task) {
                    self.stopped.insert(task, Tracee::new(user));
                }
            }
            Event::Gone => _ = asked.remove(&task),
            Event::Stopped { .. } => _ = tracer::proceed(task),
            Event::AtSystemCall | Event::Started => _ = tracer::interrupt(task).and_then(|()| tracer::proceed(task)),
        }
    }

    /// A thread that calls `exec` reports under its process's id.
    fn is_member(&self, task: Pid) -> bool {
        task == self.pid && !self.away.contains(&task)
    }

    /// Gives a thread other registers, with every signal blocked, and remembers what it had.
    pub fn borrow(&mut self, task: Pid, change: impl FnOnce(&mut Registers)) -> Result<()> {
        let tracee = self.stopped.get_mut(&task).context("a thread has gone")?;
        if tracee.saved.is_none() {
            tracee.saved = Some((tracer::xsave(task)?, tracer::mask(task)?));
        }
        let mut registers = Registers::from_ptrace(tracee.user);
        change(&mut registers);
        tracer::set_mask(task, u64::MAX)?;
        ptrace::setregs(task, registers.into_ptrace(tracee.user, None))?;
        self.away.insert(task);
        Ok(())
    }

    /// Lets a borrowed thread make one system call, and stops it again.
    pub fn step_over_call(&mut self, task: Pid, deadline: Instant) -> Result<i64> {
        let mut stops = 0;
        tracer::proceed_to_call(task)?;
        loop {
            match self.tracer.next(RECHECK) {
                Some((own, Event::AtSystemCall)) if own == task && stops == 1 => break,
                Some((own, event)) if own == task => {
                    stops += i32::from(matches!(event, Event::AtSystemCall));
                    tracer::proceed_to_call(task)?;
                }
                Some((other, _)) => _ = tracer::proceed(other),
                None if Instant::now() > deadline => return overdue(task),
                None => {}
            }
        }
        let result = ptrace::getregs(task)?.rax as i64;
        // Only from this kind of stop does the kernel restart the program's own call.
        tracer::interrupt(task).and_then(|()| tracer::proceed(task))?;
        self.wait_for(&mut BTreeSet::from([task]), deadline)?;
        Ok(result)
    }

    fn send_to_agent(&mut self, task: Pid, agent: &Agent, stack: u64, token: u64) -> Result<()> {
        self.borrow(task, |registers| {
            registers.set_arguments(&[token, 0]);
            (registers[RIP], registers[RSP]) = (agent.layout.enter, stack);
        })?;
        Ok(tracer::proceed(task)?)
    }

    fn recall(&mut self, mut tasks: BTreeSet<Pid>) {
        tasks.retain(|task| tracer::interrupt(*task).is_ok());
        _ = self.wait_for(&mut tasks, Instant::now() + Duration::from_secs(3600));
    }

    /// Takes the threads out of the agent. They run when this is dropped.
    pub fn release(&mut self, remote: &Remote, stacks: Span) {
        self.recall(self.away.iter().copied().filter(|task| *task != self.server).collect());
        // The followers' seats go with their stacks, so the serving thread must not look for them.
        let mut seats = Vec::new();
        if stacks.length() > 0 && remote.update_seats(&mut seats).is_ok() {
            _ = seats.first().map(|server| remote.memory.put(remote.agent.variable(SEATS), &server.address));
            _ = remote.one(call!(SYS_munmap, stacks.start, stacks.length()));
        }
        remote.release();
        remote.wait_until_left();
        self.stopped.iter_mut().for_each(|(task, tracee)| tracee.hide_stop(*task, &remote.agent, &remote.memory));
    }
}

impl Drop for Tracees {
    fn drop(&mut self) {
        self.recall(self.away.clone());
        for (task, tracee) in &mut self.stopped {
            _ = tracee.put_back(*task);
        }
        self.stopped.keys().for_each(|task| _ = tracer::detach(*task));
    }
}

impl Tracee {
    fn new(user: user_regs_struct) -> Self {
        Self { user, saved: None, position: None, rseq: None }
    }

    fn locate(&mut self, task: Pid, agent: &Agent, memory: &Memory, rseq_offset: u64, earlier: &Calls) -> &Position {
        self.position.get_or_insert_with(|| {
            let glibc =
                (rseq_offset != 0).then(|| [self.user.fs_base.wrapping_add(rseq_offset), 32, RSEQ_SIGNATURE.into()]);
            self.rseq = tracer::rseq(task);
            if let Some(abort) = self.rseq.or(glibc).and_then(|[area, ..]| rseq_abort(memory, area, self.user.rip)) {
                self.user.rip = abort;
            }
            let registers = Registers::from_ptrace(self.user);
            let same_call = |seen: &Registers| {
                (seen[RIP], seen[RSP], seen.arguments()) == (registers[RIP], registers[RSP], registers.arguments())
            };
            let number = match (self.user.orig_rax as i64, earlier.get(&task)) {
                (libc::SYS_restart_syscall, Some((number, seen))) if same_call(seen) => *number,
                (number, _) => number,
            };
            Position::read(registers, Stop::Traced { number }, agent, memory, task)
        })
    }

    fn hide_stop(&mut self, task: Pid, agent: &Agent, memory: &Memory) {
        let (registers, number) = (Registers::from_ptrace(self.user), self.user.orig_rax as i64);
        // The kernel would make the call again without its hook, and a new segment of the journal would lack it. A signal
        // that has come meanwhile must still interrupt it.
        let needs_hook = || {
            let is_hooked = agent.site(registers[RIP]).or(agent.site(registers[RIP] - SYSCALL.len() as u64)).is_some();
            let is_quiet =
                |status: Fields| ["SigPnd", "ShdPnd"].iter().all(|set| status.radix(set, 16).is_ok_and(|set| set == 0));
            FILE_CALLS.contains(&number) && is_hooked && Fields::read(task, "status").is_ok_and(is_quiet)
        };
        if let Some(position) = self.position.take().filter(|_| !kernel_restarts(&registers, number) || needs_hook()) {
            let mut registers = position.resume(agent, memory, None);
            let call = position.call.and_then(|_| as_if_blocked(&mut registers, memory));
            self.user = registers.into_ptrace(self.user, call);
        }
    }

    fn put_back(&mut self, task: Pid) -> nix::Result<()> {
        let mut registers = Registers::from_ptrace(self.user);
        if was_cut_short(&registers, self.user.orig_rax as i64) {
            registers[RAX] = ERESTARTNOHAND as u64;
        }
        if let Some((xsave, mask)) = &mut self.saved {
            tracer::set_xsave(task, xsave)?;
            tracer::set_mask(task, *mask)?;
        }
        ptrace::setregs(task, registers.into_ptrace(self.user, Some(self.user.orig_rax as i64)))
    }
}

/// Where a thread goes if it is inside a restartable sequence. The kernel would send it there, but forgets the
/// sequence when the thread runs the agent.
fn rseq_abort(memory: &Memory, area: u64, rip: u64) -> Option<u64> {
    let sequence: u64 = memory.get(Some(area).filter(|area| *area != 0)? + 8).ok().filter(|sequence| *sequence != 0)?;
    let [_, start, length, abort]: [u64; 4] = memory.get(sequence).ok()?;
    (rip.wrapping_sub(start) < length).then_some(abort)
}
