//! The data in Unix connections that a listener has yet to accept.
//!
//! Only accepting one shows its data, and a Unix socket cannot connect twice. So each is accepted and read, and a new
//! client connects, sends the same, and takes the old one's place in every process and epoll set. All that could keep
//! that from working is looked at first. A queue that holds no data is left alone.

use super::names::Name;
use super::{Caller, Message, Socket, Sockets, State, peek};
use crate::call;
use crate::descriptors::socket::shut;
use crate::descriptors::{DescriptionId, Held, Table};
use crate::freeze::Frozen;
use crate::proc::{self, word};
use crate::remote::{Call, DATA_AT_ONCE, Remote, data};
use crate::sys::{self, IntegerRequest};
use crate::types::{TaskId, busy};
use anyhow::{Context, Result, ensure};
use libc::*;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{self, Backlog, UnixAddr};
use nix::unistd::{AccessFlags, Pid};
use std::collections::hash_map::{Entry, HashMap};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::Duration;

/// The job, while it stands still.
struct Still<'a> {
    table: &'a Table,
    processes: HashMap<TaskId, &'a Remote>,
    by_pid: HashMap<Pid, &'a Remote>,
}

/// One of our descriptors, which a process has too until this is dropped.
struct Lent<'a>(&'a Remote, RawFd);

impl<'a> Lent<'a> {
    fn new(remote: &'a Remote, fd: &impl AsRawFd) -> Result<Self> {
        Ok(Self(remote, remote.give(&[fd.as_raw_fd()])?[0]))
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        _ = self.0.one(call!(SYS_close, self.1));
    }
}

/// How a listener is reached from any directory.
enum Door {
    Abstract(Vec<u8>),
    File(std::fs::File),
}

impl Door {
    fn of(name: Option<&Name>) -> Result<Self> {
        let Some((name, path)) = name.map(|name| (name, name.path())) else { busy!("it has no name") };
        let Some(path) = path else { return Ok(Self::Abstract(name.bytes.to_vec())) };
        let path = name.file.as_ref().map(|(directory, _)| directory.join(path));
        let Some(path) = path.filter(|path| nix::unistd::access(path, AccessFlags::W_OK).is_ok()) else {
            busy!("it has yet to accept a connection with data, and can no longer be connected to")
        };
        Ok(Self::File(std::fs::File::options().read(true).custom_flags(O_PATH).open(path)?))
    }

    fn is_private(&self) -> bool {
        matches!(self, Self::File(file) if file.metadata().is_ok_and(|file| file.mode() & 0o022 == 0))
    }

    fn connect(&self, client: &OwnedFd) -> nix::Result<()> {
        let address = match self {
            Self::Abstract(name) => UnixAddr::new_abstract(&name[1..]),
            Self::File(file) => UnixAddr::new(&proc::own(file)),
        };
        socket::connect(client.as_raw_fd(), &address?)
    }

    fn connect_from(&self, client: &Lent) -> Result<()> {
        let (name, _file) = match self {
            Self::Abstract(name) => (name.clone(), None),
            Self::File(file) => {
                let file = Lent::new(client.0, file)?;
                (format!("/proc/thread-self/fd/{}", file.1).into(), Some(file))
            }
        };
        let address = [&(AF_UNIX as u16).to_ne_bytes()[..], &name].concat();
        client.0.one(call!(SYS_connect, client.1, data(address.as_slice()), address.len())).map(drop)
    }
}

/// A new client, and the calls by which each process that has the old one takes it instead.
struct Successor<'a> {
    fd: OwnedFd,
    takers: Vec<(Lent<'a>, Vec<Call>)>,
}

impl<'a> Successor<'a> {
    fn new(kind: i32, old: Option<&Socket>, still: &Still<'a>) -> Result<Self> {
        let fd = sys::socket(AF_UNIX, kind | SOCK_NONBLOCK, 0)?;
        sys::set_option(&fd, SOL_SOCKET, SO_SNDBUF, &i32::MAX)?;
        let Some(Socket { id, name, .. }) = old else { return Ok(Self { fd, takers: Vec::new() }) };
        let (table, held) = (still.table, &still.table.held[id.0]);
        let in_flight = table.held.iter().flat_map(|held| &held.queue).any(|message| message.descriptions.contains(id));
        if name.is_some() || in_flight || held.flags & O_ASYNC != 0 {
            busy!("it has yet to accept data from a client that has a name, sends signals or is in flight");
        }
        if sys::request(&held.fd, IntegerRequest::Unsent, 0)? >= sys::option(&fd, SOL_SOCKET, SO_SNDBUF)? {
            busy!("it has yet to accept a connection with more data than net.core.wmem_max lets ckpt put back");
        }
        let mut takers: HashMap<TaskId, (Lent, Vec<Call>)> = HashMap::new();
        for (process, number) in still.holders(*id) {
            let remote = still.processes[&process];
            let (new, calls) = match takers.entry(process) {
                Entry::Occupied(taker) => taker.into_mut(),
                Entry::Vacant(taker) => taker.insert((Lent::new(remote, &fd)?, Vec::new())),
            };
            let flags = remote.one(call!(SYS_fcntl, number, F_GETFD))?.result as i32 * O_CLOEXEC;
            calls.push(call!(SYS_dup3, new.1, number, flags));
        }
        // The old client's watches end when it is closed, which is before the job runs on.
        for epoll in table.held.iter().filter(|held| held.is_anonymous("eventpoll")) {
            let is_of_client = |line: &&str| word(line, "ino", 16).is_ok_and(|inode| inode == held.file.ino());
            let on_its_device = |line: &&str| word(line, "sdev", 16).is_ok_and(|device| device == held.file.dev());
            for line in epoll.info.text().lines().filter(is_of_client).filter(on_its_device) {
                let number = word(line, "tfd", 10)? as RawFd;
                let has_both = |(process, _): &(TaskId, RawFd)| table.numbers.get(&(*process, number)) == Some(id);
                let Some((process, set)) = still.holders(epoll.id).find(has_both) else {
                    busy!("it has yet to accept data from a client that is watched under a number that it has lost")
                };
                let event =
                    [&(word(line, "events", 16)? as u32).to_ne_bytes()[..], &word(line, "data", 16)?.to_ne_bytes()];
                let add = call!(SYS_epoll_ctl, set, EPOLL_CTL_ADD, number, data(event.concat().as_slice()));
                takers.entry(process).and_modify(|(_, calls)| calls.push(add));
            }
        }
        Ok(Self { fd, takers: takers.into_values().collect() })
    }

    /// The server can ask who has connected and who has sent, so the same process does both again if it lives.
    fn call(
        &self,
        (listener, door, backlog): (&Held, &Door, i32),
        by: Option<&Remote>,
        sent: &[(Message, Vec<OwnedFd>)],
    ) -> Result<()> {
        let lent = by.and_then(|remote| Lent::new(remote, &self.fd).ok());
        if lent.as_ref().is_none_or(|lent| door.connect_from(lent).is_err()) && door.connect(&self.fd).is_err() {
            // An outsider has taken the place that has just become free.
            socket::listen(&listener.fd, Backlog::MAXALLOWABLE)?;
            let connected = door.connect(&self.fd);
            socket::listen(&listener.fd, Backlog::new(backlog).unwrap_or(Backlog::MAXALLOWABLE)).and(connected)?;
        }
        for (Message { data: bytes, .. }, in_flight) in sent {
            let length = match lent.as_ref().filter(|_| in_flight.is_empty() && bytes.len() <= DATA_AT_ONCE) {
                Some(Lent(remote, fd)) => {
                    remote.one(call!(SYS_sendto, *fd, data(bytes.as_slice()), bytes.len(), MSG_NOSIGNAL))?.result
                        as usize
                }
                None => sys::send(&self.fd, bytes, &Vec::from_iter(in_flight.iter().map(AsRawFd::as_raw_fd)), 0)?,
            };
            ensure!(length == bytes.len(), "its data does not fit");
        }
        Ok(())
    }

    fn take_over(self, old: &Socket, flags: i32) -> Result<()> {
        old.options.restore(&self.fd);
        shut(&self.fd, old.shut[0], old.shut[1]);
        fcntl(&self.fd, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags)))?;
        self.takers.into_iter().try_for_each(|(new, calls)| new.0.run(calls).map(drop))
    }
}

impl Still<'_> {
    fn holders(&self, wanted: DescriptionId) -> impl Iterator<Item = (TaskId, RawFd)> {
        self.table.numbers.iter().filter(move |(_, id)| **id == wanted).map(|(holder, _)| *holder)
    }
}

impl Sockets {
    /// This replaces descriptors, so it comes after all else that is learnt from the table.
    pub fn read_waiting(&mut self, table: &Table, frozen: &Frozen, tasks: &HashMap<Pid, TaskId>) -> Result<()> {
        let by_pid: HashMap<_, _> = frozen.live().map(|parked| (parked.pid, &parked.remote)).collect();
        let still =
            Still { table, processes: by_pid.iter().map(|(pid, remote)| (tasks[pid], *remote)).collect(), by_pid };
        for index in 0..self.0.len() {
            let (listener, held) = (&self.0[index], &table.held[self.0[index].id.0]);
            let is_silent = |id: DescriptionId| sys::request(&table.held[id.0].fd, IntegerRequest::Unsent, 0) == Ok(0);
            if !listener.callers.iter().all(|caller| caller.client.is_some_and(is_silent)) {
                let callers = self.go_round(listener, held, &still);
                self.0[index].callers = callers.with_context(|| format!("{held} ({})", held.link.display()))?;
            }
        }
        Ok(())
    }

    /// Takes each connection from the front of the queue, and makes it again at the end.
    fn go_round(&self, listener: &Socket, held: &Held, still: &Still) -> Result<Vec<Caller>> {
        let (State::Listening(backlog), door) = (&listener.state, Door::of(listener.name.as_ref())?) else {
            return Ok(Vec::new());
        };
        if listener.strangers > 0 {
            busy!("it has yet to accept connections both from the job and from outside it");
        }
        if held.flags & O_ASYNC != 0 {
            busy!("it has yet to accept a connection with data, and sends signals");
        }
        // It would be made again in this user's name.
        if !door.is_private() && listener.callers.iter().any(|caller| caller.client.is_none()) {
            busy!("it has yet to accept a connection whose client has gone, and may have been another user's");
        }
        let clients = || listener.callers.iter().map(|caller| caller.client.and_then(|id| self.get(id)));
        let successors: Vec<_> =
            clients().map(|old| Successor::new(listener.kind, old, still)).collect::<Result<_>>()?;
        let replace = |(old, successor): (Option<&Socket>, Successor)| -> Result<_> {
            ensure!(sys::ready(&held.fd, POLLIN, Duration::ZERO) != 0, "something outside the job accepts for it");
            let accepted = sys::accept(&held.fd)?;
            let ([pid, ..], sent): ([i32; 3], _) = (sys::option(&accepted, SOL_SOCKET, SO_PEERCRED)?, peek(&accepted)?);
            successor.call((held, &door, *backlog), still.by_pid.get(&Pid::from_raw(pid)).copied(), &sent)?;
            old.map(|old| successor.take_over(old, still.table.held[old.id.0].flags)).transpose()?;
            let has_descriptors = sent.iter().any(|(_, in_flight)| !in_flight.is_empty());
            let sent = sent.into_iter().map(|(message, _)| message).collect();
            Ok((Caller { client: old.map(|old| old.id), sent }, has_descriptors))
        };
        // One that fails does not keep the others from going round, which would change their order.
        let outcomes: Vec<_> = clients().zip(successors).map(replace).collect();
        let callers: Vec<_> = outcomes
            .into_iter()
            .collect::<Result<_>>()
            .context("cannot put back a connection that it has yet to accept")?;
        if callers.iter().any(|(_, has_descriptors)| *has_descriptors) {
            busy!("it has yet to accept a connection with descriptors in flight");
        }
        Ok(callers.into_iter().map(|(caller, _)| caller).collect())
    }
}
