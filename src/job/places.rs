//! The stores of a job, at both levels.
//!
//! The first supervisor's image is in the store [`TOP`], and those of each node's ranks in a store of their own. In `DIR`
//! the former is `DIR` itself. A node has those that it has written, and copies or parity of its neighbours'.

use super::owner::host;
use super::{JobDir, entries, short_hash};
use anyhow::{Context, Result, ensure};
use ckpt_core::types::BytePath;
use ckpt_storage::{Access, Errand, Fingerprint, Store, private};
use minicbor::{Decode, Encode};
use std::collections::BTreeSet;
use std::fs;
use std::num::NonZeroU64;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const TOP: &str = "top";
pub const PARITY: &str = ".parity";
/// Among the runs of a job on a local disk, a link to its `DIR`.
pub const ORIGIN: &str = "origin";
pub(super) const NODES: &str = "nodes";
/// How long a local disk may take over anything.
pub const LOCAL_PATIENCE: Duration = Duration::from_secs(10);
/// So many local places are remembered, where each attempt is given another.
const LOCALS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode, clap::ValueEnum)]
#[cbor(index_only)]
pub enum Redundancy {
    #[n(0)]
    None,
    /// Each node keeps a copy of another's
    #[default]
    #[n(1)]
    Partner,
    /// Up to eight nodes keep parity of each other's
    #[n(2)]
    Parity,
}

/// How a job is stored. None of it is secret, since draining needs no key.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Levels {
    /// The last is written to.
    #[n(0)]
    locals: Vec<Local>,
    #[n(1)]
    pub redundancy: Redundancy,
    /// Bytes a second, for each node.
    #[n(2)]
    pub drain_rate: Option<NonZeroU64>,
    #[n(3)]
    pub key: Option<(BytePath, Fingerprint)>,
}

/// `--local-dir`/`job`/`run`, which has a directory of stores for each host that sees it.
#[derive(Clone, Debug, Encode, Decode)]
struct Local {
    #[n(0)]
    given: BytePath,
    /// Follows from the user and the path of `DIR`.
    #[n(1)]
    job: String,
    #[n(2)]
    run: String,
    /// That of `DIR`. A copy of it, even in the same place, only reads here.
    #[n(3)]
    inode: u64,
}

impl Local {
    fn of(dir: &Path, given: &Path) -> Self {
        let job = format!("{}/{}", user_directory(nix::unistd::geteuid()), short_hash(&[dir.as_os_str().as_bytes()]));
        let (run, inode) = (format!("{:016x}", rand::random::<u64>()), dir.metadata().map_or(0, |dir| dir.ino()));
        Self { given: given.into(), job, run, inode }
    }

    fn belongs_to(&self, dir: &Path) -> bool {
        let own = Self::of(dir, &self.given);
        (&own.job, own.inode) == (&self.job, self.inode)
    }

    fn path(&self) -> PathBuf {
        self.given.join(&self.job).join(&self.run)
    }

    /// Other users may write in the directory that was given.
    fn check(&self, access: &Access) -> Result<()> {
        access.trust.check_way(&self.given)?;
        for step in self.given.join(&self.job).ancestors().take(2).collect::<Vec<_>>().into_iter().rev() {
            ensure!(!step.is_symlink(), "{} is a symbolic link", step.display());
            private::check(step, access.trust)?;
        }
        Ok(())
    }

    fn make(&self, dir: &Path, access: &Access) -> Result<()> {
        let top = self.given.join(&self.job);
        let user = top.parent().unwrap_or(&top);
        private::create_dir_among_others(user, access.trust)?;
        ensure!(!user.is_symlink(), "{} is a symbolic link", user.display());
        private::check(user, access.trust).and_then(|()| private::create_dir(&top))?;
        self.check(access)?;
        private::create_dir(&self.path().join(host()))?;
        _ = std::os::unix::fs::symlink(dir, top.join(ORIGIN));
        Ok(())
    }
}

/// What a user's directory in `--local-dir` is called.
pub fn user_directory(user: nix::unistd::Uid) -> String {
    format!("ckpt-{user}")
}

/// Removes a host's directory of stores if it is empty, and so on up to the user's.
pub fn remove_if_vacant(root: &Path) {
    root.ancestors().take(2).for_each(|dir| _ = fs::remove_dir(dir));
    if let Some(top) = root.ancestors().nth(2).filter(|top| entries(top).all(|entry| entry.ends_with(ORIGIN))) {
        _ = fs::remove_file(top.join(ORIGIN));
        top.ancestors().take(2).for_each(|dir| _ = fs::remove_dir(dir));
    }
}

impl Levels {
    pub fn has_local(&self) -> bool {
        !self.locals.is_empty()
    }

    /// Chooses where an attempt in `dir` writes: under `given`, or else under what the last was given.
    pub fn choose_local(&mut self, dir: &Path, given: Option<&Path>) -> Result<()> {
        let last = self.locals.last();
        let Some(given) = given.or(last.map(|last| &*last.given)).map(std::path::absolute).transpose()? else {
            return Ok(());
        };
        if last.is_none_or(|last| *last.given != given || !last.belongs_to(dir)) {
            self.locals.push(Local::of(dir, &given));
            self.locals.drain(..self.locals.len().saturating_sub(LOCALS));
        }
        Ok(())
    }

    /// `dir` has been made anew under the running job.
    pub fn follow(&mut self, dir: &Path) {
        _ = self.locals.last_mut().map(|last| last.inode = Local::of(dir, &last.given).inode);
    }
}

/// A directory of local stores.
#[derive(Clone)]
pub(super) struct Root {
    path: PathBuf,
    /// Whether it was written for this very `DIR`.
    is_ours: bool,
}

fn names(dir: &Path) -> impl Iterator<Item = String> + use<> {
    entries(dir).filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()))
}

impl JobDir {
    /// Finds what this node has. A disk that does not answer counts as empty.
    pub(super) fn find_roots(&self) -> Vec<Root> {
        let (locals, dir, access) = (self.levels.locals.clone(), self.path.clone(), self.access.clone());
        let Some(last) = locals.last().map(Local::path) else { return Vec::new() };
        let ours: Vec<bool> = locals.iter().map(|local| local.belongs_to(&dir)).collect();
        let own = self.own_root();
        let look = move |_: &_| {
            let mut roots = Vec::new();
            for (local, is_ours) in locals.iter().zip(ours).rev() {
                let own = own.clone().filter(|own| own.starts_with(local.path()));
                let others =
                    entries(&local.path()).filter(|path| Some(path) != own.as_ref() && local.check(&access).is_ok());
                roots.extend(own.clone().into_iter().chain(others).map(|path| Root { path, is_ours }));
            }
            roots
        };
        let found = Errand::default().run(&last, LOCAL_PATIENCE, look);
        found.inspect_err(|error| crate::output::alert(error)).unwrap_or_default()
    }

    fn own_root(&self) -> Option<PathBuf> {
        Some(self.levels.locals.last()?.path().join(host()))
    }

    /// What the user has named as `--local-dir`.
    pub fn local_name(&self) -> &Path {
        self.levels.locals.last().map_or(&self.name, |local| &local.given)
    }

    fn store_at(&self, base: &Path, below: impl AsRef<Path>, name: &str) -> Store {
        let key = self.access.key.clone().filter(|_| !name.ends_with(PARITY));
        Store::at(base, below, &Access { key, ..self.access })
    }

    pub fn shared(&self, name: &str) -> Store {
        self.store_at(&self.path, if name == TOP { PathBuf::new() } else { Path::new(NODES).join(name) }, name)
    }

    /// The names of the nodes' stores in `DIR`.
    pub fn shared_names(&self) -> impl Iterator<Item = String> + use<> {
        names(&self.path.join(NODES))
    }

    /// The local store that this node writes to. Its disk may have been wiped since the last time.
    pub fn own(&self, name: &str) -> Result<Store> {
        let (local, root) = self.levels.locals.last().zip(self.own_root()).context("the job has no --local-dir")?;
        // A job that ends removes the user's directory if it is empty.
        local.make(&self.path, &self.access).or_else(|_| local.make(&self.path, &self.access))?;
        Ok(self.store_at(&root, name, name))
    }

    /// The local stores of this name that can be read here.
    pub fn held(&self, name: &str) -> Vec<Store> {
        self.roots.iter().map(|root| self.store_at(&root.path, name, name)).collect()
    }

    /// Those of them that were written for this very `DIR`, and not for the original of a copy.
    pub fn held_for_us(&self, name: &str) -> Vec<Store> {
        self.roots.iter().filter(|root| root.is_ours).map(|root| self.store_at(&root.path, name, name)).collect()
    }

    pub fn held_names(&self) -> BTreeSet<String> {
        self.roots.iter().flat_map(|root| names(&root.path)).collect()
    }

    /// The local stores that this node may change, with their names.
    pub fn tended(&self) -> Vec<(String, Store)> {
        let own = self.roots.iter().filter(|root| root.is_ours && root.path.ends_with(host()));
        own.flat_map(|root| names(&root.path).map(|name| (name.clone(), self.store_at(&root.path, &name, &name))))
            .filter(|(_, store)| self.access.trust.check_way(store.path()).is_ok())
            .collect()
    }

    /// Removes what earlier runs in this `DIR` have left on this node, and then any directories that are empty.
    pub fn clear_former_runs(&self) {
        // `DIR` itself may be hung.
        let is_ours = |local: &Local| self.roots.iter().any(|root| root.is_ours && root.path.starts_with(local.path()));
        for local in self.levels.locals.iter().filter(|local| is_ours(local) && local.check(&self.access).is_ok()) {
            let (top, is_known) = (local.given.join(&local.job), |run: &PathBuf| {
                self.levels.locals.iter().any(|local| local.path() == *run)
            });
            entries(&top)
                .filter(|run| !is_known(run) && !run.ends_with(ORIGIN))
                .for_each(|run| _ = fs::remove_dir_all(run));
            remove_if_vacant(&local.path().join(host()));
        }
    }
}
