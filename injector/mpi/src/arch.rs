//! The shim's x86-64 machine code.

use crate::words::Word;
use ckpt_abi::mpi::Door;
use std::arch::{asm, global_asm};
use std::mem::offset_of;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub const MAX_OPS: usize = 1024;
const OP_BYTES: usize = 16;
const HAS_FSGSBASE: u64 = 2;

static WRITES_FS: AtomicBool = AtomicBool::new(false);

global_asm!(
    include_str!("arch.s"),
    dispatch = sym crate::adopt::dispatch,
    guest_call = sym crate::guest::hooks::on_call,
    guest_syscall = sym crate::guest::hooks::on_syscall,
    guest_started = sym crate::guest::donate,
    apply_op = sym crate::ops::apply,
    max_ops = const MAX_OPS,
    op_bytes = const OP_BYTES,
    stack = const offset_of!(Door, stack),
    way_out = const offset_of!(Door, way_out),
    thread_flags = const libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SIGHAND
        | libc::CLONE_THREAD | libc::CLONE_SYSVSEM,
);

unsafe extern "C" {
    pub safe fn shim_entry();
    pub safe fn shim_guest_call();
    pub safe fn shim_guest_mmap();
    pub safe fn shim_guest_main();
    safe fn shim_ops();
    /// Starts a thread at `entry`, as the kernel starts a program.
    pub fn shim_spawn(stack: u64, entry: u64) -> i64;
    fn shim_escapable(door: &Door, body: extern "C" fn(Word), data: Word);
}

pub fn address(code: extern "C" fn()) -> u64 {
    code as usize as u64
}

/// The function that the guest calls for the reduction operation in a slot.
pub fn op_entry(slot: usize) -> Word {
    Word(address(shim_ops) as usize + slot * OP_BYTES)
}

/// Code that jumps to `target` with a number in `eax`, if that is in reach of `place`.
pub fn numbered_jump(place: u64, number: u32, target: u64) -> Option<[u8; 10]> {
    let distance = i32::try_from(target.wrapping_sub(place + 10) as i64).ok()?;
    [&[0xb8][..], &number.to_le_bytes(), &[0xe9], &distance.to_le_bytes()].concat().try_into().ok()
}

/// How the dynamic linker maps memory, and code of the same length that calls `target` instead.
pub const MMAP_SITE: [u8; 7] = [0xb8, libc::SYS_mmap as u8, 0, 0, 0, 0x0f, 0x05];

pub fn near_call(place: u64, target: u64) -> Vec<u8> {
    [&[0xe8][..], &(target.wrapping_sub(place + 5) as u32).to_le_bytes(), &[0x66, 0x90]].concat()
}

/// Before Linux 5.9 only the kernel may set the thread pointer.
pub fn learn_hardware([_, second]: [u64; 2]) {
    WRITES_FS.store(second & HAS_FSGSBASE != 0, Relaxed);
}

#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: glibc's record of a thread starts with its own address.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Runs `body` with another thread pointer. It must use nothing that is local to the thread.
#[inline(always)]
pub fn with_thread_pointer<T>(pointer: u64, own: u64, body: impl FnOnce() -> T) -> T {
    const ARCH_SET_FS: u64 = 0x1002;
    // SAFETY: each is a thread record that only this thread is using.
    let set = |pointer: u64| unsafe {
        match WRITES_FS.load(Relaxed) {
            true => asm!("wrfsbase {}", in(reg) pointer, options(nostack, preserves_flags)),
            false => _ = syscall(libc::SYS_arch_prctl, [ARCH_SET_FS, pointer, 0, 0, 0, 0]),
        }
    };
    set(pointer);
    let result = body();
    set(own);
    result
}

/// Runs `body`, which owns nothing. If a checkpoint is taken meanwhile, a restart returns from here at once.
#[inline(always)]
pub fn escapable<F: FnMut()>(door: &Door, mut body: F) {
    extern "C" fn run<F: FnMut()>(body: Word) {
        // SAFETY: it is the closure above.
        unsafe { (*(body.0 as *mut F))() }
    }
    // SAFETY: either way out restores the registers that a call must preserve.
    unsafe { shim_escapable(door, run::<F>, (&mut body).into()) }
}

/// # Safety
/// That of the call.
#[inline(always)]
pub unsafe fn syscall(number: i64, args: [u64; 6]) -> i64 {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5], lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}
