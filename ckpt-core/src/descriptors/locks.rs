//! File locks: `flock`, record locks, and those of an open file description.

use crate::call;
use crate::proc::Fields;
use crate::remote::{Call, data};
use anyhow::{Context, Result, bail};
use minicbor::{Decode, Encode};
use std::os::fd::RawFd;

#[derive(Debug, Encode, Decode)]
pub struct Lock {
    /// The `fcntl` command that takes it, or nothing for `flock`.
    #[n(0)]
    command: Option<i32>,
    #[n(1)]
    exclusive: bool,
    #[n(2)]
    start: u64,
    /// 0 for up to the end of the file.
    #[n(3)]
    length: u64,
}

impl Lock {
    pub fn capture(info: &Fields) -> Result<Vec<Self>> {
        let parse = |line: &str| {
            let words: Vec<&str> = line.split_whitespace().collect();
            let [_, kind, _, mode, .., start, end] = words[..] else { bail!("cannot understand its lock: {line}") };
            let command = match kind {
                "FLOCK" => None,
                "POSIX" => Some(libc::F_SETLK),
                "OFDLCK" => Some(libc::F_OFD_SETLK),
                _ => bail!("it holds a lease on its file, which cannot be saved"),
            };
            let start: u64 = start.parse().context("cannot understand its lock")?;
            Ok(Self {
                command,
                exclusive: mode == "WRITE",
                start,
                length: end.parse::<u64>().map_or(0, |end| end + 1 - start),
            })
        };
        info.all("lock").map(parse).collect()
    }

    pub fn is_flock(&self) -> bool {
        self.command.is_none()
    }

    pub fn call(&self, fd: RawFd) -> Call {
        match self.command {
            None => call!(SYS_flock, fd, libc::LOCK_NB | if self.exclusive { libc::LOCK_EX } else { libc::LOCK_SH }),
            Some(command) => {
                let kind = if self.exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
                call!(SYS_fcntl, fd, command, data(&[kind as u64, self.start, self.length, 0]))
            }
        }
    }
}
