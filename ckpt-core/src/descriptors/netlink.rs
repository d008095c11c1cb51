//! Netlink sockets, through which libraries ask the kernel about devices and addresses.

use super::socket::Options;
use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::restore::Restore;
use crate::sys;
use crate::types::busy;
use anyhow::Result;
use minicbor::{Decode, Encode};
use nix::sys::socket::{NetlinkAddr, bind, getsockname};
use std::os::fd::AsRawFd;
use std::time::Duration;

#[derive(Debug, Encode, Decode)]
pub struct Netlink {
    #[n(0)]
    id: DescriptionId,
    #[n(1)]
    kind: i32,
    #[n(2)]
    protocol: i32,
    /// Its port, and the groups whose news it gets.
    #[n(3)]
    address: [u32; 2],
    #[n(4)]
    options: Options,
}

impl Resource for Netlink {
    fn claims(held: &Held) -> bool {
        held.socket_family() == Some(libc::AF_NETLINK)
    }

    fn capture(held: &[&Held], _: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        each(held, |held| {
            let address: NetlinkAddr = getsockname(held.fd.as_raw_fd())?;
            // News of this node means nothing after a restart, but a reply is waited for.
            if address.groups() == 0 && sys::ready(&held.fd, libc::POLLIN, Duration::ZERO) != 0 {
                busy!("it is a netlink socket with an unread reply");
            }
            let option = |name| sys::option(&held.fd, libc::SOL_SOCKET, name);
            let (kind, protocol, options) =
                (option(libc::SO_TYPE)?, option(libc::SO_PROTOCOL)?, Options::capture(&held.fd));
            Ok(Self { id: held.id, kind, protocol, address: [address.pid(), address.groups()], options })
        })
    }

    fn open(&self, _: &mut Restore) -> Result<Made> {
        let (socket, [port, groups]) = (sys::socket(libc::AF_NETLINK, self.kind, self.protocol)?, self.address);
        if self.address != [0, 0] {
            let bind_to = |port| bind(socket.as_raw_fd(), &NetlinkAddr::new(port, groups));
            bind_to(port).or_else(|_| bind_to(0))?;
        }
        self.options.restore(&socket);
        Ok(vec![(self.id, socket)])
    }
}
