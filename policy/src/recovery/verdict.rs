//! Tells a bug from a bad node. Each restart after a failure is an experiment.

use super::{Attempt, Chronicle, Failure, Outcome, Symptom, Trouble};
use std::collections::BTreeSet;

/// So many failures are listed.
const EVIDENCE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    None,
    System,
    Program,
    Resources,
    Unknown,
}

#[derive(Debug)]
pub struct Verdict {
    pub cause: Cause,
    pub evidence: Vec<String>,
    pub suspect_nodes: Vec<String>,
    pub next_step: &'static str,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::System => "system",
            Self::Program => "program",
            Self::Resources => "resources",
            Self::Unknown => "unknown",
        }
    }
}

const RERUN: &str = "`ckpt diagnose --rerun` finds out whether it comes back";
const RERUN_ELSEWHERE: &str = "run `ckpt diagnose --rerun` on other nodes";
const DEBUG: &str =
    "debug it from the last checkpoint: run `ckpt restart --debug`, and attach to the process that it names";
const CARRY_ON: &str = "`ckpt restart` continues the job, and `--retries` does so unasked";
const REPORT: &str = "keep the job off the suspect nodes, and tell the administrators";

fn shortage(failure: &Failure) -> &'static str {
    match () {
        () if failure.has(Trouble::OutOfMemory) => "restart it with more memory, or with fewer ranks on each node",
        () if failure.has(Trouble::OutOfSpace) => "free some space, and restart it",
        () if failure.has(Trouble::OverLimit) => "raise that limit, and start it again",
        () => "give it more time, and restart it",
    }
}

impl Chronicle {
    /// The first later attempt that has got beyond this one's failure.
    pub(super) fn survivor(&self, place: usize) -> Option<&Attempt> {
        let has_passed = |later: &&Attempt| {
            matches!(later.outcome, Outcome::Finished) || later.reached() > self.attempts[place].horizon()
        };
        self.attempts[place + 1..].iter().find(has_passed)
    }

    /// The failures that have the same cause as the last. Only a place in the code tells that of those far apart.
    pub(super) fn related(&self) -> Vec<(usize, &Failure)> {
        match self.failures().next() {
            Some((_, last @ Failure { symptom: Symptom::Fault(_), place: Some(_), .. })) => {
                self.failures().filter(|(_, other)| other.is_like(last)).collect()
            }
            _ => self.streak(),
        }
    }

    /// How many of the job's failures may be this node's doing.
    pub(super) fn count_on(&self, node: &str) -> usize {
        let is_its = |failure: &Failure| failure.node == node && failure.plain_cause() != Some(Cause::Resources);
        self.failures()
            .filter(|(_, failure)| is_its(failure) && !matches!(failure.symptom, Symptom::NoRestart(_)))
            .count()
    }

    /// On the last failure.
    pub fn verdict(&self) -> Verdict {
        let related = self.related();
        let Some(&(place, last)) = related.first() else {
            return Verdict {
                cause: Cause::None,
                evidence: Vec::new(),
                suspect_nodes: Vec::new(),
                next_step: "nothing has failed",
            };
        };
        let (failed, survivor) = (&self.attempts[place], self.survivor(place));
        let nodes: BTreeSet<&str> = related.iter().map(|(_, failure)| failure.node.as_str()).collect();
        let has_moved = survivor.is_some_and(|survivor| !survivor.nodes.contains(&last.node));
        let went_back = survivor.is_some_and(|survivor| survivor.position < failed.position)
            && self.streak().len() == related.len();
        let is_placed = matches!(last.symptom, Symptom::Fault(_)) && last.place.is_some();
        // One bad node can make any of its peers give up.
        let has_followed = is_placed
            || related.iter().all(|(_, other)| other.rank == last.rank)
            || related.iter().any(|(other, _)| self.attempts[*other].nodes != failed.nodes);
        let (cause, reason, next_step) = match last.plain_cause() {
            Some(Cause::Resources) => (Cause::Resources, None, shortage(last)),
            Some(cause) => (cause, None, CARRY_ON),
            None if matches!(last.symptom, Symptom::NoRestart(_)) && survivor.is_none() => {
                (Cause::Unknown, None, "try `ckpt restart` on other nodes")
            }
            None if related.len() == 1 && survivor.is_some() => {
                (Cause::System, Some("it has not come back, though a race in the program can look the same"), CARRY_ON)
            }
            None if related.len() == 1 => (Cause::Unknown, Some("the job has not been that far again"), RERUN),
            None if has_moved && nodes.len() == 1 => {
                (Cause::System, Some("it has gone away without that node"), REPORT)
            }
            None if went_back => (
                Cause::System,
                Some("it has gone away with an older checkpoint, so the newer had saved damaged state"),
                CARRY_ON,
            ),
            None if matches!(last.symptom, Symptom::NoRestart(_)) => {
                (Cause::System, Some("a later restart has worked"), CARRY_ON)
            }
            None if survivor.is_some() && !is_placed => {
                (Cause::System, Some("it has passed, like an outage of something that the job uses"), CARRY_ON)
            }
            None if nodes.len() > 1 && !has_followed => {
                (Cause::Unknown, Some("other ranks have failed each time, on the same nodes"), RERUN_ELSEWHERE)
            }
            None if nodes.len() > 1 => (Cause::Program, Some("it has come back on other hardware"), DEBUG),
            None if failed.is_in_cluster => {
                (Cause::Unknown, Some("it has come back, but only that node has been tried"), RERUN_ELSEWHERE)
            }
            None => (Cause::Program, Some("it has come back, and the job has no other node to try"), DEBUG),
        };
        let is_suspect = |node: &&str| {
            let is_plainly_bad = |(_, failure): (_, &Failure)| failure.node == *node && failure.convicts_node();
            self.failures().any(is_plainly_bad) || cause == Cause::System && self.count_on(node) > 1
        };
        let suspects: BTreeSet<&str> =
            self.failures().map(|(_, failure)| failure.node.as_str()).filter(is_suspect).collect();
        let listed = related
            .iter()
            .take(EVIDENCE)
            .rev()
            .map(|(place, failure)| format!("attempt {}: {failure}", self.attempts[*place].number));
        Verdict {
            cause,
            evidence: listed.chain(reason.map(Into::into)).collect(),
            next_step: if next_step == CARRY_ON && !suspects.is_empty() { REPORT } else { next_step },
            suspect_nodes: suspects.into_iter().map(Into::into).collect(),
        }
    }
}
