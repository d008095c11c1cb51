//! The directory that holds a checkpoint, and its place in the page cache.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

pub const IMAGES: &str = "ck";

/// Empties the directory, and lets the disk finish earlier work.
pub fn reset() -> Result<()> {
    if Path::new(IMAGES).exists() {
        fs::remove_dir_all(IMAGES)?;
    }
    DirBuilder::new().mode(0o700).create(IMAGES)?;
    Ok(nix::unistd::syncfs(File::open(IMAGES)?)?)
}

pub fn files() -> Result<Vec<PathBuf>> {
    let (mut folders, mut files) = (vec![PathBuf::from(IMAGES)], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            match entry.file_type()? {
                kind if kind.is_dir() => folders.push(entry.path()),
                kind if kind.is_file() => files.push(entry.path()),
                _ => {}
            }
        }
    }
    Ok(files)
}

fn for_each_file(action: impl Fn(File) -> io::Result<()>) -> Result<()> {
    Ok(files()?.iter().try_for_each(|path| action(File::open(path)?))?)
}

pub fn bytes() -> Result<u64> {
    files()?.iter().map(|path| Ok(fs::metadata(path)?.len())).sum()
}

pub fn sync() -> Result<()> {
    for_each_file(|file| file.sync_all())
}

pub fn cache() -> Result<()> {
    for_each_file(|mut file| io::copy(&mut file, &mut io::sink()).map(drop))
}

pub fn evict() -> Result<()> {
    sync()?;
    for_each_file(|file| Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?))
}
