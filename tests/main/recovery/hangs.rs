//! `--hang-timeout`. The timeouts are long enough for a loaded machine.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::{attempts, diagnosed, faulty, signal_rank};
use crate::harness::{Job, Mpi, on_each_mpi};

#[test]
fn computing_in_silence_is_progress_and_waiting_for_nothing_is_not() {
    let sandbox = faulty();
    ["toil", "gate1"].into_iter().for_each(|flag| sandbox.write(flag, ""));
    let mut job = Job::protect(&sandbox, "--hang-timeout 4s -- ./job");
    job.open_gate();
    sleep(Duration::from_secs(6));
    assert!(!job.process.has_ended(), "{}", job.process.stderr());
    sandbox.remove("toil");
    job.advance();
    sandbox.write("deadlock", "");
    job.open_gate();
    job.process.wait().exits(137).says("hung");
    diagnosed(&sandbox, "", "unknown", "job idle");
}

on_each_mpi!(ranks_that_spin_on_a_frozen_one_are_restarted);

fn ranks_that_spin_on_a_frozen_one_are_restarted(mpi: Mpi) {
    let sandbox = mpi.sandbox("tests/jobs/mpi/ring.c");
    let mut job = Job::start(&sandbox, &format!("CKPT_RETRIES=1 CKPT_HANG_TIMEOUT=5s {}", mpi.line(2)));
    job.checkpoint();
    signal_rank(&sandbox, 1, Signal::SIGSTOP);
    job.process.until("the retry", |process| process.stderr().contains("retry 1"));
    job.advance();
    job.complete();
    assert_eq!(attempts(&sandbox), 2);
    diagnosed(&sandbox, "", "system", "stopped by a signal");
}

#[test]
fn a_checkpoint_that_waits_for_a_frozen_rank_does_not_hide_the_hang() {
    let sandbox = Mpi::Mpich.sandbox("tests/jobs/mpi/ring.c");
    let mut job = Job::start(&sandbox, &format!("CKPT_RETRIES=1 CKPT_HANG_TIMEOUT=5s {}", Mpi::Mpich.line(2)));
    job.checkpoint();
    signal_rank(&sandbox, 1, Signal::SIGSTOP);
    sandbox.run("ckpt checkpoint ck").exits(1).says("a rank does not answer");
    job.process.until("the retry", |process| process.stderr().contains("retry 1"));
    job.advance();
    job.complete();
}
