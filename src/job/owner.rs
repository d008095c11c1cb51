//! Who may change a job's directory. It takes no file lock, since parallel file systems may have none.
//!
//! Each claim creates the next numbered file under `owners/`, which only one claimant can do, and the highest number is
//! the owner. The owner touches its file every second. On its own host its death is seen at once; elsewhere, when the
//! file has not been touched for a [`LEASE`], or for a few seconds if its scheduler says that its job is over.

use super::{JobDir, OWNERS, entries};
use anyhow::{Context, Result, bail};
use ckpt_core::listener::Listener;
use ckpt_core::proc;
use ckpt_policy::scheduler::{Allocation, Fate};
use ckpt_storage::private;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

pub const HEARTBEAT: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(60);
/// After this long without a heartbeat, the word of the owner's host or scheduler is enough.
const SILENT: Duration = Duration::from_secs(3);
/// A claim is rewritten in place at this length, so that it needs no more space once it exists.
const CLAIM_BYTES: usize = 2048;
/// How long an owner that has been killed, or has only just claimed, is waited for.
const GRACE: Duration = Duration::from_millis(500);
const FORERUNNER: Duration = Duration::from_secs(600);
const KEEPER_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub host: String,
    /// The boot and the PID namespace within which the ids below mean something.
    system: String,
    /// The boot and the network namespace within which `control` does.
    network: String,
    /// The directory's inode. In a copy of it, the claim holds nothing.
    directory: u64,
    supervisor: Task,
    keeper: Option<Task>,
    /// The job's top process, once it runs.
    pub top: Option<i32>,
    /// The token of the socket that takes requests. An owner that runs no job has none.
    pub control: Option<u64>,
    /// When the last job to run here was certainly dead, until this owner touches the job's files.
    died: Option<SystemTime>,
    released: bool,
    /// The supervisor of the job whose directory this is a copy of.
    original: Option<Task>,
    pub allocation: Option<Allocation>,
}

/// A process, told from a later one with the same id by its start time.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Task(i32, u64);

impl Task {
    fn of(pid: Pid) -> Option<Self> {
        proc::stat(pid).ok().filter(|stat| stat.state != 'Z').map(|stat| Self(stat.pid, stat.starttime))
    }

    fn lives(self) -> bool {
        Self::of(Pid::from_raw(self.0)) == Some(self)
    }
}

pub fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// What the scheduler calls this host.
pub fn node() -> String {
    std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| host())
}

fn namespace(kind: &str) -> String {
    format!("{} {}", proc::boot_id(), proc::link(Pid::this(), &format!("ns/{kind}")).unwrap_or_default().display())
}

/// Whether an allocation has been followed by this process's own, or its scheduler says that it has ended.
fn is_over(allocation: &Allocation) -> bool {
    static LAST_ANSWER: Mutex<Option<(Allocation, Instant, bool)>> = Mutex::new(None);
    let mut last = ckpt_core::lock(&LAST_ANSWER);
    last.take_if(|(asked, when, _)| asked != allocation || when.elapsed() > SILENT);
    let ask = || {
        let outlook = || allocation.scheduler()?.outlook(allocation, SILENT).ok();
        is_forerunner(allocation)
            || outlook().is_some_and(|outlook| {
                outlook.fate != Fate::Running
                    && (outlook.fate != Fate::Evicted || outlook.left().is_none_or(|left| left.is_zero()))
            })
    };
    last.get_or_insert_with(|| (allocation.clone(), Instant::now(), ask())).2
}

fn is_forerunner(allocation: &Allocation) -> bool {
    Allocation::here().is_some_and(|here| here.continues(allocation))
}

/// The newest claim on a directory.
pub struct Owner {
    pub generation: u64,
    /// Nothing if it has yet to be written, or is damaged.
    pub claim: Option<Claim>,
    pub touched: SystemTime,
    is_copy: bool,
}

fn generations(owners: &Path) -> impl Iterator<Item = u64> {
    entries(owners).filter_map(|entry| entry.file_name()?.to_str()?.parse().ok())
}

impl Owner {
    pub fn of(dir: &JobDir) -> Option<Self> {
        let owners = dir.path.join(OWNERS);
        loop {
            let generation = generations(&owners).max()?;
            // Opening the file makes a network file system fetch its times afresh.
            let file = match File::open(owners.join(generation.to_string())) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened.ok()?,
            };
            let (touched, claim) = (
                file.metadata().ok()?.modified().ok()?,
                serde_json::from_reader::<_, Claim>(std::io::BufReader::new(file)).ok(),
            );
            let is_copy =
                claim.as_ref().is_some_and(|claim| dir.path.metadata().is_ok_and(|own| own.ino() != claim.directory));
            return Some(Self { generation, claim, touched, is_copy });
        }
    }

    fn age(&self) -> Duration {
        self.touched.elapsed().unwrap_or_default()
    }

    pub fn is_local(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.system == namespace("pid"))
    }

    /// Whether only its heartbeat tells that it lives.
    fn is_far(&self) -> bool {
        !self.is_local() && self.connect().is_none()
    }

    /// A connection for requests, if the owner is within reach.
    pub fn connect(&self) -> Option<OwnedFd> {
        Listener::connect(self.claim.as_ref().filter(|claim| claim.network == namespace("net"))?.control?)
    }

    /// Whether it has just shown that it lives.
    pub fn is_lively(&self) -> bool {
        self.lives() && (!self.is_far() || self.age() < 5 * HEARTBEAT)
    }

    /// Whether it is on another host, and has stopped its heartbeat without letting go.
    pub fn has_fallen_silent(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| !claim.released) && self.is_far() && self.age() > SILENT
    }

    pub fn lives(&self) -> bool {
        match &self.claim {
            None => self.age() < GRACE,
            Some(claim) if claim.released || self.is_copy => false,
            Some(claim) if self.is_local() => claim.supervisor.lives(),
            // It is in another container on this host.
            Some(claim) if claim.control.is_some() && claim.network == namespace("net") => self.connect().is_some(),
            // This host has booted since.
            Some(claim)
                if claim.host == host() && !claim.system.starts_with(&proc::boot_id()) && self.age() > SILENT =>
            {
                false
            }
            Some(claim) => self.age() < SILENT || self.age() < LEASE && !claim.allocation.as_ref().is_some_and(is_over),
        }
    }

    /// Whether its keeper is still ending the job.
    fn is_dying(&self) -> bool {
        self.is_local()
            && !self.is_copy
            && self.claim.as_ref().is_some_and(|claim| !claim.released && claim.keeper.is_some_and(Task::lives))
    }

    fn original(&self) -> Option<Task> {
        let claim = self.claim.as_ref().filter(|_| self.is_local())?;
        claim.original.or(Some(claim.supervisor).filter(|_| self.is_copy)).filter(|original| original.lives())
    }

    /// A time by which the last job to run here had certainly stopped, if it has.
    pub fn died(&self) -> Option<SystemTime> {
        let claim = self.claim.as_ref().filter(|_| !self.is_copy)?;
        if claim.top.is_some() {
            Some(self.touched + if claim.released { Duration::ZERO } else { 2 * HEARTBEAT })
        } else {
            claim.died
        }
    }
}

/// This process's hold on a directory, which ends when it is dropped.
pub struct Lease {
    owners: PathBuf,
    pub generation: u64,
    file: Mutex<Arc<File>>,
    claim: Mutex<Claim>,
}

fn create(owners: &Path, generation: u64) -> std::io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(owners.join(generation.to_string()))
}

impl Lease {
    pub fn take(dir: &JobDir, control: Option<u64>) -> Result<Self> {
        let (owners, began) = (dir.path.join(OWNERS), Instant::now());
        private::create_dir(&owners)?;
        private::check(&owners, dir.access.trust)?;
        let (mut first_touch, mut has_said) = (None, false);
        loop {
            let earlier = Owner::of(dir);
            if let Some(owner) = earlier.as_ref().filter(|owner| owner.lives() || owner.is_dying()) {
                // An owner on another host lives if its heartbeat is seen, and is otherwise waited for until its lease lapses.
                let is_silent = owner.is_far() && *first_touch.get_or_insert(owner.touched) == owner.touched;
                match &owner.claim {
                    Some(claim) if is_silent => {
                        if began.elapsed() > SILENT + HEARTBEAT && !std::mem::replace(&mut has_said, true) {
                            let left = LEASE.saturating_sub(owner.age()).as_secs();
                            crate::output::event(format_args!(
                                "{} was last used on {}, which is silent; waiting {left} s to be sure",
                                dir.name.display(),
                                claim.host
                            ));
                        }
                        std::thread::sleep(HEARTBEAT / 5);
                    }
                    // Where the scheduler has lost track of it, it may still be saving its job.
                    Some(claim)
                        if claim.allocation.as_ref().is_some_and(is_forerunner) && began.elapsed() < FORERUNNER =>
                    {
                        std::thread::sleep(HEARTBEAT / 5)
                    }
                    Some(claim) if began.elapsed() > if owner.lives() { GRACE } else { KEEPER_GRACE } => {
                        bail!("{} is in use by pid {} on {}", dir.name.display(), claim.supervisor.0, claim.host);
                    }
                    _ => std::thread::sleep(Duration::from_millis(5)),
                }
                continue;
            }
            let generation = earlier.as_ref().map_or(1, |owner| owner.generation + 1);
            let file = match create(&owners, generation) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && began.elapsed() < KEEPER_GRACE => continue,
                created => created.with_context(|| format!("cannot write in {}", dir.name.display()))?,
            };
            let original = earlier.as_ref().and_then(Owner::original);
            let has_crashed = earlier.iter().flat_map(|owner| &owner.claim).any(|claim| !claim.released);
            let (supervisor, died) =
                (Task::of(Pid::this()).context("/proc is not mounted")?, earlier.and_then(|owner| owner.died()));
            let claim = Claim {
                host: host(),
                system: namespace("pid"),
                network: namespace("net"),
                directory: dir.path.metadata()?.ino(),
                supervisor,
                keeper: None,
                top: None,
                control,
                died,
                released: false,
                original,
                allocation: Allocation::here(),
            };
            let lease =
                Self { owners: owners.clone(), generation, file: Mutex::new(file.into()), claim: Mutex::new(claim) };
            lease.update(|_| ()).with_context(|| format!("cannot write in {}", dir.name.display()))?;
            // A slow claimant can create a number that a later owner has already cleared away.
            if !lease.is_superseded() {
                generations(&owners)
                    .filter(|older| *older < generation)
                    .for_each(|older| _ = fs::remove_file(owners.join(older.to_string())));
                _ = has_crashed.then(|| private::remove_drafts(&dir.path, dir.access.trust));
                return Ok(lease);
            }
        }
    }

    fn file(&self) -> Arc<File> {
        ckpt_core::lock(&self.file).clone()
    }

    /// False while the directory is unmounted, moved or removed.
    pub fn is_in_place(&self) -> bool {
        let [own, found] = [self.file().metadata(), self.owners.join(self.generation.to_string()).metadata()];
        own.is_ok_and(|own| found.is_ok_and(|found| found.ino() == own.ino()))
    }

    /// Whether the directory has been removed for good, or emptied.
    pub fn is_removed(&self) -> bool {
        let is_unlinked = self
            .file()
            .metadata()
            .map_or_else(|error| error.raw_os_error() == Some(libc::ESTALE), |file| file.nlink() == 0);
        is_unlinked && self.owners.parent().is_some_and(|dir| fs::read_dir(dir).into_iter().flatten().next().is_none())
    }

    /// Makes such a directory again, and claims it as before.
    pub fn reclaim(&self) -> Result<()> {
        private::create_dir(&self.owners)?;
        *ckpt_core::lock(&self.file) = create(&self.owners, self.generation)?.into();
        let directory = self.owners.parent().context("it has no place")?.metadata()?.ino();
        self.update(|claim| claim.directory = directory)
    }

    fn update(&self, change: impl FnOnce(&mut Claim)) -> Result<()> {
        let mut claim = ckpt_core::lock(&self.claim);
        change(&mut claim);
        self.file().write_all_at(format!("{:CLAIM_BYTES$}", serde_json::to_string(&*claim)?).as_bytes(), 0)?;
        // Closing any descriptor of a file makes a network file system send what is written.
        Ok(self.file().try_clone().map(drop)?)
    }

    /// A time by which the last job to run here had certainly stopped.
    pub fn died(&self) -> Option<SystemTime> {
        ckpt_core::lock(&self.claim).died
    }

    /// The process that still runs the job from which this directory was copied.
    pub fn original(&self) -> Option<i32> {
        ckpt_core::lock(&self.claim).original.map(|task| task.0)
    }

    /// From now on a change to the job's files may be this owner's.
    pub fn touching_files(&self) -> Result<()> {
        self.update(|claim| (claim.died, claim.original) = (None, None))
    }

    pub fn running(&self, keeper: Pid, top: Pid) -> Result<()> {
        self.update(|claim| (claim.keeper, claim.top) = (Task::of(keeper), Some(top.as_raw())))
    }

    pub fn renew(&self) {
        let now = nix::sys::time::TimeSpec::UTIME_NOW;
        _ = nix::sys::stat::futimens(&*self.file(), &now, &now);
    }

    pub fn is_superseded(&self) -> bool {
        generations(&self.owners).any(|other| other > self.generation)
    }

    pub fn release(&self) {
        _ = self.update(|claim| claim.released = true);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release();
    }
}
