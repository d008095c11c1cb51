//! Tells the supervisor which files the job is about to change, and which inputs it reads.

use super::{Call, tell};
use crate::settings;
use crate::sys::{string, sys, until_zero};
use ckpt_abi::notice::{CREATE, Notice, OPEN, REMOVE, RENAME, WATCH};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use libc::*;

#[rustfmt::skip]
pub const CALLS: &[i64] = &[
    SYS_open, SYS_openat, SYS_openat2, SYS_creat, SYS_truncate, SYS_mkdir, SYS_mkdirat, SYS_mknod, SYS_mknodat,
    SYS_link, SYS_linkat, SYS_symlink, SYS_symlinkat, SYS_unlink, SYS_unlinkat, SYS_rmdir, SYS_rename, SYS_renameat,
    SYS_renameat2, SYS_chdir, SYS_fchdir, SYS_bind, SYS_inotify_add_watch,
];

/// Hashes of the paths that this process has reported reading. A collision of slots only costs another notice.
static READ: [AtomicU64; 512] = [const { AtomicU64::new(0) }; 512];
/// Counts changes of directory, which give relative paths a new meaning.
static MOVES: AtomicU64 = AtomicU64::new(0);

const HERE: u64 = AT_FDCWD as u64;

pub fn announce(call: &Call) {
    let [a, b, c, d, e, _] = call.args;
    let nothing = (HERE, 0);
    #[allow(non_upper_case_globals)]
    let (kind, detail, first, second) = match call.number {
        SYS_openat => (OPEN, c as i32, (a, b), nothing),
        SYS_open => (OPEN, b as i32, (HERE, a), nothing),
        // SAFETY: the flags come first in `struct open_how`.
        SYS_openat2 if c != 0 => (OPEN, unsafe { *(c as *const i32) }, (a, b), nothing),
        SYS_execve => (OPEN, O_RDONLY, (HERE, a), nothing),
        SYS_creat => (OPEN, O_WRONLY | O_CREAT | O_TRUNC, (HERE, a), nothing),
        SYS_truncate => (OPEN, O_WRONLY | O_TRUNC, (HERE, a), nothing),
        SYS_mkdir | SYS_mknod => (CREATE, 0, (HERE, a), nothing),
        SYS_mkdirat | SYS_mknodat => (CREATE, 0, (a, b), nothing),
        SYS_link | SYS_symlink => (CREATE, 0, (HERE, b), nothing),
        SYS_symlinkat => (CREATE, 0, (b, c), nothing),
        SYS_linkat => (CREATE, 0, (c, d), nothing),
        SYS_unlink | SYS_rmdir => (REMOVE, 0, (HERE, a), nothing),
        SYS_unlinkat => (REMOVE, 0, (a, b), nothing),
        SYS_rename => (RENAME, 0, (HERE, a), (HERE, b)),
        SYS_renameat => (RENAME, 0, (a, b), (c, d)),
        SYS_renameat2 => (RENAME, e as i32, (a, b), (c, d)),
        SYS_bind => return announce_socket(b, c as u32 as usize),
        SYS_inotify_add_watch => (WATCH, 0, (HERE, b), nothing),
        SYS_chdir | SYS_fchdir => {
            MOVES.fetch_add(1, Relaxed);
            return;
        }
        _ => return,
    };
    // SAFETY: the program passes these to the kernel as paths.
    let paths = unsafe { [string(first.1), string(second.1)] };
    let news = match kind {
        OPEN if detail & (O_DIRECTORY | O_PATH) != 0 => false,
        OPEN if detail & (O_ACCMODE | O_CREAT | O_TRUNC) == O_RDONLY => is_new_input(first.0 as i32, paths[0]),
        _ => !paths[0].is_empty() && paths[0] != b"/dev/null",
    };
    if news && paths.iter().all(|path| path.len() < PATH_MAX as usize) {
        tell(Notice { kind, detail, directories: [first.0 as i32, second.0 as i32] }, paths);
    }
}

fn announce_socket(address: u64, length: usize) {
    if address == 0 || length > size_of::<sockaddr_un>() {
        return;
    }
    // SAFETY: the program passes this to the kernel as an address of that length.
    let address = unsafe { core::slice::from_raw_parts(address as *const u8, length) };
    let path = address.strip_prefix(&(AF_UNIX as u16).to_ne_bytes()).map(until_zero);
    if let Some(path) = path.filter(|path| !path.is_empty()) {
        tell(Notice { kind: CREATE, detail: 0, directories: [AT_FDCWD; 2] }, [path, &[]]);
    }
}

fn is_new_input(directory: i32, path: &[u8]) -> bool {
    let absolute = path.starts_with(b"/");
    if absolute && !settings().directory.iter().zip(path).all(|(ours, theirs)| ours == theirs || *ours == 0) {
        return false;
    }
    let start = if absolute { 1 } else { MOVES.load(Relaxed) << 8 | 2 };
    let hash = path
        .iter()
        .fold(start, |hash, byte| (hash.rotate_left(23) ^ u64::from(*byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let slot = &READ[(hash >> 40) as usize % READ.len()];
    // What a descriptor stands for changes unseen, so paths from one are not remembered.
    let memorable = absolute || directory == AT_FDCWD;
    if memorable && slot.load(Relaxed) == hash {
        return false;
    }
    // SAFETY: the path is still followed by its zero.
    let exists = unsafe { sys!(SYS_faccessat, directory, path.as_ptr(), F_OK) } == 0;
    if exists && memorable {
        slot.store(hash, Relaxed);
    }
    exists
}
