//! Notes the use of priority-inheriting mutexes. The kernel reads their owners' ids from memory, so those cannot be
//! translated, and nothing else shows that a program has such a mutex.

use crate::library::c_libraries;
use crate::{STATE, settings};
use core::sync::atomic::Ordering::Relaxed;

type SetProtocol = unsafe extern "C" fn(*mut libc::pthread_mutexattr_t, i32) -> i32;

/// # Safety
/// That of libc's function, which this stands in front of.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pthread_mutexattr_setprotocol(
    attributes: *mut libc::pthread_mutexattr_t,
    protocol: i32,
) -> i32 {
    if protocol == libc::PTHREAD_PRIO_INHERIT {
        if settings().translate_ids != 0 {
            return libc::ENOTSUP;
        }
        STATE.inherits_priority.store(1, Relaxed);
    }
    let own = c_libraries().find_map(|library| library.address(b"pthread_mutexattr_setprotocol"));
    // SAFETY: the caller's promise.
    own.map_or(libc::ENOTSUP, |own| unsafe { core::mem::transmute::<u64, SetProtocol>(own)(attributes, protocol) })
}
