//! The agent: the part of ckpt that lives inside the job.
//!
//! It parks threads and makes system calls on the supervisor's behalf ([`park`]), and it hooks the few calls that
//! the supervisor must hear of ([`hooks`]). It has no thread, descriptor, allocator or library of its own, so the same
//! file can be preloaded, copied into a static program, or used as the restorer.
#![no_std]

mod arch;
mod calls;
mod exports;
mod hooks;
mod launchers;
mod library;
mod mpi;
mod park;
mod patch;
mod start;
mod sys;

use ckpt_abi::State;
use ckpt_abi::script::BUFFER_BYTES;
use ckpt_abi::settings::{Alias, Aliases, Settings};
use core::cell::UnsafeCell;
use core::mem::zeroed;
use core::sync::atomic::Ordering::Relaxed;

const STACK_BYTES: usize = 16 << 10;

/// Memory that the supervisor writes, which it does only while every thread is parked.
#[repr(C, align(16))]
struct Shared<T>(UnsafeCell<T>);

// SAFETY: running threads only read it.
unsafe impl<T> Sync for Shared<T> {}

// SAFETY: every field is an integer.
static STATE: State = unsafe { zeroed() };
/// In the file rather than `.bss`, so that the supervisor can fill it in before a program starts.
#[unsafe(link_section = ".data")]
// SAFETY: every field is an integer.
static SETTINGS: Shared<Settings> = Shared(UnsafeCell::new(unsafe { zeroed() }));
static BUFFER: Shared<[u8; BUFFER_BYTES]> = Shared(UnsafeCell::new([0; BUFFER_BYTES]));
static STACK: Shared<[u8; STACK_BYTES]> = Shared(UnsafeCell::new([0; STACK_BYTES]));

fn settings() -> &'static Settings {
    // SAFETY: the supervisor changes them only in a restart, when no thread is in the middle of a hook.
    unsafe { &*SETTINGS.0.get() }
}

fn aliases(kind: u64) -> Aliases<'static> {
    let [address, count] = STATE.aliases.each_ref().map(|word| word.load(Relaxed) as usize);
    // SAFETY: the table stays mapped until a restart replaces it and these words together.
    let table = if count == 0 { &[] } else { unsafe { core::slice::from_raw_parts(address as *const Alias, count) } };
    Aliases { table, kind }
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    arch::trap()
}
