//! One node's transfers between levels and from other nodes. None of them can hang its caller.

use super::PATIENCE;
use super::directions::{Circle, Directions};
use crate::job::JobDir;
use anyhow::Result;
use ckpt_core::lock;
use ckpt_storage::{Errand, Pulse, Standing, Store, Transfer};
use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Enough to hide the wait for a disk or another node.
const THREADS: usize = 2;
/// Beside a job that uses every core, this leaves a drain a tenth of one, which moves over 100 MB/s.
const NICENESS: i32 = 10;
/// The lowest priority that cannot starve, in the class for best effort.
const IO_PRIORITY: i32 = 2 << 13 | 7;
const SLICE: Duration = Duration::from_millis(100);

pub struct Mover {
    dir: JobDir,
    shared: Mutex<Errand>,
    local: Mutex<Errand>,
    /// Counts the times that the drain under way has been called off.
    calls_off: Arc<AtomicU64>,
}

/// Keeps transfers to a rate, with no burst to make up for a slow stretch.
pub struct Throttle {
    rate: Option<NonZeroU64>,
    due: Mutex<Instant>,
}

impl Throttle {
    pub fn new(rate: Option<NonZeroU64>) -> Self {
        Self { rate, due: Mutex::new(Instant::now()) }
    }

    /// Waits until `bytes` more may pass, for as long as `goes_on`.
    pub fn admit(&self, bytes: u64, goes_on: impl Fn() -> bool) -> bool {
        let mut due = lock(&self.due);
        let cost = self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(bytes as f64 / rate.get() as f64));
        *due = Instant::now().checked_sub(SLICE).map_or(*due, |lately| lately.max(*due)) + cost;
        let until = *due;
        drop(due);
        while goes_on() {
            let Some(left) = until.checked_duration_since(Instant::now()) else { return true };
            std::thread::sleep(left.min(SLICE));
        }
        false
    }
}

/// For this thread, and those that it starts.
fn lower_priority() {
    // SAFETY: these take only integers.
    unsafe {
        libc::nice(NICENESS);
        libc::syscall(libc::SYS_ioprio_set, 1, 0, IO_PRIORITY);
    }
}

impl Directions {
    /// Completes the checkpoint in `store`, and gives the bytes moved.
    pub fn transfer(
        &self,
        dir: &JobDir,
        store: &Store,
        pace: &(dyn Fn(u64) -> bool + Sync),
    ) -> ckpt_storage::Result<u64> {
        let (sources, label) = (&self.sources(dir), &self.trail.label);
        Transfer { sources, label, is_exact: self.circle.is_some(), threads: THREADS, pace }.to(store)
    }
}

impl Mover {
    pub fn new(dir: &JobDir) -> Self {
        Self { dir: dir.clone(), shared: Mutex::default(), local: Mutex::default(), calls_off: Arc::default() }
    }

    /// Does some work in `DIR`, at low priority.
    pub fn in_shared<T: Send + 'static>(
        &self,
        work: impl FnOnce(&JobDir, &Pulse) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let dir = self.dir.clone();
        lock(&self.shared).run(&self.dir.name, PATIENCE, move |pulse| {
            lower_priority();
            work(&dir, pulse)
        })?
    }

    fn in_local(&self, work: impl FnOnce(&JobDir, &Pulse) -> Result<()> + Send + 'static) -> Result<()> {
        let dir = self.dir.clone();
        lock(&self.local).run(self.dir.local_name(), PATIENCE, move |pulse| work(&dir, pulse))?
    }

    /// Completes a checkpoint in `DIR`. With `heals`, a local copy is made whole too.
    pub fn drain(&self, directions: Directions, heals: bool) -> Result<()> {
        let (calls_off, before, local) = (self.calls_off.clone(), self.calls_off.load(Relaxed), directions.clone());
        if heals {
            _ = self.in_local(move |dir, pulse| {
                let stores = dir.tended().into_iter().filter(|(name, _)| *name == local.trail.name);
                for (_, store) in
                    stores.filter(|(_, store)| store.ids().is_ok_and(|ids| ids.contains(&local.trail.label.id)))
                {
                    let store = store.with_standing(Standing::Background);
                    local.transfer(dir, &store, &|_| (pulse.beat(), true).1).and_then(|_| store.retain(|_| true))?;
                }
                Ok(())
            });
        }
        self.in_shared(move |dir, pulse| {
            let (store, throttle) = (dir.shared(&directions.trail.name), Throttle::new(dir.levels.drain_rate));
            let goes_on = || (pulse.beat(), calls_off.load(Relaxed) == before).1;
            directions
                .transfer(dir, &store.with_standing(Standing::Background), &|bytes| throttle.admit(bytes, goes_on))?;
            Ok(())
        })
    }

    pub fn call_off(&self) {
        self.calls_off.fetch_add(1, Relaxed);
    }

    /// Keeps a copy of another node's checkpoint.
    pub fn mirror(&self, directions: Directions) -> Result<()> {
        self.in_local(move |dir, pulse| {
            Ok(directions.transfer(dir, &dir.own(&directions.trail.name)?, &|_| (pulse.beat(), true).1).map(drop)?)
        })
    }

    /// Keeps this node's share of a group's parity.
    pub fn keep_parity(&self, circle: Circle) -> Result<()> {
        self.in_local(move |dir, pulse| {
            let store = dir.own(&circle.holders[circle.own].name)?;
            Ok(circle.group(dir).protect(circle.own, &store, THREADS, &|| pulse.beat())?)
        })
    }
}
