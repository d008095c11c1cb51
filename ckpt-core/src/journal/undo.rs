//! Takes back what the journal records, newest first.
//!
//! Undoing an entry twice does no harm, except across a rename. So the log is cut back around each of those, and a
//! rollback that is interrupted can be run again.

use super::{Appending, Entry, LOG, Was, digest, repeated, segments};
use crate::files::{Aside, Stamp, Unsynced, cut, open_own, sync_parent};
use crate::types::PathMap;
use anyhow::{Context, Result, bail, ensure};
use ckpt_storage::{Trust, private};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::sys::stat::{Mode, SFlag, mknod};
use std::collections::{HashMap, HashSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// All that the job has done to its files since a checkpoint.
#[derive(Default)]
pub struct History {
    /// Oldest first, each with its entries and their offsets.
    segments: Vec<(u64, PathBuf, Vec<(u64, Entry)>)>,
    touched: HashSet<PathBuf>,
    /// The paths whose state on disk says nothing about one entry, because they have been renamed or have several.
    reused: HashSet<PathBuf>,
    shared: HashSet<PathBuf>,
    died: Option<SystemTime>,
}

impl History {
    /// Reads the segments from `first` on. `map` tells where the paths of a segment are now. A file that was modified
    /// after `died` was not modified by the job.
    pub fn read(
        dir: &Path,
        first: u64,
        map: impl Fn(u64) -> PathMap,
        trust: Trust,
        died: Option<SystemTime>,
    ) -> Result<Self> {
        let (mut history, mut appending) = (Self { died, ..Self::default() }, HashMap::new());
        for (number, segment) in segments(dir).into_iter().filter(|(number, _)| *number >= first) {
            let (log, map) = (segment.join(LOG), map(number));
            [dir, &segment, &log]
                .into_iter()
                .filter(|path| path.exists())
                .try_for_each(|path| private::check(path, trust))?;
            let mut entries = Entry::read_all(&segment)?;
            for (_, Entry { path, was }) in &mut entries {
                path.0 = map.apply(path);
                match was {
                    Was::Appended(Appending::Shared) => _ = history.shared.insert(path.0.clone()),
                    Was::Appended(state) => _ = appending.insert(path.0.clone(), *state),
                    Was::Moved { to, .. } => {
                        to.0 = map.apply(to);
                        history.touched.extend([path.0.clone(), to.0.clone()]);
                        history.reused.extend([path.0.clone(), to.0.clone()]);
                    }
                    _ => {
                        appending.remove(&path.0);
                        if !history.touched.insert(path.0.clone()) && !matches!(was, Was::Shorter { .. }) {
                            history.reused.insert(path.0.clone());
                        }
                    }
                }
                if matches!(was, Was::Shorter { digest: None, .. }) && history.modified_since_death(path) {
                    history.shared.insert(path.0.clone());
                }
            }
            history.segments.push((number, segment, entries));
        }
        let grown = |(path, state): (PathBuf, Appending)| match state {
            Appending::Closed(size) if path.metadata().is_ok_and(|file| file.len() > size) => Some(path),
            _ => None,
        };
        history.shared.extend(appending.into_iter().filter_map(grown));
        Ok(history)
    }

    /// The first segment that has anything to undo. Checkpoints that start later ones build on what is undone.
    pub fn first_change(&self) -> Option<u64> {
        let changes =
            |entries: &[(u64, Entry)]| entries.iter().any(|(_, entry)| !matches!(entry.was, Was::Appended(_)));
        self.segments.iter().find(|(_, _, entries)| changes(entries)).map(|(number, ..)| *number)
    }

    /// Whether undoing may change what is at `path`.
    pub fn covers(&self, path: &Path) -> bool {
        self.touched.contains(path) || self.is_reused(path)
    }

    fn is_reused(&self, path: &Path) -> bool {
        path.ancestors().any(|path| self.reused.contains(path))
    }

    fn modified_since_death(&self, path: &Path) -> bool {
        let modified = path.symlink_metadata().ok().filter(|file| file.is_file()).and_then(|file| file.modified().ok());
        modified.zip(self.died).is_some_and(|(modified, died)| modified > died)
    }

    /// Fails if something cannot be undone. Gives the files that were edited from outside, and will be put back.
    pub(crate) fn check(&self) -> Result<Vec<PathBuf>> {
        let mut edited = Vec::new();
        for (_, segment, entries) in &self.segments {
            for (_, Entry { path, was }) in entries {
                match was {
                    Was::Shorter { stamp, digest } if !self.is_reused(path) && !self.shared.contains(&path.0) => {
                        can_cut(path, *stamp, digest.as_ref())?;
                    }
                    Was::File { copy, linked, stamp, .. } => {
                        let copy = segment.join(copy.to_string());
                        let whole = copy
                            .symlink_metadata()
                            .is_ok_and(|copy| copy.is_file() && (*linked || copy.len() == stamp.size));
                        ensure!(whole, "{} is damaged, so {} cannot be put back", copy.display(), path.display());
                        edited.extend(self.modified_since_death(path).then(|| path.0.clone()));
                    }
                    _ => {}
                }
            }
        }
        Ok(edited)
    }

    /// Gives the files that are left alone because others append to them.
    pub(crate) fn undo(self, aside: &mut Aside, notes: &mut Vec<String>) -> Result<HashSet<PathBuf>> {
        let mut left = HashMap::new();
        for (_, segment, entries) in self.segments.iter().rev() {
            let mut unsynced = Unsynced::default();
            let forget_from = |offset, unsynced: &mut Unsynced| -> Result<()> {
                std::mem::take(unsynced).sync()?;
                let log = fs::File::options().write(true).open(segment.join(LOG))?;
                Ok(log.set_len(offset).and_then(|()| log.sync_data())?)
            };
            for (index, (offset, entry)) in entries.iter().enumerate().rev() {
                let (path, is_rename) = (&entry.path.0, matches!(entry.was, Was::Moved { .. }));
                if let Some((next, _)) = entries.get(index + 1).filter(|_| is_rename) {
                    forget_from(*next, &mut unsynced)?;
                }
                let earlier_size = match entry.was {
                    Was::Absent => Some(0),
                    Was::Shorter { stamp, .. } => Some(stamp.size),
                    _ => None,
                };
                match earlier_size.filter(|_| self.shared.contains(path)) {
                    Some(size) => _ = left.insert(path, size),
                    None => entry
                        .undo(segment, aside, notes)
                        .with_context(|| format!("cannot put back {}", path.display()))?,
                }
                unsynced.add(path.parent().unwrap_or(path));
                if is_rename {
                    forget_from(*offset, &mut unsynced)?;
                }
            }
            if !entries.is_empty() {
                forget_from(0, &mut unsynced)?;
            }
            fs::remove_dir_all(segment).with_context(|| format!("cannot remove {}", segment.display()))?;
        }
        notes.extend(
            left.into_iter()
                .map(|(path, size)| repeated(path, path.metadata().map_or(0, |file| file.len().saturating_sub(size)))),
        );
        Ok(self.shared)
    }
}

fn can_cut(path: &Path, earlier: Stamp, known: Option<&crate::types::Bytes>) -> Result<()> {
    let Ok(now) = path.metadata().map(|file| Stamp::of(&file)) else {
        bail!("{} is missing; put it back", path.display())
    };
    let intact = now.size >= earlier.size
        && (now == earlier || known.is_none_or(|known| digest(path, earlier.size).is_ok_and(|found| found == *known)));
    ensure!(
        intact,
        "{} has been changed in place since the checkpoint, and was not copied; put it back as it was",
        path.display()
    );
    Ok(())
}

impl Entry {
    fn undo(&self, segment: &Path, aside: &mut Aside, notes: &mut Vec<String>) -> Result<()> {
        let (path, found) = (&self.path.0, self.path.symlink_metadata().ok());
        let mut clear = || match &found {
            Some(found) if found.is_dir() => {
                fs::remove_dir(path).context("it is now a directory that holds others' files")
            }
            _ => aside.take(path),
        };
        // A node's own scratch directories are not there on another node.
        if matches!(self.was, Was::File { .. } | Was::Symlink(_) | Was::Node { .. }) && found.is_none() {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
        }
        match &self.was {
            Was::Absent => match clear() {
                Err(_) if path.is_dir() => {
                    notes.push(format!("{} is left, since it holds files that the job did not make", path.display()))
                }
                cleared => cleared?,
            },
            Was::File { copy, linked, mode, stamp } => {
                let copy = segment.join(copy.to_string());
                let same_file =
                    |other: u64| found.as_ref().is_some_and(|found| found.is_file() && found.ino() == other);
                if *linked && same_file(copy.metadata()?.ino())
                    || found.as_ref().is_some_and(|found| Stamp::of(found) == *stamp)
                {
                    return Ok(());
                }
                // Writing in place keeps the file's other names, and the restart's streams, leading to it.
                if !same_file(stamp.inode) {
                    clear()?;
                    if *linked && fs::hard_link(&copy, path).is_ok() {
                        return Ok(());
                    }
                } else if digest(path, u64::MAX)? != digest(&copy, u64::MAX)? {
                    aside.copy(path, 0)?;
                }
                let mut file = open_own(path, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC)?;
                std::io::copy(&mut open_own(&copy, libc::O_RDONLY)?, &mut file)?;
                _ = file
                    .set_permissions(Permissions::from_mode(*mode))
                    .and_then(|()| file.set_modified(stamp.modified()));
                file.sync_all()?;
            }
            Was::Shorter { stamp, digest } => {
                can_cut(path, *stamp, digest.as_ref())?;
                if found.is_some_and(|found| found.len() > stamp.size) {
                    cut(path, *stamp, aside)?;
                }
            }
            Was::Symlink(target) => {
                clear()?;
                std::os::unix::fs::symlink(&target.0, path)?;
            }
            Was::Node { mode } if found.as_ref().is_none_or(|found| (found.mode() ^ mode) & libc::S_IFMT != 0) => {
                clear()?;
                match mode & libc::S_IFMT {
                    libc::S_IFDIR => fs::create_dir(path)?,
                    kind => mknod(path, SFlag::from_bits_retain(kind), Mode::empty(), 0)?,
                }
                fs::set_permissions(path, Permissions::from_mode(*mode))?;
            }
            // The job's call may have failed, or never have been made.
            Was::Moved { to, exchanged } => match (exchanged, to.symlink_metadata()) {
                (Some(inode), Ok(moved)) if moved.ino() == *inode => {
                    renameat2(AT_FDCWD, &to.0, AT_FDCWD, path, RenameFlags::RENAME_EXCHANGE)?
                }
                (None, Ok(_)) if found.is_none() => fs::rename(&to.0, path).map(|()| sync_parent(to))?,
                _ => {}
            },
            Was::Node { .. } | Was::Appended(_) => {}
        }
        Ok(())
    }
}
