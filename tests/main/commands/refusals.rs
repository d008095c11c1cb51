//! What cannot be saved fails the checkpoint by name, and the job runs on.

use crate::harness::{Job, REFUSED, Sandbox};

const UNSAVABLE: &str = "tests/jobs/unsavable.c";

#[test]
fn a_descriptor_is_refused_by_name_until_it_is_closed() {
    let sandbox = Sandbox::with_program(UNSAVABLE);
    let mut job = Job::protect(&sandbox, "-- ./job userfaultfd");
    for request in ["ckpt checkpoint ck", "ckpt checkpoint ck --stop"] {
        job.advance();
        sandbox.run(request).exits(1).says("userfaultfd").says("fd 3");
    }
    assert_eq!(sandbox.checkpoints(), [0; 0]);
    job.advance();
    job.stop();
    job.finish();
}

#[test]
fn a_refusal_leaves_the_older_checkpoint_intact() {
    let sandbox = Sandbox::with_program(UNSAVABLE);
    let mut job = Job::protect(&sandbox, "--keep 1 -- ./job seccomp");
    let older = job.checkpoint();
    job.advance();
    sandbox.run("ckpt checkpoint ck").exits(1).says("seccomp");
    job.advance();
    assert_eq!(sandbox.checkpoints(), [older["id"].clone()]);
    job.crash();
    job.finish();
}

#[test]
fn a_periodic_checkpoint_that_fails_is_reported_and_tried_again() {
    let sandbox = Sandbox::with_program(UNSAVABLE);
    let mut job = Job::protect(&sandbox, "--interval 1s -- ./job userfaultfd");
    job.advance();
    job.process.until("the failure is reported", |process| process.stderr().contains("userfaultfd"));
    let latest = sandbox.checkpoints().pop();
    job.advance();
    job.advance();
    job.process.until("the next try succeeds", |_| sandbox.checkpoints().pop() > latest);
}

#[test]
fn a_waiting_connection_with_a_descriptor_in_flight_is_refused_by_name_and_unharmed() {
    let sandbox = Sandbox::with_program(UNSAVABLE);
    let mut job = Job::protect(&sandbox, "-- ./job connection");
    job.advance();
    sandbox.run("ckpt checkpoint ck").exits(1).says("fd 3").says("yet to accept").says("in flight");
    job.advance();
    job.checkpoint();
}

#[test]
fn a_ring_that_a_kernel_thread_polls_is_refused_by_name_and_ends_the_way_back() {
    let sandbox = Sandbox::with_program(UNSAVABLE);
    let mut job = Job::protect(&sandbox, "-- ./job io_uring");
    job.checkpoint();
    job.advance();
    sandbox.run("ckpt checkpoint ck").exits(1).says("io_uring").says("SQPOLL");
    job.advance();
    job.crash();
    job.run_out("ckpt restart ck").exits(REFUSED).says("cannot be put back");
}

#[test]
fn generated_code_that_changes_files_is_refused_by_name() {
    let sandbox = Sandbox::with_program(UNSAVABLE);
    let mut job = Job::protect(&sandbox, "-- ./job code");
    job.advance();
    sandbox.run("ckpt checkpoint ck").exits(1).says("generated code");
    job.advance();
}

#[test]
fn rarer_things_are_refused_by_name_and_unharmed() {
    let sandbox = Sandbox::with_program(UNSAVABLE);
    let mut job = Job::protect(&sandbox, "-- ./job several");
    for name in ["F_NOTIFY", "packet filter", "without its start"] {
        job.advance();
        sandbox.run("ckpt checkpoint ck").exits(1).says(name);
    }
    // A terminal is full for a moment, and the checkpoint waits for its reader.
    job.advance();
    job.checkpoint();
    job.advance();
}

#[test]
fn a_container_runtime_is_refused_at_launch() {
    Sandbox::new().run("ckpt-run -- apptainer exec image.sif true").exits(REFUSED).says("inside");
}
