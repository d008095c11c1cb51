//! The Unix sockets by which ckpt's processes find each other on a node, and whom they trust.

use crate::sys::{accept, option, ready, set_option};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr};
use nix::unistd::Pid;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

/// How long a listener may have no room for another connection.
const CONNECT_SECONDS: i64 = 2;

/// A socket with an abstract name that only a token gives, and that serves only its own user.
pub struct Listener {
    socket: OwnedFd,
    pub token: u64,
}

impl Listener {
    pub fn new() -> nix::Result<Self> {
        Self::claim(rand::random_range(1..=u64::MAX)).and_then(Self::open)
    }

    /// Only one process on a node can have a token. Others can connect once it is [`open`](Self::open).
    pub fn claim(token: u64) -> nix::Result<Self> {
        let socket = Self::socket(SockFlag::SOCK_NONBLOCK)?;
        nix::sys::socket::bind(socket.as_raw_fd(), &Self::address(token)?)?;
        Ok(Self { socket, token })
    }

    pub fn open(self) -> nix::Result<Self> {
        nix::sys::socket::listen(&self.socket, nix::sys::socket::Backlog::MAXALLOWABLE).map(|()| self)
    }

    fn socket(flags: SockFlag) -> nix::Result<OwnedFd> {
        nix::sys::socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC | flags, None)
    }

    fn address(token: u64) -> nix::Result<UnixAddr> {
        UnixAddr::new_abstract(&ckpt_abi::socket_name(token)[1..])
    }

    /// The next connection, and the process that made it. Root's listener serves everyone but tells who they are.
    pub fn accept(&self, patience: Duration) -> Option<(OwnedFd, Peer)> {
        let began = Instant::now();
        // A stranger's connection must not end the wait.
        while ready(&self.socket, libc::POLLIN, patience.saturating_sub(began.elapsed())) != 0 {
            match self.accept_waiting() {
                None if began.elapsed() < patience => {}
                accepted => return accepted,
            }
        }
        None
    }

    pub fn accept_waiting(&self) -> Option<(OwnedFd, Peer)> {
        let connection = accept(&self.socket).ok()?;
        let peer = Peer::of(&connection)?;
        Some((connection, peer))
    }

    /// Connects to a listener of this user's, or of anyone's for root.
    pub fn connect(token: u64) -> Option<OwnedFd> {
        let socket = Self::socket(SockFlag::empty()).ok()?;
        // Anyone may take a free name, and never accept.
        let wait = |seconds| set_option(&socket, libc::SOL_SOCKET, libc::SO_SNDTIMEO, &[seconds, 0i64]).ok();
        let address = Self::address(token).ok()?;
        wait(CONNECT_SECONDS)?;
        let mut tries = std::iter::repeat_with(|| nix::sys::socket::connect(socket.as_raw_fd(), &address));
        tries.find(|outcome| *outcome != Err(Errno::EINTR))?.ok()?;
        wait(0)?;
        Peer::of(&socket).map(|_| socket)
    }

    /// The same, but never to another user's.
    pub fn connect_trusted(token: u64) -> Option<OwnedFd> {
        Self::connect(token).filter(|socket| Peer::of(socket).is_some_and(|peer| peer.trusted))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The other end of a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    pub pid: Pid,
    /// Whether it is this user or root.
    pub trusted: bool,
}

impl Peer {
    fn of(connection: &OwnedFd) -> Option<Self> {
        let [pid, user, _]: [u32; 3] = option(connection, libc::SOL_SOCKET, libc::SO_PEERCRED).ok()?;
        let own = nix::unistd::geteuid().as_raw();
        let trusted = user == own || user == 0;
        (trusted || own == 0).then_some(Self { pid: Pid::from_raw(pid as i32), trusted })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_that_never_accepts_is_given_up() {
        let squatter = Listener::claim(rand::random()).unwrap();
        nix::sys::socket::listen(&squatter.socket, nix::sys::socket::Backlog::new(0).unwrap()).unwrap();
        let first = Listener::connect(squatter.token).unwrap();
        assert_eq!(option(&first, libc::SOL_SOCKET, libc::SO_SNDTIMEO), Ok([0i64; 2]));
        assert!(Listener::connect(squatter.token).is_none());
    }
}
