//! `--interval auto` against the best fixed interval. `--nocapture` prints the tables of docs/planning.md.

use ckpt_policy::plan::{Law, efficiency, plan};
use ckpt_policy::{Interval, LOCAL_FLOOR, SHARED_FLOOR};
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::time::Duration;

const COSTS: [u64; 4] = [1, 30, 300, 1800];
const HOURS: [u64; 4] = [1, 6, 72, 720];
const SHAPES: [f64; 5] = [0.5, 0.7, 1.0, 1.2, 1.5];
/// The gap is measured from a job's start until it has met so many failures. The last must be within 1%.
const LIVES: [usize; 3] = [10, 100, 1000];
const JOBS: usize = 6;

type Belief = (std::ops::Range<usize>, Law);

fn draw(law: Law, random: &mut StdRng) -> Duration {
    let unit = (-(1.0 - random.random::<f64>()).ln()).powf(1.0 / law.shape());
    law.mtbf().mul_f64(unit / libm::tgamma(1.0 + 1.0 / law.shape()))
}

/// By trying them all, so that it owes nothing to `plan`.
fn best_fixed(cost: Duration, law: Law, floor: Duration) -> f64 {
    (0..900).map(|step| efficiency(floor.mul_f64(1.01_f64.powi(step)), cost, law)).fold(0.0, f64::max)
}

/// The spells of a job, and what it believes during them. It learns less often than a real one, to save time.
fn job(truth: Law, random: &mut StdRng) -> (Vec<(Duration, bool)>, Vec<Belief>) {
    let spells: Vec<_> = (0..LIVES[2]).map(|_| (draw(truth, random), true)).collect();
    let (mut beliefs, mut met) = (Vec::new(), 0);
    while let Some(life) = LIVES.into_iter().find(|life| met < *life) {
        let next = (met + 1 + met / 5).min(life);
        beliefs.push((met..next, Law::of_job(&spells[..met], Law::default())));
        met = next;
    }
    (spells, beliefs)
}

/// The gaps over each of `LIVES`, for each cost and floor.
///
/// A spell is credited with the work that its interval keeps on average under the true law. That has the same mean as
/// counting its checkpoints, without the noise, which would take millions of spells to fall well below 1%.
fn gaps(truth: Law, random: &mut StdRng) -> Vec<(u64, [f64; 3])> {
    let jobs: Vec<_> = (0..JOBS).map(|_| job(truth, random)).collect();
    let cases = COSTS.into_iter().flat_map(|cost| [LOCAL_FLOOR, SHARED_FLOOR].map(|floor| (cost, floor)));
    let gaps = cases.map(|(seconds, floor)| {
        let (cost, mut kept) = (Duration::from_secs(seconds), [0.0; 3]);
        let best = best_fixed(cost, truth, floor);
        for (spells, beliefs) in &jobs {
            let first = Interval::Auto.next_with(None, Law::default(), floor, random).unwrap();
            // Each spell pays for an early checkpoint, until one is long enough to measure the cost.
            let measured = 1 + spells.iter().position(|(time, _)| *time > first + cost).unwrap();
            for (span, law) in beliefs {
                let interval = Interval::Auto.next_with(Some(cost), *law, floor, random).unwrap();
                assert!(interval >= floor);
                let early = span.clone().filter(|spell| *spell < measured).count() as f64;
                let credit = efficiency(interval, cost, truth);
                let lost = early * (cost.div_duration_f64(truth.mtbf()) * best).min(credit);
                let lives = kept.iter_mut().zip(LIVES).filter(|(_, life)| span.end <= *life);
                lives.for_each(|(kept, life)| *kept += (credit * span.len() as f64 - lost) / (life * JOBS) as f64);
            }
        }
        (seconds, kept.map(|kept| 100.0 * (1.0 - kept / best)))
    });
    gaps.collect()
}

#[test]
fn auto_comes_within_one_percent_of_the_best_fixed_interval() {
    let mut random = StdRng::seed_from_u64(1);
    let mut results = Vec::new();
    for (hours, shape) in HOURS.into_iter().flat_map(|hours| SHAPES.map(|shape| (hours, shape))) {
        let truth = Law::weibull(Duration::from_secs(hours * 3600), shape);
        results.extend(gaps(truth, &mut random).into_iter().map(|(cost, gaps)| (hours, shape, cost, gaps)));
    }
    for (at, life) in LIVES.into_iter().enumerate() {
        println!("Worst gap over the first {life} failures, for costs of {COSTS:?} s");
        for hours in HOURS {
            let of = |cost| results.iter().filter(move |result| (result.0, result.2) == (hours, cost));
            let worst = COSTS.map(|cost| format!("{:.2}%", of(cost).map(|result| result.3[at]).fold(0.0, f64::max)));
            println!("| {hours} h | {} |", worst.join(" | "));
        }
    }
    for (hours, shape, cost, [.., gap]) in results {
        assert!(gap < 1.0, "{gap:.2}% with an MTBF of {hours} h, shape {shape} and a cost of {cost} s");
    }
}

#[test]
fn efficiency_is_what_counting_checkpoints_gives() {
    let mut random = StdRng::seed_from_u64(2);
    for shape in SHAPES {
        let law = Law::weibull(Duration::from_secs(3600), shape);
        let spells: Vec<_> = (0..100_000).map(|_| draw(law, &mut random).as_secs_f64()).collect();
        for (interval, cost) in [(60, 1), (600, 30), (2500, 1800)] {
            let kept: f64 =
                spells.iter().map(|spell| (spell / (interval + cost) as f64).floor() * interval as f64).sum();
            let expected = efficiency(Duration::from_secs(interval), Duration::from_secs(cost), law);
            assert!((kept / spells.iter().sum::<f64>() - expected).abs() < 0.004, "{shape}, {interval} s, {cost} s");
        }
    }
}

#[test]
fn no_fixed_interval_beats_the_plan() {
    for shape in [0.25, 0.5, 1.0, 1.5, 3.0] {
        for (cost, hours) in COSTS.into_iter().flat_map(|cost| HOURS.map(|hours| (cost, hours))) {
            let (cost, law) = (Duration::from_secs(cost), Law::weibull(Duration::from_secs(hours * 3600), shape));
            let best = best_fixed(cost, law, Duration::from_secs(30));
            assert!(plan(cost, law).efficiency > best * 0.9999, "{cost:?}, {law:?}");
        }
    }
}

#[test]
fn a_shape_is_fitted_only_when_the_spells_show_it_and_censoring_does_not_bias_it() {
    let mut random = StdRng::seed_from_u64(3);
    let (mtbf, limit) = (Duration::from_secs(36_000), Duration::from_secs(20_000));
    let mut fit = |shape, count| {
        let times = (0..count).map(|_| draw(Law::weibull(mtbf, shape), &mut random));
        Law::of_job(&times.map(|time| (time.min(limit), time < limit)).collect::<Vec<_>>(), Law::default())
    };
    for shape in [0.6, 1.0, 1.5] {
        let law = fit(shape, 10_000);
        assert!(
            (law.shape() / shape - 1.0).abs() < 0.05 && (law.mtbf().div_duration_f64(mtbf) - 1.0).abs() < 0.1,
            "{law:?}"
        );
    }
    assert!((0..200).filter(|_| fit(1.0, 50).shape() != 1.0).count() <= 8);
}
