//! Where the guest lives: the copy of the MPI library that really runs, with a C library of its own.
//!
//! A checkpoint leaves the guest out, so its memory, threads and descriptors must be told from the program's.

use crate::arch::Base;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

/// The addresses of all the guest's memory, its threads' stacks included. The kernel puts nothing here unasked.
pub const GUEST: Range<u64> = 0x6800_0000_0000..0x6900_0000_0000;

/// In the environment of the processes that the guest starts, which are left out with it.
pub const GUEST_MARKER: &core::ffi::CStr = c"CKPT_GUEST=1";

/// The name of the shim's in-memory file, and its one exported function.
pub const SHIM_NAME: &core::ffi::CStr = c"ckpt-mpi.so";
pub const SHIM_ENTRY: &core::ffi::CStr = c"ckpt_mpi_adopt";

/// What the program's own copy of the MPI library is doing, in [`State::mpi`](crate::State::mpi).
pub const UNUSED: u64 = 0;
pub const SHIMMED: u64 = 1;
/// It runs by itself, so the process cannot be saved.
pub const UNSHIMMED: u64 = 2;

/// The first arguments that make ckpt's programs stand in for a launcher, and supervise a rank.
pub const STAND_IN: &core::ffi::CStr = c"ckpt-step";
pub const RANK: &core::ffi::CStr = c"ckpt-rank";

pub const MAX_DOORS: usize = 512;

/// At the start of [`GUEST`].
#[repr(C)]
pub struct Header {
    /// The guest has never had memory beyond this address.
    pub end: AtomicU64,
    /// The start and end of each mapping that it has insisted on having elsewhere.
    pub strays: [[AtomicU64; 2]; 63],
    pub doors: [Door; MAX_DOORS],
    /// For each descriptor number that the guest has been given, the [`mark`] of its file.
    pub descriptors: [AtomicU32; 1 << 20],
}

/// A thread record of the guest's C library, which one of the program's threads borrows to call the guest.
#[repr(C, align(64))]
pub struct Door {
    /// The address of that record.
    pub guest: AtomicU64,
    /// The program's own record of the thread, for as long as that runs the guest's code.
    pub host: AtomicU64,
    /// Its GS base meanwhile, if the program uses that.
    pub displaced: AtomicU64,
    /// While the thread is in a call that may block: the stack pointer and instruction at which it comes out with
    /// nothing done. A checkpoint saves the thread as being there.
    pub stack: AtomicU64,
    pub way_out: AtomicU64,
}

impl Header {
    /// The door by which the thread with this thread pointer is inside the guest.
    pub fn visited_by(&self, pointer: u64) -> Option<&Door> {
        let doors = self.doors.iter().take_while(|door| door.guest.load(Relaxed) != 0);
        doors
            .filter(|door| door.host.load(Relaxed) != 0)
            .find(|door| door.host.load(Relaxed) == pointer || door.guest.load(Relaxed) == pointer)
    }
}

impl Door {
    /// Has the visitor run code of the program's. `exchange` sets a base, and gives what it was.
    pub fn step_out<T>(&self, pointer: u64, exchange: impl Fn(Base, u64) -> u64, body: impl FnOnce() -> T) -> T {
        let (own, displaced) = (self.host.load(Relaxed), self.displaced.load(Relaxed));
        let fs = (pointer != own).then(|| exchange(Base::Fs, own));
        let gs = (displaced != 0).then(|| exchange(Base::Gs, displaced));
        self.host.store(0, Relaxed);
        let result = body();
        self.displaced.store(displaced, Relaxed);
        self.host.store(own, Relaxed);
        _ = (gs.map(|gs| exchange(Base::Gs, gs)), fs.map(|fs| exchange(Base::Fs, fs)));
        result
    }
}

/// Tells a descriptor of the guest's from one that the program has since got under the same number.
pub fn mark(inode: u64) -> u32 {
    inode as u32 | 1 << 31
}

fn stem(path: &[u8]) -> &[u8] {
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    name.split(|byte| *byte == b'.').next().unwrap_or_default()
}

/// Whether a program of this name starts ranks, perhaps on other nodes.
pub fn is_launcher(path: &[u8]) -> bool {
    [&b"mpirun"[..], b"mpiexec", b"orterun", b"prterun", b"oshrun", b"srun"].contains(&stem(path))
}

pub fn is_srun(path: impl AsRef<[u8]>) -> bool {
    stem(path.as_ref()) == b"srun"
}
