//! What the shim and the stand-in for a launcher ask of the agent, which alone knows who the supervisor is now.

use crate::arch;
use crate::hooks::{send, tell};
use crate::sys::string;
use ckpt_abi::notice::Notice;

/// Gives a connection to the supervisor that has begun with a notice of this kind, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn ckpt_agent_attach(kind: u32, detail: i32) -> i32 {
    let socket = send(Notice { kind, detail, directories: [0; 2] }, [&[], &[]]);
    socket.map_or(-1, |socket| core::mem::ManuallyDrop::new(socket).0 as i32)
}

/// Announces what the guest is about to do to a file.
///
/// # Safety
/// `path` ends with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ckpt_agent_announce(kind: u32, detail: i32, path: *const u8) {
    // SAFETY: the caller's promise.
    tell(Notice { kind, detail, directories: [libc::AT_FDCWD; 2] }, [unsafe { string(path as u64) }, &[]]);
}

/// Makes a system call that no hook sees.
///
/// # Safety
/// That of the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ckpt_agent_call(number: u64, args: &[u64; 6]) -> i64 {
    // SAFETY: the caller's promise.
    unsafe { arch::syscall(number, args) }
}
