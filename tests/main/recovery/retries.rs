//! `--retries` and `--trial`.

use nix::sys::signal::Signal;

use super::{attempts, diagnosed, faulty, signal_rank};
use crate::harness::{Job, Mpi, Sandbox, on_each_mpi, wait_for};

#[test]
fn a_killed_job_continues_until_no_retry_is_left() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--retries 2 -- ./job");
    for _ in 0..2 {
        job.checkpoint();
        job.advance();
        signal_rank(&sandbox, 0, Signal::SIGKILL);
        job.advance();
    }
    signal_rank(&sandbox, 0, Signal::SIGKILL);
    job.process.wait().exits(137).says("retry 2 of 2, in place").says("no retry is left");
    job.finish();
    assert_eq!(attempts(&sandbox), 4);
}

on_each_mpi!(a_dead_rank_is_named_and_the_job_continues);

fn a_dead_rank_is_named_and_the_job_continues(mpi: Mpi) {
    let sandbox = mpi.sandbox("tests/jobs/mpi/ring.c");
    let mut job = Job::start(&sandbox, &format!("CKPT_RETRIES=1 {}", mpi.line(3)));
    job.checkpoint();
    signal_rank(&sandbox, 2, Signal::SIGKILL);
    job.advance();
    job.complete();
    diagnosed(&sandbox, "", "system", "rank 2");
}

#[test]
fn a_rank_is_not_saved_while_it_dies() {
    let sandbox = Mpi::Mpich.sandbox("tests/jobs/mpi/ring.c");
    let mut job = Job::start(&sandbox, &format!("CKPT_RETRIES=1 {}", Mpi::Mpich.line(2)));
    job.checkpoint();
    signal_rank(&sandbox, 1, Signal::SIGABRT);
    sandbox.run("ckpt checkpoint ck");
    job.process.until("the retry", |process| process.stderr().contains("resumed from checkpoint 1"));
    job.advance();
    job.complete();
}

#[test]
fn a_job_without_a_checkpoint_starts_again_with_its_files_as_they_were() {
    let sandbox = Sandbox::new();
    sandbox.write("log", "before\n");
    sandbox.write("input", "one\ntwo\n");
    sandbox.program("job", "read a; echo $a; echo $a >> log; mkdir made; until [ -e go ]; do sleep 0.1; done; cat");
    let mut process = sandbox.start("ckpt-run -d ck --retries 1 -- ./job < input > out");
    process.until("the job has got on", |_| sandbox.path("made").exists());
    signal_rank(&sandbox, 0, Signal::SIGKILL);
    process.until("the retry", |process| process.stderr().contains("from the start"));
    sandbox.write("go", "");
    assert!(!process.wait().exits(0).stderr.contains("mkdir"));
    assert_eq!([sandbox.read("out"), sandbox.read("log")], ["one\ntwo\n", "before\none\n"]);
}

#[test]
fn input_that_cannot_be_read_again_forbids_a_retry() {
    let sandbox = Sandbox::new();
    let mut process = sandbox.start("ckpt-run -d ck --retries 3 -- sh -c 'read a; kill -9 $$'");
    process.feed("one\ntwo\n");
    process.wait().exits(137).says("cannot be read again");
    assert_eq!(attempts(&sandbox), 1);
}

#[test]
fn a_job_that_its_user_interrupts_is_not_retried() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--retries 3 -- ./job");
    job.checkpoint();
    job.process.signal(Signal::SIGINT);
    assert_ne!(job.process.wait().status, 0);
    assert_eq!(attempts(&sandbox), 1);
    diagnosed(&sandbox, "", "none", "");
}

#[test]
fn a_bug_ends_the_retries_early_and_can_be_debugged() {
    let sandbox = faulty();
    let mut job = Job::protect(&sandbox, "--retries 50 -- ./job");
    job.checkpoint();
    job.advance();
    job.checkpoint();
    sandbox.write("crash", "");
    job.open_gate();
    job.process.wait().exits(139).says("from an older checkpoint").says("the cause is the program");
    assert!(attempts(&sandbox) <= 4);
    diagnosed(&sandbox, "", "program", "SIGSEGV in stumble+0x");

    job.process = sandbox.start("ckpt restart ck --debug");
    job.process.until("it names a process", |process| process.stderr().contains("gdb -p "));
    let said = job.process.stderr();
    let pid: String = said.split("gdb -p ").nth(1).unwrap().chars().take_while(char::is_ascii_digit).collect();
    wait_for("the process to be stopped", || {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains("(job) T")
    });
    sandbox.remove("crash");
    sandbox.succeed(&format!("kill -CONT {pid}"));
    job.complete();
}

#[test]
fn a_trial_restarts_the_job_at_its_first_checkpoint_only() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--trial -- ./job");
    for _ in 0..2 {
        job.checkpoint();
        job.advance();
    }
    assert!(job.process.stderr().contains("as a trial"));
    job.complete();
    assert_eq!(attempts(&sandbox), 2);
    diagnosed(&sandbox, "", "none", "");
}
