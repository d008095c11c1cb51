//! Ranks, their library and their control tree on one clock, and the ground truth about them.

use crate::clock::{Clock, Event, Time};
use crate::library::Library;
use crate::program::Program;
use crate::rank::{Rank, World};
use crate::tree::{Delivery, Report, Tree};
use ckpt_mpi_coord::Instruction;
use std::collections::BTreeMap;

/// Laps for a program whose end must not help a checkpoint to settle.
pub const ENDLESS: usize = usize::MAX;

pub struct Job<'a> {
    pub world: World<'a>,
    pub ranks: Vec<Rank>,
    pub tree: Tree,
    per_node: usize,
    wave: u64,
    /// The latest wave that all have answered.
    report: Option<(u64, Report)>,
}

impl<'a> Job<'a> {
    pub fn new(program: &'a Program, laps: usize, per_node: usize, seed: u64) -> Self {
        let count = program.steps.len();
        let (clock, library, receives) = (Clock::new(seed), Library::new(count), vec![Vec::new(); count]);
        let mut world = World { program, laps, clock, library, receives };
        let mut ranks: Vec<Rank> = (0..count).map(Rank::new).collect();
        for (team, members) in program.teams[..program.lasting].iter().enumerate() {
            members.iter().for_each(|rank| ranks[*rank].join(team, 0));
        }
        ranks.iter_mut().for_each(|rank| rank.advance(&mut world));
        Self { world, ranks, tree: Tree::new(count, per_node), per_node, wave: 0, report: None }
    }

    pub fn now(&self) -> Time {
        self.world.clock.now
    }

    /// Says whether anything has happened by the deadline.
    fn step(&mut self, deadline: Time) -> bool {
        let Self { world, ranks, tree, .. } = self;
        let Some(event) = world.clock.next_until(deadline) else { return false };
        let rank = match event {
            Event::Computed(rank) => (ranks[rank].computed(), rank).1,
            Event::Arrived(rank, message) => (world.library.arrive(&mut world.clock, rank, message), rank).1,
            Event::Completed(rank, handle, result) => (world.library.complete(rank, handle, result), rank).1,
            Event::Control(packet) => match tree.receive(&mut world.clock, *packet) {
                Some(Delivery::ToShim(rank, wave, instruction, hops)) => {
                    if let Some(tally) = ranks[rank].follow(world, &instruction) {
                        tree.answer(&mut world.clock, rank, wave, tally, hops);
                    }
                    rank
                }
                Some(Delivery::ToRoot(wave, report)) => return (self.report = Some((wave, report)), true).1,
                None => return true,
            },
        };
        ranks[rank].advance(world);
        true
    }

    pub fn run_for(&mut self, time: Time) {
        let deadline = self.now() + time;
        while self.step(deadline) {}
        self.world.clock.now = deadline;
    }

    /// The ranks' results, or nothing if they are deadlocked.
    pub fn finish(&mut self) -> Option<Vec<u64>> {
        while self.step(Time::MAX) {}
        self.ranks.iter().map(|rank| rank.has_finished(&self.world).then_some(rank.result)).collect()
    }

    pub fn order(&mut self, instruction: Instruction) {
        self.wave += 1;
        if let Some(Delivery::ToRoot(wave, report)) = self.tree.order(&mut self.world.clock, self.wave, instruction) {
            self.report = Some((wave, report));
        }
    }

    /// The answer to the last order.
    pub fn answer_within(&mut self, patience: Time) -> Option<Report> {
        let deadline = self.now() + patience;
        loop {
            if let Some((_, report)) = self.report.take_if(|(wave, _)| *wave == self.wave) {
                return Some(report);
            }
            if !self.step(deadline) {
                self.world.clock.now = deadline;
                return None;
            }
        }
    }

    /// Judges by the state of the job itself, and by nothing that was reported.
    pub fn assert_consistent(&self) {
        let World { program, clock, library, .. } = &self.world;
        assert!(!library.holds_messages(clock), "a message is under way");
        let mut teams = BTreeMap::new();
        for rank in &self.ranks {
            assert!(!rank.has_result_in(library), "only the library knows the result of a request");
            assert!(!rank.has_obstacle(), "a rank is in an epoch, or in a call that it cannot repeat");
            for own in &rank.teams {
                let (passed, missing) = teams.entry(own.id).or_insert((own.passed, program.teams[own.team].len()));
                assert_eq!(*passed, own.passed, "a member has left a collective call that another has not");
                *missing -= 1;
            }
        }
        assert!(teams.values().all(|(_, missing)| *missing == 0), "a team lacks a member, and cannot be made again");
    }

    /// Goes on from what an image of this moment would hold.
    pub fn restart(&mut self) {
        self.world.clock.keep_only_computations();
        (self.world.library, self.tree) = (Library::new(self.ranks.len()), Tree::new(self.ranks.len(), self.per_node));
        self.ranks.iter_mut().for_each(|rank| rank.restart(&mut self.world));
        self.ranks.iter_mut().for_each(|rank| rank.advance(&mut self.world));
    }
}
