//! What a running job tells the supervisor before it acts.
//!
//! A notice is one message on a connection of its own: a [`Notice`], then two paths, each ended by a zero. The
//! thread waits until the supervisor answers with one byte.

use libc::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
pub struct Notice {
    pub kind: u32,
    pub detail: i32,
    /// The descriptors that the paths are relative to.
    pub directories: [i32; 2],
}

/// The system calls that may lead to a notice about a path.
#[rustfmt::skip]
pub const FILE_CALLS: &[i64] = &[
    SYS_open, SYS_openat, SYS_openat2, SYS_creat, SYS_truncate, SYS_mkdir, SYS_mkdirat, SYS_mknod, SYS_mknodat,
    SYS_link, SYS_linkat, SYS_symlink, SYS_symlinkat, SYS_unlink, SYS_unlinkat, SYS_rmdir, SYS_rename, SYS_renameat,
    SYS_renameat2, SYS_chdir, SYS_fchdir, SYS_bind, SYS_inotify_add_watch, SYS_ftruncate, SYS_chmod, SYS_fchmod,
    SYS_fchmodat, SYS_fchmodat2, SYS_execve, SYS_io_uring_setup, SYS_io_uring_enter,
];

/// The path is about to be opened; `detail` holds the flags.
pub const OPEN: u32 = 0;
/// A directory, link or special file is about to be made.
pub const CREATE: u32 = 1;
pub const REMOVE: u32 = 2;
/// `detail` holds the flags of `renameat2`.
pub const RENAME: u32 = 3;
/// A `SIGTERM` has come; `detail` is its sender. It is delivered when the connection closes.
pub const TERMINATE: u32 = 4;
/// The path is about to be watched with inotify, which does not tell the paths of its watches.
pub const WATCH: u32 = 5;
/// A file is about to be made shorter. Here and below, an empty path means the descriptor itself.
pub const TRUNCATE: u32 = 6;
pub const CHANGE_MODE: u32 = 7;
/// A thread is about to start a program that [bypasses libc](crate::elf::bypasses_libc); `detail` is its id.
pub const START: u32 = 8;
/// The program has started, or its linker has mapped a library from the descriptor `detail`, which is otherwise -1.
/// Before the answer come the [`OwnSite`](crate::arch::OwnSite)s to hook, each message with some of one mapping's.
pub const LOADED: u32 = 9;
/// Some of those could not be hooked; `detail` is the error.
pub const UNHOOKED: u32 = 10;
/// The program is starting MPI; `detail` is the descriptor of an empty file, for the shim.
pub const SHIM: u32 = 11;
/// The connection goes on as the link to a shim, or to the stand-in for a launcher.
pub const LIBRARY: u32 = 12;
pub const STEP: u32 = 13;
/// Like [`TERMINATE`], from a launcher, which must not wait for a checkpoint. An answer means that the signal is dropped.
pub const SHIELD: u32 = 14;
/// The same, from a process that uses MPI, and so may have to go on for a checkpoint to be possible. The first of
/// `directories` is the signal. An answer means that the supervisor takes it over.
pub const DEFER: u32 = 15;
/// The job has got hold of a System V object: add its [`kind`](crate::settings::Alias::kind). `detail` is its real id,
/// or -1 if the agent cannot know that.
pub const IPC: u32 = 16;
/// The process is about to die of the signal in `detail`. A [`Crash`] takes the place of the first path.
pub const CRASH: u32 = 32;
/// It has been refused memory, and has a limit on that.
pub const STARVED: u32 = 33;
/// The connection goes on as [`calls`](crate::calls) says: for a process's holds and hooks, or for `ckpt_checkpoint`.
pub const LIAISON: u32 = 34;
pub const CALL: u32 = 35;
/// Requests are about to be submitted to the io_uring at the descriptor `detail`. A [`Queue`] comes before the answer,
/// unless they cannot be found.
pub const RING: u32 = 36;
/// An io_uring is about to act in a way that cannot be announced; `detail` is the index of the cause in [`UNFOLLOWED_RINGS`].
pub const UNFOLLOWED_RING: u32 = 37;
pub const UNFOLLOWED_RINGS: [&str; 3] = [
    "a kernel thread takes its requests (IORING_SETUP_SQPOLL)",
    "it is used through a registered descriptor",
    "it makes changes to files that wait for one another",
];
pub const POLLED: i32 = 0;
pub const REGISTERED: i32 = 1;
pub const CHAINED: i32 = 2;

/// An MPI guest has mapped code from the descriptor `detail`; with -1 this is about all its code. Before the answer
/// come the addresses of the [prefixes](crate::arch::FS_PREFIX) by which that reaches a thread's record, each message
/// with some of one mapping's, and then [`ALL_FOUND`] alone, if they surely are.
pub const GUEST_CODE: u32 = 38;
pub const PREFIXES_AT_ONCE: usize = 512;
pub const ALL_FOUND: u64 = 0;

/// Where an io_uring's waiting requests are.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Queue {
    /// The addresses of the two counts.
    pub head: u64,
    pub tail: u64,
    /// 0 if requests are taken in the order of their places.
    pub indexes: u64,
    pub requests: u64,
    pub places: u32,
    pub request_bytes: u16,
    /// 0 if this holds only for the requests that wait now.
    pub lasts: u16,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Crash {
    pub instruction: u64,
    pub stack: u64,
    /// That of the signal's details.
    pub code: i32,
    /// Zero if another process has sent it.
    pub is_own: u32,
}
