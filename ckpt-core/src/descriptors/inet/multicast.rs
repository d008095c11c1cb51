//! The multicast groups that a UDP socket has joined.
//!
//! The kernel lists only the groups that anything on the node has joined, but tells a socket its filter for each.

use crate::sys;
use anyhow::{Context, Result};
use libc::*;
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};

const ADDRESS_BYTES: usize = size_of::<sockaddr_storage>();
/// A `group_req` is an interface and a group. A `group_filter` goes on with a mode, a count and the sources.
const REQUEST_BYTES: usize = 8 + ADDRESS_BYTES;
const FILTER_BYTES: usize = REQUEST_BYTES + 8;

#[derive(Debug, Encode, Decode)]
pub struct Membership {
    #[n(0)]
    pub group: IpAddr,
    /// Its name, since numbers differ between nodes.
    #[n(1)]
    interface: String,
    /// Whether the sources are the only ones that it hears, or the ones that it does not.
    #[n(2)]
    mode: u32,
    #[n(3)]
    sources: Vec<IpAddr>,
}

/// A group that something on this node has joined, with the number and name of the interface.
pub struct Joined(IpAddr, u32, String);

pub fn joined_on_this_node() -> Vec<Joined> {
    let [four, six] = ["igmp", "igmp6"].map(|name| std::fs::read(format!("/proc/net/{name}")).unwrap_or_default());
    let (mut found, mut interface) = (Vec::new(), None);
    let words = |line: &str| {
        let mut words = line.split_whitespace();
        let (number, name) = (words.next()?.parse().ok()?, words.next()?.trim_end_matches(':').to_owned());
        Some((number, name, words.next().and_then(|group| u128::from_str_radix(group, 16).ok())))
    };
    // Here each interface is followed by its groups, which are indented.
    for line in String::from_utf8_lossy(&four).lines() {
        let group = line.strip_prefix('\t').and_then(|line| u32::from_str_radix(line.trim_start().get(..8)?, 16).ok());
        match group.zip(interface.clone()) {
            Some((group, (number, name, _))) => {
                found.push(Joined(Ipv4Addr::from(group.to_ne_bytes()).into(), number, name))
            }
            None => interface = words(line),
        }
    }
    for (number, name, group) in String::from_utf8_lossy(&six).lines().filter_map(words) {
        found.extend(group.map(|group| Joined(Ipv6Addr::from(group).into(), number, name)));
    }
    found
}

fn level(group: IpAddr) -> i32 {
    if group.is_ipv4() { IPPROTO_IP } else { IPPROTO_IPV6 }
}

fn stored(address: IpAddr) -> Vec<u8> {
    let mut bytes = match address {
        IpAddr::V4(ip) => [&(AF_INET as u32).to_ne_bytes()[..], &ip.octets()].concat(),
        IpAddr::V6(ip) => [&(AF_INET6 as u64).to_ne_bytes()[..], &ip.octets()].concat(),
    };
    bytes.resize(ADDRESS_BYTES, 0);
    bytes
}

fn request(group: IpAddr, interface: u32) -> Vec<u8> {
    [&u64::from(interface).to_ne_bytes()[..], &stored(group)].concat()
}

/// The mode and the sources, with room for `room` of them at first.
fn filter(socket: impl AsFd, group: IpAddr, interface: u32, room: u32) -> nix::Result<(u32, Vec<IpAddr>)> {
    let mut bytes = [&request(group, interface)[..], &[0; 4], &room.to_ne_bytes()].concat();
    bytes.resize(FILTER_BYTES + room as usize * ADDRESS_BYTES, 0);
    let (fd, mut length) = (socket.as_fd().as_raw_fd(), bytes.len() as u32);
    // SAFETY: there is room for `length` bytes.
    Errno::result(unsafe { getsockopt(fd, level(group), MCAST_MSFILTER, bytes.as_mut_ptr().cast(), &mut length) })?;
    let [mode, count] = [0, 1].map(|index| u32::from_ne_bytes(bytes[REQUEST_BYTES..].as_chunks().0[index]));
    if count > room {
        return filter(socket, group, interface, count);
    }
    let sources = bytes[FILTER_BYTES..].chunks(ADDRESS_BYTES).take(count as usize).map(|source| match group {
        IpAddr::V4(_) => IpAddr::from(source[4..].as_chunks::<4>().0[0]),
        IpAddr::V6(_) => IpAddr::from(source[8..].as_chunks::<16>().0[0]),
    });
    Ok((mode, sources.collect()))
}

impl Membership {
    /// An IPv6 socket may have joined groups of both families.
    pub fn capture(socket: impl AsFd, is_ipv6: bool, candidates: &[Joined]) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for Joined(group, number, name) in candidates.iter().filter(|Joined(group, ..)| is_ipv6 || group.is_ipv4()) {
            match filter(&socket, *group, *number, 0) {
                Err(Errno::EADDRNOTAVAIL | Errno::ENODEV) => {}
                answer => {
                    let (mode, sources) = answer.with_context(|| format!("cannot tell if it has joined {group}"))?;
                    found.push(Self { group: *group, interface: name.clone(), mode, sources });
                }
            }
        }
        Ok(found)
    }

    /// Its number here. If this node has none of that name, it is 0, which lets the routes choose.
    pub fn interface(&self) -> u32 {
        nix::net::if_::if_nametoindex(self.interface.as_str()).unwrap_or(0)
    }

    pub fn join(&self, socket: impl AsFd) -> nix::Result<()> {
        let request = request(self.group, self.interface());
        match sys::set_option(socket, level(self.group), MCAST_JOIN_GROUP, request.as_slice()) {
            // Two of the old interfaces may have come down to one.
            Err(Errno::EADDRINUSE) => Ok(()),
            joined => joined,
        }
    }

    pub fn filter_sources(&self, socket: impl AsFd) -> nix::Result<()> {
        if self.sources.is_empty() {
            return Ok(());
        }
        let mut filter = request(self.group, self.interface());
        filter.extend([self.mode, self.sources.len() as u32].map(u32::to_ne_bytes).as_flattened());
        filter.extend(self.sources.iter().copied().flat_map(stored));
        sys::set_option(socket, level(self.group), MCAST_MSFILTER, filter.as_slice())
    }
}
