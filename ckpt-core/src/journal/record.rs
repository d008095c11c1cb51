//! Writes the journal, one announced change at a time. Only the first touch of a path in a segment costs anything.

use super::appends::Appends;
use super::segment::{Saved, Segment, create};
use super::{Appending, BROKEN, Journal, LOG, SPARE, Was, copies, digest};
use crate::files::{REWRITABLE_LIMIT, Stamp, sync_parent};
use crate::lock;
use crate::types::Bytes;
use anyhow::{Context, Result, ensure};
use ckpt_storage::{Errand, private};
use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Less than this neither fills a disk nor is worth sharing between segments.
const LARGE: u64 = 1 << 20;
/// How long a job that stands still waits for what can as well be done later.
const GLANCE: Duration = Duration::from_millis(50);

pub struct Recorder {
    journal: Journal,
    errand: Arc<Mutex<Errand>>,
    /// Tells a rank's part of each segment from the others'.
    writer: Option<String>,
    /// Nothing before the first checkpoint, when there is no state to go back to.
    segment: Option<Segment>,
    appends: Appends,
    /// Copies and digests of files that have not changed since they were made, as with inputs that are opened for writing.
    copies: HashMap<Stamp, PathBuf>,
    digests: HashMap<Stamp, Bytes>,
    /// The files that the job has changed while they had several names.
    aliased: HashSet<(u64, u64)>,
    has_copies: bool,
    /// The bytes that were free when that was last looked at.
    free: u64,
}

impl Recorder {
    pub fn new(journal: Journal, writer: Option<String>) -> Self {
        Self {
            has_copies: !journal.segments().is_empty(),
            journal,
            errand: Arc::default(),
            writer,
            segment: None,
            appends: Appends::default(),
            copies: HashMap::new(),
            digests: HashMap::new(),
            aliased: HashSet::new(),
            free: 0,
        }
    }

    /// Records later changes in a new segment. The job must be standing still.
    pub fn begin(&mut self, number: u64) {
        let Journal { base, dir, .. } = self.journal.clone();
        let make_spare =
            move |_: &_| _ = base.exists().then(|| private::create_dir(&dir).map(|()| create(&dir.join(SPARE))));
        match self.journal.may_hang {
            true => _ = lock(&self.errand).run(&self.journal.base, GLANCE, make_spare),
            false => make_spare(&ckpt_storage::Pulse::default()),
        }
        let name = PathBuf::from(number.to_string()).with_added_extension(self.writer.as_deref().unwrap_or_default());
        if self.segment.as_ref().is_none_or(|segment| !segment.dir.ends_with(&name)) {
            self.segment = Some(Segment::new(&self.journal, &name, &self.errand));
        }
    }

    /// Whether there is a checkpoint to go back to.
    pub fn has_begun(&self) -> bool {
        self.segment.is_some()
    }

    /// The job may be about to change files unannounced.
    pub fn lose_track(&mut self, cause: anyhow::Error) -> Result<()> {
        if self.segment.as_ref().is_some_and(|segment| !segment.broken) { Err(self.give_up(cause)) } else { Ok(()) }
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
            match &found {
                None => segment.absent(path)?,
                Some(file) => unless_gone(path, recorder.preserve(segment, path, file, appends, truncates))?,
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

    /// Makes what `record` writes durable, in the spill if need be. If that fails too the job goes on, and the segment is
    /// marked as useless.
    fn recording(&mut self, record: impl Fn(&mut Self, &mut Segment) -> Result<()>) -> Result<()> {
        let Some(mut segment) = self.segment.take_if(|segment| !segment.broken) else { return Ok(()) };
        let mut recorded = record(self, &mut segment).and_then(|()| segment.sync());
        if let Some(mut spilled) = recorded.is_err().then(|| segment.spilled(&self.journal)).flatten()
            && record(self, &mut spilled).and_then(|()| spilled.sync()).is_ok()
        {
            (segment, recorded) = (spilled, Ok(()));
        }
        self.segment = Some(segment);
        recorded.map_err(|error| self.give_up(error))
    }

    /// Gives up the way back to every checkpoint so far, and frees the space that it takes.
    fn give_up(&mut self, cause: anyhow::Error) -> anyhow::Error {
        if let Some(segment) = &mut self.segment {
            (segment.broken, segment.log) = (true, None);
            let (journal, dir) = (self.journal.clone(), segment.dir.clone());
            let spilled = segment.spilled(&journal).map(|spilled| (journal.clone(), spilled.dir));
            if segment.there(move || mark_broken(&journal, &dir)).is_err() {
                _ = spilled.map(|(journal, dir)| mark_broken(&journal, &dir));
            }
        }
        cause.context("cannot keep a way to undo the job's changes to files, so only a new checkpoint can be restarted")
    }

    /// The files that the job has removed or replaced must not be what fills its disk. This is called at intervals, and
    /// a job that writes fast would use up the reserve within one, so it acts two intervals ahead.
    pub fn yield_space(&mut self) -> Result<()> {
        let Some((free, _)) = self.has_copies.then(|| room(&self.journal.base)).flatten() else { return Ok(()) };
        let used = std::mem::replace(&mut self.free, free).saturating_sub(free);
        let Err(error) = ensure_room(&self.journal.base, used) else { return Ok(()) };
        let own = self.journal.segments().into_iter().filter(|(_, path)| path.starts_with(&self.journal.dir));
        let files = own.filter_map(|(_, path)| fs::read_dir(path).ok()).flatten();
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
        self.aliased.extend((file.nlink() > 1).then_some((stamp.device, stamp.inode)));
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
        if let (dir, bytes @ LARGE..) = (segment.dir.clone(), file.len()) {
            segment.there(move || ensure_room(&dir, bytes))?;
        }
        self.has_copies = true;
        segment.open()?;
        segment.count += 1;
        let (stamp, place, key) = (Stamp::of(file), segment.dir.join(segment.count.to_string()), self.journal.key());
        let link = |original: &Path| {
            let (original, place) = (original.to_owned(), place.clone());
            segment.there(move || Ok(fs::hard_link(original, place).is_ok()))
        };
        // The spill lies among the job's own files: on their file system, and as plain as they are.
        let is_spilled = segment.dir.starts_with(&self.journal.spill);
        let linked = removing && (key.is_none() || is_spilled) && link(path)?;
        let needs_link = removing && file.nlink() > 1 && self.aliased.contains(&(stamp.device, stamp.inode));
        ensure!(linked || is_spilled || !needs_link, "only a link to {} leads back to its other names", path.display());
        if !linked && !self.copies.get(&stamp).map_or(Ok(false), |earlier| link(earlier))? {
            let new = place.clone();
            copies::write(path, &segment.there(move || Ok(create(&new)?))?, key)
                .inspect_err(|_| _ = fs::remove_file(&place))
                .with_context(|| format!("cannot copy {}", path.display()))?;
        }
        if !linked && stamp.is_settled() && stamp.size >= LARGE {
            self.copies.retain(|earlier, _| earlier.inode != stamp.inode);
            self.copies.insert(stamp, place.clone());
        }
        sync_parent(&place);
        let digest = (!linked).then(|| copies::digest(&place, key)).transpose()?;
        Ok(Was::File { copy: segment.count, mode: file.mode(), stamp, digest })
    }
}

/// Another rank may remove a file while it is being kept, and has kept it first.
fn unless_gone(path: &Path, kept: Result<()>) -> Result<()> {
    kept.or_else(|error| if path.symlink_metadata().is_err() { Ok(()) } else { Err(error) })
}

fn mark_broken(journal: &Journal, segment: &Path) -> Result<()> {
    let mark = segment.with_added_extension(BROKEN);
    if fs::rename(journal.dir.join(SPARE), &mark).is_err()
        && (journal.base.exists() || mark.starts_with(&journal.spill))
    {
        _ = mark.parent().map(|dir| private::create_dir(dir).map(|()| create(&mark)));
    }
    mark.ancestors().take(2).for_each(sync_parent);
    if !mark.exists() {
        // Damage to a log is the next best mark.
        return Ok(fs::write(segment.join(LOG), [u8::MAX; 8])?);
    }
    journal.segments().into_iter().for_each(|(_, path)| _ = fs::remove_dir_all(path));
    _ = fs::remove_dir(&journal.spill);
    Ok(())
}

/// The bytes that are free at a place, and how many of them are to be left for the job. Some file systems do not tell.
fn room(place: &Path) -> Option<(u64, u64)> {
    let system =
        place.ancestors().find_map(|dir| nix::sys::statvfs::statvfs(dir).ok()).filter(|system| system.blocks() > 0)?;
    let [free, size] = [system.blocks_available(), system.blocks()].map(|n| n.saturating_mul(system.fragment_size()));
    Some((free, ckpt_storage::reserve(size)))
}

/// Fails unless `bytes` can be kept with as much again left for the job.
fn ensure_room(place: &Path, bytes: u64) -> Result<()> {
    ensure!(room(place).is_none_or(|(free, reserve)| free > 2 * bytes + reserve), "the disk is nearly full");
    Ok(())
}
