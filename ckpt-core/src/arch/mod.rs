//! Everything that is particular to x86-64.

pub mod cpu;
pub mod function;
pub mod interrupted;
pub mod prefixes;
pub mod registers;
pub mod vector;

/// The end of the address space that a process has unless it asks for more.
pub const USER_END: u64 = 0x7fff_ffff_f000;

pub const ARCH_GET_XCOMP_PERM: i32 = 0x1022;
pub const ARCH_REQ_XCOMP_PERM: i32 = 0x1023;
/// What glibc puts before the abort handler of a restartable sequence.
pub const RSEQ_SIGNATURE: u32 = 0x5305_3053;
pub const RSEQ_UNREGISTER: i32 = 1;

/// A function that returns `-ENOSYS`.
pub const NOT_IMPLEMENTED: [u8; 8] = [0x48, 0xc7, 0xc0, 0xda, 0xff, 0xff, 0xff, 0xc3];

/// Code at `from` that jumps to `to`, less than 2 GiB away. The vDSO's entry points may be only five bytes long.
pub fn near_jump(from: u64, to: u64) -> Vec<u8> {
    [&[0xe9][..], &(to.wrapping_sub(from + 5) as u32).to_le_bytes()].concat()
}

/// Leaves this program for an agent's entry point, on the agent's stack.
///
/// # Safety
/// The layout is that of an agent in this process, every signal is blocked, and no other thread runs.
pub unsafe fn enter(layout: &ckpt_abi::Layout, token: u64) -> ! {
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!("mov rsp, {}", "jmp {}", in(reg) layout.stack, in(reg) layout.enter, in("rdi") token, in("rsi") 1, options(noreturn))
    }
}

/// Has a thread that is stopped under ptrace end its process with this status when it goes on.
pub fn force_exit(thread: nix::unistd::Pid, status: u8) -> nix::Result<()> {
    let own = nix::sys::ptrace::getregs(thread)?;
    let [low, high] = ckpt_abi::arch::SYSCALL;
    // The word lies within one page, and the code that it replaces is never run again.
    let rip = own.rip & !7;
    nix::sys::ptrace::write(thread, rip as *mut _, i16::from_le_bytes([low, high]).into())?;
    let (rax, rdi) = (libc::SYS_exit_group as u64, status.into());
    nix::sys::ptrace::setregs(thread, libc::user_regs_struct { rip, rax, rdi, orig_rax: u64::MAX, ..own })
}
