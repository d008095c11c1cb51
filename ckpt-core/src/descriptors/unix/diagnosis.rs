//! What the kernel's socket diagnostics tell of a Unix socket.

use crate::types::busy;
use anyhow::{Result, ensure};
use libc::{AF_UNIX, EMSGSIZE, NLM_F_REQUEST};
use std::os::fd::OwnedFd;
use zerocopy::IntoBytes;

#[derive(Default)]
pub struct Diagnosis {
    pub state: u8,
    /// The inode of its peer: 0 if that has been closed, or waits to be accepted.
    pub peer: Option<u32>,
    pub file_inode: Option<u32>,
    /// For a listener, the connections that wait and the most that may.
    pub queues: [u32; 2],
    /// The inodes of those connections' clients, in order: 0 for one that has been closed.
    pub callers: Vec<u32>,
    pub shutdown: u32,
}

pub fn diagnose(kernel: &OwnedFd, inode: u64) -> Result<Diagnosis> {
    const SOCK_DIAG_BY_FAMILY: u32 = 20;
    const SHOW_FILE_PEER_AND_QUEUES: u32 = 0x2 | 0x4 | 0x8 | 0x10;
    let header = [40, SOCK_DIAG_BY_FAMILY | (NLM_F_REQUEST as u32) << 16, 0, 0];
    let request = [AF_UNIX as u32, u32::MAX, inode as u32, SHOW_FILE_PEER_AND_QUEUES, u32::MAX, u32::MAX];
    let mut reply = [0u32; 2048];
    nix::unistd::write(kernel, [&header[..], &request].concat().as_bytes())?;
    let words = nix::unistd::read(kernel, reply.as_mut_bytes())? / 4;
    if reply[1] & 0xffff != SOCK_DIAG_BY_FAMILY && reply[4] as i32 == -EMSGSIZE {
        busy!("it has yet to accept more connections than the kernel can list");
    }
    ensure!(reply[1] & 0xffff == SOCK_DIAG_BY_FAMILY, "this kernel does not describe Unix sockets (CONFIG_UNIX_DIAG)");
    let (mut found, mut rest) =
        (Diagnosis { state: reply[4].to_ne_bytes()[2], ..Diagnosis::default() }, &reply[8..words]);
    while let [head, values @ ..] = rest {
        match (head >> 16, values) {
            (1, [inode, ..]) => found.file_inode = Some(*inode),
            (2, [peer, ..]) => found.peer = Some(*peer),
            (3, _) => found.callers = values.iter().copied().take((head & 0xffff) as usize / 4 - 1).collect(),
            (4, [waiting, most, ..]) => found.queues = [*waiting, *most],
            (6, [shutdown, ..]) => found.shutdown = shutdown & 3,
            _ => {}
        }
        rest = rest.get((head & 0xffff).div_ceil(4).max(1) as usize..).unwrap_or_default();
    }
    Ok(found)
}
