//! What has happened to a job, what that says of the cause, and what to try next.

mod remedy;
mod verdict;

pub use remedy::{Means, Remedy};
pub use verdict::{Cause, Verdict};

use minicbor::{Decode, Encode};
use std::fmt;
use std::time::{Duration, SystemTime};

/// So many are remembered. Of the checkpoints, every other one of the older half then goes.
const ATTEMPTS: usize = 64;
const MILESTONES: usize = 256;

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Chronicle {
    #[n(0)]
    pub attempts: Vec<Attempt>,
    #[n(1)]
    pub milestones: Vec<Milestone>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Attempt {
    #[n(0)]
    pub number: u32,
    #[n(1)]
    pub began: SystemTime,
    #[n(2)]
    pub ran: Duration,
    /// The checkpoint that it has come from, and the running time that lay behind that.
    #[n(3)]
    pub from: Option<u64>,
    #[n(4)]
    pub position: Duration,
    /// Those that did the work.
    #[n(5)]
    pub nodes: Vec<String>,
    /// Whether the job can be run on other hardware at all.
    #[n(6)]
    pub is_in_cluster: bool,
    #[n(7)]
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Outcome {
    /// It runs, or has died without a word.
    #[n(0)]
    Open,
    #[n(1)]
    Finished,
    #[n(2)]
    Stopped,
    /// Its user or its scheduler has ended it.
    #[n(3)]
    Interrupted,
    #[n(4)]
    Failed(#[n(0)] Failure),
}

/// A checkpoint, which may be gone by now.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Milestone {
    #[n(0)]
    pub id: u64,
    #[n(1)]
    pub attempt: u32,
    #[n(2)]
    pub created: SystemTime,
    #[n(3)]
    pub position: Duration,
    #[n(4)]
    pub memory_bytes: u64,
    #[n(5)]
    pub stored_bytes: u64,
    #[n(6)]
    pub pause: Duration,
    #[n(7)]
    pub save: Duration,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Failure {
    #[n(0)]
    pub symptom: Symptom,
    #[n(1)]
    pub node: String,
    #[n(2)]
    pub rank: Option<u32>,
    /// The program, function and offset, or what a hung job was seen to do.
    #[n(3)]
    pub place: Option<String>,
    #[n(4)]
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Symptom {
    #[n(0)]
    Exit(#[n(0)] u8),
    /// A signal that the program has brought on itself, by its name.
    #[n(1)]
    Fault(#[n(0)] String),
    /// One from outside.
    #[n(2)]
    Killed(#[n(0)] String),
    /// All processes could run, and none has got anywhere.
    #[n(3)]
    Hang,
    /// The same, while one could not.
    #[n(4)]
    Frozen,
    #[n(5)]
    Silence,
    /// ckpt's own process has gone with the job's.
    #[n(6)]
    Vanished,
    #[n(7)]
    TimeLimit,
    #[n(8)]
    NoRestart(#[n(0)] String),
}

/// What is wrong with something that the job has used.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Finding {
    #[n(0)]
    pub trouble: Trouble,
    #[n(1)]
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(index_only)]
pub enum Trouble {
    #[n(0)]
    OutOfMemory,
    #[n(1)]
    OutOfSpace,
    #[n(2)]
    OverLimit,
    #[n(3)]
    Broken,
}

impl Failure {
    pub fn new(symptom: Symptom, node: String) -> Self {
        Self { symptom, node, rank: None, place: None, findings: Vec::new() }
    }

    pub fn has(&self, trouble: Trouble) -> bool {
        self.findings.iter().any(|finding| finding.trouble == trouble)
    }

    /// Whether this one failure shows its node to be bad.
    fn convicts_node(&self) -> bool {
        self.symptom == Symptom::Silence || self.has(Trouble::Broken)
    }

    /// The cause, if this one failure shows it.
    fn plain_cause(&self) -> Option<Cause> {
        match self.symptom {
            Symptom::TimeLimit => Some(Cause::Resources),
            _ if self.findings.iter().any(|finding| finding.trouble != Trouble::Broken) => Some(Cause::Resources),
            Symptom::Killed(_) | Symptom::Frozen | Symptom::Silence | Symptom::Vanished => Some(Cause::System),
            _ if self.has(Trouble::Broken) => Some(Cause::System),
            Symptom::Exit(_) | Symptom::Fault(_) | Symptom::Hang | Symptom::NoRestart(_) => None,
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        let is_same_symptom = match (&self.symptom, &other.symptom) {
            (Symptom::NoRestart(_), Symptom::NoRestart(_)) => true,
            (Symptom::Fault(_), _) => self.symptom == other.symptom && self.place == other.place,
            (one, other) => one == other,
        };
        is_same_symptom && self.plain_cause() == other.plain_cause()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let who = format!("{} on {}", self.rank.map_or("the job".into(), |rank| format!("rank {rank}")), self.node);
        match &self.symptom {
            Symptom::Exit(status) => write!(out, "{who} exited with status {status}"),
            Symptom::Fault(signal) => write!(out, "{who} crashed with {signal}"),
            Symptom::Killed(signal) => write!(out, "{who} was killed by {signal}"),
            Symptom::Hang | Symptom::Frozen => write!(out, "{who} hung"),
            Symptom::Silence => write!(out, "{} fell silent", self.node),
            Symptom::Vanished => write!(out, "{who} was killed together with its supervisor"),
            Symptom::TimeLimit => write!(out, "{who} reached its time limit"),
            Symptom::NoRestart(cause) => write!(out, "the job could not be restarted: {cause}"),
        }?;
        self.place.iter().try_for_each(|place| write!(out, " {place}"))?;
        self.findings.iter().try_for_each(|finding| write!(out, "; {}", finding.text))
    }
}

impl Attempt {
    pub fn failure(&self) -> Option<&Failure> {
        if let Outcome::Failed(failure) = &self.outcome { Some(failure) } else { None }
    }

    pub fn reached(&self) -> Duration {
        self.position + self.ran
    }

    /// How far a rerun must get for this attempt's failure to count as gone.
    pub fn horizon(&self) -> Duration {
        self.reached() + self.ran / 4 + Duration::from_secs(1)
    }
}

impl Chronicle {
    pub fn begin(&mut self, attempt: Attempt) {
        self.attempts.push(attempt);
        self.attempts.drain(..self.attempts.len().saturating_sub(ATTEMPTS));
    }

    pub fn add(&mut self, milestone: Milestone) {
        self.milestones.retain(|other| other.id != milestone.id);
        self.milestones.push(milestone);
        if self.milestones.len() > MILESTONES {
            let mut places = 0..;
            self.milestones.retain(|_| places.next().is_some_and(|place| place >= MILESTONES / 2 || place % 2 == 0));
        }
    }

    /// What a checkpoint takes: the middle one of the last few.
    pub fn cost(&self) -> Option<Duration> {
        let mut costs: Vec<_> = self.milestones.iter().rev().take(5).map(|milestone| milestone.save).collect();
        costs.sort();
        costs.get(costs.len() / 2).copied()
    }

    pub fn position_of(&self, id: u64) -> Option<Duration> {
        self.milestones.iter().rfind(|milestone| milestone.id == id).map(|milestone| milestone.position)
    }

    /// How long each attempt has run, and whether it has then met the kind of failure that checkpoints are for.
    pub fn spells(&self) -> Vec<(Duration, bool)> {
        let is_systems = |failure: &Failure| failure.plain_cause() == Some(Cause::System);
        self.attempts.iter().map(|attempt| (attempt.ran, attempt.failure().is_some_and(is_systems))).collect()
    }

    /// The newest first, each with its place among the attempts.
    fn failures(&self) -> impl Iterator<Item = (usize, &Failure)> + Clone {
        self.attempts.iter().enumerate().rev().filter_map(|(place, attempt)| Some((place, attempt.failure()?)))
    }

    pub fn last_failed(&self) -> Option<&Attempt> {
        self.failures().next().map(|(place, _)| &self.attempts[place])
    }

    /// The last failure, and the like ones just before it that the job has not got beyond. The newest comes first.
    fn streak(&self) -> Vec<(usize, &Failure)> {
        let mut streak: Vec<(usize, &Failure)> = Vec::new();
        for (place, failure) in self.failures() {
            if let Some((later, last)) = streak.last() {
                let (earlier, later) = (&self.attempts[place], &self.attempts[*later]);
                let is_beyond = |milestone: &Milestone| {
                    (earlier.number + 1..=later.number).contains(&milestone.attempt)
                        && milestone.position > earlier.horizon()
                };
                // A rerun may have fewer nodes, and be that much slower.
                let is_much_later =
                    later.reached() > earlier.horizon() + 2 * earlier.reached().saturating_sub(later.position);
                if !failure.is_like(last) || is_much_later || self.milestones.iter().any(is_beyond) {
                    break;
                }
            }
            streak.push((place, failure));
        }
        streak
    }
}

#[cfg(test)]
mod tests;
