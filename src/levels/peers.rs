//! Reading the local stores of a job's other nodes. Nothing can be written this way.

use super::PATIENCE;
use crate::job::JobDir;
use crate::job::owner::host;
use crate::ranks::network::{self, Port};
use anyhow::Result;
use ckpt_core::lock;
use ckpt_mpi_coord::Link;
use ckpt_mpi_coord::network::Secret;
use ckpt_storage::{Chain, CheckpointId, ChunkId, Entry, Error, Source, Supply, Take, Tap};
use minicbor::bytes::{ByteSlice, ByteVec};
use minicbor::{Decode, Encode};
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

#[derive(Clone, Encode, Decode)]
pub struct Address {
    /// The node's name comes first.
    #[n(0)]
    pub hosts: Vec<String>,
    #[n(1)]
    pub port: u16,
    #[n(2)]
    pub secret: Secret,
}

impl Address {
    pub fn is_here(&self) -> bool {
        self.hosts.first() == Some(&host())
    }

    pub fn call(&self, patience: Option<std::time::Duration>) -> io::Result<Link> {
        network::call_any(&self.hosts, self.port, &self.secret, patience).map(|(link, _)| link)
    }
}

/// A connection's first message.
#[derive(Encode, Decode)]
enum Request {
    #[n(0)]
    Manifest(#[n(0)] String, #[n(1)] CheckpointId),
    /// The answer is a number and the entries. The number holds for as long as the connection does.
    #[n(1)]
    Open(#[n(0)] String, #[n(1)] CheckpointId, #[n(2)] Vec<ChunkId>),
    /// Chunks are then asked for one by one.
    #[n(2)]
    Tap(#[n(0)] u64),
}

/// Serves this node's stores for as long as the process lives.
pub fn serve(dir: JobDir, secret: Secret) -> Result<Address> {
    let (port, chains) = (Port::open()?, Mutex::default());
    let address = Address { hosts: network::addresses(), port: port.number(), secret };
    port.admit(secret, || false, move |link, _| _ = answer(link, &dir, &chains)).map(|()| address)
}

fn answer(
    Link { mut inbox, mut outbox }: Link,
    dir: &JobDir,
    chains: &Mutex<HashMap<u64, Arc<Chain>>>,
) -> io::Result<()> {
    match inbox.receive()? {
        Request::Manifest(name, id) => {
            outbox.send(&dir.held(&name).iter().find_map(|store| store.manifest(id).ok()).map(ByteVec::from))
        }
        Request::Open(name, id, wanted) => {
            let sources = dir.held(&name).into_iter().map(|store| Arc::new(store) as _).collect();
            let (number, chain) = (rand::random(), Arc::new(Chain::new(&sources, id, &wanted)));
            let entries: Vec<Entry> = wanted.iter().filter_map(|id| chain.entry(*id)).collect();
            lock(chains).insert(number, chain);
            let sent = outbox.send(&(number, entries)).map(|()| inbox.wait());
            lock(chains).remove(&number);
            sent
        }
        Request::Tap(number) => {
            let chain = lock(chains).get(&number).cloned().ok_or(io::ErrorKind::NotFound)?;
            let mut tap = chain.tap();
            loop {
                let ((id, exactly), mut sent): ((ChunkId, Option<Entry>), _) = (inbox.receive()?, Ok(()));
                let read = tap.read(id, exactly.as_ref(), &mut |entry, stored| {
                    sent = outbox.send(&Ok::<_, ()>((entry, <&ByteSlice>::from(&*stored))));
                    Ok(())
                });
                read.map_or_else(|error| outbox.send(&Err::<(), _>(error.to_string())), |()| sent)?;
            }
        }
    }
}

/// One store of another node.
#[derive(Clone)]
pub struct Peer {
    pub address: Address,
    pub name: String,
}

impl Peer {
    fn place(&self) -> PathBuf {
        format!("the local store {} of {}", self.name, self.address.hosts.first().map_or("", String::as_str)).into()
    }

    fn unreachable(&self, cause: io::Error) -> Error {
        Error::Io { action: "read", path: self.place(), cause: cause.into() }
    }

    fn ask(&self, request: &Request) -> io::Result<Link> {
        let mut link = self.address.call(Some(PATIENCE))?;
        link.outbox.send(request).map(|()| link)
    }
}

impl Source for Peer {
    fn name(&self, _: CheckpointId) -> PathBuf {
        self.place()
    }

    fn manifest(&self, id: CheckpointId) -> Result<Vec<u8>, Error> {
        let found = self
            .ask(&Request::Manifest(self.name.clone(), id))
            .and_then(|mut link| link.inbox.receive::<Option<ByteVec>>());
        found
            .map_err(|cause| self.unreachable(cause))?
            .map(Into::into)
            .ok_or(Error::NoCheckpoint { path: self.place(), id })
    }

    fn open(&self, id: CheckpointId, wanted: &HashSet<ChunkId>) -> Result<Box<dyn Supply>, Error> {
        let opened =
            self.ask(&Request::Open(self.name.clone(), id, wanted.iter().copied().collect())).and_then(|mut link| {
                let (number, entries): (u64, Vec<Entry>) = link.inbox.receive()?;
                let entries = entries.into_iter().map(|entry| (entry.id(), entry)).collect();
                Ok(Box::new(Remote { peer: self.clone(), number, entries, _link: link.into() }) as _)
            });
        opened.map_err(|cause| self.unreachable(cause))
    }
}

struct Remote {
    peer: Peer,
    number: u64,
    entries: HashMap<ChunkId, Entry>,
    _link: Mutex<Link>,
}

impl Supply for Remote {
    fn entry(&self, id: ChunkId) -> Option<Entry> {
        self.entries.get(&id).copied()
    }

    fn why_missing(&self) -> Error {
        Error::damaged(&self.peer.place(), "it lacks a chunk")
    }

    fn tap(&self) -> Box<dyn Tap + '_> {
        let link = self.peer.ask(&Request::Tap(self.number)).map_err(|cause| self.peer.unreachable(cause));
        Box::new(Line { peer: &self.peer, link })
    }
}

struct Line<'a> {
    peer: &'a Peer,
    /// A node that has stopped answering is not waited for again.
    link: Result<Link, Error>,
}

impl Tap for Line<'_> {
    fn read(&mut self, id: ChunkId, exactly: Option<&Entry>, take: Take) -> Result<(), Error> {
        let link = self.link.as_mut().map_err(|error| error.clone())?;
        let answer =
            link.outbox.send(&(id, exactly)).and_then(|()| link.inbox.receive::<Result<(Entry, ByteVec), String>>());
        let answer =
            answer.map_err(|cause| self.peer.unreachable(cause)).inspect_err(|error| self.link = Err(error.clone()))?;
        let taken = answer.and_then(|(entry, mut stored)| match entry.id() == id && entry.matches(&stored) {
            true => take(&entry, &mut stored).map_err(|cause| format!("chunk {id} {cause}")),
            false => Err(format!("chunk {id} has changed on its way")),
        });
        taken.map_err(|cause| Error::damaged(&self.peer.place(), cause))
    }
}
