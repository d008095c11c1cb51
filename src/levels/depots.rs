//! The first supervisor's links to the job's depots, one for each node. They are used only while the job runs on or is
//! restored, so they add nothing to a checkpoint's pause.

use super::PATIENCE;
use super::directions::Directions;
use super::peers::{self, Address};
use super::protocol::{Done, Down, Outcome, Task, Up};
use crate::job::{Checkpoint, JobDir, Shard, StepId, TOP};
use crate::output::alert;
use crate::ranks::hub::spawn;
use crate::ranks::network::{self, Port, token};
use crate::ranks::protocol::Failure;
use anyhow::Result;
use ckpt_core::listener::Listener;
use ckpt_core::lock;
use ckpt_mpi_coord::{Link, Outbox};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// So many different things that depots say are shown for each checkpoint.
const NOTES: usize = 4;

pub type Key = u64;

pub struct Depots {
    dir: JobDir,
    state: Mutex<State>,
    changed: Condvar,
    /// Is told of a depot whose ranks have gone, and whether they ended well. It sees to its dismissal.
    on_idle: Box<dyn Fn(Key, StepId, bool) + Send + Sync>,
}

#[derive(Default)]
struct State {
    /// Where depots call, once there has been a launch.
    address: Option<Address>,
    depots: BTreeMap<Key, Depot>,
    by_rank: HashMap<(StepId, u32), Key>,
    /// For each store, the nodes that may have it. This one is under the key 0.
    holders: HashMap<String, BTreeMap<Key, Address>>,
    count: u64,
    /// The checkpoint that ranks are to be restored from, and those of them that wait to hear where their parts are.
    restart: Option<(Checkpoint, Vec<(Key, u32)>)>,
    said: usize,
}

struct Depot {
    step: StepId,
    host: String,
    first_rank: u32,
    address: Option<Address>,
    outbox: Outbox,
    heard: Instant,
    /// The tasks whose outcomes are awaited.
    outcomes: HashMap<u64, Option<Outcome>>,
}

/// A task that a depot has been given.
pub struct Pending(Key, u64);

impl State {
    fn find(&self, name: &str) -> Vec<Address> {
        self.holders.get(name).into_iter().flat_map(|holders| holders.values().cloned()).collect()
    }

    fn send(&mut self, key: Key, message: &Down) {
        _ = self.depots.get_mut(&key).map(|depot| depot.outbox.send(message));
    }

    /// With a local level, ranks wait until all are there, since any of their nodes may hold any part.
    fn welcome(&mut self, key: Key, step: StepId, rank: u32) {
        let restored =
            |(checkpoint, _): &mut (Checkpoint, _)| checkpoint.summary.steps.iter().any(|saved| saved.id == step);
        let Some((checkpoint, mut waiting)) = self.restart.take_if(restored) else {
            return self.send(key, &Down::Welcome(rank, None));
        };
        waiting.push((key, rank));
        let shards = &checkpoint.summary.shards;
        if waiting.len() < shards.iter().map(|shard| shard.ranks.len()).sum() {
            return self.restart = Some((checkpoint, waiting));
        }
        let directions = checkpoint.directions(&|name| self.find(name));
        let ranks = shards
            .iter()
            .zip(&directions[1..])
            .flat_map(|(shard, way)| shard.ranks.iter().map(move |rank| ((shard.step, *rank), way)));
        let by_rank: HashMap<_, _> = ranks.collect();
        for (key, rank) in waiting {
            let way =
                self.depots.get(&key).and_then(|depot| by_rank.get(&(depot.step, rank))).map(|way| (*way).clone());
            self.send(key, &Down::Welcome(rank, way));
        }
    }
}

impl Depots {
    pub fn new(
        dir: &JobDir,
        restart: Option<Checkpoint>,
        on_idle: impl Fn(Key, StepId, bool) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let state = State { restart: restart.map(|checkpoint| (checkpoint, Vec::new())), ..State::default() }.into();
        Arc::new(Self { dir: dir.clone(), state, changed: Condvar::new(), on_idle: Box::new(on_idle) })
    }

    /// Opens the doors, unless an earlier launch has.
    pub fn address(self: &Arc<Self>) -> Result<Address> {
        let state = &mut *lock(&self.state);
        if let Some(address) = &state.address {
            return Ok(address.clone());
        }
        let (secret, port, [far, near]) = (rand::random(), Port::open()?, [(); 2].map(|()| self.clone()));
        let (address, listener) = (
            Address { hosts: network::addresses(), port: port.number(), secret },
            Listener::claim(token("ckpt depots", &secret))?.open()?,
        );
        port.admit(secret, || false, move |link, _| far.serve(link))?;
        spawn("depots", move || {
            loop {
                if let Some((socket, _)) = listener.accept(PATIENCE).filter(|(_, peer)| peer.trusted) {
                    let near = near.clone();
                    _ = spawn("depot", move || near.serve(Link::new(socket)));
                }
            }
        })?;
        if self.dir.levels.has_local() {
            let own = peers::serve(self.dir.clone(), secret)?;
            for name in self.dir.held_names().into_iter().chain([TOP.into()]) {
                state.holders.entry(name).or_default().insert(0, own.clone());
            }
        }
        Ok(state.address.insert(address).clone())
    }

    fn serve(&self, Link { mut inbox, outbox }: Link) {
        let Ok(Up::Hello(step, host, served)) = inbox.receive() else { return };
        let (mut state, (address, names)) = (lock(&self.state), served.unzip());
        state.count += 1;
        let (key, outcomes) = (state.count, HashMap::new());
        state.depots.insert(
            key,
            Depot { step, host: host.clone(), first_rank: u32::MAX, address, outbox, heard: Instant::now(), outcomes },
        );
        drop(state);
        names.into_iter().flatten().for_each(|name| self.add_holder(key, name));
        while let Ok(message) = inbox.receive() {
            let mut state = lock(&self.state);
            let Some(depot) = state.depots.get_mut(&key) else { break };
            depot.heard = Instant::now();
            match message {
                Up::Attends(rank) => {
                    depot.first_rank = depot.first_rank.min(rank);
                    state.by_rank.insert((step, rank), key);
                    state.welcome(key, step, rank);
                }
                Up::Done(number, outcome) => {
                    depot.outcomes.entry(number).and_modify(|place| *place = Some(outcome));
                    self.changed.notify_all();
                }
                Up::Say(note) => state.say(format!("{host}: {note}")),
                Up::Idle(has_ended_well) => {
                    drop(state);
                    (self.on_idle)(key, step, has_ended_well);
                }
                Up::Alive | Up::Hello(..) => {}
            }
        }
        let mut state = lock(&self.state);
        state.depots.remove(&key);
        self.changed.notify_all();
    }

    pub fn add_holder(&self, key: Key, name: String) {
        let state = &mut *lock(&self.state);
        let address = state.depots.get(&key).and_then(|depot| depot.address.clone());
        state.holders.entry(name).or_default().extend(address.map(|address| (key, address)));
    }

    /// For each store of a checkpoint, the top one first.
    pub fn directions(&self, checkpoint: &Checkpoint) -> Vec<Directions> {
        let state = &mut *lock(&self.state);
        let State { holders, depots, by_rank, .. } = state;
        holders.values_mut().for_each(|holders| holders.retain(|key, _| *key == 0 || depots.contains_key(key)));
        holders.retain(|_, holders| !holders.is_empty());
        by_rank.retain(|_, key| depots.contains_key(key));
        checkpoint.directions(&|name| state.find(name))
    }

    /// The depot that now has a shard's first rank.
    pub fn of(&self, shard: &Shard) -> Option<Key> {
        lock(&self.state).by_rank.get(&(shard.step, *shard.ranks.first()?)).copied()
    }

    /// Each with its host.
    pub fn all(&self) -> Vec<(Key, String)> {
        lock(&self.state).depots.iter().map(|(key, depot)| (*key, depot.host.clone())).collect()
    }

    pub fn steps(&self) -> BTreeSet<StepId> {
        lock(&self.state).depots.values().map(|depot| depot.step).collect()
    }

    /// The stores in `DIR` that depots write to and prune.
    pub fn tended(&self) -> BTreeSet<String> {
        lock(&self.state).depots.values().map(|depot| Shard::name_for(depot.step, depot.first_rank)).collect()
    }

    pub fn tell(&self, key: Key, message: &Down) {
        lock(&self.state).send(key, message);
    }

    pub fn tell_all(&self, message: &Down) {
        lock(&self.state).depots.values_mut().for_each(|depot| _ = depot.outbox.send(message));
    }

    /// A new checkpoint begins.
    pub fn listen_afresh(&self) {
        lock(&self.state).said = 0;
    }

    pub fn give(&self, key: Key, task: Task) -> Pending {
        let state = &mut *lock(&self.state);
        state.count += 1;
        let number = state.count;
        if let Some(depot) = state.depots.get_mut(&key) {
            depot.heard = Instant::now();
            depot.outcomes.insert(number, None);
        }
        state.send(key, &Down::Task(number, task));
        Pending(key, number)
    }

    /// Gives every depot the task that suits its host, and returns the outcomes of those that have not gone.
    pub fn ask_all(&self, task: impl Fn(&str) -> Task) -> Vec<(Key, Outcome)> {
        let given: Vec<_> = self.all().into_iter().map(|(key, host)| (key, self.give(key, task(&host)))).collect();
        given.into_iter().filter_map(|(key, pending)| Some((key, self.wait(pending)?))).collect()
    }

    /// The same for a sweep. Returns the bytes freed.
    pub fn sweep(&self, task: impl Fn(&str) -> Task) -> Result<u64> {
        let freed = |(_, outcome)| match outcome {
            Ok(Done::Freed(bytes)) => Ok(bytes),
            other => other.map(|_| 0).map_err(Failure::into_error),
        };
        self.ask_all(task).into_iter().map(freed).sum()
    }

    /// Nothing if the depot has gone.
    pub fn wait(&self, Pending(key, number): Pending) -> Option<Outcome> {
        let mut state = lock(&self.state);
        loop {
            let depot = state.depots.get_mut(&key)?;
            if depot.outcomes.get(&number)?.is_some() || depot.heard.elapsed() > PATIENCE {
                let silence =
                    || Err(Failure::plain(format!("{} has not answered for {} s", depot.host, PATIENCE.as_secs())));
                return Some(depot.outcomes.remove(&number)?.unwrap_or_else(silence));
            }
            state = self.changed.wait_timeout(state, Duration::from_secs(1)).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

impl State {
    fn say(&mut self, note: String) {
        self.said += 1;
        if self.said <= NOTES {
            alert(note);
        }
    }
}
