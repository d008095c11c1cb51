//! What the supervisor and the agent agree on.
//!
//! A restored process holds the agent that it was started with, so these layouts are part of the stored format:
//! a change to any of them needs a new [`VERSION`].
#![no_std]
#![forbid(unsafe_code)]

pub mod arch;
pub mod calls;
pub mod elf;
pub mod mpi;
pub mod notice;
pub mod script;
pub mod settings;

use core::sync::atomic::{AtomicU32, AtomicU64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const VERSION: u64 = 1;

/// The name of the agent's in-memory file, by which it is found among a process's mappings.
pub const AGENT_NAME: &core::ffi::CStr = c"ckpt-agent.so";

/// glibc's `SIGSETXID`, which programs can neither block nor handle. It parks threads where ptrace is denied.
pub const PARK_SIGNAL: i32 = 33;

/// Where the agent's parts are. Its ELF entry point names this table, and each place is an offset from the table,
/// so it can be read before the agent is relocated.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
pub struct Layout {
    pub version: u64,
    pub text_start: u64,
    pub text_end: u64,
    /// Parks the calling thread. Takes a token and a signal context to leave through, or 0 to wait for a tracer.
    pub enter: u64,
    /// The system call instruction that completes an interrupted call; see [`arch::Finish`].
    pub finish: u64,
    /// The system call instruction at which a hook makes the program's own call.
    pub pass: u64,
    /// The system call instruction at which a thread waits with a `SIGTERM` that is held back.
    pub hold: u64,
    /// The top of a stack for the serving thread.
    pub stack: u64,
    /// [`script::BUFFER_BYTES`] for the script being run.
    pub buffer: u64,
    pub state: u64,
    pub settings: u64,
}

pub const MAX_SITES: usize = 1024;
/// Beyond this many, the room that is left is kept for what a restart hooks in libc.
pub const MAX_OWN_SITES: usize = MAX_SITES - 384;

/// The agent's variables that the supervisor reads or writes.
#[repr(C)]
pub struct State {
    /// Nonzero once the agent can park threads.
    pub ready: AtomicU64,
    /// The newest [`Seat`] in a list that ends with the serving thread's; 0 when no thread is parked.
    pub seats: AtomicU64,
    /// How many more hooks are to end with a wait, so that their threads can be stopped there.
    pub linger: AtomicU64,
    /// Nonzero once the program has asked for a priority-inheriting mutex.
    pub inherits_priority: AtomicU64,
    /// How the program uses MPI; see [`mpi::UNUSED`].
    pub mpi: AtomicU64,
    /// Address and length of the mapping that the threads left a restart through. The next checkpoint removes it.
    pub leftover: [AtomicU64; 2],
    /// Address and count of this process's copy of the [`settings::Alias`] table.
    pub aliases: [AtomicU64; 2],
    /// Where glibc keeps a thread's rseq area, from the thread pointer; 0 if it keeps none.
    pub rseq_offset: AtomicU64,
    /// The address of libc's `clock_gettime`, whose first bytes a restart replaces; 0 without a shared libc.
    pub clock_gettime: AtomicU64,
    /// The address of the executable's path, if a restart could not set `/proc/self/exe`.
    pub executable: AtomicU64,
    /// Nonzero once the program's own code has been looked at for calls that bypass a shared libc; 2 if it is Go.
    pub examined: AtomicU64,
    /// How many of `sites` are in use.
    pub site_count: AtomicU64,
    /// Each is a [`Site`].
    pub sites: [[AtomicU64; 4]; MAX_SITES],
    /// The start and end of each range that the program has excluded. A free entry starts at 0.
    pub excluded: [[AtomicU64; 2]; calls::EXCLUSIONS],
}

/// A system call instruction that has been hooked.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
pub struct Site {
    pub address: u64,
    /// The first of the instructions that lead up to it, which is now a jump to a copy of them.
    pub start: u64,
    pub copy: u64,
    /// The call's number. A site that makes any call has [`Site::any`] here.
    pub number: u64,
}

impl Site {
    const ANY: u64 = 1 << 63;
    /// Marks the number of an [`arch::OwnSite`]. Its library may be unloaded, and other code mapped in its place.
    pub const OWN: u64 = 1 << 62;
    /// Marks, besides, the one at which the linker closes a library that it has mapped.
    pub const LINKER: u64 = 1 << 61;
    /// Stands for the number at one that makes several calls.
    pub const UNKNOWN: u64 = 1 << 60;

    /// The number of the only call that this site makes.
    pub fn call(&self) -> Option<i64> {
        (self.number & (Self::ANY | Self::UNKNOWN) == 0).then_some((self.number as u32).into())
    }

    /// For a site whose call's number is at this offset from the stack pointer.
    pub const fn any(offset: i8) -> u64 {
        Self::ANY | offset as u8 as u64
    }

    /// That offset, if this site makes any call.
    pub fn number_offset(&self) -> Option<i64> {
        (self.number & Self::ANY != 0).then_some((self.number as i8).into())
    }
}

/// A parked thread. It lies on that thread's stack.
#[repr(C)]
pub struct Seat {
    pub next: AtomicU64,
    pub tid: u64,
    /// The signal context that the thread leaves through, or 0.
    pub context: u64,
    pub order: AtomicU32,
    pub count: AtomicU32,
    pub calls: AtomicU64,
    /// Space for a [`arch::Finish`], for a thread whose signal frame fills the space under its stack pointer.
    pub room: [AtomicU64; arch::FINISH_WORDS],
}

pub const SOCKET_PREFIX: &[u8] = b"\0ckpt-";

/// The abstract socket name for a token. It starts with the zero byte that marks it as abstract.
pub fn socket_name(token: u64) -> [u8; 22] {
    let mut name = *b"\0ckpt-0000000000000000";
    for (place, digit) in name.iter_mut().rev().take(16).enumerate() {
        *digit = b"0123456789abcdef"[(token >> (4 * place)) as usize & 15];
    }
    name
}
