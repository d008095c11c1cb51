//! Keeps what a restart cuts off or replaces.

use super::{Stamp, Unsynced, open_own};
use anyhow::{Context, Result};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// A directory that mirrors the paths of the files whose bytes it keeps. It is made when first needed.
pub struct Aside {
    root: PathBuf,
    kept: Vec<PathBuf>,
    /// The files, as they were, that have been copied ahead from these offsets on.
    ahead: HashSet<(Stamp, u64)>,
}

impl Aside {
    pub fn new(root: PathBuf) -> Self {
        Self { root, kept: Vec::new(), ahead: HashSet::new() }
    }

    /// Says where things were kept, if any were.
    pub fn note(&self) -> Option<String> {
        let first = self.kept.first()?.display();
        let others = match self.kept.len() - 1 {
            0 => String::new(),
            1 => " and 1 other file".into(),
            count => format!(" and {count} other files"),
        };
        Some(format!("rolled back {first}{others}; what was cut off or replaced is kept in {}", self.root.display()))
    }

    fn place(&mut self, path: &Path, suffix: &str) -> Result<PathBuf> {
        let mut place = self.root.join(path.strip_prefix("/").unwrap_or(path));
        // One name may have been a file at one time and a directory at another, and may be as long as a name can be.
        if place.parent().is_none_or(|parent| ckpt_storage::private::create_dir(parent).is_err())
            || path.file_name().is_none_or(|name| name.len() > 200)
        {
            ckpt_storage::private::create_dir(&self.root)?;
            place = self.root.join(self.kept.len().to_string());
        }
        place.as_mut_os_string().push(suffix);
        let numbered = (1..)
            .map(|number| if number == 1 { place.clone() } else { place.with_added_extension(number.to_string()) });
        if self.kept.last().is_none_or(|last| last != path) {
            self.kept.push(path.to_owned());
        }
        numbered.into_iter().find(|place| place.symlink_metadata().is_err()).context("no name is free")
    }

    /// Durably copies a file from `offset` on.
    pub fn copy(&mut self, path: &Path, offset: u64) -> Result<()> {
        let is_done = path.metadata().is_ok_and(|file| self.ahead.remove(&(Stamp::of(&file), offset)));
        if is_done { Ok(()) } else { self.copy_ahead([(path, offset)]).map(|()| self.forget_ahead(path, offset)) }
    }

    fn forget_ahead(&mut self, path: &Path, offset: u64) {
        _ = path.metadata().map(|file| self.ahead.remove(&(Stamp::of(&file), offset)));
    }

    /// Does the work of many calls of [`copy`](Self::copy) with one sync.
    pub fn copy_ahead<'a>(&mut self, files: impl IntoIterator<Item = (&'a Path, u64)>) -> Result<()> {
        let (mut unsynced, mut copied) = (Unsynced::default(), Vec::new());
        for (path, offset) in files {
            let mut copy = || -> Result<()> {
                let mut source = open_own(path, libc::O_RDONLY)?;
                let stamp = Stamp::of(&source.metadata()?);
                if stamp.size <= offset {
                    return Ok(());
                }
                let place = self.place(path, if offset == 0 { "" } else { ".tail" })?;
                let mut copy = File::options().write(true).create_new(true).mode(0o600).open(&place)?;
                source.seek(SeekFrom::Start(offset))?;
                std::io::copy(&mut source, &mut copy).inspect_err(|_| _ = fs::remove_file(&place))?;
                place.ancestors().take(2).for_each(|made| unsynced.add(made));
                copied.push((stamp, offset));
                Ok(())
            };
            copy().with_context(|| format!("cannot keep what would be cut from {}", path.display()))?;
        }
        unsynced.sync().map(|()| self.ahead.extend(copied))
    }

    /// Takes whatever is at `path` out of the way, unless that is a directory. Only a regular file has bytes to keep.
    pub fn take(&mut self, path: &Path) -> Result<()> {
        let Ok(found) = path.symlink_metadata() else { return Ok(()) };
        if found.is_file() && found.len() > 0 {
            if found.nlink() == 1
                && found.dev() == self.root.ancestors().find_map(|dir| dir.metadata().ok()).map_or(0, |dir| dir.dev())
            {
                let place = self.place(path, "")?;
                if fs::rename(path, &place).is_ok() {
                    return Ok(fs::set_permissions(place, fs::Permissions::from_mode(0o600))?);
                }
            }
            self.copy(path, 0)?;
        }
        fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
    }
}
