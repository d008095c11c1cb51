//! Picks the checkpoint that a job continues from, falling back past damaged ones.

use super::{Attempt, judge_changes, warn_of_changes};
use crate::arguments::Options;
use crate::job::{Checkpoint, Launcher, Ledger, Record};
use crate::levels::flush;
use crate::output::{Progress, alert};
use crate::ranks::protocol::Resumption;
use crate::supervisor::{Cast, Restarting, Supervised, resumed_steps};
use anyhow::{Context, Result, anyhow, bail, ensure};
use ckpt_core::files::Aside;
use ckpt_core::image::Image;
use ckpt_core::journal::History;
use ckpt_core::types::PathMap;
use ckpt_restart::{Observer, Setting, Source, end_descendants, is_damage};
use ckpt_storage::CheckpointId;
use std::path::PathBuf;

/// Each attempt has segments of its own, whatever the last has done on a disk that is out of sight.
const SEGMENTS_OF_AN_ATTEMPT: u64 = 1_000_000_000;

pub struct Resume {
    pub from: Option<CheckpointId>,
    pub moved: PathMap,
    /// Whether an input that has been changed makes this another job.
    pub refuses_changes: bool,
    /// For the ranks, if not the one that they last had.
    pub launcher: Option<Launcher>,
    pub debugs: bool,
}

struct Watcher<'a> {
    attempt: &'a Attempt<'a>,
    restart: Restarting,
    has_ranks: bool,
    changed: Vec<PathBuf>,
    /// The record as it is to be once files are touched.
    record: &'a Record,
    has_committed: &'a mut bool,
    progress: Option<Progress>,
}

impl Observer for Watcher<'_> {
    fn changed(&mut self, files: &[PathBuf]) -> Result<()> {
        self.changed = files.to_vec();
        judge_changes(files, self.restart.refuses_changes)
    }

    fn progress(&mut self, done: u64, total: u64) {
        self.progress.iter().for_each(|progress| progress.update(done, total));
    }

    fn committing(&mut self) -> Result<()> {
        *self.has_committed = true;
        self.attempt.dir.write_record(self.record).and_then(|()| self.attempt.lease.touching_files())
    }

    fn resuming(&mut self, notes: &mut Vec<String>) -> Result<()> {
        self.progress = None;
        notes.drain(..).for_each(alert);
        warn_of_changes(&self.changed);
        if !self.has_ranks {
            self.restart.announce();
        }
        Ok(())
    }
}

impl Resume {
    pub fn go(mut self, mut attempt: Attempt, mut record: Record, options: &Options) -> Result<u8> {
        let (ledger, name) = (attempt.dir.ledger()?, attempt.dir.name.display().to_string());
        ensure!(!ledger.entries.is_empty(), "{name} holds no checkpoint");
        if let Some(from) = self.from.filter(|from| !ledger.entries.contains_key(from)) {
            bail!("{name} holds no checkpoint {from}; `ckpt list` shows those that it does");
        }
        // Once this attempt is recorded, a checkpoint that `DIR` has not heard of counts as left behind.
        attempt.dir.publish(&ledger)?;
        attempt.announce()?;
        let said = attempt.follow_directive(&record);
        let newest = said.as_ref().and_then(|_| record.course.directive.as_ref()?.from);
        record.catch_up(&attempt.dir, &ledger, attempt.lease.died(), false);
        let failed_on =
            record.chronicle.last_failed().and_then(|failed| failed.failure()).map(|failure| failure.node.clone());
        record.begin_attempt(options, &attempt.dir, attempt.place)?;
        ensure!(
            !record.course.owes_trial || attempt.outside.is_none(),
            "a trial needs the launcher inside: ckpt restart --trial -- mpirun ..."
        );
        attempt.watch_pipes(&record)?;
        // The experiment tells most on other hardware.
        if let Some((line, node)) = attempt.place.line.as_ref().zip(failed_on).filter(|_| attempt.place.is_experiment) {
            record.course.placement =
                line.scheduler.node_names(&line.allocation).into_iter().filter(|other| *other != node).collect();
        }
        self.launcher = attempt.outside.as_ref().map(|_| Launcher::Outside).or(self.launcher);
        let home = record.identity.directory.clone();
        record.relocate(&mut self.moved);
        attempt.dir.follow(&record);
        if let Some(original) = attempt.lease.original().filter(|_| home == record.identity.directory) {
            bail!(
                "{name} is a copy, and its job still runs in {} under pid {original}; name the copy's own files with --map OLD=NEW",
                home.display()
            );
        }
        let has = |id: &CheckpointId, fault: &dyn Fn(u64) -> bool| {
            ledger.get(*id).is_ok_and(|entry| fault(entry.summary.segment))
        };
        let is_wanted = |id: &CheckpointId| {
            self.from.map_or_else(
                || !has(id, &|segment| record.is_left_behind(segment)) && newest.is_none_or(|newest| *id <= newest),
                |from| from == *id,
            )
        };
        let (doubtful, mut candidates): (Vec<_>, Vec<_>) = ledger
            .entries
            .keys()
            .rev()
            .copied()
            .filter(is_wanted)
            .partition(|id| has(id, &|segment| record.damaged.contains(&segment)));
        // What a rank has missed may have been flushed since.
        if let (None, Some(newest)) = (candidates.first(), doubtful.first()) {
            self.from = Some(*newest);
            candidates.push(*newest);
        }
        // Messages wait until the job's files are back, since standard error may be one of them.
        let (mut notes, mut outcome) =
            (Vec::from_iter(said), Err(anyhow!("{name} holds no intact checkpoint that the job can continue from")));
        for id in candidates {
            let mut has_committed = false;
            match self.attempt_from(id, &ledger, &attempt, record.clone(), &mut notes, &mut has_committed) {
                Ok(restarted) => outcome = Ok(restarted),
                Err(error) => {
                    end_descendants();
                    if is_damage(&error) && !has_committed && self.from.is_none() {
                        let fault = if ledger.get(id).is_ok_and(|entry| !entry.is_shared) {
                            "is not whole"
                        } else {
                            "is damaged"
                        };
                        notes.push(format!("checkpoint {id} {fault}, so an older one is tried: {error:#}"));
                        continue;
                    }
                    outcome = Err(error).with_context(|| format!("cannot restart from checkpoint {id}"));
                }
            }
            break;
        }
        notes.into_iter().for_each(alert);
        let (record, supervised, cast) = outcome?;
        attempt.supervise((record, ledger), supervised, cast)
    }

    fn attempt_from(
        &self,
        id: CheckpointId,
        ledger: &Ledger,
        attempt: &Attempt,
        mut record: Record,
        notes: &mut Vec<String>,
        has_committed: &mut bool,
    ) -> Result<(Record, Supervised, Cast)> {
        let (dir, checkpoint) = (&attempt.dir, ledger.get(id)?);
        let reader = open_top(dir, checkpoint)?;
        let mut image = Image::decode(reader.body())?;
        let failed_rank = record.chronicle.last_failed().and_then(|failed| failed.failure()?.rank);
        let debugs_rank = (self.debugs && !checkpoint.summary.steps.is_empty()).then_some(failed_rank.unwrap_or(0));
        _ = (self.debugs && debugs_rank.is_none()).then(|| image.stop_leaves());
        ensure!(
            !record.is_undone(image.segment),
            "a restart from an older checkpoint has undone changes to files that this one builds on"
        );
        let map = |segment| PathMap([record.map(segment).0, self.moved.0.clone()].concat());
        let history = History::read(&dir.journal(), image.segment, map, attempt.lease.died())?;
        let map = map(image.segment);
        let mut board =
            resumed_steps(&checkpoint.summary.unveiled_steps(&dir.access)?, self.launcher.as_ref(), |step| {
                Resumption {
                    segment: image.segment,
                    ranks: step.ranks,
                    ended: step.ended.clone(),
                    moves: map.pairs(),
                    died: attempt.lease.died(),
                    debugs_rank,
                }
            })?;
        let (refuses_changes, falls_back) = (self.refuses_changes, self.from.is_none());
        let (restart, has_ranks) =
            (Restarting { id, began: attempt.began, refuses_changes, falls_back }, !board.steps.is_empty());

        let mut segments = ledger.readable().map(|entry| entry.summary.segment);
        let (oldest, newest) = (segments.next().unwrap_or(0), segments.next_back().unwrap_or(0));
        let segment = [
            newest,
            image.segment,
            record.segment,
            dir.journal().newest_segment(),
            u64::from(record.attempts) * SEGMENTS_OF_AN_ATTEMPT,
        ]
        .into_iter()
        .max()
        .unwrap_or(0)
            + 1;
        record.add_restart([image.segment, segment], history.first_change(), &self.moved, oldest);
        record.open_chapter(Some(id));

        let mut witness = attempt.witness(&record);
        let source = Source { image: &image, reader: &reader, history, map, died: attempt.lease.died() };
        let (inherited, preload, aside) =
            (attempt.place.outlets.for_job()?, attempt.preload(&record)?, Aside::new(dir.kept(record.attempts)));
        let setting = Setting {
            inherited,
            preload,
            notices: &attempt.sockets.notices,
            witness: &mut witness,
            aside,
            notes,
            stays_in_the_open: false,
        };
        let progress = Some(Progress::new("restoring", attempt.began));
        let mut watcher =
            Watcher { attempt, restart, has_ranks, changed: Vec::new(), record: &record, has_committed, progress };
        let (job, keeper) = ckpt_restart::restart(source, setting, &mut watcher)?;
        drop(watcher);
        witness.begin(segment);
        _ = record.chronicle.attempts.last_mut().map(|attempt| attempt.began = std::time::SystemTime::now());
        _ = (self.debugs && debugs_rank.is_none()).then(|| crate::supervisor::invite_debugger(&job));
        board.segment = Some(segment);
        Ok((
            record,
            Supervised { job, keeper, witness },
            Cast {
                board,
                from: Some(id),
                restart: has_ranks.then_some(restart),
                debugs: self.debugs,
                ..Cast::default()
            },
        ))
    }
}

/// No other node can be asked before the job's launcher runs again, but those of this allocation can be made to flush.
fn open_top(dir: &crate::job::JobDir, checkpoint: &Checkpoint) -> Result<ckpt_storage::Reader> {
    let top = checkpoint.top_here();
    let opened = top.reader(dir, 0).or_else(|error| {
        if error.is_damage() && !checkpoint.is_shared && flush::on_allocation(dir, checkpoint) {
            top.reader(dir, 0)
        } else {
            Err(error)
        }
    });
    opened.map_err(|error| flush::explain(checkpoint, error.into()))
}
