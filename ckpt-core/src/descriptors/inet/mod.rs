//! TCP and UDP sockets. A connection within the job is made again with its unread data; one to the outside reads as
//! closed after that data.

mod datagrams;
mod multicast;
mod waiting;

use super::socket::{ESTABLISHED, LISTENING, Options, has_error, refuse_filter, shut};
use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::restore::Restore;
use crate::sys::{self, IntegerRequest};
use crate::types::{Bytes, busy};
use anyhow::{Context, Result, bail, ensure};
use libc::*;
use minicbor::{Decode, Encode};
use multicast::{Joined, Membership};
use nix::errno::Errno;
use nix::sys::socket::{self, Backlog, SockaddrStorage};
use procfs::net::{TcpNetEntry, TcpState};
use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};
use waiting::{Queue, far_end, is_near, serves, with_open_door};

const CLOSED: u8 = 7;
const CLOSE_WAIT: u8 = 8;
/// A crashed job's connections keep its ports for a minute.
const TIME_WAIT: Duration = Duration::from_secs(65);
const STEP: Duration = Duration::from_millis(1);

/// All of the job's, since they refer to one another.
#[derive(Debug, Encode, Decode)]
#[cbor(transparent)]
pub struct Sockets(#[n(0)] Vec<Socket>);

#[derive(Debug, Encode, Decode)]
struct Socket {
    #[n(0)]
    id: DescriptionId,
    /// Its port is 0 if it is not bound.
    #[n(1)]
    local: SocketAddr,
    #[n(2)]
    remote: Option<SocketAddr>,
    #[n(3)]
    state: State,
    #[n(4)]
    options: Options,
    #[cbor(n(5), default)]
    groups: Vec<Membership>,
    #[cbor(n(6), default)]
    queue: Queue,
    /// Whether it has yet to hear that its connection has failed.
    #[cbor(n(7), default)]
    reset: bool,
}

#[derive(Debug, Encode, Decode)]
enum State {
    #[n(0)]
    Unconnected,
    #[n(1)]
    Listening(#[n(0)] i32),
    #[n(2)]
    Connected {
        /// Nothing if its peer has gone, or is outside the job.
        #[n(0)]
        peer: Option<DescriptionId>,
        #[n(1)]
        unread: Bytes,
        /// Whether it has sent its last byte, and whether it has been sent its last.
        #[n(2)]
        finished: [bool; 2],
    },
    /// UDP, with each unread datagram and its sender.
    #[n(3)]
    Datagrams(#[n(0)] Vec<(SocketAddr, Bytes)>),
    /// It is in the queue of one of the job's listeners.
    #[n(4)]
    Calling,
}

/// The job's TCP connections, by their own address and their peer's.
type Ends<'a> = HashMap<(SocketAddr, SocketAddr), &'a Held>;

/// What is known of all the job's sockets before each is described.
struct Survey<'a> {
    ends: Ends<'a>,
    listeners: Vec<SocketAddr>,
    callers: HashSet<DescriptionId>,
    groups: LazyCell<Vec<Joined>>,
}

/// The state, and for a listener the connections that wait and the most that may.
fn tcp_info(fd: &OwnedFd) -> nix::Result<(u8, u32, u32)> {
    sys::option::<[u32; 8]>(fd, IPPROTO_TCP, TCP_INFO).map(|[first, .., waiting, most]| (first as u8, waiting, most))
}

/// All of this node's TCP sockets.
fn connections() -> Vec<TcpNetEntry> {
    [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten().collect()
}

fn plain(address: nix::Result<SockaddrStorage>) -> Option<SocketAddr> {
    let address = address.ok()?;
    address
        .as_sockaddr_in()
        .map(|address| (*address).into())
        .or(address.as_sockaddr_in6().map(|address| (*address).into()))
}

fn local(fd: impl AsFd) -> Result<SocketAddr> {
    plain(socket::getsockname(fd.as_fd().as_raw_fd())).context("a socket has no address")
}

/// An IPv6 socket sees an IPv4 peer under a mapped address.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// The same address, for a socket of the same family as `like`.
fn in_family(address: SocketAddr, like: SocketAddr) -> SockaddrStorage {
    match canonical(address).ip() {
        IpAddr::V4(ip) if like.is_ipv6() => SocketAddr::new(ip.to_ipv6_mapped().into(), address.port()).into(),
        IpAddr::V4(_) => canonical(address).into(),
        IpAddr::V6(_) => address.into(),
    }
}

fn loopback(like: SocketAddr, port: u16) -> SocketAddr {
    SocketAddr::new(
        if canonical(like).is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() },
        port,
    )
}

fn new_socket(like: SocketAddr, kind: i32) -> nix::Result<OwnedFd> {
    sys::socket(if like.is_ipv4() { AF_INET } else { AF_INET6 }, kind, 0)
}

/// Waits until `sender` has handed all of its data over. A high watermark makes `receiver` enlarge its buffer to take it.
fn flush(sender: impl AsFd, receiver: impl AsFd, patience: Duration, mut more: impl FnMut() -> bool) -> Result<bool> {
    let mut is_done = || Ok::<_, Errno>(!more() && sys::request(&sender, IntegerRequest::Unsent, 0)? == 0);
    if is_done()? {
        return Ok(true);
    }
    let (watermark, began): (i32, _) = (sys::option(&receiver, SOL_SOCKET, SO_RCVLOWAT)?, Instant::now());
    sys::set_option(&receiver, SOL_SOCKET, SO_RCVLOWAT, &i32::MAX)?;
    sys::set_option(&receiver, SOL_SOCKET, SO_RCVLOWAT, &watermark)?;
    while !is_done()? && began.elapsed() < patience {
        // A read announces the larger window, and this option sends any acknowledgement that is being delayed.
        _ = sys::receive(&receiver, &mut [0], MSG_PEEK | MSG_DONTWAIT);
        sys::set_option(&receiver, IPPROTO_TCP, TCP_QUICKACK, &1)?;
        std::thread::sleep(STEP);
    }
    Ok(is_done()?)
}

impl Socket {
    fn capture(held: &Held, queue: Queue, survey: &Survey) -> Result<Self> {
        let (fd, own) = (&held.fd, local(&held.fd)?);
        refuse_filter(fd)?;
        let (remote, mut groups) = (peer_address(fd), Vec::new());
        let state = match sys::option(fd, SOL_SOCKET, SO_PROTOCOL)? {
            IPPROTO_UDP => {
                groups = Membership::capture(fd, own.is_ipv6(), &survey.groups)?;
                State::Datagrams(datagrams::peek(fd)?)
            }
            IPPROTO_TCP if survey.callers.contains(&held.id) => State::Calling,
            IPPROTO_TCP => Self::tcp_state(fd, own, remote, survey)?,
            protocol => bail!("it is a socket of IP protocol {protocol}, which cannot be saved"),
        };
        // Otherwise what a crash leaves of its connections would keep the port from its restart for a minute.
        if matches!(state, State::Listening(_) | State::Connected { .. } | State::Calling) {
            sys::set_option(fd, SOL_SOCKET, SO_REUSEADDR, &1)?;
        }
        let reset = matches!(state, State::Connected { peer: None, .. }) && has_error(fd) && tcp_info(fd)?.0 == CLOSED;
        let socket =
            Self { id: held.id, local: own, remote, state, options: Options::capture(fd), groups, queue, reset };
        let has_unread = matches!(&socket.state, State::Datagrams(unread) if !unread.is_empty());
        if has_unread && own.ip().to_canonical().is_multicast() && socket.bound_group().is_none() {
            busy!("it has unread datagrams for a group that it has not joined");
        }
        Ok(socket)
    }

    /// Its membership of the group whose address it is bound to.
    fn bound_group(&self) -> Option<&Membership> {
        self.groups.iter().find(|membership| membership.group == self.local.ip().to_canonical())
    }

    fn tcp_state(fd: &OwnedFd, own: SocketAddr, remote: Option<SocketAddr>, survey: &Survey) -> Result<State> {
        let ended = || sys::ready(fd, POLLRDHUP, Duration::ZERO) & POLLRDHUP != 0;
        match tcp_info(fd)? {
            (LISTENING, _, most) => return Ok(State::Listening(most as i32)),
            (CLOSED, ..) if !ended() => return Ok(State::Unconnected),
            _ => {}
        }
        let peer = remote.and_then(|remote| survey.ends.get(&(canonical(remote), canonical(own))));
        match (peer, remote) {
            (Some(peer), _) if !flush(&peer.fd, fd, Duration::from_millis(300), || false)? => {
                busy!("its connection holds more data than it can show")
            }
            (None, Some(remote)) if !ended() && is_near(remote, own) => {
                let (entries, is_ours) = (connections(), survey.listeners.iter().any(|own| serves(*own, remote)));
                let far = far_end(&entries, own, remote);
                if far.is_some_and(|far| far.inode == 0 && far.tx_queue > 1) {
                    busy!("its connection still has data coming from a socket that has been closed");
                }
                if is_ours && far.is_none_or(|far| far.inode == 0) {
                    busy!("it is connecting to a listener whose queue is full, or that defers it");
                }
            }
            _ => {}
        }
        let mut unread = vec![0; sys::request(fd, IntegerRequest::Unread, 0)? as usize];
        if !unread.is_empty() {
            ensure!(
                sys::receive(fd, &mut unread, MSG_PEEK | MSG_DONTWAIT)?.0 == unread.len(),
                "it has urgent data, which cannot be saved"
            );
        }
        let finished = [![ESTABLISHED, CLOSE_WAIT].contains(&tcp_info(fd)?.0), ended()];
        Ok(State::Connected { peer: peer.map(|peer| peer.id), unread: unread.into(), finished })
    }

    /// Binds to the old port. An address that belonged to another node becomes any address of this one.
    fn bind(&self, fd: &OwnedFd, patience: Duration) -> Result<()> {
        let (mut address, began) = (self.local, Instant::now());
        if let (SocketAddr::V6(address), Some(membership)) = (&mut address, self.bound_group()) {
            address.set_scope_id(membership.interface());
        }
        loop {
            match socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(address)) {
                Err(Errno::EADDRNOTAVAIL) if !address.ip().is_unspecified() => {
                    address.set_ip(if address.is_ipv4() {
                        Ipv4Addr::UNSPECIFIED.into()
                    } else {
                        Ipv6Addr::UNSPECIFIED.into()
                    });
                }
                Err(Errno::EADDRINUSE) if began.elapsed() < patience && only_lingers(address.port()) => {
                    std::thread::sleep(250 * STEP)
                }
                bound => return bound.with_context(|| format!("cannot bind a socket to {address} again")),
            }
        }
    }

    /// A connected pair of sockets like this one and its peer, with their old addresses if those can be had.
    fn connect(&self, other: SocketAddr) -> Result<(OwnedFd, OwnedFd)> {
        let between = |near: SocketAddr, far: SocketAddr| -> nix::Result<(OwnedFd, OwnedFd)> {
            let (listener, client) = (new_socket(self.local, SOCK_STREAM)?, new_socket(other, SOCK_STREAM)?);
            for (fd, address) in [(&listener, in_family(near, self.local)), (&client, in_family(far, other))] {
                sys::set_option(fd, SOL_SOCKET, SO_REUSEADDR, &1)?;
                socket::bind(fd.as_raw_fd(), &address)?;
            }
            socket::listen(&listener, Backlog::MAXCONN)?;
            let meeting = plain(socket::getsockname(listener.as_raw_fd())).ok_or(Errno::EINVAL)?;
            socket::connect(client.as_raw_fd(), &in_family(meeting, other))?;
            loop {
                let accepted = sys::accept(listener.as_fd())?;
                // Anyone on this node may have connected meanwhile.
                if peer_address(&accepted).map(canonical) == local(&client).ok().map(canonical) {
                    return Ok((accepted, client));
                }
            }
        };
        let inside = matches!(self.state, State::Connected { peer: Some(_), .. });
        let same = inside.then(|| between(self.local, other).ok()).flatten();
        same.map_or_else(|| between(loopback(self.local, 0), loopback(self.local, 0)), Ok)
            .context("cannot make a TCP connection again")
    }

    fn refill(&self, fd: &OwnedFd, from: &OwnedFd) -> Result<()> {
        let State::Connected { unread, .. } = &self.state else { return Ok(()) };
        let mut rest = unread.as_slice();
        let send_more = || {
            rest = &rest[if rest.is_empty() { 0 } else { sys::send(from, rest, &[], MSG_DONTWAIT).unwrap_or(0) }..];
            !rest.is_empty()
        };
        flush(from, fd, Duration::from_secs(2), send_more)?;
        ensure!(rest.is_empty(), "a TCP connection's unread data does not fit in it");
        Ok(())
    }
}

/// `getpeername` forgets the peer of a connection that has ended, and this does not.
fn peer_address(fd: &OwnedFd) -> Option<SocketAddr> {
    let length = if local(fd).ok()?.is_ipv4() { size_of::<sockaddr_in>() } else { size_of::<sockaddr_in6>() };
    let bytes = sys::option_bytes(fd, SOL_SOCKET, SO_PEERNAME, length).ok()?;
    // SAFETY: the bytes are an address of that length.
    plain(unsafe { socket::SockaddrLike::from_raw(bytes.as_ptr().cast(), Some(length as u32)) }.ok_or(Errno::EINVAL))
}

/// Whether only connections that nobody holds any more are using a port.
fn only_lingers(port: u16) -> bool {
    let users: Vec<_> = connections().into_iter().filter(|entry| entry.local_address.port() == port).collect();
    users.iter().any(|entry| entry.inode == 0) && users.iter().all(|entry| entry.state != TcpState::Listen)
}

impl Resource for Sockets {
    fn claims(held: &Held) -> bool {
        matches!(held.socket_family(), Some(AF_INET | AF_INET6))
    }

    fn capture(held: &[&Held], _: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        let streams =
            || held.iter().copied().filter(|held| sys::option(&held.fd, SOL_SOCKET, SO_TYPE) == Ok(SOCK_STREAM));
        let ends = streams()
            .filter_map(|held| Some(((canonical(local(&held.fd).ok()?), canonical(peer_address(&held.fd)?)), held)))
            .collect();
        let listens = |held: &&Held| {
            sys::option(&held.fd, SOL_SOCKET, SO_PROTOCOL) == Ok(IPPROTO_TCP)
                && sys::option(&held.fd, SOL_SOCKET, SO_ACCEPTCONN) == Ok(1)
        };
        let listeners: Vec<&Held> = streams().filter(listens).collect();
        let queues = each(&listeners, |listener| Ok((listener.id, Queue::capture(listener, &ends)?)))?;
        let survey = Survey {
            ends,
            listeners: each(&listeners, |listener| local(&listener.fd))?,
            callers: queues.iter().flat_map(|(_, queue)| &queue.callers).filter_map(|caller| caller.client).collect(),
            groups: LazyCell::new(multicast::joined_on_this_node),
        };
        let mut queues: HashMap<_, _> = queues.into_iter().collect();
        Ok(vec![Self(each(held, |held| Socket::capture(held, queues.remove(&held.id).unwrap_or_default(), &survey))?)])
    }

    /// Connections come first: they are made through listeners of their own, on the ports of the job's.
    fn open(&self, restore: &mut Restore) -> Result<Made> {
        let by_id: HashMap<DescriptionId, &Socket> = self.0.iter().map(|socket| (socket.id, socket)).collect();
        let mut made = HashMap::new();
        for socket in &self.0 {
            let State::Connected { peer, finished, .. } = &socket.state else { continue };
            if made.contains_key(&socket.id) {
                continue;
            }
            let peer = peer.and_then(|peer| by_id.get(&peer));
            let (near, far) = socket.connect(peer.map_or(socket.local, |peer| peer.local))?;
            socket.refill(&near, &far)?;
            if let Some(peer) = peer {
                peer.refill(&far, &near)?;
                made.insert(peer.id, far);
            } else if socket.reset {
                sys::disconnect(&far).context("cannot reset a TCP connection again")?;
            } else if let Some(remote) = socket.remote.filter(|_| !finished[1]) {
                restore.notes.push(format!("a connection led outside the job, to {remote}, and now reads as closed"));
            }
            made.insert(socket.id, near);
        }
        for socket in self.0.iter().filter(|socket| !matches!(socket.state, State::Connected { .. } | State::Calling)) {
            let is_tcp = !matches!(socket.state, State::Datagrams(_));
            let fd = new_socket(socket.local, if is_tcp { SOCK_STREAM } else { SOCK_DGRAM })?;
            socket.options.restore(&fd);
            if is_tcp {
                sys::set_option(&fd, SOL_SOCKET, SO_REUSEADDR, &1)?;
            }
            if socket.local.port() != 0 {
                socket.bind(&fd, if is_tcp { TIME_WAIT } else { Duration::ZERO })?;
            }
            if let State::Listening(backlog) = socket.state {
                socket::listen(&fd, Backlog::new(backlog).unwrap_or(Backlog::MAXALLOWABLE))
                    .with_context(|| format!("cannot listen on {} again", socket.local))?;
            }
            for membership in &socket.groups {
                if let Err(error) = membership.join(&fd) {
                    let (group, cause) = (membership.group, error.desc());
                    restore.notes.push(format!("a socket cannot join the multicast group {group} here: {cause}"));
                }
            }
            made.insert(socket.id, fd);
        }
        for Socket { id, local, queue, .. } in &self.0 {
            if queue.strangers > 0 {
                let count = queue.strangers;
                restore
                    .notes
                    .push(format!("connections from outside the job that waited at {local} are gone: {count}"));
            }
            if let Some(listener) = made.get(id).filter(|_| !queue.callers.is_empty()) {
                let calls = queue.callers.iter().map(|caller| Ok(caller.client.zip(Some(caller.call(listener)?))));
                let clients: Vec<_> = with_open_door(listener, || calls.collect())
                    .with_context(|| format!("cannot make the connections that waited at {local} again"))?;
                made.extend(clients.into_iter().flatten());
            }
        }
        Ok(made.into_iter().collect())
    }

    fn fill(&self, restore: &Restore) -> Result<()> {
        datagrams::refill(&self.0, restore)?;
        for socket in &self.0 {
            let fd = restore.description(socket.id)?;
            socket.options.restore(fd);
            // One that could not join has been reported.
            for membership in socket.groups.iter().filter(|membership| membership.join(fd).is_ok()) {
                membership
                    .filter_sources(fd)
                    .with_context(|| format!("cannot filter the sources of {}", membership.group))?;
            }
            match (&socket.state, socket.remote) {
                (State::Connected { peer, finished, .. }, _) => {
                    // If its peer may still send, it has shut itself for reading.
                    let sends = |other: &Socket| matches!(other.state, State::Connected { finished: [false, _], .. });
                    let is_deaf = finished[1]
                        && peer.is_some_and(|peer| self.0.iter().any(|other| other.id == peer && sends(other)));
                    shut(fd, is_deaf, finished[0])
                }
                (State::Datagrams(_), Some(remote)) => {
                    _ = socket::connect(fd.as_raw_fd(), &SockaddrStorage::from(remote))
                }
                _ => {}
            }
        }
        Ok(())
    }
}
