//! Has the programs and libraries that a running job takes up hooked, where their system calls bypass a shared libc,
//! shows the agent where to look in its io_urings, and shows the MPI shim what to rewrite in its guest.

use super::Watch;
use super::notices::answer;
use ckpt_abi::arch::OwnSite;
use ckpt_abi::notice::{ALL_FOUND, LOADED, Notice, PREFIXES_AT_ONCE, RING, UNFOLLOWED_RINGS};
use ckpt_core::descriptors::ring_queue;
use ckpt_core::freeze::{describe, hook_next_program};
use ckpt_core::lock;
use ckpt_core::own_calls::{self, Unhookable};
use ckpt_core::{guest_code, proc, sys};
use nix::unistd::Pid;
use std::os::fd::OwnedFd;
use std::sync::mpsc::Receiver;
use zerocopy::IntoBytes;

/// A process, its thread that is about to start a static or Go program, and the connection on which that waits.
pub type Start = (Pid, i32, OwnedFd);

/// This has a thread of its own, since a program may send notices before it can be hooked.
pub fn follow_starts(starts: Receiver<Start>, watch: &Watch) {
    for (process, caller, socket) in starts {
        let is_caller = |thread: &Pid| proc::inner_id(*thread).is_ok_and(|inner| inner == caller);
        let thread = proc::threads(process).into_iter().find(is_caller).unwrap_or(process);
        let hooked = hook_next_program(process, thread, &watch.job.preload.settings, || answer(&socket));
        hooked.unwrap_or_else(|cause| lose_track(process, cause, watch));
    }
}

/// Deals with `LOADED` and `UNHOOKED`. Before the first checkpoint there is nothing to journal.
pub fn hear(process: Pid, notice: Notice, socket: &OwnedFd, watch: &Watch) {
    if !lock(&watch.witness).journal.has_begun() {
        return;
    }
    let plan = match notice.kind {
        LOADED => own_calls::newly_loaded(process, Some(notice.detail).filter(|fd| *fd >= 0), &watch.job.preload),
        _ => Err(own_calls::failed("its code".as_ref(), notice.detail)),
    };
    let send = |sites: &Vec<OwnSite>| match sys::send(socket, sites.as_slice().as_bytes(), &[], libc::MSG_DONTWAIT) {
        Err(nix::Error::EAGAIN) => Err(own_calls::failed("its code".as_ref(), libc::ENOSPC)),
        _ => Ok(()),
    };
    plan.and_then(|plan| plan.iter().try_for_each(send)).unwrap_or_else(|cause| lose_track(process, cause, watch));
}

/// Deals with `RING` and `UNFOLLOWED_RING`.
pub fn hear_of_ring(process: Pid, notice: Notice, socket: &OwnedFd, watch: &Watch) {
    let cause = match (notice.kind == RING).then(|| ring_queue(process, notice.detail)) {
        Some(Ok(queue)) => {
            _ = sys::send(socket, queue.as_bytes(), &[], libc::MSG_DONTWAIT);
            return;
        }
        Some(Err(error)) => format!("{error:#}"),
        None => UNFOLLOWED_RINGS.get(notice.detail as usize).copied().unwrap_or_default().into(),
    };
    lose_track(process, Unhookable(format!("it has an io_uring, and {cause}")), watch);
}

/// Deals with `GUEST_CODE`.
pub fn show_prefixes(process: Pid, notice: Notice, socket: &OwnedFd) -> Option<()> {
    let mappings = guest_code::prefixes(process, Some(notice.detail).filter(|fd| *fd >= 0))?;
    let mut messages = mappings.iter().flat_map(|places| places.chunks(PREFIXES_AT_ONCE)).chain([&[ALL_FOUND][..]]);
    messages.try_for_each(|message| sys::send(socket, message.as_bytes(), &[], libc::MSG_DONTWAIT).ok().map(drop))
}

fn lose_track(process: Pid, cause: Unhookable, watch: &Watch) {
    let cause = anyhow::Error::from(cause).context(describe(process));
    watch.journalled(lock(&watch.witness).journal.lose_track(cause));
}
