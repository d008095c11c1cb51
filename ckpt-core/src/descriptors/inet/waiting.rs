//! TCP connections that a listener has yet to accept.
//!
//! Only accepting one shows its data and its place in the queue. So each is accepted, read and reset, and its client's
//! own socket then connects again from the same port and sends the same bytes. All that could keep that from working is
//! looked at first.

use super::{Ends, canonical, connections, in_family, local, loopback, new_socket, peer_address, tcp_info};
use crate::descriptors::socket::{ESTABLISHED, shut};
use crate::descriptors::{DescriptionId, Held};
use crate::sys::{self, IntegerRequest};
use crate::types::{Bytes, busy};
use anyhow::{Context, Result, ensure};
use libc::*;
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{self, Backlog};
use procfs::net::{TcpNetEntry, TcpState};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

const IP_LOCAL_PORT_RANGE: i32 = 51;
/// Everything here happens within the node, at once.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Encode, Decode)]
pub struct Queue {
    #[n(0)]
    pub callers: Vec<Caller>,
    /// How many came from outside the job. It has not seen them, and after a restart never will.
    #[n(1)]
    pub strangers: usize,
}

#[derive(Debug, Encode, Decode)]
pub struct Caller {
    /// Nothing if it has been closed.
    #[n(0)]
    pub client: Option<DescriptionId>,
    #[n(1)]
    pub from: SocketAddr,
    #[n(2)]
    to: SocketAddr,
    #[n(3)]
    sent: Bytes,
    /// The place in that of a byte that is urgent.
    #[n(4)]
    urgent: Option<usize>,
    /// Whether the client is shut for reading, and for writing.
    #[n(5)]
    shut: [bool; 2],
    /// Whether `connect` has yet to tell the client of its success. It fails once it has.
    #[n(6)]
    untold: bool,
}

/// Whether a socket at `near` is on this node, given that one at `far` is.
pub fn is_near(near: SocketAddr, far: SocketAddr) -> bool {
    canonical(near).ip() == canonical(far).ip() || canonical(near).ip().is_loopback()
}

pub fn serves(listener: SocketAddr, address: SocketAddr) -> bool {
    listener.port() == address.port() && (listener.ip().is_unspecified() || canonical(listener) == canonical(address))
}

/// The entry of the socket at `far` that is connected to `near`.
pub fn far_end(entries: &[TcpNetEntry], near: SocketAddr, far: SocketAddr) -> Option<&TcpNetEntry> {
    let ends = (canonical(far), canonical(near));
    entries.iter().find(|entry| (canonical(entry.local_address), canonical(entry.remote_address)) == ends)
}

fn waiting(listener: &OwnedFd) -> nix::Result<usize> {
    tcp_info(listener).map(|(_, waiting, _)| waiting as usize)
}

fn await_that(mut condition: impl FnMut() -> nix::Result<bool>) -> nix::Result<()> {
    let began = Instant::now();
    while !condition()? {
        if began.elapsed() > PATIENCE {
            return Err(Errno::ETIMEDOUT);
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

/// Runs `act` while an option has another value.
fn with_option<T>(fd: &OwnedFd, (level, name): (i32, i32), value: i32, act: impl FnOnce() -> T) -> T {
    let earlier = sys::option::<i32>(fd, level, name);
    _ = earlier.and_then(|_| sys::set_option(fd, level, name, &value));
    let outcome = act();
    _ = earlier.and_then(|earlier| sys::set_option(fd, level, name, &earlier));
    outcome
}

/// Runs `act` while the listener takes every connection at once.
pub fn with_open_door<T>(listener: &OwnedFd, act: impl FnOnce() -> Result<T>) -> Result<T> {
    let (_, _, most) = tcp_info(listener)?;
    socket::listen(listener, Backlog::MAXALLOWABLE)?;
    let outcome = with_option(listener, (IPPROTO_TCP, TCP_DEFER_ACCEPT), 0, act);
    socket::listen(listener, Backlog::new(most as i32).unwrap_or(Backlog::MAXALLOWABLE))?;
    outcome
}

impl Queue {
    pub fn capture(listener: &Held, ours: &Ends) -> Result<Self> {
        let (fd, count) = (&listener.fd, waiting(&listener.fd)?);
        if count == 0 {
            return Ok(Self::default());
        }
        let (own, entries) = (local(fd)?, connections());
        let queued = entries.iter().filter(|entry| {
            let unheld = entry.inode == 0 && matches!(entry.state, TcpState::Established | TcpState::CloseWait);
            unheld && entry.local_address.is_ipv4() == own.is_ipv4() && serves(own, entry.local_address)
        });
        let (mut inside, mut strangers) = (0, 0);
        for entry in queued {
            let (to, from) = (entry.local_address, entry.remote_address);
            let (client, far) = (ours.get(&(canonical(from), canonical(to))), far_end(&entries, to, from));
            let is_closed =
                entry.state == TcpState::CloseWait && is_near(from, to) && far.is_none_or(|far| far.inode == 0);
            // It must surely fit again: in the client's buffer alone, or for a client that is gone in the first window.
            let (bytes, room) = match client {
                Some(client) => (
                    entry.rx_queue + sys::request(&client.fd, IntegerRequest::Unsent, 0)? as u32,
                    sys::option::<u32>(&client.fd, SOL_SOCKET, SO_SNDBUF)? / 2,
                ),
                None if is_closed => (entry.rx_queue, sys::option::<u32>(fd, SOL_SOCKET, SO_RCVBUF)? / 4),
                None if far.is_some_and(|far| far.inode == 0) => {
                    busy!("it has yet to accept a connection whose closed client is still sending")
                }
                None => {
                    strangers += 1;
                    continue;
                }
            };
            if bytes > room {
                busy!("it has yet to accept a connection with {bytes} bytes, more than the {room} that can be saved");
            }
            if client.into_iter().chain([&listener]).any(|held| held.flags & O_ASYNC != 0) {
                busy!("it has yet to accept a connection, and sends signals");
            }
            inside += 1;
        }
        if inside + strangers != count || waiting(fd)? != count {
            busy!("it has yet to accept a connection that is broken, or that cannot be told from another listener's");
        }
        if strangers > 0 && inside > 0 {
            busy!("it has yet to accept connections both from the job and from outside it");
        }
        // Connections inherit this, without which a crash would keep the port from the restart for a minute.
        sys::set_option(fd, SOL_SOCKET, SO_REUSEADDR, &1)?;
        // One that fails does not keep the others from going round, which would change their order.
        let callers: Vec<_> = with_open_door(fd, || Ok((0..inside).map(|_| Caller::go_round(fd, ours)).collect()))?;
        Ok(Self { callers: callers.into_iter().collect::<Result<_>>()?, strangers })
    }
}

impl Caller {
    /// Takes the first connection of the queue, and makes it again at the end.
    fn go_round(listener: &OwnedFd, ours: &Ends) -> Result<Self> {
        ensure!(waiting(listener)? > 0, "something outside the job accepts its connections");
        let accepted = sys::accept(listener)?;
        let (from, to) = (peer_address(&accepted).context("a connection has no client")?, local(&accepted)?);
        let client = ours.get(&(canonical(from), canonical(to)));
        let mut caller = Self {
            client: client.map(|client| client.id),
            from: client.map_or(Ok(canonical(from)), |client| local(&client.fd))?,
            to,
            sent: Bytes::default(),
            urgent: None,
            shut: [false, true],
            untold: false,
        };
        if let Some(Held { fd, .. }) = client {
            caller.shut = [sys::ready(fd, POLLRDHUP, Duration::ZERO) & POLLRDHUP != 0, tcp_info(fd)?.0 != ESTABLISHED];
            caller.untold = socket::connect(fd.as_raw_fd(), &in_family(to, caller.from)).is_ok();
        }
        caller.read(&accepted, client.map(|client| &client.fd))?;
        // Either way the connection is reset, which leaves nothing to keep its ports.
        client.map(|client| sys::disconnect(&client.fd)).transpose()?;
        sys::disconnect(accepted)?;
        match client {
            Some(client) => caller.connect(&client.fd, to, listener).map(|()| caller.send(&client.fd))?,
            None => caller.call(listener).map(drop),
        }
        .context("cannot put back a connection that it has yet to accept")?;
        Ok(caller)
    }

    fn read(&mut self, accepted: &OwnedFd, client: Option<&OwnedFd>) -> nix::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        sys::set_option(accepted, SOL_SOCKET, SO_OOBINLINE, &1)?;
        await_that(|| {
            let unsent = client.map_or(Ok(0), |client| sys::request(client, IntegerRequest::Unsent, 0))?;
            loop {
                // A read stops before an urgent byte.
                let is_urgent = sys::request(accepted, IntegerRequest::AtUrgentByte, 0)? != 0;
                let Ok((length @ 1.., _)) = sys::receive(accepted, &mut buffer, MSG_DONTWAIT) else { break };
                self.urgent = is_urgent.then_some(self.sent.len()).or(self.urgent);
                self.sent.0.extend(&buffer[..length]);
            }
            sys::set_option(accepted, IPPROTO_TCP, TCP_QUICKACK, &1).map(|()| unsent == 0)
        })
    }

    /// Makes the connection with a new client.
    pub fn call(&self, listener: &OwnedFd) -> Result<OwnedFd> {
        let is_here = |mut address: SocketAddr| {
            address.set_port(0);
            new_socket(address, SOCK_STREAM).and_then(|fd| socket::bind(fd.as_raw_fd(), &in_family(address, address)))
        };
        let to = if is_here(canonical(self.to)).is_ok() { self.to } else { loopback(self.to, self.to.port()) };
        let mut client = new_socket(self.from, SOCK_STREAM)?;
        sys::set_option(&client, SOL_SOCKET, SO_REUSEADDR, &1)?;
        // What a crash has left of the old connection may still have its addresses.
        if self.connect(&client, to, listener).is_err() {
            client = new_socket(self.from, SOCK_STREAM)?;
            self.dial(&client, to, listener)?;
        }
        self.send(&client).map(|()| client)
    }

    fn connect(&self, client: &OwnedFd, to: SocketAddr, listener: &OwnedFd) -> Result<()> {
        if socket::bind(client.as_raw_fd(), &in_family(self.from, self.from)) != Err(Errno::EADDRINUSE) {
            return self.dial(client, to, listener);
        }
        // Connections to other places share the port, so only `connect` can choose it.
        let range = i32::from(self.from.port()).wrapping_mul(0x1_0001);
        with_option(client, (IPPROTO_IP, IP_LOCAL_PORT_RANGE), range, || self.dial(client, to, listener))
            .or_else(|_| self.dial(client, to, listener))
    }

    fn send(&self, client: &OwnedFd) -> Result<()> {
        let (before, rest) = self.sent.split_at(self.urgent.unwrap_or(0).min(self.sent.len()));
        let (urgent, after) = rest.split_at(usize::from(self.urgent.is_some()).min(rest.len()));
        for (mut bytes, flags) in [(before, 0), (urgent, MSG_OOB), (after, 0)] {
            let send_more = || {
                match (!bytes.is_empty()).then(|| sys::send(client, bytes, &[], flags | MSG_DONTWAIT)) {
                    None | Some(Err(Errno::EAGAIN)) => {}
                    Some(sent) => bytes = &bytes[sent?..],
                }
                Ok(bytes.is_empty())
            };
            with_option(client, (IPPROTO_TCP, TCP_NOTSENT_LOWAT), i32::MAX, || await_that(send_more))?;
        }
        shut(client, self.shut[0], self.shut[1]);
        Ok(())
    }

    /// Returns when the connection has its place in the queue.
    fn dial(&self, client: &OwnedFd, to: SocketAddr, listener: &OwnedFd) -> Result<()> {
        let (address, earlier) = (in_family(to, local(client)?), waiting(listener)?);
        let connect = || socket::connect(client.as_raw_fd(), &address);
        let flags = OFlag::from_bits_retain(fcntl(client, FcntlArg::F_GETFL)?);
        fcntl(client, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
        let begun = connect();
        fcntl(client, FcntlArg::F_SETFL(flags))?;
        if begun == Err(Errno::EINPROGRESS) {
            let is_up = sys::ready(client, POLLOUT, PATIENCE) & (POLLOUT | POLLERR) == POLLOUT;
            if !is_up || !self.untold {
                connect()?;
            }
        } else {
            begun?;
        }
        // Of several listeners on one port, another may have got it.
        let shares_port = sys::option(listener, SOL_SOCKET, SO_REUSEPORT) == Ok(1);
        Ok(await_that(|| Ok(shares_port || waiting(listener)? > earlier))?)
    }
}
