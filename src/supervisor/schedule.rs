//! When a job's checkpoints are taken, and which of them are drained.

use crate::job::Record;
use ckpt_policy::plan::Law;
use ckpt_policy::{Interval, LOCAL_FLOOR, SHARED_FLOOR};
use std::time::{Duration, Instant};

pub struct Schedule {
    pub due: Option<Instant>,
    drain_due: Option<Instant>,
}

fn after(record: &Record, cost: Option<Duration>, floor: Duration) -> Option<Instant> {
    let law = Law::of_job(&record.chronicle.spells(), Law::default());
    record.interval.next(cost, law, floor).map(|interval| Instant::now() + interval)
}

fn floor(record: &Record) -> Duration {
    if record.levels.has_local() { LOCAL_FLOOR } else { SHARED_FLOOR }
}

impl Schedule {
    pub fn new(record: &Record) -> Self {
        Self { due: after(record, record.chronicle.cost(), floor(record)), drain_due: None }
    }

    /// After a checkpoint, or one that has failed.
    pub fn plan(&mut self, record: &Record, is_saved: bool) {
        let cost = record.chronicle.cost().unwrap_or_default();
        self.due = after(record, Some(cost), if is_saved { floor(record) } else { SHARED_FLOOR });
    }

    /// Whether the checkpoint that has just been taken goes on to `DIR`.
    pub fn drains(&mut self, record: &Record, is_periodic: bool) -> bool {
        let is_due =
            !is_periodic || record.interval != Interval::Auto || self.drain_due.is_none_or(|due| due <= Instant::now());
        if is_due {
            self.drain_due = after(record, Some(record.course.cost.drain), SHARED_FLOOR);
        }
        is_due
    }
}
