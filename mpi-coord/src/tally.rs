//! What some ranks have to say about whether they can be saved.

use crate::{Merge, Progress};
use minicbor::{Decode, Encode};
use std::collections::BTreeMap;

/// Names a team on all its members. A team is whatever has collective calls of its own: a communicator, a window, a
/// file or a persistent collective.
pub type TeamId = u64;

/// How far the members of a team have come through its collective calls.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Standing {
    #[n(0)]
    pub size: u32,
    /// How many members have reported. The rest have yet to make the team, or have freed it.
    #[n(1)]
    pub seen: u32,
    /// The fewest calls that a member has finished, and that member's rank in the world.
    #[n(2)]
    pub slowest: (u64, u32),
    /// The most calls that a member cannot take back.
    #[n(3)]
    pub committed: u64,
    /// The most that a member has entered.
    #[n(4)]
    pub entered: u64,
}

impl Standing {
    pub fn of(progress: &Progress, size: u32, rank: u32) -> Self {
        let Progress { done, committed, entered, .. } = *progress;
        Self { size, seen: 1, slowest: (done, rank), committed, entered }
    }

    pub fn is_settled(&self) -> bool {
        self.seen == self.size && self.slowest.0 == self.committed
    }

    /// Whether no rank outside the reporting ones need hear of the team.
    fn is_at_rest(&self) -> bool {
        self.is_settled() && self.entered == self.committed
    }
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Tally {
    #[n(0)]
    pub teams: BTreeMap<TeamId, Standing>,
    /// Messages between ranks. When these are equal over the whole job, no channel holds any.
    #[n(1)]
    pub sent: u64,
    #[n(2)]
    pub received: u64,
    /// Other work that a drain will finish, such as non-blocking collectives.
    #[n(3)]
    pub unfinished: u64,
    /// Synchronous sends that have not been matched.
    #[n(4)]
    pub synchronous: u64,
    /// Ranks that cannot drain, since they wait inside a collective.
    #[n(5)]
    pub occupied: u64,
    /// What some rank must get past first.
    #[n(6)]
    pub obstacle: Option<String>,
    /// What some rank has done that cannot be saved.
    #[n(7)]
    pub refusal: Option<String>,
}

impl Tally {
    pub fn add_team(&mut self, id: TeamId, other: Standing) {
        let merged = self.teams.remove(&id).map_or(other, |own| Standing {
            size: own.size,
            seen: own.seen + other.seen,
            slowest: own.slowest.min(other.slowest),
            committed: own.committed.max(other.committed),
            entered: own.entered.max(other.entered),
        });
        if !merged.is_at_rest() {
            self.teams.insert(id, merged);
        }
    }

    pub fn is_drained(&self) -> bool {
        self.sent == self.received && self.unfinished == 0 && self.synchronous == 0
    }

    /// What a checkpoint would have to wait for.
    pub fn awaited(&self) -> Option<String> {
        let team = self.teams.values().find(|team| !team.is_settled()).map(|team| match team.seen == team.size {
            true => format!("rank {} has yet to finish a collective call that others have begun", team.slowest.1),
            false => format!("rank {} still has a communicator, window or file that others do not", team.slowest.1),
        });
        let waiting = self.teams.values().find(|team| team.entered > team.committed && self.occupied > 0);
        let messages = (!self.is_drained()).then(|| match waiting {
            Some(team) => format!("messages are under way, and ranks wait in a collective for rank {}", team.slowest.1),
            None => "messages are under way".into(),
        });
        self.obstacle.clone().or(team).or(messages)
    }
}

impl Merge for Tally {
    fn merge(&mut self, other: Self) {
        other.teams.into_iter().for_each(|(id, team)| self.add_team(id, team));
        self.sent += other.sent;
        self.received += other.received;
        self.unfinished += other.unfinished;
        self.synchronous += other.synchronous;
        self.occupied += other.occupied;
        self.obstacle = self.obstacle.take().or(other.obstacle);
        self.refusal = self.refusal.take().or(other.refusal);
    }
}
