//! `ckpt diagnose`: why a job has failed.

use crate::control::Report;
use crate::job::owner::Owner;
use crate::job::{JobDir, Record};
use crate::output::{event, printable};
use crate::start::EXPERIMENT;
use anyhow::{Context, Result, ensure};
use ckpt_policy::recovery::Cause;
use ckpt_storage::Trust;
use serde_json::json;
use std::process::{Command, Stdio};

/// The first may only show that the failure comes back.
const RERUNS: usize = 2;

/// With all that is known of how its last attempt has gone.
pub fn record_so_far(dir: &JobDir) -> Result<Record> {
    let mut record = dir.record()?.with_context(|| format!("no job has started in {}", dir.name.display()))?;
    let owner = Owner::of(dir);
    record.catch_up(
        dir,
        &dir.ledger()?,
        owner.as_ref().and_then(Owner::died),
        owner.is_some_and(|owner| owner.lives()),
    );
    Ok(record)
}

/// The job runs until it fails again or is well past the place, and is then saved and stopped.
fn rerun(dir: &JobDir, key_file: Option<&std::path::Path>) -> Result<()> {
    let mut command = Command::new(std::path::Path::new(&crate::ranks::own_program()).with_file_name("ckpt"));
    command.arg("restart").args((dir.access.trust == Trust::Anyone).then_some("--trust"));
    command.args(key_file.iter().flat_map(|file| ["--key-file".as_ref(), file.as_os_str()]));
    // The job's files go on where they were. What it wrote to a terminal or a pipe is no part of the report.
    let (mut output, inlet) = std::io::pipe()?;
    let mut child = command.arg(&dir.path).env(EXPERIMENT, "1").stdout(inlet.try_clone()?).stderr(inlet).spawn()?;
    command.stdout(Stdio::null()).stderr(Stdio::null());
    _ = std::io::copy(&mut output, &mut std::io::stderr());
    ensure!(child.wait()?.code() != Some(crate::REFUSED.into()), "the job cannot be run again");
    Ok(())
}

pub fn diagnose(dir: &JobDir, reruns: bool, key_file: Option<&std::path::Path>) -> Result<Report> {
    let mut verdict = record_so_far(dir)?.chronicle.verdict();
    for _ in 0..if reruns { RERUNS } else { 0 } {
        if verdict.cause == Cause::Unknown {
            event("restarting the job, to see whether it fails in the same way");
            rerun(dir, key_file)?;
            verdict = record_so_far(dir)?.chronicle.verdict();
        }
    }
    let evidence: String = verdict.evidence.iter().map(|line| format!("  {}\n", printable(line))).collect();
    let suspects = if verdict.suspect_nodes.is_empty() {
        String::new()
    } else {
        format!("suspect nodes: {}\n", printable(verdict.suspect_nodes.join(",")))
    };
    let text = match verdict.cause {
        Cause::None => verdict.next_step.into(),
        cause => format!("cause: {}\n{evidence}{suspects}next: {}", cause.name(), verdict.next_step),
    };
    let json = json!({"cause": verdict.cause.name(), "evidence": verdict.evidence, "suspect_nodes": verdict.suspect_nodes, "next_step": verdict.next_step});
    Ok(Report { json, text })
}
