//! The subcommands of `ckpt` that report, rather than run a job.

mod diagnose;
mod doctor;
#[cfg(test)]
mod fuzz;
mod inspect;
mod page;
mod plan;
mod verify;

use crate::arguments::{self, Target};
use crate::control::{self, Report, Request};
use crate::job::owner::{Lease, Owner};
use crate::job::{Checkpoint, Ending, JobDir, Ledger, Obituary, Record, Retention, entries};
use crate::output::{Progress, alert, printable, size};
use crate::ranks::protocol::Place;
use crate::ranks::steps::PLACES;
use anyhow::{Context, Result, bail};
use ckpt_storage::{CheckpointId, Standing};
use serde_json::json;
use std::io::Write;
use std::time::{Duration, Instant};

/// How long a job that has just been started is given to show itself.
const STARTING: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);

/// Gives the exit status.
pub fn run(command: arguments::Report) -> Result<u8> {
    use arguments::Report::*;
    let open = |target: &Target| JobDir::open(target.dir.as_deref(), target.access.trust()?);
    let unlock =
        |target: &Target| open(target).and_then(|mut dir| dir.unlock(target.access.key_file.as_deref()).map(|()| dir));
    let mut is_sound = true;
    let (report, as_json) = match &command {
        Checkpoint { target, stop } => (checkpoint(|| open(target), *stop)?, target.json),
        List(target) => (list(&open(target)?)?, target.json),
        Status(target) => (status(&open(target)?)?, target.json),
        Inspect { target, from } => (inspect::inspect(&unlock(target)?, *from)?, target.json),
        Verify(target) => (verify::verify(&unlock(target)?, &mut is_sound)?, target.json),
        Flush { target, drain_rate } => {
            let mut dir = open(target)?;
            dir.levels.drain_rate = drain_rate.map_or(dir.levels.drain_rate, |rate| rate.0);
            (flush(&dir)?, target.json)
        }
        Prune { target, keep } => (prune_any(&open(target)?, *keep)?, target.json),
        Diagnose { target, rerun } => {
            (diagnose::diagnose(&unlock(target)?, *rerun, target.access.key_file.as_deref())?, target.json)
        }
        Plan(given) => (plan::plan(given, || unlock(&given.target))?, given.target.json),
        Page { target, output } => (page::report(&unlock(target)?, output)?, target.json),
        Doctor { json } => (doctor::doctor()?, *json),
    };
    let text = if as_json { serde_json::to_string_pretty(&report.json)? } else { report.text };
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error).context("cannot write the report"),
        _ => Ok(u8::from(!is_sound)),
    }
}

fn checkpoint(open: impl Fn() -> Result<JobDir>, stop: bool) -> Result<Report> {
    let began = Instant::now();
    let progress = Progress::new("saving", began);
    loop {
        let dir = open();
        if let Some(report) = dir
            .as_ref()
            .ok()
            .map(|dir| control::ask(dir, Request::Checkpoint { stop }, |done, total| progress.update(done, total)))
            .transpose()?
            .flatten()
        {
            return Ok(report);
        }
        if began.elapsed() > STARTING {
            bail!("the job in {} is not running", dir?.name.display());
        }
        std::thread::sleep(POLL);
    }
}

fn list(dir: &JobDir) -> Result<Report> {
    let row = |[id, date, processes, threads, memory, written, pause, save, levels]: [&str; 9]| {
        format!(
            "{id:>4}  {date:<20}  {processes:>9}  {threads:>7}  {memory:>10}  {written:>10}  {pause:>7}  {save:>7}  {levels}\n"
        )
    };
    let (mut entries, mut text) =
        (Vec::new(), row(["id", "created", "processes", "threads", "memory", "written", "pause", "save", "levels"]));
    for (id, entry) in dir.ledger()?.entries {
        match entry {
            Ok(checkpoint) => {
                let (summary, totals) = (&checkpoint.summary, checkpoint.summary.totals);
                let [pause, save] = [totals.pause, summary.save].map(|time| format!("{:.2} s", time.as_secs_f64()));
                let [id, processes, threads] =
                    [id.0, totals.processes, totals.threads].map(|number| number.to_string());
                let ([memory, written], levels) =
                    ([totals.memory_bytes, totals.stored_bytes].map(size), checkpoint.levels().join(", "));
                text += &row([&id, &summary.date(), &processes, &threads, &memory, &written, &pause, &save, &levels]);
                entries.push(checkpoint.json());
            }
            Err(error) if error.is_damage() => alert(format_args!("checkpoint {id} is left out: {error}")),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(Report { text: if entries.is_empty() { "no checkpoints".into() } else { text }, json: entries.into() })
}

/// With the exit status.
fn state(record: &Record, is_running: bool) -> (&'static str, Option<u8>) {
    match record.ending {
        _ if is_running => ("running", None),
        Some(Ending::Stopped) => ("stopped", None),
        Some(Ending::Exited(status)) => ("finished", Some(status)),
        ending => ("interrupted", ending.map(Ending::exit_status)),
    }
}

fn status(dir: &JobDir) -> Result<Report> {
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

/// A running job finishes its own drain.
fn flush(dir: &JobDir) -> Result<Report> {
    let is_lively = || Owner::of(dir).is_some_and(|owner| owner.is_lively());
    match control::ask(dir, Request::Flush, |_, _| ()) {
        Ok(Some(report)) => Ok(report),
        Err(error) if is_lively() => Err(error),
        _ => crate::levels::flush::flush(dir, is_lively()).map(|newest| flushed(dir, newest)),
    }
}

pub fn flushed(dir: &JobDir, newest: Option<Checkpoint>) -> Report {
    let text = newest.as_ref().map_or("no checkpoints".into(), |newest| {
        format!("checkpoint {} is durable in {}", newest.id(), dir.name.display())
    });
    Report { json: newest.map(|newest| newest.json()).unwrap_or_default(), text }
}

/// A running job prunes for itself, between its checkpoints.
fn prune_any(dir: &JobDir, keep: u32) -> Result<Report> {
    if let Some(report) = control::ask(dir, Request::Prune { keep }, |_, _| ())? {
        return Ok(report);
    }
    let (_lease, mut ledger) = (Lease::take(dir, None)?, dir.ledger()?);
    let ids = ledger.trim(keep, &spared(dir, &ledger, keep)?);
    let shared = dir.sweep_shared(&ledger, Standing::Owner, |_| false)?;
    Ok(pruned(&ids, shared + dir.sweep_local(&Retention::local(&ledger, Default::default()), |_| true)?))
}

/// The checkpoints that a prune leaves, whatever their age.
pub fn spared(dir: &JobDir, ledger: &Ledger, keep: u32) -> Result<Vec<CheckpointId>> {
    if keep > 0 && ledger.entries.len() > keep as usize { dir.restartable(ledger) } else { Ok(Vec::new()) }
}

pub fn pruned(ids: &[CheckpointId], freed: u64) -> Report {
    let json = json!({"removed": ids.iter().map(|id| id.0).collect::<Vec<_>>(), "freed_bytes": freed});
    Report { json, text: format!("removed {} checkpoints, and freed {}", ids.len(), size(freed)) }
}
