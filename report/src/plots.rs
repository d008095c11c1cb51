//! The figures. Places are percentages rather than units of a `viewBox`, so text keeps its size at any width.

use crate::Checkpoint;
use crate::axis::Axis;
use crate::course::{Course, Leg, Mark};
use crate::words::{size, span, visible};
use maud::{Markup, html};

const HEIGHT: usize = 180;

/// Across and down, in percent.
type Place = (f64, f64);

pub fn timeline(course: &Course) -> Markup {
    let x = Axis::seconds([course.clock.elapsed]);
    let rows = course.legs.len();
    let body = html! {
        @for (row, leg) in course.legs.iter().enumerate() {
            @let y = 100.0 * (row as f64 + 0.5) / rows as f64;
            @let end = (x.percent(leg.end.time), y);
            text.left x="-10" y=(percent(y)) { (leg.attempt.number) }
            g {
                title { (about_leg(leg)) }
                (line("attempt", (x.percent(leg.start.time), y), end))
            }
            @for mark in course.marks_of(leg) { (dot("checkpoint", (x.percent(mark.at.time), y), mark, course)) }
            @if leg.attempt.has_failed { (cross(end, leg)) }
        }
    };
    let keys = [("attempt", "Running"), ("checkpoint", "Checkpoint"), ("failure", "Failure")];
    figure("Timeline", "Attempt", &keys, &x, rows * if rows > 12 { 13 } else { 28 }, body)
}

pub fn work(course: &Course) -> Markup {
    let x = Axis::seconds([course.clock.elapsed]);
    let ends = course.legs.iter().flat_map(|leg| [leg.start, leg.end]);
    let y = Axis::seconds(ends.chain(course.marks.iter().map(|mark| mark.at)).map(|point| point.work)).rounded();
    let place = |time, work| (x.percent(time), 100.0 - y.percent(work));
    let body = html! {
        (levels(&y))
        @for leg in &course.legs {
            g {
                title { (span(leg.start.work)) " saved, " (span(leg.lost)) " lost in attempt " (leg.attempt.number) }
                (line("saved", place(leg.start.time, 0.0), place(leg.start.time, leg.start.work)))
                @for (class, points) in [("lost", course.lost_points_of(leg)), ("progress", course.points_of(leg))] {
                    @for pair in points.windows(2) {
                        (line(class, place(pair[0].time, pair[0].work), place(pair[1].time, pair[1].work)))
                    }
                }
            }
        }
        @for mark in &course.marks { (dot("checkpoint", place(mark.at.time, mark.at.work), mark, course)) }
        @for leg in course.legs.iter().filter(|leg| leg.attempt.has_failed) {
            (cross(place(leg.end.time, leg.end.work), leg))
        }
    };
    let keys = [
        ("progress", "Work done"),
        ("saved", "Saved at a restart"),
        ("lost", "Lost, and done again"),
        ("checkpoint", "Checkpoint"),
        ("failure", "Failure"),
    ];
    figure("Work", &format!("Running time ({})", y.unit), &keys, &x, HEIGHT * 4 / 3, body)
}

pub fn sizes(course: &Course) -> Markup {
    let x = Axis::seconds([course.clock.elapsed]);
    let (memory, stored) = (|it: &Checkpoint| it.memory_bytes as f64, |it: &Checkpoint| it.stored_bytes as f64);
    let y = Axis::bytes(course.marks.iter().flat_map(|mark| [memory(mark.checkpoint), stored(mark.checkpoint)]));
    let y = y.rounded();
    let body = html! {
        (levels(&y))
        (series("memory", course, &x, &y, memory))
        (series("checkpoint", course, &x, &y, stored))
    };
    let keys = [("memory", "Memory that the job held"), ("checkpoint", "Added to the store")];
    figure("Size", &format!("Size ({})", y.unit), &keys, &x, HEIGHT, body)
}

pub fn pauses(course: &Course) -> Markup {
    let x = Axis::seconds([course.clock.elapsed]);
    let pause = |checkpoint: &Checkpoint| checkpoint.pause.as_secs_f64();
    let y = Axis::seconds(course.marks.iter().map(|mark| pause(mark.checkpoint))).rounded();
    let body = html! { (levels(&y)) (series("checkpoint", course, &x, &y, pause)) };
    let keys = [("checkpoint", "Time that the job stood still")];
    figure("Pause", &format!("Pause ({})", y.unit), &keys, &x, HEIGHT, body)
}

fn figure(name: &str, measure: &str, keys: &[(&str, &str)], x: &Axis, height: usize, body: Markup) -> Markup {
    html! {
        h2 { (name) }
        figure {
            p.measure { (measure) }
            svg width="100%" height=(height) role="img" aria-label={ (name) " against time, as in the tables" } {
                @for (at, label) in x.ticks() {
                    (line("grid", (at, 0.0), (at, 100.0)))
                    text.below x=(percent(at)) y="100%" dy="18" { (label) }
                }
                (line("axis", (0.0, 100.0), (100.0, 100.0)))
                (body)
            }
            p.time { "Time since the start (" (x.unit) ")" }
            figcaption { @for (class, meaning) in keys { span { i class=(class) {} (meaning) } " " } }
        }
    }
}

fn levels(y: &Axis) -> Markup {
    html! {
        @for (at, label) in y.ticks() {
            @if at > 0.0 { (line("grid", (0.0, 100.0 - at), (100.0, 100.0 - at))) }
            text.left x="-10" y=(percent(100.0 - at)) { (label) }
        }
    }
}

/// A dot for each checkpoint, joined to its neighbours in the same attempt.
fn series(class: &str, course: &Course, x: &Axis, y: &Axis, value: impl Fn(&Checkpoint) -> f64) -> Markup {
    let place = |mark: &Mark| (x.percent(mark.at.time), 100.0 - y.percent(value(mark.checkpoint)));
    html! {
        @for pair in course.marks.windows(2).filter(|pair| pair[0].checkpoint.attempt == pair[1].checkpoint.attempt) {
            (line(class, place(&pair[0]), place(&pair[1])))
        }
        @for mark in &course.marks { (dot(class, place(mark), mark, course)) }
    }
}

fn line(class: &str, from: Place, to: Place) -> Markup {
    html! { line class=(class) x1=(percent(from.0)) y1=(percent(from.1)) x2=(percent(to.0)) y2=(percent(to.1)) {} }
}

fn dot(class: &str, at: Place, Mark { checkpoint, .. }: &Mark, course: &Course) -> Markup {
    html! {
        circle class=(class) cx=(percent(at.0)) cy=(percent(at.1)) r=(if course.marks.len() > 48 { 2 } else { 3 }) {
            title {
                "Checkpoint " (checkpoint.id) ": " (size(checkpoint.stored_bytes)) " stored of "
                (size(checkpoint.memory_bytes)) ", paused for " (span(checkpoint.pause.as_secs_f64()))
            }
        }
    }
}

fn cross(at: Place, leg: &Leg) -> Markup {
    // A path takes no percentages, but a viewport around it does.
    html! {
        svg x=(percent(at.0)) y=(percent(at.1)) { path.failure d="M-4-4l8 8m0-8l-8 8" { title { (about_leg(leg)) } } }
    }
}

fn about_leg(Leg { attempt, start, end, .. }: &Leg) -> String {
    format!("Attempt {}, {}: {}", attempt.number, span(end.time - start.time), visible(&attempt.outcome))
}

fn percent(value: f64) -> String {
    format!("{value:.2}%")
}
