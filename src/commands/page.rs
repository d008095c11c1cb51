//! `ckpt report`: a job's history as a web page.

use super::diagnose::record_so_far;
use crate::control::Report;
use crate::job::JobDir;
use crate::job::owner::Owner;
use anyhow::{Context, Result};
use ckpt_policy::plan::host_list;
use ckpt_policy::recovery::{Attempt, Cause, Milestone, Outcome};
use ckpt_report::{Diagnosis, Story};
use serde_json::json;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

fn attempt(attempt: &Attempt) -> ckpt_report::Attempt {
    let outcome = match &attempt.outcome {
        Outcome::Open => "running".into(),
        Outcome::Finished => "finished".into(),
        Outcome::Stopped => "saved and stopped".into(),
        Outcome::Interrupted => "interrupted".into(),
        Outcome::Failed(failure) => failure.to_string(),
    };
    let Attempt { number, began, from, position, .. } = *attempt;
    let (hosts, has_failed) = (host_list(&attempt.nodes), attempt.failure().is_some());
    ckpt_report::Attempt { number, began, ended: began + attempt.ran, hosts, from, position, outcome, has_failed }
}

fn checkpoint(milestone: &Milestone) -> ckpt_report::Checkpoint {
    let Milestone { id, attempt, created, position, memory_bytes, stored_bytes, pause, save } = *milestone;
    ckpt_report::Checkpoint { id, attempt, created, position, memory_bytes, stored_bytes, pause, save }
}

pub fn report(dir: &JobDir, file: &Path) -> Result<Report> {
    let record = record_so_far(dir)?;
    let (chronicle, verdict) = (&record.chronicle, record.chronicle.verdict());
    let diagnosis = (verdict.cause != Cause::None).then(|| Diagnosis {
        cause: verdict.cause.name().into(),
        evidence: verdict.evidence,
        next_step: verdict.next_step.into(),
    });
    let story = Story {
        command: record.command_line(),
        directory: dir.name.display().to_string(),
        state: super::status::state(&record, Owner::of(dir).is_some_and(|owner| owner.lives())).0.into(),
        diagnosis,
        attempts: chronicle.attempts.iter().map(attempt).collect(),
        checkpoints: chronicle.milestones.iter().map(checkpoint).collect(),
    };
    // It shows the command line, which is as private as the rest.
    let open = |is_new| {
        ckpt_storage::private::check_way(file).map_err(std::io::Error::other)?;
        std::fs::File::options().write(true).create_new(is_new).truncate(true).mode(0o600).open(file)
    };
    let out = open(file.symlink_metadata().is_err());
    out.and_then(|mut out| out.write_all(ckpt_report::page(&story).as_bytes()))
        .with_context(|| format!("cannot write {}", file.display()))?;
    Ok(Report { json: json!({"file": file.to_string_lossy()}), text: format!("wrote {}", file.display()) })
}
