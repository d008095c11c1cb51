//! Batch schedulers. To support another, add a module with a [`Scheduler`], and a line in [`ALL`].

mod grid_engine;
mod lsf;
mod pbs;
mod slurm;

use anyhow::{Context, Result, ensure};
use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

/// Slurm imitates the variables of PBS at some sites, and `JOB_ID` is a common name.
const ALL: [&dyn Scheduler; 4] = [&slurm::Slurm, &pbs::Pbs, &lsf::Lsf, &grid_engine::GridEngine];

/// How long a scheduler's command may take, unless time is short.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub trait Scheduler: Sync {
    fn name(&self) -> &'static str;

    /// The variable that has the job's id in the batch script and all that it starts.
    fn id_variable(&self) -> &'static str;

    /// The allocation that this process runs in, given the value of that variable.
    fn identify(&self, id: String) -> Option<Allocation>;

    fn array_index(&self) -> Option<String>;

    fn outlook(&self, allocation: &Allocation, patience: Duration) -> Result<Outlook>;

    /// The signal other than `SIGTERM` that all of a job's processes get before they are killed.
    fn warning(&self) -> Option<i32> {
        None
    }

    /// Whether a job that is being ended never shows as running, and keeps its last seconds if it is requeued then.
    fn shows_endings(&self) -> bool {
        false
    }

    /// Sees to it that the scheduler runs the job again by itself when a node dies.
    fn allow_reruns(&self, _: &Allocation) {}

    /// Has the job run again. If the caller `can_end_script` with any status, this may give the one to use.
    fn requeue(&self, allocation: &Allocation, can_end_script: bool) -> Result<Option<u8>>;

    /// For the allocation that this process runs in.
    fn node_names(&self, _: &Allocation) -> Vec<String> {
        let nodes = variable(self.id_variable()).and_then(|id| self.identify(id)).unwrap_or_default().nodes;
        nodes.split_terminator(',').map(String::from).collect()
    }

    /// Whether the job could still run if it were requeued, and kept off this node.
    fn can_exclude(&self, _: &Allocation, _node: &str) -> bool {
        false
    }

    /// For a job that has just been requeued.
    fn exclude(&self, _: &Allocation, _node: &str) -> Result<()> {
        Ok(())
    }

    /// Ends the job, from a process that is no descendant of its script.
    fn cancel(&self, _: &Allocation) {}

    /// For a task: the files that its standard output and error end up in, each with whether it is appended to.
    fn task_outputs(&self, _: &Allocation) -> [Option<(PathBuf, bool)>; 2] {
        [None, None]
    }

    /// The words that run a command once on each node of this allocation.
    fn on_every_node(&self) -> Option<Command> {
        None
    }
}

/// One run of a scheduler's job.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode, Serialize, Deserialize)]
pub struct Allocation {
    #[n(0)]
    pub scheduler: String,
    /// What the scheduler's commands call the job.
    #[n(1)]
    pub id: String,
    /// Is the same in all runs of the job, and tells it from any other.
    #[n(2)]
    pub lineage: String,
    /// Tells this run from the job's others.
    #[n(3)]
    pub run: String,
    /// False if this is known to be its first.
    #[n(4)]
    pub is_rerun: bool,
    /// False if a person or `salloc` is in charge rather than a script.
    #[n(5)]
    pub is_batch: bool,
    /// Whether the scheduler has started this process as a task, apart from the script.
    #[n(6)]
    pub is_task: bool,
    #[n(7)]
    pub nodes: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outlook {
    pub fate: Fate,
    pub end: Option<SystemTime>,
    /// Whether the scheduler says that it is a batch job.
    pub is_batch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Running,
    /// It has reached its limit or is being preempted, and will run again only if that is asked for.
    Evicted,
    /// This run is over, and another follows.
    Requeued,
    /// It has been cancelled, or has ended by itself.
    Ended,
}

impl Outlook {
    fn new(fate: Fate, end: Option<SystemTime>) -> Self {
        Self { fate, end, is_batch: false }
    }

    pub fn left(&self) -> Option<Duration> {
        self.end.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default())
    }
}

impl Allocation {
    /// Nothing outside any scheduler that ckpt knows.
    pub fn here() -> Option<Self> {
        ALL.into_iter().find_map(|scheduler| {
            let allocation = scheduler.identify(variable(scheduler.id_variable())?)?;
            // The nodes are only shown, and a claim on a directory has little room.
            Some(Self {
                scheduler: scheduler.name().into(),
                nodes: allocation.nodes.chars().take(100).collect(),
                ..allocation
            })
        })
    }

    /// Nothing if a newer ckpt has recorded it.
    pub fn scheduler(&self) -> Option<&'static dyn Scheduler> {
        ALL.into_iter().find(|scheduler| scheduler.name() == self.scheduler)
    }

    pub fn is_same_job(&self, other: &Self) -> bool {
        (&self.scheduler, &self.lineage) == (&other.scheduler, &other.lineage)
    }

    pub fn is_same_run(&self, other: &Self) -> bool {
        self.is_same_job(other) && self.run == other.run
    }

    /// Whether the job that had `earlier` has been requeued into this one.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.is_rerun && self.is_same_job(earlier) && self.run != earlier.run
    }

    /// `Slurm job 4711`.
    pub fn title(&self) -> String {
        format!("{} job {}", self.scheduler, self.id)
    }
}

/// The signal that this process's scheduler warns with.
pub fn warning() -> Option<i32> {
    let is_here = |scheduler: &&dyn Scheduler| {
        variable(scheduler.id_variable())
            .is_some_and(|id| scheduler.warning().is_none() || scheduler.identify(id).is_some())
    };
    ALL.into_iter().find(is_here)?.warning()
}

/// The same under every scheduler, so that one can continue what another has begun.
pub fn array_index() -> Option<String> {
    ALL.into_iter().find_map(Scheduler::array_index)
}

/// The values of a variable that go into commands and file names have no control characters, and are no options.
fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.is_empty() && !value.starts_with('-') && !value.contains(char::is_control))
}

/// The names at the start of the lines of a file that a variable names, each once.
fn hosts_in(name: &str) -> String {
    hosts(&variable(name).and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or_default())
}

fn hosts(listing: &str) -> String {
    let mut seen = HashSet::new();
    let names = listing.lines().filter_map(|line| line.split_whitespace().next());
    names.filter(|name| seen.insert(*name)).collect::<Vec<_>>().join(",")
}

/// `[[[days:]hours:]minutes:]seconds`.
fn clock(text: &str) -> Option<Duration> {
    let mut units = [1, 60, 3600, 24 * 3600].into_iter();
    let fields = text.trim().rsplit(':').map(|field| Some(units.next()? * u64::from(field.parse::<u32>().ok()?)));
    fields.sum::<Option<u64>>().filter(|seconds| *seconds < u64::from(u32::MAX)).map(Duration::from_secs)
}

/// Gives what a command prints. It starts no thread, so a restart may fork afterwards.
fn ask(command: &mut Command, patience: Duration) -> Result<String> {
    let (name, (mut output, inlet), (mut errors, errors_inlet)) =
        (command.get_program().display().to_string(), UnixStream::pair()?, UnixStream::pair()?);
    let started = command.stdin(Stdio::null()).stdout(OwnedFd::from(inlet)).stderr(OwnedFd::from(errors_inlet)).spawn();
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let (mut child, mut text, mut said) =
        (started.with_context(|| format!("cannot run {name}"))?, Vec::new(), Vec::new());
    let read = output.set_read_timeout(Some(patience)).and_then(|()| output.read_to_end(&mut text));
    _ = read.is_err().then(|| child.kill());
    let status = child.wait()?;
    ensure!(read.is_ok(), "{name} does not answer");
    _ = errors.set_nonblocking(true).and_then(|()| errors.read_to_end(&mut said));
    ensure!(
        status.success(),
        "{name} fails: {}",
        String::from_utf8_lossy(if said.is_empty() { &text } else { &said }).trim()
    );
    Ok(String::from_utf8_lossy(&text).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fourth_field_of_a_clock_counts_days() {
        for text in ["172830", "2880:30", "48:00:30", "2:00:00:30"] {
            assert_eq!(clock(text), Some(Duration::from_secs(172_830)), "{text}");
        }
        assert_eq!(["infinity", "", "1:0:0:0:0"].map(clock), [None; 3]);
    }

    #[test]
    fn a_host_with_several_chunks_is_named_once() {
        assert_eq!(hosts("n2\nn2\nn1 4 main@n1\nn2\n"), "n2,n1");
    }
}
