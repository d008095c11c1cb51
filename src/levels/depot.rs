//! The process that stores the checkpoints of one step's ranks on one node, and a rank's way to it.
//!
//! The ranks write one pack together, and the depot commits, protects, drains and prunes it. The first rank to ask for
//! it starts it. It has a process of its own because it serves other nodes while the ranks are restored, which a process
//! with threads cannot do, and because any rank may end before the others.

use super::directions::{self, Directions};
use super::mover::Mover;
use super::peers;
use super::protocol::{Call, Done, Down, Outcome, Task, Up};
use super::shelf::{Begun, Shelf};
use crate::job::owner::host;
use crate::job::{JobDir, Ledger, Retention, Shard, StepId, TOP};
use crate::ranks::hub::spawn;
use crate::ranks::network::token;
use crate::ranks::protocol::{Failure, Plan, Ticket};
use anyhow::{Context, Result, anyhow, ensure};
use ckpt_core::listener::Listener;
use ckpt_core::lock;
use ckpt_core::sys;
use ckpt_mpi_coord::{Link, Outbox};
use ckpt_storage::{Invitation, Part, Standing, Writer};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);

/// A rank's connection to its depot.
pub struct Counter(Mutex<Link>);

impl Counter {
    /// The caller has one thread. A rank that is to be restored is told where its part is.
    pub fn attend(ticket: &Ticket, dir: &JobDir, rank: u32) -> Result<(Self, Option<Directions>)> {
        let (token, began) = (token("ckpt depot", &ticket.secret), Instant::now());
        loop {
            _ = Listener::claim(token).ok().map(|listener| start(listener.open()?, ticket, dir)).transpose()?;
            // One whose other ranks have all ended may be leaving just now.
            if let Some(mut link) = Listener::connect_trusted(token).map(Link::new)
                && let Ok(answer) =
                    link.outbox.send(&Call::Attend(rank)).and_then(|()| link.inbox.receive::<Result<_, String>>())
            {
                return Ok((Self(link.into()), answer.map_err(|cause| anyhow!(cause))?));
            }
            ensure!(began.elapsed() < PATIENCE, "the depot of this node does not answer");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn writer(&self, plan: Plan, dir: &JobDir) -> Result<Writer> {
        let link = &mut *lock(&self.0);
        link.outbox.send(&Call::Write(plan)).context("the depot of its node has gone")?;
        let (_, descriptors) = sys::receive(&link.inbox, &mut [0], 0)?;
        let invitation = link.inbox.receive::<Result<Invitation, Failure>>()?.map_err(Failure::into_error)?;
        Ok(Writer::join(&invitation, descriptors, &dir.access)?)
    }

    pub fn hand_in(&self, plan: Plan, part: Result<Part, String>) -> Result<()> {
        let link = &mut *lock(&self.0);
        link.outbox.send(&Call::HandIn(plan.nonce, part))?;
        link.inbox.receive::<Option<Failure>>()?.map_or(Ok(()), |failure| Err(failure.into_error()))
    }

    /// A launcher ends whatever its last rank leaves behind, so that one waits for the drain.
    pub fn leave(&self) {
        let link = &mut *lock(&self.0);
        _ = link.outbox.send(&Call::Leave).map(|()| link.inbox.wait());
    }
}

fn start(listener: Listener, ticket: &Ticket, dir: &JobDir) -> Result<()> {
    ckpt_restart::detach(c"ckpt-depot", listener.as_fd().as_raw_fd(), || {
        // It would take its time from the one rank whose core it has inherited.
        let mut cores = nix::sched::CpuSet::new();
        (0..nix::sched::CpuSet::count()).for_each(|core| _ = cores.set(core));
        _ = nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &cores);
        match Depot::open(ticket, dir) {
            Ok(depot) => depot.admit(&listener),
            Err(error) => {
                let refusal = Err::<(), _>(format!("{error:#}"));
                for (socket, _) in std::iter::from_fn(|| listener.accept(HEARTBEAT)).filter(|(_, peer)| peer.trusted) {
                    let mut link = Link::new(socket);
                    _ = link.inbox.receive::<Call>().and_then(|_| link.outbox.send(&refusal));
                }
            }
        }
    })
}

struct Depot {
    step: StepId,
    root: Arc<Mutex<Outbox>>,
    mover: Mover,
    ranks: Mutex<Ranks>,
    desk: Mutex<Desk>,
}

#[derive(Default)]
struct Ranks {
    ever: BTreeSet<u32>,
    present: usize,
    is_closing: bool,
    awaiting_welcome: BTreeMap<u32, Sender<Option<Directions>>>,
}

struct Desk {
    shelf: Shelf,
    open: Option<(Plan, Begun, Vec<Part>)>,
}

impl Depot {
    fn open(ticket: &Ticket, dir: &JobDir) -> Result<Arc<Self>> {
        let registry = &ticket.depots;
        let near = Listener::connect_trusted(token("ckpt depots", &registry.secret)).map(Link::new);
        let link = near.map_or_else(|| registry.call(None), Ok);
        let Link { mut inbox, mut outbox } =
            link.with_context(|| format!("cannot reach the job's supervisor on {}", ticket.node))?;
        let served = dir.levels.has_local().then(|| peers::serve(dir.clone(), registry.secret)).transpose()?;
        outbox.send(&Up::Hello(ticket.step, host(), served.map(|address| (address, dir.held_names()))))?;
        let root = Arc::new(Mutex::new(outbox));
        let upward = root.clone();
        let desk =
            Desk { shelf: Shelf::new(dir, move |note| _ = lock(&upward).send(&Up::Say(note))), open: None }.into();
        let depot = Arc::new(Self { step: ticket.step, root, mover: Mover::new(dir), ranks: Mutex::default(), desk });
        let obedient = depot.clone();
        spawn("orders", move || {
            while let Ok(order) = inbox.receive() {
                obedient.obey(order);
            }
            sys::exit_now(0);
        })?;
        Ok(depot)
    }

    fn tell(&self, message: Up) {
        _ = lock(&self.root).send(&message);
    }

    fn name(&self) -> String {
        Shard::name_for(self.step, lock(&self.ranks).ever.first().copied().unwrap_or(0))
    }

    fn admit(self: Arc<Self>, listener: &Listener) {
        loop {
            if let Some((socket, _)) = listener.accept(PATIENCE).filter(|(_, peer)| peer.trusted) {
                let depot = self.clone();
                _ = spawn("rank", move || depot.serve(socket));
            }
        }
    }

    fn serve(&self, socket: OwnedFd) {
        let (mut link, (welcome, welcomed)) = (Link::new(socket), channel());
        let Ok(Call::Attend(rank)) = link.inbox.receive() else { return };
        let mut ranks = lock(&self.ranks);
        if ranks.is_closing {
            return;
        }
        ranks.present += 1;
        ranks.ever.insert(rank);
        ranks.awaiting_welcome.insert(rank, welcome);
        drop(ranks);
        self.tell(Up::Attends(rank));
        _ = link.outbox.send(&Ok::<_, ()>(welcomed.recv().ok().flatten()));
        let has_ended_well = loop {
            _ = match link.inbox.receive() {
                Ok(Call::Write(plan)) => {
                    let (invitation, descriptors) = self.invite(plan).map_or_else(
                        |error| (Err(Failure::from(&error)), Vec::new()),
                        |(invitation, descriptors)| (Ok(invitation), descriptors),
                    );
                    _ = sys::send(
                        &link.inbox,
                        &[0],
                        &descriptors.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>(),
                        0,
                    );
                    link.outbox.send(&invitation)
                }
                Ok(Call::HandIn(nonce, part)) => {
                    link.outbox.send(&self.take(nonce, part).err().as_ref().map(Failure::from))
                }
                last => break last.is_ok(),
            };
        };
        let mut ranks = lock(&self.ranks);
        ranks.present -= 1;
        if ranks.present == 0 {
            ranks.is_closing = true;
            drop(ranks);
            self.tell(Up::Idle(has_ended_well));
            // The rank waits until this process has ended.
            std::mem::forget(link);
        }
    }

    fn invite(&self, plan: Plan) -> Result<(Invitation, Vec<OwnedFd>)> {
        let (name, writers, desk) = (self.name(), lock(&self.ranks).present, &mut *lock(&self.desk));
        // A rank that has been slow must not undo the next try.
        ensure!(desk.open.as_ref().is_none_or(|(open, ..)| open.segment <= plan.segment), "the checkpoint is off");
        let open = match desk.open.take().filter(|(open, ..)| open.nonce == plan.nonce) {
            Some(open) => open,
            None => (plan, desk.shelf.begin(&name, plan.id, plan.avoids_local)?, Vec::new()),
        };
        desk.open.insert(open).1.invite(writers)
    }

    fn take(&self, nonce: u64, part: Result<Part, String>) -> Result<()> {
        let Desk { shelf, open } = &mut *lock(&self.desk);
        let (plan, begun, parts) =
            open.as_mut().filter(|(plan, ..)| plan.nonce == nonce).context("the checkpoint is off")?;
        part.map(|part| parts.push(part)).map_err(|cause| shelf.failed((plan.id, begun.is_local), anyhow!(cause)))
    }

    fn obey(self: &Arc<Self>, order: Down) {
        let depot = self.clone();
        match order {
            Down::Welcome(rank, directions) => {
                _ = lock(&self.ranks).awaiting_welcome.remove(&rank).map(|rank| _ = rank.send(directions))
            }
            Down::Abandon(nonce) => {
                _ = spawn("abandon", move || drop(lock(&depot.desk).open.take_if(|(plan, ..)| plan.nonce == nonce)))
            }
            Down::CallOffDrain => self.mover.call_off(),
            Down::Task(number, task) => {
                let started = spawn("task", move || depot.tell(Up::Done(number, depot.with_heartbeat(task))));
                _ = started.map_err(|error| self.tell(Up::Done(number, Err(Failure::from(&error)))));
            }
            Down::Dismiss(clears) => {
                let (mut desk, step) = (lock(&self.desk), self.step);
                desk.open = None;
                let nothing = Ledger { entries: BTreeMap::new(), next: ckpt_storage::CheckpointId(u64::MAX) };
                let is_ours = move |_: &_, name: &str| Shard::step_of(name) == Some(step) || name == TOP && clears.1;
                _ = clears.0.then(|| desk.shelf.sweep(Retention::local(&nothing, BTreeSet::new()), is_ours));
                sys::exit_now(0);
            }
        }
    }

    fn with_heartbeat(&self, task: Task) -> Outcome {
        let (running, ended) = channel::<()>();
        std::thread::scope(|scope| {
            let beat = move || {
                while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                    self.tell(Up::Alive);
                }
            };
            _ = std::thread::Builder::new().spawn_scoped(scope, beat);
            let _running = running;
            self.carry_out(task).map_err(|error| Failure::from(&error.context(host())))
        })
    }

    fn carry_out(&self, task: Task) -> Result<Done> {
        let (name, step) = (self.name(), self.step);
        match task {
            Task::Commit(nonce) => return self.commit(nonce, name),
            Task::Mirror(directions) => self.mover.mirror(directions)?,
            Task::KeepParity(circle) => self.mover.keep_parity(circle)?,
            Task::Drain(directions, heals) => self.mover.drain(directions, heals)?,
            Task::SweepLocal(retention, is_far) => {
                let is_ours = move |retention: &Retention, name: &str| {
                    Shard::step_of(name) == Some(step) || is_far && JobDir::is_roots(retention, name)
                };
                return lock(&self.desk).shelf.sweep(retention, is_ours).map(Done::Freed);
            }
            Task::SweepShared(retention) => {
                let sweep =
                    move |dir: &JobDir, _: &_| retention.apply(&dir.shared(&name).with_standing(Standing::Background));
                return self.mover.in_shared(sweep).map(Done::Freed);
            }
        }
        Ok(Done::Nothing)
    }

    fn commit(&self, nonce: u64, name: String) -> Result<Done> {
        let desk = &mut *lock(&self.desk);
        let Some((plan, begun, parts)) =
            desk.open.take().filter(|(plan, _, parts)| plan.nonce == nonce && !parts.is_empty())
        else {
            return Ok(Done::Nothing);
        };
        let (mut ranks, is_local): (Vec<u32>, _) = (parts.iter().map(Part::number).collect(), begun.is_local);
        ranks.sort_unstable();
        let (label, (count, counted)) = (directions::label(plan.id, nonce, &name), channel());
        desk.shelf.commit(begun, parts, move |bytes| (count.send(bytes), label.summary.into()).1)?;
        Ok(Done::Committed(Shard { step: self.step, ranks, host: host(), is_local, name }, counted.recv()?))
    }
}
