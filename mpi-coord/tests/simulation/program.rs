//! The programs that ranks run.
//!
//! Each is one sequence of steps for the whole job, of which every rank takes its own. A step waits only for earlier
//! ones, so no program deadlocks, even if every blocking collective synchronises.

use crate::clock::{MILLISECOND, Time};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use std::collections::VecDeque;

pub type RankId = usize;

pub const WORLD: usize = 0;

/// Whom a member of a collective call waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// For all members.
    Peer,
    /// For nobody, like the root of a broadcast or a leaf of a reduction.
    Source,
    /// For the one source.
    Listener,
}

/// Teams are known by their places in [`Program::teams`].
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// For between half of this time and all of it.
    Compute(Time),
    /// The same, in a call that keeps the gate.
    Dwell(Time),
    Collective {
        team: usize,
        role: Role,
        can_repeat: bool,
    },
    /// Takes up the team that the collective call before it has made.
    Join(usize),
    Free(usize),
    /// A non-blocking collective. It and the next two start a request.
    Start(usize),
    Send {
        to: RankId,
        is_synchronous: bool,
    },
    Receive(RankId),
    /// For the request of the step at this place.
    Wait(usize),
    OpenEpoch,
    CloseEpoch,
}

pub struct Program {
    /// The members of each.
    pub teams: Vec<Vec<RankId>>,
    /// So many teams are there from the start. The others are made and freed in each lap.
    pub lasting: usize,
    /// One lap of each rank.
    pub steps: Vec<Vec<Step>>,
    /// Whether the library can be called while a thread waits in it.
    pub is_concurrent: bool,
}

impl Program {
    pub fn new(ranks: usize) -> Self {
        Self { teams: vec![(0..ranks).collect()], lasting: 1, steps: vec![Vec::new(); ranks], is_concurrent: false }
    }

    /// Gives the step's place.
    pub fn push(&mut self, rank: RankId, step: Step) -> usize {
        self.steps[rank].push(step);
        self.steps[rank].len() - 1
    }

    /// `part` gives each member's role, and whether it can repeat the call.
    pub fn collective(&mut self, team: usize, part: impl Fn(RankId) -> (Role, bool)) {
        for rank in &self.teams[team] {
            let (role, can_repeat) = part(*rank);
            self.steps[*rank].push(Step::Collective { team, role, can_repeat });
        }
    }

    /// A solver on a periodic grid: a halo exchange, a reduction in each row, a broadcast in each column, and a
    /// reduction in place over the world.
    pub fn grid(ranks: usize) -> Self {
        let width = (1..=ranks.isqrt()).rfind(|width| ranks.is_multiple_of(*width)).unwrap();
        let (mut program, height) = (Self::new(ranks), ranks / width);
        program.teams.extend((0..height).map(|row| (row * width..(row + 1) * width).collect()));
        program.teams.extend((0..width).map(|column| (column..ranks).step_by(width).collect()));
        program.lasting = program.teams.len();
        for rank in 0..ranks {
            let beside = |offset| rank / width * width + (rank + offset) % width;
            let peers = [beside(1), beside(width - 1), (rank + width) % ranks, (rank + ranks - width) % ranks];
            let steps = &mut program.steps[rank];
            steps.extend(peers.map(Step::Receive));
            steps.extend(peers.map(|to| Step::Send { to, is_synchronous: false }));
            steps.push(Step::Compute(2 * MILLISECOND));
            steps.extend((0..2 * peers.len()).map(Step::Wait));
        }
        (1..=height).for_each(|row| program.collective(row, |_| (Role::Peer, true)));
        for column in height + 1..program.lasting {
            program.collective(column, |rank| (if rank < width { Role::Source } else { Role::Listener }, true));
        }
        program.collective(WORLD, |_| (Role::Peer, false));
        program
    }

    /// No computation is longer than `longest`.
    pub fn random(seed: u64, longest: Time) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut program = Self::new(random.random_range(2..=12));
        program.is_concurrent = random.random_bool(0.2);
        let mut author = Author { program, random, longest, live: vec![WORLD], later: VecDeque::new() };
        (0..author.random.random_range(10..80)).for_each(|_| author.add_something());
        author.finish()
    }
}

/// The second half of something.
enum Later {
    Step(RankId, Step),
    /// The sender and the place of its send, and the receiver.
    Receive((RankId, usize), RankId),
    /// A team, and the places where its members have started a non-blocking collective, if they have.
    Start(usize, Vec<(RankId, Option<usize>)>),
}

struct Author {
    program: Program,
    random: SmallRng,
    longest: Time,
    live: Vec<usize>,
    later: VecDeque<Later>,
}

impl Author {
    fn add_something(&mut self) {
        let (ranks, team) = (self.program.steps.len(), *self.live.choose(&mut self.random).unwrap());
        let rank = self.random.random_range(0..ranks);
        match self.random.random_range(0..100) {
            0..20 => self.add_collective(team),
            20..25 => self.add_start(team),
            25..30 => self.add_team(team),
            30..32 if team != WORLD => self.free(team),
            32..48 => {
                let (to, is_synchronous) = ((rank + self.random.random_range(1..ranks)) % ranks, self.random.random());
                let place = self.program.push(rank, Step::Send { to, is_synchronous });
                self.later.push_back(Later::Receive((rank, place), to));
            }
            48..58 => _ = self.program.push(rank, Step::Compute(self.random.random_range(0..200))),
            58..61 => _ = self.program.push(rank, Step::Compute(self.random.random_range(0..self.longest))),
            61 => _ = self.program.push(rank, Step::Dwell(self.random.random_range(0..MILLISECOND))),
            62..64 => {
                self.program.push(rank, Step::OpenEpoch);
                self.later.push_back(Later::Step(rank, Step::CloseEpoch));
            }
            _ => self.catch_up(),
        }
    }

    fn add_collective(&mut self, team: usize) {
        self.start_everywhere(team);
        let root = *self.program.teams[team].choose(&mut self.random).unwrap();
        let roles = [[Role::Peer; 2], [Role::Source, Role::Listener], [Role::Peer, Role::Source]];
        let roles = *roles.choose(&mut self.random).unwrap();
        let repeats = *[[true; 2], [true; 2], [false, true], [false; 2]].choose(&mut self.random).unwrap();
        self.program.collective(team, |rank| (roles[usize::from(rank != root)], repeats[usize::from(rank != root)]));
    }

    fn add_start(&mut self, team: usize) {
        self.start_everywhere(team);
        let members = self.program.teams[team].clone().into_iter();
        let start = |rank| (rank, self.random.random_bool(0.5).then(|| self.program.push(rank, Step::Start(team))));
        self.later.push_back(Later::Start(team, members.map(start).collect()));
    }

    fn add_team(&mut self, parent: usize) {
        self.start_everywhere(parent);
        self.program.collective(parent, |_| (Role::Peer, true));
        let (team, mut members) = (self.program.teams.len(), self.program.teams[parent].clone());
        members.shuffle(&mut self.random);
        members.truncate(self.random.random_range(2..=members.len()));
        members.iter().for_each(|rank| _ = self.program.push(*rank, Step::Join(team)));
        self.program.teams.push(members);
        self.live.push(team);
    }

    fn free(&mut self, team: usize) {
        self.catch_up_fully();
        self.program.teams[team].clone().into_iter().for_each(|rank| _ = self.program.push(rank, Step::Free(team)));
        self.live.retain(|other| *other != team);
    }

    /// All members make a team's calls in one order.
    fn start_everywhere(&mut self, team: usize) {
        while self.later.iter().any(|later| matches!(later, Later::Start(other, _) if *other == team)) {
            self.catch_up();
        }
    }

    fn catch_up(&mut self) {
        let requests = match self.later.pop_front() {
            None => return,
            Some(Later::Step(rank, step)) => (self.program.push(rank, step), Vec::new()).1,
            Some(Later::Receive(send, rank)) => vec![send, (rank, self.program.push(rank, Step::Receive(send.0)))],
            Some(Later::Start(team, members)) => {
                let mut start = |rank| self.program.push(rank, Step::Start(team));
                members.into_iter().map(|(rank, place)| (rank, place.unwrap_or_else(|| start(rank)))).collect()
            }
        };
        for (rank, place) in requests {
            match self.random.random() {
                true => _ = self.program.push(rank, Step::Wait(place)),
                false => self.later.push_back(Later::Step(rank, Step::Wait(place))),
            }
        }
    }

    fn catch_up_fully(&mut self) {
        while !self.later.is_empty() {
            self.catch_up();
        }
    }

    /// The barrier keeps a rank that waits for nobody from getting laps ahead, as a library's finite buffers would.
    fn finish(mut self) -> Program {
        self.live.split_off(1).into_iter().for_each(|team| self.free(team));
        self.catch_up_fully();
        self.program.collective(WORLD, |_| (Role::Peer, true));
        self.program
    }
}
