//! Unix sockets, with their unread data and the descriptors in it.

use super::socket::{ESTABLISHED, LISTENING, Options, peeking, shut};
use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::proc;
use crate::restore::Restore;
use crate::sys;
use crate::types::{BytePath, Bytes, busy};
use anyhow::{Context, Result, ensure};
use libc::*;
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, SockaddrLike, UnixAddr};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;
use zerocopy::IntoBytes;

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
}

#[derive(Debug, Encode, Decode)]
struct Name {
    /// As it was bound. An abstract name starts with a zero.
    #[n(0)]
    bytes: Bytes,
    /// The directory that a relative path starts from, and the file's mode, if the file is still there.
    #[n(1)]
    file: Option<(BytePath, u32)>,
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
    /// Its peer, which has this name, is outside the job.
    #[n(4)]
    Outside(#[n(0)] Bytes),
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

fn name_bytes(address: Option<UnixAddr>) -> Bytes {
    let address = address.filter(|address| address.len() as usize > size_of::<sa_family_t>());
    let path = address.as_ref().and_then(UnixAddr::path).map(|path| path.as_os_str().as_bytes().to_vec());
    path.or_else(|| Some([b"\0", address?.as_abstract()?].concat())).unwrap_or_default().into()
}

fn address(name: &[u8]) -> nix::Result<UnixAddr> {
    name.strip_prefix(b"\0").map_or_else(|| UnixAddr::new(name), UnixAddr::new_abstract)
}

/// Copies what waits in a socket, with our own descriptors for those in flight.
pub fn peek(fd: &OwnedFd) -> Result<Vec<(Message, Vec<OwnedFd>)>> {
    if sys::ready(fd, POLLIN, Duration::ZERO) & POLLIN == 0 || sys::option(fd, SOL_SOCKET, SO_ACCEPTCONN) == Ok(1) {
        return Ok(Vec::new());
    }
    let kind: i32 = sys::option(fd, SOL_SOCKET, SO_TYPE)?;
    let mut buffer = vec![0; 256 << 10];
    peeking(fd, || {
        let (mut messages, mut offset) = (Vec::new(), 0);
        loop {
            let peek_at = |buffer: &mut [u8], flags| {
                sys::set_option(fd, SOL_SOCKET, SO_PEEK_OFF, &(offset as i32))
                    .and_then(|()| sys::receive(fd, buffer, PEEK | flags))
            };
            let (mut length, in_flight) = match peek_at(&mut buffer, if kind == SOCK_STREAM { 0 } else { MSG_TRUNC }) {
                Ok((0, _)) if kind == SOCK_STREAM || sys::ready(fd, POLLRDHUP, Duration::ZERO) != 0 => {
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
            messages.push((message, if carries { in_flight } else { Vec::new() }));
            offset += length;
        }
    })
}

/// What the kernel's socket diagnostics tell.
#[derive(Default)]
struct Diagnosis {
    state: u8,
    /// The inode of its peer: 0 if that has been closed, or waits to be accepted.
    peer: Option<u32>,
    file_inode: Option<u32>,
    /// For a listener, the connections that wait and the most that may.
    queues: [u32; 2],
    shutdown: u32,
}

fn diagnose(kernel: &OwnedFd, inode: u64) -> Result<Diagnosis> {
    const SOCK_DIAG_BY_FAMILY: u32 = 20;
    const SHOW_FILE_PEER_AND_QUEUES: u32 = 0x2 | 0x4 | 0x10;
    let header = [40, SOCK_DIAG_BY_FAMILY | (NLM_F_REQUEST as u32) << 16, 0, 0];
    let request = [AF_UNIX as u32, u32::MAX, inode as u32, SHOW_FILE_PEER_AND_QUEUES, u32::MAX, u32::MAX];
    let mut reply = [0u32; 64];
    nix::unistd::write(kernel, [&header[..], &request].concat().as_bytes())?;
    let words = nix::unistd::read(kernel, reply.as_mut_bytes())? / 4;
    ensure!(reply[1] & 0xffff == SOCK_DIAG_BY_FAMILY, "this kernel does not describe Unix sockets (CONFIG_UNIX_DIAG)");
    let (mut found, mut rest) =
        (Diagnosis { state: reply[4].to_ne_bytes()[2], ..Diagnosis::default() }, &reply[8..words]);
    while let [head, values @ ..] = rest {
        match (head >> 16, values) {
            (1, [inode, ..]) => found.file_inode = Some(*inode),
            (2, [peer, ..]) => found.peer = Some(*peer),
            (4, [waiting, most, ..]) => found.queues = [*waiting, *most],
            (6, [shutdown, ..]) => found.shutdown = shutdown & 3,
            _ => {}
        }
        rest = rest.get((head & 0xffff).div_ceil(4).max(1) as usize..).unwrap_or_default();
    }
    Ok(found)
}

impl Socket {
    fn capture(held: &Held, kernel: &OwnedFd, ours: &HashMap<u64, DescriptionId>) -> Result<Self> {
        let (found, kind) = (diagnose(kernel, held.file.ino())?, sys::option(&held.fd, SOL_SOCKET, SO_TYPE)?);
        let state = match found.peer {
            _ if found.state == LISTENING && found.queues[0] > 0 => {
                busy!("it has a connection that it has yet to accept")
            }
            _ if found.state == LISTENING => State::Listening(found.queues[1] as i32),
            None if found.state == ESTABLISHED && kind != SOCK_DGRAM => State::Widowed,
            None => State::Unconnected,
            Some(0) if kind == SOCK_DGRAM || found.shutdown != 0 => State::Widowed,
            Some(peer) => match ours.get(&peer.into()) {
                Some(peer) => State::Connected(*peer),
                None => State::Outside(name_bytes(socket::getpeername(held.fd.as_raw_fd()).ok())),
            },
        };
        let bytes = name_bytes(socket::getsockname(held.fd.as_raw_fd()).ok());
        // An accepted socket shows its listener's name.
        let bound =
            !bytes.is_empty() && (kind == SOCK_DGRAM || matches!(state, State::Unconnected | State::Listening(_)));
        let directory = held.holder.and_then(|(_, pid, _)| proc::link(pid, "cwd").ok()).unwrap_or_else(|| "/".into());
        let file = directory
            .join(OsStr::from_bytes(&bytes))
            .metadata()
            .ok()
            .filter(|file| Some(file.ino() as u32) == found.file_inode);
        let name = bound.then(|| Name { bytes, file: file.map(|file| ((&directory).into(), file.mode())) });
        let shut = [found.shutdown & 1 != 0, found.shutdown & 2 != 0];
        Ok(Self {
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

    /// Runs `act` on the socket's address, from the directory that a relative one needs. No other thread runs yet.
    fn at_address<T>(&self, restore: &Restore, act: impl FnOnce(&UnixAddr) -> Result<T>) -> Result<Option<T>> {
        let Some(Name { bytes, file }) = &self.name else { return Ok(None) };
        let Some((directory, _)) = file else { return (bytes[0] == 0).then(|| act(&address(bytes)?)).transpose() };
        let (path, back) = (restore.map.apply(Path::new(OsStr::from_bytes(bytes))), fs::File::open(".")?);
        if path.is_relative() {
            std::env::set_current_dir(restore.map.apply(directory))?;
        }
        let done = UnixAddr::new(&path).map_err(Into::into).and_then(|address| act(&address));
        nix::unistd::fchdir(back)?;
        done.map(Some)
    }

    fn bind(&self, fd: &OwnedFd, restore: &Restore) -> Result<()> {
        let bound = self.at_address(restore, |address| {
            let file = address.path().zip(self.name.as_ref().and_then(|name| name.file.as_ref()));
            if let Some((path, _)) =
                file.filter(|(path, _)| path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()))
            {
                fs::remove_file(path)?;
            }
            socket::bind(fd.as_raw_fd(), address).with_context(|| format!("cannot bind a socket to {address}"))?;
            Ok(file
                .map(|(path, (_, mode))| fs::set_permissions(path, fs::Permissions::from_mode(*mode)))
                .transpose()?)
        })?;
        // A name whose file has been removed leads nowhere, so any will do for a listener.
        if bound.is_none() && matches!(self.state, State::Listening(_)) {
            socket::bind(fd.as_raw_fd(), &UnixAddr::new_unnamed())?;
        }
        Ok(())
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
}

/// Stands for the far end of a socket that has none in the job, until its data has been put back.
fn far_end(id: DescriptionId) -> DescriptionId {
    DescriptionId(usize::MAX - id.0)
}

impl Resource for Sockets {
    fn claims(held: &Held) -> bool {
        held.socket_family() == Some(AF_UNIX)
    }

    fn capture(held: &[&Held], _: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        let kernel =
            sys::socket(AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG).context("cannot ask the kernel about Unix sockets")?;
        let ours = held.iter().map(|held| (held.file.ino(), held.id)).collect();
        Ok(vec![Self(each(held, |held| Socket::capture(held, &kernel, &ours))?)])
    }

    fn open(&self, restore: &mut Restore) -> Result<Made> {
        let mut made = HashMap::new();
        for socket in &self.0 {
            let lone_end = matches!(socket.state, State::Widowed | State::Outside(_))
                && (socket.kind != SOCK_DGRAM || socket.name.is_none());
            match self.partner(socket).map(|partner| partner.id).or(lone_end.then(|| far_end(socket.id))) {
                _ if made.contains_key(&socket.id) => {}
                Some(other) => made.extend(socket.pair().map(|(one, two)| [(socket.id, one), (other, two)])?),
                None => _ = made.insert(socket.id, sys::socket(AF_UNIX, socket.kind, 0)?),
            }
            socket.bind(&made[&socket.id], restore)?;
            match &socket.state {
                State::Listening(backlog) => {
                    socket::listen(&made[&socket.id], Backlog::new(*backlog).unwrap_or(Backlog::MAXALLOWABLE))?
                }
                State::Outside(name) => {
                    let name = String::from_utf8_lossy(name).replace('\0', "@");
                    restore.notes.push(format!(
                        "a connection led outside the job, to {}, and now reads as closed",
                        if name.is_empty() { "a process" } else { &name }
                    ));
                }
                _ => {}
            }
        }
        Ok(made.into_iter().collect())
    }

    fn fill(&self, restore: &Restore) -> Result<()> {
        let named: HashMap<&[u8], DescriptionId> =
            self.0.iter().filter_map(|socket| Some((socket.name.as_ref()?.bytes.as_slice(), socket.id))).collect();
        for socket in &self.0 {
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
            socket.options.restore(fd);
            shut(fd, socket.shut[0], socket.shut[1]);
        }
        Ok(())
    }
}
