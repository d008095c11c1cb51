//! Scripts: lists of system calls that a parked process makes for the supervisor.
//!
//! The serving thread connects to the supervisor and sends three words: the addresses of the agent's
//! [`Layout`](crate::Layout) and buffer, and the number of its socket. Each message after that is a count, as many [`Call`]s, and the data that they point to.
//! The agent reads it into its buffer, runs it and sends the buffer back. When the socket closes, the threads leave.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const BUFFER_BYTES: usize = 64 << 10;

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Call {
    /// A system call's number, or one of this module's operations.
    pub number: u64,
    pub args: [u64; 6],
    /// The [`Seat`](crate::Seat) of the thread that makes the call; 0 for the serving thread.
    pub seat: u64,
    /// Nonzero if the script goes on when this call fails.
    pub may_fail: u64,
    /// Starts as [`NOT_RUN`].
    pub result: i64,
}

pub const NOT_RUN: i64 = -4095;

/// Starts a thread that parks: `(stack top, signal context)`. Returns its id.
pub const SPAWN: u64 = 1 << 32;
/// Closes the socket and enters another copy of the agent: `(entry, stack top, token, signal context)`. No reply comes.
pub const JUMP: u64 = SPAWN + 1;
/// Moves the socket to another descriptor number.
pub const MOVE_SOCKET: u64 = SPAWN + 2;
/// Installs the hooks that the current [`Settings`](crate::settings::Settings) call for.
pub const ACTIVATE: u64 = SPAWN + 3;
/// Hooks the calls that change files in code that is no shared libc's: `(start, end, whether it is Go)`.
pub const HOOK: u64 = SPAWN + 4;
/// Hooks [`OwnSite`](crate::arch::OwnSite)s of one mapping: `(their address, their count)`.
pub const HOOK_OWN: u64 = SPAWN + 5;
/// `(to, from, length)`. Before Linux 6.10 no other process can reach an io_uring's memory.
pub const COPY: u64 = SPAWN + 6;

pub const fn failed(result: i64) -> bool {
    result < 0 && result >= NOT_RUN
}
