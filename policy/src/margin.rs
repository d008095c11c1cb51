//! How long before its deadline a job must begin to stop.

use minicbor::{Decode, Encode};
use std::time::Duration;

/// Bytes a second for each node, for memory that no checkpoint has yet measured.
const ASSUMED_RATE: u64 = 250_000_000;
/// A checkpoint may cost this many times what the dearest has.
const SAFETY: u32 = 2;
/// What is allowed for ending the job and requeueing it: a twentieth of its time, within these bounds.
const SLACK: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(30)];
/// A smaller guess is not worth a checkpoint to replace it.
const TRIFLE: Duration = Duration::from_secs(2);

/// The most that any of some checkpoints has taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub struct Cost {
    #[n(0)]
    pub save: Duration,
    #[n(1)]
    pub drain: Duration,
    #[n(2)]
    pub memory: u64,
}

/// The job as it is now.
#[derive(Clone, Copy)]
pub struct Load {
    pub memory: u64,
    pub nodes: u64,
    /// The most that a node may drain in a second, if the job has a local level.
    pub drain_rate: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub struct Margin {
    pub time: Duration,
    /// Whether a checkpoint that measures the cost could let the job run much longer.
    pub is_mostly_guessed: bool,
}

impl Cost {
    /// For an attempt that has `allotted` in all. The job gets a quarter of that at least, or it would never finish.
    pub fn margin(self, load: Load, allotted: Duration) -> Margin {
        let time = |bytes: u64, rate: u64| {
            Duration::from_secs_f64(bytes as f64 / (rate.max(1) as f64 * load.nodes.max(1) as f64))
        };
        let growth = load.memory.saturating_sub(self.memory);
        let undrained = if self.drain.is_zero() { load.memory } else { growth };
        let guessed = time(growth, ASSUMED_RATE)
            + load.drain_rate.map_or(Duration::ZERO, |rate| time(undrained, rate.min(ASSUMED_RATE)));
        let (measured, slack) = (self.save + self.drain, (allotted / 20).clamp(SLACK[0], SLACK[1]));
        Margin {
            time: ((measured + guessed).saturating_mul(SAFETY).saturating_add(slack)).min(allotted * 3 / 4),
            is_mostly_guessed: guessed > measured.max(TRIFLE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;
    const DAY: Duration = Duration::from_secs(86_400);

    fn margin(cost: Cost, memory: u64, drain_rate: Option<u64>) -> (u64, bool) {
        let margin = cost.margin(Load { memory, nodes: 4, drain_rate }, DAY);
        (margin.time.as_secs(), margin.is_mostly_guessed)
    }

    #[test]
    fn what_has_been_measured_is_doubled_and_growth_is_guessed() {
        let cost = Cost { save: Duration::from_secs(10), drain: Duration::from_secs(40), memory: 100 * GB };
        assert_eq!(margin(cost, 100 * GB, Some(u64::MAX)), (130, false));
        assert_eq!(margin(cost, 300 * GB, None), (530, true));
        assert_eq!(margin(Cost::default(), 100 * GB, Some(GB / 100)), (5230, true));
    }

    #[test]
    fn the_job_gets_some_time_however_dear_a_checkpoint_is() {
        assert_eq!(margin(Cost { save: DAY, ..Cost::default() }, 0, None).0, 64_800);
    }
}
