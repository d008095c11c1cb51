//! The smallest step that can get a job past its last failure.

use super::{Cause, Chronicle, Symptom, Trouble};
use std::time::Duration;

/// A failure that has come so many times in a row, with nothing left to vary, will go on coming.
const HOPELESS: usize = 3;
const BACK_OFF: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remedy {
    InPlace,
    /// In the same allocation, without the node that has failed.
    Elsewhere,
    OlderCheckpoint,
    /// In another allocation, without that node.
    Requeue,
    None,
}

/// Each is asked only if its answer matters.
pub trait Means {
    fn can_do_without(&self, node: &str) -> bool;
    fn has_older_checkpoint(&self) -> bool;
    fn can_requeue_without(&self, node: &str) -> bool;
}

impl Chronicle {
    /// How long to wait before the next attempt. A program that exits may have found a server down.
    pub fn back_off(&self) -> Duration {
        let exits = self.streak().iter().filter(|(_, failure)| matches!(failure.symptom, Symptom::Exit(_))).count();
        BACK_OFF * exits.saturating_sub(1).min(HOPELESS) as u32
    }

    pub fn remedy(&self, means: &impl Means) -> Remedy {
        let (streak, cause) = (self.streak(), self.verdict().cause);
        let Some((place, last)) = streak.first() else { return Remedy::None };
        let blames_node = match cause {
            // A neighbour may have taken the memory, or the node's own disk.
            Cause::Resources => streak.len() == 2 && !last.has(Trouble::OverLimit),
            Cause::Program => false,
            _ => last.convicts_node() || self.count_on(&last.node) > 1,
        };
        // A checkpoint holds the signals that are on their way, except the one that cannot wait.
        let may_be_pending = matches!(&last.symptom, Symptom::Killed(signal) if signal != "SIGKILL");
        let may_be_saved = (last.plain_cause().is_none() || may_be_pending) && streak.len() > 1;
        let went_back =
            streak.iter().any(|(earlier, _)| self.attempts[*earlier].position > self.attempts[*place].position);
        // A bug that the job has got past may let it pass again. One that strikes now this rank and now that may be a race.
        let needed = if streak.iter().all(|(_, other)| other.rank == last.rank) { HOPELESS } else { 2 * HOPELESS };
        let has_got_on = streak
            .iter()
            .take(needed)
            .any(|(earlier, _)| self.attempts[*earlier].reached() < self.attempts[*place].position);
        let is_flaky = has_got_on || self.related().len() > streak.len();
        let is_restart = matches!(last.symptom, Symptom::NoRestart(_));
        match () {
            () if blames_node && means.can_do_without(&last.node) => Remedy::Elsewhere,
            () if may_be_saved && !is_flaky && !went_back && !is_restart && means.has_older_checkpoint() => {
                Remedy::OlderCheckpoint
            }
            () if (blames_node && cause != Cause::Resources || is_restart && may_be_saved)
                && means.can_requeue_without(&last.node) =>
            {
                Remedy::Requeue
            }
            () if streak.len() >= needed && cause != Cause::System && !is_flaky => Remedy::None,
            () => Remedy::InPlace,
        }
    }
}
