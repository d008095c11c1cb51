//! The subcommands of `ckpt` that report, rather than run a job.

mod doctor;
mod inspect;

use crate::arguments::{self, Target};
use crate::control::{self, Report, Request};
use crate::job::owner::{Lease, Owner};
use crate::job::{Ending, JobDir, StepId};
use crate::output::{Progress, alert, printable, size};
use crate::ranks::protocol::Place;
use crate::ranks::steps::PLACES;
use anyhow::{Context, Result, bail};
use ckpt_core::journal;
use ckpt_storage::CheckpointId;
use serde_json::{Value, json};
use std::collections::btree_map::{BTreeMap, Entry};
use std::io::Write;
use std::time::{Duration, Instant};

/// How long a job that has just been started is given to show itself.
const STARTING: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);

/// Gives the exit status.
pub fn run(command: arguments::Report) -> Result<u8> {
    use arguments::Report::*;
    let open = |target: &Target| JobDir::open(target.dir.as_deref(), target.trust.get()?);
    let mut is_sound = true;
    let (report, as_json) = match &command {
        Checkpoint { target, stop } => (checkpoint(|| open(target), *stop)?, target.json),
        List(target) => (list(&open(target)?)?, target.json),
        Status(target) => (status(&open(target)?)?, target.json),
        Inspect { target, from } => (inspect::inspect(&open(target)?, *from)?, target.json),
        Verify(target) => (verify(&open(target)?, &mut is_sound)?, target.json),
        Prune { target, keep } => (prune_any(&open(target)?, *keep)?, target.json),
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
    let row = |cells: [&str; 8]| {
        format!(
            "{:>4}  {:<20}  {:>9}  {:>7}  {:>10}  {:>10}  {:>7}  {:>7}\n",
            cells[0], cells[1], cells[2], cells[3], cells[4], cells[5], cells[6], cells[7]
        )
    };
    let (mut entries, mut text) =
        (Vec::new(), row(["id", "created", "processes", "threads", "memory", "written", "pause", "save"]));
    for id in dir.store.ids()? {
        match dir.summary(id) {
            Ok(summary) => {
                let [pause, save] =
                    [summary.totals.pause, summary.save].map(|time| format!("{:.2} s", time.as_secs_f64()));
                let [id_text, processes, threads] =
                    [id.0, summary.totals.processes, summary.totals.threads].map(|number| number.to_string());
                text += &row([
                    &id_text,
                    &summary.date(),
                    &processes,
                    &threads,
                    &size(summary.totals.memory_bytes),
                    &size(summary.totals.stored_bytes),
                    &pause,
                    &save,
                ]);
                entries.push(summary.json(id));
            }
            Err(error) if !ckpt_restart::is_damage(&error) => return Err(error),
            // The running job may have just removed it.
            Err(error) if dir.store.ids()?.contains(&id) => {
                alert(format_args!("checkpoint {id} is left out: {error:#}"))
            }
            Err(_) => {}
        }
    }
    Ok(Report { text: if entries.is_empty() { "no checkpoints".into() } else { text }, json: entries.into() })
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
    let (state, exit_status) = match record.ending {
        _ if running.is_some() => ("running", None),
        Some(Ending::Stopped) => ("stopped", None),
        Some(Ending::Exited(status)) => ("finished", Some(status)),
        ending => ("interrupted", ending.map(Ending::exit_status)),
    };
    let (latest, top) = (dir.store.ids()?.pop(), running.and_then(|claim| Some((claim.top?, claim.host))));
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
    let text = format!(
        "{}\n{state}{}, attempt {}\nnewest checkpoint: {}{lines}",
        printable(record.identity.command_line()),
        place.or(exit_status.map(|status| format!(" with status {status}"))).unwrap_or_default(),
        record.attempts,
        latest.map_or("none".into(), |id| id.to_string()),
    );
    let json = json!({"state": state, "exit_status": exit_status, "latest": latest.map(|id| id.0), "attempts": record.attempts, "processes": processes});
    Ok(Report { json, text })
}

/// Where the ranks of the running steps are.
fn ranks(dir: &JobDir) -> Vec<Place> {
    let files = std::fs::read_dir(dir.steps()).into_iter().flatten().flatten().map(|entry| entry.path());
    let lists = files.filter(|path| path.extension().is_some_and(|extension| extension == PLACES));
    lists
        .filter_map(|path| {
            serde_json::from_slice::<Vec<Place>>(&ckpt_storage::private::read(&path, dir.trust).ok()??).ok()
        })
        .flatten()
        .collect()
}

/// The checkpoints in which some rank's part is damaged or missing.
fn verify_parts(dir: &JobDir, ids: &[CheckpointId]) -> Result<Vec<(CheckpointId, String)>> {
    let (mut damaged, mut verdicts) = (Vec::new(), BTreeMap::new());
    for (id, summary) in ids.iter().filter_map(|id| Some((*id, dir.summary(*id).ok()?))) {
        for (step, (rank, parts)) in
            summary.steps.chunks(1).flat_map(|step| dir.parts(step).map(|parts| (step[0].id, parts)))
        {
            let cause = match parts.find(summary.segment) {
                Err(error) if ckpt_restart::is_damage(&error) => Some(format!("{error:#}")),
                part => {
                    let found = match verdicts.entry((step, rank)) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(place) => place.insert(parts.store()?.verify(&|_, _| ())?),
                    };
                    let part = part?;
                    found.iter().find(|(bad, _)| *bad == part).map(|(_, error)| error.to_string())
                }
            };
            // The running job may have just removed it.
            damaged
                .extend(cause.filter(|_| dir.summary(id).is_ok()).map(|cause| (id, format!("rank {rank}: {cause}"))));
        }
    }
    Ok(damaged)
}

fn verify(dir: &JobDir, is_sound: &mut bool) -> Result<Report> {
    let (progress, ids) = (Progress::new("verifying", Instant::now()), dir.store.ids()?);
    let in_store = dir.store.verify(&|done, total| progress.update(done, total))?;
    let mut damaged: BTreeMap<_, _> = in_store.into_iter().map(|(id, error)| (id, error.to_string())).collect();
    verify_parts(dir, &ids)?.into_iter().for_each(|(id, cause)| _ = damaged.entry(id).or_insert(cause));
    for (segment, error) in journal::verify(&dir.journal()) {
        let needing = ids.iter().filter(|id| dir.summary(**id).is_ok_and(|summary| summary.segment <= segment));
        needing.for_each(|id| _ = damaged.entry(*id).or_insert_with(|| format!("{error:#}")));
    }
    let outputs = dir.has_outputs().then(|| anyhow::Ok(dir.outputs()?.verify(&|_, _| ())?)).transpose()?;
    let others: Vec<String> = outputs
        .into_iter()
        .flatten()
        .map(|(_, error)| error)
        .chain(dir.verify_record().err())
        .map(|error| error.to_string())
        .collect();
    drop(progress);
    damaged.iter().for_each(|(id, error)| alert(format_args!("checkpoint {id} is damaged: {error}")));
    others.iter().for_each(alert);
    *is_sound = damaged.is_empty() && others.is_empty();
    let intact: Vec<u64> = ids.iter().filter(|id| !damaged.contains_key(id)).map(|id| id.0).collect();
    let text = format!("{} of {} checkpoints are intact", intact.len(), ids.len());
    let damaged: Vec<Value> = damaged.iter().map(|(id, error)| json!({"id": id.0, "error": error})).collect();
    Ok(Report { json: json!({"intact": intact, "damaged": damaged, "other_errors": others}), text })
}

/// A running job prunes for itself, between its checkpoints.
fn prune_any(dir: &JobDir, keep: u32) -> Result<Report> {
    match control::ask(dir, Request::Prune { keep }, |_, _| ())? {
        Some(report) => Ok(report),
        None => Lease::take(dir, None).and_then(|_lease| prune(dir, keep, &[])),
    }
}

/// The caller owns the directory.
pub fn prune(dir: &JobDir, keep: u32, running: &[StepId]) -> Result<Report> {
    let ids = dir.prunable(keep)?;
    let freed = dir.remove(&ids, running)?;
    let json = json!({"removed": ids.iter().map(|id| id.0).collect::<Vec<_>>(), "freed_bytes": freed});
    Ok(Report { json, text: format!("removed {} checkpoints, and freed {}", ids.len(), size(freed)) })
}
