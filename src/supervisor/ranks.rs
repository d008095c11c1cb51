//! The first supervisor's part in the start of a job that has ranks: telling them what they need, and seeing a restart
//! through to the point where all of them run.

use crate::job::{JobDir, Launcher, Record};
use crate::output::{alert, event};
use crate::ranks::conductor::Conductor;
use crate::ranks::protocol::{Facts, Order, Resumption};
use crate::ranks::steps::{Board, Step};
use crate::ranks::{outside, streams};
use crate::start::{judge_changes, warn_of_changes};
use anyhow::{Result, ensure};
use ckpt_core::capture::Job;
use ckpt_storage::CheckpointId;
use std::os::fd::OwnedFd;
use std::time::Instant;

/// What an attempt knows of the job's ranks when it begins.
#[derive(Default)]
pub struct Cast {
    pub board: Board,
    /// The descriptors of a launcher that stands outside.
    pub channels: Vec<OwnedFd>,
    /// The checkpoint that it continues from, and what is left to do about that if it has ranks.
    pub from: Option<CheckpointId>,
    pub restart: Option<Restarting>,
    pub is_outside: bool,
    /// Whether the last attempt has started this one, whether it is only to show if a failure comes back, and whether a
    /// debugger is to have it.
    pub is_retry: bool,
    pub is_experiment: bool,
    pub pipes: super::Pipes,
    pub debugs: bool,
}

#[derive(Clone, Copy)]
pub struct Restarting {
    pub id: CheckpointId,
    pub began: Instant,
    /// Whether an input that has been changed makes this another job.
    pub refuses_changes: bool,
    /// Whether an older checkpoint may stand in for a damaged one.
    pub falls_back: bool,
}

impl Restarting {
    pub fn announce(&self) {
        event(format_args!("resumed from checkpoint {} in {:.2} s", self.id, self.began.elapsed().as_secs_f64()));
    }

    pub(super) fn finish(&self, conductor: &Conductor) -> Result<()> {
        let changed = conductor.loaded()?;
        judge_changes(&changed, self.refuses_changes)?;
        conductor.ask(Order::RollBack)?;
        conductor.ask(Order::Rebuild)?.notes.into_iter().for_each(alert);
        warn_of_changes(&changed);
        self.announce();
        conductor.order(Order::Go);
        Ok(())
    }
}

/// The steps that a checkpoint has, to be launched as `launcher` says, or else as they last were.
pub fn resumed_steps(
    steps: &[crate::job::SavedStep],
    launcher: Option<&Launcher>,
    resumption: impl Fn(&crate::job::SavedStep) -> Resumption,
) -> Result<Board> {
    let is_one_launch = steps.len() == 1 || matches!(launcher, None | Some(Launcher::Line(_)));
    ensure!(
        is_one_launch || steps.is_empty() && launcher != Some(&Launcher::Outside),
        "the checkpoint has {} launches under way, so it cannot be restarted under one launcher; run `ckpt restart` by itself",
        steps.len()
    );
    let mut board = Board::default();
    for saved in steps {
        ensure!(
            launcher.is_some() || saved.launcher != Launcher::Outside,
            "the job's {0} ranks need a launcher: `mpirun -n {0} ckpt restart`, or `ckpt restart -- mpirun -n {0}`",
            saved.ranks
        );
        board
            .steps
            .insert(saved.id, Step::resuming(saved, launcher.unwrap_or(&saved.launcher).clone(), resumption(saved)));
    }
    Ok(board)
}

pub(super) fn facts(dir: &JobDir, record: &Record, job: &Job, is_experiment: bool) -> Facts {
    Facts {
        dir: (&dir.path).into(),
        trust: dir.access.trust,
        levels: dir.levels.clone(),
        spill: (&dir.spill).into(),
        home: record.identity.directory.clone(),
        cpu_level: job.cpu_level,
        unplaced: outside::rank().map(|_| streams::unplaced(&job.inherited)).unwrap_or_default(),
        moves: record.map(0).pairs(),
        began: record.began,
        attempt: record.attempts,
        fences: record.course.retried < record.course.retries || is_experiment,
    }
}
