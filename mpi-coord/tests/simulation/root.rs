//! One attempt at a checkpoint, after `conductor.rs`, and the mishaps that can befall it.

use crate::clock::{SECOND, Time};
use crate::job::Job;
use ckpt_mpi_coord::{Instruction, Next, Settler, Tally};
use rand::Rng;

const TRY: Time = SECOND;
const ANSWER: Time = 30 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    /// The root gives up, as soon as no drain is unanswered or bound to end.
    GiveUp,
    /// The same at once, which the protocol forbids.
    Desert,
    /// A link carries nothing for longer than the root waits, so its reports come late.
    Silence,
    /// A rank's supervisor dies, and with it the relay for those below.
    Loss,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The ranks are still, and may be saved.
    Settled,
    /// The ranks have been told to resume.
    GivenUp,
    RanksGone,
}

pub struct Attempt<'a, 'b> {
    job: &'a mut Job<'b>,
    /// It strikes as the wave of this number begins.
    mishap: Option<(u64, Mishap)>,
    pub has_struck: bool,
    is_bound: bool,
    pub waves: u64,
    /// The messages that had to follow one another. An order that has no answer travels just ahead of the next.
    pub hops: u64,
}

impl<'a, 'b> Attempt<'a, 'b> {
    pub fn new(job: &'a mut Job<'b>, mishap: Option<(u64, Mishap)>) -> Self {
        Self { job, mishap, has_struck: false, is_bound: false, waves: 0, hops: 0 }
    }

    pub fn run(&mut self) -> Outcome {
        let outcome = self.try_to_settle().err().unwrap_or(Outcome::Settled);
        match outcome {
            Outcome::Settled => self.job.assert_consistent(),
            _ => self.job.order(Instruction::Resume),
        }
        outcome
    }

    fn try_to_settle(&mut self) -> Result<(), Outcome> {
        let (mut settler, began) = (Settler::default(), self.job.now());
        let mut tally = self.instruct(Instruction::Hold)?;
        loop {
            let elapsed = self.job.now() - began;
            tally = match settler.next(&tally) {
                Next::Refuse(refusal) => unreachable!("{refusal}"),
                Next::Settled => {
                    return self.instruct(Instruction::Still)?.obstacle.map_or(Ok(()), |_| Err(Outcome::GivenUp));
                }
                Next::Drain { bound_to_end } if bound_to_end || elapsed < ANSWER => {
                    assert!(elapsed < 3 * ANSWER, "a drain that is bound to end does not");
                    self.is_bound = bound_to_end;
                    self.instruct(Instruction::Drain)?
                }
                Next::Drain { .. } => return Err(Outcome::GivenUp),
                Next::Run(..) if elapsed > TRY => return Err(Outcome::GivenUp),
                Next::Run(instruction, slice) => {
                    self.order(instruction)?;
                    self.job.run_for(slice.as_micros() as Time);
                    self.instruct(Instruction::Hold)?
                }
            }
        }
    }

    fn order(&mut self, instruction: Instruction) -> Result<(), Outcome> {
        let is_bound = self.is_bound && instruction != Instruction::Still;
        let is_due =
            |(wave, mishap): &mut (u64, Mishap)| *wave <= self.waves && !(*mishap == Mishap::GiveUp && is_bound);
        let mishap = self.mishap.take_if(is_due).map(|(_, mishap)| mishap);
        (self.waves, self.has_struck) = (self.waves + 1, self.has_struck || mishap.is_some());
        let (ranks, clock) = (self.job.ranks.len(), &mut self.job.world.clock);
        match mishap {
            Some(Mishap::Silence) => {
                let until = clock.now + ANSWER + clock.random.random_range(1..2000);
                self.job.tree.stall(clock.random.random_range(0..2 * ranks), clock.random.random_range(0..2), until);
            }
            Some(Mishap::Loss) => {
                let rank = clock.random.random_range(0..ranks);
                self.job.tree.lose(clock, rank);
            }
            _ => {}
        }
        let is_drain = instruction == Instruction::Drain;
        self.job.order(instruction);
        if is_drain && mishap == Some(Mishap::GiveUp) {
            self.job.answer_within(ANSWER);
        }
        if let Some(Mishap::GiveUp | Mishap::Desert) = mishap {
            let time = self.job.world.clock.random.random_range(0..300);
            self.job.run_for(time);
            return Err(Outcome::GivenUp);
        }
        Ok(())
    }

    fn instruct(&mut self, instruction: Instruction) -> Result<Tally, Outcome> {
        self.order(instruction)?;
        let Some(report) = self.job.answer_within(ANSWER) else {
            return Ok(Tally { obstacle: Some("a rank does not answer".into()), ..Tally::default() });
        };
        self.hops += report.hops;
        if report.ranks < self.job.ranks.len() { Err(Outcome::RanksGone) } else { Ok(report.tally) }
    }
}
