//! The shim's x86-64 machine code.

use crate::words::Word;
use ckpt_abi::arch::Base;
use ckpt_abi::mpi::Door;
use std::arch::{asm, global_asm};
use std::mem::offset_of;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub const MAX_OPS: usize = 1024;
pub const NUMBERED_JUMP_BYTES: usize = 10;
const OP_BYTES: usize = 16;
const HAS_FSGSBASE: u64 = 2;

static WRITES_BASES: AtomicBool = AtomicBool::new(false);

global_asm!(
    include_str!("arch.s"),
    dispatch = sym crate::adopt::dispatch,
    guest_call = sym crate::guest::hooks::on_call,
    guest_syscall = sym crate::guest::hooks::on_syscall,
    guest_started = sym crate::guest::donate,
    guest_thread = sym crate::guest::records::run_thread,
    apply_op = sym crate::ops::apply,
    max_ops = const MAX_OPS,
    op_bytes = const OP_BYTES,
    stack = const offset_of!(Door, stack),
    way_out = const offset_of!(Door, way_out),
);

unsafe extern "C" {
    pub safe fn shim_entry();
    pub safe fn shim_guest_call();
    pub safe fn shim_guest_mmap();
    pub safe fn shim_guest_main();
    safe fn shim_ops();
    /// Calls [`run_thread`](crate::guest::records::run_thread) with the three words on its stack.
    pub safe fn shim_guest_thread();
    /// Makes the `clone` call. The child takes the address of its first instruction off its stack.
    pub fn shim_spawn(flags: u64, stack: u64, parent_tid: u64, child_tid: u64, pointer: u64) -> i64;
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
pub fn numbered_jump(place: u64, number: u32, target: u64) -> Option<[u8; NUMBERED_JUMP_BYTES]> {
    let distance = i32::try_from(target.wrapping_sub(place + NUMBERED_JUMP_BYTES as u64) as i64).ok()?;
    [&[0xb8][..], &number.to_le_bytes(), &[0xe9], &distance.to_le_bytes()].concat().try_into().ok()
}

/// How the dynamic linker maps memory, and code of the same length that calls `target` instead.
pub const MMAP_SITE: [u8; 7] = [0xb8, libc::SYS_mmap as u8, 0, 0, 0, 0x0f, 0x05];

pub fn near_call(place: u64, target: u64) -> Vec<u8> {
    [&[0xe8][..], &(target.wrapping_sub(place + 5) as u32).to_le_bytes(), &[0x66, 0x90]].concat()
}

/// How glibc tries `clone3`, and code of the same length that gives `ENOSYS`.
pub const CLONE3_SITE: [u8; 7] = [0xb8, libc::SYS_clone3 as u8, (libc::SYS_clone3 >> 8) as u8, 0, 0, 0x0f, 0x05];
pub const NOT_IMPLEMENTED: [u8; 7] = [0x48, 0xc7, 0xc0, -libc::ENOSYS as u8, 0xff, 0xff, 0xff];

pub fn learn_hardware([_, second]: [u64; 2]) {
    WRITES_BASES.store(second & HAS_FSGSBASE != 0, Relaxed);
}

/// Before Linux 5.9 only the kernel may read and set the bases.
pub fn has_base_instructions() -> bool {
    WRITES_BASES.load(Relaxed)
}

#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: glibc's record of a thread starts with its own address.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Only with [`has_base_instructions`].
#[inline(always)]
pub fn gs_base() -> u64 {
    let base;
    // SAFETY: it only reads a register.
    unsafe { asm!("rdgsbase {}", out(reg) base, options(nostack, readonly, preserves_flags)) };
    base
}

/// Gives what the base was. That of GS is only for use with [`has_base_instructions`].
///
/// # Safety
/// The thread's code can run with `value`.
#[inline(always)]
pub unsafe fn exchange_base(base: Base, value: u64) -> u64 {
    let earlier = if base == Base::Fs { thread_pointer() } else { gs_base() };
    // SAFETY: the caller's promise.
    unsafe {
        match base {
            _ if earlier == value => {}
            Base::Gs => asm!("wrgsbase {}", in(reg) value, options(nostack, preserves_flags)),
            Base::Fs if has_base_instructions() => {
                asm!("wrfsbase {}", in(reg) value, options(nostack, preserves_flags))
            }
            Base::Fs => _ = syscall(libc::SYS_arch_prctl, [base.setter(), value, 0, 0, 0, 0]),
        }
    }
    earlier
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
