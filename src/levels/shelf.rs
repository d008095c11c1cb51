//! Writes the checkpoints of one store: to the local level if that can take them, and else to `DIR`.

use crate::job::{JobDir, LOCAL_PATIENCE, Retention};
use anyhow::Result;
use ckpt_storage::{Batch, CheckpointId, Errand, Invitation, Label, Part};
use std::os::fd::OwnedFd;
use std::time::Duration;

/// How long a job that stands still waits for `DIR` to take its next few megabytes.
const SHARED_PATIENCE: Duration = Duration::from_secs(300);
/// A sync may have much to write.
const COMMIT_PATIENCE: Duration = Duration::from_secs(60);
/// A local level that keeps failing in the midst of a checkpoint is passed over for up to so many.
const MOST_SKIPPED: u64 = 8;

/// The local level has failed, and the checkpoint can be taken again without it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LocalFailure(pub String);

pub struct Shelf {
    dir: JobDir,
    errand: Errand,
    /// The last checkpoint that passes the local level over, and how many did so before.
    skipping: (CheckpointId, u64),
    /// Whether the user has been told that the local level is not used.
    has_said: bool,
    say: Box<dyn Fn(String) + Send>,
}

/// A checkpoint in the making.
pub struct Begun {
    batch: Option<Batch>,
    id: CheckpointId,
    pub is_local: bool,
}

impl Begun {
    pub fn invite(&self, writers: usize) -> Result<(Invitation, Vec<OwnedFd>)> {
        let batch = self.batch.as_ref().ok_or(ckpt_storage::Error::CalledOff)?;
        Ok(batch.invite(writers, if self.is_local { LOCAL_PATIENCE } else { SHARED_PATIENCE })?)
    }
}

impl Drop for Begun {
    /// The disk may be hung.
    fn drop(&mut self) {
        let batch = self.batch.take();
        _ = batch.map(|batch| Errand::default().run("".as_ref(), Duration::from_secs(2), move |_| drop(batch)));
    }
}

impl Shelf {
    pub fn new(dir: &JobDir, say: impl Fn(String) + Send + 'static) -> Self {
        Self {
            dir: dir.clone(),
            errand: Errand::default(),
            skipping: (CheckpointId(0), 0),
            has_said: false,
            say: Box::new(say),
        }
    }

    fn locally<T: Send + 'static>(
        &mut self,
        patience: Duration,
        work: impl FnOnce(&JobDir) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let dir = self.dir.clone();
        self.errand.run(self.dir.local_name(), patience, move |_| work(&dir))?
    }

    fn report(&mut self, error: &anyhow::Error) {
        if !std::mem::replace(&mut self.has_said, true) {
            (self.say)(format!("{error:#}; checkpoints go straight to {} for now", self.dir.name.display()));
        }
    }

    pub fn begin(&mut self, name: &str, id: CheckpointId, avoids_local: bool) -> Result<Begun> {
        if self.dir.levels.has_local() && !avoids_local && id > self.skipping.0 {
            let name = name.to_owned();
            match self.locally(LOCAL_PATIENCE, move |dir| Ok(dir.own(&name)?.begin(id)?)) {
                Ok(batch) => return Ok(Begun { batch: Some(batch), id, is_local: true }),
                Err(error) => self.report(&error),
            }
        }
        Ok(Begun { batch: Some(self.dir.shared(name).begin(id)?), id, is_local: false })
    }

    /// Takes note of why a checkpoint could not be written. If the local level is at fault, gives a [`LocalFailure`].
    pub fn failed(&mut self, (id, is_local): (CheckpointId, bool), error: anyhow::Error) -> anyhow::Error {
        if !is_local {
            return error;
        }
        if id > self.skipping.0 {
            self.skipping = (CheckpointId(id.0 + self.skipping.1), (2 * self.skipping.1).clamp(1, MOST_SKIPPED));
        }
        self.report(&error);
        LocalFailure(format!("{error:#}")).into()
    }

    pub fn commit(
        &mut self,
        mut begun: Begun,
        parts: Vec<Part>,
        summary: impl FnOnce(u64) -> Vec<u8> + Send + 'static,
    ) -> Result<Label> {
        let batch = begun.batch.take().ok_or(ckpt_storage::Error::CalledOff)?;
        if !begun.is_local {
            return Ok(batch.commit(parts, summary)?);
        }
        let committed = self.locally(COMMIT_PATIENCE, move |_| Ok(batch.commit(parts, summary)?));
        if committed.is_ok() && std::mem::take(&mut self.has_said) {
            (self.say)(format!("{} takes checkpoints again", self.dir.local_name().display()));
        }
        committed.inspect(|_| self.skipping.1 = 0).map_err(|error| self.failed((begun.id, true), error))
    }

    /// Removes what is no longer needed from those local stores that `is_ours`.
    pub fn sweep(
        &mut self,
        retention: Retention,
        is_ours: impl Fn(&Retention, &str) -> bool + Send + 'static,
    ) -> Result<u64> {
        let patience = if self.has_said { LOCAL_PATIENCE } else { COMMIT_PATIENCE };
        self.locally(patience, move |dir| dir.sweep_local(&retention, |name| is_ours(&retention, name)))
    }
}
