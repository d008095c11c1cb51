//! The time between checkpoints.

use crate::plan::{Law, plan};
use minicbor::{Decode, Encode};
use rand::Rng;
use std::str::FromStr;
use std::time::Duration;

/// The first automatic checkpoint comes early, so that a job which cannot be saved is found out.
const FIRST: Duration = Duration::from_secs(60);
/// Spares the shared file system.
pub const SHARED_FLOOR: Duration = Duration::from_secs(600);
/// A node's own disk has no other users to spare.
pub const LOCAL_FLOOR: Duration = Duration::from_secs(60);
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
    /// How long the job runs before its next checkpoint, given what its last one cost. The cost should outlive a
    /// restart: without one, `auto` pays for an early checkpoint again.
    pub fn next(self, cost: Option<Duration>, law: Law, floor: Duration) -> Option<Duration> {
        self.next_with(cost, law, floor, &mut rand::rng())
    }

    /// Takes its jitter from `random`, so that a simulation can be repeated.
    pub fn next_with(
        self,
        cost: Option<Duration>,
        law: Law,
        floor: Duration,
        random: &mut impl Rng,
    ) -> Option<Duration> {
        match (self, cost) {
            (Self::Never, _) => None,
            (Self::Every(interval), _) => Some(interval),
            (Self::Auto, None) => Some(FIRST),
            (Self::Auto, Some(cost)) => {
                // The jitter lies on both sides of the optimum, where the floor leaves room.
                let least = plan(cost, law).interval.mul_f64(1.0 - JITTER / 2.0).max(floor);
                Some(least.saturating_add(least.mul_f64(random.random_range(0.0..JITTER))))
            }
        }
    }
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

    fn seconds(cost: Option<u64>, floor: Duration) -> u64 {
        Interval::Auto.next(cost.map(Duration::from_secs), Law::default(), floor).unwrap().as_secs()
    }

    #[test]
    fn auto_starts_early_and_then_follows_the_plan_above_the_floor() {
        assert_eq!(seconds(None, SHARED_FLOOR), 60);
        assert!((600..=660).contains(&seconds(Some(1), SHARED_FLOOR)));
        assert!((60..=66).contains(&seconds(Some(0), LOCAL_FLOOR)));
        assert!((394..435).contains(&seconds(Some(1), LOCAL_FLOOR)));
        assert!((3372..3711).contains(&seconds(Some(75), SHARED_FLOOR)));
    }

    #[test]
    fn auto_is_jittered_even_on_the_floor() {
        let draws: Vec<_> = (0..50).map(|_| seconds(Some(1), SHARED_FLOOR)).collect();
        assert!(draws.iter().any(|draw| *draw != draws[0]));
    }
}
