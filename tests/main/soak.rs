//! Busy jobs are checkpointed, killed and restarted at random moments, and end rightly without having grown or left a process behind.
//!
//! `SOAK_CYCLES=200` gives each of the five jobs that many cycles, and `SOAK_SEED` other moments.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::prelude::*;

use crate::harness::{Job, Mpi, Sandbox, on_each_mpi, places, setting, wait_for};

/// The descriptors and mappings of the job's first process, the bytes that the job holds, and the files that store it.
fn girth(job: &mut Job, sandbox: &Sandbox) -> [u64; 4] {
    let (memory, pid) = (job.checkpoint()["memory_bytes"].as_u64().unwrap(), places(sandbox)[0].1);
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let mappings = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines().count();
    let files = sandbox.stored_sizes().into_keys().filter(|path| !path.starts_with(sandbox.path("ck/kept"))).count();
    [descriptors as u64, mappings as u64, memory, files as u64]
}

fn soak(sandbox: &Sandbox, mut job: Job) {
    let random = &mut StdRng::seed_from_u64(setting("SOAK_SEED", 0));
    let mut within = |time: Duration| time.mul_f64(random.random_range(0.0..1.5));
    let timed = |work: &mut dyn FnMut()| (Instant::now(), work()).0.elapsed();
    let saving = timed(&mut || _ = job.checkpoint());
    job.crash();
    let restarting = timed(&mut || job.restart());
    let before = girth(&mut job, sandbox);
    for cycle in 0..setting("SOAK_CYCLES", 6) {
        // The kill comes before, within or after a checkpoint, and every third time also within the restart.
        job.open_gate();
        let request = sandbox.start("ckpt checkpoint ck");
        sleep(within(saving));
        job.crash();
        drop(request);
        if cycle % 3 == 0 {
            job.process = sandbox.start("ckpt restart ck");
            sleep(within(restarting) / 2);
            job.crash();
        }
        job.restart();
        _ = (cycle % 4 == 3).then(|| job.checkpoint());
    }
    let after = girth(&mut job, sandbox);
    let slack = [8, 100, 16 << 20, 60];
    assert!(
        (0..4).all(|kind| after[kind] <= before[kind] + before[kind] / 2 + slack[kind]),
        "it has grown from {before:?} to {after:?}"
    );
    job.complete();
    sandbox.succeed("ckpt verify ck");
    let home = sandbox.path("").canonicalize().unwrap();
    let works_here = |process: fs::DirEntry| process.path().join("cwd").read_link().is_ok_and(|dir| dir == home);
    wait_for("every process to have ended", || !fs::read_dir("/proc").unwrap().flatten().any(works_here));
}

fn soak_alone(program: &str) {
    let sandbox = Sandbox::with_program(&format!("test-programs/{program}.c"));
    soak(&sandbox, Job::protect(&sandbox, "-- ./job"));
    assert_eq!(fs::read_dir(sandbox.path("../tmp")).unwrap().count(), 0);
}

#[test]
fn threads() {
    soak_alone("threads/threads_come_and_go");
}

#[test]
fn processes() {
    soak_alone("processes/children_come_and_go");
}

#[test]
fn files() {
    soak_alone("rollback/renamed_and_rewritten_files_are_put_back");
}

on_each_mpi!(ranks);

fn ranks(mpi: Mpi) {
    let sandbox = mpi.sandbox("test-programs/mpi/wildcards_keep_the_order.c");
    soak(&sandbox, mpi.protect(&sandbox, 3));
}
