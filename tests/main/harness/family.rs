//! Finds and ends everything that one process has started.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::thread::sleep;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::getpid;

#[derive(Clone, Copy)]
struct Entry {
    pid: i32,
    parent: i32,
    session: i32,
    started: u64,
}

impl Entry {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let (parent, session, started) = (fields.get(1)?, fields.get(3)?, fields.get(19)?);
        Some(Self { pid, parent: parent.parse().ok()?, session: session.parse().ok()?, started: started.parse().ok()? })
    }

    fn all() -> Vec<Self> {
        let folders = fs::read_dir("/proc").expect("/proc is mounted").flatten();
        folders.filter_map(|folder| Self::read(folder.file_name().to_str()?.parse().ok()?)).collect()
    }
}

/// Held by a pidfd, because tests that make threads without pause have ids reused within seconds.
struct Member {
    pid: i32,
    handle: OwnedFd,
}

impl Member {
    fn open(entry: Entry) -> Option<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, entry.pid, 0) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        let handle = (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) })?;
        (Entry::read(entry.pid)?.started == entry.started).then_some(Self { pid: entry.pid, handle })
    }

    fn is_dead(&self) -> bool {
        poll(&mut [PollFd::new(self.handle.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }
}

/// A process, the session that it leads and their descendants, eldest first, and never the caller.
///
/// The root must not have been reaped, so that its id is still its own.
pub struct Family {
    root: i32,
    members: Vec<Member>,
}

impl Family {
    pub fn of(root: i32) -> Self {
        let mut family = Self { root, members: Vec::new() };
        family.add_newcomers();
        family
    }

    fn add_newcomers(&mut self) {
        let mut others = Entry::all();
        let mut found: Vec<Entry> = others.extract_if(.., |entry| entry.pid == self.root).collect();
        found.extend(others.extract_if(.., |entry| entry.session == self.root));
        let mut next = 0;
        while let Some(&Entry { pid, .. }) = found.get(next) {
            found.extend(others.extract_if(.., |entry| entry.parent == pid));
            next += 1;
        }
        found.retain(|entry| entry.pid != getpid().as_raw() && self.members.iter().all(|known| known.pid != entry.pid));
        self.members.extend(found.into_iter().filter_map(Member::open));
    }

    pub fn signal(&self, signal: Signal) {
        for member in &self.members {
            // SAFETY: the only pointer, to the signal's details, may be null.
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, member.handle.as_raw_fd(), signal as i32, 0usize, 0) };
        }
    }

    pub fn is_dead(&self) -> bool {
        self.members.iter().all(Member::is_dead)
    }

    /// A power cut: everything stops before anything can react, then dies.
    pub fn kill(mut self) {
        while !self.is_dead() {
            self.signal(Signal::SIGSTOP);
            self.add_newcomers();
            self.signal(Signal::SIGKILL);
            sleep(Duration::from_millis(2));
            self.reap_adopted();
            self.add_newcomers();
        }
        self.reap_adopted();
    }

    /// A PID namespace cannot end while it holds a zombie. For a process that is not the caller's child, this fails.
    fn reap_adopted(&self) {
        for member in self.members.iter().filter(|member| member.pid != self.root) {
            let _ = waitid(Id::PIDFd(member.handle.as_fd()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG);
        }
    }
}
