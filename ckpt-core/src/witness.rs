//! Hears from the running job what it is about to do, and remembers what a checkpoint cannot find out later.

use crate::files::{Files, Stamp, Unsynced};
use crate::journal::Recorder;
use crate::proc;
use anyhow::Result;
use ckpt_abi::notice::{self, Notice};
use nix::fcntl::OFlag;
use nix::unistd::Pid;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Witness {
    pub journal: Recorder,
    /// The job's working directory, and its checkpoint directory.
    home: PathBuf,
    checkpoints: PathBuf,
    scratch_dirs: Vec<PathBuf>,
    /// Files that the job has read and not written, as they were then. The flag marks one that it opened for writing too.
    inputs: BTreeMap<PathBuf, (Stamp, bool)>,
    written: HashSet<PathBuf>,
    unsynced: HashSet<PathBuf>,
    /// What the job has made in the node's own temporary directories.
    scratch: BTreeSet<PathBuf>,
    /// The kinds and real ids of the System V objects that the job has got hold of.
    pub(crate) ipc: BTreeSet<(u64, i32)>,
    /// The paths that the job has watched, by inode.
    pub(crate) watched: HashMap<u64, Vec<PathBuf>>,
}

impl Witness {
    pub fn new(home: &Path, checkpoints: &Path, journal: PathBuf) -> Self {
        let dirs = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
        Self {
            journal: Recorder::new(journal),
            home: home.to_owned(),
            checkpoints: checkpoints.to_owned(),
            scratch_dirs: dirs.iter().filter_map(|dir| dir.canonicalize().ok()).collect(),
            inputs: BTreeMap::new(),
            written: HashSet::new(),
            unsynced: HashSet::new(),
            scratch: BTreeSet::new(),
            ipc: BTreeSet::new(),
            watched: HashMap::new(),
        }
    }

    /// Deals with a notice from `process`, whose two paths follow one another in `paths`.
    pub fn hear(&mut self, process: Pid, notice: Notice, paths: &[u8]) -> Result<()> {
        let mut paths =
            paths.split(|byte| *byte == 0).map(|path| Path::new(OsStr::from_bytes(path))).zip(notice.directories);
        let mut next = |follow| {
            let (path, directory) = paths.next()?;
            resolve(process, directory, path, follow).filter(|path| !path.starts_with(&self.checkpoints))
        };
        let flags = notice.detail;
        match notice.kind {
            notice::OPEN => {
                next(flags & (libc::O_NOFOLLOW | libc::O_EXCL) == 0).map_or(Ok(()), |path| self.opening(path, flags))
            }
            notice::CREATE => next(false).map_or(Ok(()), |path| {
                self.changing(&path);
                self.journal.creating(&path)
            }),
            notice::REMOVE => next(false).map_or(Ok(()), |path| {
                self.changing(&path);
                self.journal.removing(&path)
            }),
            notice::RENAME => {
                next(false).zip(next(false)).map_or(Ok(()), |(from, to)| self.renaming(&from, &to, flags as u32))
            }
            notice::WATCH => {
                next(true).inspect(|path| self.watching(path));
                Ok(())
            }
            kind => {
                self.ipc.extend(kind.checked_sub(notice::IPC).map(|kind| (kind.into(), notice.detail)));
                Ok(())
            }
        }
    }

    fn opening(&mut self, path: PathBuf, flags: i32) -> Result<()> {
        let writes = flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != libc::O_RDONLY;
        // Fortran opens its inputs for writing too.
        let reads = flags & libc::O_ACCMODE != libc::O_WRONLY && flags & (libc::O_TRUNC | libc::O_APPEND) == 0;
        let named = self.inputs.contains_key(&path);
        if reads && (named || path.starts_with(&self.home) && !self.written.contains(&path)) && path.is_file() {
            self.reading(&path, writes);
            self.unsynced.extend(writes.then(|| path.clone()));
        } else if writes {
            self.changing(&path);
        }
        if writes { self.journal.opening(&path, flags) } else { Ok(()) }
    }

    /// Makes a file an input of the job, as it is now unless it has been read before.
    pub fn reading(&mut self, path: &Path, may_write: bool) {
        if let Some(file) = fs::metadata(path).ok().filter(|file| file.is_file()) {
            self.inputs.entry(path.to_owned()).or_insert((Stamp::of(&file), false)).1 |= may_write;
        }
    }

    pub(crate) fn watching(&mut self, path: &Path) {
        let paths = path.symlink_metadata().map(|file| self.watched.entry(file.ino()).or_default());
        _ = paths.map(|paths| paths.extend((!paths.iter().any(|known| known == path)).then(|| path.to_owned())));
    }

    /// The job is about to create, write or remove `path`.
    fn changing(&mut self, path: &Path) {
        self.inputs.remove(path);
        self.written.extend(path.starts_with(&self.home).then(|| path.to_owned()));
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
        for moved in [from, to] {
            let below =
                self.inputs.range(moved.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(moved));
            below.cloned().collect::<Vec<_>>().iter().for_each(|path| _ = self.inputs.remove(path));
            self.changing(moved);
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
        self.journal.renaming(from, to, flags)
    }

    /// Enters the job's inputs.
    pub(crate) fn enter_inputs(&mut self, files: &mut Files) {
        let unchanged = |path: &Path, then: &Stamp| fs::metadata(path).is_ok_and(|now| Stamp::of(&now).resembles(then));
        let outputs = self.inputs.extract_if(.., |path, (then, may_write)| *may_write && !unchanged(path, then));
        self.written.extend(outputs.map(|(path, _)| path));
        self.inputs.iter().for_each(|(path, (then, _))| files.read_earlier(path, *then));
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

    /// Adds what the job has written since the last checkpoint. Gives it, for [`still_unsynced`](Self::still_unsynced).
    pub(crate) fn take_unsynced(&mut self, unsynced: &mut Unsynced) -> HashSet<PathBuf> {
        let paths = std::mem::take(&mut self.unsynced);
        paths.iter().filter(|path| !self.is_scratch(path)).for_each(|path| unsynced.add(path));
        paths
    }

    pub(crate) fn still_unsynced(&mut self, paths: HashSet<PathBuf>) {
        self.unsynced.extend(paths);
    }
}

/// Where a path of `process` leads, with no symbolic link in it but perhaps the last part. Nothing if it cannot
/// exist, or is no ordinary file's.
fn resolve(process: Pid, directory: i32, path: &Path, follow: bool) -> Option<PathBuf> {
    let start = if directory == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{directory}") };
    let aliases = [
        ("/proc/self", ""),
        ("/proc/thread-self", ""),
        ("/dev/fd", "fd"),
        ("/dev/stdout", "fd/1"),
        ("/dev/stderr", "fd/2"),
        ("/dev/stdin", "fd/0"),
    ];
    let own = aliases.iter().find_map(|(alias, name)| Some((*name, path.strip_prefix(alias).ok()?)));
    let (start, path) = own.unwrap_or((&start, path));
    // When a process's first thread has exited, only the others know its directories.
    let task = if path.is_absolute() || proc::link(process, "cwd").is_ok() {
        process
    } else {
        proc::threads(process).pop()?
    };
    let mut path: PathBuf = proc::path(task, start).components().chain(path.components()).collect();
    let real = |path: &Path| {
        fs::read_link(proc::own(
            &nix::fcntl::open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, nix::sys::stat::Mode::empty()).ok()?,
        ))
        .ok()
    };
    for _ in 0..40 {
        path = match path.file_name() {
            Some(name) => real(path.parent()?)?.join(name),
            None => real(&path)?,
        };
        match follow.then(|| fs::read_link(&path).ok()).flatten() {
            Some(target) => path = path.parent()?.join(target),
            None => break,
        }
    }
    let special = ["/proc", "/sys", "/dev"].iter().any(|dir| path.starts_with(dir)) && !path.starts_with("/dev/shm");
    (path.is_absolute() && !special).then_some(path)
}
