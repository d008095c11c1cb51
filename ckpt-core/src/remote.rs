//! Makes system calls inside a parked process. Capture and restore both work through this.

use crate::agent::{Agent, SEATS};
use crate::proc::Memory;
use crate::sys;
use crate::types::Span;
use anyhow::{Context, Result, anyhow, bail};
use ckpt_abi::script::{self, BUFFER_BYTES, NOT_RUN};
use nix::errno::Errno;
use nix::unistd::Pid;
use std::cell::{Cell, RefCell};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most descriptors that one message carries.
pub const FDS_AT_ONCE: usize = 253;
/// The most data that one call may take.
pub const DATA_AT_ONCE: usize = BUFFER_BYTES - 1024;

pub enum Arg {
    Value(u64),
    /// Copied in and passed by address. The words at the listed indexes are offsets within it, and are turned into
    /// addresses. With `returned` it is copied out again.
    Data {
        bytes: Vec<u8>,
        links: &'static [usize],
        returned: bool,
    },
}

macro_rules! integers_are_args {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Arg {
            fn from(value: $integer) -> Self {
                Self::Value(value as u64)
            }
        }
    )*};
}
integers_are_args!(u8, i32, u32, i64, u64, usize, bool);

pub fn data<T: IntoBytes + Immutable + ?Sized>(value: &T) -> Arg {
    Arg::Data { bytes: value.as_bytes().to_vec(), links: &[], returned: false }
}

/// Data that the call both reads and writes, with offsets to be turned into addresses at the words in `links`.
pub fn linked(bytes: Vec<u8>, links: &'static [usize]) -> Arg {
    Arg::Data { bytes, links, returned: true }
}

/// Space for the call to write to.
pub fn room(bytes: usize) -> Arg {
    linked(vec![0; bytes], &[])
}

pub fn string(text: impl AsRef<Path>) -> Arg {
    data([text.as_ref().as_os_str().as_bytes(), b"\0"].concat().as_slice())
}

pub struct Call {
    name: &'static str,
    number: u64,
    args: Vec<Arg>,
    seat: u64,
    may_fail: bool,
}

/// Describes a system call, by the name of its `libc` constant.
#[macro_export]
macro_rules! call {
    ($name:ident $(, $arg:expr)* $(,)?) => {
        $crate::remote::Call::new(stringify!($name), libc::$name as u64, vec![$($arg.into()),*])
    };
}

impl Call {
    pub fn new(name: &'static str, number: u64, args: Vec<Arg>) -> Self {
        Self { name, number, args, seat: 0, may_fail: false }
    }

    /// Its failure is a [`Reply`] like any other.
    pub fn may_fail(self) -> Self {
        Self { may_fail: true, ..self }
    }

    /// Has a particular thread make the call.
    pub fn on(self, seat: Seat) -> Self {
        Self { seat: if seat.serves { 0 } else { seat.address }, ..self }
    }

    fn bytes(&self) -> usize {
        let data = self
            .args
            .iter()
            .map(|arg| if let Arg::Data { bytes, .. } = arg { bytes.len().next_multiple_of(8) } else { 0 });
        size_of::<script::Call>() + data.sum::<usize>()
    }
}

pub struct Reply {
    pub result: i64,
    /// The first argument that the call could write to, as it left it.
    pub data: Vec<u8>,
}

impl Reply {
    pub fn ok(&self) -> Option<u64> {
        (!script::failed(self.result)).then_some(self.result as u64)
    }

    pub fn failed_with(&self, error: Errno) -> bool {
        self.result == -(error as i64)
    }

    /// # Panics
    /// If the call was given less room than a `T`.
    pub fn get<T: FromBytes>(&self) -> T {
        T::read_from_prefix(&self.data).expect("the call has room for its result").0
    }
}

/// A parked thread.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub address: u64,
    /// Its id in its own PID namespace.
    pub tid: i32,
    pub context: u64,
    serves: bool,
}

pub struct Remote {
    /// The process, or one of its threads if its first has exited.
    pub pid: Pid,
    pub memory: Arc<Memory>,
    pub agent: Agent,
    link: Link,
}

struct Link {
    socket: OwnedFd,
    /// The agent's end, in the process.
    far_end: Cell<RawFd>,
    buffer: u64,
    /// Called while a reply is slow to come.
    idle: Box<dyn Fn()>,
    received: RefCell<Vec<OwnedFd>>,
}

impl Remote {
    /// Takes a connection from an agent. Where the supervisor may not open the process's memory, the agent hands it over.
    pub fn greet(pid: Pid, socket: OwnedFd, memory: Option<Arc<Memory>>, idle: Box<dyn Fn()>) -> Result<Self> {
        let mut link = Link { socket, far_end: Cell::new(0), buffer: 0, idle, received: RefCell::default() };
        let mut hello = [0u64; 3];
        link.receive(hello.as_mut_bytes())?;
        let [address, buffer, far_end] = hello;
        (link.buffer, link.far_end) = (buffer, Cell::new(far_end as RawFd));
        let memory = match memory {
            Some(memory) => memory,
            None => {
                let open = call!(SYS_open, string("/proc/thread-self/mem"), libc::O_RDWR | libc::O_CLOEXEC);
                let fd = link.run(vec![open])?[0].result as RawFd;
                link.run(vec![link.rights(libc::SYS_sendmsg, &[fd]), call!(SYS_close, fd)])?;
                Arc::new(Memory(link.received.take().pop().context("the agent did not hand over its memory")?.into()))
            }
        };
        Ok(Self { pid, agent: Agent::at(&memory, address)?, memory, link })
    }

    /// Makes the calls in order. The first that fails, and may not, is the error.
    pub fn run(&self, calls: impl IntoIterator<Item = Call>) -> Result<Vec<Reply>> {
        self.link.run(calls.into_iter().collect())
    }

    /// Like [`run`](Self::run), for taking the replies apart by position.
    pub fn each<const N: usize>(&self, calls: [Call; N]) -> Result<[Reply; N]> {
        self.run(calls)?.try_into().map_err(|_| anyhow!("the agent's reply is incomplete"))
    }

    pub fn one(&self, call: Call) -> Result<Reply> {
        self.each([call]).map(|[reply]| reply)
    }

    /// Has the process itself read memory that it can.
    pub fn read(&self, span: Span) -> Result<Vec<u8>> {
        let calls = (span.start..span.end).step_by(DATA_AT_ONCE).map(|start| {
            let length = DATA_AT_ONCE.min((span.end - start) as usize);
            Call::new("copy", script::COPY, vec![room(length), start.into(), length.into()])
        });
        Ok(self.run(calls)?.into_iter().flat_map(|reply| reply.data).collect())
    }

    /// The same for writing.
    pub fn write(&self, start: u64, bytes: &[u8]) -> Result<()> {
        let pieces = bytes.chunks(DATA_AT_ONCE).zip((start..).step_by(DATA_AT_ONCE));
        let copy = |(piece, to): (&[u8], u64)| {
            Call::new("copy", script::COPY, vec![to.into(), data(piece), piece.len().into()])
        };
        self.run(pieces.map(copy)).map(drop)
    }

    /// Maps fresh, writable memory at addresses that are free.
    pub fn map_at(&self, span: Span) -> Result<()> {
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
        self.one(call!(SYS_mmap, span.start, span.length(), rights, kind, -1, 0)).map(drop)
    }

    /// Makes a call from which the agent does not come back.
    pub fn depart(self, call: Call) -> Result<()> {
        self.link.post(&[call]).map(drop)
    }

    /// The number of the descriptor that the agent holds in the process.
    pub fn far_end(&self) -> RawFd {
        self.link.far_end.get()
    }

    pub fn move_far_end(&self, number: RawFd) -> Result<()> {
        self.one(Call::new("dup3", script::MOVE_SOCKET, vec![number.into()]))?;
        self.link.far_end.set(number);
        Ok(())
    }

    /// Copies of the process's descriptors. They share its open file descriptions.
    pub fn take(&self, fds: &[RawFd]) -> Result<Vec<OwnedFd>> {
        for batch in fds.chunks(FDS_AT_ONCE) {
            self.one(self.link.rights(libc::SYS_sendmsg, batch)).context("cannot pass its descriptors")?;
        }
        Ok(self.link.received.take())
    }

    /// Installs up to [`FDS_AT_ONCE`] of our descriptors in the process, at its lowest free numbers.
    pub fn give(&self, fds: &[RawFd]) -> Result<Vec<RawFd>> {
        let calls = [self.link.rights(libc::SYS_recvmsg, fds)];
        let length = self.link.post(&calls)?;
        sys::send(&self.link.socket, &[0], fds, 0)?;
        let message = self.link.collect(&calls, length)?.remove(0).data;
        let integers: Vec<i32> = message.as_chunks().0.iter().map(|word| i32::from_ne_bytes(*word)).collect();
        if integers[12] & libc::MSG_CTRUNC != 0 {
            bail!("it may not have as many open files as before; raise `ulimit -Hn`");
        }
        Ok(integers[24..][..fds.len()].to_vec())
    }

    /// Adds the threads that have parked since `seats` was last brought up to date. The serving thread comes first.
    pub fn update_seats(&self, seats: &mut Vec<Seat>) -> Result<()> {
        let (known, newest) = (seats.len(), seats.last().map_or(0, |seat| seat.address));
        let mut address: u64 = self.memory.get(self.agent.variable(SEATS))?;
        while address != newest {
            let [next, tid, context]: [u64; 3] = self.memory.get(address)?;
            seats.push(Seat { address, tid: tid as i32, context, serves: next == 0 });
            address = next;
        }
        seats[known..].reverse();
        Ok(())
    }

    /// Lets the parked threads go. [`wait_until_left`](Self::wait_until_left) tells when they have.
    pub fn release(&self) {
        _ = nix::sys::socket::shutdown(
            std::os::fd::AsRawFd::as_raw_fd(&self.link.socket),
            nix::sys::socket::Shutdown::Write,
        );
    }

    pub fn wait_until_left(&self) {
        while self.link.receive(&mut [0]).is_ok() {}
    }
}

impl Link {
    fn run(&self, calls: Vec<Call>) -> Result<Vec<Reply>> {
        let (mut replies, mut rest) = (Vec::with_capacity(calls.len()), calls.as_slice());
        while !rest.is_empty() {
            let mut used = 8;
            let fitting = rest.iter().take_while(|call| {
                used += call.bytes();
                used <= BUFFER_BYTES
            });
            let (batch, later) = rest.split_at(fitting.count().max(1));
            replies.extend(self.collect(batch, self.post(batch)?)?);
            rest = later;
        }
        Ok(replies)
    }

    /// Sends a script, and gives its length.
    fn post(&self, calls: &[Call]) -> Result<usize> {
        let data_start = self.buffer + (8 + calls.len() * size_of::<script::Call>()) as u64;
        let (mut head, mut tail) = (calls.len().to_ne_bytes().to_vec(), Vec::new());
        for call in calls {
            let mut args = [0; 6];
            for (slot, arg) in args.iter_mut().zip(&call.args) {
                *slot = match arg {
                    Arg::Value(value) => *value,
                    Arg::Data { bytes, links, .. } => {
                        let start = tail.len();
                        let address = data_start + start as u64;
                        tail.extend(bytes);
                        tail.resize(tail.len().next_multiple_of(8), 0);
                        for index in *links {
                            let word = &mut tail[start..].as_chunks_mut().0[*index];
                            *word = (u64::from_ne_bytes(*word) + address).to_ne_bytes();
                        }
                        address
                    }
                };
            }
            let (number, seat, may_fail) = (call.number, call.seat, call.may_fail.into());
            head.extend(script::Call { number, args, seat, may_fail, result: NOT_RUN }.as_bytes());
        }
        head.append(&mut tail);
        anyhow::ensure!(head.len() <= BUFFER_BYTES, "a call is too large for the agent");
        sys::send(&self.socket, &head, &[], 0).context("it has ended")
    }

    fn collect(&self, calls: &[Call], length: usize) -> Result<Vec<Reply>> {
        let mut script = vec![0; length];
        // Descriptors that the script sends come first, with one byte each time.
        while self.receive(&mut script)? != length {}
        let (made, mut tail) = script[8..].split_at(calls.len() * size_of::<script::Call>());
        let replies = calls.iter().zip(made.chunks(size_of::<script::Call>())).map(|(call, made)| {
            let result = script::Call::read_from_bytes(made).map_or(NOT_RUN, |made| made.result);
            if script::failed(result) && !call.may_fail {
                let name = call.name.trim_start_matches("SYS_");
                return Err(anyhow!(Errno::from_raw(-result as i32)).context(format!("its call of {name} failed")));
            }
            let mut data = None;
            for arg in &call.args {
                if let Arg::Data { bytes: given, returned, .. } = arg {
                    data = data.or_else(|| returned.then(|| tail[..given.len()].to_vec()));
                    tail = &tail[given.len().next_multiple_of(8)..];
                }
            }
            Ok(Reply { result, data: data.unwrap_or_default() })
        });
        replies.collect()
    }

    fn receive(&self, data: &mut [u8]) -> Result<usize> {
        while sys::ready(&self.socket, libc::POLLIN, Duration::from_millis(10)) == 0 {
            (self.idle)();
        }
        match sys::receive(&self.socket, data, 0) {
            Err(Errno::EMFILE) => bail!("ckpt cannot hold copies of all its descriptors; raise `ulimit -Hn`"),
            Ok((0, _)) | Err(_) => bail!("it has ended"),
            Ok((length, descriptors)) => {
                self.received.borrow_mut().extend(descriptors);
                Ok(length)
            }
        }
    }

    /// A `sendmsg` or `recvmsg` on the agent's socket, of one byte and these descriptors.
    fn rights(&self, number: i64, fds: &[RawFd]) -> Call {
        let control = (16 + size_of_val(fds)) as u64;
        let (header, part, byte) = ([0, 0, 56, 1, 80, control, 0], [72, 1], [0]);
        let rights = [control, libc::SOL_SOCKET as u64 | (libc::SCM_RIGHTS as u64) << 32];
        let message = [[&header[..], &part, &byte, &rights].concat().as_bytes(), fds.as_bytes()].concat();
        let args = vec![self.far_end.get().into(), linked(message, &[2, 4, 7]), libc::MSG_NOSIGNAL.into()];
        Call::new("sendmsg or recvmsg", number as u64, args)
    }
}
