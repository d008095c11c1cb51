//! The subcommands of `ckpt` that report, rather than run a job.

mod diagnose;
mod doctor;
#[cfg(test)]
mod fuzz;
mod inspect;
mod list;
mod page;
mod plan;
mod status;
mod verify;

use crate::arguments::{self, Target};
use crate::control::{self, Report, Request};
use crate::job::owner::{Lease, Owner};
use crate::job::{Checkpoint, JobDir, Ledger, Retention};
use crate::output::{Progress, size};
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
        List(target) => (list::list(&open(target)?)?, target.json),
        Status(target) => (status::status(&open(target)?)?, target.json),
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
