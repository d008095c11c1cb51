//! The example of dependent Slurm jobs.

use crate::batch::{await_end, show};
use crate::cluster::Cluster;
use crate::harness::{source, wait_for};

#[test]
fn a_task_whose_node_dies_resumes_on_another_and_only_its_dependent_waits() {
    let cluster = Cluster::configured(&[]);
    let sandbox = &cluster.sandbox;
    let task = std::fs::read_to_string(source("examples/task")).unwrap();
    let gate = "echo \"$1 begins\"; until [ \"$1\" != left ] || [ -e go ]; do sleep 0.1; done";
    sandbox.program("task", &task.replace("sleep \"${TASK_SECONDS:-1}\"", gate));
    let ids =
        sandbox.succeed(&format!("CKPT_LOCAL_DIR=/run/scratch '{}'", source("examples/slurm/submit").display())).stdout;
    let [_, left, right, last] = ids.lines().map(|line| line.split(' ').nth(1).unwrap()).collect::<Vec<_>>()[..] else {
        panic!("{ids}")
    };
    assert_eq!(await_end(sandbox, right), "COMPLETED 0:0");
    wait_for("left to begin", || sandbox.read("left.log").contains("begins"));
    let dirs =
        sandbox.succeed("sh -c 'for dir in checkpoints/*; do ckpt checkpoint $dir >&2 && ckpt flush $dir; done; true'");
    assert!(dirs.stdout.contains("is durable"), "{}", dirs.stderr);
    let node = show(sandbox, left, "NodeList");
    cluster.lose_node(&node);
    cluster.administer(&format!("scontrol update NodeName={node} State=DOWN Reason=dead"));
    wait_for("left to resume", || sandbox.read("left.log").contains("resumed from checkpoint 1"));
    assert_eq!(show(sandbox, last, "JobState"), "PENDING");
    sandbox.write("go", "");
    assert_eq!(await_end(sandbox, last), "COMPLETED 0:0");
    assert_eq!(sandbox.read("last.out"), "last(left(first()) right(first()))\n");
    assert_eq!(sandbox.read("left.log").matches("begins").count(), 1);
}
