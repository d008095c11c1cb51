//! Drains what this node holds of a job that is not running. Any number of nodes may do so at once, and none needs a key.

use super::directions::Directions;
use super::mover::Throttle;
use crate::job::{Checkpoint, JobDir};
use crate::output::Progress;
use anyhow::{Context, Result, anyhow};
use ckpt_storage::{Standing, Trust};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The role in which ckpt is started on other nodes. A checkpoint directory follows.
pub const ROLE: &std::ffi::CStr = c"ckpt-flush";

/// Says where a checkpoint is, if it could not be found.
pub fn explain(checkpoint: &Checkpoint, error: anyhow::Error) -> anyhow::Error {
    if checkpoint.is_shared || !matches!(error.downcast_ref(), Some(ckpt_storage::Error::NoCheckpoint { .. })) {
        return error;
    }
    ckpt_restart::Damaged(whereabouts(checkpoint)).into()
}

pub fn whereabouts(checkpoint: &Checkpoint) -> String {
    let hosts: Vec<std::path::PathBuf> = checkpoint.hosts().into_iter().map(Into::into).collect();
    format!(
        "parts of it are only on the local disks of {}; run `ckpt flush` on each that is left",
        crate::start::listed(&hosts)
    )
}

/// Gives the newest checkpoint. If that cannot be completed, older ones are tried all the same.
pub fn flush(dir: &JobDir, owner_lives: bool) -> Result<Option<Checkpoint>> {
    let (ledger, record) = (dir.ledger()?, dir.record()?);
    let mut outcomes = ledger.current(record.as_ref()).rev().map(|checkpoint| {
        let gathered =
            if checkpoint.is_shared { Ok(()) } else { gather(dir, checkpoint, Standing::Guest { owner_lives }) };
        let id = checkpoint.id();
        // Another node may have just completed it.
        let is_done = || dir.ledger().is_ok_and(|now| now.get(id).is_ok_and(|entry| entry.is_shared));
        gathered
            .or_else(|error| if is_done() { Ok(()) } else { Err(explain(checkpoint, error)) })
            .map(|()| Checkpoint { is_shared: true, ..checkpoint.clone() })
            .with_context(|| format!("checkpoint {id} is not yet whole in {}", dir.name.display()))
    });
    outcomes.next().transpose().inspect_err(|_| _ = outcomes.any(|outcome| outcome.is_ok()))
}

fn gather(dir: &JobDir, checkpoint: &Checkpoint, standing: Standing) -> Result<()> {
    let (id, ways, throttle) = (checkpoint.id(), checkpoint.directions_here(), Throttle::new(dir.levels.drain_rate));
    if !dir.is_pending(id) && dir.store.next_id()? <= id {
        dir.write_note(id, Some(&checkpoint.label))?;
    }
    let (progress, moved) = (Progress::new("draining", std::time::Instant::now()), AtomicU64::new(0));
    let pace = |bytes| {
        let done = moved.fetch_add(bytes, Relaxed) + bytes;
        progress.update(done, done.max(checkpoint.summary.totals.stored_bytes));
        throttle.admit(bytes, || bytes > 0 || dir.is_pending(id))
    };
    let transfer =
        |way: &Directions| way.transfer(dir, &dir.shared(&way.trail.name).with_standing(standing), &pace).map(drop);
    let names = dir.held_names();
    let is_here = |way: &Directions| {
        names.contains(&way.trail.name) && dir.held(&way.trail.name).iter().any(|store| store.holds(&way.trail.label))
    };
    // A copy that is damaged here may be whole elsewhere, so the rest is moved all the same.
    let mut outcome = ways.iter().filter(|way| is_here(way)).map(transfer).fold(Ok(()), Result::and);
    // If a member is lost, the last node to come makes it again from the parity that the others have left.
    let is_needed = |way: &&Directions| {
        way.parity().is_some_and(|parity| is_here(&parity))
            && way.circle.as_ref().is_some_and(|circle| !circle.is_whole_in(dir))
    };
    outcome = ways
        .iter()
        .filter(is_needed)
        .filter_map(Directions::parity)
        .map(|way| transfer(&way))
        .fold(outcome, Result::and);
    outcome?;
    for way in ways.iter().filter(|way| !dir.shared(&way.trail.name).holds(&way.trail.label)) {
        let elsewhere = || ckpt_storage::Error::NoCheckpoint { path: dir.shared(&way.trail.name).path().into(), id };
        transfer(way).map_err(|error| anyhow!(if error.is_damage() { elsewhere() } else { error }))?;
    }
    dir.remove_note(id)
}

/// Where the scheduler can, has every node of this allocation flush. Says whether that could be of any use.
pub fn on_allocation(dir: &JobDir, checkpoint: &Checkpoint) -> bool {
    let is_spread = checkpoint.hosts() != [crate::job::owner::host()];
    let launcher = || ckpt_policy::scheduler::Allocation::here()?.scheduler()?.on_every_node();
    let Some(mut command) = launcher().filter(|_| is_spread) else { return false };
    command.arg(crate::ranks::own_program());
    command.arg(&*ROLE.to_string_lossy()).arg(&dir.path).args((dir.access.trust == Trust::Anyone).then_some("--trust"));
    // SAFETY: it only makes a system call.
    unsafe { command.pre_exec(|| Ok(nix::sys::signal::SigSet::empty().thread_set_mask()?)) };
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok()
}

/// One node's share of that.
pub fn run(arguments: &[std::ffi::OsString]) -> Result<u8> {
    let trust = if arguments.len() > 1 { Trust::Anyone } else { Trust::OwnerOnly };
    _ = flush(&JobDir::open(arguments.first().map(AsRef::as_ref), trust)?, false);
    Ok(0)
}
