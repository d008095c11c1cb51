//! The names of Unix sockets. One that is connected can get its name only from a listener that has it.

use crate::restore::Restore;
use crate::sys;
use crate::types::{BytePath, Bytes};
use anyhow::{Context, Result, ensure};
use libc::{AF_UNIX, SO_PEERCRED, SOCK_DGRAM, SOL_SOCKET, sa_family_t};
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::socket::{self, Backlog, SockaddrLike, UnixAddr};
use std::ffi::OsStr;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

#[derive(Clone, Debug, Encode, Decode)]
pub struct Name {
    /// As it was bound. An abstract name starts with a zero.
    #[n(0)]
    pub bytes: Bytes,
    /// The directory that a relative path starts from, and the file's mode, if the file is still there.
    #[n(1)]
    pub file: Option<(BytePath, u32)>,
}

pub fn name_bytes(address: Option<UnixAddr>) -> Bytes {
    let address = address.filter(|address| address.len() as usize > size_of::<sa_family_t>());
    let path = address.as_ref().and_then(UnixAddr::path).map(|path| path.as_os_str().as_bytes().to_vec());
    path.or_else(|| Some([b"\0", address?.as_abstract()?].concat())).unwrap_or_default().into()
}

pub fn shown(name: &[u8]) -> String {
    String::from_utf8_lossy(name).replace('\0', "@")
}

/// No other thread runs yet.
fn in_directory<T>(directory: Option<&Path>, act: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(directory) = directory else { return act() };
    let back = fs::File::open(".")?;
    std::env::set_current_dir(directory)?;
    let done = act();
    nix::unistd::fchdir(back)?;
    done
}

fn is_socket(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
}

/// A listener knows nothing of a datagram socket's attempt to connect.
fn is_abandoned(address: &UnixAddr) -> bool {
    let attempt = sys::socket(AF_UNIX, SOCK_DGRAM, 0).and_then(|probe| socket::connect(probe.as_raw_fd(), address));
    attempt == Err(Errno::ECONNREFUSED)
}

impl Name {
    pub fn path(&self) -> Option<&Path> {
        (self.bytes.first() != Some(&0)).then(|| Path::new(OsStr::from_bytes(&self.bytes)))
    }

    /// Runs `act` on the address, from the directory that a relative one needs, unless its file has been removed.
    pub fn at_address<T>(&self, restore: &Restore, act: impl FnOnce(&UnixAddr) -> Result<T>) -> Result<Option<T>> {
        let Some(path) = self.path().map(|path| restore.map.apply(path)) else {
            return act(&UnixAddr::new_abstract(&self.bytes[1..])?).map(Some);
        };
        let Some((directory, _)) = &self.file else { return Ok(None) };
        let directory = path.is_relative().then(|| restore.map.apply(directory));
        in_directory(directory.as_deref(), || act(&UnixAddr::new(&path)?)).map(Some)
    }

    /// Binds the socket that has the name for good, and runs `then` while the address leads to it. Gives nothing if the
    /// name's file has been removed.
    pub fn bind<T>(
        &self,
        fd: &OwnedFd,
        restore: &Restore,
        then: impl FnOnce(&UnixAddr) -> Result<T>,
    ) -> Result<Option<T>> {
        self.at_address(restore, |address| {
            let file = address.path().zip(self.file.as_ref());
            file.filter(|(path, _)| is_socket(path)).map(|(path, _)| fs::remove_file(path)).transpose()?;
            socket::bind(fd.as_raw_fd(), address).with_context(|| format!("cannot bind a socket to {address}"))?;
            let done = then(address)?;
            file.map(|(path, (_, mode))| fs::set_permissions(path, fs::Permissions::from_mode(*mode))).transpose()?;
            Ok(done)
        })
    }

    /// The same for a name that may be another's by now, and is then left to it. If its file has been removed, it is
    /// there only while `then` runs. `replaced` says that a socket of the job is about to be bound to the same path.
    pub fn borrow<T>(
        &self,
        fd: &OwnedFd,
        (restore, replaced): (&Restore, bool),
        then: impl FnOnce(&UnixAddr) -> Result<T>,
    ) -> Result<T> {
        let is_free = |address: &UnixAddr| Ok(!address.path().is_some_and(is_socket) || is_abandoned(address));
        let Some(path) = self.path().filter(|_| self.file.is_none()).map(|path| restore.map.apply(path)) else {
            ensure!(self.at_address(restore, is_free)? == Some(true), "another socket has it");
            return self.bind(fd, restore, then)?.context("it has no file");
        };
        let (address, empty) = (UnixAddr::new(&path)?, path.is_relative().then(tempfile::tempdir).transpose()?);
        // A relative path stays within the empty directory, however far up it leads.
        let ups = path.components().filter(|part| *part == Component::ParentDir);
        let start = empty.as_ref().map(|empty| ups.fold(empty.path().to_owned(), |start, _| start.join("down")));
        start.as_ref().map(fs::create_dir_all).transpose()?;
        in_directory(start.as_deref(), || {
            if replaced && is_socket(&path) && is_abandoned(&address) {
                fs::remove_file(&path)?;
            }
            let missing = |above: &&Path| !above.as_os_str().is_empty() && !above.exists();
            let made: Vec<PathBuf> = path.ancestors().skip(1).take_while(missing).map(Path::to_owned).collect();
            let done = (|| {
                made.first().map(fs::create_dir_all).transpose()?;
                socket::bind(fd.as_raw_fd(), &address)?;
                let done = then(&address);
                fs::remove_file(&path).map(|()| done)?
            })();
            made.iter().for_each(|directory| _ = fs::remove_dir(directory));
            done
        })
    }
}

/// Has `listener`, which is at `address`, accept `client`.
pub fn introduce(client: &OwnedFd, listener: &OwnedFd, address: &UnixAddr) -> Result<OwnedFd> {
    socket::listen(listener, Backlog::MAXALLOWABLE)?;
    socket::connect(client.as_raw_fd(), address)?;
    loop {
        let accepted = sys::accept(listener)?;
        // Anyone on this node may have connected meanwhile.
        if sys::option::<[u32; 3]>(&accepted, SOL_SOCKET, SO_PEERCRED)?[0] == std::process::id() {
            return Ok(accepted);
        }
    }
}
