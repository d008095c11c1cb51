//! What the shim asks of the agent.

use crate::words::{Word, words};
use std::ffi::CStr;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::LazyLock;

/// They are looked up on the program's thread, which may be holding the linker's lock.
static EXPORTS: LazyLock<[Word; 3]> = LazyLock::new(|| {
    // SAFETY: the names end with zeros. The agent has loaded the shim, so its functions are there.
    let find = |name: &CStr| Word(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) } as usize);
    [c"ckpt_agent_attach", c"ckpt_agent_announce", c"ckpt_agent_call"].map(find)
});

pub fn find_exports() {
    LazyLock::force(&EXPORTS);
}

fn owned(fd: Word) -> Option<OwnedFd> {
    // SAFETY: the agent has just made it.
    (fd.int() >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd.int()) })
}

/// A new connection to the supervisor, which has begun with this notice.
pub fn attach(kind: u32, detail: i32) -> Option<OwnedFd> {
    owned(EXPORTS[0].call(&words![kind, detail]))
}

/// Has the supervisor record how to undo what the guest is about to do to a file.
pub fn announce(kind: u32, detail: i32, path: &CStr) {
    EXPORTS[1].call(&words![kind, detail, path]);
}

/// Opens a file without the supervisor's hearing of it.
pub fn open_unheard(path: &CStr, flags: i32) -> Option<OwnedFd> {
    let args = words![path, flags | libc::O_CLOEXEC, 0, 0, 0, 0];
    owned(EXPORTS[2].call(&words![libc::SYS_open, &args]))
}
