//! Tells the supervisor which files the job is about to change, and which inputs it reads.

use super::{Call, tell};
use crate::settings;
use crate::sys::{gettid, string, sys, until_zero};
use ckpt_abi::elf::{HEAD_BYTES, bypasses_libc};
use ckpt_abi::notice::{CHANGE_MODE, CREATE, Notice, OPEN, REMOVE, RENAME, START, TRUNCATE, WATCH};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use libc::*;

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
        SYS_truncate => (TRUNCATE, 0, (HERE, a), nothing),
        SYS_ftruncate if shortens(a, b) => (TRUNCATE, 0, (a, 0), nothing),
        SYS_chmod => (CHANGE_MODE, 0, (HERE, a), nothing),
        SYS_fchmod => (CHANGE_MODE, 0, (a, 0), nothing),
        SYS_fchmodat | SYS_fchmodat2 => (CHANGE_MODE, 0, (a, b), nothing),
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
        SYS_io_uring_setup | SYS_io_uring_enter => return super::rings::announce(call),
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
        TRUNCATE | CHANGE_MODE => true,
        _ => !paths[0].is_empty() && paths[0] != b"/dev/null",
    };
    if news && paths.iter().all(|path| path.len() < PATH_MAX as usize) {
        tell(Notice { kind, detail, directories: [first.0 as i32, second.0 as i32] }, paths);
    }
    if call.number == SYS_execve && needs_hooking(a) {
        tell(Notice { kind: START, detail: gettid(), directories: [AT_FDCWD; 2] }, [&[], &[]]);
    }
}

/// A program that gains privileges would not get them while it is traced.
#[inline(never)]
fn needs_hooking(program: u64) -> bool {
    let mut head = [0; HEAD_BYTES];
    // SAFETY: the program passes this to the kernel as a path, and the status is plain integers.
    unsafe {
        let mut status: stat = core::mem::zeroed();
        let runs = sys!(SYS_stat, program, &raw mut status) == 0
            && status.st_mode & (S_IFMT | S_ISUID | S_ISGID) == S_IFREG
            && status.st_mode & 0o111 != 0;
        let file = if runs { sys!(SYS_open, program, O_RDONLY | O_CLOEXEC) } else { -1 };
        if file >= 0 {
            sys!(SYS_read, file, head.as_mut_ptr(), head.len());
            sys!(SYS_close, file);
        }
    }
    bypasses_libc(&head)
}

/// Fortran truncates a file where it has just written its end, which loses nothing.
fn shortens(fd: u64, length: u64) -> bool {
    // SAFETY: the status is plain integers, which the call fills in.
    unsafe {
        let mut status: stat = core::mem::zeroed();
        sys!(SYS_fstat, fd, &raw mut status) == 0 && status.st_nlink > 0 && (length as i64) < status.st_size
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
    let is_under = |directory: &[u8; 256]| {
        directory.iter().zip(path).take_while(|(ours, _)| **ours != 0).all(|(ours, theirs)| ours == theirs)
    };
    if absolute && !settings().directory.iter().any(is_under) {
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
