//! What tasks print reaches its file once, though Slurm holds back a line that has no end yet.

use crate::cluster::Cluster;
use crate::harness::{Sandbox, wait_for};

const TASK: &str = "printf 'one\\ntw'; touch spoken; until [ -e go ]; do sleep 0.02; done; printf 'o\\nthree'";

#[test]
fn a_line_that_a_checkpoint_cuts_in_two_comes_out_whole() {
    let cluster = Cluster::configured(&[]);
    let lines = [
        "ckpt-run -d ck --resume -- srun -w n3 ./task > log",
        "ckpt-run -d ck --resume -- srun -w n2 --open-mode truncate -o log ./task",
        "srun -w n2 ckpt-run -q -d ck --resume -- ./task > log",
    ];
    for line in lines.map(|line| format!("ON=n2 sh -c '{line}'")) {
        let sandbox = Sandbox::new();
        sandbox.program("task", &format!("{TASK}; [ -e last ]"));
        let sandbox = cluster.admit(sandbox);
        let mut first = sandbox.start(&line);
        wait_for("the task to speak", || sandbox.path("spoken").exists());
        sandbox.succeed("ON=n2 ckpt checkpoint ck");
        sandbox.write("go", "");
        first.wait().exits(1);
        assert_eq!(sandbox.read("log"), "one\ntwo\nthree", "{line}");
        sandbox.write("last", "");
        sandbox.succeed(&line);
        assert_eq!(sandbox.read("log"), "one\ntwo\nthree", "{line}");
    }
}

#[test]
fn the_file_of_an_srun_on_a_login_node_is_continued() {
    let cluster = Cluster::configured(&[]);
    // The job's own log has the same lines, and an older file has had them.
    let task = "say() { [ $SLURM_PROCID != 0 ] || { echo $1 | tee -a own; echo said $1 >&2; }; }
        say one; touch spoken.$SLURM_PROCID; until [ -e go ]; do sleep 0.02; done; [ -e last ] && say two";
    for (shape, again, expected) in [
        ("-n1", "> logs/out", "one\ntwo\n"),
        ("-N2 --mpi pmix", "> logs/out", "one\ntwo\n"),
        ("-n1", ">> logs/out", "one\ntwo\n"),
        ("-n1", "> other", "one\n"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.program("task", task);
        sandbox.succeed("sh -c 'mkdir logs; echo one > older; touch -d yesterday older'");
        let sandbox = cluster.admit(sandbox);
        let line = |to| format!("sh -c 'srun -Q {shape} ckpt-run -q -d ck --resume -- ./task {to} 2> errors'");
        let mut first = sandbox.start(&line("> logs/out"));
        wait_for("the task to speak", || sandbox.path("spoken.0").exists());
        sandbox.succeed("ckpt checkpoint ck");
        sandbox.write("go", "");
        first.wait().exits(1);
        sandbox.write("last", "");
        // The second time it has finished.
        for _ in 0..if again == "> logs/out" { 2 } else { 1 } {
            sandbox.succeed(&line(again));
            assert_eq!(sandbox.read("logs/out"), expected, "{shape} {again}");
            assert_eq!(sandbox.read("own"), "one\ntwo\n");
            let errors = sandbox.read("errors");
            assert_eq!(
                Vec::from_iter(errors.lines().filter(|line| line.starts_with("said"))),
                ["said one", "said two"]
            );
        }
        assert!(again != "> other" || sandbox.read("other") == "two\n");
    }
}
