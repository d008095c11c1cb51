//! Hides a stop from a thread that was in a system call.
//!
//! The kernel restarts most calls by itself, but not in a restored process, and some calls come back early whatever
//! happens: with `EINTR`, or with part of their data. [`Position::read`] works out what the program asked for, and
//! [`Position::resume`] makes the rest of that happen, through the agent's `finish` routine if it needs other arguments.

use super::registers::{R8, RAX, RBX, RCX, RIP, RSP, Registers};
use crate::agent::Agent;
use crate::proc::{self, Memory};
use crate::remote::{Remote, data, room};
use crate::{call, sys};
use anyhow::{Context, Result};
use ckpt_abi::arch::{Finish, NUMBER_REACH, RETRY, SYSCALL, call_site};
use libc::*;
use minicbor::{Decode, Encode};
use nix::unistd::Pid;
use std::path::Path;
use zerocopy::IntoBytes;

const ERESTARTSYS: i64 = -512;
const ERESTARTNOINTR: i64 = -513;
pub const ERESTARTNOHAND: i64 = -514;
const ERESTART_RESTARTBLOCK: i64 = -516;
const INTERRUPTED: i64 = -EINTR as i64;
const SYSCALL_BYTES: u64 = SYSCALL.len() as u64;
const RED_ZONE: u64 = 128;
const SECOND: u64 = 1_000_000_000;
/// The most pieces of a vectored transfer that are carried on with; any more make it end short, as it may.
const MOST_PIECES: usize = 24;

/// Where a thread is, as the program sees it.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Position {
    /// If there is a call, these are as it left them: past the instruction, with the program's own arguments.
    #[n(0)]
    pub registers: Registers,
    #[n(1)]
    pub call: Option<Unfinished>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Unfinished {
    #[n(0)]
    pub number: i64,
    /// Bytes already transferred.
    #[n(1)]
    pub done: u64,
    /// Nanoseconds until it times out. Where the kernel does not tell, the count starts at the first stop.
    #[n(2)]
    remaining: Option<u64>,
    /// Whether `SA_RESTART` applies to it.
    #[n(3)]
    pub restarts: bool,
    /// When `remaining` runs out on this host, if it was counted here.
    #[cbor(skip)]
    deadline: Option<u64>,
}

/// How a thread was stopped.
#[derive(Clone, Copy)]
pub enum Stop {
    /// By ptrace, which tells the number of the call. After an earlier stop it may tell only `restart_syscall`.
    Traced { number: i64 },
    /// By a signal, whose frame does not.
    Signalled,
}

#[derive(Clone, Copy)]
enum Timeout {
    Milliseconds(usize),
    Timespec(usize),
    /// A relative sleep, with the argument at which the kernel reports what is left.
    Sleep(usize, usize),
    /// The socket option that holds it.
    Socket(i32),
}

#[derive(Clone, Copy)]
enum Transfer {
    /// The argument that points to the bytes; the next is their count.
    Flat(usize),
    Vectored,
    Message,
}

#[allow(non_upper_case_globals)]
fn timeout(number: i64, args: &[u64; 6]) -> Option<Timeout> {
    Some(match number {
        SYS_nanosleep => Timeout::Sleep(0, 1),
        SYS_clock_nanosleep if args[1] as i32 & TIMER_ABSTIME == 0 => Timeout::Sleep(2, 3),
        SYS_poll => Timeout::Milliseconds(2),
        SYS_epoll_wait | SYS_epoll_pwait => Timeout::Milliseconds(3),
        SYS_rt_sigtimedwait => Timeout::Timespec(2),
        SYS_epoll_pwait2 | SYS_semtimedop => Timeout::Timespec(3),
        SYS_futex if args[1] as i32 & !FUTEX_PRIVATE_FLAG == FUTEX_WAIT => Timeout::Timespec(3),
        SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg | SYS_accept | SYS_accept4 => {
            Timeout::Socket(SO_RCVTIMEO)
        }
        SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_connect => Timeout::Socket(SO_SNDTIMEO),
        _ => return None,
    })
}

/// Whether `EINTR` from this call means that it has done nothing and can be made again.
#[allow(non_upper_case_globals)]
fn can_repeat(number: i64, args: &[u64; 6]) -> bool {
    timeout(number, args).is_some()
        || matches!(
            number,
            SYS_clock_nanosleep
                | SYS_futex
                | SYS_select
                | SYS_pselect6
                | SYS_ppoll
                | SYS_pause
                | SYS_rt_sigsuspend
                | SYS_semop
                | SYS_msgrcv
                | SYS_msgsnd
                | SYS_io_uring_enter
                | SYS_sendfile
                | SYS_splice
        )
}

/// The shape of a call that moves all its bytes unless it is interrupted.
#[allow(non_upper_case_globals)]
fn transfer(number: i64, args: &[u64; 6]) -> Option<Transfer> {
    let waits_for_all = |flags: u64| flags as i32 & (MSG_WAITALL | MSG_PEEK | MSG_DONTWAIT) == MSG_WAITALL;
    Some(match number {
        SYS_write | SYS_sendto | SYS_read => Transfer::Flat(1),
        SYS_recvfrom if waits_for_all(args[3]) => Transfer::Flat(1),
        SYS_getrandom => Transfer::Flat(0),
        SYS_writev => Transfer::Vectored,
        SYS_sendmsg => Transfer::Message,
        SYS_recvmsg if waits_for_all(args[2]) => Transfer::Message,
        _ => return None,
    })
}

impl Transfer {
    /// The address and length of each piece that is left after `done` bytes.
    fn rest(self, args: &[u64; 6], mut done: u64, memory: &Memory) -> Result<Vec<[u64; 2]>> {
        let listed =
            |[list, count]: [u64; 2]| (0..count.min(1024)).map(move |index| memory.get(list + 16 * index)).collect();
        let mut pieces: Vec<[u64; 2]> = match self {
            Self::Flat(first) => Ok(vec![[args[first], args[first + 1]]]),
            Self::Vectored => listed([args[1], args[2]]),
            Self::Message => listed(memory.get(args[1] + 16)?),
        }?;
        pieces.retain_mut(|[address, length]| {
            let used = done.min(*length);
            (*address, *length, done) = (*address + used, *length - used, done - used);
            *length > 0
        });
        Ok(pieces)
    }
}

/// The number of the call that a thread has just made, where nothing else tells it.
fn number_from_code(registers: &Registers, agent: &Agent, memory: &Memory) -> Option<i64> {
    let instruction = registers[RIP] - SYSCALL_BYTES;
    match agent.site(instruction).map(|site| site.number_offset().ok_or(site.call())) {
        _ if instruction == agent.layout.pass => Some(registers[RBX] as i64),
        Some(Ok(offset)) => memory.get(registers[RSP].wrapping_add_signed(offset)).ok(),
        Some(Err(number)) => number,
        None => {
            let code: [u8; NUMBER_REACH] = memory.get(registers[RIP].checked_sub(NUMBER_REACH as u64)?).ok()?;
            // `read` is call 0, for which compilers write `xor eax, eax`.
            let reads = code.ends_with(&[0x31, 0xc0, SYSCALL[0], SYSCALL[1]]).then_some(SYS_read);
            // A loop may keep the number in a register, as that of `sem_clockwait` does in glibc 2.31.
            let [_, operation, .., mask] = registers.arguments();
            let waits = operation as i32 & FUTEX_CMD_MASK == FUTEX_WAIT_BITSET && mask as i32 == FUTEX_BITSET_MATCH_ANY;
            reads.or_else(|| call_site(&code).map(|(_, number)| number.into())).or(waits.then_some(SYS_futex))
        }
    }
}

/// Whether the kernel will restart the call that a traced thread is in, or has set that up already, if its registers are left alone.
pub fn kernel_restarts(registers: &Registers, number: i64) -> bool {
    let code = registers[RAX] as i64;
    registers[RCX] == registers[RIP] + SYSCALL_BYTES
        || number >= 0 && matches!(code, ERESTARTSYS | ERESTARTNOINTR | ERESTARTNOHAND | ERESTART_RESTARTBLOCK)
}

/// Whether a call's result may be the stop's doing, and nothing is known of the process but its registers.
pub fn was_cut_short(registers: &Registers, number: i64) -> bool {
    registers[RAX] as i64 == INTERRUPTED && can_repeat(number, &registers.arguments())
}

impl Position {
    pub fn read(mut registers: Registers, stop: Stop, agent: &Agent, memory: &Memory, task: Pid) -> Self {
        let at_instruction = memory.get::<[u8; 2]>(registers[RIP]).is_ok_and(|code| code == SYSCALL);
        // `syscall` leaves its return address in rcx, which tells a thread in a call from one that is merely near it.
        let rewound = at_instruction && registers[RCX] == registers[RIP] + SYSCALL_BYTES;
        let mut told = match stop {
            Stop::Traced { number } if number < 0 && !rewound => return Self { registers, call: None },
            Stop::Traced { number } => Some(number).filter(|number| *number != SYS_restart_syscall),
            Stop::Signalled => None,
        };
        let stopped = registers;
        if rewound {
            told = Some(registers[RAX] as i64).filter(|number| *number != SYS_restart_syscall);
            registers[RIP] += SYSCALL_BYTES;
            registers[RAX] = if told.is_some() { ERESTARTSYS } else { ERESTART_RESTARTBLOCK } as u64;
        }
        let call = Unfinished::read(&mut registers, told, agent, memory, task);
        if call.is_some() {
            return Self { registers, call };
        }
        registers = stopped;
        if registers[RCX] == registers[RIP] && registers[RAX] as i64 == ERESTART_RESTARTBLOCK {
            // A timed wait that nothing identifies. Its caller sees a spurious wake-up after a restart.
            registers[RAX] = INTERRUPTED as u64;
        }
        Self { registers, call: None }
    }

    /// The socket and the interrupted context of a thread that waits in the agent with a `SIGTERM`.
    pub fn holds_signal(&self, agent: &Agent) -> Option<(i32, u64)> {
        let waiting = self.call.is_some() && self.registers[RIP] == agent.layout.hold + SYSCALL_BYTES;
        waiting.then(|| (self.registers.arguments()[0] as i32, self.registers[R8]))
    }

    /// Whether the thread can be saved here. Elsewhere in the agent it may have announced a call that it has not made, or
    /// hold an id that it has not translated.
    pub fn is_settled(&self, agent: &Agent) -> bool {
        let rip = self.registers[RIP];
        let waits = self.call.is_some() && [agent.layout.pass, agent.layout.hold].contains(&(rip - SYSCALL_BYTES));
        let about_to_be_replaced = (agent.clock_gettime + 1..agent.clock_gettime + 5).contains(&rip);
        (waits || !agent.has_code_at(rip)) && !about_to_be_replaced
    }

    /// Asks the parked process what only it can tell about a call on a socket.
    pub fn refine(&mut self, remote: &Remote) -> Result<()> {
        let args = self.registers.arguments();
        let Some(call) = self.call.as_mut() else { return Ok(()) };
        let Some(Timeout::Socket(name)) = timeout(call.number, &args) else { return Ok(()) };
        // The connection has been made meanwhile. A restart makes it again, and the call would then fail.
        let has_peer = || remote.one(call!(SYS_getpeername, args[0], room(128), data(&128u32)).may_fail());
        if call.number == SYS_connect && has_peer()?.ok().is_some() && is_stream(remote, args[0])? {
            (self.registers[RAX], self.call) = (0, None);
            return Ok(());
        }
        if call.restarts && call.done == 0 {
            return Ok(());
        }
        let option = |name: i32| call!(SYS_getsockopt, args[0], SOL_SOCKET, name, room(16), data(&16u32)).may_fail();
        let [limit, kind] = remote.each([option(name), option(SO_TYPE)])?;
        let [seconds, microseconds]: [u64; 2] = limit.get();
        if call.remaining.is_none() && seconds + microseconds > 0 {
            call.count_from_now(seconds.saturating_mul(SECOND).saturating_add(microseconds * 1000));
        }
        // A short datagram is a whole one.
        if call.done > 0 && kind.ok().is_some() && kind.get::<i32>() != SOCK_STREAM {
            self.registers[RAX] = call.done;
            self.call = None;
        }
        Ok(())
    }

    /// Ends the call as a signal handler does, if it is one that waits.
    pub fn interrupt(&mut self) {
        let args = self.registers.arguments();
        let waits =
            |call: &mut Unfinished| can_repeat(call.number, &args) || [SYS_wait4, SYS_waitid].contains(&call.number);
        if let Some(call) = self.call.take_if(waits) {
            self.registers[RAX] = if call.done > 0 { call.done } else { INTERRUPTED as u64 };
        }
    }

    /// Has a hook that was making the call start over, since the ids or clocks that it translated are out of date.
    pub fn retry_in_hook(&mut self, agent: &Agent) {
        let plain = self.call.as_ref().is_some_and(|call| call.done == 0 && call.remaining.is_none());
        if plain && self.registers[RIP] == agent.layout.pass + SYSCALL_BYTES {
            (self.call, self.registers[RAX]) = (None, RETRY as u64);
        }
    }

    /// Registers with which the thread goes on. If it has a call to make, they are at the instruction that makes it.
    /// `room` is space for a [`Finish`], where there is none under the stack pointer.
    pub fn resume(&self, agent: &Agent, memory: &Memory, room: Option<u64>) -> Registers {
        let mut registers = self.registers;
        if let Some(call) = &self.call {
            match call.divert(&registers, agent, memory, room) {
                Ok(Some(diverted)) => return diverted,
                Err(_) if call.done > 0 => registers[RAX] = call.done,
                _ => (registers[RAX], registers[RIP]) = (call.number as u64, registers[RIP] - SYSCALL_BYTES),
            }
        }
        // The site may be newly hooked, or its hook may have announced the call before the checkpoint.
        registers[RIP] = agent.hooked_place(registers[RIP]).unwrap_or(registers[RIP]);
        registers
    }
}

/// Turns registers at a call that [`Position::resume`] has set up into those of a thread that is blocked in it, so
/// that a signal which came during the stop still interrupts it. Gives the call's number.
pub fn as_if_blocked(registers: &mut Registers, memory: &Memory) -> Option<i64> {
    memory.get::<[u8; 2]>(registers[RIP]).ok().filter(|code| *code == SYSCALL)?;
    let number = std::mem::replace(&mut registers[RAX], ERESTARTNOHAND as u64);
    registers[RIP] += SYSCALL_BYTES;
    registers[RCX] = registers[RIP];
    Some(number as i64)
}

impl Unfinished {
    /// Leaves `registers` as the program's own if the thread is in the agent's `finish` routine.
    fn read(registers: &mut Registers, told: Option<i64>, agent: &Agent, memory: &Memory, task: Pid) -> Option<Self> {
        if registers[RCX] != registers[RIP] || registers[RIP] < SYSCALL_BYTES {
            return None;
        }
        let mut call = Self { number: 0, done: 0, remaining: None, restarts: false, deadline: None };
        if registers[RIP] == agent.layout.finish + SYSCALL_BYTES {
            let frame: Finish = memory.get(registers[RSP]).ok()?;
            (registers[RIP], registers[RCX], registers[RSP]) = (frame.rip, frame.rip, frame.rsp);
            registers.set_arguments(&frame.args);
            (call.number, call.done) = (frame.number as i64, frame.done);
            if frame.deadline != 0 {
                call.count_from_now(frame.deadline.saturating_sub(sys::nanoseconds(CLOCK_MONOTONIC)));
            }
        } else {
            call.number = told.or_else(|| number_from_code(registers, agent, memory))?;
        }
        let args = registers.arguments();
        match registers[RAX] as i64 {
            ERESTARTSYS | ERESTARTNOINTR => call.restarts = true,
            ERESTARTNOHAND | ERESTART_RESTARTBLOCK => {}
            INTERRUPTED if can_repeat(call.number, &args) => {}
            moved @ 1.. if call.number != SYS_read || fills_every_read(task, args[0]) => {
                call.done += moved as u64;
                transfer(call.number, &args)?.rest(&args, call.done, memory).ok()?.first()?;
            }
            _ => return None,
        }
        let time = |argument: usize| {
            let [seconds, nanoseconds]: [u64; 2] =
                memory.get(Some(args[argument]).filter(|address| *address != 0)?).ok()?;
            seconds.checked_mul(SECOND)?.checked_add(nanoseconds).filter(|time| *time < u64::MAX / 4)
        };
        let whole = match timeout(call.number, &args).filter(|_| call.remaining.is_none()) {
            Some(Timeout::Milliseconds(argument)) => {
                u64::try_from(args[argument] as i32).ok().map(|time| time * 1_000_000)
            }
            // The kernel reports what is left only once the sleep has begun.
            Some(Timeout::Sleep(_, left)) if args[left] != 0 && !call.restarts => time(left),
            Some(Timeout::Timespec(argument) | Timeout::Sleep(argument, _)) => time(argument),
            Some(Timeout::Socket(_)) | None => None,
        };
        whole.inspect(|whole| call.count_from_now(*whole));
        Some(call)
    }

    fn count_from_now(&mut self, remaining: u64) {
        (self.remaining, self.deadline) = (Some(remaining), Some(sys::nanoseconds(CLOCK_MONOTONIC) + remaining));
    }

    /// Registers at the agent's `finish` routine, unless the call can simply be made again.
    fn divert(&self, own: &Registers, agent: &Agent, memory: &Memory, room: Option<u64>) -> Result<Option<Registers>> {
        if self.done == 0 && self.remaining.is_none() {
            return Ok(None);
        }
        let (given, now) = (own.arguments(), sys::nanoseconds(CLOCK_MONOTONIC));
        let deadline = self.deadline.or(self.remaining.map(|remaining| now + remaining));
        let left = deadline.map(|deadline| deadline.saturating_sub(now));
        // The data is laid out from 0, and the argument named here is then pointed at it.
        let (mut args, mut data, mut pointer) = (given, Vec::new(), None);
        match (timeout(self.number, &given), left) {
            (Some(Timeout::Socket(_)), Some(0)) => {
                let mut expired = *own;
                let error = if self.number == SYS_connect { EINPROGRESS } else { EAGAIN };
                expired[RAX] = if self.done > 0 { self.done } else { -error as u64 };
                return Ok(Some(expired));
            }
            (Some(Timeout::Milliseconds(argument)), Some(left)) => args[argument] = left.div_ceil(1_000_000),
            (Some(Timeout::Timespec(argument) | Timeout::Sleep(argument, _)), Some(left)) => {
                (data, pointer) = (vec![left / SECOND, left % SECOND], Some(argument));
            }
            _ => {}
        }
        let transfer = transfer(self.number, &given).filter(|_| self.done > 0);
        if let Some(transfer) = transfer {
            let mut pieces = transfer.rest(&given, self.done, memory)?;
            pieces.truncate(MOST_PIECES);
            let count = pieces.len() as u64;
            match transfer {
                Transfer::Flat(first) => [args[first], args[first + 1]] = *pieces.first().context("nothing is left")?,
                Transfer::Vectored => (data, pointer, args[2]) = (pieces.concat(), Some(1), count),
                Transfer::Message => {
                    (data, pointer) = ([&[0, 0, 0, count, 0, 0, 0], pieces.as_flattened()].concat(), Some(1))
                }
            }
        }
        let address = room.unwrap_or((own[RSP] - RED_ZONE - (size_of::<Finish>() + 8 * data.len()) as u64) & !15);
        let data_address = address + size_of::<Finish>() as u64;
        pointer.inspect(|argument| args[*argument] = data_address);
        if let Some(Transfer::Message) = transfer {
            data[2] = data_address + size_of::<msghdr>() as u64;
        }
        let [a, b, c, d, ..] = given;
        let (number, deadline) = (self.number as u64, deadline.unwrap_or(0));
        let frame = Finish { rip: own[RIP], rsp: own[RSP], done: self.done, args: [a, b, c, d], number, deadline };
        memory.put(address, [frame.as_bytes(), data.as_bytes()].concat().as_slice())?;
        let mut registers = *own;
        registers.set_arguments(&args);
        (registers[RAX], registers[RSP], registers[RIP]) = (number, address, agent.layout.finish);
        registers[RCX] = agent.layout.finish + SYSCALL_BYTES;
        Ok(Some(registers))
    }
}

fn is_stream(remote: &Remote, socket: u64) -> Result<bool> {
    let kind = remote.one(call!(SYS_getsockopt, socket, SOL_SOCKET, SO_TYPE, room(4), data(&4u32)))?;
    Ok(kind.get::<i32>() == SOCK_STREAM)
}

/// Reads of these devices are short only when a signal comes, and programs rely on that.
fn fills_every_read(task: Pid, fd: u64) -> bool {
    let target = proc::link(task, &format!("fd/{}", fd as i32)).unwrap_or_default();
    ["/dev/zero", "/dev/random", "/dev/urandom"].iter().any(|device| target == Path::new(device))
}
