//! What a user's jobs have left on this node's disk: it is drained, cleared once it is in `DIR`, and else expires.
//!
//! None of this needs a key, or owns the job's directory, so a successor may start beside it.

use super::flush;
use crate::job::owner::{HEARTBEAT, Owner, host};
use crate::job::{Checkpoint, JobDir, Ledger, ORIGIN, Obituary, PARITY, entries, is_older, remove_if_vacant};
use crate::output::alert;
use anyhow::{Context, Result};
use ckpt_policy::scheduler::{Fate, PATIENCE};
use ckpt_storage::{CheckpointId, Errand, Standing, Trust};
use minicbor::{Decode, Encode};
use std::fs;
use std::num::NonZeroU64;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

/// A job's directory that is silent for this long is passed over.
const GLANCE: Duration = Duration::from_secs(5);

#[derive(Encode, Decode)]
pub struct Chores {
    /// Otherwise only what has expired is looked at.
    #[n(0)]
    pub drains: bool,
    #[n(1)]
    pub drain_rate: Option<NonZeroU64>,
    #[n(2)]
    pub expiry: Option<Duration>,
}

/// `own` is the directory of this process's user.
pub fn tidy(own: &Path, chores: &Chores) {
    let mut jobs: Vec<_> = entries(own).collect();
    // The job that has just ended comes first.
    jobs.sort_by_cached_key(|job| std::cmp::Reverse(last_change(job, 4)));
    for job in jobs {
        if chores.drains {
            _ = open(&job).and_then(|dir| tend(dir, chores)).inspect_err(|error| alert(format_args!("{error:#}")));
        }
        let is_expired =
            |root: &Path, age| is_older(root, age) && last_change(root, 2).elapsed().is_ok_and(|since| since > age);
        for root in entries(&job).filter(|run| !run.is_symlink()).map(|run| run.join(host())) {
            if chores.expiry.is_some_and(|age| is_expired(&root, age)) && !open(&job).is_ok_and(|dir| is_alive(&dir)) {
                let outcome = fs::remove_dir_all(&root)
                    .map_or_else(|error| format!("cannot be removed: {error}"), |()| "is removed".into());
                alert(format_args!("{} has expired, and {outcome}", root.display()));
            }
            remove_if_vacant(&root);
        }
    }
}

/// Of the directories down to this depth.
fn last_change(dir: &Path, depth: u32) -> SystemTime {
    let own = dir.symlink_metadata().ok().filter(|found| found.is_dir()).and_then(|found| found.modified().ok());
    let below =
        own.filter(|_| depth > 0).into_iter().flat_map(|_| entries(dir)).map(|entry| last_change(&entry, depth - 1));
    below.chain(own).max().unwrap_or(SystemTime::UNIX_EPOCH)
}

fn open(job: &Path) -> Result<JobDir> {
    let origin = fs::read_link(job.join(ORIGIN)).with_context(|| format!("{} does not name its job", job.display()))?;
    Errand::default().run(&origin.clone(), GLANCE, move |_| JobDir::open(Some(&origin), Trust::OwnerOnly))?
}

/// An owner on another node that has just been killed looks alive for a few seconds.
fn is_alive(dir: &JobDir) -> bool {
    let (began, first) = (Instant::now(), Owner::of(dir).map(|owner| owner.touched));
    loop {
        match Owner::of(dir).filter(Owner::is_lively) {
            Some(owner) if !owner.is_local() && Some(owner.touched) == first && began.elapsed() < 2 * GLANCE => {
                std::thread::sleep(HEARTBEAT / 10)
            }
            owner => return owner.is_some(),
        }
    }
}

fn tend(mut dir: JobDir, chores: &Chores) -> Result<()> {
    let Some(record) = dir.record()?.filter(|_| !dir.tended().is_empty()) else { return Ok(()) };
    let (is_alive_then, allocation) = (is_alive(&dir), record.course.allocation.as_ref());
    let fate = || {
        allocation
            .and_then(|allocation| allocation.scheduler()?.outlook(allocation, PATIENCE).ok())
            .map(|outlook| outlook.fate)
    };
    let claim = Owner::of(&dir).and_then(|owner| owner.claim);
    if !is_alive_then
        && record.ending.is_none()
        && claim.as_ref().is_some_and(|claim| claim.host == host())
        && dir.obituary(&record).is_none()
    {
        let fate = fate();
        let cause = match fate {
            Some(Fate::Evicted) => "at its time limit, or by a preemption",
            Some(Fate::Requeued) => "by a requeue",
            Some(Fate::Ended) => "when its scheduler's job was cancelled or ended",
            Some(Fate::Running) | None => "for an unknown reason",
        };
        _ = dir.write_obituary(&Obituary {
            attempt: record.attempts,
            host: host(),
            found: SystemTime::now(),
            cause: cause.into(),
            is_time_limit: fate == Some(Fate::Evicted),
        });
    }
    // A job that runs on drains for itself.
    let is_own = |newest: &Checkpoint| {
        newest.is_shared || newest.summary.segment > record.segment && fate().is_none_or(|fate| fate == Fate::Running)
    };
    if is_alive_then
        && claim.is_some_and(|claim| claim.top.is_some())
        && dir.ledger()?.readable().next_back().is_none_or(is_own)
    {
        return Ok(());
    }
    dir.levels.drain_rate = chores.drain_rate;
    let flushed = flush::flush(&dir, is_alive_then);
    let ledger = dir.ledger()?;
    if !Owner::of(&dir).is_some_and(|owner| owner.is_lively()) {
        for (name, store) in dir.tended() {
            let is_given_up = |id| record.has_finished() && id < ledger.next && !ledger.entries.contains_key(&id);
            let is_needed = |id| !is_safe(&dir, &ledger, &name, id) && !is_given_up(id);
            store.with_standing(Standing::Guest { owner_lives: false }).retain(is_needed)?;
            if store.ids()?.is_empty() {
                fs::remove_dir_all(store.path())
                    .with_context(|| format!("cannot remove {}", store.path().display()))?;
            }
        }
    }
    // The other nodes' epilogs bring the rest.
    flushed.map(drop).or_else(|error| if dir.tended().is_empty() { Ok(()) } else { Err(error) })
}

/// Whether `DIR` has this store's share of a checkpoint, or a newer checkpoint in place of one that has been given up.
fn is_safe(dir: &JobDir, ledger: &Ledger, name: &str, id: CheckpointId) -> bool {
    let is_whole = |checkpoint: &Checkpoint| {
        checkpoint.is_shared && checkpoint.stores().all(|(name, label)| dir.shared(name).holds(&label))
    };
    match ledger.entries.get(&id) {
        Some(Ok(checkpoint)) => {
            dir.shared(name).holds(&checkpoint.label_in(name)) || name.ends_with(PARITY) && is_whole(checkpoint)
        }
        Some(Err(_)) => false,
        None => ledger.readable().any(|newer| newer.id() > id && is_whole(newer)),
    }
}
