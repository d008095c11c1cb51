//! The page around the figures. `html!` escapes all that is spliced into it, except the style sheet.

use crate::course::{Course, Leg, Mark};
use crate::words::{count, date, size, span, visible};
use crate::{Diagnosis, Story, plots};
use maud::{DOCTYPE, Markup, PreEscaped, html};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

pub fn render(story: &Story, course: &Course) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "ckpt report: " (visible(&story.command)) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { "ckpt report" }
                dl.job {
                    dt { "Command" } dd { code { (visible(&story.command)) } }
                    dt { "Directory" } dd { code { (visible(&story.directory)) } }
                    dt { "State" } dd { (visible(&story.state)) }
                    @if let Some(origin) = course.clock.origin { dt { "Start" } dd { (date(origin)) " UTC" } }
                }
                (headlines(course))
                (caveats(course))
                @if let Some(found) = &story.diagnosis { (diagnosis(found)) }
                @if !course.legs.is_empty() { (plots::timeline(course)) (plots::work(course)) }
                @if !course.marks.is_empty() { (plots::sizes(course)) (plots::pauses(course)) }
                h2 { "Attempts" }
                @if course.legs.is_empty() { p.note { "None is on record." } } @else { (attempts(&course.legs)) }
                h2 { "Checkpoints" }
                @if course.marks.is_empty() { p.note { "None is on record." } } @else { (checkpoints(&course.marks)) }
            }
        }
    }
}

fn headlines(course: &Course) -> Markup {
    let restarts = count(course.legs.iter().filter(|leg| leg.attempt.from.is_some()).count(), "restart");
    let failures = count(course.legs.iter().filter(|leg| leg.attempt.has_failed).count(), "failure");
    let figures = [
        ("Work saved", course.saved(), format!("kept across {restarts}")),
        ("Work lost", course.lost(), "running time done again".into()),
        ("Total pause", course.pause(), format!("for {}", count(course.marks.len(), "checkpoint"))),
        ("Elapsed", course.clock.elapsed, format!("{}, {failures}", count(course.legs.len(), "attempt"))),
    ];
    html! {
        dl.headlines {
            @for (name, seconds, note) in figures {
                div { dt { (name) } dd.value { (span(seconds)) } dd.note { (note) } }
            }
        }
    }
}

fn caveats(course: &Course) -> Markup {
    let is_known = |id| course.marks.iter().any(|mark| mark.checkpoint.id == id);
    let lacks_checkpoints = !course.legs.iter().filter_map(|leg| leg.attempt.from).all(is_known);
    let lacks_attempts = course.legs.last().is_some_and(|leg| leg.attempt.number as usize > course.legs.len());
    html! {
        @if lacks_checkpoints || lacks_attempts {
            p.note { "Some older entries are no longer on record. The figures cover those in the tables." }
        }
        @if course.clock.has_stepped_back {
            p.note { "A clock stepped backwards. Events are drawn in the order in which they happened." }
        }
    }
}

fn diagnosis(diagnosis: &Diagnosis) -> Markup {
    html! {
        h2 { "Diagnosis" }
        dl.job.diagnosis {
            dt { "Cause" } dd { strong { (visible(&diagnosis.cause)) } }
            @if !diagnosis.evidence.is_empty() {
                dt { "Evidence" } dd { ul { @for fact in &diagnosis.evidence { li { (visible(fact)) } } } }
            }
            @if !diagnosis.next_step.is_empty() { dt { "Next step" } dd { (visible(&diagnosis.next_step)) } }
        }
    }
}

fn attempts(legs: &[Leg]) -> Markup {
    let head = html! {
        th { "No." } th.text { "Outcome" } th.text { "Hosts" } th { "Began (UTC)" } th { "Lasted" }
        th { "From" } th { "Saved" } th { "Lost" }
    };
    let rows = html! {
        @for Leg { attempt, start, end, lost } in legs {
            tr {
                td { (attempt.number) }
                td.text {
                    @if attempt.has_failed { i.failure role="img" aria-label="Failure" {} }
                    (visible(&attempt.outcome))
                }
                td.text { div { (visible(&attempt.hosts)) } }
                td { (date(attempt.began)) }
                td { (span(end.time - start.time)) }
                td { @if let Some(id) = attempt.from { "checkpoint " (id) } @else { "the start" } }
                td { (span(start.work)) }
                td { (span(*lost)) }
            }
        }
    };
    table("Attempts", head, rows)
}

fn checkpoints(marks: &[Mark]) -> Markup {
    let names = ["Id", "Attempt", "Created (UTC)", "Work done", "Memory", "Stored", "Pause", "Save"];
    let rows = html! {
        @for Mark { checkpoint, at } in marks {
            tr {
                td { (checkpoint.id) }
                td { (checkpoint.attempt) }
                td { (date(checkpoint.created)) }
                td { (span(at.work)) }
                td { (size(checkpoint.memory_bytes)) }
                td { (size(checkpoint.stored_bytes)) }
                td { (span(checkpoint.pause.as_secs_f64())) }
                td { (span(checkpoint.save.as_secs_f64())) }
            }
        }
    };
    table("Checkpoints", html! { @for name in names { th { (name) } } }, rows)
}

fn table(name: &str, head: Markup, rows: Markup) -> Markup {
    html! {
        div.scrolls role="region" aria-label=(name) tabindex="0" { table { thead { tr { (head) } } tbody { (rows) } } }
    }
}
