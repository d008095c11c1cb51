//! The lock on the shim's state. A checkpoint holds it to keep the program out of MPI.
//!
//! Whenever a thread lets go of it, the guest may be replaced by another before the thread has it again.
//!
//! A locked instruction takes 5 ns, and most programs call MPI from one thread. So the thread that has started MPI takes
//! the gate by plain loads and stores, and whoever else wants it first has the kernel put a barrier between those.

use crate::arch::thread_pointer;
use crate::state::Mpi;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, compiler_fence};
use std::time::{Duration, Instant};

/// Set in [`WANTED`] while the helper has the gate or waits for it.
const CLOSED: u32 = 1 << 31;
/// Set in [`FAVOURITE`] while that thread looks whether the gate is free, and takes it.
const TAKING: u64 = 1;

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
/// The thread pointer of the thread that has started MPI. No other writes it.
static FAVOURITE: AtomicU64 = AtomicU64::new(0);
/// Whether another of the program's threads has come, so that all need a locked instruction for good.
static IS_SHARED: AtomicBool = AtomicBool::new(false);

struct Shared(UnsafeCell<MaybeUninit<Mpi>>);

// SAFETY: only the owner of the gate uses it.
unsafe impl Sync for Shared {}

static STATE: Shared = Shared(UnsafeCell::new(MaybeUninit::uninit()));

pub struct Gate {
    /// A function that the guest has called back, or a signal handler, is calling MPI within a call.
    is_nested: bool,
}

/// Once, by the thread that starts MPI, before the helper exists.
pub fn favour_this_thread() {
    FAVOURITE.store(thread_pointer(), Relaxed);
    IS_SHARED.store(!membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED), Relaxed);
}

/// Once, before any function leads to the shim.
pub fn install(mpi: Mpi) -> Gate {
    // SAFETY: no other thread can reach it yet.
    unsafe { (*STATE.0.get()).write(mpi) };
    OWNER.store(thread_pointer(), Relaxed);
    Gate { is_nested: false }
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
fn try_as_favourite() -> bool {
    let own = thread_pointer();
    if FAVOURITE.load(Relaxed) != own {
        return false;
    }
    FAVOURITE.store(own | TAKING, Relaxed);
    compiler_fence(SeqCst);
    let is_free = WANTED.load(Acquire) == 0 && !IS_SHARED.load(Relaxed) && OWNER.load(Acquire) == 0;
    _ = is_free.then(|| OWNER.store(own, Relaxed));
    FAVOURITE.store(own, Release);
    is_free
}

fn membarrier(command: i32) -> bool {
    // SAFETY: it takes no address.
    unsafe { crate::arch::syscall(libc::SYS_membarrier, [command as u64, 0, 0, 0, 0, 0]) == 0 }
}

/// After this the favourite either sees what is in [`WANTED`], or [is seen](is_being_taken) not to have.
fn warn_favourite() {
    _ = IS_SHARED.load(Acquire) || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}

fn is_being_taken() -> bool {
    FAVOURITE.load(Acquire) & TAKING != 0 && !IS_SHARED.load(Acquire)
}

#[inline(always)]
pub fn enter() -> Gate {
    Gate { is_nested: !try_as_favourite() && contend() }
}

/// Says whether the thread has the gate already.
#[cold]
fn contend() -> bool {
    if IS_SHARED.load(Acquire) && WANTED.load(Relaxed) & CLOSED == 0 && try_lock() {
        return false;
    }
    if OWNER.load(Relaxed) == thread_pointer() {
        return true;
    }
    WANTED.fetch_add(1, SeqCst);
    if FAVOURITE.load(Relaxed) & !TAKING != thread_pointer() {
        warn_favourite();
        while is_being_taken() {
            std::thread::yield_now();
        }
        IS_SHARED.store(true, Release);
    }
    for turn in 0u32.. {
        match WANTED.load(Relaxed) {
            wanted if wanted & CLOSED != 0 => futex(libc::FUTEX_WAIT, wanted),
            _ if OWNER.load(Relaxed) == 0 && try_lock() => break,
            _ if turn < 50 => std::hint::spin_loop(),
            _ => std::thread::yield_now(),
        }
    }
    WANTED.fetch_sub(1, Release);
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
        WANTED.fetch_or(CLOSED, SeqCst);
        warn_favourite();
        Self(None)
    }

    /// Nothing if a thread is still in a call after `patience`.
    pub fn get(&mut self, patience: Duration) -> Option<&mut Gate> {
        let began = Instant::now();
        while self.0.is_none() {
            if !is_being_taken() && try_lock() {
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
        WANTED.fetch_and(!CLOSED, Release);
        futex(libc::FUTEX_WAKE, i32::MAX as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_favourite_never_has_the_gate_together_with_another() {
        for _ in 0..20 {
            favour_this_thread();
            let (total, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
            let add = || (0..20).for_each(|_| count(&total, 1));
            let own = std::thread::scope(|scope| {
                scope.spawn(|| {
                    for _ in 0..200 {
                        _ = Closed::new().get(Duration::MAX).map(|_| add());
                        (0..200).for_each(|_| std::hint::spin_loop());
                    }
                    let was_shared = IS_SHARED.load(Relaxed);
                    (0..200).for_each(|_| drop((enter(), add())));
                    is_over.store(true, Relaxed);
                    assert!(!was_shared, "the helper has ended the favour");
                });
                std::iter::repeat_with(|| drop((enter(), add()))).take_while(|()| !is_over.load(Relaxed)).count() + 1
            });
            assert_eq!(total.load(Relaxed), 20 * (own as u64 + 400));
        }
    }
}
