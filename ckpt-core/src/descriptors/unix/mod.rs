//! Unix sockets, with their unread data and the descriptors in it.

mod diagnosis;
mod names;
mod waiting;

use super::socket::{ESTABLISHED, FIRST_MESSAGE, LISTENING, Options, has_error, peeking, refuse_filter, shut};
use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::proc;
use crate::restore::Restore;
use crate::sys::{self, IntegerRequest};
use crate::types::{Bytes, busy};
use anyhow::{Context, Result, ensure};
use diagnosis::diagnose;
use libc::*;
use minicbor::{Decode, Encode};
use names::{Name, introduce, name_bytes, shown};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

const PEEK: i32 = MSG_PEEK | MSG_DONTWAIT;

/// All of the job's, since they refer to one another.
#[derive(Debug, Encode, Decode)]
#[cbor(transparent)]
pub struct Sockets(#[n(0)] Vec<Socket>);

#[derive(Debug, Encode, Decode)]
struct Socket {
    #[n(0)]
    id: DescriptionId,
    #[n(1)]
    kind: i32,
    #[n(2)]
    name: Option<Name>,
    #[n(3)]
    state: State,
    #[n(4)]
    unread: Vec<Message>,
    /// Whether it is shut for reading, and for writing.
    #[n(5)]
    shut: [bool; 2],
    #[n(6)]
    options: Options,
    /// The name of a peer that is gone or outside the job.
    #[cbor(n(7), default)]
    far_name: Bytes,
    /// For a listener, the connections that wait to be accepted, in order.
    #[cbor(n(8), default)]
    callers: Vec<Caller>,
    /// How many more came from outside the job. It has not seen them, and after a restart never will.
    #[cbor(n(9), default)]
    strangers: usize,
    /// Whether it has yet to hear that its peer was closed with unread data.
    #[cbor(n(10), default)]
    reset: bool,
}

#[derive(Debug, Encode, Decode)]
struct Caller {
    /// Nothing if it has been closed.
    #[n(0)]
    client: Option<DescriptionId>,
    #[n(1)]
    sent: Vec<Message>,
}

#[derive(Debug, PartialEq, Encode, Decode)]
enum State {
    #[n(0)]
    Unconnected,
    #[n(1)]
    Listening(#[n(0)] i32),
    #[n(2)]
    Connected(#[n(0)] DescriptionId),
    /// Its peer has gone.
    #[n(3)]
    Widowed,
    /// Its peer is outside the job.
    #[n(4)]
    Outside,
    /// It is among the callers of one of the job's listeners.
    #[n(5)]
    Calling,
}

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Message {
    #[n(0)]
    data: Bytes,
    #[n(1)]
    pub descriptions: Vec<DescriptionId>,
    /// A datagram's sender's name.
    #[n(2)]
    sender: Bytes,
}

/// Copies what waits in a socket, with our own descriptors for those in flight.
pub fn peek(fd: &OwnedFd) -> Result<Vec<(Message, Vec<OwnedFd>)>> {
    if sys::ready(fd, POLLIN, Duration::ZERO) & POLLIN == 0 || sys::option(fd, SOL_SOCKET, SO_ACCEPTCONN) == Ok(1) {
        return Ok(Vec::new());
    }
    let kind: i32 = sys::option(fd, SOL_SOCKET, SO_TYPE)?;
    // For datagrams this counts only the first.
    let bytes = || sys::request(fd, IntegerRequest::Unread, 0).map_or(0, |bytes| bytes as usize);
    // A peek would take the error: in a stream after the data, and otherwise before it.
    let failed = has_error(fd);
    match kind {
        SOCK_SEQPACKET if failed && bytes() == 0 => return Ok(Vec::new()),
        SOCK_SEQPACKET | SOCK_DGRAM if failed => {
            busy!("it has unread messages behind an error that it has yet to read")
        }
        _ => {}
    }
    let mut buffer = vec![0; 256 << 10];
    peeking(fd, || {
        let (mut messages, mut offset) = (Vec::<(Message, Vec<OwnedFd>)>::new(), 0);
        loop {
            if failed && offset >= bytes() {
                return Ok(messages);
            }
            let place = if kind != SOCK_STREAM && messages.is_empty() { FIRST_MESSAGE } else { offset as i32 };
            let is_last =
                || (kind == SOCK_DGRAM || offset >= bytes()) && sys::ready(fd, POLLRDHUP, Duration::ZERO) != 0;
            let peek_at = |buffer: &mut [u8], flags| {
                sys::set_option(fd, SOL_SOCKET, SO_PEEK_OFF, &place)
                    .and_then(|()| sys::receive(fd, buffer, PEEK | flags))
            };
            let (mut length, in_flight) = match peek_at(&mut buffer, if kind == SOCK_STREAM { 0 } else { MSG_TRUNC }) {
                Ok((0, _)) if kind == SOCK_STREAM || is_last() => {
                    return Ok(messages);
                }
                Ok((length, _)) if length > buffer.len() => {
                    buffer.resize(length, 0);
                    continue;
                }
                Err(Errno::EAGAIN | Errno::EINVAL | Errno::ECONNRESET) => return Ok(messages),
                found => found?,
            };
            let mut sender = None;
            if kind == SOCK_STREAM && !in_flight.is_empty() {
                // A read runs on into the bytes that carry descriptors. They are kept apart from those before them.
                let lengths: Vec<usize> = (1..=length).collect();
                let plain = lengths
                    .partition_point(|length| peek_at(&mut vec![0; *length], 0).is_ok_and(|(_, fds)| fds.is_empty()));
                if plain > 0 {
                    length = plain;
                }
            } else if kind == SOCK_DGRAM && length > 0 {
                sys::set_option(fd, SOL_SOCKET, SO_PEEK_OFF, &(offset as i32))?;
                sender = socket::recvmsg::<UnixAddr>(fd.as_raw_fd(), &mut [], None, MsgFlags::from_bits_retain(PEEK))?
                    .address;
            }
            let carries = kind != SOCK_STREAM
                || !in_flight.is_empty() && peek_at(&mut [0], 0).is_ok_and(|(_, fds)| !fds.is_empty());
            let message = Message {
                data: buffer[..length].to_vec().into(),
                descriptions: Vec::new(),
                sender: name_bytes(sender),
            };
            match messages.last_mut() {
                // A stream that is full fits again only if it is sent in one piece.
                Some((last, fds)) if kind == SOCK_STREAM && !carries && fds.is_empty() => {
                    last.data.0.extend(message.data.0)
                }
                _ => messages.push((message, if carries { in_flight } else { Vec::new() })),
            }
            offset += length;
        }
    })
}

impl Socket {
    /// `directories` are where the job's processes are.
    fn capture(
        held: &Held,
        kernel: &OwnedFd,
        ours: &HashMap<u64, DescriptionId>,
        directories: &LazyCell<BTreeSet<PathBuf>, impl FnOnce() -> BTreeSet<PathBuf>>,
    ) -> Result<Self> {
        refuse_filter(&held.fd)?;
        let (found, kind) = (diagnose(kernel, held.file.ino())?, sys::option(&held.fd, SOL_SOCKET, SO_TYPE)?);
        let state = match found.peer {
            _ if found.state == LISTENING && found.queues[0] as usize != found.callers.len() => {
                busy!("a connection to it has just come from outside the job")
            }
            _ if found.state == LISTENING => State::Listening(found.queues[1] as i32),
            None if found.state == ESTABLISHED && kind != SOCK_DGRAM => State::Widowed,
            None => State::Unconnected,
            Some(0) if kind == SOCK_DGRAM || found.shutdown != 0 => State::Widowed,
            Some(peer) => match ours.get(&peer.into()) {
                Some(peer) => State::Connected(*peer),
                None => State::Outside,
            },
        };
        let bytes = name_bytes(socket::getsockname(held.fd.as_raw_fd()).ok());
        let directory = held.holder.and_then(|(_, pid, _)| proc::link(pid, "cwd").ok()).unwrap_or_else(|| "/".into());
        let path = std::path::Path::new(OsStr::from_bytes(&bytes));
        let file_in = |directory: &PathBuf| {
            let file = directory.join(path).metadata().ok()?;
            (Some(file.ino() as u32) == found.file_inode).then(|| (directory.into(), file.mode()))
        };
        // The process may have changed its directory since it bound a relative name.
        let may_be_elsewhere = found.file_inode.is_some() && path.is_relative();
        let file = file_in(&directory).or_else(|| may_be_elsewhere.then(|| directories.iter().find_map(file_in))?);
        let name = (!bytes.is_empty()).then_some(Name { bytes, file });
        let shut = [found.shutdown & 1 != 0, found.shutdown & 2 != 0];
        let is_lone = matches!(state, State::Widowed | State::Outside);
        let callers: Vec<_> = (found.callers.iter())
            .filter_map(|inode| if *inode == 0 { Some(None) } else { ours.get(&u64::from(*inode)).copied().map(Some) })
            .map(|client| Caller { client, sent: Vec::new() })
            .collect();
        Ok(Self {
            far_name: name_bytes(is_lone.then(|| socket::getpeername(held.fd.as_raw_fd()).ok()).flatten()),
            strangers: found.callers.len() - callers.len(),
            callers,
            reset: state == State::Widowed && kind != SOCK_DGRAM && has_error(&held.fd),
            id: held.id,
            kind,
            name,
            state,
            unread: held.queue.clone(),
            shut,
            options: Options::capture(&held.fd),
        })
    }

    fn pair(&self) -> nix::Result<(OwnedFd, OwnedFd)> {
        socket::socketpair(AddressFamily::Unix, SockType::try_from(self.kind)?, None, SockFlag::SOCK_CLOEXEC)
    }

    fn at_address<T>(&self, restore: &Restore, act: impl FnOnce(&UnixAddr) -> Result<T>) -> Result<Option<T>> {
        self.name.as_ref().map_or(Ok(None), |name| name.at_address(restore, act))
    }

    /// Whether its name, if it has one, is surely its own. An accepted socket shows its listener's.
    fn owns_name(&self) -> bool {
        self.kind == SOCK_DGRAM || matches!(self.state, State::Unconnected | State::Listening(_))
    }
}

fn send(from: impl AsFd, message: &Message, to: Option<&UnixAddr>, restore: &Restore) -> Result<()> {
    let in_flight = message
        .descriptions
        .iter()
        .map(|id| Ok(restore.description(*id)?.as_raw_fd()))
        .collect::<Result<Vec<RawFd>>>()?;
    let rights = [socket::ControlMessage::ScmRights(&in_flight)];
    // The buffer's real size comes back with the other options.
    sys::set_option(&from, SOL_SOCKET, SO_SNDBUF, &i32::MAX)?;
    let (data, flags) = ([std::io::IoSlice::new(&message.data)], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
    let sent = socket::sendmsg(from.as_fd().as_raw_fd(), &data, &rights[..in_flight.len().min(1)], flags, to);
    ensure!(
        sent == Ok(message.data.len()),
        "a socket's unread data does not fit in it; net.core.wmem_max may be lower than it was"
    );
    Ok(())
}

impl Sockets {
    fn get(&self, id: DescriptionId) -> Option<&Socket> {
        self.0.binary_search_by_key(&id, |socket| socket.id).ok().map(|index| &self.0[index])
    }

    /// The socket that this one makes a pair with. A datagram socket's peer need not be connected back.
    fn partner(&self, socket: &Socket) -> Option<&Socket> {
        let State::Connected(peer) = socket.state else { return None };
        self.get(peer).filter(|peer| peer.state == State::Connected(socket.id) && peer.id != socket.id)
    }

    fn named(&self, bytes: &Bytes) -> impl Iterator<Item = (&Socket, &Name)> {
        let all = self.0.iter().filter_map(|socket| Some((socket, socket.name.as_ref()?)));
        all.filter(move |(_, name)| name.bytes == *bytes)
    }

    /// Runs `then` while `fd` has the name. If it cannot have it, the user is told, and nothing runs.
    fn borrow<T>(
        &self,
        (fd, name): (&OwnedFd, &Name),
        restore: &mut Restore,
        then: impl FnOnce(&UnixAddr) -> Result<T>,
    ) -> Result<Option<T>> {
        let replaced = self.named(&name.bytes).any(|(socket, name)| socket.owns_name() && name.file.is_some());
        let mut outcome = None;
        let borrowed = name.borrow(fd, (restore, replaced), |address| {
            outcome = Some(then(address));
            Ok(())
        });
        if let Err(error) = borrowed {
            restore.notes.push(format!("a socket cannot have its name {} again: {error:#}", shown(&name.bytes)));
        }
        outcome.transpose()
    }

    fn client(&self, kind: i32, name: Option<&Name>, restore: &mut Restore) -> Result<OwnedFd> {
        let fd = sys::socket(AF_UNIX, kind, 0)?;
        name.map(|name| self.borrow((&fd, name), restore, |_| Ok(()))).transpose()?;
        Ok(fd)
    }

    /// A socket and its peer, with their names. That of a peer outside the job is not the job's to take.
    fn connection(&self, socket: &Socket, restore: &mut Restore) -> Result<(OwnedFd, OwnedFd)> {
        let far = || self.named(&socket.far_name).map(|(_, name)| Name { file: None, ..name.clone() }).next();
        let far = self.partner(socket).map_or_else(far, |partner| partner.name.clone());
        let mut names = [socket.name.as_ref(), far.as_ref()].map(|name| name.filter(|_| socket.kind != SOCK_DGRAM));
        // The end that was accepted shares its name with its listener, and with others that were.
        let [near_users, far_users] = names.map(|name| name.map_or(0, |name| self.named(&name.bytes).count()));
        let swapped = far_users > near_users;
        names.rotate_left(swapped.into());
        let [Some(served), calling] = names else { return Ok(socket.pair()?) };
        let (client, listener) = (self.client(socket.kind, calling, restore)?, sys::socket(AF_UNIX, socket.kind, 0)?);
        Ok(match self.borrow((&listener, served), restore, |address| introduce(&client, &listener, address))? {
            Some(accepted) if swapped => (client, accepted),
            Some(accepted) => (accepted, client),
            None => socket.pair()?,
        })
    }

    /// Binds a socket that owns its name. A listener's callers connect while that name leads to it.
    fn bind(&self, socket: &Socket, fd: &OwnedFd, restore: &mut Restore) -> Result<Made> {
        let mut clients = Made::new();
        for (caller, place) in socket.callers.iter().zip(1..) {
            let name = caller.client.and_then(|id| self.get(id)?.name.as_ref());
            let id = caller.client.unwrap_or(closed_caller(socket.id, place));
            clients.push((id, self.client(socket.kind, name, restore)?));
        }
        let listen = |address: &UnixAddr| {
            let State::Listening(backlog) = socket.state else { return Ok(()) };
            socket::listen(fd, Backlog::MAXALLOWABLE)?;
            for (_, client) in &clients {
                nix::fcntl::fcntl(client, nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK))?;
                socket::connect(client.as_raw_fd(), address).context("cannot make a waiting connection again")?;
            }
            Ok(socket::listen(fd, Backlog::new(backlog).unwrap_or(Backlog::MAXALLOWABLE))?)
        };
        let Some(name) = &socket.name else { return Ok(clients) };
        let bound = name.bind(fd, restore, listen)?.is_some() || self.borrow((fd, name), restore, listen)?.is_some();
        // A name whose file has been removed leads nowhere, so any will do for a listener.
        if !bound && matches!(socket.state, State::Listening(_)) {
            socket::bind(fd.as_raw_fd(), &UnixAddr::new_unnamed())?;
            listen(&socket::getsockname(fd.as_raw_fd())?)?;
        }
        Ok(clients)
    }
}

/// Stands for the far end of a socket that has none in the job, until its data has been put back.
fn far_end(id: DescriptionId) -> DescriptionId {
    DescriptionId(usize::MAX - id.0)
}

/// The same for a client that has been closed, by its place in a listener's queue.
fn closed_caller(listener: DescriptionId, place: usize) -> DescriptionId {
    DescriptionId(far_end(listener).0 - (place << 32))
}

impl Resource for Sockets {
    fn claims(held: &Held) -> bool {
        held.socket_family() == Some(AF_UNIX)
    }

    fn capture(held: &[&Held], _: &Table, capture: &mut Capture) -> Result<Vec<Self>> {
        let kernel =
            sys::socket(AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG).context("cannot ask the kernel about Unix sockets")?;
        let ours = held.iter().map(|held| (held.file.ino(), held.id)).collect();
        let directories =
            LazyCell::new(|| capture.tasks.keys().filter_map(|task| proc::link(*task, "cwd").ok()).collect());
        let mut sockets = each(held, |held| Socket::capture(held, &kernel, &ours, &directories))?;
        let calling: HashSet<_> =
            sockets.iter().flat_map(|socket| &socket.callers).filter_map(|caller| caller.client).collect();
        sockets
            .iter_mut()
            .filter(|socket| calling.contains(&socket.id))
            .for_each(|socket| socket.state = State::Calling);
        Ok(vec![Self(sockets)])
    }

    /// Connections come first: they are made through listeners of their own, under the names of the job's.
    fn open(&self, restore: &mut Restore) -> Result<Made> {
        let mut made = HashMap::new();
        for socket in self.0.iter().filter(|socket| socket.state != State::Calling) {
            let lone_end = matches!(socket.state, State::Widowed | State::Outside)
                && (socket.kind != SOCK_DGRAM || socket.name.is_none());
            match self.partner(socket).map(|partner| partner.id).or(lone_end.then(|| far_end(socket.id))) {
                _ if made.contains_key(&socket.id) => {}
                Some(other) => {
                    made.extend(self.connection(socket, restore).map(|(one, two)| [(socket.id, one), (other, two)])?)
                }
                None => _ = made.insert(socket.id, sys::socket(AF_UNIX, socket.kind, 0)?),
            }
            // What was connected to the last supervisor finds the new one by itself.
            if socket.state == State::Outside && !socket.far_name.starts_with(ckpt_abi::SOCKET_PREFIX) {
                let name = if socket.far_name.is_empty() { "a process".into() } else { shown(&socket.far_name) };
                restore.notes.push(format!("a connection led outside the job, to {name}, and now reads as closed"));
            }
            if let (count @ 1.., Some(name)) = (socket.strangers, &socket.name) {
                let name = shown(&name.bytes);
                restore.notes.push(format!("connections from outside the job that waited at {name} are gone: {count}"));
            }
        }
        // A name whose file has been removed may be another socket's too, which must have it last.
        let mut owners: Vec<&Socket> = self.0.iter().filter(|socket| socket.owns_name()).collect();
        owners.sort_by_key(|socket| socket.name.as_ref().is_some_and(|name| name.file.is_some()));
        for socket in owners {
            let clients = self.bind(socket, &made[&socket.id], restore)?;
            made.extend(clients);
        }
        Ok(made.into_iter().collect())
    }

    fn fill(&self, restore: &Restore) -> Result<()> {
        let named: HashMap<&[u8], DescriptionId> = self
            .0
            .iter()
            .filter(|socket| socket.kind == SOCK_DGRAM)
            .filter_map(|socket| Some((socket.name.as_ref()?.bytes.as_slice(), socket.id)))
            .collect();
        for socket in &self.0 {
            for (caller, place) in socket.callers.iter().zip(1..) {
                let client = restore.description(caller.client.unwrap_or(closed_caller(socket.id, place)))?;
                caller.sent.iter().try_for_each(|message| send(client, message, None, restore))?;
            }
            let peer = restore.description(self.partner(socket).map_or(far_end(socket.id), |partner| partner.id));
            for message in &socket.unread {
                if let Ok(peer) = peer {
                    send(peer, message, None, restore)?;
                    continue;
                }
                let stranger = sys::socket(AF_UNIX, SOCK_DGRAM, 0)?;
                let from = named
                    .get(message.sender.as_slice())
                    .map_or(Ok(stranger.as_fd()), |sender| restore.description(*sender))?;
                socket
                    .at_address(restore, |address| send(from, message, Some(address), restore))?
                    .context("a socket with unread data has lost its name")?;
            }
        }
        for socket in &self.0 {
            let fd = restore.description(socket.id)?;
            if let (State::Connected(peer), None) = (&socket.state, self.partner(socket)) {
                self.get(*peer)
                    .map(|peer| peer.at_address(restore, |address| Ok(socket::connect(fd.as_raw_fd(), address)?)))
                    .transpose()?;
            }
            if socket.reset {
                // Its far end is about to be closed with this unread.
                sys::send(fd, &[0], &[], MSG_DONTWAIT).context("cannot reset a connection again")?;
            }
            socket.options.restore(fd);
            shut(fd, socket.shut[0], socket.shut[1]);
        }
        Ok(())
    }
}
