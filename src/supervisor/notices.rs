//! Answers the notices that the job's agents send. The job waits for each, so this thread does nothing else.

use super::new_code::{self, Start};
use super::{Event, Watch};
use crate::ranks::hub::spawn;
use crate::ranks::protocol::Failure;
use ckpt_abi::notice::{LIBRARY, LOADED, Notice, SHIELD, SHIM, START, STEP, TERMINATE, UNHOOKED};
use ckpt_core::capture::lock;
use ckpt_core::proc;
use ckpt_core::sys::{self, Listener, Peer};
use ckpt_mpi_coord::Link;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use zerocopy::FromBytes;

/// How long a process's `SIGTERM` is held back, in case the supervisor is about to be sent one too.
pub(super) const HOLD: Duration = Duration::from_millis(300);
const HOLD_POLL: u16 = 20;

pub fn answer(socket: &OwnedFd) {
    _ = sys::send(socket, &[0], &[], libc::MSG_DONTWAIT);
}

/// After a restart the number may lead to something else, so only the agent's own empty file is written.
fn give_shim(process: Pid, number: i32) {
    static SHIM: &[u8] = include_bytes!(env!("SHIM"));
    let (name, expected) = (format!("fd/{number}"), format!("/memfd:{}", ckpt_abi::mpi::SHIM_NAME.to_string_lossy()));
    if proc::link(process, &name).is_ok_and(|link| link.to_string_lossy().starts_with(&expected)) {
        _ = std::fs::write(proc::path(process, &name), SHIM);
    }
}

fn serve_link(kind: u32, socket: OwnedFd, process: Pid, watch: &Watch) {
    match &watch.steps {
        _ if kind == LIBRARY => watch.hub.serve_library(Link::new(socket)),
        Some(steps) => {
            // The stand-in goes on waiting, since the lines after it would act on half-done work.
            let held = socket.try_clone();
            if let Err(error) = steps.serve(socket, process, &watch.witness) {
                steps.board().failure.get_or_insert(Failure::plain(format!("{error:#}")));
                _ = watch.events.send(Event::Failed);
                std::mem::forget(held);
            }
        }
        None => {}
    }
}

pub fn serve(listener: &Listener, starts: &Sender<Start>, watch: &Arc<Watch>) {
    // Connections whose notices have yet to come.
    let mut connected: Vec<(OwnedFd, Peer)> = Vec::new();
    // Threads that wait with a `SIGTERM`.
    let mut held: Vec<(OwnedFd, Instant)> = Vec::new();
    // Launchers that do.
    let mut shielded: Vec<(OwnedFd, Instant)> = Vec::new();
    let (mut message, mut closes) = (vec![0; size_of::<Notice>() + 2 * libc::PATH_MAX as usize], None::<OwnedFd>);
    loop {
        let sources = [listener.as_fd()]
            .into_iter()
            .chain(closes.as_ref().map(AsFd::as_fd))
            .chain(connected.iter().map(|(socket, _)| socket.as_fd()));
        let mut sources: Vec<PollFd> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        _ = poll(
            &mut sources,
            if held.is_empty() && shielded.is_empty() { PollTimeout::NONE } else { HOLD_POLL.into() },
        );
        let (has_caller, has_closes) =
            (sources[0].any() == Some(true), closes.is_some() && sources[1].any() == Some(true));
        if has_closes {
            watch.journalled(lock(&watch.witness).catch_up());
        }
        connected.extend(has_caller.then(|| listener.accept_waiting()).flatten());
        for (socket, peer) in std::mem::take(&mut connected) {
            let length = match sys::receive(&socket, &mut message, libc::MSG_DONTWAIT) {
                Err(nix::Error::EAGAIN) => {
                    connected.push((socket, peer));
                    continue;
                }
                received => received.map_or(0, |(length, _)| length),
            };
            match Notice::read_from_prefix(&message[..length]).ok().filter(|_| peer.trusted) {
                Some((notice, _)) if notice.kind == TERMINATE => {
                    held.extend((!watch.job.has_inner(notice.detail)).then(|| (socket, Instant::now())));
                    continue;
                }
                Some((notice, _)) if notice.kind == SHIELD => {
                    let is_outsider =
                        !proc::ancestors(Pid::from_raw(notice.detail)).any(|ancestor| ancestor == Pid::this());
                    shielded.extend(is_outsider.then(|| (socket, Instant::now())));
                    continue;
                }
                Some((notice, _)) if notice.kind == START => {
                    _ = starts.send((peer.pid, notice.detail, socket));
                    continue;
                }
                Some((notice, _)) if matches!(notice.kind, LOADED | UNHOOKED) => {
                    new_code::hear(peer.pid, notice, &socket, watch)
                }
                Some((notice, _)) if notice.kind == SHIM => give_shim(peer.pid, notice.detail),
                Some((notice, _)) if [LIBRARY, STEP].contains(&notice.kind) => {
                    let watch = watch.clone();
                    _ = spawn("link", move || serve_link(notice.kind, socket, peer.pid, &watch));
                    continue;
                }
                Some((notice, paths)) => {
                    let mut witness = lock(&watch.witness);
                    watch.journalled(witness.hear(peer.pid, notice, paths));
                    closes = closes.or_else(|| witness.journal.events()?.try_clone_to_owned().ok());
                }
                None => {}
            }
            answer(&socket);
        }
        held.retain(|(_, since)| since.elapsed() < HOLD || watch.is_terminating());
        if watch.is_terminating() {
            shielded.drain(..).for_each(|(socket, _)| answer(&socket));
        }
        shielded.retain(|(_, since)| since.elapsed() < HOLD);
    }
}
