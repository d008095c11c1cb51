//! Follows directories that have moved since the job started, for the absolute paths that it remembers.

use super::{Call, Outcome};
use crate::settings;
use crate::sys::{string, until_zero};
use libc::*;

const PATH_BYTES: usize = PATH_MAX as usize;

#[rustfmt::skip]
const FIRST: &[i64] = &[
    SYS_open, SYS_creat, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_execve, SYS_chdir, SYS_mkdir, SYS_mknod,
    SYS_rmdir, SYS_unlink, SYS_truncate, SYS_chmod, SYS_chown, SYS_lchown, SYS_statfs, SYS_getxattr, SYS_lgetxattr,
    SYS_listxattr, SYS_llistxattr, SYS_setxattr, SYS_lsetxattr, SYS_symlink, SYS_symlinkat, SYS_link, SYS_rename,
];
#[rustfmt::skip]
const SECOND: &[i64] = &[
    SYS_openat, SYS_openat2, SYS_newfstatat, SYS_statx, SYS_faccessat, SYS_faccessat2, SYS_readlinkat, SYS_execveat,
    SYS_mkdirat, SYS_mknodat, SYS_unlinkat, SYS_fchmodat, SYS_fchmodat2, SYS_fchownat, SYS_utimensat,
    SYS_inotify_add_watch, SYS_linkat, SYS_renameat, SYS_renameat2,
];
/// Calls whose second argument is a socket address, which may hold a path.
const ADDRESSED: &[i64] = &[SYS_bind, SYS_connect];
pub const CALLS: [&[i64]; 3] = [FIRST, SECOND, ADDRESSED];

/// Which arguments of a call are paths.
#[allow(non_upper_case_globals)]
pub fn path_arguments(number: i64) -> &'static [usize] {
    match number {
        SYS_symlink | SYS_link | SYS_rename => &[0, 1],
        SYS_symlinkat => &[0, 2],
        SYS_linkat | SYS_renameat | SYS_renameat2 => &[1, 3],
        _ if FIRST.contains(&number) => &[0],
        _ if SECOND.contains(&number) => &[1],
        _ => &[],
    }
}

pub fn are_any() -> bool {
    settings().moves[0] != 0
}

/// Writes where `path` is now, with a zero after it, and gives its length. Nothing if it has not moved or does not fit.
fn moved(path: &[u8], out: &mut [u8]) -> Option<usize> {
    let is_under = |top: &[u8]| path.strip_prefix(top).is_some_and(|rest| matches!(rest, [] | [b'/', ..]));
    let mut names = settings().moves.split(|byte| *byte == 0).take_while(|name| !name.is_empty());
    let mut pairs = core::iter::from_fn(|| names.next().zip(names.next()));
    let (old, new) = pairs.find(|(old, new)| is_under(old) && !(new.len() > old.len() && is_under(new)))?;
    let (rest, length) = (&path[old.len()..], new.len() + path.len() - old.len());
    let whole = new.iter().chain(rest).chain(&[0]);
    out.get_mut(..=length)?.iter_mut().zip(whole).for_each(|(place, byte)| *place = *byte);
    Some(length)
}

#[inline(never)]
pub fn translate(given: Call, next: fn(Call) -> Outcome) -> Outcome {
    let (mut call, mut rooms) = (given, [[0; PATH_BYTES]; 2]);
    let [_, address, length, ..] = given.args.map(|arg| arg as usize);
    if ADDRESSED.contains(&call.number) && address != 0 && length as u32 as usize <= size_of::<sockaddr_un>() {
        // SAFETY: the program passes this to the kernel as an address of that length.
        let address = unsafe { core::slice::from_raw_parts(address as *const u8, length as u32 as usize) };
        let (family, room) = ((AF_UNIX as u16).to_ne_bytes(), &mut rooms[0][..size_of::<sockaddr_un>()]);
        if let Some(length) = address.strip_prefix(&family).and_then(|path| moved(until_zero(path), &mut room[2..])) {
            room[..2].copy_from_slice(&family);
            (call.args[1], call.args[2]) = (room.as_ptr() as u64, length as u64 + 3);
        }
    }
    for (argument, room) in path_arguments(call.number).iter().zip(&mut rooms) {
        // SAFETY: the program passes this to the kernel as a path.
        if moved(unsafe { string(call.args[*argument]) }, room).is_some() {
            call.args[*argument] = room.as_ptr() as u64;
        }
    }
    next(call).or_else(|| (call != given).then(|| call.make()))
}
