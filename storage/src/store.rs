//! The handle on a directory of checkpoints.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::manifest::{self, Listing, State};
use crate::{Access, Batch, CheckpointId, Error, Label, Result, Standing, file, private, remove, verify};

/// The checkpoints in a directory, which may hold other files too. Holds no descriptor and caches nothing.
///
/// Anything may be done beside anything else, on any host. Of two changes at once one fails, as their [`Standing`] says.
#[derive(Clone)]
pub struct Store {
    pub(crate) dir: Arc<Path>,
    /// This is never made: if it is gone, its file system may be.
    base: Arc<Path>,
    pub(crate) access: Access,
    pub(crate) standing: Standing,
}

impl Store {
    /// The store at `base/below`, which is empty if it does not exist. `base` is absolute. Touches no file.
    pub fn at(base: &Path, below: impl AsRef<Path>, access: &Access) -> Self {
        let dir = base.components().chain(below.as_ref().components()).collect::<PathBuf>().into();
        Self { dir, base: base.into(), access: access.clone(), standing: Standing::Owner }
    }

    #[allow(missing_docs)]
    pub fn with_standing(&self, standing: Standing) -> Self {
        Self { standing, ..self.clone() }
    }

    #[allow(missing_docs)]
    pub fn path(&self) -> &Path {
        &self.dir
    }

    /// The checkpoints, oldest first, damaged ones included.
    pub fn ids(&self) -> Result<Vec<CheckpointId>> {
        Ok(Listing::read(self)?.ids(State::Committed).collect())
    }

    /// The lowest number above all that the store has held.
    pub fn next_id(&self) -> Result<CheckpointId> {
        Ok(Listing::read(self)?.highest().map_or(CheckpointId(1), CheckpointId::next))
    }

    /// The number with the summary given to [`Batch::commit`], checked against damage. Reads nothing else.
    pub fn label(&self, id: CheckpointId) -> Result<Label> {
        manifest::label(self, id)
    }

    /// Whether the store has this very checkpoint, as far as its label tells.
    pub fn holds(&self, label: &Label) -> bool {
        self.label(label.id).is_ok_and(|found| found == *label)
    }

    /// Begins a checkpoint, which will replace any with the same number.
    pub fn begin(&self, id: CheckpointId) -> Result<Batch> {
        Batch::begin(self, id, &[])
    }

    /// Reads, decodes and hashes every chunk of every checkpoint, on all cores, and returns the damaged checkpoints.
    ///
    /// `progress` gets the stored bytes done and in all. What prevents a verdict, such as a wrong key or a file that is
    /// untrusted or in a newer format, fails the whole call.
    pub fn verify(&self, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Vec<(CheckpointId, Error)>> {
        verify::run(self, progress)
    }

    /// Removes the checkpoints that are not `wanted`, clears up after killed writers and after healing, and returns the
    /// bytes freed.
    pub fn retain(&self, wanted: impl Fn(CheckpointId) -> bool) -> Result<u64> {
        remove::run(self, wanted)
    }

    pub(crate) fn create(&self) -> Result<()> {
        if self.manifests().exists() && self.packs().exists() {
            return Ok(());
        }
        private::check(&self.base, self.access.trust)?;
        let ancestors: Vec<_> = self.dir.ancestors().take_while(|dir| *dir != &*self.base).collect();
        ancestors
            .into_iter()
            .rev()
            .chain([&*self.packs(), &self.manifests()])
            .try_for_each(|dir| file::make_dir(dir).map(drop))
    }

    /// Makes the names of the store's directories durable.
    pub(crate) fn sync_dirs(&self) -> Result<()> {
        self.dir.ancestors().take_while(|dir| dir.starts_with(&self.base)).try_for_each(file::sync_dir)
    }

    pub(crate) fn packs(&self) -> PathBuf {
        self.dir.join("packs")
    }

    pub(crate) fn manifests(&self) -> PathBuf {
        self.dir.join("manifests")
    }
}
