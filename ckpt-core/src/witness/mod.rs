//! Hears from the running job what it is about to do, and remembers what a checkpoint cannot find out later.

mod company;
mod inputs;
mod outlets;
mod paths;

pub use company::{Legacy, is_nodes_own};
pub use paths::logical_name;

use crate::files::{Files, Unsynced};
use crate::journal::Recorder;
use anyhow::Result;
use ckpt_abi::notice::{self, Notice};
use inputs::Inputs;
use nix::unistd::Pid;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// So many directories are remembered, to be checked after a failure.
const DIRECTORIES: usize = 256;
/// A file of this size may be what has filled its file system, which counts as full with less room than this.
const LARGE: u64 = 256 << 10;

pub struct Witness {
    pub journal: Recorder,
    /// For a rank on another node than the first supervisor, which could not undo what it does on that node's disks.
    pub node_journal: Option<Recorder>,
    /// Whether other supervisors watch other parts of the job.
    pub has_company: bool,
    /// The files that launchers are writing the job's output to, for the checkpoint that is under way.
    pub launchers_files: Vec<PathBuf>,
    /// By stream, the files that a launcher on another host has been found to write to.
    pub outlets: BTreeMap<i32, PathBuf>,
    /// The job's working directory, by its real name and by the shell's.
    home: PathBuf,
    logical_home: PathBuf,
    checkpoints: PathBuf,
    scratch_dirs: Vec<PathBuf>,
    inputs: Inputs,
    unsynced: HashSet<PathBuf>,
    /// Whether the job may have written files with no notice.
    unheard: bool,
    /// What the job has made in the node's own temporary directories.
    scratch: BTreeSet<PathBuf>,
    /// The kinds and real ids of the System V objects that the job has got hold of.
    pub(crate) ipc: BTreeSet<(u64, i32)>,
    /// The paths that the job has watched, by inode.
    pub(crate) watched: HashMap<u64, Vec<PathBuf>>,
    /// Some of the directories that it has written in.
    written_in: BTreeSet<PathBuf>,
    /// One that had no room left when it removed a file, as programs do when a write has failed.
    was_full: Option<(PathBuf, Instant)>,
}

impl Witness {
    pub fn new(home: &Path, checkpoints: &Path, journal: Recorder) -> Self {
        let dirs = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
        Self {
            journal,
            node_journal: None,
            has_company: false,
            launchers_files: Vec::new(),
            outlets: BTreeMap::new(),
            home: home.to_owned(),
            logical_home: logical_name(home),
            checkpoints: checkpoints.to_owned(),
            scratch_dirs: dirs.iter().filter_map(|dir| dir.canonicalize().ok()).collect(),
            inputs: Inputs::default(),
            unsynced: HashSet::new(),
            unheard: false,
            scratch: BTreeSet::new(),
            ipc: BTreeSet::new(),
            watched: HashMap::new(),
            written_in: BTreeSet::new(),
            was_full: None,
        }
    }

    /// Deals with a notice from `process`, whose two paths follow one another in `paths`.
    pub fn hear(&mut self, process: Pid, notice: Notice, paths: &[u8]) -> Result<()> {
        self.catch_up()?;
        let paths =
            paths.split(|byte| *byte == 0).map(|path| Path::new(OsStr::from_bytes(path))).zip(notice.directories);
        let mut names = paths.map(|(path, directory)| paths::as_named(process, directory, path));
        let mut next = |follow| {
            let name = names.next()??;
            let real = paths::resolve(&name, follow).filter(|real| !real.starts_with(&self.checkpoints))?;
            Some((name, real))
        };
        let flags = notice.detail;
        let follows = match notice.kind {
            notice::OPEN => flags & (libc::O_NOFOLLOW | libc::O_EXCL) == 0,
            notice::TRUNCATE | notice::CHANGE_MODE | notice::WATCH => true,
            notice::CREATE | notice::REMOVE | notice::RENAME => false,
            kind => {
                self.ipc.extend(kind.checked_sub(notice::IPC).map(|kind| (kind.into(), notice.detail)));
                return Ok(());
            }
        };
        let Some((name, path)) = next(follows) else { return Ok(()) };
        match notice.kind {
            notice::OPEN => self.opening(&name, &path, flags),
            notice::RENAME => next(false).map_or(Ok(()), |(_, to)| self.renaming(&path, &to, flags as u32)),
            notice::CHANGE_MODE => self.recorder(&path).changing_mode(&path),
            notice::WATCH => {
                self.watching(&path);
                Ok(())
            }
            notice::CREATE if path.symlink_metadata().is_ok() => Ok(()),
            kind => {
                self.changing(&path);
                self.look_for_room(&path);
                match kind {
                    notice::CREATE => self.recorder(&path).creating(&path),
                    notice::REMOVE => self.recorder(&path).removing(&path),
                    _ => self.recorder(&path).truncating(&path),
                }
            }
        }
    }

    fn look_for_room(&mut self, file: &Path) {
        let is_full = || {
            nix::sys::statvfs::statvfs(file)
                .is_ok_and(|system| system.blocks_available() * system.fragment_size() < LARGE)
        };
        if file.symlink_metadata().is_ok_and(|found| found.len() >= LARGE) && is_full() {
            self.was_full = file.parent().map(|dir| (dir.to_owned(), Instant::now()));
        }
    }

    pub fn lately_full(&self, within: Duration) -> Option<PathBuf> {
        self.was_full.as_ref().filter(|(_, when)| when.elapsed() < within).map(|(dir, _)| dir.clone())
    }

    /// Where the job is known to have worked, each with whether it has written there.
    pub fn directories(&self) -> BTreeMap<PathBuf, bool> {
        [(self.home.clone(), false)].into_iter().chain(self.written_in.iter().map(|dir| (dir.clone(), true))).collect()
    }

    fn recorder(&mut self, path: &Path) -> &mut Recorder {
        self.node_journal.as_mut().filter(|_| is_nodes_own(path, &self.checkpoints)).unwrap_or(&mut self.journal)
    }

    /// Records later changes in a new segment.
    pub fn begin(&mut self, segment: u64) {
        for recorder in self.node_journal.iter_mut().chain([&mut self.journal]) {
            recorder.begin(segment);
            if self.has_company {
                recorder.forget_closed();
            }
        }
    }

    /// Takes in which files the job has closed.
    pub fn catch_up(&mut self) -> Result<()> {
        let mut recorders = self.node_journal.iter_mut().chain([&mut self.journal]);
        recorders.try_for_each(|recorder| recorder.catch_up(|path| self.inputs.closed(path)))
    }

    fn opening(&mut self, name: &Path, path: &Path, flags: i32) -> Result<()> {
        let writes = flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != libc::O_RDONLY;
        let reads = flags & libc::O_ACCMODE != libc::O_WRONLY && flags & (libc::O_TRUNC | libc::O_APPEND) == 0;
        let leaves = name.components().any(|part| part == std::path::Component::ParentDir);
        let named_at_home = !leaves && (name.starts_with(&self.home) || name.starts_with(&self.logical_home));
        let counts = named_at_home || path.starts_with(&self.home) || self.inputs.has(path);
        if reads && counts && self.inputs.reading(name, path, writes) {
            self.unsynced.extend(writes.then(|| path.to_owned()));
        } else if writes {
            self.changing(path);
        }
        if writes { self.recorder(path).opening(path, flags) } else { Ok(()) }
    }

    /// Makes a file an input of the job, as it is now unless it has been read before.
    pub fn reading(&mut self, name: &Path, may_write: bool) {
        paths::resolve(name, true).map(|real| self.inputs.reading(name, &real, may_write));
    }

    pub(crate) fn watching(&mut self, path: &Path) {
        let paths = path.symlink_metadata().map(|file| self.watched.entry(file.ino()).or_default());
        _ = paths.map(|paths| paths.extend((!paths.iter().any(|known| known == path)).then(|| path.to_owned())));
    }

    /// The job is about to create, write or remove `path`.
    fn changing(&mut self, path: &Path) {
        self.inputs.changing(path, path.starts_with(&self.home));
        if let Some(dir) =
            path.parent().filter(|dir| self.written_in.len() < DIRECTORIES && !self.written_in.contains(*dir))
        {
            // Failing to write where it never could says nothing of a file system's health.
            let is_read_only = nix::unistd::access(dir, nix::unistd::AccessFlags::W_OK) == Err(nix::Error::EROFS);
            self.written_in.extend((!is_read_only).then(|| dir.to_owned()));
        }
        self.unsynced.extend(path.ancestors().take(2).map(Path::to_owned));
        if self.is_scratch(path) && path.symlink_metadata().is_err() {
            self.scratch.insert(path.to_owned());
        }
    }

    /// Takes up an output that a restart has put back.
    pub fn writing(&mut self, path: &Path, scratch: bool) {
        self.changing(path);
        self.scratch.extend(scratch.then(|| path.to_owned()));
    }

    /// Takes up a scratch file or directory that a restart has put back.
    pub fn adopt(&mut self, path: &Path) {
        self.scratch.extend(self.is_scratch(path).then(|| path.to_owned()));
    }

    /// A working directory under `/tmp` holds the job's results, not its scratch.
    fn is_scratch(&self, path: &Path) -> bool {
        let at_home = |dir: &PathBuf| path.starts_with(&self.home) && self.home.starts_with(dir);
        self.scratch_dirs.iter().any(|dir| path.starts_with(dir) && !at_home(dir))
    }

    fn renaming(&mut self, from: &Path, to: &Path, flags: u32) -> Result<()> {
        // `mv` first tries to rename a file onto the directory that it is to go into.
        let (Ok(source), target) = (from.symlink_metadata(), to.symlink_metadata()) else { return Ok(()) };
        let is_in_the_way =
            |target: std::fs::Metadata| flags & libc::RENAME_NOREPLACE != 0 || target.is_dir() != source.is_dir();
        // Nothing can be moved into itself, and each try would double what is remembered below it.
        if to.starts_with(from) || flags & libc::RENAME_EXCHANGE == 0 && target.is_ok_and(is_in_the_way) {
            return Ok(());
        }
        for moved in [from, to] {
            self.changing(moved);
            self.inputs.moving(moved);
        }
        let below = self
            .scratch
            .range(from.to_owned()..)
            .map_while(|path| Some(to.components().chain(path.strip_prefix(from).ok()?.components()).collect()));
        below.collect::<Vec<PathBuf>>().iter().for_each(|path| self.adopt(path));
        if from.is_dir() {
            let below = self.unsynced.iter().filter_map(|path| Some(to.join(path.strip_prefix(from).ok()?)));
            self.unsynced.extend(below.collect::<Vec<_>>());
        }
        self.recorder(from).renaming(from, to, flags)
    }

    /// Enters the job's inputs.
    pub(crate) fn enter_inputs(&mut self, files: &mut Files) {
        _ = self.catch_up();
        self.inputs.enter(files);
    }

    /// Enters the job's scratch files, and gives its scratch directories.
    pub(crate) fn enter_scratch(&mut self, files: &mut Files) -> Vec<PathBuf> {
        let mut directories = Vec::new();
        self.scratch.retain(|path| {
            let Ok(found) = path.symlink_metadata() else { return false };
            if found.is_file() {
                files.scratch(path, &found);
            }
            directories.extend(found.is_dir().then(|| path.clone()));
            true
        });
        directories
    }

    /// The job has code that makes system calls of its own, which only its first checkpoint has hooked.
    pub(crate) fn found_own_calls(&mut self) {
        self.unheard |= !self.journal.has_begun();
    }

    /// Adds what the job has written since the last checkpoint. Gives it, for [`still_unsynced`](Self::still_unsynced).
    pub(crate) fn take_unsynced(&mut self, unsynced: &mut Unsynced) -> HashSet<PathBuf> {
        if std::mem::take(&mut self.unheard) {
            unsynced.add_file_system(&self.home);
        }
        let paths = std::mem::take(&mut self.unsynced);
        paths.iter().filter(|path| !self.is_scratch(path)).for_each(|path| unsynced.add(path));
        paths
    }

    pub(crate) fn still_unsynced(&mut self, paths: HashSet<PathBuf>) {
        self.unsynced.extend(paths);
    }
}
