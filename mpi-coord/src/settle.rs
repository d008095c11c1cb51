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
    /// lenient, one more call may be begun: a rank that is behind may be waiting for a message from beyond it.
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
    /// Send [`Instruction::Drain`]. A drain that is `bound_to_end` must not be given up: it has completed synchronous
    /// sends that nothing has matched, and only its end tells their senders so.
    Drain {
        bound_to_end: bool,
    },
    /// Send this, wait that long, and send [`Instruction::Hold`].
    Run(Instruction, Duration),
    Refuse(String),
}

/// Begins with the tally that answers an [`Instruction::Hold`].
#[derive(Default)]
pub struct Settler {
    earlier: Option<Tally>,
    /// How many tallies in a row have been the same.
    repeats: u32,
    runs: u32,
    is_bound: bool,
}

impl Settler {
    pub fn next(&mut self, tally: &Tally) -> Next {
        if let Some(refusal) = &tally.refusal {
            return Next::Refuse(refusal.clone());
        }
        let is_stuck = self.earlier.as_ref().is_some_and(|earlier| earlier.teams == tally.teams);
        self.repeats = if self.earlier.as_ref() == Some(tally) { self.repeats + 1 } else { 0 };
        self.earlier = Some(tally.clone());
        if tally.obstacle.is_none() && tally.teams.values().all(|team| team.is_settled()) {
            if tally.is_drained() {
                return Next::Settled;
            }
            if tally.occupied == 0 || tally.synchronous == 0 && self.repeats < FRUITLESS_DRAINS {
                self.is_bound |= tally.synchronous > 0;
                return Next::Drain { bound_to_end: self.is_bound };
            }
        }
        let target = |team: &crate::Standing| if team.seen < team.size { u64::MAX } else { team.entered };
        let targets = tally.teams.iter().map(|(id, team)| (*id, target(team))).collect();
        self.runs += 1;
        Next::Run(Instruction::Run(targets, is_stuck), (SLICES[0] * (1 << (self.runs - 1).min(16))).min(SLICES[1]))
    }
}
