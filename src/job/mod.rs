//! A job's checkpoint directory. `docs/format.md` describes what is in it.

mod identity;
pub mod owner;
mod parts;
mod record;
mod retention;
mod summary;

pub use identity::{Identity, find_program};
pub use parts::{Launcher, Parts, SavedStep, StepId};
pub use record::{Ending, Record};
pub use summary::{Summary, Totals};

use anyhow::{Context, Result, bail, ensure};
use ckpt_storage::{CheckpointId, Store, Trust, private};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

const DEFAULT_PARENT: &str = "checkpoints";
const RECORD: &str = "job";
const OUTPUTS: &str = "outputs";
const OWNERS: &str = "owners";

#[derive(Clone)]
pub struct JobDir {
    /// Absolute, and with no symbolic link in it.
    pub path: PathBuf,
    /// As the user gave it.
    pub name: PathBuf,
    pub trust: Trust,
    pub store: Store,
}

fn holds_job(dir: &Path) -> bool {
    [RECORD, OWNERS, "manifests"].iter().any(|name| dir.join(name).exists())
}

impl JobDir {
    pub fn default_for(identity: &Identity) -> PathBuf {
        Path::new(DEFAULT_PARENT).join(identity.name())
    }

    /// Opens a directory for a job to run in, making it if need be.
    pub fn create(name: &Path, trust: Trust) -> Result<Self> {
        private::create_dir(name)?;
        // One that the user has made for the purpose becomes as private as one that we make.
        if fs::read_dir(name).is_ok_and(|mut entries| entries.next().is_none())
            && name.metadata()?.uid() == nix::unistd::geteuid().as_raw()
        {
            fs::set_permissions(name, fs::Permissions::from_mode(0o700))?;
        }
        let ours = ["packs", "journal", "kept", OUTPUTS, "requests", "ranks", "steps"]
            .into_iter()
            .find(|own| name.join(own).exists());
        if let Some(taken) = ours.filter(|_| !holds_job(name)) {
            bail!("{} has a `{taken}` that is not ckpt's; give --dir a directory of its own", name.display());
        }
        Self::at(name, trust)
    }

    /// Opens the directory of an existing job: the one named, or the only one in the default place.
    pub fn open(name: Option<&Path>, trust: Trust) -> Result<Self> {
        let name = name.map_or_else(only_job, |name| Ok(name.to_owned()))?;
        fs::read_dir(&name).with_context(|| format!("cannot open {}", name.display()))?;
        ensure!(holds_job(&name), "{} is not a job's checkpoint directory", name.display());
        Self::at(&name, trust)
    }

    fn at(name: &Path, trust: Trust) -> Result<Self> {
        let path = name.canonicalize().with_context(|| format!("cannot open {}", name.display()))?;
        private::check(&path, trust)?;
        Ok(Self { store: Store::open(&path, trust)?, name: name.to_owned(), path, trust })
    }

    pub fn journal(&self) -> PathBuf {
        self.path.join("journal")
    }

    /// What the launches of the running attempt need.
    pub fn steps(&self) -> PathBuf {
        self.path.join("steps")
    }

    /// Where a restart keeps what it cuts off or replaces.
    pub fn kept(&self, attempt: u32) -> PathBuf {
        self.path.join("kept").join(attempt.to_string())
    }

    pub fn has_outputs(&self) -> bool {
        self.path.join(OUTPUTS).exists()
    }

    /// The store that holds what a finished job has left.
    pub fn outputs(&self) -> Result<Store> {
        let path = self.path.join(OUTPUTS);
        private::create_dir(&path)?;
        Ok(Store::open(&path, self.trust)?)
    }

    pub fn summary(&self, id: CheckpointId) -> Result<Summary> {
        minicbor::decode(&self.store.summary(id)?).with_context(|| format!("checkpoint {id} cannot be understood"))
    }

    /// Nothing if no job has started here. If the record is lost or damaged, the newest checkpoint's copy stands in.
    pub fn record(&self) -> Result<Option<Record>> {
        let copy = || {
            self.store.ids().ok()?.into_iter().rev().find_map(|id| self.summary(id).ok()).map(|summary| summary.record)
        };
        match private::read(&self.path.join(RECORD), self.trust) {
            Ok(Some(bytes)) => {
                Ok(Some(minicbor::decode(&bytes).context("the job's record cannot be understood; use a newer ckpt")?))
            }
            Ok(None) => Ok(copy()),
            Err(error) => Ok(Some(copy().filter(|_| error.is_damage()).ok_or(error)?)),
        }
    }

    /// Fails if the record is damaged, though a copy may stand in for it.
    pub fn verify_record(&self) -> ckpt_storage::Result<()> {
        private::read(&self.path.join(RECORD), self.trust).map(drop)
    }

    pub fn write_record(&self, record: &Record) -> Result<()> {
        Ok(private::write(&self.path.join(RECORD), &minicbor::to_vec(record)?)?)
    }
}

fn only_job() -> Result<PathBuf> {
    let entries = fs::read_dir(DEFAULT_PARENT).into_iter().flatten().flatten();
    let mut jobs: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(|dir| holds_job(dir)).collect();
    jobs.sort();
    match jobs.as_slice() {
        [] => bail!("./{DEFAULT_PARENT} holds no job; name the job's checkpoint directory"),
        [only] => Ok(only.clone()),
        _ => bail!(
            "./{DEFAULT_PARENT} holds several jobs; name one: {}",
            jobs.iter().map(|job| job.display().to_string()).collect::<Vec<_>>().join(" ")
        ),
    }
}
