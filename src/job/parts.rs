//! The ranks' parts of checkpoints. Each rank has a store of its own, and a checkpoint exists once the job's own manifest
//! names the steps whose ranks have all stored theirs.

use super::JobDir;
use anyhow::{Context, Result};
use ckpt_core::types::BytePath;
use ckpt_restart::Damaged;
use ckpt_storage::{CheckpointId, Reader, Store, Trust, Writer, private};
use minicbor::{Decode, Encode};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const RANKS: &str = "ranks";

pub type StepId = u64;

/// How a step's ranks are started.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub enum Launcher {
    /// By the command that the job has run.
    #[default]
    #[n(0)]
    AsCalled,
    /// By this command, which has the program in it too.
    #[n(1)]
    Line(#[n(0)] Vec<BytePath>),
    /// By this launcher, to which a program is added.
    #[n(2)]
    Given(#[n(0)] Vec<BytePath>),
    /// By one that has started ckpt itself, once for each rank.
    #[n(3)]
    Outside,
}

impl Launcher {
    pub fn name(&self) -> Option<&BytePath> {
        if let Self::Line(words) | Self::Given(words) = self { words.first() } else { None }
    }
}

/// A launch that was under way at a checkpoint.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SavedStep {
    #[n(0)]
    pub id: StepId,
    #[n(1)]
    pub ranks: u32,
    /// The ranks that had ended, and so have no part, with their exit statuses.
    #[n(2)]
    pub ended: Vec<(u32, u8)>,
    #[n(3)]
    pub launcher: Launcher,
}

/// One rank's store.
pub struct Parts {
    path: PathBuf,
    trust: Trust,
}

impl Parts {
    pub fn of(dir: &Path, step: StepId, rank: u32, trust: Trust) -> Self {
        Self { path: dir.join(RANKS).join(format!("{step:x}")).join(rank.to_string()), trust }
    }

    /// A part's summary is the segment that its checkpoint began.
    pub fn label(segment: u64) -> Vec<u8> {
        segment.to_le_bytes().into()
    }

    pub fn store(&self) -> Result<Store> {
        anyhow::ensure!(self.path.try_exists()?, Damaged(format!("{} is missing", self.path.display())));
        Ok(Store::open(&self.path, self.trust)?)
    }

    pub fn writer(&self) -> Result<Writer> {
        private::create_dir(&self.path)?;
        Ok(self.store()?.writer()?)
    }

    /// An attempt that died before it committed may have left an older part with the same label.
    pub fn find(&self, segment: u64) -> Result<CheckpointId> {
        let store = self.store()?;
        for id in store.ids()?.into_iter().rev() {
            match store.summary(id) {
                Ok(label) if label == Self::label(segment) => return Ok(id),
                Err(error) if !error.is_damage() => return Err(error.into()),
                _ => {}
            }
        }
        Err(Damaged(format!("its part in {} is missing or damaged", self.path.display())).into())
    }

    pub fn reader(&self, segment: u64) -> Result<Reader> {
        Ok(self.store()?.reader(self.find(segment)?)?)
    }

    /// Removes all other parts, and gives the bytes freed.
    pub fn keep(&self, segments: &[u64]) -> Result<u64> {
        let Some(store) = self.path.exists().then(|| self.store()).transpose()? else { return Ok(0) };
        let is_needed = |id: &CheckpointId| {
            store.summary(*id).map_or_else(
                |error| !error.is_damage(),
                |label| segments.iter().any(|segment| Self::label(*segment) == label),
            )
        };
        Ok(store.remove(&store.ids()?.into_iter().filter(|id| !is_needed(id)).collect::<Vec<_>>())?)
    }
}

impl JobDir {
    /// The ranks that have parts in a checkpoint with these steps.
    pub fn parts<'a>(&'a self, steps: &'a [SavedStep]) -> impl Iterator<Item = (u32, Parts)> + 'a {
        steps.iter().flat_map(move |step| {
            let ranks = (0..step.ranks).filter(|rank| step.ended.iter().all(|(ended, _)| ended != rank));
            ranks.map(move |rank| (rank, Parts::of(&self.path, step.id, rank, self.trust)))
        })
    }

    /// For each step, the segments of the checkpoints that need it.
    pub fn needed_parts(&self) -> Result<BTreeMap<StepId, Vec<u64>>> {
        let mut needed = BTreeMap::<_, Vec<_>>::new();
        for id in self.store.ids()? {
            match self.summary(id) {
                Err(error) if ckpt_restart::is_damage(&error) => {}
                summary => {
                    let summary = summary?;
                    summary.steps.iter().for_each(|step| needed.entry(step.id).or_default().push(summary.segment));
                }
            }
        }
        Ok(needed)
    }

    /// Removes the parts that no checkpoint needs. The ranks of `running` steps do so themselves.
    pub(super) fn sweep_parts(&self, running: &[StepId]) -> Result<u64> {
        let Ok(steps) = fs::read_dir(self.path.join(RANKS)) else { return Ok(0) };
        let (needed, mut freed) = (self.needed_parts()?, 0);
        for step in steps.flatten() {
            let id = step.file_name().to_str().and_then(|name| StepId::from_str_radix(name, 16).ok());
            let Some(id) = id.filter(|id| !running.contains(id)) else { continue };
            for rank in fs::read_dir(step.path())?.flatten() {
                freed +=
                    Parts { path: rank.path(), trust: self.trust }.keep(needed.get(&id).map_or(&[], Vec::as_slice))?;
            }
            if !needed.contains_key(&id) {
                fs::remove_dir_all(step.path()).with_context(|| format!("cannot remove {}", step.path().display()))?;
            }
        }
        Ok(freed)
    }
}
