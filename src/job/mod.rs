//! A job's checkpoint directory. `docs/format.md` describes what is in it.

mod files;
mod identity;
mod launcher;
mod ledger;
pub mod lines;
pub mod owner;
mod places;
mod record;
mod retention;
mod steps;
mod summary;
mod times;
mod veil;

pub use files::{entries, is_older, short_hash};
pub use identity::{Identity, find_program};
pub use launcher::{is_placement, without_placement};
pub use ledger::{Checkpoint, Ledger};
pub use places::{LOCAL_PATIENCE, Levels, ORIGIN, PARITY, Redundancy, TOP, remove_if_vacant, user_directory};
pub use record::{Directive, Ending, Obituary, Record};
pub use retention::Retention;
pub use steps::{Launcher, SavedStep, Shard, StepId};
pub use summary::{Summary, Totals};

use crate::ranks::protocol::Facts;
use anyhow::{Context, Result, bail, ensure};
use ckpt_core::journal::Journal;
use ckpt_storage::{Access, Key, Store, Trust, private};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

const DEFAULT_PARENT: &str = "checkpoints";
const RECORD: &str = "job";
const OUTPUTS: &str = "outputs";
const OBITUARY: &str = "obituary";
const OWNERS: &str = "owners";

#[derive(Clone)]
pub struct JobDir {
    /// Absolute, and with no symbolic link in it.
    pub path: PathBuf,
    /// As the user gave it.
    pub name: PathBuf,
    /// It has no key until it is [`unlock`](Self::unlock)ed.
    pub access: Access,
    /// The top store in `DIR`.
    pub store: Store,
    pub levels: Levels,
    roots: Vec<places::Root>,
    /// Where the journal goes while `DIR` cannot take it.
    pub spill: PathBuf,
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
        private::create_dir_among_others(name, trust)?;
        // One that the user has made for the purpose becomes as private as one that we make.
        if fs::read_dir(name).is_ok_and(|mut entries| entries.next().is_none())
            && name.metadata()?.uid() == nix::unistd::geteuid().as_raw()
        {
            fs::set_permissions(name, fs::Permissions::from_mode(0o700))?;
        }
        let ours = ["packs", "journal", "kept", OUTPUTS, "requests", places::NODES, ledger::PENDING, "steps"]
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
        trust.check_way(&name)?;
        fs::read_dir(&name).with_context(|| format!("cannot open {}", name.display()))?;
        ensure!(holds_job(&name), "{} is not a job's checkpoint directory", name.display());
        Self::at(&name, trust)
    }

    fn at(name: &Path, trust: Trust) -> Result<Self> {
        let path = name.canonicalize().with_context(|| format!("cannot open {}", name.display()))?;
        private::check(&path, trust)?;
        let mut dir = Self::bare(path, name, trust);
        // Whoever needs the record finds out what is wrong with it.
        _ = dir.record().map(|record| record.map(|record| dir.follow(&record)));
        Ok(dir)
    }

    fn bare(path: PathBuf, name: &Path, trust: Trust) -> Self {
        let (access, spill) = (Access { trust, key: None }, path.join("spill"));
        Self {
            store: Store::at(&path, "", &access),
            name: name.into(),
            path,
            access,
            levels: Levels::default(),
            roots: Vec::new(),
            spill,
        }
    }

    /// The directory as a rank sees it.
    pub fn of_rank(facts: &Facts) -> Result<Self> {
        let mut dir = Self {
            levels: facts.levels.clone(),
            spill: facts.spill.0.clone(),
            ..Self::bare(facts.dir.0.clone(), &facts.dir, facts.trust)
        };
        dir.set_key(
            facts
                .levels
                .key
                .as_ref()
                .map(|(file, _)| Key::read(file))
                .transpose()
                .context("every node must see the key file")?,
        );
        dir.access.check_key(&dir.path, facts.levels.key.as_ref().map(|(_, fingerprint)| *fingerprint))?;
        dir.roots = dir.find_roots();
        Ok(dir)
    }

    /// Takes over the places that a record names.
    pub fn follow(&mut self, record: &Record) {
        self.spill = record.spill().unwrap_or(self.spill.clone());
        self.levels = record.levels.clone();
        self.roots = self.find_roots();
    }

    pub fn set_key(&mut self, key: Option<Key>) {
        self.access.key = key;
        self.store = self.shared(TOP);
    }

    /// Reads the job's key, if it has one, from `file` or else from where it last was.
    pub fn unlock(&mut self, file: Option<&Path>) -> Result<()> {
        let (last, fingerprint) = self.levels.key.clone().unzip();
        let key = match (file, last) {
            (Some(file), _) => Some(Key::read(file)?),
            (None, Some(last)) => Some(
                Key::read(&last)
                    .with_context(|| format!("{} is encrypted; give its key with --key-file", self.name.display()))?,
            ),
            (None, None) => return Ok(()),
        };
        self.set_key(key);
        self.access.check_key(&self.name, fingerprint)?;
        self.spill = self.record()?.and_then(|record| record.spill()).unwrap_or(self.spill.clone());
        Ok(())
    }

    pub fn journal(&self) -> Journal {
        let mut journal = Journal::new(&self.path, self.spill.clone(), &self.access);
        journal.may_hang = self.levels.has_local();
        journal
    }

    /// What the launches of the running attempt need. The dynamic linker checks no signature, so with a key, which is
    /// there for when `DIR` is not trusted, this is under the user's home.
    pub fn steps(&self) -> PathBuf {
        let home = ckpt_policy::state_directory().filter(|_| self.has_key());
        let name = || format!("steps-{}", short_hash(&[self.path.as_os_str().as_encoded_bytes()]));
        home.map_or_else(|| self.path.join("steps"), |home| home.join(name()))
    }

    pub fn has_key(&self) -> bool {
        self.access.key.is_some() || self.levels.key.is_some()
    }

    /// Where a restart keeps what it cuts off or replaces.
    pub fn kept(&self, attempt: u32) -> PathBuf {
        self.path.join("kept").join(attempt.to_string())
    }

    /// The store that holds what a finished job has left.
    pub fn outputs(&self) -> Store {
        Store::at(&self.path, OUTPUTS, &self.access)
    }

    /// Nothing if no job has started here. If the record is lost or damaged, the newest checkpoint's copy stands in.
    pub fn record(&self) -> Result<Option<Record>> {
        let copy = || {
            let mut checkpoints =
                self.store.ids().ok()?.into_iter().rev().flat_map(|id| self.store.label(id)).flat_map(Checkpoint::new);
            checkpoints.find_map(|checkpoint| checkpoint.summary.record.clone().unveiled(&self.access).ok())
        };
        match self.own_record() {
            Ok(record) => Ok(record.or_else(copy)),
            Err(error) => Ok(Some(copy().filter(|_| ckpt_restart::is_damage(&error)).ok_or(error)?)),
        }
    }

    fn own_record(&self) -> Result<Option<Record>> {
        let Some(bytes) = private::read(&self.path.join(RECORD), self.access.trust)? else { return Ok(None) };
        let record: Record =
            minicbor::decode(&bytes).context("the job's record cannot be understood; use a newer ckpt")?;
        record.unveiled(&self.access).map(Some)
    }

    /// Fails if the record is damaged, though a copy may stand in for it.
    pub fn verify_record(&self) -> Result<()> {
        self.own_record().map(drop)
    }

    pub fn write_record(&self, record: &Record) -> Result<()> {
        Ok(private::write(&self.path.join(RECORD), &minicbor::to_vec(record.clone().veiled(&self.access)?)?)?)
    }

    /// What an epilog has found of the last attempt.
    pub fn obituary(&self, record: &Record) -> Option<Obituary> {
        let obituary: Obituary =
            minicbor::decode(&private::read(&self.path.join(OBITUARY), self.access.trust).ok()??).ok()?;
        Some(obituary).filter(|obituary| {
            obituary.attempt == record.attempts && times::check(OBITUARY, [times::since_1970(obituary.found)]).is_ok()
        })
    }

    pub fn write_obituary(&self, obituary: &Obituary) -> Result<()> {
        Ok(private::write(&self.path.join(OBITUARY), &minicbor::to_vec(obituary)?)?)
    }

    /// Removes every checkpoint, for a job that starts over. Gives how many there were.
    pub fn clear(&self) -> Result<usize> {
        let mut ledger = self.ledger()?;
        let count = std::mem::take(&mut ledger.entries).len();
        if count > 0 || self.path.join(places::NODES).exists() {
            self.sweep_shared(&ledger, ckpt_storage::Standing::Owner, |_| false)?;
        }
        self.journal().forget_before(u64::MAX)?;
        _ = fs::remove_file(self.path.join(OBITUARY));
        _ = self.sweep_local(&Retention::local(&ledger, Default::default()), |_| true);
        self.outputs().retain(|_| false).map(|_| count).map_err(Into::into)
    }
}

fn only_job() -> Result<PathBuf> {
    let mut jobs: Vec<PathBuf> = entries(DEFAULT_PARENT.as_ref()).filter(|dir| holds_job(dir)).collect();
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
