//! One supervisor's share of the segment that is being written, and what it has saved so far.

use super::{Appending, Entry, Journal, LOG, Was};
use crate::files::{Stamp, sync_parent};
use crate::lock;
use anyhow::{Result, ensure};
use ckpt_storage::{Errand, Key, private};
use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long the job's change to a file waits for a directory that may hang.
const PATIENCE: Duration = Duration::from_secs(5);

/// How much of what a path held can be brought back.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Saved {
    /// All of it, if the job only appends.
    Length,
    /// All of it if the job only appends, and anything else will be noticed.
    Digest,
    Whole,
}

pub struct Segment {
    pub dir: PathBuf,
    /// This must exist already.
    base: PathBuf,
    errand: Option<Arc<Mutex<Errand>>>,
    key: Option<Key>,
    pub log: Option<Arc<File>>,
    unsynced: bool,
    pub broken: bool,
    pub count: u64,
    /// That of the latest entry.
    time: i64,
    pub saved: BTreeMap<PathBuf, Saved>,
    /// Files with several names that have an entry under one of them, and whether that is a copy.
    pub linked: HashMap<(u64, u64), bool>,
}

pub fn create(path: &Path) -> std::io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

impl Segment {
    pub fn new(journal: &Journal, name: &Path, errand: &Arc<Mutex<Errand>>) -> Self {
        let (dir, base, key, (saved, linked)) =
            (journal.dir.join(name), journal.base.clone(), journal.key().cloned(), Default::default());
        let errand = journal.may_hang.then(|| errand.clone());
        Self { dir, base, errand, key, log: None, unsynced: false, broken: false, count: 0, time: 0, saved, linked }
    }

    /// Another share, in the journal's spill, that begins as if nothing were saved. Nothing if this is that one, or
    /// if another user has taken its name.
    pub fn spilled(&self, journal: &Journal) -> Option<Self> {
        let dir = journal.spill.join(self.dir.strip_prefix(&journal.dir).ok()?);
        journal.access.trust.check_way(&dir).ok()?;
        let fresh = Self::new(journal, Path::new(""), &Arc::default());
        Some(Self { dir, base: "/".into(), errand: None, time: self.time, ..fresh })
    }

    /// Does something in the segment's directory, unless that hangs.
    pub fn there<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        match &self.errand {
            Some(errand) => lock(errand).run(&self.base, PATIENCE, |_| work())?,
            None => work(),
        }
    }

    pub fn open(&mut self) -> Result<Arc<File>> {
        let (dir, base) = (self.dir.clone(), self.base.clone());
        let create = move || {
            ensure!(base.exists(), "{} has gone", base.display());
            private::create_dir(&dir)?;
            let path = dir.join(LOG);
            let log = File::options().append(true).create_new(true).mode(0o600).open(&path)?;
            path.ancestors().take(3).for_each(sync_parent);
            Ok(Arc::new(log))
        };
        let log = self.log.take().map_or_else(|| self.there(create), Ok)?;
        Ok(self.log.insert(log).clone())
    }

    /// Whether what is at a path can go unrecorded. A file with other names must be put back under this one in place.
    pub fn can_lose(&self, path: &Path, found: &Metadata) -> bool {
        !found.is_dir()
            && self.saved.get(path) == Some(&Saved::Whole)
            && !self.linked.contains_key(&(found.dev(), found.ino()))
    }

    pub fn forget_below(&mut self, top: &Path) {
        let below = self.saved.range(top.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(top));
        below.cloned().collect::<Vec<_>>().iter().for_each(|path| _ = self.saved.remove(path));
    }

    pub fn absent(&mut self, path: &Path) -> Result<()> {
        match self.saved.insert(path.to_owned(), Saved::Whole) {
            Some(Saved::Whole) => Ok(()),
            _ => self.append(path, Was::Absent),
        }
    }

    pub fn append(&mut self, path: &Path, was: Was) -> Result<()> {
        // Losing a fact about appending loses no bytes, and a log that is opened for each line makes many.
        self.unsynced |= !matches!(was, Was::Appended(Appending::Open | Appending::Closed(_)));
        // Another node's clock may be ahead of this one's, but its changes bear its time.
        let changes = path.ancestors().take(2).filter_map(|path| path.symlink_metadata().ok());
        let now = crate::sys::nanoseconds(libc::CLOCK_REALTIME) as i64;
        self.time = changes.map(|found| Stamp::of(&found).changed).fold(self.time.max(now), i64::max) + 1;
        let entry = Entry { path: path.into(), was, time: self.time }.framed(self.key.as_ref())?;
        let log = self.open()?;
        self.there(move || Ok((&*log).write_all(&entry)?))
    }

    pub fn sync(&mut self) -> Result<()> {
        if std::mem::take(&mut self.unsynced) {
            let log = self.open()?;
            self.there(move || Ok(log.sync_data()?))?;
        }
        Ok(())
    }
}
