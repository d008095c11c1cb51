//! What the supervisors of one job tell each other. They all belong to one attempt, and so to one version of ckpt.

use crate::job::{Levels, StepId, Totals};
use crate::levels::Address;
use crate::levels::shelf::LocalFailure;
use crate::supervisor::{Held, Pulse};
use ckpt_core::arch::cpu::Level;
use ckpt_core::types::BytePath;
use ckpt_core::witness::Legacy;
use ckpt_mpi_coord::{Instruction, Merge, Tally};
use ckpt_storage::{CheckpointId, Trust};
use minicbor::{Decode, Encode};
use std::collections::BTreeSet;
use std::time::SystemTime;

/// How many notes of a restart are shown.
const NOTES: usize = 8;

/// All that a rank needs to find its job. It lies in a file that only the user can read.
#[derive(Clone, Encode, Decode)]
pub struct Ticket {
    #[n(0)]
    pub step: StepId,
    #[n(1)]
    pub secret: [u8; 32],
    /// Where the first supervisor runs, and the addresses and port at which it listens.
    #[n(2)]
    pub node: String,
    #[n(3)]
    pub addresses: Vec<String>,
    #[n(4)]
    pub port: u16,
    #[n(5)]
    pub job: Facts,
    /// The segment of the journal, once there is a checkpoint to go back to.
    #[n(6)]
    pub segment: Option<u64>,
    #[n(7)]
    pub resume: Option<Resumption>,
    /// The entry of `LD_PRELOAD` that has brought the rank here.
    #[n(8)]
    pub trap: BytePath,
    /// Where depots report.
    #[n(9)]
    pub depots: Address,
}

pub type Moves = Vec<(BytePath, BytePath)>;

#[derive(Clone, Encode, Decode)]
pub struct Facts {
    #[n(0)]
    pub dir: BytePath,
    #[n(1)]
    pub trust: Trust,
    #[n(2)]
    pub home: BytePath,
    #[n(3)]
    pub cpu_level: Option<Level>,
    /// What has moved since the job began, and when that was.
    #[n(4)]
    pub moves: Moves,
    #[n(5)]
    pub began: SystemTime,
    #[n(6)]
    pub attempt: u32,
    #[n(7)]
    pub levels: Levels,
    #[n(8)]
    pub spill: BytePath,
    /// Whether a node that is cut off ends its ranks, since they will be restarted elsewhere.
    #[n(9)]
    pub fences: bool,
    /// The outputs that a launcher outside the job forwards to no known file.
    #[n(10)]
    pub unplaced: Vec<i32>,
}

#[derive(Clone, Encode, Decode)]
pub struct Resumption {
    /// The segment that the checkpoint began.
    #[n(0)]
    pub segment: u64,
    #[n(1)]
    pub ranks: u32,
    /// The ranks that had ended by then, and their exit statuses.
    #[n(2)]
    pub ended: Vec<(u32, u8)>,
    /// What has moved since then.
    #[n(3)]
    pub moves: Moves,
    #[n(4)]
    pub died: Option<SystemTime>,
    /// The rank that is left stopped for a debugger.
    #[n(5)]
    pub debugs_rank: Option<u32>,
}

#[derive(Clone, Copy, Encode, Decode)]
pub struct Plan {
    #[n(0)]
    pub segment: u64,
    #[n(1)]
    pub stops: bool,
    #[n(2)]
    pub answers_sigterm: bool,
    /// Each node's leader sets this.
    #[n(3)]
    pub sharers: usize,
    #[n(4)]
    pub id: CheckpointId,
    /// Tells this try from every other.
    #[n(5)]
    pub nonce: u64,
    /// Whether the last try has failed at some node's local level.
    #[n(6)]
    pub avoids_local: bool,
    /// The step whose ranks have called for it, or 0 for the job's own processes.
    #[n(7)]
    pub callers: Option<StepId>,
}

/// In the order in which a checkpoint gives them, and then a restart.
#[derive(Clone, Encode, Decode)]
pub enum Order {
    #[n(0)]
    Prepare(#[n(0)] Plan),
    /// For the MPI libraries.
    #[n(1)]
    Settle(#[n(0)] Instruction),
    /// The report has the inputs that another rank may have written.
    #[n(2)]
    Freeze,
    /// The report has those of these that have been written.
    #[n(3)]
    Claim(#[n(0)] BTreeSet<BytePath>),
    /// These are no inputs.
    #[n(4)]
    Copy(#[n(0)] BTreeSet<BytePath>),
    #[n(5)]
    Store,
    #[n(6)]
    Stop,
    /// The checkpoint is off. If some have begun its segment, all do.
    #[n(7)]
    Abandon(#[n(0)] Option<u64>),
    #[n(9)]
    RollBack,
    #[n(10)]
    Rebuild,
    #[n(11)]
    Go,
    /// The report has the memory that the ranks hold.
    #[n(12)]
    Weigh,
    /// No checkpoint comes of a signal that ranks hold back.
    #[n(13)]
    Release,
    #[n(14)]
    Pulse,
    /// The job has failed.
    #[n(15)]
    End,
    /// For the ranks of this step that have called for a checkpoint: whether it has been taken.
    #[n(16)]
    Answer(#[n(0)] StepId, #[n(1)] bool),
}

impl Order {
    pub fn is_answered(&self) -> bool {
        match self {
            Self::Settle(instruction) => instruction.is_answered(),
            Self::Abandon(_) | Self::Go | Self::Release | Self::Answer(..) => false,
            _ => true,
        }
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Failure {
    #[n(0)]
    pub text: String,
    #[n(1)]
    kind: Kind,
}

/// In the order in which they give way to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
enum Kind {
    #[n(0)]
    Plain,
    /// The checkpoint is at fault.
    #[n(1)]
    Damage,
    #[n(2)]
    Local,
    /// It should pass.
    #[n(3)]
    Busy,
    #[n(4)]
    Held,
}

impl From<&anyhow::Error> for Failure {
    fn from(error: &anyhow::Error) -> Self {
        let kind = match () {
            () if error.is::<ckpt_core::types::Busy>() => Kind::Busy,
            () if error.is::<Held>() => Kind::Held,
            () if error.is::<LocalFailure>() => Kind::Local,
            () if ckpt_restart::is_damage(error) => Kind::Damage,
            () => Kind::Plain,
        };
        Self { text: format!("{error:#}"), kind }
    }
}

impl Failure {
    pub fn of(rank: u32, error: &anyhow::Error) -> Self {
        Self { text: format!("rank {rank}: {error:#}"), ..error.into() }
    }

    pub fn plain(text: String) -> Self {
        Self { text, kind: Kind::Plain }
    }

    pub fn into_error(self) -> anyhow::Error {
        match self.kind {
            Kind::Busy => ckpt_core::types::Busy(self.text).into(),
            Kind::Held => Held(self.text).into(),
            Kind::Local => LocalFailure(self.text).into(),
            Kind::Damage => ckpt_restart::Damaged(self.text).into(),
            Kind::Plain => anyhow::anyhow!(self.text),
        }
    }
}

#[derive(Default, Encode, Decode)]
pub struct Report {
    /// How many it speaks for.
    #[n(0)]
    pub ranks: u32,
    #[n(1)]
    pub tally: Tally,
    #[n(2)]
    pub failure: Option<Failure>,
    #[n(3)]
    pub paths: BTreeSet<BytePath>,
    #[n(4)]
    pub totals: Totals,
    #[n(5)]
    pub notes: BTreeSet<String>,
    /// What no two ranks may have in common. Each node's are compared by its leader.
    #[n(6)]
    pub private: BTreeSet<String>,
    #[n(7)]
    pub pulse: Pulse,
}

impl Merge for Report {
    fn merge(&mut self, other: Self) {
        self.ranks += other.ranks;
        self.tally.merge(other.tally);
        let common = other.private.intersection(&self.private).next();
        let common =
            common.map(|name| Failure::plain(format!("ranks share {name} outside MPI, which cannot be saved")));
        self.private.extend(other.private);
        self.failure =
            [self.failure.take(), other.failure, common].into_iter().flatten().min_by_key(|failure| failure.kind);
        self.paths.extend(other.paths);
        self.totals.add(other.totals);
        self.pulse.merge(other.pulse);
        self.notes.extend(other.notes.into_iter().take(NOTES.saturating_sub(self.notes.len())));
    }
}

/// What a rank says unasked, a few times in its life.
#[derive(Encode, Decode)]
pub enum News {
    /// There are `ranks`. One that is restored has loaded its part, and found these inputs changed.
    #[n(0)]
    Joined {
        #[n(0)]
        ranks: u32,
        #[n(1)]
        changed: Vec<BytePath>,
        #[n(2)]
        is_far: bool,
        #[n(3)]
        node: String,
    },
    #[n(1)]
    Running(#[n(0)] Place),
    #[n(2)]
    Ended(#[n(0)] u32, #[n(1)] u8, #[n(2)] Legacy),
    /// The job cannot go on.
    #[n(3)]
    Failed(#[n(0)] Failure),
    /// No checkpoint can be restarted any more.
    #[n(4)]
    Unprotected(#[n(0)] String),
    /// It has had a signal that may announce the end of the scheduler's job.
    #[n(5)]
    Signalled,
    /// With its exit status, and whether the other ranks cannot end well without it.
    #[n(6)]
    Died(#[n(0)] ckpt_policy::recovery::Failure, #[n(1)] u8, #[n(2)] bool),
    /// A node has fallen silent, or answers again.
    #[n(7)]
    Silent(#[n(0)] String, #[n(1)] bool),
    /// It waits in `ckpt_checkpoint`; with whether for the other ranks too.
    #[n(8)]
    Called(#[n(0)] bool),
    /// It ends without leaving in order, with this status, through its own fault or not.
    #[n(9)]
    Lost(#[n(0)] u8),
}

#[derive(Clone, Encode, Decode, serde::Serialize, serde::Deserialize)]
pub struct Place {
    #[n(0)]
    pub host: String,
    #[n(1)]
    pub pid: i32,
    #[n(2)]
    pub rank: u32,
}

#[derive(Encode, Decode)]
#[allow(clippy::large_enum_variant, reason = "each is sent or handled at once")]
pub enum Up {
    #[n(0)]
    Report(#[n(0)] u64, #[n(1)] Report),
    #[n(1)]
    News(#[n(0)] StepId, #[n(1)] News),
    /// These two go only to the parent. A rank begins with its step, number and node, and a leader repeats them every
    /// second.
    #[n(2)]
    Beat(#[n(0)] StepId, #[n(1)] u32, #[n(2)] String),
    #[n(3)]
    Farewell,
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use ckpt_policy::recovery::{self, Symptom};

    pub fn plan() -> Plan {
        let (id, callers) = (CheckpointId(1), Some(2));
        Plan { segment: 3, stops: true, answers_sigterm: false, sharers: 4, id, nonce: 5, avoids_local: false, callers }
    }

    #[test]
    fn orders_reports_and_tickets_survive_any_bytes() {
        let (path, text) = (|| BytePath::from("/some/file"), || String::from("text"));
        let orders = [
            Order::Prepare(plan()),
            Order::Settle(Instruction::Run(vec![(1, 2)], true)),
            Order::Claim([path()].into()),
            Order::Abandon(Some(1)),
            Order::Answer(1, true),
        ];
        ckpt_fuzz::decode("order to a rank", 4000, &orders);

        let report = Report { failure: Some(Failure::plain(text())), paths: [path()].into(), ..Report::default() };
        let news = [
            News::Joined { ranks: 2, changed: vec![path()], is_far: true, node: text() },
            News::Running(Place { host: text(), pid: 1, rank: 2 }),
            News::Ended(1, 2, Legacy::default()),
            News::Died(recovery::Failure::new(Symptom::Exit(1), text()), 1, true),
        ];
        let ups = news.into_iter().map(|news| Up::News(1, news)).chain([Up::Report(1, report), Up::Beat(1, 2, text())]);
        ckpt_fuzz::decode("report from a rank", 4000, &ups.collect::<Vec<_>>());

        let (moves, began) = (vec![(path(), path())], SystemTime::UNIX_EPOCH);
        let resume = Resumption {
            segment: 1,
            ranks: 2,
            ended: vec![(0, 1)],
            moves: moves.clone(),
            died: Some(began),
            debugs_rank: None,
        };
        let (trust, levels) = Default::default();
        let job = Facts {
            unplaced: Vec::new(),
            dir: path(),
            trust,
            home: path(),
            cpu_level: None,
            moves,
            began,
            attempt: 1,
            levels,
            spill: path(),
            fences: true,
        };
        let (secret, depots) = ([7; 32], Address { hosts: vec![text()], port: 1, secret: [8; 32] });
        let ticket = Ticket {
            step: 1,
            secret,
            node: text(),
            addresses: vec![text()],
            port: 2,
            job,
            segment: Some(1),
            resume: Some(resume),
            trap: path(),
            depots,
        };
        ckpt_fuzz::decode("ticket", 4000, &[ticket]);
    }
}
