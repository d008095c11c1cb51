//! Builds the control tree. The first supervisor to claim the step's name on a node leads that node, and the others
//! connect to it. Leaders ask the root once which other leader to report to.

use super::hub::{Child, Hub, spawn};
use super::protocol::Ticket;
use anyhow::{Context, Result, anyhow};
use ckpt_core::capture::lock;
use ckpt_core::sys::{self, Listener};
use ckpt_mpi_coord::network::{Secret, Side, authenticate};
use ckpt_mpi_coord::{Link, parent_of};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const CONNECT: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);
/// Connections that have yet to prove themselves. Beyond this, the newest are dropped, and a leader calls again.
const STRANGERS: usize = 512;

/// A leader's first message: the port at which it listens if it asks for a parent, or nothing if it has come to stay.
type Hello = Option<u16>;

fn token(secret: &Secret) -> u64 {
    u64::from_le_bytes(blake3::derive_key("ckpt node leader", secret).as_chunks().0[0])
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

/// Where children arrive.
pub struct Doors {
    secret: Secret,
    near: Listener,
    far: TcpListener,
}

impl Doors {
    fn claim(secret: Secret) -> Option<Result<Self>> {
        let near = Listener::claim(token(&secret)).ok()?;
        let far = TcpListener::bind(&[SocketAddr::from(([0u16; 8], 0)), SocketAddr::from(([0u8; 4], 0))][..]);
        Some(far.context("cannot listen for other nodes").map(|far| Self { secret, near, far }))
    }

    pub fn of_root(secret: Secret) -> Result<Self> {
        Self::claim(secret).context("cannot listen for ranks")??.open()
    }

    fn open(self) -> Result<Self> {
        Ok(Self { near: self.near.open()?, ..self })
    }

    pub fn port(&self) -> u16 {
        self.far.local_addr().map_or(0, |address| address.port())
    }

    /// Lets children in until `is_complete` is set.
    pub fn admit(self, hub: Arc<Hub>, is_complete: Arc<AtomicBool>) -> Result<()> {
        let (Self { secret, near, far }, leaders) = (self, Arc::new(Mutex::new(Vec::new())));
        let (near_hub, near_is_complete, strangers) = (hub.clone(), is_complete.clone(), Arc::new(AtomicUsize::new(0)));
        spawn("neighbours", move || {
            while !near_is_complete.load(Relaxed) {
                if let Some((socket, _)) = near.accept(POLL).filter(|(_, peer)| peer.trusted) {
                    let hub = near_hub.clone();
                    _ = spawn("neighbour", move || hub.serve_ranks(Link::new(socket), Child::Neighbour));
                }
            }
        })?;
        far.set_nonblocking(true)?;
        spawn("leaders", move || {
            while !is_complete.load(Relaxed) {
                sys::ready(&far, libc::POLLIN, POLL);
                let Some((stream, address)) = far.accept().ok().filter(|_| strangers.load(Relaxed) < STRANGERS) else {
                    continue;
                };
                let (hub, leaders, strangers) = (hub.clone(), leaders.clone(), strangers.clone());
                _ = spawn("leader", move || {
                    strangers.fetch_add(1, Relaxed);
                    let link = authenticate(stream, &secret, Side::Listener);
                    strangers.fetch_sub(1, Relaxed);
                    _ = link.map(|link| receive_leader(link, address, &hub, &leaders));
                });
            }
        })
    }
}

fn receive_leader(mut link: Link, address: SocketAddr, hub: &Hub, leaders: &Mutex<Vec<SocketAddr>>) {
    match link.inbox.receive::<Hello>() {
        Ok(None) => hub.serve_ranks(link, Child::Leader),
        Ok(Some(port)) => {
            let mut leaders = lock(leaders);
            _ = link.outbox.send(&parent_of(leaders.len()).map(|parent| leaders[parent].to_string()));
            leaders.push(SocketAddr::new(address.ip().to_canonical(), port));
        }
        Err(_) => {}
    }
}

fn call(address: SocketAddr, secret: &Secret, hello: Hello) -> std::io::Result<Link> {
    let mut link = authenticate(TcpStream::connect_timeout(&address, CONNECT)?, secret, Side::Caller)?;
    link.outbox.send(&hello).map(|()| link)
}

/// A rank's way into the tree. Finding it starts no thread.
pub enum Way {
    Neighbour(Link),
    /// The addresses are those of its parent, and of the root.
    Leader(Doors, [SocketAddr; 2]),
}

impl Way {
    /// Fails if the root does not answer. A leader runs `first` before its neighbours can find it.
    pub fn find(ticket: &Ticket, first: impl FnOnce() -> Result<()>) -> Result<Self> {
        let began = Instant::now();
        let doors = loop {
            if let Some(socket) = Listener::connect_trusted(token(&ticket.secret)) {
                return Ok(Self::Neighbour(Link::new(socket)));
            }
            if let Some(doors) = Doors::claim(ticket.secret) {
                break doors?;
            }
            anyhow::ensure!(began.elapsed() < PATIENCE, "the leader of this node does not answer");
            std::thread::sleep(Duration::from_millis(2));
        };
        let mut cause = anyhow!("it has no address");
        for root in ticket.addresses.iter().flat_map(|name| (name.as_str(), ticket.port).to_socket_addrs()).flatten() {
            match call(root, &ticket.secret, Some(doors.port()))
                .and_then(|mut link| link.inbox.receive::<Option<String>>())
            {
                Ok(parent) => {
                    first()?;
                    return Ok(Self::Leader(
                        doors.open()?,
                        [parent.and_then(|parent| parent.parse().ok()).unwrap_or(root), root],
                    ));
                }
                Err(error) => cause = error.into(),
            }
        }
        Err(cause.context(format!("cannot reach the job's supervisor on {}, port {}", ticket.node, ticket.port)))
    }

    /// Gives the link to the parent, and a leader's doors. A parent whose rank has ended may have gone meanwhile.
    pub fn join(mut self, ticket: &Ticket) -> Result<(Link, Option<Doors>)> {
        let welcomed = |mut link: Link| link.inbox.receive::<()>().map(|()| link);
        loop {
            match self {
                Self::Neighbour(link) => match welcomed(link) {
                    Ok(link) => return Ok((link, None)),
                    Err(_) => self = Self::find(ticket, || Ok(()))?,
                },
                Self::Leader(doors, [parent, root]) => {
                    let stay = |address| call(address, &ticket.secret, None).and_then(welcomed);
                    return Ok((
                        stay(parent).or_else(|_| stay(root)).context("cannot reach the job's supervisor")?,
                        Some(doors),
                    ));
                }
            }
        }
    }
}
