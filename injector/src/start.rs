//! What the agent does when it is preloaded. It is linked to run before every other constructor, so no thread exists.

use crate::launchers::Role;
use crate::library::linker;
use crate::sys::{string, sys};
use crate::{STATE, hooks, launchers, mpi, settings};
use ckpt_abi::settings::{Alias, MARKER};
use core::sync::atomic::Ordering::{Relaxed, Release};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(i32, *const u64, *mut u64) = start;

unsafe extern "C" fn start(_: i32, arguments: *const u64, environment: *mut u64) {
    // Only glibc's linker passes the arguments, and only glibc's calls are hooked.
    if let Some(linker) = linker().next() {
        // SAFETY: the linker passes the environment, and defines the symbol as a `ptrdiff_t`.
        unsafe {
            match launchers::hand_over(arguments, environment) {
                Role::InJob => {}
                Role::Launching => return hooks::in_launcher(),
                Role::Bystander => return,
            }
            hide(environment);
            if let Some(offset) = linker.address(b"__rseq_offset") {
                STATE.rseq_offset.store(*(offset as *const u64), Relaxed);
            }
        }
        hooks::at_start();
        mpi::at_start();
        if map_aliases() {
            hooks::after_restart();
            hooks::ids::adopt_thread();
        }
    }
    STATE.ready.store(1, Release);
    hooks::signals::at_start();
    hooks::linger();
}

/// Takes the two entries that brought the agent off the end of the environment. Some runtimes find the auxiliary
/// vector by walking past the environment, so the gap becomes an entry of that vector which means nothing.
unsafe fn hide(environment: *mut u64) {
    // SAFETY: the list ends with a null pointer.
    unsafe {
        let count = (0..).take_while(|index| *environment.add(*index) != 0).count();
        if count >= 2
            && string(*environment.add(count - 1)) == MARKER.to_bytes()
            && string(*environment.add(count - 2)).starts_with(hooks::exec::PRELOAD)
        {
            *environment.add(count - 2).cast() = [0, libc::AT_IGNORE, 0];
        }
    }
}

/// Maps the table that a restart has left at the end of the preloaded file, and says whether this process needs it.
fn map_aliases() -> bool {
    let [offset, count] = settings().aliases;
    if count == 0 {
        return false;
    }
    let length = count as usize * size_of::<Alias>();
    // SAFETY: the path ends with a zero, and the mapping is new.
    let table = unsafe {
        let file = sys!(SYS_open, settings().preload.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        let table = sys!(SYS_mmap, 0, length, libc::PROT_READ, libc::MAP_PRIVATE, file, offset);
        sys!(SYS_close, file);
        table
    };
    if table > 0 {
        STATE.aliases[0].store(table as u64, Relaxed);
        STATE.aliases[1].store(count, Relaxed);
    }
    table > 0
}
