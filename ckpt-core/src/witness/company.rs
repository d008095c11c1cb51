//! What the witnesses of one job's ranks tell each other. A file that one has read is no input if another writes it.

use super::Witness;
use crate::capture::Job;
use crate::files::Unsynced;
use crate::types::BytePath;
use anyhow::Result;
use minicbor::{Decode, Encode};
use nix::sys::statfs::{
    BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC, statfs,
};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

/// What a rank that has ended has done with files.
#[derive(Debug, Default, Encode, Decode)]
pub struct Legacy {
    #[n(0)]
    inputs: Vec<BytePath>,
    #[n(1)]
    written: Vec<BytePath>,
    #[n(2)]
    scratch: Vec<BytePath>,
    #[n(3)]
    outlets: Vec<(i32, BytePath)>,
}

/// Whether other nodes have another file at this path, or none. They all see `shared`, which is
/// always the same and may hang, and so is looked at once.
pub fn is_nodes_own(path: &Path, shared: &Path) -> bool {
    let Some((place, found)) = path.ancestors().find_map(|place| Some((place, place.metadata().ok()?))) else {
        return false;
    };
    let local = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC];
    static DEVICE: std::sync::OnceLock<Option<u64>> = std::sync::OnceLock::new();
    DEVICE.get_or_init(|| shared.metadata().ok().map(|shared| shared.dev())).is_some_and(|shared| shared != found.dev())
        && statfs(place).is_ok_and(|system| local.contains(&system.filesystem_type()))
}

impl Witness {
    /// The inputs that the job itself may have written, since they have changed after it `began`.
    pub fn doubtful_inputs(&self, began: SystemTime) -> impl Iterator<Item = BytePath> {
        let is_old = move |path: &Path| path.metadata().and_then(|file| file.modified()).is_ok_and(|time| time < began);
        self.inputs.paths().filter(move |path| !is_old(path)).map(BytePath::from)
    }

    pub fn has_written(&self, path: &Path) -> bool {
        self.inputs.written().contains(path)
    }

    pub fn written_elsewhere(&mut self, path: &Path) {
        self.inputs.changing(path, true);
    }

    /// Makes what the rank has written durable, since no checkpoint will.
    pub fn bequeath(&mut self, job: &Job) -> Result<Legacy> {
        let mut unsynced = Unsynced::default();
        _ = self.catch_up();
        self.seek_outlets(job);
        self.take_unsynced(&mut unsynced);
        unsynced.sync()?;
        let (inputs, written) =
            (self.inputs.paths().map(BytePath::from), self.inputs.written().iter().map(BytePath::from));
        let scratch = self.scratch.iter().filter(|path| path.exists()).map(BytePath::from);
        let outlets = self.outlets.iter().map(|(number, path)| (*number, path.into())).collect();
        Ok(Legacy { inputs: inputs.collect(), written: written.collect(), scratch: scratch.collect(), outlets })
    }

    pub fn inherit(&mut self, legacy: &Legacy) {
        legacy.written.iter().for_each(|path| self.written_elsewhere(path));
        legacy.inputs.iter().for_each(|path| self.reading(path, false));
        legacy.scratch.iter().for_each(|path| self.adopt(path));
        self.outlets.extend(legacy.outlets.iter().map(|(number, path)| (*number, path.0.clone())));
    }
}
