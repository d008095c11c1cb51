//! Builds the control tree. The first supervisor to claim the step's name on a node leads that node, and the others
//! connect to it. Leaders ask the root once which other leader to report to.

use super::hub::{Child, Hub, spawn};
use super::network::{self, POLL, Port};
use super::protocol::Ticket;
use anyhow::{Context, Result};
use ckpt_core::listener::Listener;
use ckpt_core::lock;
use ckpt_mpi_coord::network::Secret;
use ckpt_mpi_coord::{Link, parent_of};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(120);

/// A leader's first message: the port at which it listens if it asks for a parent, or nothing if it has come to stay.
type Hello = Option<u16>;

fn token(secret: &Secret) -> u64 {
    network::token("ckpt node leader", secret)
}

/// Where children arrive.
pub struct Doors {
    secret: Secret,
    near: Listener,
    far: Port,
}

impl Doors {
    fn claim(secret: Secret) -> Option<Result<Self>> {
        let near = Listener::claim(token(&secret)).ok()?;
        Some(Port::open().map(|far| Self { secret, near, far }))
    }

    pub fn of_root(secret: Secret) -> Result<Self> {
        Self::claim(secret).context("cannot listen for ranks")??.open()
    }

    fn open(self) -> Result<Self> {
        Ok(Self { near: self.near.open()?, ..self })
    }

    pub fn port(&self) -> u16 {
        self.far.number()
    }

    /// Lets children in until `is_complete` is set.
    pub fn admit(self, hub: Arc<Hub>, is_complete: Arc<AtomicBool>) -> Result<()> {
        let (Self { secret, near, far }, leaders) = (self, Mutex::new(Vec::new()));
        let (near_hub, near_is_complete) = (hub.clone(), is_complete.clone());
        spawn("neighbours", move || {
            while !near_is_complete.load(Relaxed) {
                if let Some((socket, _)) = near.accept(POLL).filter(|(_, peer)| peer.trusted) {
                    let hub = near_hub.clone();
                    _ = spawn("neighbour", move || hub.serve_ranks(Link::new(socket), Child::Neighbour));
                }
            }
        })?;
        far.admit(
            secret,
            move || is_complete.load(Relaxed),
            move |link, address| receive_leader(link, address, &hub, &leaders),
        )
    }
}

fn receive_leader(mut link: Link, address: SocketAddr, hub: &Arc<Hub>, leaders: &Mutex<Vec<SocketAddr>>) {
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
        let asked =
            network::call_any(&ticket.addresses, ticket.port, &ticket.secret, None).and_then(|(mut link, root)| {
                link.outbox.send(&Hello::Some(doors.port()))?;
                Ok((link.inbox.receive::<Option<String>>()?, root))
            });
        let (parent, root) = asked
            .with_context(|| format!("cannot reach the job's supervisor on {}, port {}", ticket.node, ticket.port))?;
        first()?;
        Ok(Self::Leader(doors.open()?, [parent.and_then(|parent| parent.parse().ok()).unwrap_or(root), root]))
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
                    let stay = |address| {
                        let mut link = network::call(address, &ticket.secret, None)?;
                        link.outbox.send(&Hello::None).and_then(|()| welcomed(link))
                    };
                    return Ok((
                        stay(parent).or_else(|_| stay(root)).context("cannot reach the job's supervisor")?,
                        Some(doors),
                    ));
                }
            }
        }
    }
}
