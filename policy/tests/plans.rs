//! The interval for a law, and the law that a job learns.

use ckpt_policy::plan::{Law, efficiency, plan};
use ckpt_policy::{Interval, SHARED_FLOOR};
use std::time::{Duration, Instant};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn an_exponential_law_gets_dalys_interval() {
    let plan = plan(Duration::from_secs(60), Law::default());
    assert_eq!((plan.interval.as_secs(), (plan.efficiency * 1000.0).round()), (3180, 963.0));
}

#[test]
fn a_checkpoint_dearer_than_two_failures_is_tried_once_in_each() {
    assert_eq!(plan(3 * HOUR, Law::exponential(HOUR)).interval, HOUR);
}

#[test]
fn extreme_values_give_a_usable_plan() {
    let times = [Duration::ZERO, Duration::from_nanos(1), HOUR, 1_000_000 * HOUR, Duration::MAX];
    for (cost, mtbf) in times.into_iter().flat_map(|cost| times.map(|mtbf| (cost, mtbf))) {
        for law in [f64::NAN, 0.0, 0.5, 1.0, 1.5, f64::INFINITY].map(|shape| Law::weibull(mtbf, shape)) {
            let plan = plan(cost, law);
            assert!(!plan.interval.is_zero() && (0.0..=1.0).contains(&plan.efficiency), "{cost:?}, {law:?}: {plan:?}");
            assert!(times.iter().all(|interval| (0.0..=1.0).contains(&efficiency(*interval, cost, law))));
            let learnt = Law::of_job(&[(cost, true); 20], law);
            assert!(
                Instant::now().checked_add(Interval::Auto.next(Some(cost), learnt, SHARED_FLOOR).unwrap()).is_some()
            );
        }
    }
    assert!(plan(Duration::ZERO, Law::default()).efficiency > 0.999);
}

#[test]
fn few_failures_pull_gently_and_many_dominate() {
    let hours = |spells: &[(Duration, bool)]| Law::of_job(spells, Law::default()).mtbf().div_duration_f64(HOUR);
    assert_eq!(hours(&[]), 24.0);
    assert!((24.0..24.1).contains(&hours(&[(HOUR / 30, false)])));
    assert!((8.0..12.0).contains(&hours(&[(HOUR, true)])));
    assert!(
        (0.95..1.1).contains(&hours(&[(HOUR / 10, true), (HOUR * 6 / 10, true), (HOUR * 23 / 10, true)].repeat(30)))
    );
    assert!((200.0..720.0).contains(&hours(&[(720 * HOUR, false)])));
}
