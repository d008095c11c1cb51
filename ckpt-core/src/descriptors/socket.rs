//! What sockets of every family have in common.

use crate::sys;
use crate::types::Bytes;
use anyhow::{Result, ensure};
use libc::*;
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, Shutdown, SockFlag, SockType, shutdown, socketpair};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

/// The kernel gives Unix sockets the same states as TCP ones.
pub const ESTABLISHED: u8 = 1;
pub const LISTENING: u8 = 10;

#[rustfmt::skip]
const KEPT: [(i32, &[i32]); 4] = [
    (SOL_SOCKET, &[
        SO_REUSEADDR, SO_REUSEPORT, SO_KEEPALIVE, SO_LINGER, SO_BROADCAST, SO_OOBINLINE, SO_RCVLOWAT, SO_RCVTIMEO,
        SO_SNDTIMEO, SO_PASSCRED, SO_TIMESTAMP, SO_TIMESTAMPNS, SO_PRIORITY, SO_PEEK_OFF, SO_SNDBUF, SO_RCVBUF,
    ]),
    (IPPROTO_TCP, &[TCP_NODELAY, TCP_CORK, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_DEFER_ACCEPT, TCP_USER_TIMEOUT]),
    (IPPROTO_IP, &[
        IP_TOS, IP_TTL, IP_PKTINFO, IP_RECVERR, IP_MULTICAST_TTL, IP_MULTICAST_LOOP, IP_MULTICAST_IF, IP_MULTICAST_ALL,
    ]),
    (IPPROTO_IPV6, &[
        IPV6_V6ONLY, IPV6_RECVPKTINFO, IPV6_RECVERR, IPV6_TCLASS, IPV6_MULTICAST_HOPS, IPV6_MULTICAST_LOOP,
        IPV6_MULTICAST_IF, IPV6_MULTICAST_ALL,
    ]),
];

/// The level, name and value of each option.
#[derive(Debug, Encode, Decode)]
#[cbor(transparent)]
pub struct Options(#[n(0)] Vec<(i32, i32, Bytes)>);

impl Options {
    pub fn capture(socket: impl AsFd) -> Self {
        // TCP sizes its buffers as it goes, and stops doing so once they are set.
        let tuned = sys::option(&socket, SOL_SOCKET, SO_PROTOCOL) == Ok(IPPROTO_TCP);
        let all = KEPT.iter().flat_map(|(level, names)| names.iter().map(|name| (*level, *name)));
        let kept = all.filter(|option| !(tuned && matches!(option, (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF))));
        Self(
            kept.filter_map(|(level, name)| {
                Some((level, name, sys::option_bytes(&socket, level, name, 16).ok()?.into()))
            })
            .collect(),
        )
    }

    pub fn restore(&self, socket: impl AsFd) {
        for (level, name, value) in self
            .0
            .iter()
            .filter(|(level, name, value)| sys::option_bytes(&socket, *level, *name, 16).as_ref() != Ok(value))
        {
            _ = match (*level, *name, value.first_chunk()) {
                // The kernel doubles these.
                (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF, Some(size)) => {
                    sys::set_option(&socket, *level, *name, &(i32::from_ne_bytes(*size) / 2))
                }
                _ => sys::set_option(&socket, *level, *name, value.as_slice()),
            };
        }
    }
}

/// Fails if a program decides which packets the socket gets.
pub fn refuse_filter(socket: impl AsFd) -> Result<()> {
    let mut instructions = 0;
    // SAFETY: given no room, the kernel only tells the length of the program.
    let result = unsafe {
        getsockopt(socket.as_fd().as_raw_fd(), SOL_SOCKET, SO_GET_FILTER, std::ptr::null_mut(), &mut instructions)
    };
    // That of an extended program is not told.
    let is_extended = Errno::result(result) == Err(Errno::EACCES);
    ensure!(instructions == 0 && !is_extended, "it has a packet filter, which cannot be saved");
    Ok(())
}

/// Whether an error waits for the program. Asking which would clear it.
pub fn has_error(socket: impl AsFd) -> bool {
    sys::ready(socket, 0, Duration::ZERO) & POLLERR != 0
}

/// A peek at any offset passes over an empty message that has been peeked at before. This one finds it, if it is first.
pub const FIRST_MESSAGE: i32 = -1;

/// Runs `peek` with each peeking read going on from the last, and then puts that setting back.
pub fn peeking<T>(socket: impl AsFd, peek: impl FnOnce() -> Result<T>) -> Result<T> {
    let earlier: i32 = sys::option(&socket, SOL_SOCKET, SO_PEEK_OFF)?;
    sys::set_option(&socket, SOL_SOCKET, SO_PEEK_OFF, &0)?;
    let found = peek();
    sys::set_option(&socket, SOL_SOCKET, SO_PEEK_OFF, &earlier)?;
    found
}

/// Shuts a socket for reading, writing, both or neither.
pub fn shut(socket: impl AsFd, reading: bool, writing: bool) {
    for (_, how) in [(reading, Shutdown::Read), (writing, Shutdown::Write)].into_iter().filter(|(wanted, _)| *wanted) {
        _ = shutdown(socket.as_fd().as_raw_fd(), how);
    }
}

/// A connection whose other end has gone.
pub fn closed() -> Result<OwnedFd> {
    Ok(socketpair(AddressFamily::Unix, SockType::Stream, None, SockFlag::SOCK_CLOEXEC)?.0)
}
