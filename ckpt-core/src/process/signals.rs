//! Signal actions, and signals that have yet to be delivered.

use super::Thread;
use crate::arch::interrupted::Position;
use crate::call;
use crate::freeze::Parked;
use crate::proc::Fields;
use crate::remote::{Call, Remote, Reply, Seat, data, room};
use crate::types::Bytes;
use anyhow::Result;
use ckpt_abi::PARK_SIGNAL;
use libc::*;
use minicbor::{Decode, Encode};
use nix::unistd::Pid;

const INFO_BYTES: usize = 128;

/// The kernel's `sigaction`: handler, flags, restorer and mask.
type Action = [u64; 4];

#[derive(Debug, Encode, Decode)]
pub struct Signals {
    /// One for each of [`catchable`].
    #[n(0)]
    actions: Vec<Action>,
    /// Signals that wait for any thread, as `siginfo_t`s.
    #[n(1)]
    pending: Vec<Bytes>,
}

fn catchable() -> impl Iterator<Item = i32> {
    (1..=64).filter(|signal| ![SIGKILL, SIGSTOP].contains(signal))
}

const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

fn number(info: &Bytes) -> i32 {
    info.first().copied().unwrap_or(1).into()
}

fn set_of(pending: &[Bytes]) -> u64 {
    pending.iter().fold(0, |set, info| set | bit(number(info)))
}

fn actions(remote: &Remote) -> Result<Vec<Action>> {
    Ok(remote
        .run(catchable().map(|signal| call!(SYS_rt_sigaction, signal, 0, room(32), 8)))?
        .iter()
        .map(Reply::get)
        .collect())
}

/// Queues a signal again. The kernel lets a thread give any details only to a signal that it addresses to itself.
fn queue(info: &Bytes, seat: Seat, process: Option<i32>) -> Call {
    let (signal, info) = (number(info), data(info.as_slice()));
    match process {
        Some(process) => call!(SYS_rt_tgsigqueueinfo, process, seat.tid, signal, info).on(seat),
        None => call!(SYS_rt_sigqueueinfo, seat.tid, signal, info).on(seat),
    }
}

/// Takes the signals that `key` of the thread's status lists, which is the only way to learn their details.
/// The kernel hands out a thread's own signals before its process's.
fn take(remote: &Remote, task: Pid, seat: Seat, key: &str, taken: &mut Vec<Bytes>) -> Result<()> {
    // A timer can send signals as fast as they are taken, so each number is emptied once.
    let mut emptied = bit(SIGKILL) | bit(SIGSTOP) | bit(PARK_SIGNAL);
    loop {
        let Some(signal) = catchable().find({
            let waiting = Fields::read(task, "status")?.radix(key, 16)? & !emptied;
            move |signal| waiting & bit(*signal) != 0
        }) else {
            return Ok(());
        };
        let reply = remote.one(
            call!(SYS_rt_sigtimedwait, data(&bit(signal)), room(INFO_BYTES), data(&[0u64; 2]), 8).on(seat).may_fail(),
        )?;
        if signal < 32
            || reply.ok().is_none()
            || reply.get::<[i32; 3]>()[2] == SI_TIMER && taken.iter().any(|info| info[..20] == reply.data[..20])
        {
            emptied |= bit(signal);
        }
        taken.extend(reply.ok().map(|_| reply.data.into()));
    }
}

impl Signals {
    pub fn capture(parked: &Parked, threads: &mut [Thread]) -> Result<Self> {
        let (remote, mut pending) = (&parked.remote, Vec::new());
        let waiting =
            remote.run(parked.threads.iter().map(|thread| call!(SYS_rt_sigpending, room(8), 8).on(thread.seat)))?;
        threads.iter_mut().for_each(|thread| thread.pending.clear());
        if waiting.iter().any(|set| set.get::<u64>() & !bit(PARK_SIGNAL) != 0) {
            let (first, process) = (&parked.threads[0], Fields::read(parked.pid, "status")?.number("NStgid")?);
            let mut own =
                parked.threads.iter().zip(&mut *threads).zip(&waiting).filter(|(_, set)| set.get::<u64>() != 0);
            let taken = own
                .try_for_each(|((parked, thread), _)| {
                    take(remote, parked.tid, parked.seat, "SigPnd", &mut thread.pending)
                })
                .and_then(|()| take(remote, first.tid, first.seat, "ShdPnd", &mut pending));
            let own =
                parked.threads.iter().zip(&*threads).flat_map(|(parked, thread)| {
                    thread.pending.iter().map(|info| queue(info, parked.seat, Some(process)))
                });
            remote.run(own.chain(pending.iter().map(|info| queue(info, first.seat, None))).map(Call::may_fail))?;
            taken?;
        }
        Ok(Self { actions: actions(remote)?, pending })
    }

    /// Leaves out a signal that was sent to the whole job, and has been answered with this checkpoint.
    pub fn forget(&mut self, signal: i32) {
        self.pending.retain(|info| number(info) != signal);
    }

    /// Also drops the `SIGCHLD` that rebuilding the process tree has caused.
    pub fn action_calls(&self) -> impl Iterator<Item = Call> {
        let actions =
            catchable().zip(&self.actions).map(|(signal, action)| call!(SYS_rt_sigaction, signal, data(action), 0, 8));
        actions.chain([call!(SYS_rt_sigtimedwait, data(&bit(SIGCHLD)), 0, data(&[0u64; 2]), 8).may_fail()])
    }

    /// `process` is its id in its own namespace. `real` turns a sender's id into one there.
    pub fn pending_calls(&self, threads: &[(&Thread, Seat)], process: i32, real: impl Fn(i32) -> i32) -> Vec<Call> {
        let translated = |info: &Bytes| {
            let mut info = info.clone();
            let words = info.0.as_chunks_mut().0;
            let [signal, _, code, _, sender] = std::array::from_fn(|index| i32::from_ne_bytes(words[index]));
            if matches!(code, SI_USER | SI_TKILL) || signal == SIGCHLD && code > 0 {
                words[4] = real(sender).to_ne_bytes();
            }
            info
        };
        let own = threads.iter().flat_map(|(thread, seat)| {
            thread.pending.iter().map(|info| queue(&translated(info), *seat, Some(process)))
        });
        own.chain(self.pending.iter().map(|info| queue(&translated(info), threads[0].1, None))).collect()
    }

    pub fn wakeups(&self) -> Wakeups {
        Wakeups { actions: self.actions.clone(), shared: set_of(&self.pending) }
    }
}

/// Lets a signal that came during a stop interrupt the call that a thread was in. A thread that leaves the agent
/// through a signal frame would take the signal first and then sleep through it.
pub struct Wakeups {
    actions: Vec<Action>,
    shared: u64,
}

impl Wakeups {
    pub fn of_live_process(remote: &Remote) -> Result<Self> {
        Ok(Self { actions: actions(remote)?, shared: Fields::read(remote.pid, "status")?.radix("ShdPnd", 16)? })
    }

    pub fn apply_to_saved(&mut self, thread: &Thread) -> Position {
        let mut position = thread.position.clone();
        self.apply(&mut position, set_of(&thread.pending), thread.mask);
        position
    }

    /// Threads are offered the process's signals in order, as the kernel offers them.
    pub fn apply(&mut self, position: &mut Position, own: u64, mask: u64) {
        let due = (own | self.shared) & !mask & !bit(PARK_SIGNAL);
        self.shared &= mask;
        let restarts = position.call.as_ref().is_some_and(|call| call.restarts);
        let interrupts = |(signal, [handler, flags, ..]): (i32, &Action)| {
            due & bit(signal) != 0 && *handler > SIG_IGN as u64 && !(restarts && flags & SA_RESTART as u64 != 0)
        };
        if catchable().zip(&self.actions).any(interrupts) {
            position.interrupt();
        }
    }
}
