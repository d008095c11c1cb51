//! Writes the journal, one announced change at a time. Only the first touch of a path in a segment costs anything.

use super::appends::Appends;
use super::{Appending, BROKEN, Entry, LOG, SPARE, Was, digest, segments};
use crate::files::{REWRITABLE_LIMIT, Stamp, open_own, sync_parent};
use crate::types::Bytes;
use anyhow::{Context, Result, ensure};
use ckpt_storage::private;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::io::Write;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Less than this neither fills a disk nor is worth sharing between segments.
const LARGE: u64 = 1 << 20;

/// How much of what a path held can be brought back.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Saved {
    /// All of it, if the job only appends.
    Length,
    /// All of it if the job only appends, and anything else will be noticed.
    Digest,
    Whole,
}

pub struct Recorder {
    dir: PathBuf,
    /// Tells a rank's part of each segment from the others'.
    writer: Option<String>,
    /// Nothing before the first checkpoint, when there is no state to go back to.
    segment: Option<Segment>,
    appends: Appends,
    /// Copies and digests of files that have not changed since they were made, as with inputs that are opened for writing.
    copies: HashMap<Stamp, PathBuf>,
    digests: HashMap<Stamp, Bytes>,
    has_copies: bool,
    /// The bytes that were free when that was last looked at.
    free: u64,
}

struct Segment {
    dir: PathBuf,
    log: Option<File>,
    unsynced: bool,
    broken: bool,
    count: u64,
    /// That of the latest entry.
    time: i64,
    saved: BTreeMap<PathBuf, Saved>,
    /// Files with several names that have an entry under one of them, and whether that is a copy.
    linked: HashMap<(u64, u64), bool>,
}

impl Recorder {
    pub fn new(dir: PathBuf, writer: Option<String>) -> Self {
        Self {
            has_copies: !segments(&dir).is_empty(),
            dir,
            writer,
            segment: None,
            appends: Appends::default(),
            copies: HashMap::new(),
            digests: HashMap::new(),
            free: 0,
        }
    }

    /// Records later changes in a new segment. The job must be standing still.
    pub fn begin(&mut self, number: u64) {
        _ = private::create_dir(&self.dir).map(|()| create(&self.dir.join(SPARE)));
        let (saved, linked) = Default::default();
        let dir = self.dir.join(number.to_string()).with_added_extension(self.writer.as_deref().unwrap_or_default());
        if self.segment.as_ref().is_some_and(|segment| segment.dir == dir) {
            return;
        }
        self.segment =
            Some(Segment { dir, log: None, unsynced: false, broken: false, count: 0, time: 0, saved, linked });
    }

    /// Whether there is a checkpoint to go back to.
    pub fn has_begun(&self) -> bool {
        self.segment.is_some()
    }

    /// The job may be about to change files unannounced.
    pub fn lose_track(&mut self, cause: anyhow::Error) -> Result<()> {
        self.recording(|_, _| Err(cause))
    }

    /// A descriptor that is readable when [`catch_up`](Self::catch_up) has work.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.appends.events()
    }

    /// The files that others are known to append to.
    pub fn shared(&self) -> impl Iterator<Item = &PathBuf> {
        self.appends.shared()
    }

    /// What seems to be another's appending may be that of another rank, and only a segment's logs together can tell.
    pub fn forget_closed(&mut self) {
        self.appends.forget_closed();
    }

    pub fn known_shared(&mut self, path: &Path) {
        self.appends.known_shared(path);
    }

    /// Counts a file as open in the job, though no notice has said so.
    pub fn held_open(&mut self, path: &Path, appends: bool) {
        self.appends.opening(path, appends, true);
    }

    /// Tells `closed` of each file that the job has closed since the last call.
    pub fn catch_up(&mut self, mut closed: impl FnMut(&Path)) -> Result<()> {
        let changes = self.appends.catch_up();
        changes.iter().for_each(|(path, _)| closed(path));
        changes.into_iter().try_for_each(|(path, state)| self.note(&path, state))
    }

    /// The job is about to open `path` with flags that can change it.
    pub fn opening(&mut self, path: &Path, flags: i32) -> Result<()> {
        let (truncates, writes) = (flags & libc::O_TRUNC != 0, flags & libc::O_ACCMODE != libc::O_RDONLY);
        let (found, appends) = (path.symlink_metadata().ok(), flags & libc::O_APPEND != 0 && !truncates);
        let exclusive = flags & (libc::O_CREAT | libc::O_EXCL) == libc::O_CREAT | libc::O_EXCL;
        let succeeds = found
            .as_ref()
            .map_or(flags & libc::O_CREAT != 0, |file| file.is_file() && !exclusive && (writes || truncates));
        if !succeeds {
            return Ok(());
        }
        let updates = found.is_some() && !truncates && flags & libc::O_ACCMODE == libc::O_RDWR;
        let change = writes.then(|| self.appends.opening(path, appends, updates)).flatten();
        self.recording(|recorder, segment| {
            let first = !segment.saved.contains_key(path);
            match found {
                None => segment.absent(path)?,
                Some(file) => unless_gone(path, recorder.preserve(segment, path, &file, appends, truncates))?,
            }
            let state =
                if first { recorder.appends.state(path).filter(|state| *state == Appending::Shared) } else { change };
            state.map_or(Ok(()), |state| segment.append(path, Was::Appended(state)))
        })
    }

    pub fn creating(&mut self, path: &Path) -> Result<()> {
        self.recording(|_, segment| if path.symlink_metadata().is_err() { segment.absent(path) } else { Ok(()) })
    }

    pub fn truncating(&mut self, path: &Path) -> Result<()> {
        let Some(file) = path.symlink_metadata().ok().filter(Metadata::is_file) else { return Ok(()) };
        self.recording(|recorder, segment| recorder.preserve(segment, path, &file, false, true))
    }

    pub fn changing_mode(&mut self, path: &Path) -> Result<()> {
        let Ok(found) = path.symlink_metadata() else { return Ok(()) };
        self.recording(|_, segment| match segment.saved.get(path) {
            Some(Saved::Whole) => Ok(()),
            _ => segment.append(path, Was::Mode(found.mode())),
        })
    }

    pub fn removing(&mut self, path: &Path) -> Result<()> {
        self.forget_closing(path)?;
        self.recording(|recorder, segment| unless_gone(path, recorder.preserve_removed(segment, path)))
    }

    /// How the job last left the file at `path` says nothing of the next one there.
    fn forget_closing(&mut self, path: &Path) -> Result<()> {
        if self.appends.forget(path) { self.note(path, Appending::Open) } else { Ok(()) }
    }

    pub fn renaming(&mut self, from: &Path, to: &Path, flags: u32) -> Result<()> {
        let Some(source) = from.symlink_metadata().ok().filter(|_| from != to) else { return Ok(()) };
        let (target, exchanges) = (to.symlink_metadata().ok(), flags & libc::RENAME_EXCHANGE != 0);
        [from, to].into_iter().try_for_each(|path| self.forget_closing(path))?;
        self.recording(|recorder, segment| {
            if !exchanges {
                recorder.preserve_removed(segment, to)?;
            }
            // A file that the job has written under a temporary name is of no use to a restart.
            if !exchanges && segment.can_lose(from, &source) {
                return if target.is_none() { segment.absent(to) } else { Ok(()) };
            }
            // What is under either name has now come from somewhere else.
            [from, to].into_iter().for_each(|moved| segment.forget_below(moved));
            segment.append(from, Was::Moved { to: to.into(), exchanged: exchanges, inode: source.ino() })
        })
    }

    fn note(&mut self, path: &Path, state: Appending) -> Result<()> {
        self.recording(|_, segment| segment.append(path, Was::Appended(state)))
    }

    /// Makes what `record` writes durable. If that fails the job goes on, and the segment is marked as useless.
    fn recording(&mut self, record: impl FnOnce(&mut Self, &mut Segment) -> Result<()>) -> Result<()> {
        let Some(mut segment) = self.segment.take_if(|segment| !segment.broken) else { return Ok(()) };
        let recorded = record(self, &mut segment).and_then(|()| segment.sync());
        self.segment = Some(segment);
        recorded.map_err(|error| self.give_up(error))
    }

    /// Gives up the way back to every checkpoint so far, and frees the space that it takes.
    fn give_up(&mut self, cause: anyhow::Error) -> anyhow::Error {
        if let Some(segment) = &mut self.segment {
            (segment.broken, segment.log) = (true, None);
            let mark = segment.dir.with_added_extension(BROKEN);
            if fs::rename(self.dir.join(SPARE), &mark).is_err() {
                _ = private::create_dir(&self.dir).map(|()| create(&mark));
            }
            mark.ancestors().take(2).for_each(sync_parent);
            // Damage to a log is the next best mark.
            if !mark.exists() {
                _ = fs::write(segment.dir.join(LOG), [u8::MAX; 8]);
            }
            segments(&self.dir)
                .into_iter()
                .filter(|_| mark.exists())
                .for_each(|(_, path)| _ = fs::remove_dir_all(path));
        }
        cause.context("cannot keep a way to undo the job's changes to files, so only a new checkpoint can be restarted")
    }

    /// The bytes that are free, and how many of them are to be left for the job. Some file systems do not tell.
    fn room(&self) -> Option<(u64, u64)> {
        let system = nix::sys::statvfs::statvfs(self.dir.parent()?).ok().filter(|system| system.blocks() > 0)?;
        let [free, size] =
            [system.blocks_available(), system.blocks()].map(|n| n.saturating_mul(system.fragment_size()));
        Some((free, ckpt_storage::reserve(size)))
    }

    /// Fails unless `bytes` can be kept with as much again left for the job.
    fn ensure_room(&self, bytes: u64) -> Result<()> {
        ensure!(self.room().is_none_or(|(free, reserve)| free > 2 * bytes + reserve), "the disk is nearly full");
        Ok(())
    }

    /// The files that the job has removed or replaced must not be what fills its disk. This is called at intervals, and
    /// a job that writes fast would use up the reserve within one, so it acts two intervals ahead.
    pub fn yield_space(&mut self) -> Result<()> {
        let Some((free, _)) = self.has_copies.then(|| self.room()).flatten() else { return Ok(()) };
        let used = std::mem::replace(&mut self.free, free).saturating_sub(free);
        let Err(error) = self.ensure_room(used) else { return Ok(()) };
        let files = segments(&self.dir).into_iter().filter_map(|(_, path)| fs::read_dir(path).ok()).flatten();
        let held: u64 = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum();
        if held < LARGE { Ok(()) } else { Err(self.give_up(error)) }
    }

    fn preserve(
        &mut self,
        segment: &mut Segment,
        path: &Path,
        file: &Metadata,
        appends: bool,
        truncates: bool,
    ) -> Result<()> {
        let stamp = Stamp::of(file);
        let needed = match () {
            () if appends => Saved::Length,
            () if stamp.size > REWRITABLE_LIMIT && !truncates => Saved::Digest,
            () => Saved::Whole,
        };
        // Taking a name back does not undo what is written through it to a file that has other names.
        let is_covered = match file.nlink() {
            1 => segment.saved.get(path).is_some_and(|saved| *saved >= needed),
            _ => *segment.linked.entry((stamp.device, stamp.inode)).or_default(),
        };
        if is_covered {
            return Ok(());
        }
        let was = match needed {
            Saved::Length => Was::Shorter { stamp, digest: None },
            Saved::Digest => {
                let known = self.digests.get(&stamp).cloned().map_or_else(|| digest(path, stamp.size), Ok)?;
                self.digests.retain(|earlier, _| earlier.inode != stamp.inode);
                self.digests.extend(stamp.is_settled().then(|| (stamp, known.clone())));
                Was::Shorter { stamp, digest: Some(known) }
            }
            Saved::Whole => {
                segment.linked.entry((stamp.device, stamp.inode)).and_modify(|copied| *copied = true);
                self.keep(segment, path, file, false)?
            }
        };
        segment.append(path, was)?;
        let saved = segment.saved.entry(path.to_owned()).or_insert(needed);
        *saved = if needed > *saved { needed } else { *saved };
        Ok(())
    }

    fn preserve_removed(&mut self, segment: &mut Segment, path: &Path) -> Result<()> {
        let Some(found) = path.symlink_metadata().ok().filter(|found| !segment.can_lose(path, found)) else {
            return Ok(());
        };
        let was = match () {
            () if found.is_file() => self.keep(segment, path, &found, true)?,
            () if found.is_symlink() => Was::Symlink((&fs::read_link(path)?).into()),
            () => Was::Node { mode: found.mode() },
        };
        segment.append(path, was)?;
        // A directory may not go, and whatever takes its place gives the paths under it another meaning.
        if found.is_dir() {
            segment.forget_below(path);
        } else {
            segment.saved.insert(path.to_owned(), Saved::Whole);
        }
        Ok(())
    }

    fn keep(&mut self, segment: &mut Segment, path: &Path, file: &Metadata, removing: bool) -> Result<Was> {
        if file.len() >= LARGE {
            self.ensure_room(file.len())?;
        }
        self.has_copies = true;
        segment.open()?;
        segment.count += 1;
        let (stamp, place) = (Stamp::of(file), segment.dir.join(segment.count.to_string()));
        let linked = removing && fs::hard_link(path, &place).is_ok();
        if !linked && self.copies.get(&stamp).is_none_or(|earlier| fs::hard_link(earlier, &place).is_err()) {
            let mut copy = create(&place)?;
            let copied = open_own(path, libc::O_RDONLY)
                .and_then(|mut source| std::io::copy(&mut source, &mut copy))
                .and_then(|_| copy.sync_all());
            copied
                .inspect_err(|_| _ = fs::remove_file(&place))
                .with_context(|| format!("cannot copy {}", path.display()))?;
        }
        if !linked && stamp.is_settled() && stamp.size >= LARGE {
            self.copies.retain(|earlier, _| earlier.inode != stamp.inode);
            self.copies.insert(stamp, place.clone());
        }
        sync_parent(&place);
        let digest = (!linked).then(|| digest(&place, u64::MAX)).transpose()?;
        Ok(Was::File { copy: segment.count, mode: file.mode(), stamp, digest })
    }
}

/// Another rank may remove a file while it is being kept, and has kept it first.
fn unless_gone(path: &Path, kept: Result<()>) -> Result<()> {
    kept.or_else(|error| if path.symlink_metadata().is_err() { Ok(()) } else { Err(error) })
}

fn create(path: &Path) -> std::io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

impl Segment {
    fn open(&mut self) -> Result<&mut File> {
        let log = match self.log.take() {
            Some(log) => log,
            None => {
                private::create_dir(&self.dir)?;
                let path = self.dir.join(LOG);
                let log = File::options().append(true).create_new(true).mode(0o600).open(&path)?;
                path.ancestors().take(3).for_each(sync_parent);
                log
            }
        };
        Ok(self.log.insert(log))
    }

    /// Whether what is at a path can go unrecorded. A file with other names must be put back under this one in place.
    fn can_lose(&self, path: &Path, found: &Metadata) -> bool {
        !found.is_dir()
            && self.saved.get(path) == Some(&Saved::Whole)
            && !self.linked.contains_key(&(found.dev(), found.ino()))
    }

    fn forget_below(&mut self, top: &Path) {
        let below = self.saved.range(top.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(top));
        below.cloned().collect::<Vec<_>>().iter().for_each(|path| _ = self.saved.remove(path));
    }

    fn absent(&mut self, path: &Path) -> Result<()> {
        match self.saved.insert(path.to_owned(), Saved::Whole) {
            Some(Saved::Whole) => Ok(()),
            _ => self.append(path, Was::Absent),
        }
    }

    fn append(&mut self, path: &Path, was: Was) -> Result<()> {
        // Losing a fact about appending loses no bytes, and a log that is opened for each line makes many.
        self.unsynced |= !matches!(was, Was::Appended(Appending::Open | Appending::Closed(_)));
        // Another node's clock may be ahead of this one's, but its changes bear its time.
        let changes = path.ancestors().take(2).filter_map(|path| path.symlink_metadata().ok());
        let now = crate::sys::nanoseconds(libc::CLOCK_REALTIME) as i64;
        self.time = changes.map(|found| Stamp::of(&found).changed).fold(self.time.max(now), i64::max) + 1;
        let entry = Entry { path: path.into(), was, time: self.time }.framed()?;
        Ok(self.open()?.write_all(&entry)?)
    }

    fn sync(&mut self) -> Result<()> {
        if std::mem::take(&mut self.unsynced) {
            self.open()?.sync_data()?;
        }
        Ok(())
    }
}
