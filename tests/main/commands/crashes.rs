//! Crashes while the checkpointer itself is at work.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::harness::{Job, Sandbox};

/// Delays spread over the time that `work` takes. They choose where a crash lands; every place must be harmless.
fn moments_during(work: impl FnOnce()) -> [Duration; 6] {
    let began = Instant::now();
    work();
    let span = began.elapsed();
    [1, 2, 3, 4, 5, 6].map(|sixths| span * sixths / 6)
}

#[test]
fn a_crash_during_a_checkpoint_leaves_one_that_restarts() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--keep 1 -- ./job 24");
    for delay in moments_during(|| drop(job.checkpoint())) {
        job.advance();
        let mut request = sandbox.start("ckpt checkpoint ck");
        sleep(delay);
        job.crash();
        assert!(matches!(request.wait().status, 0 | 1));
        sandbox.succeed("ckpt verify ck");
        job.restart();
    }
    job.crash();
    job.finish();
}

#[test]
fn a_crash_during_a_restart_leaves_the_next_one_working() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 24 10");
    job.stop();
    for delay in moments_during(|| job.restart()) {
        job.crash();
        job.process = sandbox.start("ckpt restart ck");
        sleep(delay);
    }
    job.crash();
    job.finish();
}

#[test]
fn a_request_that_is_abandoned_does_not_harm_the_job() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 24");
    for delay in moments_during(|| drop(job.checkpoint())) {
        let mut request = sandbox.start("ckpt checkpoint ck");
        sleep(delay);
        request.crash();
        job.advance();
    }
    job.stop();
    job.finish();
}

#[test]
fn requests_at_the_same_time_all_succeed() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 8");
    for mut request in [(); 4].map(|()| sandbox.start("ckpt checkpoint ck")) {
        request.wait().exits(0);
    }
    job.crash();
    job.finish();
}
