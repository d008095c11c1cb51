//! Brings threads into the agent with a signal, where ptrace is denied.

use super::{Hold, Parked, Thread, awaits_agent, from_signal_frame, overdue, runs_program};
use crate::agent::Agent;
use crate::arch::interrupted::Position;
use crate::arch::registers::{Context, RSP};
use crate::listener::Listener;
use crate::proc::{self, Fields};
use crate::process::signals;
use crate::remote::{Remote, Seat};
use crate::sys::queue_signal;
use crate::types::{Busy, busy};
use anyhow::{Result, bail};
use ckpt_abi::PARK_SIGNAL;
use nix::unistd::Pid;
use std::collections::{HashMap, HashSet};
use std::mem::offset_of;
use std::time::{Duration, Instant};

const SIGNAL_BIT: u64 = 1 << (PARK_SIGNAL - 1);
const PAUSE: Duration = Duration::from_micros(100);
/// A signal is lost if its thread calls `exec` or is starting up, so it is sent again after this long.
const RESEND: Duration = Duration::from_millis(50);

pub fn park(pid: Pid, listener: &Listener, deadline: Instant) -> Result<Option<Parked>> {
    loop {
        let Some(parked) = gather(pid, listener, deadline)? else { return Ok(None) };
        let straggler = parked.threads.iter().find(|thread| !thread.position.is_settled(&parked.remote.agent));
        parked
            .remote
            .agent
            .linger(&parked.remote.memory, if straggler.is_some() { parked.threads.len() } else { 0 })?;
        match straggler {
            None => return Ok(Some(parked)),
            Some(thread) if Instant::now() > deadline => return overdue(thread.tid),
            Some(_) => drop(parked),
        }
        std::thread::sleep(PAUSE);
    }
}

fn gather(pid: Pid, listener: &Listener, deadline: Instant) -> Result<Option<Parked>> {
    let (mut parked, mut seats) = (None::<Parked>, Vec::new());
    // Each thread, by its id in its own namespace, and when it was last signalled.
    let mut asked: HashMap<i32, (Pid, Option<Instant>)> = HashMap::new();
    loop {
        let seated: HashSet<Pid> = parked.iter().flat_map(|parked| &parked.threads).map(|thread| thread.tid).collect();
        let mut waiting = proc::threads(pid);
        waiting.retain(|task| !seated.contains(task) && runs_program(*task));
        // After an `exec` by another thread, the first thread's id is still listed but is no longer the parked one's.
        if parked.as_ref().is_some_and(|parked| parked.remote.one(crate::call!(SYS_getpid)).is_err()) {
            busy!("it is starting another program");
        }
        let Some(first) = waiting.first().copied() else { return Ok(parked) };
        if Instant::now() > deadline {
            return overdue(first);
        }
        if parked.is_some() || can_park(first)? {
            for task in waiting {
                let Ok(status) = Fields::read(task, "status") else { continue };
                let Ok(inner) = status.number("NSpid") else { continue };
                let (_, sent) = asked.entry(inner).or_insert((task, None));
                let [pending, blocked, caught] =
                    ["SigPnd", "SigBlk", "SigCgt"].map(|key| status.radix(key, 16).unwrap_or(0));
                // One that blocks every signal may be parked already, and would park again as soon as it left.
                let can_take = caught & !pending & SIGNAL_BIT != 0 && blocked.count_zeros() > 2;
                if can_take && sent.is_none_or(|when| when.elapsed() > RESEND) {
                    _ = queue_signal(pid, task, PARK_SIGNAL, listener.token);
                    *sent = Some(Instant::now());
                }
            }
        }
        let Some(parked) = &mut parked else {
            if let Some((socket, _)) = listener.accept(PAUSE).filter(|(_, peer)| peer.pid == pid) {
                // An `exec` by another thread may end the connection; the new program is asked afresh.
                parked = Remote::greet(first, socket, None, Box::new(|| ()))
                    .ok()
                    .map(|remote| Parked::new(pid, remote, false, Hold::Signalled(HashMap::new())));
            }
            continue;
        };
        std::thread::sleep(PAUSE);
        let known = seats.len();
        parked.remote.update_seats(&mut seats).map_err(|error| Busy(format!("{error:#}")))?;
        for seat in &seats[known..] {
            let Some((tid, _)) = asked.get(&seat.tid).copied() else { busy!("a thread has come from an earlier stop") };
            // A thread that has called `exec` since it was signalled is now the first.
            let tid = if proc::inner_id(tid).is_ok_and(|inner| inner == seat.tid) { tid } else { pid };
            seat_thread(parked, tid, *seat).map_err(|error| Busy(format!("{error:#}")))?;
        }
    }
}

fn seat_thread(parked: &mut Parked, tid: Pid, seat: Seat) -> Result<()> {
    let (mut position, vector, mask) =
        from_signal_frame(seat.context, &parked.remote.agent, &parked.remote.memory, tid)?;
    position.refine(&parked.remote)?;
    if let Hold::Signalled(positions) = &mut parked.hold {
        positions.insert(tid, position.clone());
    }
    if parked.threads.is_empty() || tid == parked.pid {
        parked.remote.pid = tid;
    }
    parked.threads.push(Thread { tid, seat, position, vector, mask, rseq: None, bases: None });
    Ok(())
}

/// Without the agent's handler the signal would end the process.
fn can_park(task: Pid) -> Result<bool> {
    let (Ok(stat), Ok(areas)) = (proc::stat(task), proc::areas(task, "maps")) else { return Ok(false) };
    if stat.state == 'T' {
        busy!("it is stopped, and ptrace is denied here");
    }
    let has_agent = areas.iter().any(Agent::maps);
    // While `exec` is under way there is no stack, or no vDSO, yet.
    let whole = areas.iter().any(|area| area.named("[vdso]")) && stat.env_end.is_some_and(|end| end != 0);
    if !has_agent
        && whole
        && !awaits_agent(task, &areas)
        && proc::areas(task, "maps").is_ok_and(|again| again.len() == areas.len())
    {
        bail!("it has not loaded the agent, as a static program cannot, and ptrace is denied here");
    }
    Ok(has_agent)
}

/// Rewrites each thread's signal frame so that its call goes on, and lets the threads leave through them.
pub fn release(remote: &Remote, threads: &[Thread], positions: &mut HashMap<Pid, Position>) {
    let mut woken = signals::Wakeups::of_live_process(remote);
    for thread in threads {
        let Some(position) = positions.get_mut(&thread.tid) else { continue };
        let (context, stack) = (thread.seat.context, position.registers[RSP]);
        if let Ok(woken) = &mut woken {
            let own = Fields::read(thread.tid, "status").and_then(|status| status.radix("SigPnd", 16));
            woken.apply(position, own.unwrap_or(0), thread.mask);
        }
        let frame_is_below = stack.wrapping_sub(context) < 64 << 10;
        let room = frame_is_below.then_some(thread.seat.address + offset_of!(ckpt_abi::Seat, room) as u64);
        let registers = position.resume(&remote.agent, &remote.memory, room);
        _ = remote.memory.put(context + offset_of!(Context, registers) as u64, &registers);
    }
    remote.release();
    remote.wait_until_left();
}
