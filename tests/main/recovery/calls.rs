//! The calls that a program may make, and their examples.

use crate::harness::{Job, Mpi, Sandbox, on_each_mpi, source};

const SUM: &str = "sum 500500\n";

fn api(path: &str) -> String {
    format!("'{}'", source("api").join(path).display())
}

fn example_runs_alone_and_restarts(sandbox: &Sandbox, command: &str) {
    assert_eq!(sandbox.succeed(command).stdout, SUM);
    assert_eq!(sandbox.succeed(&format!("ckpt-run --dir ck -- {command}")).stdout, SUM);
    assert_eq!(sandbox.succeed("ckpt restart ck --from 1").stdout, format!("hook\nrestarted\n{SUM}"));
}

#[test]
fn the_c_example() {
    let sandbox = Sandbox::new();
    sandbox.compile("examples/calls.c", &format!("-I {} -ldl", api("c")));
    example_runs_alone_and_restarts(&sandbox, "./job");
}

#[test]
fn the_fortran_example() {
    let sandbox = Sandbox::new();
    let example = sandbox.import("examples/calls.f90");
    sandbox.succeed(&format!("gfortran {} {example} -o job -ldl", api("fortran/ckpt.f90")));
    example_runs_alone_and_restarts(&sandbox, "./job");
}

#[test]
fn the_python_example() {
    let sandbox = Sandbox::new();
    let example = sandbox.import("examples/calls.py");
    example_runs_alone_and_restarts(&sandbox, &format!("env PYTHONPATH={} python3 -B {example}", api("python")));
}

#[test]
fn the_rust_example() {
    let sandbox = Sandbox::new();
    let example = crate::harness::binaries().join("examples/calls");
    example_runs_alone_and_restarts(&sandbox, &format!("'{}'", example.display()));
}

#[test]
fn hooks_and_checkpoints_wait_for_overlapping_holds() {
    let sandbox = Sandbox::new();
    sandbox.compile("tests/jobs/holder.c", &format!("-I {} -ldl", api("c")));
    let mut job = Job::protect(&sandbox, "-- ./job");
    for _ in 0..2 {
        (0..3).for_each(|_| _ = job.checkpoint());
        job.advance();
        job.crash();
        job.restart();
    }
    job.complete();
}

on_each_mpi!(ranks_checkpoint_collectively);

fn ranks_checkpoint_collectively(mpi: Mpi) {
    let sandbox = Sandbox::new();
    mpi.compile(&sandbox, "tests/jobs/mpi/caller.c", &format!("-I {} -Wl,--no-as-needed -ldl", api("c")));
    assert_eq!(sandbox.succeed(&mpi.line(3)).stdout, "000\n000\n");
    assert_eq!(sandbox.checkpoints(), [1, 2]);
    assert_eq!(sandbox.succeed("ckpt restart ck --from 1").stdout, "111\n000\n");
}
