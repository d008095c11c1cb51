//! The datagrams that wait in UDP sockets. They are put back by sending them again, within this node.

use super::multicast::Membership;
use super::{Socket, State, canonical, in_family, local, loopback, new_socket, plain};
use crate::descriptors::socket::{FIRST_MESSAGE, peeking};
use crate::restore::Restore;
use crate::sys;
use crate::types::Bytes;
use anyhow::{Context, Result};
use libc::*;
use nix::errno::Errno;
use nix::sys::socket::{self, ControlMessage, MsgFlags, SockaddrStorage};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// Nothing is sent to it.
const NOWHERE: u16 = 9;

/// Each with its sender.
pub fn peek(fd: &OwnedFd) -> Result<Vec<(SocketAddr, Bytes)>> {
    let mut buffer = vec![0; 1 << 16];
    let mut next = || -> Option<(SocketAddr, Bytes)> {
        let (mut parts, flags) = ([std::io::IoSliceMut::new(&mut buffer)], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
        let found = socket::recvmsg::<SockaddrStorage>(fd.as_raw_fd(), &mut parts, None, flags).ok()?;
        let (sender, length) = (plain(found.address.ok_or(Errno::EINVAL))?, found.bytes);
        Some((sender, buffer[..length].to_vec().into()))
    };
    // A read would also take an error that waits for the program.
    if sys::ready(fd, POLLIN, Duration::ZERO) & POLLIN == 0 {
        return Ok(Vec::new());
    }
    peeking(fd, || {
        sys::set_option(fd, SOL_SOCKET, SO_PEEK_OFF, &FIRST_MESSAGE)?;
        // Such an error comes before the data. The network might as well have lost the report of it.
        let Some(first) = next().or_else(&mut next) else { return Ok(Vec::new()) };
        sys::set_option(fd, SOL_SOCKET, SO_PEEK_OFF, &(first.1.len() as i32))?;
        Ok(std::iter::once(first).chain(std::iter::from_fn(next)).collect())
    })
}

/// The sockets must not be connected yet. Their options are to be restored afterwards.
pub fn refill(sockets: &[Socket], restore: &Restore) -> Result<()> {
    let udp = || sockets.iter().filter(|socket| matches!(socket.state, State::Datagrams(_)));
    for socket in sockets {
        let State::Datagrams(unread) = &socket.state else { continue };
        let here = local(restore.description(socket.id)?)?;
        let rivals = udp()
            .filter(|other| !unread.is_empty() && other.id != socket.id && other.local.port() == here.port())
            .map(|other| Deaf::new(restore.description(other.id)?));
        let _rivals = rivals.collect::<Result<Vec<_>>>()?;
        for (sender, datagram) in unread {
            // One from outside comes from a socket of ours, since its sender's address cannot be had.
            let stranger = new_socket(canonical(*sender), SOCK_DGRAM)?;
            let fits = |other: &&Socket| other.local.is_ipv6() || canonical(*sender).is_ipv4();
            let ours = udp().filter(fits).find(|other| other.local.port() == sender.port());
            let from = ours.map_or(Ok(stranger.as_fd()), |other| restore.description(other.id))?;
            let to = if here.ip().is_unspecified() { loopback(*sender, here.port()) } else { here };
            send(from, to, socket.bound_group(), datagram).context("cannot put back a UDP datagram")?;
        }
    }
    Ok(())
}

fn send(from: BorrowedFd, to: SocketAddr, group: Option<&Membership>, datagram: &[u8]) -> Result<()> {
    let interface = group.map_or(0, Membership::interface);
    let four = in_pktinfo {
        ipi_ifindex: interface as i32,
        ipi_spec_dst: in_addr { s_addr: 0 },
        ipi_addr: in_addr { s_addr: 0 },
    };
    let six = in6_pktinfo { ipi6_ifindex: interface, ipi6_addr: in6_addr { s6_addr: [0; 16] } };
    let (level, hops, loops, through) = match canonical(to).is_ipv4() {
        true => (IPPROTO_IP, IP_MULTICAST_TTL, IP_MULTICAST_LOOP, ControlMessage::Ipv4PacketInfo(&four)),
        false => (IPPROTO_IPV6, IPV6_MULTICAST_HOPS, IPV6_MULTICAST_LOOP, ControlMessage::Ipv6PacketInfo(&six)),
    };
    // With no hop to go, a datagram for a group stays on this node.
    if to.ip().to_canonical().is_multicast() {
        sys::set_option(from, level, hops, &0)?;
        sys::set_option(from, level, loops, &1)?;
    }
    let (parts, to) = ([std::io::IoSlice::new(datagram)], in_family(to, local(from)?));
    socket::sendmsg(from.as_raw_fd(), &parts, group.map(|_| through).as_slice(), MsgFlags::empty(), Some(&to))?;
    Ok(())
}

/// Keeps a socket from taking what is sent to another on the same port, until it is dropped.
enum Deaf<'a> {
    /// A datagram for one address goes to one socket, and not to one that is connected elsewhere.
    Connected(BorrowedFd<'a>),
    /// One for a group goes to all. Connecting a socket that is bound to a group would fix its source address for good.
    Filtered(BorrowedFd<'a>),
}

impl<'a> Deaf<'a> {
    fn new(fd: BorrowedFd<'a>) -> Result<Self> {
        let own = local(fd)?;
        if own.ip().to_canonical().is_multicast() {
            // The program's one instruction lets nothing pass.
            let rule = sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: 0 };
            sys::set_option(fd, SOL_SOCKET, SO_ATTACH_FILTER, &[1, &raw const rule as u64])?;
            return Ok(Self::Filtered(fd));
        }
        let nowhere =
            if own.ip().is_unspecified() { loopback(own, NOWHERE) } else { SocketAddr::new(own.ip(), NOWHERE) };
        // A node with no IPv6 address can still have IPv6 sockets.
        let connect = |to| socket::connect(fd.as_raw_fd(), &in_family(to, own));
        _ = connect(nowhere).or_else(|_| connect(([127, 0, 0, 1], NOWHERE).into()));
        Ok(Self::Connected(fd))
    }
}

impl Drop for Deaf<'_> {
    fn drop(&mut self) {
        _ = match self {
            Self::Connected(fd) => sys::disconnect(fd),
            Self::Filtered(fd) => sys::set_option(fd, SOL_SOCKET, SO_DETACH_FILTER, &0),
        };
    }
}
