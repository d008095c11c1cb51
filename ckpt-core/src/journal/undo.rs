//! Takes back what the journal records, newest first.
//!
//! Undoing an entry twice does no harm, except across a rename. So the log is cut back around each of those, and a
//! rollback that is interrupted can be run again.

use super::{Appending, Entry, Journal, LOG, Was, copies, digest, repeated};
use crate::files::{Aside, Stamp, Unsynced, cut_unsynced, open_own, sync_parent};
use crate::types::PathMap;
use anyhow::{Context, Result, bail, ensure};
use ckpt_storage::{Key, private};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::sys::stat::{Mode, SFlag, mknod};
use std::collections::{HashMap, HashSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

/// An entry, the directory whose log has it, and its offset there.
type Entries = Vec<(Rc<Path>, u64, Entry)>;

struct Segment {
    number: u64,
    /// One for each supervisor that has written to it.
    parts: Vec<Rc<Path>>,
    /// Oldest first.
    entries: Entries,
}

impl Segment {
    fn read(number: u64, parts: &[(u64, PathBuf)], journal: &Journal) -> Result<Self> {
        let (parts, mut entries): (Vec<Rc<Path>>, _) =
            (parts.iter().map(|(_, part)| part.as_path().into()).collect(), Entries::new());
        for part in &parts {
            let log = part.join(LOG);
            log.ancestors()
                .take(3)
                .filter(|path| path.exists())
                .try_for_each(|path| private::check(path, journal.access.trust))?;
            entries.extend(
                Entry::read_all(part, journal.key())?.into_iter().map(|(offset, entry)| (part.clone(), offset, entry)),
            );
        }
        entries.sort_by_key(|(.., entry)| entry.time);
        Ok(Self { number, parts, entries })
    }
}

/// Cuts the logs back to before these entries.
fn forget(entries: &[(Rc<Path>, u64, Entry)], unsynced: &mut Unsynced) -> Result<()> {
    std::mem::take(unsynced).sync()?;
    let mut seen = HashSet::new();
    let firsts: Vec<_> = entries.iter().filter(|(part, ..)| seen.insert(part)).collect();
    firsts.into_iter().rev().try_for_each(|(part, offset, _)| {
        let log = fs::File::options().write(true).open(part.join(LOG))?;
        Ok(log.set_len(*offset).and_then(|()| log.sync_data())?)
    })
}

/// All that the job has done to its files since a checkpoint.
#[derive(Default)]
pub struct History {
    /// Oldest first.
    segments: Vec<Segment>,
    touched: HashSet<PathBuf>,
    /// The paths whose state on disk says nothing about one entry, because they have been renamed or have several.
    reused: HashSet<PathBuf>,
    shared: HashSet<PathBuf>,
    /// How the job last left the files that it has closed.
    closed: HashMap<PathBuf, Stamp>,
    /// The inodes that the job has renamed away from paths that it has not used since.
    vacated: HashMap<PathBuf, u64>,
    died: Option<SystemTime>,
    key: Option<Key>,
}

impl History {
    /// Reads the segments from `first` on. `map` tells where the paths of a segment are now. A file that was modified
    /// after `died` was not modified by the job.
    pub fn read(journal: &Journal, first: u64, map: impl Fn(u64) -> PathMap, died: Option<SystemTime>) -> Result<Self> {
        let (mut history, mut appended) =
            (Self { died, key: journal.key().cloned(), ..Self::default() }, HashSet::new());
        let mut writers: HashMap<PathBuf, Option<std::ffi::OsString>> = HashMap::new();
        let mut common = HashSet::new();
        for parts in journal.segments().chunk_by(|one, next| one.0 == next.0).filter(|parts| parts[0].0 >= first) {
            let (mut segment, map) = (Segment::read(parts[0].0, parts, journal)?, map(parts[0].0));
            for (part, _, Entry { path, was, .. }) in &mut segment.entries {
                path.0 = map.apply(path);
                let writer = part.extension().map(ToOwned::to_owned);
                common.extend(
                    (*writers.entry(path.0.clone()).or_insert(writer.clone()) != writer).then(|| path.0.clone()),
                );
                match was {
                    Was::Appended(Appending::Shared) => _ = history.shared.insert(path.0.clone()),
                    Was::Appended(Appending::Closed(left)) => _ = history.closed.insert(path.0.clone(), *left),
                    Was::Appended(Appending::Open) => _ = history.closed.remove(&path.0),
                    Was::Mode(_) => {}
                    Was::Moved { to, inode, exchanged } => {
                        to.0 = map.apply(to);
                        history.vacated.remove(&to.0);
                        history.vacated.extend((!*exchanged).then(|| (path.0.clone(), *inode)));
                        history.touched.extend([path.0.clone(), to.0.clone()]);
                        history.reused.extend([path.0.clone(), to.0.clone()]);
                    }
                    _ => {
                        history.closed.remove(&path.0);
                        history.vacated.remove(&path.0);
                        appended.extend(
                            matches!(was, Was::Shorter { digest: None, .. } | Was::Absent)
                                .then(|| (path.0.clone(), matches!(was, Was::Absent))),
                        );
                        if !history.touched.insert(path.0.clone()) && !matches!(was, Was::Shorter { .. }) {
                            history.reused.insert(path.0.clone());
                        }
                    }
                }
            }
            history.segments.push(segment);
        }
        // Each rank takes the others' writing for an outsider's.
        common.iter().for_each(|path| _ = (history.shared.remove(path), history.closed.remove(path)));
        let grown_since = |(path, is_new): &(PathBuf, bool)| match history.closed.get(path) {
            Some(left) => path.metadata().is_ok_and(|file| file.len() > left.size),
            None => !is_new && history.modified_since_death(path),
        };
        let grown: Vec<PathBuf> = appended.into_iter().filter(grown_since).map(|(path, _)| path).collect();
        history.shared.extend(grown);
        Ok(history)
    }

    /// The first segment that has anything to undo. Checkpoints that start later ones build on what is undone.
    pub fn first_change(&self) -> Option<u64> {
        let changes =
            |segment: &&Segment| segment.entries.iter().any(|(.., entry)| !matches!(entry.was, Was::Appended(_)));
        self.segments.iter().find(changes).map(|segment| segment.number)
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
    pub fn check(&self) -> Result<Vec<PathBuf>> {
        let is_back = |(path, inode): &(&PathBuf, &u64)| {
            path.symlink_metadata().is_ok_and(|found| found.is_file() && found.ino() != **inode)
        };
        let mut edited: Vec<PathBuf> = self.vacated.iter().filter(is_back).map(|(path, _)| path.clone()).collect();
        let entries = self.segments.iter().flat_map(|segment| &segment.entries);
        let copied: HashSet<u64> = entries
            .filter_map(|(.., entry)| if let Was::File { stamp, .. } = entry.was { Some(stamp.inode) } else { None })
            .collect();
        for segment in &self.segments {
            for (part, _, entry @ Entry { path, was, .. }) in &segment.entries {
                entry.check_copy(part, self.key.as_ref())?;
                entry.check_ways()?;
                match was {
                    _ if self.shared.contains(&path.0) => {}
                    Was::Shorter { stamp, digest } if !self.is_reused(path) && !copied.contains(&stamp.inode) => {
                        can_cut(path, *stamp, digest.as_ref())?
                    }
                    Was::File { digest: known, .. } => {
                        let now = || path.metadata().map(|file| Stamp::of(&file));
                        let since_closed = self.closed.get(&path.0).is_some_and(|left| {
                            now().is_ok_and(|now| now.inode == left.inode && !left.resembles(&now))
                        });
                        let differs = || known.is_none() || digest(path, u64::MAX).ok() != *known;
                        edited.extend(
                            ((since_closed || self.modified_since_death(path)) && differs()).then(|| path.0.clone()),
                        );
                    }
                    _ => {}
                }
            }
        }
        Ok(edited)
    }

    /// Gives the files that are left alone because others append to them.
    pub fn undo(self, aside: &mut Aside, notes: &mut Vec<String>) -> Result<HashSet<PathBuf>> {
        let (mut left, mut shared) = (HashMap::new(), self.shared.clone());
        for Segment { parts, entries, .. } in self.segments.iter().rev() {
            let is_plain = |entry: &Entry| !shared.contains(&entry.path.0) && !self.is_reused(&entry.path);
            let losses = entries.iter().rev().filter(|(.., entry)| is_plain(entry));
            aside
                .copy_ahead(losses.filter_map(|(part, _, entry)| {
                    Some((&*entry.path.0, entry.loses_from(part, self.key.as_ref())?))
                }))?;
            let (mut unsynced, mut logged) = (Unsynced::default(), entries.len());
            let mut forget_from = |index: usize, unsynced: &mut Unsynced| {
                let dropped = &entries[index..std::mem::replace(&mut logged, index)];
                if dropped.is_empty() { Ok(()) } else { forget(dropped, unsynced) }
            };
            for (index, (segment, _, entry)) in entries.iter().enumerate().rev() {
                let (path, is_rename) = (&entry.path.0, matches!(entry.was, Was::Moved { .. }));
                if is_rename {
                    forget_from(index + 1, &mut unsynced)?;
                }
                let earlier_size = shared.contains(path).then(|| match &entry.was {
                    Was::Absent => Some(0),
                    Was::Shorter { stamp, .. } => Some(stamp.size),
                    Was::File { stamp, digest: known @ Some(_), .. } => {
                        (digest(path, stamp.size).ok() == *known).then_some(stamp.size)
                    }
                    _ => None,
                });
                match earlier_size.flatten() {
                    Some(size) => _ = left.insert(path, size),
                    None if matches!(entry.was, Was::Appended(_)) => continue,
                    None => {
                        let parents =
                            [Some(path), if let Was::Moved { to, .. } = &entry.was { Some(&to.0) } else { None }];
                        let _writable = parents.map(|path| Writable::parent_of(path?));
                        entry
                            .undo(segment, self.key.as_ref(), aside, notes)
                            .with_context(|| format!("cannot put back {}", path.display()))?;
                        // What is at the path now is not what others have been appending to.
                        if !matches!(entry.was, Was::Mode(_)) {
                            (_, _) = (shared.remove(path), left.remove(path));
                        }
                    }
                }
                let has_contents = matches!(entry.was, Was::File { .. } | Was::Shorter { .. });
                path.ancestors().take(2).skip(usize::from(!has_contents)).for_each(|changed| unsynced.add(changed));
                if is_rename {
                    forget_from(index, &mut unsynced)?;
                }
            }
            forget_from(0, &mut unsynced)?;
            for part in parts {
                fs::remove_dir_all(part).with_context(|| format!("cannot remove {}", part.display()))?;
            }
        }
        notes.extend(
            left.into_iter()
                .map(|(path, size)| repeated(path, path.metadata().map_or(0, |file| file.len().saturating_sub(size)))),
        );
        Ok(shared)
    }
}

/// Makes a directory of this user's writable until it is dropped. The job may have made it read-only last of all.
struct Writable(PathBuf, Permissions);

impl Writable {
    fn parent_of(path: &Path) -> Option<Self> {
        let (directory, mode) = path.parent().and_then(|parent| Some((parent, parent.metadata().ok()?.mode())))?;
        let opened =
            mode & 0o700 != 0o700 && fs::set_permissions(directory, Permissions::from_mode(mode | 0o700)).is_ok();
        opened.then(|| Self(directory.to_owned(), Permissions::from_mode(mode)))
    }
}

impl Drop for Writable {
    fn drop(&mut self) {
        _ = fs::set_permissions(&self.0, self.1.clone());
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
    fn check_ways(&self) -> Result<()> {
        match &self.was {
            Was::Appended(_) => return Ok(()),
            Was::Moved { to, .. } => private::check_way(to)?,
            _ => {}
        }
        Ok(private::check_way(&self.path)?)
    }

    /// From which offset on undoing will replace bytes within the file, as that is now.
    fn loses_from(&self, segment: &Path, key: Option<&Key>) -> Option<u64> {
        let now =
            Stamp::of(&self.check_ways().ok().and(self.path.symlink_metadata().ok()).filter(|found| found.is_file())?);
        match &self.was {
            Was::Shorter { stamp, .. } => (now.size > stamp.size).then_some(stamp.size),
            Was::File { copy, stamp, digest: Some(_), .. } if now.inode == stamp.inode && now != *stamp => {
                let kept = copies::digest(&segment.join(copy.to_string()), key).ok()?;
                (digest(&self.path, u64::MAX).ok()? != kept).then_some(0)
            }
            _ => None,
        }
    }

    /// The caller syncs the file and its directory.
    fn undo(&self, segment: &Path, key: Option<&Key>, aside: &mut Aside, notes: &mut Vec<String>) -> Result<()> {
        let (path, found) = (&self.path.0, self.path.symlink_metadata().ok());
        self.check_ways()?;
        let mut clear = || match &found {
            Some(found) if found.is_dir() => {
                fs::remove_dir(path).context("it is now a directory that holds others' files")
            }
            _ => aside.take(path),
        };
        // A node's own scratch directories are not there on another node.
        if matches!(self.was, Was::File { .. } | Was::Symlink(_) | Was::Node { .. }) && found.is_none() {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            self.check_ways()?;
        }
        match &self.was {
            Was::Absent => match clear() {
                Err(_) if path.is_dir() => {
                    notes.push(format!("{} is left, since it holds files that the job did not make", path.display()))
                }
                cleared => cleared?,
            },
            Was::File { copy, mode, stamp, digest: known } => {
                let (copy, linked) = (segment.join(copy.to_string()), known.is_none());
                let same_file =
                    |other: u64| found.as_ref().is_some_and(|found| found.is_file() && found.ino() == other);
                if linked && same_file(copy.metadata()?.ino())
                    || found.as_ref().is_some_and(|found| Stamp::of(found) == *stamp)
                {
                    return Ok(());
                }
                // Writing in place keeps the file's other names, and the restart's streams, leading to it.
                if !same_file(stamp.inode) {
                    clear()?;
                    if linked && fs::hard_link(&copy, path).is_ok() {
                        return Ok(());
                    }
                } else if digest(path, u64::MAX)? != copies::digest(&copy, key)? {
                    aside.copy(path, 0)?;
                }
                let way = if same_file(stamp.inode) { libc::O_TRUNC } else { libc::O_CREAT | libc::O_EXCL };
                let mut file = open_own(path, libc::O_WRONLY | way)?;
                copies::read(&copy, &mut file, key)?;
                _ = file
                    .set_permissions(Permissions::from_mode(*mode))
                    .and_then(|()| file.set_modified(stamp.modified()));
            }
            Was::Shorter { stamp, digest } => {
                can_cut(path, *stamp, digest.as_ref())?;
                if found.is_some_and(|found| found.len() > stamp.size) {
                    cut_unsynced(path, *stamp, aside)?;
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
            Was::Moved { to, exchanged, inode } => match to.symlink_metadata().map(|moved| moved.ino() == *inode) {
                Ok(true) if *exchanged => renameat2(AT_FDCWD, &to.0, AT_FDCWD, path, RenameFlags::RENAME_EXCHANGE)?,
                // In a copy of the directory no inode is the same.
                Ok(is_there) if !exchanged && found.as_ref().is_none_or(|found| is_there && found.ino() != *inode) => {
                    clear()?;
                    fs::rename(&to.0, path).map(|()| sync_parent(to))?;
                }
                _ => {}
            },
            Was::Mode(mode) if found.as_ref().is_some_and(|found| !found.is_symlink() && found.mode() != *mode) => {
                _ = fs::set_permissions(path, Permissions::from_mode(*mode));
            }
            Was::Mode(_) | Was::Node { .. } | Was::Appended(_) => {}
        }
        Ok(())
    }
}
