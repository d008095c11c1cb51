//! Messages over a socket: a length, then CBOR.

use minicbor::{Decode, Encode};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// A socket that keeps the bounds of packets cuts one that is longer than a read.
const PIECE: usize = 32 << 10;
const LONGEST: usize = 1 << 30;

fn too_long() -> io::Error {
    io::Error::other("a message is longer than 1 GiB")
}

/// Encrypts each message of one direction, or decrypts it.
pub(crate) trait Seal: Send {
    fn close(&mut self, body: &mut Vec<u8>) -> Option<()>;
    /// Nothing if it is not authentic, or out of turn.
    fn open<'a>(&mut self, body: &'a mut [u8]) -> Option<&'a [u8]>;
}

pub struct Link {
    pub inbox: Inbox,
    pub outbox: Outbox,
}

pub struct Inbox {
    reader: BufReader<Arc<File>>,
    pub(crate) seal: Option<Box<dyn Seal>>,
}

pub struct Outbox {
    socket: Arc<File>,
    pub(crate) seal: Option<Box<dyn Seal>>,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Self {
        let socket = Arc::new(File::from(socket));
        let inbox = Inbox { reader: BufReader::with_capacity(PIECE, socket.clone()), seal: None };
        Self { inbox, outbox: Outbox { socket, seal: None } }
    }
}

impl Inbox {
    pub fn receive<T: for<'a> Decode<'a, ()>>(&mut self) -> io::Result<T> {
        let mut length = [0; 4];
        self.reader.read_exact(&mut length)?;
        let (length, mut body) = (u32::from_le_bytes(length) as usize, Vec::new());
        if length > LONGEST {
            return Err(too_long());
        }
        if (&mut self.reader).take(length as u64).read_to_end(&mut body)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let body = match &mut self.seal {
            Some(seal) => seal.open(&mut body).ok_or_else(|| io::Error::other("a message has been tampered with"))?,
            None => &body,
        };
        minicbor::decode(body).map_err(io::Error::other)
    }

    /// Whether a message has been read from the socket already, so that polling would not show it.
    pub fn has_backlog(&self) -> bool {
        !self.reader.buffer().is_empty()
    }

    /// Waits until the other end closes or speaks.
    pub fn wait(&mut self) {
        while self.reader.fill_buf().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.get_ref().as_fd()
    }
}

impl Outbox {
    /// The caller ignores or blocks `SIGPIPE`.
    pub fn send(&mut self, message: &impl Encode<()>) -> io::Result<()> {
        let mut body = minicbor::to_vec(message).map_err(io::Error::other)?;
        if self.seal.as_mut().is_some_and(|seal| seal.close(&mut body).is_none()) || body.len() > LONGEST {
            return Err(too_long());
        }
        let frame = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
        frame.chunks(PIECE).try_for_each(|piece| self.socket.write_all(piece))
    }

    /// Ends the connection for the inbox too.
    pub fn close(&self) {
        _ = self
            .socket
            .try_clone()
            .and_then(|file| UnixStream::from(OwnedFd::from(file)).shutdown(std::net::Shutdown::Both));
    }
}
