//! System calls, made without libc: `errno` and the thread's other state stay as the program left them.

use crate::arch;
use ckpt_abi::socket_name;
use core::ffi::CStr;

/// Makes a system call, and gives its result or a negated error number.
macro_rules! sys {
    ($number:ident $(, $arg:expr)* $(,)?) => {
        $crate::sys::call(libc::$number, [$($arg as u64),*])
    };
}
pub(crate) use sys;

/// # Safety
/// The arguments must be what the call needs, and the call must leave the agent's own memory alone.
#[inline(always)]
pub unsafe fn call<const N: usize>(number: i64, given: [u64; N]) -> i64 {
    let mut args = [0; 6];
    args[..N].copy_from_slice(&given);
    // SAFETY: the caller's promise.
    unsafe { arch::syscall(number as u64, &args) }
}

pub const fn error(number: i32) -> i64 {
    -(number as i64)
}

/// Repeats a call for as long as signal handlers interrupt it.
pub fn insist(mut call: impl FnMut() -> i64) -> i64 {
    loop {
        match call() {
            result if result == error(libc::EINTR) => {}
            result => return result,
        }
    }
}

/// The string that a system call's argument points to.
///
/// # Safety
/// `address` is 0, or a string that outlives the result.
pub unsafe fn string<'a>(address: u64) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if address == 0 { &[] } else { unsafe { CStr::from_ptr(address as *const _) }.to_bytes() }
}

pub fn until_zero(bytes: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}

/// Changes the calling thread's signal mask, and gives the earlier one.
pub fn mask_signals(how: i32, set: u64) -> u64 {
    let mut earlier = 0u64;
    // SAFETY: both sets are 8 bytes long.
    unsafe { sys!(SYS_rt_sigprocmask, how, &raw const set, &raw mut earlier, 8) };
    earlier
}

pub fn getpid() -> i32 {
    // SAFETY: it takes no arguments.
    unsafe { sys!(SYS_getpid) as i32 }
}

pub fn gettid() -> i32 {
    // SAFETY: it takes no arguments.
    unsafe { sys!(SYS_gettid) as i32 }
}

/// Makes a descriptor, even if the program has used up all that its soft limit allows.
pub fn beyond_limit(make: impl Fn() -> i64) -> i64 {
    let (mut made, mut limits) = (make(), [0u64; 2]);
    // SAFETY: each pointer is to a soft and a hard limit.
    unsafe {
        if made == error(libc::EMFILE) && sys!(SYS_getrlimit, libc::RLIMIT_NOFILE, &raw mut limits) == 0 {
            let raised = [limits[1]; 2];
            sys!(SYS_setrlimit, libc::RLIMIT_NOFILE, &raw const raised);
            made = make();
            sys!(SYS_setrlimit, libc::RLIMIT_NOFILE, &raw const limits);
        }
    }
    made
}

/// A connection to the supervisor.
pub struct Socket(pub i64);

impl Socket {
    /// Anyone may bind an abstract name that has become free, so the listener must be this user's, or root's.
    pub fn connect(token: u64) -> Option<Self> {
        #[repr(C)]
        struct Address(u16, [u8; 22]);
        let address = Address(libc::AF_UNIX as u16, socket_name(token));
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let mut length = size_of_val(&peer) as u32;
        // SAFETY: each pointer is to a local of the stated size.
        unsafe {
            let fd = beyond_limit(|| sys!(SYS_socket, libc::AF_UNIX, libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC));
            let socket = (fd >= 0).then(|| Self(fd))?;
            let trusted = insist(|| sys!(SYS_connect, fd, &raw const address, size_of_val(&address))) == 0
                && sys!(SYS_getsockopt, fd, libc::SOL_SOCKET, libc::SO_PEERCRED, &raw mut peer, &raw mut length) == 0
                && (peer.uid == 0 || i64::from(peer.uid) == sys!(SYS_geteuid));
            trusted.then_some(socket)
        }
    }

    pub fn send(&self, parts: &[libc::iovec]) -> bool {
        // SAFETY: an empty header is all zeros, and the kernel only reads the parts.
        unsafe {
            let mut message: libc::msghdr = core::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_ptr().cast_mut(), parts.len());
            insist(|| sys!(SYS_sendmsg, self.0, &raw const message, libc::MSG_NOSIGNAL)) > 0
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { sys!(SYS_close, self.0) };
    }
}

pub fn part<T: ?Sized>(value: &T) -> libc::iovec {
    libc::iovec { iov_base: core::ptr::from_ref(value).cast_mut().cast(), iov_len: size_of_val(value) }
}
