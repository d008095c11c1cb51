//! Authenticated connections between the nodes of a job.

use super::hub::spawn;
use anyhow::{Context, Result};
use ckpt_core::sys;
use ckpt_mpi_coord::Link;
use ckpt_mpi_coord::network::{Secret, Side, authenticate};
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const CONNECT: Duration = Duration::from_secs(3);
pub const POLL: Duration = Duration::from_millis(200);
/// Connections that have yet to prove themselves. Beyond this, the newest are dropped.
const STRANGERS: usize = 512;

/// Names a socket on one node that only those who know the secret can find.
pub fn token(purpose: &str, secret: &Secret) -> u64 {
    u64::from_le_bytes(blake3::derive_key(purpose, secret).as_chunks().0[0])
}

/// This node's name and addresses, the name first.
pub fn addresses() -> Vec<String> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    let addresses = interfaces.filter_map(|address| {
        let four = address.as_sockaddr_in().map(|address| std::net::IpAddr::from(address.ip()));
        four.or(address
            .as_sockaddr_in6()
            .map(|address| address.ip())
            .filter(|ip| !ip.is_unicast_link_local())
            .map(Into::into))
    });
    [crate::job::owner::host()]
        .into_iter()
        .chain(addresses.filter(|ip| !ip.is_loopback()).map(|ip| ip.to_string()))
        .collect()
}

pub struct Port(TcpListener);

impl Port {
    pub fn open() -> Result<Self> {
        let any = [SocketAddr::from(([0u16; 8], 0)), SocketAddr::from(([0u8; 4], 0))];
        TcpListener::bind(&any[..]).map(Self).context("cannot listen for other nodes")
    }

    pub fn number(&self) -> u16 {
        self.0.local_addr().map_or(0, |address| address.port())
    }

    /// Until it `is_closed`, has each caller that knows the secret served on a thread of its own.
    pub fn admit(
        self,
        secret: Secret,
        is_closed: impl Fn() -> bool + Send + 'static,
        serve: impl Fn(Link, SocketAddr) + Send + Sync + 'static,
    ) -> Result<()> {
        let (serve, strangers) = (Arc::new(serve), Arc::new(AtomicUsize::new(0)));
        self.0.set_nonblocking(true)?;
        spawn("port", move || {
            while !is_closed() {
                sys::ready(&self.0, libc::POLLIN, 50 * POLL);
                let Some((stream, address)) = self.0.accept().ok().filter(|_| strangers.load(Relaxed) < STRANGERS)
                else {
                    continue;
                };
                let (serve, strangers) = (serve.clone(), strangers.clone());
                _ = spawn("caller", move || {
                    strangers.fetch_add(1, Relaxed);
                    let link = authenticate(stream, &secret, Side::Listener);
                    strangers.fetch_sub(1, Relaxed);
                    _ = link.map(|link| serve(link, address));
                });
            }
        })
    }
}

/// With `patience`, receiving fails once the other end has been silent for that long.
pub fn call(address: SocketAddr, secret: &Secret, patience: Option<Duration>) -> io::Result<Link> {
    let stream = TcpStream::connect_timeout(&address, CONNECT)?;
    let link = authenticate(stream.try_clone()?, secret, Side::Caller)?;
    stream.set_read_timeout(patience).map(|()| link)
}

/// Tries each of a node's [`addresses`].
pub fn call_any(
    hosts: &[String],
    port: u16,
    secret: &Secret,
    patience: Option<Duration>,
) -> io::Result<(Link, SocketAddr)> {
    let mut cause = io::Error::other("it has no address");
    for address in hosts.iter().flat_map(|name| (name.as_str(), port).to_socket_addrs()).flatten() {
        match call(address, secret, patience) {
            Ok(link) => return Ok((link, address)),
            Err(error) => cause = error,
        }
    }
    Err(cause)
}
