//! A rank's connection to its job: its place in the control tree, and the orders that it has yet to answer.

use super::hub::{BEAT, CUT_OFF, Hub, spawn};
use super::protocol::{News, Order, Report, Ticket, Up};
use super::tree::Way;
use super::{environment, rescue, resume};
use crate::job::JobDir;
use crate::job::owner::{host, node};
use crate::levels::depot::Counter;
use crate::output::alert;
use crate::supervisor::Event;
use anyhow::{Context, Result};
use ckpt_core::agent::Preload;
use ckpt_core::journal::{History, Journal, Recorder};
use ckpt_core::listener::Listener;
use ckpt_core::lock;
use ckpt_core::types::PathMap;
use ckpt_core::witness::Witness;
use ckpt_mpi_coord::Outbox;
use ckpt_storage::{Trust, private};
use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

impl Ticket {
    pub fn read(path: &Path, trust: Trust) -> Result<Self> {
        let bytes = private::read(path, trust)?;
        Ok(minicbor::decode(&bytes.with_context(|| {
            format!("{} is missing; every node must see the checkpoint directory", path.display())
        })?)?)
    }

    fn node_journal(&self, dir: &JobDir) -> Option<Journal> {
        Some(host()).filter(|own| *own != self.node).map(|own| dir.journal().of_node(own))
    }
}

pub struct Member {
    pub ticket: Ticket,
    pub dir: JobDir,
    /// Nothing if the rank cannot be checkpointed.
    pub depot: Option<Counter>,
    pub rank: u32,
    pub ranks: u32,
    pub hub: Arc<Hub>,
    way: Mutex<Option<Way>>,
    is_leader: AtomicBool,
    parent: Arc<Mutex<Option<Outbox>>>,
    pub sender: Sender<Event>,
    inbox: Mutex<Inbox>,
}

struct Inbox {
    events: Receiver<Event>,
    /// What has come while an order was awaited.
    postponed: VecDeque<Event>,
    /// The wave that has yet to be answered.
    owed: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
#[error("the first supervisor has called it off")]
pub struct CalledOff;

impl Member {
    pub fn new(
        (ticket, dir): (Ticket, JobDir),
        way: Option<Way>,
        depot: Option<Counter>,
        (rank, ranks): (u32, u32),
    ) -> Self {
        let ((sender, events), parent) = (channel(), Arc::new(Mutex::new(None::<Outbox>)));
        let upward = parent.clone();
        let hub = Hub::new(environment::greeting(ticket.step, (rank, ranks)), move |message| {
            _ = lock(&upward).as_mut().map(|outbox| outbox.send(&message));
        });
        let inbox = Mutex::new(Inbox { events, postponed: VecDeque::new(), owed: None });
        Self {
            ticket,
            dir,
            depot,
            rank,
            ranks,
            hub,
            way: Mutex::new(way),
            is_leader: false.into(),
            parent,
            sender,
            inbox,
        }
    }

    /// Starts threads, so it comes after the rank has been forked. Only the first call does anything.
    pub fn join(&self) -> Result<()> {
        let Some(way) = lock(&self.way).take() else { return Ok(()) };
        let (mut link, doors) = way.join(&self.ticket)?;
        let (step, rank, parent) = (self.ticket.step, self.rank, self.parent.clone());
        _ = link.outbox.send(&Up::Beat(step, rank, node()));
        *lock(&self.parent) = Some(link.outbox);
        self.is_leader.store(doors.is_some(), Relaxed);
        if doors.is_some() {
            let patience = CUT_OFF.as_millis() as u32;
            _ =
                self.ticket.job.fences.then(|| {
                    ckpt_core::sys::set_option(&link.inbox, libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, &patience)
                });
            let beat =
                move || lock(&parent).as_mut().is_some_and(|outbox| outbox.send(&Up::Beat(step, rank, node())).is_ok());
            spawn("beat", move || while (std::thread::sleep(BEAT), beat()).1 {})?;
        }
        let (hub, orders, orphaned) = (self.hub.clone(), self.sender.clone(), self.sender.clone());
        hub.serve_rank(move |wave, order| _ = orders.send(Event::Order(wave, order)));
        doors.map_or(Ok(()), |doors| doors.admit(hub.clone(), Arc::<AtomicBool>::default()))?;
        spawn("orders", move || {
            while let Ok((wave, order)) = link.inbox.receive() {
                hub.order(wave, order);
            }
            _ = orphaned.send(Event::Orphaned);
            hub.dismiss_ranks();
        })
    }

    pub fn announce(&self, changed: Vec<ckpt_core::types::BytePath>) {
        self.hub.tell(News::Joined { ranks: self.ranks, changed, is_far: host() != self.ticket.node, node: node() });
    }

    pub fn answer(&self, report: Report) {
        let owed = lock(&self.inbox).owed.take();
        _ = owed.map(|wave| self.hub.answer(wave, report));
    }

    /// Answers the last order, and waits for the next.
    pub fn meet(&self, report: Report) -> Result<Order> {
        self.answer(report);
        let mut inbox = lock(&self.inbox);
        loop {
            match inbox.events.recv()? {
                last @ (Event::Order(_, Order::Abandon(_)) | Event::Orphaned) => {
                    inbox.postponed.push_front(last);
                    return Err(CalledOff.into());
                }
                Event::Order(wave, order) => {
                    inbox.owed = order.is_answered().then_some(wave);
                    return Ok(order);
                }
                other => inbox.postponed.push_back(other),
            }
        }
    }

    pub fn next(&self, patience: Duration) -> Option<Event> {
        let mut inbox = lock(&self.inbox);
        let event = inbox.postponed.pop_front().or_else(|| inbox.events.recv_timeout(patience).ok())?;
        if let Event::Order(wave, order) = &event {
            inbox.owed = order.is_answered().then_some(*wave);
        }
        Some(event)
    }

    pub fn is_joined(&self) -> bool {
        lock(&self.parent).is_some()
    }

    pub fn leave(&self) {
        _ = lock(&self.parent).take().map(|mut outbox| outbox.send(&Up::Farewell));
    }

    /// For a rank that has lost its parent.
    pub fn rescue_job(&self) {
        if self.ticket.job.fences && self.is_leader.load(Relaxed) {
            rescue::requeue_if_headless(&self.dir);
        }
    }

    /// For a rank that has nothing more to do: the first supervisor ends the launcher.
    pub fn await_end(&self) {
        while self.is_joined() && !matches!(self.next(Duration::MAX), Some(Event::Orphaned) | None) {}
    }

    pub fn witness(&self) -> Witness {
        let (job, writer) = (&self.ticket.job, Some(format!("{:x}-{}", self.ticket.step, self.rank)));
        let mut witness = Witness::new(&job.home, &job.dir, Recorder::new(self.dir.journal(), writer.clone()));
        (witness.node_journal, witness.has_company) =
            (self.ticket.node_journal(&self.dir).map(|journal| Recorder::new(journal, writer)), true);
        witness
    }

    pub fn preload(&self, notices: &Listener) -> Result<Preload> {
        let mut preload = Preload::new(notices.token, &self.ticket.job.home)?;
        preload.settings.warning = crate::batch::warning() as u64;
        (preload.diverts_launchers, preload.settings.journals) = (false, self.ticket.segment.is_some().into());
        preload.follow(&PathMap::from(&self.ticket.job.moves[..])).map(|()| preload)
    }
}

/// The first rank on a node undoes what the job has done on that node's own disks since the checkpoint.
pub fn find_way(ticket: &Ticket, dir: &JobDir) -> Result<Way> {
    Way::find(ticket, || {
        let Some((resume, journal)) = ticket.resume.as_ref().zip(ticket.node_journal(dir)) else { return Ok(()) };
        let mut aside = ckpt_core::files::Aside::new(resume::kept(ticket).join(host()));
        let history = History::read(&journal, resume.segment, |_| PathMap::from(&resume.moves[..]), resume.died)?;
        history.undo(&mut aside, &mut Vec::new()).map(|_| aside.note().into_iter().for_each(alert))
    })
}
