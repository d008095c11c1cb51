//! A cluster that lasts for one test.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::harness::{Job, Mpi, Sandbox, places, source, wait_for};

pub const RANKS: u32 = 3;

/// Slurm takes a node for dead after a few seconds of silence, so clusters do not compete for the processors.
static MACHINE: Mutex<()> = Mutex::new(());

pub struct Cluster {
    /// Its commands run on the controller, as the ordinary user `alice`.
    pub sandbox: Sandbox,
    _turn: MutexGuard<'static, ()>,
}

impl Cluster {
    pub fn boot(mpi: Mpi) -> Self {
        Self::with_program(mpi, "test-programs/mpi/wildcards_keep_the_order.c")
    }

    pub fn with_program(mpi: Mpi, program: &str) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "the cluster needs root: run `scripts/test --test cluster`");
        let sandbox = mpi.sandbox(program);
        let mut cluster = Self { sandbox, _turn: MACHINE.lock().unwrap_or_else(PoisonError::into_inner) };
        fs::set_permissions(cluster.sandbox.path(".."), Permissions::from_mode(0o755)).unwrap();
        assert!(cluster.script("up").status().unwrap().success(), "the cluster does not boot");
        let enter = format!("'{}' exec ../slurm", source("scripts/cluster").display());
        cluster.sandbox.succeed(&format!("{enter} chown -R alice: . ../home ../tmp"));
        cluster.sandbox.gateway = format!("AS=alice {enter}");
        cluster
    }

    fn script(&self, verb: &str) -> Command {
        let mut command = Command::new(source("scripts/cluster"));
        command.arg(verb).arg(self.sandbox.path("../slurm"));
        command
    }

    /// Takes a checkpoint, lets the job do a stage, and kills it on every node.
    #[track_caller]
    pub fn lose_work(&self, job: &mut Job) {
        crate::harness::lose_work(job, RANKS);
        self.kill(job);
    }

    /// The line that runs a command on the first of these nodes, in an allocation of them, as a batch script would.
    pub fn batch(nodes: &str, command: &str) -> String {
        format!("ON={} salloc --nodelist {nodes} --ntasks {RANKS} {command}", nodes.split(',').next().unwrap())
    }

    /// Kills the ranks, as a failure would.
    pub fn kill_ranks(&self) {
        let steps = self.sandbox.succeed("squeue --steps --noheader --format %i").stdout;
        self.sandbox.succeed(&format!("scancel --signal KILL {}", steps.trim()));
    }

    pub fn wipe_disk(&self, node: &str) {
        let disk = self.sandbox.path(&format!("../slurm/nodes/{node}/scratch"));
        fs::read_dir(disk).unwrap().for_each(|entry| fs::remove_dir_all(entry.unwrap().path()).unwrap());
    }

    /// Powers a node off for good.
    pub fn lose_node(&self, node: &str) {
        assert!(self.script("kill-node").arg(node).status().unwrap().success());
        self.wipe_disk(node);
    }

    #[track_caller]
    pub fn kill(&self, job: &mut Job) {
        job.crash();
        // Steps go first, since cancelling a whole job gives it SIGTERM and time to react.
        for listing in ["squeue --steps --noheader --format %i", "squeue --noheader --format %i"] {
            for id in self.sandbox.succeed(listing).stdout.split_whitespace() {
                // This fails if Slurm has ended it meanwhile.
                self.sandbox.run(&format!("scancel --signal KILL {id}"));
            }
        }
        self.await_idle();
    }

    #[track_caller]
    pub fn await_idle(&self) {
        wait_for("the nodes to be idle", || self.sandbox.succeed("squeue --noheader").stdout.is_empty());
    }

    /// The ranks are on these nodes, and on no other.
    #[track_caller]
    pub fn check_nodes(&self, nodes: &str) {
        let mut hosts: Vec<String> = places(&self.sandbox).into_iter().map(|(host, _)| host).collect();
        assert_eq!(hosts.len(), RANKS as usize);
        hosts.sort();
        hosts.dedup();
        assert_eq!(hosts.join(","), nodes);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // The test's own failure matters more than one here.
        let _ = self.script("down").status();
    }
}
