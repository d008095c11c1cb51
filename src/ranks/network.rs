//! Authenticated connections between the nodes of a job.

use super::hub::spawn;
use anyhow::{Context, Result};
use ckpt_core::sys;
use ckpt_mpi_coord::Link;
use ckpt_mpi_coord::network::{PATIENCE, Secret, Side, authenticate};
use std::collections::VecDeque;
use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Weak};
use std::time::Duration;

const CONNECT: Duration = Duration::from_secs(3);
pub const POLL: Duration = Duration::from_millis(200);
/// Connections that have yet to prove themselves. Beyond this the oldest is dropped, so idle ones keep nobody out.
const STRANGERS: usize = 128;
/// How often a caller that has been dropped tries again, after ever longer pauses.
const RETRIES: u32 = 8;

/// Names a socket on one node that only those who know the secret can find. Any user can list the names in use, so
/// each node has its own: otherwise a name seen on one could be taken first on the next.
pub fn token(purpose: &str, secret: &Secret) -> u64 {
    let material = [secret, ckpt_core::proc::boot_id().as_bytes()].concat();
    u64::from_le_bytes(blake3::derive_key(purpose, &material).as_chunks().0[0])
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
        let (serve, mut strangers) = (Arc::new(serve), VecDeque::<Weak<TcpStream>>::new());
        self.0.set_nonblocking(true)?;
        spawn("port", move || {
            while !is_closed() {
                sys::ready(&self.0, libc::POLLIN, 50 * POLL);
                let Ok((stream, address)) = self.0.accept() else { continue };
                let Ok(unproven) = stream.try_clone().map(Arc::new) else { continue };
                strangers.retain(|stranger| stranger.strong_count() > 0);
                let surplus = strangers.drain(..strangers.len().saturating_sub(STRANGERS - 1));
                surplus.filter_map(|oldest| oldest.upgrade()).for_each(|oldest| _ = oldest.shutdown(Shutdown::Both));
                strangers.push_back(Arc::downgrade(&unproven));
                let serve = serve.clone();
                _ = spawn("caller", move || {
                    let link = authenticate(stream, &secret, Side::Listener);
                    drop(unproven);
                    // Once the caller has this, its connection is no longer at risk.
                    _ = link.and_then(|mut link| link.outbox.send(&()).map(|()| serve(link, address)));
                });
            }
        })
    }
}

/// With `patience`, receiving fails once the other end has been silent for that long.
pub fn call(address: SocketAddr, secret: &Secret, patience: Option<Duration>) -> io::Result<Link> {
    let once = || {
        let stream = TcpStream::connect_timeout(&address, CONNECT)?;
        let mut link = authenticate(stream.try_clone()?, secret, Side::Caller)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        link.inbox.receive::<()>()?;
        stream.set_read_timeout(patience).map(|()| link)
    };
    let is_crowded_out = |error: &io::Error| matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe);
    for pause in 0..RETRIES {
        match once() {
            Err(error) if is_crowded_out(&error) => std::thread::sleep(rand::random_range(0..=1 << pause) * POLL / 10),
            outcome => return outcome,
        }
    }
    once()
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

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};

    const SECRET: Secret = [7; 32];

    /// A port that greets whoever it lets in.
    fn port() -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        Port(listener).admit(SECRET, || false, |mut link, _| _ = link.outbox.send(&"welcome")).unwrap();
        address
    }

    fn greeting(address: SocketAddr, secret: &Secret) -> io::Result<String> {
        call(address, secret, None)?.inbox.receive()
    }

    #[test]
    fn idle_strangers_keep_nobody_out() {
        let address = port();
        let arrive = |_| {
            let mut stream = TcpStream::connect(address).unwrap();
            stream.read_exact(&mut [0; 32]).map(|()| stream).unwrap()
        };
        let mut strangers: Vec<_> = (0..STRANGERS + 20).map(arrive).collect();
        assert_eq!(greeting(address, &SECRET).unwrap(), "welcome");
        strangers[0].set_nonblocking(true).unwrap();
        assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0, "the oldest has been dropped");
    }

    #[test]
    fn garbage_and_a_wrong_secret_are_not_let_in() {
        let address = port();
        let (mut stream, mut heard) = (TcpStream::connect(address).unwrap(), Vec::new());
        stream.write_all(&[0xff; 64]).and_then(|()| stream.read_to_end(&mut heard)).unwrap();
        assert_eq!(heard.len(), 64, "a nonce and a proof");
        assert_eq!(greeting(address, &[8; 32]).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        assert_eq!(greeting(address, &SECRET).unwrap(), "welcome");
    }
}
