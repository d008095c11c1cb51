//! Answers the notices that the job's agents send. The job waits for each, so this thread does nothing else.

use super::new_code::{self, Start};
use super::{Event, Watch};
use crate::ranks::hub::spawn;
use crate::ranks::protocol::Failure;
use ckpt_abi::notice::*;
use ckpt_core::fault::Fault;
use ckpt_core::listener::{Listener, Peer};
use ckpt_core::lock;
use ckpt_core::proc;
use ckpt_core::sys;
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

/// A signal from outside that may announce the end of a scheduler's job.
enum Held {
    /// It waits, until the socket is closed.
    ByThread(#[expect(dead_code)] OwnedFd),
    ByLauncher(OwnedFd),
    /// It is sent again.
    ForProcess(Pid, i32),
}

impl Held {
    /// Nothing if it is to be delivered at once.
    fn new(notice: Notice, socket: OwnedFd, process: Pid, watch: &Watch) -> Option<Self> {
        let is_ours = || proc::ancestors(Pid::from_raw(notice.detail)).any(|ancestor| ancestor == Pid::this());
        match notice.kind {
            SHIELD => (!is_ours()).then_some(Self::ByLauncher(socket)),
            _ if watch.job.has_inner(notice.detail) => None,
            DEFER => (answer(&socket), Some(Self::ForProcess(process, notice.directories[0]))).1,
            _ => Some(Self::ByThread(socket)),
        }
    }

    fn stays(&self, is_recent: bool, watch: &Watch) -> bool {
        match self {
            Self::ByLauncher(socket) if watch.is_terminating() => answer(socket),
            _ if is_recent || watch.is_terminating() => return true,
            Self::ForProcess(process, signal) if watch.job.has(*process) => {
                // SAFETY: the value is not used. The agent does not hold back a signal that comes this way.
                unsafe { libc::sigqueue(process.as_raw(), *signal, libc::sigval { sival_ptr: std::ptr::null_mut() }) };
            }
            _ => {}
        }
        false
    }
}

static SHIM_FILE: &[u8] = include_bytes!(env!("SHIM"));

/// After a restart the number may lead to something else, so only the agent's own empty file is written.
fn give_shim(process: Pid, number: i32) {
    let (name, expected) = (format!("fd/{number}"), format!("/memfd:{}", ckpt_abi::mpi::SHIM_NAME.to_string_lossy()));
    if proc::link(process, &name).is_ok_and(|link| link.to_string_lossy().starts_with(&expected)) {
        _ = std::fs::write(proc::path(process, &name), SHIM_FILE);
    }
}

fn serve_link(kind: u32, socket: OwnedFd, process: Pid, watch: &Watch) {
    match &watch.steps {
        _ if kind == LIBRARY => {
            watch.hub.serve_library(Link::new(socket), process);
            watch.hear_of_lost_library();
        }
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
    let mut held: Vec<(Held, Instant)> = Vec::new();
    let (mut message, mut closes) = (vec![0; size_of::<Notice>() + 2 * libc::PATH_MAX as usize], None::<OwnedFd>);
    loop {
        let sources = [listener.as_fd()]
            .into_iter()
            .chain(closes.as_ref().map(AsFd::as_fd))
            .chain(connected.iter().map(|(socket, _)| socket.as_fd()));
        let mut sources: Vec<PollFd> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        _ = poll(&mut sources, if held.is_empty() { PollTimeout::NONE } else { HOLD_POLL.into() });
        let (has_caller, has_closes) =
            (sources[0].any() == Some(true), closes.is_some() && sources[1].any() == Some(true));
        if has_closes {
            watch.journalled(lock(&watch.witness).catch_up());
        }
        connected.extend(has_caller.then(|| listener.accept_waiting()).flatten().filter(|(_, peer)| peer.trusted));
        for (socket, peer) in std::mem::take(&mut connected) {
            let length = match sys::receive(&socket, &mut message, libc::MSG_DONTWAIT) {
                Err(nix::Error::EAGAIN) => {
                    connected.push((socket, peer));
                    continue;
                }
                received => received.map_or(0, |(length, _)| length),
            };
            match Notice::read_from_prefix(&message[..length]).ok() {
                Some((notice, _)) if matches!(notice.kind, TERMINATE | SHIELD | DEFER) => {
                    held.extend(Held::new(notice, socket, peer.pid, watch).map(|signal| (signal, Instant::now())));
                    continue;
                }
                Some((notice, _)) if notice.kind == START => {
                    _ = starts.send((peer.pid, notice.detail, socket));
                    continue;
                }
                Some((notice, _)) if matches!(notice.kind, LOADED | UNHOOKED) => {
                    new_code::hear(peer.pid, notice, &socket, watch)
                }
                Some((notice, _)) if matches!(notice.kind, RING | UNFOLLOWED_RING) => {
                    new_code::hear_of_ring(peer.pid, notice, &socket, watch)
                }
                Some((notice, _)) if notice.kind == GUEST_CODE => {
                    _ = new_code::show_prefixes(peer.pid, notice, &socket)
                }
                Some((notice, _)) if notice.kind == LIAISON => {
                    watch.calls.add_liaison(peer.pid, socket);
                    continue;
                }
                Some((notice, _)) if notice.kind == CALL => {
                    _ = watch.calls.add_caller(socket).then(|| watch.events.send(Event::Called(0)));
                    continue;
                }
                Some((notice, rest)) if notice.kind == CRASH => {
                    _ = Crash::read_from_prefix(rest)
                        .map(|(crash, _)| watch.hear_of_crash(peer.pid, Fault::examine(peer.pid, notice.detail, crash)))
                }
                Some((notice, _)) if notice.kind == STARVED => watch.health.starving(),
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
        held.retain(|(signal, since)| signal.stays(since.elapsed() < HOLD, watch));
    }
}

#[cfg(test)]
mod tests {
    /// Its memory is restored on other processors, so whatever it had learnt of the first would be wrong.
    #[test]
    fn the_shim_never_asks_what_the_processor_has() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, super::SHIM_FILE).unwrap();
        let code = std::process::Command::new("objdump").arg("-d").arg(file.path()).output().unwrap().stdout;
        let code = String::from_utf8(code).unwrap();
        assert!(code.contains("\trdgsbase") && !code.contains("\tcpuid"));
    }
}
