//! Runs the protocol's own types in a simulated job, with random programs, delays and failures.
//!
//! Everything follows from a seed, which a failing test prints. `--nocapture` shows the figures.

mod clock;
mod job;
mod library;
mod program;
mod rank;
mod root;
mod tree;

use ckpt_mpi_coord::Instruction;
use clock::{MILLISECOND, SECOND, Time};
use job::{ENDLESS, Job};
use program::{Program, Role, Step, WORLD};
use rand::Rng;
use root::{Attempt, Mishap, Outcome};

const LAPS: usize = 6;
/// The longest computation of a program that calls MPI often.
const BRIEF: Time = 2 * MILLISECOND;

fn for_seeds<T>(count: u64, body: impl Fn(u64) -> T) -> Vec<T> {
    struct Named(u64);
    impl Drop for Named {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("the seed was {}", self.0);
            }
        }
    }
    (0..count).map(Named).map(|seed| body(seed.0)).collect()
}

/// With one rank to a node, leaders report to other leaders even in a small job.
fn start(program: &Program, laps: usize, seed: u64) -> Job<'_> {
    Job::new(program, laps, 1 + seed as usize % 4, seed)
}

fn run_a_while(job: &mut Job, longest: Time) {
    let time = job.world.clock.random.random_range(0..longest);
    job.run_for(time);
}

/// Makes several attempts in one run. Gives whether it has ended as an undisturbed run does, and the outcomes of the
/// attempts that `mishap` has struck, or of all if there is none.
fn disturb(seed: u64, mishap: Option<Mishap>) -> (bool, Vec<Outcome>) {
    let (program, mut outcomes) = (Program::random(seed, BRIEF), Vec::new());
    let expected = start(&program, LAPS, !seed).finish().expect("the program itself deadlocks");
    let mut job = start(&program, LAPS, seed);
    for _ in 0..4 {
        run_a_while(&mut job, BRIEF);
        let wave = job.world.clock.random.random_range(0..10);
        let mut attempt = Attempt::new(&mut job, mishap.map(|mishap| (wave, mishap)));
        let outcome = attempt.run();
        outcomes.extend((mishap.is_none() || attempt.has_struck).then_some(outcome));
        match outcome {
            Outcome::Settled if job.world.clock.random.random() => job.restart(),
            Outcome::Settled => job.order(Instruction::Resume),
            _ => {}
        }
    }
    (job.finish() == Some(expected), outcomes)
}

/// Gives how many attempts have had the `counted` outcome.
fn assert_harmless(mishap: Option<Mishap>, counted: Outcome) -> usize {
    let counts = for_seeds(2000, |seed| {
        let (is_unharmed, outcomes) = disturb(seed, mishap);
        assert!(is_unharmed, "the job has deadlocked, or has other results");
        outcomes.into_iter().filter(|outcome| *outcome == counted).count()
    });
    counts.into_iter().sum()
}

#[test]
fn checkpoints_and_restarts_change_no_result() {
    assert!(assert_harmless(None, Outcome::Settled) > 7900);
}

#[test]
fn an_attempt_can_be_given_up() {
    assert!(assert_harmless(Some(Mishap::GiveUp), Outcome::GivenUp) > 2000);
}

#[test]
fn silence_and_late_reports_do_no_harm() {
    assert!(assert_harmless(Some(Mishap::Silence), Outcome::GivenUp) > 2000);
}

/// This is why a root must heed `bound_to_end`, and it shows that the simulation notices harm.
#[test]
fn deserting_a_bound_drain_does_harm() {
    let is_harmed = |seed| !std::panic::catch_unwind(|| disturb(seed, Some(Mishap::Desert)).0).unwrap_or(false);
    assert!((0..500).any(is_harmed));
}

#[test]
fn a_job_that_has_lost_a_rank_is_never_saved() {
    let losses = for_seeds(2000, |seed| {
        let program = Program::random(seed, BRIEF);
        let mut job = start(&program, ENDLESS, seed);
        run_a_while(&mut job, 5 * BRIEF);
        let mut attempt = Attempt::new(&mut job, Some((seed / 4 % 10, Mishap::Loss)));
        let (outcome, is_lost) = (attempt.run(), attempt.has_struck);
        if is_lost {
            assert_ne!(outcome, Outcome::Settled);
            assert_eq!(Attempt::new(&mut job, None).run(), Outcome::RanksGone);
        }
        usize::from(is_lost)
    });
    assert!(losses.into_iter().sum::<usize>() > 1000);
}

/// The waves of an attempt at a random moment, or the largest number if it is given up.
fn waves_to_settle(program: &Program, seed: u64, within: Time) -> u64 {
    let mut job = start(program, ENDLESS, seed);
    run_a_while(&mut job, within);
    let mut attempt = Attempt::new(&mut job, None);
    if attempt.run() == Outcome::Settled { attempt.waves } else { u64::MAX }
}

#[test]
fn nearly_all_attempts_settle_in_few_waves() {
    for (longest, limit) in [(BRIEF, 20), (100 * MILLISECOND, 30)] {
        let mut waves = for_seeds(2000, |seed| waves_to_settle(&Program::random(seed, longest), seed, 5 * longest));
        waves.sort_unstable();
        let [median, most] = [50, 99].map(|percent| waves[waves.len() * percent / 100]);
        let failed = waves.iter().filter(|waves| **waves == u64::MAX).count();
        println!("computing up to {longest} µs: median {median} waves, 99% within {most}, {failed} given up");
        assert!(most <= limit);
    }
}

/// Rank 0 computes for `time` before each call, and the others wait for it.
fn lopsided(time: Time, can_repeat: bool) -> Program {
    let mut program = Program::new(4);
    program.push(0, Step::Compute(time));
    program.collective(WORLD, |_| (Role::Peer, can_repeat));
    program
}

#[test]
fn a_long_computation_delays_nothing_if_the_others_can_repeat_their_call() {
    let program = lopsided(3600 * SECOND, true);
    for_seeds(50, |seed| assert_eq!(waves_to_settle(&program, seed, 1000 * SECOND), 2));
}

#[test]
fn ranks_that_cannot_repeat_their_call_are_caught_as_they_leave_it() {
    let program = lopsided(600 * MILLISECOND, false);
    for_seeds(200, |seed| assert!(waves_to_settle(&program, seed, 2 * SECOND) <= 40));
}

/// Rank 0 has left a broadcast that rank 1 reaches only after `calls` collective calls with other ranks.
fn chain(calls: usize) -> Program {
    let mut program = Program::new(4);
    program.teams.extend([vec![1, 2, 3], vec![0, 1]]);
    program.lasting = program.teams.len();
    (0..calls).for_each(|_| program.collective(1, |_| (Role::Peer, true)));
    program.collective(2, |rank| (if rank == 0 { Role::Source } else { Role::Listener }, true));
    for (rank, step) in [(1, Step::Send { to: 0, is_synchronous: false }), (0, Step::Receive(1))] {
        let place = program.push(rank, step);
        program.push(rank, Step::Wait(place));
    }
    program
}

#[test]
fn waves_grow_logarithmically_with_the_calls_that_a_rank_is_behind() {
    for calls in [10, 100, 1000] {
        let (program, limit) = (chain(calls), 12 + 2 * u64::from(calls.ilog2()));
        for_seeds(50, |seed| assert!(waves_to_settle(&program, seed, 20 * MILLISECOND) <= limit, "{calls} calls"));
    }
}

#[test]
fn rounds_and_messages_grow_logarithmically() {
    const PER_NODE: usize = 64;
    println!("{:>8} {:>6} {:>6} {:>20}", "ranks", "waves", "hops", "messages of one rank");
    let rows = [(100, 20), (1000, 10), (10_000, 4), (100_000, 1)].map(|(ranks, seeds)| {
        let program = Program::grid(ranks);
        let runs = for_seeds(seeds, |seed| {
            let mut job = Job::new(&program, ENDLESS, PER_NODE, seed);
            // The first moment falls among the collective calls, and the others are spread over a lap.
            job.run_for(BRIEF + BRIEF * seed / seeds);
            let mut attempt = Attempt::new(&mut job, None);
            assert_eq!(attempt.run(), Outcome::Settled);
            [attempt.waves, attempt.hops, job.tree.busiest()]
        });
        let worst = [0, 1, 2].map(|column| runs.iter().map(|run| run[column]).max().unwrap());
        println!("{ranks:>8} {:>6} {:>6} {:>20}", worst[0], worst[1], worst[2]);
        (ranks, worst)
    });
    let (fewest, base) = rows[0];
    for (ranks, figures) in rows {
        for (figure, base) in figures.into_iter().zip(base) {
            assert!(figure * u64::from(fewest.ilog10()) <= base * u64::from(ranks.ilog10()), "at {ranks} ranks");
        }
    }
}
