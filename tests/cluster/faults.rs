//! One batch job, one kind of fault, and what `--retries` and `ckpt diagnose` make of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use rand::prelude::*;
use serde_json::Value;

use crate::batch::{await_end, sbatch, show};
use crate::cluster::Cluster;
use crate::harness::{Mpi, Sandbox, comes_true, places, wait_for};

const NODES: [&str; 3] = ["n1", "n2", "n3"];
/// A flaky job is longer, so that its bug strikes about five times.
const STEPS: usize = 200;
const FLAKY_STEPS: usize = 600;
const CRASHES: [&str; 5] = ["segv", "divide", "abort", "exit", "mpi-abort"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    NodeLoss,
    BadNode,
    Freeze,
    FullDisk,
    OutOfMemory,
    MemoryLimit,
    Bug,
    Deadlock,
    FlakyBug,
}

impl Fault {
    pub fn cause(self) -> &'static str {
        match self {
            Self::Kill | Self::NodeLoss | Self::BadNode | Self::Freeze => "system",
            Self::FullDisk | Self::OutOfMemory | Self::MemoryLimit => "resources",
            Self::Bug | Self::Deadlock | Self::FlakyBug => "program",
        }
    }

    pub fn is_recoverable(self) -> bool {
        !matches!(self, Self::Bug | Self::Deadlock)
    }
}

pub struct Findings {
    /// What was done, and what the job and ckpt said.
    pub story: String,
    pub has_finished_rightly: bool,
    pub diagnosis: Value,
}

/// A cluster with a small shared disk, and what the job prints when it is left alone.
pub struct Range {
    cluster: Cluster,
    disk: PathBuf,
    expected: String,
}

impl Range {
    pub fn new() -> Self {
        let sandbox = Mpi::OpenMpi.sandbox("tests/jobs/mpi/victim.c");
        sandbox.succeed("mkdir disk");
        sandbox.succeed("mount -t tmpfs -o size=8m tmpfs disk");
        let expected = sandbox.succeed(&format!("{} ./job {FLAKY_STEPS} log", Mpi::OpenMpi.launcher(3))).stdout;
        assert_eq!(expected.lines().count(), FLAKY_STEPS / 10);
        Self { disk: sandbox.path("disk"), cluster: Cluster::around(sandbox, &[]), expected }
    }

    pub fn try_out(&self, fault: Fault, seed: u64) -> Findings {
        let (random, sandbox) = (&mut StdRng::seed_from_u64(seed), Sandbox::new());
        fs::copy(self.cluster.sandbox.path("job"), sandbox.path("copy")).unwrap();
        sandbox.succeed("install copy job");
        let (sandbox, log) = (self.cluster.admit(sandbox), self.disk.join(format!("log{seed}")));
        let (crash, step, rank) =
            (*CRASHES.choose(random).unwrap(), random.random_range(40..150), random.random_range(0..3));
        let planted = match fault {
            Fault::Bug => format!("{crash} {rank} {step}"),
            Fault::Deadlock => format!("deadlock {rank} {step}"),
            Fault::FlakyBug => format!("{} -1 0", CRASHES[..3].choose(random).unwrap()),
            Fault::BadNode => format!("{crash} {} {step}", NODES[rank]),
            _ => String::new(),
        };
        let launcher = *["srun --mpi pmix", "mpirun.openmpi"].choose(random).unwrap();
        let (stays, local) =
            (["", "--no-kill"].choose(random).unwrap(), ["", "--local-dir /run/scratch"].choose(random).unwrap());
        let steps = if fault == Fault::FlakyBug { FLAKY_STEPS } else { STEPS };
        let limit = if fault == Fault::MemoryLimit { "ulimit -S -d 400000" } else { "" };
        let line = format!(
            "{limit}\nckpt-run -d ck -i 1s --retries 30 --hang-timeout 8s {local} -- {launcher} ./job {steps} {} {planted} > result",
            log.display()
        );
        let id = sbatch(&sandbox, &format!("--nodes 3 --ntasks 3 {stays}"), &line);
        let done = if planted.is_empty() { self.inject(fault, &sandbox, (step, rank), random) } else { String::new() };
        // The retries together may take longer than one wait lasts.
        for retries in 0..30 {
            let has_ended = || !["PENDING", "RUNNING", "COMPLETING"].contains(&&*show(&sandbox, &id, "JobState"));
            let has_retried = || sandbox.read("errors").matches("; retry").count() > retries;
            if !comes_true(|| has_retried() || has_ended()) || !has_retried() {
                break;
            }
        }
        sandbox.run(&format!("scancel {id}"));
        let (ending, logged) = (await_end(&sandbox, &id), fs::read_to_string(&log).unwrap_or_default());
        let logged: String = logged.lines().map(|line| format!("{}\n", line.trim_end())).collect();
        _ = fs::remove_file(log);
        self.cluster.await_idle();
        let (out, diagnosis) = (sandbox.read("result"), sandbox.ask("diagnose ck"));
        let expected: String = self.expected.split_inclusive('\n').take(steps / 10).collect();
        Findings {
            has_finished_rightly: ending == "COMPLETED 0:0" && out == expected && logged == expected,
            story: format!(
                "{fault:?} {seed}: {done} {stays} {line}\n{ending}, {} and {} lines\n{}{diagnosis}",
                out.lines().count(),
                logged.lines().count(),
                sandbox.read("errors")
            ),
            diagnosis,
        }
    }

    /// Says what it has done.
    fn inject(&self, fault: Fault, sandbox: &Sandbox, (step, rank): (usize, usize), random: &mut StdRng) -> String {
        let await_words = |words: &str| {
            wait_for(&format!("{words:?} in {}", sandbox.path("errors").display()), || {
                sandbox.read("errors").contains(words)
            })
        };
        wait_for("the job to get on", || sandbox.read("result").lines().count() >= step / 15);
        sleep(Duration::from_millis(random.random_range(0..300)));
        let (node, pid) = places(sandbox).swap_remove(rank);
        let signal = |name: &str| {
            (self.cluster.administer_on(&node, &format!("kill -s {name} {pid}")), format!("SIG{name} to rank {rank}")).1
        };
        match fault {
            Fault::Kill => return signal(["KILL", "KILL", "SEGV", "BUS", "ABRT"].choose(random).unwrap()),
            Fault::Freeze => return signal("STOP"),
            Fault::NodeLoss => {
                self.cluster.lose_node(&node);
                sleep(Duration::from_secs(random.random_range(7..17)));
                self.cluster.bring_back(&node);
            }
            Fault::FullDisk => {
                assert!(fs::write(self.disk.join("ballast"), vec![1; 8 << 20]).is_err());
                await_words("; retry");
                fs::remove_file(self.disk.join("ballast")).unwrap();
            }
            Fault::MemoryLimit | Fault::OutOfMemory => {
                sandbox.write("greedy", "");
                await_words("; retry");
                sandbox.remove("greedy");
            }
            Fault::BadNode | Fault::Bug | Fault::Deadlock | Fault::FlakyBug => unreachable!("these are planted"),
        }
        format!("on {node}")
    }

    /// All that runs on a node from now on shares the cgroup with this list of members.
    pub fn confine(&self, node: &str, members: &Path) {
        let daemon = self.cluster.sandbox.read(&format!("../slurm/cluster/pid/{node}"));
        let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let own = namespace(daemon.split(' ').next().unwrap()).unwrap();
        for process in fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name().into_string().unwrap()) {
            if namespace(&process).as_ref() == Some(&own) {
                _ = fs::write(members, process);
            }
        }
    }

    #[track_caller]
    fn check(&self, fault: Fault, seed: u64) -> Findings {
        let found = self.try_out(fault, seed);
        assert!(
            found.has_finished_rightly == fault.is_recoverable() && found.diagnosis["cause"] == fault.cause(),
            "{}",
            found.story
        );
        found
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        _ = nix::mount::umount2(&self.disk, nix::mount::MntFlags::MNT_DETACH);
    }
}

#[test]
#[ignore = "takes over a minute, and the campaign covers both: scripts/test --test cluster a_lost -- --ignored"]
fn a_lost_node_and_a_bad_one_are_left_out_and_named() {
    let range = Range::new();
    for (fault, seed) in [(Fault::NodeLoss, 1), (Fault::BadNode, 2)] {
        let found = range.check(fault, seed);
        assert_eq!(found.diagnosis["suspect_nodes"].as_array().unwrap().len(), 1, "{}", found.story);
    }
}

#[test]
fn a_bug_is_tried_on_another_node_and_then_given_up() {
    let found = Range::new().check(Fault::Bug, 3);
    assert!(found.story.contains("on other hardware") && found.story.matches("fault!").count() <= 5, "{}", found.story);
}

#[test]
fn a_job_that_outlives_the_node_of_its_script_is_requeued() {
    let found = Range::new().check(Fault::NodeLoss, 81);
    assert!(found.story.contains("on n1 --no-kill"), "{}", found.story);
}
