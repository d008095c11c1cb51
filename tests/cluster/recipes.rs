//! The manual's batch scripts, as they stand there, with a limit of one minute.

use crate::batch::{Batch, await_end, await_rerun, recipe, sbatch, side_by_side};
use crate::cluster::Cluster;
use crate::harness::{Sandbox, wait_for};

/// The reservation is on n2, and the nodes that are preempted and emptied on n3.
const BRIEFLY: &str = "--time 1 --partition wide";

#[test]
fn every_recipe_outlives_its_allocation() {
    let cluster = Cluster::configured(&[
        "PartitionName=wide Nodes=n1 OverSubscribe=FORCE:4",
        "PartitionName=scavenger Nodes=n3 PreemptMode=REQUEUE",
        "PartitionName=urgent Nodes=n3 PriorityTier=2",
        "PreemptType=preempt/partition_prio",
        "PreemptMode=REQUEUE",
    ]);
    side_by_side!(
        cluster,
        long_job,
        steps_by_themselves,
        steps_as_one,
        array,
        container,
        gaps,
        preemption_and_maintenance
    );
}

fn long_job(_: &Cluster, sandbox: &Sandbox) {
    let mut batch = Batch::submit(sandbox, BRIEFLY, &recipe("A long job"));
    batch.continues(1);
    batch.has_said("resumed from checkpoint");
    assert_eq!(sandbox.ask("status")["scheduler"]["requeues"], 1);
    batch.finish();
}

fn steps(sandbox: &Sandbox, heading: &str) {
    sandbox.program("prepare", "echo prepared >> steps");
    sandbox.program("analyse", "echo analysed $SLURM_RESTART_COUNT >> steps");
    let mut batch = Batch::submit(sandbox, BRIEFLY, &recipe(heading));
    batch.continues(1);
    batch.finish();
    assert_eq!(sandbox.read("steps").replace(" 1", ""), "prepared\nanalysed\n");
}

fn steps_by_themselves(_: &Cluster, sandbox: &Sandbox) {
    steps(sandbox, "Steps, each by itself");
}

fn steps_as_one(_: &Cluster, sandbox: &Sandbox) {
    steps(sandbox, "Steps, as one job");
}

fn array(_: &Cluster, sandbox: &Sandbox) {
    let id = sbatch(sandbox, BRIEFLY, &recipe("An array"));
    let token = |index| {
        (
            wait_for("a task to start", || sandbox.read(&format!("out.{index}")).ends_with(" 0\n")),
            sandbox.read(&format!("out.{index}"))[..16].to_owned(),
        )
            .1
    };
    let tokens = [1, 2].map(token);
    (1..=2).for_each(|index| await_rerun(sandbox, &format!("{id}_{index}"), 1));
    ["gate1", "finish"].into_iter().for_each(|gate| sandbox.write(gate, ""));
    for (index, token) in (1..).zip(tokens) {
        assert_eq!(await_end(sandbox, &format!("{id}_{index}")), "COMPLETED 0:0");
        assert_eq!(sandbox.read(&format!("out.{index}")), format!("{token} 0\n{token} 1\n{token} ok\n"));
    }
}

/// The runtime is a user namespace without Slurm's variables and commands.
fn container(_: &Cluster, sandbox: &Sandbox) {
    sandbox.succeed("mkdir bin");
    sandbox.program("bin/apptainer", r#"shift 3; exec unshare --map-current-user env -i PATH="${PATH#*:}" sh -c 'PATH=${PATH%%:*} exec "$@"' sh "$@""#);
    let script =
        recipe("A container without the scheduler's commands").replace("\nend=", "\nPATH=$PWD/bin:$PATH\nend=");
    let mut batch = Batch::submit(sandbox, BRIEFLY, &script);
    batch.continues(1);
    batch.finish();
}

fn gaps(cluster: &Cluster, sandbox: &Sandbox) {
    cluster.administer(
        "scontrol create reservation ReservationName=soon Nodes=n2 StartTime=now+110 Duration=60 Users=root",
    );
    let mut batch = Batch::submit(sandbox, "--nodelist n2", &recipe("Filling gaps"));
    assert_eq!(batch.show("TimeLimit"), "00:01:00");
    wait_for("the gap to end", || batch.show("Restarts") == "1");
    cluster.administer("scontrol delete ReservationName=soon");
    batch.continues(1);
    batch.finish();
}

fn preemption_and_maintenance(cluster: &Cluster, sandbox: &Sandbox) {
    let mut batch = Batch::submit(sandbox, "--comment ckpt", &recipe("A preemptible queue"));
    sandbox.succeed("sbatch --partition urgent --exclusive --output /dev/null --wrap true");
    batch.continues(1);
    sandbox.program("empty", &recipe("Emptying nodes"));
    cluster.administer(&format!("{} n3", sandbox.path("empty").display()));
    wait_for("the node to be empty", || sandbox.succeed("sinfo -h -p urgent -o %T").stdout.trim() == "drained");
    assert_eq!(sandbox.ask("status")["state"], "stopped");
    cluster.administer("scontrol update NodeName=n3 State=RESUME");
    batch.continues(2);
    batch.finish();
}
