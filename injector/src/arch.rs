//! The agent's x86-64 machine code.

use crate::hooks::{self, Request};
use crate::{BUFFER, SETTINGS, STACK, STACK_BYTES, STATE, park};
use ckpt_abi::VERSION;
use ckpt_abi::arch::{Base, Finish, SITE_BYTES, SYSCALL, THUNK_BYTES, far_jump};
use core::arch::{asm, global_asm};
use core::mem::offset_of;

global_asm!(
    include_str!("arch.s"),
    version = const VERSION,
    stack = sym STACK,
    stack_bytes = const STACK_BYTES,
    buffer = sym BUFFER,
    state = sym STATE,
    settings = sym SETTINGS,
    park = sym park::park,
    on_signal = sym hooks::signals::on_signal,
    intercept = sym hooks::intercept,
    wanted = sym hooks::WANTED,
    calls = const hooks::CALLS,
    result_tag = const hooks::NEW_TASK.trailing_zeros(),
    announce_tag = const hooks::ANNOUNCE_ONLY.trailing_zeros(),
    loaded_tag = const hooks::LOADED_LIBRARY.trailing_zeros(),
    thread_flags = const libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SIGHAND
        | libc::CLONE_THREAD | libc::CLONE_SYSVSEM,
    done = const offset_of!(Finish, done),
    args = const offset_of!(Finish, args),
);

#[cfg(panic = "abort")]
global_asm!(include_str!("memory.s"));

const _: () = assert!(offset_of!(Finish, rip) == 0 && offset_of!(Finish, rsp) == 8 && size_of::<Request>() == 64);

unsafe extern "C" {
    static ckpt_layout: u8;
    fn ckpt_hook_go();
    fn ckpt_hook();
    fn ckpt_hook_own();
    fn ckpt_hook_linker();
    fn ckpt_hook_result();
    pub fn ckpt_signal();
    pub fn ckpt_restorer();
    /// Starts a thread that parks on `stack` and leaves through `context`.
    #[link_name = "ckpt_spawn"]
    pub fn spawn(stack: u64, token: u64, context: u64) -> i64;
    /// Makes a call that is the program's own, and may block.
    #[link_name = "ckpt_pass"]
    pub fn pass(number: u64, args: &[u64; 6]) -> i64;
    /// Waits for the supervisor to close `socket`, in a way that shows it the interrupted `context`.
    #[link_name = "ckpt_held"]
    pub fn hold(socket: i64, context: u64) -> i64;
    /// Calls `body` with `bytes` of stack. A child of `vfork` has nowhere else to build a list.
    #[link_name = "ckpt_with_stack"]
    pub fn with_stack(data: *mut (), body: extern "C" fn(*mut (), *mut u8) -> i64, bytes: usize) -> i64;
}

pub fn layout() -> u64 {
    &raw const ckpt_layout as u64
}

/// The thread has a C library, whose record of it starts with its own address.
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: it only reads that word.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly)) };
    pointer
}

/// Gives what the base was.
///
/// # Safety
/// The thread's code can run with `value`.
pub unsafe fn exchange_base(base: Base, value: u64) -> u64 {
    let mut earlier = 0u64;
    // SAFETY: the caller's promise.
    unsafe {
        syscall(libc::SYS_arch_prctl as u64, &[base.getter(), &raw mut earlier as u64, 0, 0, 0, 0]);
        syscall(libc::SYS_arch_prctl as u64, &[base.setter(), value, 0, 0, 0, 0]);
    }
    earlier
}

/// # Safety
/// As for [`crate::sys::call`].
#[inline(always)]
pub unsafe fn syscall(number: u64, args: &[u64; 6]) -> i64 {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5], lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

/// # Safety
/// `entry` is an agent's, and `stack` is free.
pub unsafe fn jump(entry: u64, stack: u64, token: u64, context: u64) -> ! {
    // SAFETY: the caller's promise.
    unsafe {
        asm!("mov rsp, {}", "jmp {}", in(reg) stack, in(reg) entry, in("rdi") token, in("rsi") context, options(noreturn))
    }
}

#[cfg(panic = "abort")]
pub fn trap() -> ! {
    // SAFETY: it only raises SIGILL.
    unsafe { asm!("ud2", options(noreturn)) }
}

/// The instruction before `syscall` in libc's `syscall()`, and in the function through which glibc 2.41 and later make
/// every call that can be cancelled. Both take the number as an argument, and leave their red zone unused.
pub const ANY_CALL: [[u8; 5]; 2] = [[0x4c, 0x8b, 0x4c, 0x24, 0x08], [0x4c, 0x89, 0x5c, 0x24, 0x08]];

/// When a hook runs.
#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Before,
    /// Before, at a site that makes any call.
    BeforeAny,
    /// The same in Go.
    BeforeGo,
    /// Before, in code that may keep anything in its flags and its red zone.
    BeforeOwn,
    /// Before the linker closes a file.
    BeforeLinker,
    /// After, in the parent: a call that shares its stack with a child cannot be made from a hook.
    AfterClone,
}

struct Code(*mut u8);

impl Code {
    unsafe fn put(&mut self, bytes: &[u8]) {
        // SAFETY: the caller has room for them.
        unsafe {
            self.0.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.0 = self.0.add(bytes.len());
        }
    }

    unsafe fn put_relative(&mut self, opcode: &[u8], target: u64) {
        let distance = target.wrapping_sub(self.0 as u64 + opcode.len() as u64 + 4) as u32;
        // SAFETY: the caller has room for them.
        unsafe {
            self.put(opcode);
            self.put(&distance.to_le_bytes());
        }
    }
}

/// Whether a jump from one of these, or from anywhere near it, can reach the other.
pub fn in_reach(one: u64, other: u64) -> bool {
    one.abs_diff(other) < 1 << 30
}

/// Replaces the five bytes at `address` with a jump.
///
/// # Safety
/// They are writable and in reach, and no thread is inside them.
pub unsafe fn divert(address: u64, target: u64) {
    // SAFETY: the caller's promise.
    unsafe { Code(address as *mut u8).put_relative(&[0xe9], target) }
}

/// Sends a call site through the hooks, by way of a copy of its moves. Only its first five bytes are replaced.
/// `relative` has a bit for each place in it with a distance from the instruction pointer.
///
/// # Safety
/// `site` is moves that take five bytes or more, and `syscall`. It and the thunk are writable, and in reach.
pub unsafe fn hook_site(site: *const [u8], relative: u32, thunk: u64, when: When) {
    const _: () = assert!(SITE_BYTES + 5 + 7 + 14 <= THUNK_BYTES);
    let (start, moves, mut code) = (site.cast::<u8>(), site.len() - SYSCALL.len(), Code(thunk as *mut u8));
    let keep_number = [0x48, 0x89, 0x44, 0x24, 0xf8]; // mov [rsp - 8], rax
    let (first, hook): (&[u8], unsafe extern "C" fn()) = match when {
        When::Before => (&[], ckpt_hook),
        When::BeforeAny => (&keep_number, ckpt_hook),
        When::BeforeGo => (&keep_number, ckpt_hook_go),
        When::BeforeOwn => (&[], ckpt_hook_own),
        When::BeforeLinker => (&[], ckpt_hook_linker),
        When::AfterClone => (&SYSCALL, ckpt_hook_result),
    };
    // SAFETY: the caller's promise, and the assertion above.
    unsafe {
        code.put(core::slice::from_raw_parts(start, moves));
        for place in (0..moves).filter(|place| relative >> place & 1 != 0) {
            let distance = (thunk as *mut u8).add(place).cast::<u32>();
            distance.write_unaligned(distance.read_unaligned().wrapping_add((start as u64).wrapping_sub(thunk) as u32));
        }
        code.put(first);
        code.put_relative(&[0x48, 0x8d, 0x0d], start.add(moves) as u64); // lea rcx
        code.put(&far_jump(hook as usize as u64));
        divert(start as u64, thunk);
    }
}
