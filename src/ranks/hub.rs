//! A supervisor's place in the control tree. Orders go on to other ranks, to its own, and to the MPI libraries of its
//! own processes; their reports go up as one.

use super::protocol::{Failure, News, Order, Report, Up};
use ckpt_core::lock;
use ckpt_mpi_coord::library::{FromLibrary, Greeting};
use ckpt_mpi_coord::{Instruction, Link, Outbox, Relay};
use ckpt_policy::recovery::{self, Symptom};
use minicbor::bytes::ByteVec;
use nix::unistd::Pid;
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

/// The number of the supervisor's own rank among its children.
const OWN: u64 = 0;
pub const BEAT: Duration = Duration::from_secs(1);
/// A node is silent when it has missed so many. By then it has given up its own ranks, if it has been cut off.
const SILENT: u32 = 6;
pub const CUT_OFF: Duration = Duration::from_secs(4);

pub struct Hub {
    inner: Mutex<Inner>,
    changed: Condvar,
    greeting: Greeting,
    /// Set for a rank that has been restarted.
    pub first_environment: OnceLock<Vec<ByteVec>>,
    upward: Box<dyn Fn(Up) + Send + Sync>,
}

type Rank = Box<dyn Fn(u64, Order) + Send>;

#[derive(Default)]
struct Inner {
    relay: Relay<Report>,
    children: BTreeMap<u64, (Outbox, Child)>,
    count: u64,
    rank: Option<Rank>,
    /// While the job is held for a checkpoint, nothing may start that the checkpoint does not know of.
    is_held: bool,
    /// No more children are taken.
    is_closed: bool,
    /// Libraries that have started and not been finalized, whether or not their processes live.
    unfinalized: u32,
    has_had_library: bool,
    /// What is to be said when a library is ready.
    postponed: Option<News>,
    /// Each library's process, and where its pulse is.
    pulses: BTreeMap<u64, (Pid, u64)>,
    /// Each leader's node, and how many beats it has missed.
    silences: BTreeMap<u64, (String, u32)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Child {
    /// The supervisor of a rank on this node.
    Neighbour,
    /// That of another node's leader.
    Leader,
    Library {
        is_ready: bool,
    },
}

impl Hub {
    pub fn new(greeting: Greeting, upward: impl Fn(Up) + Send + Sync + 'static) -> Arc<Self> {
        let (inner, changed, first_environment) = Default::default();
        Arc::new(Self { inner, changed, greeting, first_environment, upward: Box::new(upward) })
    }

    /// What the launcher gave this rank when the job began.
    pub fn inherited_environment(&self) -> Vec<ByteVec> {
        self.first_environment.get().unwrap_or(&self.greeting.environment).clone()
    }

    pub fn tell(&self, news: News) {
        let _in_order = lock(&self.inner);
        (self.upward)(Up::News(self.greeting.step, news));
    }

    /// Of this supervisor's own rank. It `is_fatal` if the others cannot end well without it.
    pub fn death(&self, failure: recovery::Failure, status: u8, is_fatal: bool) -> News {
        News::Died(recovery::Failure { rank: Some(self.greeting.rank), ..failure }, status, is_fatal)
    }

    pub fn tell_when_library_is_ready(&self, news: News) {
        lock(&self.inner).postponed = Some(news);
    }

    /// `deliver` is given each order for this supervisor's own rank.
    pub fn serve_rank(&self, deliver: impl Fn(u64, Order) + Send + 'static) {
        lock(&self.inner).rank = Some(Box::new(deliver));
    }

    pub fn answer(&self, wave: u64, report: Report) {
        let whole = |inner: &mut Inner| inner.relay.report(OWN, wave, Report { ranks: 1, ..report });
        self.pass_up(&mut lock(&self.inner), whole);
    }

    /// The rank has ended. Returns when no other depends on this hub.
    pub fn retire(&self, news: News) {
        let mut inner = lock(&self.inner);
        inner.rank = None;
        (self.upward)(Up::News(self.greeting.step, news));
        self.pass_up(&mut inner, |inner| inner.relay.leave(OWN, Report::default()));
        let has_ranks =
            |inner: &mut Inner| inner.children.values().any(|(_, child)| !matches!(child, Child::Library { .. }));
        self.changed.wait_while(inner, has_ranks).unwrap_or_else(PoisonError::into_inner).is_closed = true;
    }

    pub fn has_unfinalized_library(&self) -> bool {
        lock(&self.inner).unfinalized > 0
    }

    pub fn has_had_library(&self) -> bool {
        lock(&self.inner).has_had_library
    }

    /// Waits until the links to all libraries have ended.
    pub fn await_libraries(&self, patience: Duration) {
        let has_library =
            |inner: &mut Inner| inner.children.values().any(|(_, child)| matches!(child, Child::Library { .. }));
        drop(self.changed.wait_timeout_while(lock(&self.inner), patience, has_library));
    }

    /// The parent has gone, and those below must know.
    pub fn dismiss_ranks(&self) {
        let inner = lock(&self.inner);
        inner
            .children
            .values()
            .filter(|(_, child)| !matches!(child, Child::Library { .. }))
            .for_each(|(outbox, _)| outbox.close());
    }

    pub fn libraries(&self) -> Vec<(Pid, u64)> {
        lock(&self.inner).pulses.values().copied().collect()
    }

    /// Counts beats rather than time, so that being suspended with the other nodes does not make them silent.
    fn listen_to(&self, number: u64) {
        loop {
            std::thread::sleep(BEAT);
            let Some((node, missed)) = lock(&self.inner)
                .silences
                .get_mut(&number)
                .map(|(node, missed)| (*missed += 1, (node.clone(), *missed)).1)
            else {
                return;
            };
            _ = (missed == SILENT).then(|| self.tell(News::Silent(node, true)));
        }
    }

    /// How many supervisors this node has, as far as the hub can tell.
    pub fn sharers(&self) -> usize {
        1 + lock(&self.inner).children.values().filter(|(_, child)| *child == Child::Neighbour).count()
    }

    fn pass_up(&self, inner: &mut Inner, step: impl FnOnce(&mut Inner) -> Option<(u64, Report)>) {
        _ = step(inner).map(|(wave, report)| (self.upward)(Up::Report(wave, report)));
    }

    fn released(&self) -> MutexGuard<'_, Inner> {
        self.changed.wait_while(lock(&self.inner), |inner| inner.is_held).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn unless_held<T>(&self, start: impl FnOnce() -> T) -> T {
        let _released = self.released();
        start()
    }

    pub fn order(&self, wave: u64, mut order: Order) {
        if let Order::Prepare(plan) = &mut order
            && let sharers @ 2.. = self.sharers()
        {
            plan.sharers = sharers;
        }
        let (inner, mut own, mut asked) = (&mut *lock(&self.inner), Report::default(), Vec::new());
        let instruction = match &order {
            Order::Settle(instruction) => Some(instruction),
            Order::Abandon(_) => inner.is_held.then_some(&Instruction::Resume),
            _ => None,
        };
        for (number, (outbox, child)) in &mut inner.children {
            match (child, instruction) {
                (Child::Neighbour | Child::Leader, _) => _ = outbox.send(&(wave, &order)),
                (Child::Library { is_ready: true }, Some(instruction)) => _ = outbox.send(&(wave, instruction)),
                (Child::Library { is_ready }, _) => {
                    own.tally.obstacle = own
                        .tally
                        .obstacle
                        .or((!*is_ready).then(|| format!("rank {} is in MPI_Init", self.greeting.rank)));
                    continue;
                }
            }
            asked.push(*number);
        }
        if let Some(instruction) = instruction {
            inner.is_held = instruction.is_answered();
            self.changed.notify_all();
        }
        let is_answered = order.is_answered();
        match &inner.rank {
            Some(_) if matches!(order, Order::Settle(_)) => own.ranks = 1,
            Some(deliver) => (deliver(wave, order), asked.push(OWN)).1,
            None => {}
        }
        if is_answered {
            self.pass_up(inner, |inner| inner.relay.begin(wave, asked, own));
        }
    }

    fn add(&self, inner: &mut Inner, outbox: Outbox, child: Child) -> u64 {
        inner.count += 1;
        inner.children.insert(inner.count, (outbox, child));
        inner.count
    }

    fn remove(&self, number: u64) {
        let mut inner = lock(&self.inner);
        _ = (inner.children.remove(&number), inner.pulses.remove(&number), inner.silences.remove(&number));
        self.pass_up(&mut inner, |inner| inner.relay.leave(number, Report::default()));
        self.changed.notify_all();
    }

    /// Serves a link to other ranks until it ends.
    pub fn serve_ranks(self: &Arc<Self>, Link { mut inbox, mut outbox }: Link, child: Child) {
        let mut inner = lock(&self.inner);
        if inner.is_closed || outbox.send(&()).is_err() {
            return;
        }
        let number = self.add(&mut inner, outbox, child);
        drop(inner);
        let mut sender = None;
        while let Ok(message) = inbox.receive() {
            let mut inner = lock(&self.inner);
            match message {
                Up::Beat(step, rank, node) => {
                    match (child == Child::Leader).then(|| inner.silences.insert(number, (node.clone(), 0))) {
                        Some(None) => {
                            let hub = self.clone();
                            _ = spawn("silence", move || hub.listen_to(number))
                        }
                        Some(Some((node, SILENT..))) => (self.upward)(Up::News(step, News::Silent(node, false))),
                        _ => {}
                    }
                    sender = Some((step, rank, node));
                }
                Up::Farewell => sender = None,
                Up::Report(wave, mut report) => {
                    report.private.retain(|_| child == Child::Neighbour);
                    self.pass_up(&mut inner, |inner| inner.relay.report(number, wave, report))
                }
                news => (self.upward)(news),
            }
        }
        if let Some((step, rank, node)) = sender {
            let failure = recovery::Failure { rank: Some(rank), ..recovery::Failure::new(Symptom::Vanished, node) };
            (self.upward)(Up::News(step, News::Died(failure, 128 + libc::SIGKILL as u8, true)));
        }
        self.remove(number);
    }

    /// Serves the link to a shim until it ends.
    pub fn serve_library(&self, Link { mut inbox, mut outbox }: Link, process: Pid) {
        let mut inner = self.released();
        _ = outbox
            .send(&Greeting { first_environment: self.first_environment.get().cloned(), ..self.greeting.clone() });
        let number = self.add(&mut inner, outbox, Child::Library { is_ready: false });
        (inner.unfinalized, inner.has_had_library) = (inner.unfinalized + 1, true);
        drop(inner);
        while let Ok(message) = inbox.receive() {
            let mut inner = lock(&self.inner);
            let news = |news| (self.upward)(Up::News(self.greeting.step, news));
            match message {
                FromLibrary::Ready(pulse) => {
                    inner.pulses.insert(number, (process, pulse));
                    inner.children.entry(number).and_modify(|(_, child)| *child = Child::Library { is_ready: true });
                    _ = inner.postponed.take().map(news);
                }
                FromLibrary::Report(wave, tally) => self.pass_up(&mut inner, |inner| {
                    inner.relay.report(number, wave, Report { tally, ..Report::default() })
                }),
                FromLibrary::Failed(text) => news(News::Failed(Failure::plain(text))),
                FromLibrary::Aborting(status) => {
                    let failure = recovery::Failure::new(Symptom::Exit(status), crate::job::owner::node());
                    news(self.death(
                        recovery::Failure { place: Some("by aborting MPI".into()), ..failure },
                        status,
                        true,
                    ))
                }
                FromLibrary::Finished => {
                    inner.unfinalized -= 1;
                    break;
                }
            }
        }
        self.remove(number);
    }
}

/// For a thread that lasts as long as a connection, or as the process.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
    use anyhow::Context;
    std::thread::Builder::new().name(name.into()).spawn(body).map(drop).context("cannot start a thread")
}
