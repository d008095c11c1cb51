//! The right to change a store, without file locks or trust in clocks.
//!
//! Whoever changes a store has a directory of its own there. New files are renamed out of it, and old ones into it. It
//! first removes everyone else's directory, so whoever it has displaced, on any host, can neither add nor delete a file.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use crate::error::{Context, if_present};
use crate::file::{self, Draft};
use crate::{Error, Result, Store, id, lock};

const SUFFIX: &str = ".turn";
const GUEST_SUFFIX: &str = ".guest.turn";
/// A turn that has ended leaves its directory under this name, so that the next needs no space.
const IDLE: &str = "idle";
/// A guest takes a turn that has been still for this long to be dead.
const STILL: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(20);

/// The directories of this process's turns.
static TAKEN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Who gives way. A turn that is taken from someone fails that one's work, and harms nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    /// To nobody.
    #[default]
    Owner,
    /// To the rest of its own process.
    Background,
    /// To other guests, and to the owner if that may be alive.
    #[allow(missing_docs)]
    Guest { owner_lives: bool },
}

pub(crate) struct Turn {
    pub store: Store,
    dir: PathBuf,
    /// Whether another was cut short, and may have left a pack that nothing needs.
    pub has_displaced: bool,
}

fn is_active(dir: &Path) -> bool {
    let files = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut times = files.chain([dir.into()]).filter_map(|path| path.symlink_metadata().ok()?.modified().ok());
    times.any(|time| time.elapsed().unwrap_or_else(|ahead| ahead.duration()) < STILL)
}

impl Turn {
    /// Makes the store if need be.
    pub fn take(store: &Store) -> Result<Self> {
        store.create()?;
        loop {
            if let Some(turn) = Self::try_to_take(store)? {
                return Ok(turn);
            }
            // Two guests that have given way to each other must not meet again.
            sleep(POLL + POLL * u32::from(id::random::<1>()[0]) / 64);
        }
    }

    fn try_to_take(store: &Store) -> Result<Option<Self>> {
        let suffix = if matches!(store.standing, Standing::Guest { .. }) { GUEST_SUFFIX } else { SUFFIX };
        let (parent, name) = (store.manifests(), format!("{:016x}{suffix}", u64::from_le_bytes(id::random())));
        let mut taken = lock(&TAKEN);
        if store.standing == Standing::Background && taken.iter().any(|dir| dir.parent() == Some(&parent)) {
            return Ok(None);
        }
        taken.push(parent.join(&name));
        drop(taken);
        let mut turn = Self { store: store.clone(), dir: parent.join(&name), has_displaced: false };
        if fs::rename(parent.join(IDLE), &turn.dir).is_err() {
            // On a full disk, a dead turn's directory is the only room for this one.
            file::make_dir(&turn.dir).or_else(|_| turn.displace_others().and_then(|_| file::make_dir(&turn.dir)))?;
        }
        Ok(turn.displace_others()?.then_some(turn))
    }

    /// False if it has to give way.
    fn displace_others(&mut self) -> Result<bool> {
        let parent = self.store.manifests();
        for name in file::list(&parent, self.store.access.trust)?.iter().filter(|name| name.ends_with(SUFFIX)) {
            let other = parent.join(name);
            match self.store.standing {
                _ if other == self.dir => continue,
                Standing::Guest { owner_lives }
                    if (owner_lives || name.ends_with(GUEST_SUFFIX)) && is_active(&other) =>
                {
                    return Ok(false);
                }
                _ => self.has_displaced = true,
            }
            // Its holder may be adding a file just now.
            let mut tries = (0..8).map(|_| if_present(fs::remove_dir_all(&other)));
            let removed = tries
                .find(|outcome| !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::DirectoryNotEmpty));
            removed.unwrap_or_else(|| Err(ErrorKind::ResourceBusy.into())).cannot("remove", &other)?;
        }
        Ok(true)
    }

    /// Says what an error comes of, if the turn has been taken away.
    pub fn explain(&self, error: Error) -> Error {
        if self.dir.exists() { error } else { Error::Displaced { path: self.store.dir.to_path_buf() } }
    }

    pub fn draft(&self) -> Result<Draft> {
        Draft::create(&self.dir).map_err(|error| self.explain(error))
    }

    /// Returns the length that the file had, or zero if there was none.
    pub fn delete(&self, path: &Path) -> Result<u64> {
        let doomed = self.dir.join("doomed");
        match fs::rename(path, &doomed) {
            Err(error) if path.symlink_metadata().is_ok() => {
                Err(error).cannot("remove", path).map_err(|error| self.explain(error))
            }
            _ => file::delete(&doomed),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let is_empty = fs::read_dir(&self.dir).is_ok_and(|mut entries| entries.next().is_none());
        if !is_empty || fs::rename(&self.dir, self.store.manifests().join(IDLE)).is_err() {
            let _ = fs::remove_dir_all(&self.dir);
        }
        lock(&TAKEN).retain(|dir| *dir != self.dir);
    }
}
