//! The agent's functions, found at run time so that the same binary runs without it.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute_copy;
use std::sync::LazyLock;

pub struct Agent {
    pub checkpoint: extern "C" fn() -> c_int,
    pub hold: extern "C" fn(),
    pub release: extern "C" fn(),
    pub exclude: unsafe extern "C" fn(*mut c_void, usize) -> c_int,
    pub on: unsafe extern "C" fn(c_int, unsafe extern "C" fn(*mut c_void), *mut c_void) -> c_int,
}

pub static AGENT: LazyLock<Option<Agent>> = LazyLock::new(|| {
    // SAFETY: each field has the type with which the agent defines that name.
    unsafe {
        Some(Agent {
            checkpoint: find(c"ckpt_checkpoint")?,
            hold: find(c"ckpt_hold")?,
            release: find(c"ckpt_release")?,
            exclude: find(c"ckpt_exclude")?,
            on: find(c"ckpt_on")?,
        })
    }
});

/// # Safety
///
/// `F` is the type of a pointer to the function of that name.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: the caller vouches for the type, and the agent is never unloaded.
    (!address.is_null()).then(|| unsafe { transmute_copy(&address) })
}
