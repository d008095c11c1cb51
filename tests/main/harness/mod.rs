//! Drives the two binaries from outside, as a user would.
//!
//! Tests share one process and a machine that may be loaded. So a test ends only the processes that descend from its
//! own, cleans up by dropping values, and waits for events, never for a time.

mod disk;
mod family;
mod job;
mod mpi;
mod paths;
mod process;
mod programs;
mod sandbox;
mod terminal;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use disk::SmallDisk;
pub use job::Job;
pub(crate) use mpi::on_each_mpi;
pub use mpi::{Mpi, lose_work, places, protected, ranks_survive_crashes};
pub use paths::{binaries, source};
pub use process::{Outcome, Process};
pub(crate) use programs::programs;
pub use programs::{checkpoint_storms, two_crashes};
pub use sandbox::Sandbox;
pub use terminal::Terminal;

/// The exit status of a job that was checkpointed and stopped.
pub const STOPPED: i32 = 75;
/// The exit status when `ckpt-run` or `ckpt restart` itself refuses or fails.
pub const REFUSED: i32 = 125;

/// Only there to turn a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(90);

/// A number from the environment, which makes a test longer or varies it.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Whether the condition comes true before patience runs out.
pub fn comes_true(mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > PATIENCE {
            return false;
        }
        sleep(Duration::from_millis(5));
    }
    true
}

#[track_caller]
pub fn wait_for(what: &str, condition: impl FnMut() -> bool) {
    assert!(comes_true(condition), "gave up waiting for {what}");
}
