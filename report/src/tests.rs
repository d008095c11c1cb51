use crate::axis::Axis;
use crate::course::Course;
use crate::words::span;
use crate::*;
use proptest::prelude::*;

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000 + seconds)
}

fn attempt(number: u32, began: u64, ended: u64, from: Option<u64>, position: u64) -> Attempt {
    let (began, ended, position) = (at(began), at(ended), Duration::from_secs(position));
    Attempt { number, began, ended, hosts: "n1".into(), from, position, outcome: "killed".into(), has_failed: true }
}

fn checkpoint(id: u64, attempt: u32, created: u64, position: u64) -> Checkpoint {
    let (created, position, pause) = (at(created), Duration::from_secs(position), Duration::from_millis(250));
    Checkpoint { id, attempt, created, position, memory_bytes: 1 << 30, stored_bytes: 1 << 20, pause, save: pause * 4 }
}

fn thrice_tried() -> Story {
    Story {
        attempts: vec![
            attempt(1, 0, 100, None, 0),
            attempt(2, 200, 300, Some(1), 60),
            attempt(3, 300, 400, Some(2), 130),
        ],
        checkpoints: vec![checkpoint(1, 1, 60, 60), checkpoint(2, 2, 280, 130)],
        ..Story::default()
    }
}

fn figures(story: &Story) -> [f64; 4] {
    let course = Course::of(story);
    [course.saved(), course.lost(), course.pause(), course.clock.elapsed]
}

#[test]
fn restarts_save_their_position_and_lose_what_followed_it() {
    assert_eq!(figures(&thrice_tried()), [130.0, 40.0 + 20.0, 0.5, 400.0]);
    let page = page(&thrice_tried());
    for words in [">2 min 10 s<", ">1 min<", ">500 ms<", "3 attempts, 3 failures", "2027-01-15 08:04:40", "1.0 GiB"] {
        assert!(page.contains(words), "{words}");
    }
    assert!(!page.contains("no longer on record") && !page.contains("stepped"));
}

#[test]
fn starting_over_loses_everything() {
    let story = Story { attempts: vec![attempt(1, 0, 70, None, 0), attempt(2, 80, 200, None, 0)], ..Story::default() };
    assert_eq!(figures(&story), [0.0, 70.0, 0.0, 200.0]);
}

#[test]
fn the_order_of_the_lists_makes_no_difference() {
    let mut story = thrice_tried();
    story.attempts.reverse();
    story.checkpoints.reverse();
    assert_eq!(page(&story), page(&thrice_tried()));
}

#[test]
fn a_restart_counts_without_its_checkpoint() {
    let mut story = thrice_tried();
    story.checkpoints.remove(0);
    assert_eq!(figures(&story), [130.0, 60.0, 0.25, 400.0]);
    assert!(page(&story).contains("no longer on record"));
}

#[test]
fn falling_back_loses_the_work_of_several_attempts() {
    let mut story = thrice_tried();
    story.attempts[2] = attempt(3, 300, 400, Some(0), 25);
    let course = Course::of(&story);
    assert_eq!(course.legs.iter().map(|leg| leg.lost).collect::<Vec<_>>(), [75.0, 90.0, 0.0]);
    let times = |leg| course.lost_points_of(leg).iter().map(|at| at.time.round()).collect::<Vec<_>>();
    assert_eq!(
        course.legs.iter().map(times).collect::<Vec<_>>(),
        [vec![25.0, 60.0, 100.0], vec![200.0, 280.0, 300.0], vec![400.0]]
    );
}

#[test]
fn running_time_bridges_a_clock_that_steps_back() {
    let story = Story {
        attempts: vec![attempt(1, 5000, 110, None, 0), attempt(2, 20, 50, Some(1), 60)],
        checkpoints: vec![checkpoint(1, 1, 100, 60)],
        ..Story::default()
    };
    assert_eq!(figures(&story), [60.0, 10.0, 0.25, 100.0]);
    assert!(page(&story).contains("stepped backwards"));
}

#[test]
fn an_empty_story_has_no_plots() {
    let page = page(&Story::default());
    assert_eq!((page.matches("None is on record").count(), page.matches("<svg").count()), (2, 0));
}

#[test]
fn the_jobs_text_stays_text() {
    let with = |text: &str| {
        let mut story = Story { command: text.into(), directory: text.into(), state: text.into(), ..thrice_tried() };
        story.diagnosis = Some(Diagnosis { cause: text.into(), evidence: vec![text.into()], next_step: text.into() });
        for attempt in &mut story.attempts {
            (attempt.hosts, attempt.outcome) = (text.into(), text.into());
        }
        page(&story)
    };
    for (hostile, shown) in [
        ("</title></svg><script>alert(1)</script>", "&lt;/title&gt;&lt;/svg&gt;&lt;script&gt;alert(1)&lt;/script&gt;"),
        ("\" onload=\"x", "&quot; onload=&quot;x"),
        ("<!-- &lt; ]]>", "&lt;!-- &amp;lt; ]]&gt;"),
        ("a\0\x1b[2J\r\u{202e}gpj.exe", r"a\u{0}\u{1b}[2J\r\u{202e}gpj.exe"),
    ] {
        assert_eq!(with(hostile), with("PLAIN").replace("PLAIN", shown));
    }
}

#[test]
fn the_page_loads_nothing() {
    let page = page(&thrice_tried());
    assert!(page.contains("default-src 'none'"));
    for way in ["<script", "<link", "src=", "href=", "url(", "@import", "//"] {
        assert!(!page.contains(way), "{way}");
    }
}

#[test]
fn rounding_carries_into_the_larger_unit() {
    let spans = [0.0, 0.0004, 0.9996, 59.96, 3599.6, 3690.0, 86399.0, 9e6].map(span);
    assert_eq!(spans, ["0 s", "0.4 ms", "1.0 s", "1 min", "1 h", "1 h 2 min", "1 d", "104 d 4 h"]);
}

#[test]
fn axes_have_round_ticks_in_a_fitting_unit() {
    let labels =
        |axis: Axis| format!("{} {}", axis.ticks().map(|tick| tick.1).collect::<Vec<_>>().join(" "), axis.unit);
    assert_eq!(labels(Axis::seconds([1.0])), "0 200 400 600 800 1000 milliseconds");
    assert_eq!(labels(Axis::seconds([9000.0])), "0 0.5 1.0 1.5 2.0 2.5 hours");
    assert_eq!(labels(Axis::seconds([9e6]).rounded()), "0 20 40 60 80 100 120 days");
    assert_eq!(labels(Axis::bytes([5e9]).rounded()), "0 1 2 3 4 5 GiB");
}

fn any_duration() -> impl Strategy<Value = Duration> {
    prop_oneof![Just(Duration::ZERO), Just(Duration::MAX), (0..1u64 << 40).prop_map(Duration::from_micros)]
}

fn any_time() -> impl Strategy<Value = SystemTime> {
    prop_oneof![Just(at(0)), (0..1000u64).prop_map(at), any::<SystemTime>(), Just(at(1 << 60))]
}

prop_compose! {
    fn any_attempt()(
        number in 0..6u32, began in any_time(), ended in any_time(), position in any_duration(),
    ) -> Attempt {
        Attempt { began, ended, position, ..attempt(number, 0, 0, Some(1), 0) }
    }
}

prop_compose! {
    fn any_checkpoint()(
        id: u64, attempt in 0..6u32, created in any_time(), position in any_duration(),
        pause in any_duration(), memory_bytes: u64,
    ) -> Checkpoint {
        Checkpoint { created, position, pause, memory_bytes, ..checkpoint(id, attempt, 0, 0) }
    }
}

proptest! {
    #[test]
    fn any_story_is_drawn_within_its_axes(
        attempts in prop::collection::vec(any_attempt(), 0..5),
        checkpoints in prop::collection::vec(any_checkpoint(), 0..8),
    ) {
        let page = page(&Story { attempts, checkpoints, ..Story::default() });
        for place in page.split('"').filter_map(|value| value.strip_suffix('%')) {
            prop_assert!((0.0..=100.0).contains(&place.parse::<f64>()?), "{}", place);
        }
    }
}
