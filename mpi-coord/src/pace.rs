//! A rank's part in settling: which collective calls it may begin.

use crate::TeamId;
use std::collections::HashMap;

/// How far one rank has come through the collective calls of one team.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub entered: u64,
    /// A call that is entered but not committed has left the program's memory fit to make it again.
    pub committed: u64,
    /// A non-blocking call is done as soon as it has started, since the library finishes it alone.
    pub done: u64,
}

impl Progress {
    pub fn enter(&mut self, can_repeat: bool) {
        self.entered += 1;
        self.committed = if can_repeat { self.committed } else { self.entered };
    }

    pub fn leave(&mut self) {
        self.done += 1;
        self.committed = self.committed.max(self.done);
    }

    /// A restart has taken the rank out of the call.
    pub fn take_back(&mut self) {
        self.entered -= 1;
    }
}

/// In force from an [`Instruction::Run`](crate::Instruction::Run) until the next instruction.
#[derive(Debug, Default)]
pub struct Pace {
    /// The teams in which this rank is behind, and how many of their calls it has to finish.
    goals: HashMap<TeamId, u64>,
    is_lenient: bool,
}

impl Pace {
    /// `teams` are the rank's own.
    pub fn new(targets: &[(TeamId, u64)], is_lenient: bool, teams: impl Iterator<Item = (TeamId, Progress)>) -> Self {
        let target = |id| targets.binary_search_by_key(&id, |(id, _)| *id).map_or(0, |place| targets[place].1);
        let goals = teams.filter(|(id, progress)| progress.done < target(*id)).map(|(id, _)| (id, target(id)));
        let goals: HashMap<_, _> = goals.collect();
        // A rank that catches up has made the progress that leniency is for. One more call would take it past the
        // place where the job can be saved, and would do so each time that the slowest rank computes for long.
        Self { is_lenient: is_lenient && goals.is_empty(), goals }
    }

    /// A rank that is behind in any team, or has an obstacle of its own, goes through whatever lies on its way.
    pub fn may_enter(&mut self, has_obstacle: bool) -> bool {
        has_obstacle || !self.goals.is_empty() || std::mem::take(&mut self.is_lenient)
    }

    /// A team that is freed counts as having made every call.
    pub fn reached(&mut self, team: TeamId, done: u64) {
        if self.goals.get(&team).is_some_and(|goal| done >= *goal) {
            self.goals.remove(&team);
        }
    }
}
