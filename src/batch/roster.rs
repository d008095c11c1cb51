//! The lines of a scheduler's job that have begun and not ended, on any of its nodes.
//!
//! Each is a link to its checkpoint directory, under the user's home. Where that cannot be written, each line acts alone.

use crate::job::{JobDir, entries, is_older, short_hash};
use ckpt_policy::scheduler::Allocation;
use ckpt_storage::{Trust, private};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

const LINE: &str = "line";
const LEADER: &str = "leader";
const STATUS: &str = "status";
/// That of a job which was cancelled, or stopped by hand, stays for this long.
const LIFE: Duration = Duration::from_secs(90 * 24 * 3600);

pub struct Roster {
    dir: PathBuf,
    own: PathBuf,
    /// Without an extension.
    run: PathBuf,
}

/// What is to become of the job.
pub enum Verdict {
    /// This line decides, and announces it.
    Ours,
    Awaited,
    Status(u8),
}

fn place(allocation: &Allocation) -> Option<PathBuf> {
    Some(
        ckpt_policy::state_directory()?
            .join("jobs")
            .join(short_hash(&[allocation.scheduler.as_bytes(), allocation.lineage.as_bytes()])),
    )
}

fn lines(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(dir).filter(|entry| entry.extension().is_some_and(|extension| extension == LINE))
}

fn open(entry: PathBuf) -> Option<JobDir> {
    JobDir::open(Some(&fs::read_link(entry).ok()?), Trust::OwnerOnly).ok()
}

impl Roster {
    pub fn enter(allocation: &Allocation, job: &Path) -> Option<Self> {
        let dir = place(allocation)?;
        let [name, run] = [job.as_os_str().as_bytes(), allocation.run.as_bytes()].map(|part| short_hash(&[part]));
        let (own, run) = (dir.join(format!("{name}.{run}.{LINE}")), dir.join(run));
        let is_former = |entry: &PathBuf| *entry != own && entry.file_prefix() == own.file_prefix();
        // The tasks of a large array need not all look.
        if rand::random_ratio(1, 32) {
            entries(dir.parent()?)
                .filter(|other| is_older(other, LIFE))
                .for_each(|other| _ = fs::remove_dir_all(other));
        }
        // Another line that has just ended may take the directory away.
        let enters = |_| private::create_dir(&dir).is_ok() && (symlink(job, &own).is_ok() || own.is_symlink());
        (0..3).any(enters).then(|| lines(&dir).filter(is_former).for_each(|entry| _ = fs::remove_file(entry)))?;
        Some(Self { dir, own, run })
    }

    pub fn strike_off(&self) {
        _ = fs::remove_file(&self.own);
        if lines(&self.dir).next().is_none() {
            entries(&self.dir)
                .filter(|entry| entry.extension().is_none_or(|extension| extension != LINE))
                .for_each(|entry| _ = fs::remove_file(entry));
            _ = fs::remove_dir(&self.dir);
        }
    }

    pub fn unfinished(allocation: &Allocation) -> Vec<JobDir> {
        place(allocation).iter().flat_map(|dir| lines(dir)).filter_map(open).collect()
    }

    pub fn others(&self) -> Vec<JobDir> {
        lines(&self.dir).filter(|entry| *entry != self.own).filter_map(open).collect()
    }

    /// How many of the job's earlier runs have left a line that has not been taken up since.
    pub fn abandoned_runs(&self) -> usize {
        let runs = lines(&self.dir).filter_map(|entry| Some(Path::new(entry.file_stem()?).extension()?.to_owned()));
        runs.filter(|run| Some(&**run) != self.run.file_name()).collect::<std::collections::BTreeSet<_>>().len()
    }

    pub fn verdict(&self) -> Verdict {
        match symlink(&self.own, self.run.with_extension(LEADER)) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                // Listing the directory makes a network file system look again for a name that it has found missing.
                let status = entries(&self.dir).find(|entry| *entry == self.run.with_extension(STATUS));
                status
                    .and_then(|status| fs::read_link(status).ok()?.to_str()?.parse().ok())
                    .map_or(Verdict::Awaited, Verdict::Status)
            }
            _ => Verdict::Ours,
        }
    }

    pub fn announce(&self, status: u8) {
        _ = symlink(status.to_string(), self.run.with_extension(STATUS));
    }
}
