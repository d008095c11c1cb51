//! The lock on the shim's state. A checkpoint holds it to keep the program out of MPI.
//!
//! Whenever a thread lets go of it, the guest may be replaced by another before the thread has it again.

use crate::arch::thread_pointer;
use crate::state::Mpi;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

/// Set in [`WANTED`] while the helper has the gate or waits for it.
const CLOSED: u32 = 1 << 31;

/// What the supervisor reads to tell a rank that waits from one that gets on.
pub static PULSE: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
/// The thread pointer of whoever has the gate.
static OWNER: &AtomicU64 = &PULSE[0];
/// How many threads are in calls that they make without it.
pub static OUTSIDE: &AtomicU64 = &PULSE[1];
/// Counts messages, completed requests and finished calls of that kind.
pub static DONE: &AtomicU64 = &PULSE[2];
/// How many threads wait for it.
static WANTED: AtomicU32 = AtomicU32::new(0);

struct Shared(UnsafeCell<MaybeUninit<Mpi>>);

// SAFETY: only the owner of the gate uses it.
unsafe impl Sync for Shared {}

static STATE: Shared = Shared(UnsafeCell::new(MaybeUninit::uninit()));

pub struct Gate {
    /// A function that the guest has called back, or a signal handler, is calling MPI within a call.
    is_nested: bool,
}

/// Once, before any function leads to the shim.
pub fn install(mpi: Mpi) {
    // SAFETY: no other thread can reach it yet.
    unsafe { (*STATE.0.get()).write(mpi) };
}

/// For the owner of the gate, who needs no locked instruction.
#[inline(always)]
pub fn count(word: &AtomicU64, step: i64) {
    word.store(word.load(Relaxed).wrapping_add_signed(step), Relaxed);
}

#[inline(always)]
fn try_lock() -> bool {
    OWNER.compare_exchange(0, thread_pointer(), Acquire, Relaxed).is_ok()
}

#[inline(always)]
pub fn enter() -> Gate {
    Gate { is_nested: !(WANTED.load(Relaxed) & CLOSED == 0 && try_lock()) && wait_or_nest() }
}

#[cold]
fn wait_or_nest() -> bool {
    if OWNER.load(Relaxed) == thread_pointer() {
        return true;
    }
    WANTED.fetch_add(1, Relaxed);
    for turn in 0u32.. {
        match WANTED.load(Relaxed) {
            wanted if wanted & CLOSED != 0 => futex(libc::FUTEX_WAIT, wanted),
            _ if OWNER.load(Relaxed) == 0 && try_lock() => break,
            _ if turn < 50 => std::hint::spin_loop(),
            _ => std::thread::yield_now(),
        }
    }
    WANTED.fetch_sub(1, Relaxed);
    false
}

fn futex(operation: i32, value: u32) {
    let args = [WANTED.as_ptr() as u64, (operation | libc::FUTEX_PRIVATE_FLAG) as u64, value.into(), 0, 0, 0];
    // SAFETY: the word is static.
    unsafe { crate::arch::syscall(libc::SYS_futex, args) };
}

/// Whether a thread that polls should let another have a turn.
#[inline(always)]
pub fn is_wanted() -> bool {
    WANTED.load(Relaxed) != 0
}

/// For a thread that goes on to [`Gate::take_again`].
#[inline(always)]
pub fn let_go(is_nested: bool) {
    if !is_nested {
        OWNER.store(0, Release);
    }
}

impl Gate {
    pub fn is_nested(&self) -> bool {
        self.is_nested
    }

    #[inline(always)]
    pub fn take_again(&mut self) {
        std::mem::forget(enter());
    }

    pub fn unlocked<T>(&mut self, body: impl FnOnce() -> T) -> T {
        let_go(self.is_nested);
        (body(), self.take_again()).0
    }

    /// Between two polls.
    #[inline(always)]
    pub fn breathe(&mut self) {
        if is_wanted() {
            self.unlocked(std::thread::yield_now);
        }
    }
}

impl Deref for Gate {
    type Target = Mpi;

    #[inline(always)]
    fn deref(&self) -> &Mpi {
        // SAFETY: it is installed, and this thread has the gate.
        unsafe { (*STATE.0.get()).assume_init_ref() }
    }
}

impl DerefMut for Gate {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Mpi {
        // SAFETY: the same. A nested call comes from inside the guest, and may only ask about what exists.
        unsafe { (*STATE.0.get()).assume_init_mut() }
    }
}

impl Drop for Gate {
    #[inline(always)]
    fn drop(&mut self) {
        let_go(self.is_nested);
    }
}

/// The helper's hold on the gate. The program's threads sleep until it is dropped.
pub struct Closed(Option<Gate>);

impl Closed {
    pub fn new() -> Self {
        WANTED.fetch_or(CLOSED, Relaxed);
        Self(None)
    }

    /// Nothing if a thread is still in a call after `patience`.
    pub fn get(&mut self, patience: Duration) -> Option<&mut Gate> {
        let began = Instant::now();
        while self.0.is_none() {
            if try_lock() {
                self.0 = Some(Gate { is_nested: false });
            } else if began.elapsed() > patience {
                break;
            } else {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
        self.0.as_mut()
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        self.0 = None;
        WANTED.fetch_and(!CLOSED, Relaxed);
        futex(libc::FUTEX_WAKE, i32::MAX as u32);
    }
}
