//! The Snakemake example.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::Sandbox;

#[test]
fn a_killed_task_resumes_and_no_other_is_run_again() {
    let sandbox = Sandbox::new();
    sandbox.import("examples/snakemake/Snakefile");
    let task = std::fs::read_to_string(crate::harness::source("examples/task")).unwrap();
    let gate = "echo \"$1 begins\"; until [ \"$1\" != left ] || [ -e go ]; do sleep 0.1; done";
    sandbox.program("task", &task.replace("sleep \"${TASK_SECONDS:-1}\"", gate));
    let mut engine = sandbox.start("CKPT_LOCAL_DIR=$TMPDIR snakemake --cores 2 --keep-going --rerun-incomplete");
    engine.until("left to begin", |_| sandbox.read("left.log").contains("begins"));
    sandbox.succeed("ckpt checkpoint checkpoints/left");
    let pid = sandbox.ask("status checkpoints/left")["processes"][0]["pid"].as_i64().unwrap();
    kill(Pid::from_raw(pid as i32), Signal::SIGKILL).unwrap();
    engine.until("left to resume", |_| {
        sandbox.read("left.log").contains("resumed from checkpoint 1") && sandbox.path("right.out").exists()
    });
    assert!(!sandbox.path("last.log").exists());
    sandbox.write("go", "");
    engine.wait().exits(0);
    assert_eq!(sandbox.read("last.out"), "last(left(first()) right(first()))\n");
    for name in ["first", "left", "right", "last"] {
        assert_eq!(sandbox.read(&format!("{name}.log")).matches("begins").count(), 1);
    }
}
