//! Keeps launchers and their daemons alive through the signal that ends a scheduler's job, so that its ranks can be saved.
//!
//! Nothing is lost by that: the launcher's stand-in gets the signal too, and passes it on if no checkpoint comes of it.

use super::Call;
use super::signals::{is_fatal, is_taken_over};
use crate::sys::sys;
use ckpt_abi::notice::SHIELD;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

static IS_UP: AtomicBool = AtomicBool::new(false);

pub fn raise() {
    IS_UP.store(true, Relaxed);
}

pub fn is_up() -> bool {
    IS_UP.load(Relaxed)
}

/// Another user's process is a scheduler's daemon. Of any other the supervisor knows, if it is on this node.
pub fn absorbs(info: &libc::siginfo_t) -> bool {
    if !is_fatal(info.si_signo) || info.si_code != libc::SI_USER {
        return false;
    }
    // SAFETY: that code means that the sender is given.
    unsafe { i64::from(info.si_uid()) != sys!(SYS_getuid) || is_taken_over(SHIELD, info) }
}

/// `srun` takes its signals with `sigwait`.
pub fn wait(mut call: Call) -> i64 {
    // SAFETY: the details are plain integers.
    let mut own: libc::siginfo_t = unsafe { core::mem::zeroed() };
    if call.args[1] == 0 {
        call.args[1] = &raw mut own as u64;
    }
    loop {
        let signal = call.make();
        // SAFETY: the call has filled it in.
        if signal <= 0 || !absorbs(unsafe { &*(call.args[1] as *const libc::siginfo_t) }) {
            return signal;
        }
    }
}
