//! What a key hides of a job's record and summaries. The rest stays open, so that checkpoints can be listed, drained
//! and pruned without it: times, sizes, hosts and options.

use super::{Identity, Record, Summary};
use anyhow::Result;
use ckpt_core::types::Bytes;
use ckpt_restart::Damaged;
use ckpt_storage::{Access, Key};
use minicbor::{Decode, Encode};

const RECORD: &str = "record";
const STEPS: &str = "list of launches";

fn seal(key: &Key, what: &str, value: impl Encode<()>) -> Result<Option<Bytes>> {
    Ok(Some(key.seal(what.as_bytes(), &minicbor::to_vec(value)?).into()))
}

fn open<T: for<'a> Decode<'a, ()>>(key: &Key, what: &str, sealed: Option<Bytes>) -> Result<T> {
    let mut sealed = sealed.unwrap_or_default().0;
    let plain = key.open(what.as_bytes(), &mut sealed);
    Ok(minicbor::decode(
        plain.ok_or_else(|| Damaged(format!("the job's {what} has been changed by someone who lacks the key")))?,
    )?)
}

impl Record {
    pub(super) fn veiled(mut self, access: &Access) -> Result<Self> {
        let Some(key) = &access.key else { return Ok(self) };
        self.sealed = seal(key, RECORD, &self)?;
        (self.identity, self.temporary, self.sites) = (Identity::default(), Default::default(), Default::default());
        (self.course.mark, self.course.directive, self.chronicle) = Default::default();
        self.restarts.iter_mut().for_each(|restart| restart.moved.clear());
        Ok(self)
    }

    /// Without a key, it stays as it is.
    pub(super) fn unveiled(self, access: &Access) -> Result<Self> {
        let record = access.key.as_ref().map_or(Ok(self.clone()), |key| open(key, RECORD, self.sealed))?;
        record.check_times()?;
        Ok(record)
    }

    /// With anything at all sealed inside.
    #[cfg(test)]
    pub fn around(&self, key: &Key, inside: &[u8]) -> Self {
        let mut record = self.clone();
        record.sealed = Some(key.seal(RECORD.as_bytes(), inside).into());
        record
    }

    pub fn is_veiled(&self) -> bool {
        self.sealed.is_some()
    }

    pub fn command_line(&self) -> String {
        if self.is_veiled() { "(encrypted)".into() } else { self.identity.command_line() }
    }
}

impl Summary {
    pub fn veiled(mut self, access: &Access) -> Result<Self> {
        let Some(key) = &access.key else { return Ok(self) };
        self.sealed = seal(key, STEPS, &self.steps)?;
        self.steps.iter_mut().for_each(|step| step.launcher = Default::default());
        Ok(Self { record: self.record.veiled(access)?, ..self })
    }

    pub fn unveiled_steps(&self, access: &Access) -> Result<Vec<super::SavedStep>> {
        access.key.as_ref().map_or(Ok(self.steps.clone()), |key| open(key, STEPS, self.sealed.clone()))
    }
}
