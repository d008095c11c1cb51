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
