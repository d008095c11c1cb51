//! What the commands do, say and refuse when the job has ranks.

use std::fs;

use nix::sys::signal::Signal;

use super::RING;
use crate::harness::{Job, Mpi, REFUSED, STOPPED, lose_work, on_each_mpi, places};

on_each_mpi!(
    a_job_stops_on_request_and_on_sigterm,
    status_lists_every_rank,
    work_goes_on_between_frequent_checkpoints,
    a_wrong_rank_count_is_refused,
    an_edited_input_of_one_rank_is_refused,
    the_exit_status_of_a_rank_comes_through,
    the_code_of_an_abort_comes_through,
);

fn a_job_stops_on_request_and_on_sigterm(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    let mut job = mpi.protect(&sandbox, 2);
    assert_eq!(job.stop()["ranks"], 2);
    assert_eq!(sandbox.ask("status ck")["state"], "stopped");
    job.restart();
    job.process.signal(Signal::SIGTERM);
    job.process.wait().exits(STOPPED);
    assert_eq!(sandbox.checkpoints(), [1, 2]);
    job.finish();
}

fn status_lists_every_rank(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    let check = || {
        let places = places(&sandbox);
        assert_eq!(places.len(), 2);
        assert_ne!(places[0], places[1]);
        for (host, pid) in places {
            assert_eq!(nix::unistd::gethostname().unwrap(), *host);
            assert_eq!(fs::read_to_string(format!("/proc/{pid}/comm")).unwrap(), "job\n");
        }
    };
    let mut job = mpi.protect(&sandbox, 2);
    check();
    lose_work(&mut job, 2);
    job.restart();
    check();
}

fn work_goes_on_between_frequent_checkpoints(mpi: Mpi) {
    let sandbox = mpi.sandbox("test-programs/mpi/standard_sends_arrive_once.c");
    let mut job = Job::start(&sandbox, &format!("ckpt-run --dir ck --interval 50ms -- {} ./job", mpi.launcher(2)));
    while sandbox.ask("status ck")["latest"].as_u64() < Some(10) {
        job.advance();
        job.checkpoint();
    }
    job.crash();
    job.finish();
}

fn a_wrong_rank_count_is_refused(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    let mut job = mpi.protect(&sandbox, 2);
    lose_work(&mut job, 2);
    let before = sandbox.read("out");
    for ranks in [1, 3] {
        sandbox.run(&format!("ckpt restart ck -- {}", mpi.launcher(ranks))).exits(REFUSED).says("rank");
    }
    assert_eq!(sandbox.read("out"), before);
    job.finish();
}

fn an_edited_input_of_one_rank_is_refused(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    sandbox.write("input", "1\n");
    let mut job = mpi.protect(&sandbox, 2);
    lose_work(&mut job, 2);
    sandbox.write("input", "22\n");
    job.run_out(&mpi.line(2)).exits(REFUSED).says("/input").says("changed");
    job.finish().says("/input");
}

/// The job ends as `how` says, first in the attempt that started it, and then after a restart.
fn ends_with_seven(mpi: Mpi, how: &str) {
    let sandbox = mpi.sandbox(RING);
    sandbox.write(how, "");
    let mut job = mpi.protect(&sandbox, 2);
    job.checkpoint();
    job.end().exits(7);
    job.run_out("ckpt restart ck").exits(7);
}

fn the_exit_status_of_a_rank_comes_through(mpi: Mpi) {
    ends_with_seven(mpi, "exit");
}

fn the_code_of_an_abort_comes_through(mpi: Mpi) {
    ends_with_seven(mpi, "abort");
}

/// Debian's MPICH cannot spawn.
#[test]
fn a_job_that_has_spawned_is_refused_by_name_and_runs_on() {
    let sandbox = Mpi::OpenMpi.sandbox("tests/jobs/mpi/spawner.c");
    let mut job = Mpi::OpenMpi.protect(&sandbox, 2);
    job.checkpoint();
    job.advance();
    sandbox.run("ckpt checkpoint ck").exits(1).says("MPI_Comm_spawn");
    job.advance();
    job.complete();
}
