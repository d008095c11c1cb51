//! Describes a failure on the node where it has happened, and checks what the job has used there.

use super::Watch;
use crate::job::entries;
use crate::job::owner::node;
use ckpt_core::fault::Fault;
use ckpt_core::lock;
use ckpt_core::proc;
use ckpt_policy::recovery::{Failure, Finding, Symptom, Trouble};
use ckpt_storage::Errand;
use nix::net::if_::InterfaceFlags;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// What has happened this shortly before a job's end may have caused it.
const RECENT: Duration = Duration::from_secs(5);
const PRECEDENCE: Duration = Duration::from_millis(500);
/// A file system that takes longer over a small write is hung.
const PATIENCE: Duration = Duration::from_secs(8);
const FAULTS: [i32; 7] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP, libc::SIGSYS];

pub struct Health {
    /// These are as they were when the job began.
    oom_kills: u64,
    corrupted: u64,
    links: BTreeSet<String>,
    fault: Mutex<Option<(Fault, Instant)>>,
    starved: Mutex<Option<Instant>>,
    /// Until then, a checkpoint may find a process that is about to die of a signal, and would at each restart.
    doomed: Mutex<Option<Instant>>,
}

fn count(path: impl AsRef<Path>, key: &str) -> u64 {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix([' ', ':'])?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0)
}

/// In this process's cgroup, which also counts those of a full node. Without one, on the node.
fn oom_kills() -> u64 {
    let file = |(group, is_unified): (PathBuf, bool)| {
        group.join(if is_unified { "memory.events" } else { "memory.oom_control" })
    };
    count(
        proc::memory_groups().into_iter().map(file).find(|file| file.exists()).unwrap_or("/proc/vmstat".into()),
        "oom_kill",
    )
}

/// The interfaces that have an address and a carrier, and the InfiniBand ports that are active.
fn links() -> BTreeSet<String> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let is_used = |interface: &nix::ifaddrs::InterfaceAddress| {
        interface.flags.contains(InterfaceFlags::IFF_RUNNING)
            && interface.address.is_some_and(|address| address.as_sockaddr_in().is_some())
    };
    let ports = entries("/sys/class/infiniband".as_ref()).flat_map(|device| entries(&device.join("ports")));
    let active =
        ports.filter(|port| std::fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE")));
    interfaces
        .filter(is_used)
        .map(|interface| interface.interface_name)
        .chain(active.map(|port| port.display().to_string()))
        .collect()
}

fn out_of_memory() -> Finding {
    Finding { trouble: Trouble::OutOfMemory, text: "the kernel has killed a process for lack of memory".into() }
}

fn name_of(signal: i32) -> String {
    Signal::try_from(signal).map_or(format!("signal {signal}"), |signal| signal.as_str().into())
}

/// `seen` are the devices that have been looked at. A directory that the job has removed stands for its parent.
fn check_directory(dir: &Path, is_written: bool, seen: &mut HashSet<(u64, bool)>) -> Option<Finding> {
    let finding = |trouble, what: String| Some(Finding { trouble, text: format!("{} {what}", dir.display()) });
    let is_there = |place: &&Path| !place.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let place = dir.ancestors().find(is_there)?;
    let probe = || {
        tempfile::tempfile_in(place).and_then(|mut file| file.write_all(&[1; 64 << 10]).and_then(|()| file.sync_data()))
    };
    let outcome = match place.metadata() {
        Ok(found) if !seen.insert((found.dev(), is_written)) => return None,
        Ok(_) if is_written => probe(),
        found => found.and_then(|_| std::fs::read_dir(place).map(drop)),
    };
    match outcome.err().map(|error| (error.raw_os_error().unwrap_or(0), error))? {
        (libc::ENOSPC, _) => finding(Trouble::OutOfSpace, "is full".into()),
        (libc::EDQUOT, _) => finding(Trouble::OutOfSpace, "is over its quota".into()),
        (
            libc::EIO
            | libc::EROFS
            | libc::ESTALE
            | libc::ENOTCONN
            | libc::ESHUTDOWN
            | libc::ETIMEDOUT
            | libc::EUCLEAN
            | libc::EHOSTDOWN,
            error,
        ) => finding(Trouble::Broken, format!("fails: {error}")),
        _ => None,
    }
}

/// Each comes with whether the job has written there.
pub fn check_directories(directories: BTreeMap<PathBuf, bool>) -> Vec<Finding> {
    let (mut findings, mut seen) = (Vec::new(), HashSet::new());
    for (dir, is_written) in directories {
        let place = dir.clone();
        match Errand::default().run(&dir, PATIENCE, move |_| (check_directory(&place, is_written, &mut seen), seen)) {
            Ok((finding, known)) => (_, seen) = (findings.extend(finding), known),
            Err(error) => {
                return [findings, vec![Finding { trouble: Trouble::Broken, text: error.to_string() }]].concat();
            }
        }
    }
    findings
}

impl Health {
    /// The network matters only to a rank.
    pub fn new(is_rank: bool) -> Self {
        let (links, corrupted) = (is_rank.then(links).unwrap_or_default(), count("/proc/meminfo", "HardwareCorrupted"));
        let (fault, starved, doomed) = Default::default();
        Self { oom_kills: oom_kills(), corrupted, links, fault, starved, doomed }
    }

    /// One crash may set off others.
    pub fn crashing(&self, fault: Fault) {
        let mut last = lock(&self.fault);
        last.take_if(|(_, when)| when.elapsed() > RECENT);
        last.get_or_insert((fault, Instant::now()));
    }

    /// A process has been refused memory under its limit.
    pub fn starving(&self) {
        *lock(&self.starved) = Some(Instant::now());
    }
}

/// As a shell gives it.
pub fn shown(status: ExitStatus) -> u8 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8
}

impl Watch {
    /// For a job whose top process has ended like this. A shell passes on its child's signal as a status.
    pub fn symptom(&self, status: Option<ExitStatus>) -> Failure {
        let Some(status) = status else { return Failure::new(Symptom::Killed(name_of(libc::SIGKILL)), node()) };
        let signal = status.signal().or(status.code().filter(|code| (129..=159).contains(code)).map(|code| code - 128));
        let last = lock(&self.health.fault);
        let is_its = |(fault, when): &&(Fault, Instant)| {
            when.elapsed() < RECENT && signal.is_none_or(|signal| signal == fault.signal)
        };
        let fault = last.as_ref().filter(is_its).map(|(fault, _)| fault);
        let symptom = match (&fault, signal) {
            (Some(fault), _) if fault.crash.is_own != 0 => Symptom::Fault(name_of(fault.signal)),
            (Some(fault), _) => Symptom::Killed(name_of(fault.signal)),
            (None, Some(signal)) if FAULTS.contains(&signal) => Symptom::Fault(name_of(signal)),
            (None, Some(signal))
                if status.signal().is_some() || [libc::SIGKILL, libc::SIGXCPU, libc::SIGXFSZ].contains(&signal) =>
            {
                Symptom::Killed(name_of(signal))
            }
            (None, _) => Symptom::Exit(status.code().unwrap_or(0) as u8),
        };
        let findings = [
            (
                signal == Some(libc::SIGXCPU),
                Trouble::OverLimit,
                "it has used the processor time that `ulimit -t` allows",
            ),
            (signal == Some(libc::SIGXFSZ), Trouble::OverLimit, "a file has reached the size that `ulimit -f` allows"),
            (
                fault.as_ref().is_some_and(|fault| {
                    fault.signal == libc::SIGBUS
                        && [libc::BUS_MCEERR_AR, libc::BUS_MCEERR_AO].contains(&fault.crash.code)
                }),
                Trouble::Broken,
                "its memory has a hardware error",
            ),
        ];
        let findings = findings
            .into_iter()
            .filter(|(holds, ..)| *holds)
            .map(|(_, trouble, text)| Finding { trouble, text: text.into() })
            .collect();
        Failure {
            place: fault.filter(|fault| fault.crash.is_own != 0).and_then(|fault| fault.place()),
            findings,
            ..Failure::new(symptom, node())
        }
    }

    /// Tells the first supervisor how this one's rank has ended.
    pub fn report_death(&self, status: ExitStatus, is_fatal: bool) {
        let mut failure = self.symptom(Some(status));
        failure.findings.extend(self.examine(&failure.symptom));
        self.hub.tell(self.hub.death(failure, shown(status), is_fatal));
    }

    /// The process waits meanwhile. Once a rank is dead, its launcher may kill this supervisor before it can speak.
    pub(super) fn hear_of_crash(&self, process: Pid, fault: Fault) {
        let is_rank = self.steps.is_none() && self.hub.libraries().iter().any(|(other, _)| *other == process);
        // A job may live with children that crash by themselves, and often.
        if is_rank || fault.crash.is_own == 0 {
            *lock(&self.health.doomed) = Some(Instant::now() + 2 * PRECEDENCE);
        }
        let signal = fault.signal;
        self.health.crashing(fault);
        if is_rank {
            // An MPI library aborts when it finds a peer gone, which may be before that one's supervisor knows.
            if signal == libc::SIGABRT {
                std::thread::sleep(PRECEDENCE);
            }
            self.report_death(ExitStatus::from_raw(signal), true);
        }
    }

    /// For a checkpoint that began then, and is about to be committed.
    pub(super) fn check_unharmed(&self, began: Instant) -> anyhow::Result<()> {
        let is_doomed = lock(&self.health.doomed).is_some_and(|until| began < until);
        anyhow::ensure!(!is_doomed, ckpt_core::types::Busy("one of its processes is crashing".into()));
        Ok(())
    }

    /// The link to a process's MPI library has ended. For the same reason, this does not wait for its status.
    pub(super) fn hear_of_lost_library(&self) {
        if self.hub.has_unfinalized_library() && oom_kills() > self.health.oom_kills {
            let failure = Failure { findings: vec![out_of_memory()], ..self.symptom(None) };
            self.hub.tell(self.hub.death(failure, 128 + libc::SIGKILL as u8, true));
        }
    }

    /// What is wrong on this node that may have led to such a symptom.
    pub fn examine(&self, symptom: &Symptom) -> Vec<Finding> {
        let Health { oom_kills: before, corrupted, links: used, starved, .. } = &self.health;
        // A pool that has lost a worker ends with a status of its own, or waits for ever.
        let may_be_killed = matches!(symptom, Symptom::Exit(_) | Symptom::Hang | Symptom::Vanished)
            || *symptom == Symptom::Killed(name_of(libc::SIGKILL));
        let is_out_of_memory = may_be_killed && oom_kills() > *before;
        let (full, directories) = match self.witness.try_lock() {
            Ok(witness) => (witness.lately_full(RECENT), witness.directories()),
            Err(_) => Default::default(),
        };
        let down = if used.is_empty() { BTreeSet::new() } else { used - &links() };
        let findings = [
            is_out_of_memory.then(out_of_memory).map(|Finding { trouble, text }| (trouble, text)),
            lock(starved)
                .filter(|when| when.elapsed() < RECENT)
                .map(|_| (Trouble::OverLimit, "it has been refused memory under `ulimit -v` or `-d`".into())),
            full.map(|dir| (Trouble::OutOfSpace, format!("{} was full", dir.display()))),
            (count("/proc/meminfo", "HardwareCorrupted") > *corrupted)
                .then(|| (Trouble::Broken, "the node's memory has had a hardware error".into())),
            down.first().map(|link| (Trouble::Broken, format!("the network link {link} has gone down"))),
        ];
        let streams = self
            .job
            .inherited
            .iter()
            .filter(|given| matches!(given.number, 1 | 2))
            .filter_map(|given| std::fs::read_link(proc::own(&given.fd)).ok());
        let streams = streams
            .filter(|file| file.is_absolute() && !file.starts_with("/dev"))
            .filter_map(|file| Some((file.parent()?.to_owned(), true)));
        let findings = findings.into_iter().flatten().map(|(trouble, text)| Finding { trouble, text });
        findings.chain(check_directories(directories.into_iter().chain(streams).collect())).collect()
    }
}
