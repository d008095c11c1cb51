//! The time between checkpoints.

use minicbor::{Decode, Encode};
use std::str::FromStr;
use std::time::Duration;

/// The first automatic checkpoint comes early, so that a job which cannot be saved is found out.
const FIRST: Duration = Duration::from_secs(60);
/// Spares the shared file system.
const FLOOR: Duration = Duration::from_secs(600);
const MEAN_TIME_BETWEEN_FAILURES: Duration = Duration::from_secs(24 * 3600);
/// Jobs that start together drift apart by up to this share of each interval.
const JITTER: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub enum Interval {
    #[default]
    #[n(0)]
    Auto,
    #[n(1)]
    Never,
    #[n(2)]
    Every(#[n(0)] Duration),
}

impl Interval {
    /// How long the job runs before its next checkpoint, given what the last one of this attempt cost.
    pub fn next(self, cost: Option<Duration>) -> Option<Duration> {
        match (self, cost) {
            (Self::Never, _) => None,
            (Self::Every(interval), _) => Some(interval),
            (Self::Auto, None) => Some(FIRST),
            (Self::Auto, Some(cost)) => Some(young(cost).max(FLOOR).mul_f64(1.0 + rand::random_range(0.0..JITTER))),
        }
    }
}

/// Young's formula, which balances the time spent on checkpoints against the work that a failure loses.
fn young(cost: Duration) -> Duration {
    Duration::from_secs_f64((2.0 * cost.as_secs_f64() * MEAN_TIME_BETWEEN_FAILURES.as_secs_f64()).sqrt())
}

impl FromStr for Interval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "never" => Ok(Self::Never),
            _ => crate::duration::parse(text).map(Self::Every),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(cost: Option<u64>) -> u64 {
        Interval::Auto.next(cost.map(Duration::from_secs)).unwrap().as_secs()
    }

    #[test]
    fn auto_starts_early_and_then_follows_young_above_the_floor() {
        assert_eq!(seconds(None), 60);
        assert!((600..660).contains(&seconds(Some(1))));
        assert!((3600..3960).contains(&seconds(Some(75))));
    }
}
