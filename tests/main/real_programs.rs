//! Programs that know nothing of stages give the output of an undisturbed run.
//!
//! Checkpoints and crashes are set off by the growth of the output. Each program reads its standard input to the end
//! before it exits, so that it cannot end too soon, however slow the test is.

use std::fs;

use crate::harness::Sandbox;

fn gives_undisturbed_output(sandbox: &Sandbox, command: &str) {
    sandbox.succeed(&format!("{command} > wanted"));
    let wanted = fs::read(sandbox.path("wanted")).unwrap();
    let has_written = |fifths: u64| {
        fs::metadata(sandbox.path("out")).is_ok_and(|about| about.len() * 5 >= wanted.len() as u64 * fifths)
    };
    assert!(wanted.len() > 100, "the undisturbed run gave no result");

    let counted = format!("sh -c 'echo started >> starts && exec env {command}'");
    let first = format!("ckpt-run --dir ck --interval never -- {counted} > out");
    for (line, fifths) in [(first.as_str(), 1), ("ckpt restart ck", 3)] {
        let mut process = sandbox.start(line);
        sandbox.await_running(&mut process);
        process.until("there is work to save", |_| has_written(fifths));
        sandbox.succeed("ckpt checkpoint ck");
        process.until("there is work to lose", |_| has_written(fifths + 1));
        process.crash();
    }
    sandbox.succeed("ckpt restart ck");
    assert_eq!(sandbox.read("starts"), "started\n");
    assert!(fs::read(sandbox.path("out")).unwrap() == wanted, "the output differs from an undisturbed run's");
}

#[test]
fn xz_with_two_threads_gives_the_same_bytes() {
    let sandbox = Sandbox::new();
    sandbox.succeed("seq 4000000 > input");
    gives_undisturbed_output(&sandbox, "xz -T2 -3 --block-size=1MiB -c input -");
}

#[test]
fn numpy_in_threads_reaches_the_same_numbers() {
    let sandbox = Sandbox::new();
    sandbox.import("tests/jobs/spectra.py");
    gives_undisturbed_output(&sandbox, "OPENBLAS_NUM_THREADS=1 /usr/bin/python3 spectra.py");
}

#[test]
fn java_with_its_compiler_and_collector_prints_the_same_lines() {
    let sandbox = Sandbox::new();
    sandbox.import("tests/jobs/Ledger.java");
    sandbox.succeed("javac -J-XX:-UsePerfData Ledger.java");
    // A killed JVM would leave its performance counters behind in /tmp.
    gives_undisturbed_output(&sandbox, "java -Xmx128m -XX:-UsePerfData Ledger");
}

#[test]
fn node_with_timers_and_a_worker_prints_the_same_lines() {
    let sandbox = Sandbox::new();
    sandbox.import("tests/jobs/chain.js");
    gives_undisturbed_output(&sandbox, "UV_USE_IO_URING=0 node chain.js");
}

#[test]
fn fortran_with_openmp_prints_the_same_history() {
    let sandbox = Sandbox::new();
    sandbox.import("tests/jobs/plate.f90");
    sandbox.succeed("gfortran -O2 -fopenmp plate.f90 -o plate");
    gives_undisturbed_output(&sandbox, "OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive ./plate");
}
