//! A memory limit such as a scheduler sets. It needs root.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A memory cgroup. In the first version it lies within this process's own.
pub struct Limit(PathBuf);

impl Limit {
    pub fn new(name: &str, mebibytes: usize) -> Result<Self> {
        let groups = fs::read_to_string("/proc/self/cgroup")?;
        let (parent, file) = match groups.lines().find_map(|line| line.split_once(":memory:/")) {
            Some((_, own)) => (Path::new("/sys/fs/cgroup/memory").join(own), "memory.limit_in_bytes"),
            None => ("/sys/fs/cgroup".into(), "memory.max"),
        };
        let group = Self(parent.join(format!("ckpt-{name}-{:x}", rand::random::<u32>())));
        fs::create_dir(&group.0)
            .and_then(|()| fs::write(group.0.join(file), format!("{mebibytes}M")))
            .context("cannot make a memory cgroup")?;
        Ok(group)
    }

    /// A process joins by writing its id here.
    pub fn members(&self) -> PathBuf {
        self.0.join("cgroup.procs")
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        _ = fs::remove_dir(&self.0);
    }
}
