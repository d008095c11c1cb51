//! Removing checkpoints. The caller owns the directory.

use super::JobDir;
use anyhow::Result;
use ckpt_core::contents::{ContentId, Loader, Meter};
use ckpt_core::image::Image;
use ckpt_core::journal;
use ckpt_storage::CheckpointId;

impl JobDir {
    /// Removes checkpoints, and the part of the journal that only they need. Gives the bytes freed.
    /// The ranks of `running` steps are left to remove their own parts.
    pub fn remove(&self, ids: &[CheckpointId], running: &[super::StepId]) -> Result<u64> {
        let freed = self.store.remove(ids)? + self.sweep_parts(running)?;
        // Segments begin in the order of the checkpoints, and one that cannot be read cannot be restarted.
        let mut oldest = None;
        for id in self.store.ids()? {
            match self.summary(id) {
                Err(error) if ckpt_restart::is_damage(&error) => continue,
                summary => oldest = Some(summary?.segment),
            }
            break;
        }
        journal::forget_before(&self.journal(), oldest.unwrap_or(u64::MAX))?;
        Ok(freed)
    }

    /// All but the newest `keep`.
    pub fn surplus(&self, keep: u32) -> Result<Vec<CheckpointId>> {
        let mut ids = self.store.ids()?;
        ids.truncate(ids.len().saturating_sub(keep as usize));
        Ok(ids)
    }

    /// Like [`surplus`](Self::surplus), but unless `keep` is 0 it spares the checkpoint that a restart would use.
    pub fn prunable(&self, keep: u32) -> Result<Vec<CheckpointId>> {
        let (mut surplus, record) = (self.surplus(keep)?, self.record()?);
        if keep > 0 && !surplus.is_empty() {
            let is_current = |id| {
                self.summary(id)
                    .is_ok_and(|summary| record.as_ref().is_none_or(|record| !record.is_left_behind(summary.segment)))
            };
            let usable =
                self.store.ids()?.into_iter().rev().find(|id| is_current(*id) && self.read_through(*id).is_ok());
            surplus.retain(|id| Some(*id) != usable);
        }
        Ok(surplus)
    }

    fn read_through(&self, id: CheckpointId) -> Result<()> {
        let read = |reader: ckpt_storage::Reader| {
            let image = Image::decode(reader.body())?;
            let loader = Loader { contents: &image.contents, reader: &reader, meter: &Meter::default() };
            (0..image.contents.len()).try_for_each(|index| loader.verify(ContentId(index)))
        };
        let summary = self.summary(id)?;
        read(self.store.reader(id)?)?;
        self.parts(&summary.steps).try_for_each(|(_, parts)| read(parts.reader(summary.segment)?))
    }
}
