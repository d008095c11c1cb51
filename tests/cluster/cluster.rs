//! A cluster that lasts for one test.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::{Job, Mpi, Sandbox, binaries, places, source, wait_for};

pub const RANKS: u32 = 3;

/// Clusters compete for the processors, so a node is taken for dead only where a test says so.
const PATIENT: [&str; 2] = ["SlurmdTimeout=300", "MessageTimeout=20"];

pub struct Cluster {
    /// Its commands run on the controller, as the ordinary user `alice`.
    pub sandbox: Sandbox,
}

impl Cluster {
    pub fn boot(mpi: Mpi) -> Self {
        Self::with_program(mpi, "test-programs/mpi/wildcards_keep_the_order.c")
    }

    pub fn with_program(mpi: Mpi, program: &str) -> Self {
        Self::with_settings(mpi, program, &[])
    }

    /// `settings` are lines of `slurm.conf`.
    pub fn with_settings(mpi: Mpi, program: &str, settings: &[&str]) -> Self {
        Self::around(mpi.sandbox(program), settings)
    }

    pub fn configured(settings: &[&str]) -> Self {
        Self::around(Sandbox::new(), settings)
    }

    pub fn around(sandbox: Sandbox, settings: &[&str]) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "the cluster needs root: run `scripts/test --test cluster`");
        let mut cluster = Self { sandbox };
        fs::set_permissions(cluster.sandbox.path(".."), Permissions::from_mode(0o755)).unwrap();
        let is_open = |line: &&str| !settings.iter().any(|given| given.split('=').next() == line.split('=').next());
        let settings: Vec<&str> = PATIENT.into_iter().filter(is_open).chain(settings.iter().copied()).collect();
        assert!(
            cluster.script("up").env("EXTRA_CONF", settings.join("\n")).status().unwrap().success(),
            "the cluster does not boot"
        );
        cluster.sandbox.gateway = cluster.hand_over(&cluster.sandbox);
        cluster
    }

    /// Gives a directory to `alice`, and returns the gateway for her commands.
    fn hand_over(&self, sandbox: &Sandbox) -> String {
        fs::set_permissions(sandbox.path(".."), Permissions::from_mode(0o755)).unwrap();
        self.administer(&format!(
            "chown -R alice: {}",
            ["", "../home", "../tmp"].map(|name| sandbox.path(name).display().to_string()).join(" ")
        ));
        format!("AS=alice '{}' exec '{}'", source("scripts/cluster").display(), self.sandbox.path("../slurm").display())
    }

    /// Another directory for a job of hers.
    pub fn admit(&self, mut sandbox: Sandbox) -> Sandbox {
        sandbox.gateway = self.hand_over(&sandbox);
        sandbox
    }

    /// Runs a command as root, and gives what it prints.
    #[track_caller]
    pub fn administer(&self, line: &str) -> String {
        self.administer_on("ctl", line)
    }

    #[track_caller]
    pub fn administer_on(&self, node: &str, line: &str) -> String {
        let mut command = self.script("exec");
        command.args(["sh", "-c", line]).env("ON", node).env("PATH", format!("{}:/usr/bin:/bin", binaries().display()));
        let output = command.current_dir(self.sandbox.path("")).output().unwrap();
        assert!(output.status.success(), "`{line}` fails: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn start_grid_engine(&self) {
        assert!(self.script("grid-engine").status().unwrap().success(), "Grid Engine does not start");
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

    /// Powers a node off, and it loses its disk.
    pub fn lose_node(&self, node: &str) {
        assert!(self.script("kill-node").arg(node).status().unwrap().success());
        self.wipe_disk(node);
    }

    /// Slurm learns of the loss now at the latest.
    pub fn bring_back(&self, node: &str) {
        assert!(self.script("start-node").arg(node).status().unwrap().success());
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
