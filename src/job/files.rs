//! Listing, ageing and naming the small files that jobs keep.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Those that can be read.
pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn is_older(path: &Path, age: Duration) -> bool {
    path.symlink_metadata()
        .and_then(|found| found.modified())
        .is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed > age))
}

pub fn short_hash(parts: &[&[u8]]) -> String {
    blake3::hash(&parts.join(&0)).to_hex()[..16].into()
}
