//! The root's part in settling: what to tell the ranks next.
//!
//! A job can be saved when no member of a team has gone past a collective call that another has yet to finish, and no
//! message is under way. Ranks stand still while they report, so a tally is a true picture of the whole job.

use crate::{Tally, TeamId};
use minicbor::{Decode, Encode};
use std::time::Duration;

/// How long the ranks run between two looks, at first and at most.
const SLICES: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(64)];
/// How often a drain that may be waiting for an occupied rank is tried in vain.
const FRUITLESS_DRAINS: u32 = 3;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Instruction {
    /// Keep the program out of MPI, and report.
    #[n(0)]
    Hold,
    /// Let it run, but begin a collective call only to reach these counts, which are in the order of their teams. If
    /// lenient, a rank that has reached them already may begin one more: a rank that is behind may be waiting for a
    /// message from beyond it.
    #[n(1)]
    Run(#[n(0)] Vec<(TeamId, u64)>, #[n(1)] bool),
    /// Take in the messages that no receive has matched, and report.
    #[n(2)]
    Drain,
    /// Leave the library alone until the next instruction, and report.
    #[n(3)]
    Still,
    #[n(4)]
    Resume,
}

impl Instruction {
    pub fn is_answered(&self) -> bool {
        !matches!(self, Self::Run(..) | Self::Resume)
    }
}

#[derive(Debug, PartialEq)]
pub enum Next {
    /// Send [`Instruction::Still`], and save.
    Settled,
    /// Send [`Instruction::Drain`], and let no rank resume until all have answered. A drain that is `bound_to_end` must
    /// not be given up even then: it may have completed synchronous sends that nothing has matched, and only its end
    /// tells their senders so.
    Drain {
        bound_to_end: bool,
    },
    /// Send this, wait that long, and send [`Instruction::Hold`].
    Run(Instruction, Duration),
    Refuse(String),
}

/// Begins with the tally that answers an [`Instruction::Hold`]. One with an obstacle stands for an answer that is late.
#[derive(Default)]
pub struct Settler {
    earlier: Option<Tally>,
    /// How many tallies in a row have been the same.
    repeats: u32,
    runs: u32,
    /// Doubles with each run in which some teams move and another, which is not settled, does not.
    lead: u64,
    is_draining: bool,
    is_bound: bool,
}

impl Settler {
    pub fn next(&mut self, tally: &Tally) -> Next {
        if let Some(refusal) = &tally.refusal {
            return Next::Refuse(refusal.clone());
        }
        let earlier = self.earlier.replace(tally.clone());
        self.repeats = if earlier.as_ref() == Some(tally) { self.repeats + 1 } else { 0 };
        if tally.obstacle.is_none() && tally.teams.values().all(|team| team.is_settled()) {
            if tally.is_drained() {
                return Next::Settled;
            }
            if tally.occupied == 0 || tally.synchronous == 0 && self.repeats < FRUITLESS_DRAINS {
                (self.is_draining, self.is_bound) = (true, self.is_bound || tally.synchronous > 0);
                return Next::Drain { bound_to_end: self.is_bound };
            }
        }
        // Ranks that are held meet no new obstacle, so this one stands for a report that is late. That rank may have
        // yet to drain, and would take the synchronous sends of any that had been let go.
        if self.is_draining && tally.obstacle.is_some() || self.is_bound {
            return Next::Drain { bound_to_end: true };
        }
        self.is_draining = false;
        self.runs += 1;
        Next::Run(self.run(tally, earlier.as_ref()), (SLICES[0] * (1 << (self.runs - 1).min(16))).min(SLICES[1]))
    }

    /// A rank may have many calls of one team to make before it can catch up in another, and its partners in those stop
    /// at their target. So while some team waits in vain, the targets of those that move are set ever further ahead.
    fn run(&mut self, tally: &Tally, earlier: Option<&Tally>) -> Instruction {
        let is_stuck = earlier.is_some_and(|earlier| earlier.teams == tally.teams);
        let has_moved = |id, team| earlier.and_then(|earlier| earlier.teams.get(id)) != Some(team);
        let is_waiting = tally.teams.iter().any(|(id, team)| !team.is_settled() && !has_moved(id, team));
        self.lead = if is_waiting && !is_stuck { self.lead.saturating_mul(2) | 1 } else { 0 };
        let targets = tally.teams.iter().map(|(id, team)| match team.seen < team.size {
            true => (*id, u64::MAX),
            false => (*id, team.entered.saturating_add(if has_moved(id, team) { self.lead / 2 } else { 0 })),
        });
        Instruction::Run(targets.collect(), is_stuck)
    }
}
