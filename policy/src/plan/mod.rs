//! The best interval and the best nodes, from what a checkpoint costs and how the machine fails.

mod events;
mod history;
mod hosts;
mod jobs;
mod law;
mod table;
mod times;

pub use history::History;
pub use hosts::host_list;
pub use law::Law;

use std::time::Duration;

/// Free checkpoints would be taken without pause.
const LEAST_COST: f64 = 0.001;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    /// The work between the end of one checkpoint and the start of the next.
    pub interval: Duration,
    pub efficiency: f64,
}

pub fn plan(cost: Duration, law: Law) -> Plan {
    let seconds = cost.as_secs_f64().max(LEAST_COST);
    let mut best = daly(seconds, law.mtbf().as_secs_f64());
    if law.shape() != 1.0 {
        let merit = |log: f64| log.exp() * law.periods(log.exp() + seconds);
        best = peak((best / 100.0).ln(), (best.max(seconds) * 100.0).ln(), merit).exp();
    }
    let interval = Duration::from_secs_f64(best.min(law::LONGEST));
    Plan { interval, efficiency: efficiency(interval, cost, law) }
}

/// The share of the running time that goes into work which is kept. Restarts take the same time whatever the
/// interval, and are left out.
pub fn efficiency(interval: Duration, cost: Duration, law: Law) -> f64 {
    let period = interval.saturating_add(cost).as_secs_f64();
    if period == 0.0 {
        return 1.0;
    }
    (interval.as_secs_f64() * law.periods(period) / law.mtbf().as_secs_f64()).clamp(0.0, 1.0)
}

/// Daly's higher-order estimate, whose series holds only below twice the mean.
fn daly(cost: f64, mtbf: f64) -> f64 {
    let ratio = (cost / (2.0 * mtbf)).sqrt();
    if ratio < 1.0 { (2.0 * cost * mtbf).sqrt() * (1.0 + ratio / 3.0 + ratio * ratio / 9.0) - cost } else { mtbf }
}

/// Golden-section search. Ties go to the left, since the merit of long intervals underflows to zero.
fn peak(mut low: f64, mut high: f64, merit: impl Fn(f64) -> f64) -> f64 {
    const GOLDEN: f64 = 0.618_033_988_749_895;
    let probe = |from: f64, to: f64| from + GOLDEN * (to - from);
    let (mut left, mut right) = (merit(probe(high, low)), merit(probe(low, high)));
    while high - low > 0.002 {
        if left >= right {
            high = probe(low, high);
            (left, right) = (merit(probe(high, low)), left);
        } else {
            low = probe(high, low);
            (left, right) = (right, merit(probe(low, high)));
        }
    }
    low.midpoint(high)
}
