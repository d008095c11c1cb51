//! `ckpt status`: a job's state, and where it runs.

use super::{POLL, STARTING};
use crate::control::Report;
use crate::job::owner::Owner;
use crate::job::{Ending, JobDir, Obituary, Record, entries};
use crate::output::printable;
use crate::ranks::protocol::Place;
use crate::ranks::steps::PLACES;
use anyhow::{Context, Result};
use serde_json::json;
use std::time::Instant;

/// With the exit status.
pub fn state(record: &Record, is_running: bool) -> (&'static str, Option<u8>) {
    match record.ending {
        _ if is_running => ("running", None),
        Some(Ending::Stopped) => ("stopped", None),
        Some(Ending::Exited(status)) => ("finished", Some(status)),
        ending => ("interrupted", ending.map(Ending::exit_status)),
    }
}

pub fn status(dir: &JobDir) -> Result<Report> {
    let began = Instant::now();
    let running = loop {
        let claim =
            Owner::of(dir).filter(Owner::lives).and_then(|owner| owner.claim).filter(|claim| claim.control.is_some());
        if claim.as_ref().is_none_or(|claim| claim.top.is_some()) || began.elapsed() > STARTING {
            break claim;
        }
        std::thread::sleep(POLL);
    };
    let record = dir.record()?.with_context(|| format!("no job has started in {}", dir.name.display()))?;
    let (state, exit_status) = state(&record, running.is_some());
    let (latest, top) = (dir.ledger()?.newest(), running.and_then(|claim| Some((claim.top?, claim.host))));
    let ranks = if top.is_some() { ranks(dir) } else { Vec::new() };
    let place = top.as_ref().map(|(pid, host)| format!(" as pid {pid} on {host}"));
    let lines: String = ranks
        .iter()
        .map(|Place { host, pid, rank }| format!("\nrank {rank}: pid {pid} on {}", printable(host)))
        .collect();
    let processes = if ranks.is_empty() {
        top.into_iter().map(|(pid, host)| Place { host, pid, rank: 0 }).collect()
    } else {
        ranks
    };
    let allocation = record.course.allocation.as_ref();
    let killed = dir.obituary(&record).map(|Obituary { host, found, cause, .. }| {
        format!("killed {cause}; found on {host} at {}", humantime::format_rfc3339_seconds(found))
    });
    let batch = allocation.map(|allocation| {
        format!("{} on {}, requeued {} times", allocation.title(), allocation.nodes, record.course.requeued)
    });
    let notes: String = batch.iter().chain(&killed).map(|note| format!("\n{}", printable(note))).collect();
    let scheduler = allocation.map(|allocation| json!({"name": allocation.scheduler, "job": allocation.id, "nodes": allocation.nodes, "requeues": record.course.requeued}));
    let text = format!(
        "{}\n{state}{}, attempt {}{notes}\nnewest checkpoint: {}{lines}",
        printable(record.command_line()),
        place.or(exit_status.map(|status| format!(" with status {status}"))).unwrap_or_default(),
        record.attempts,
        latest.map_or("none".into(), |id| id.to_string()),
    );
    let json = json!({"state": state, "exit_status": exit_status, "latest": latest.map(|id| id.0), "attempts": record.attempts, "processes": processes, "scheduler": scheduler, "killed": killed});
    Ok(Report { json, text })
}

/// Where the ranks of the running steps are.
fn ranks(dir: &JobDir) -> Vec<Place> {
    let lists = entries(&dir.steps()).filter(|path| path.extension().is_some_and(|extension| extension == PLACES));
    lists
        .filter_map(|path| {
            serde_json::from_slice::<Vec<Place>>(&ckpt_storage::private::read(&path, dir.access.trust).ok()??).ok()
        })
        .flatten()
        .collect()
}
