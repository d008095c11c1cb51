//! `ckpt diagnose`.

use nix::sys::signal::Signal;

use super::{diagnosed, faulty, signal_rank};
use crate::harness::{Job, Sandbox, SmallDisk};

/// A job with a checkpoint, which has then ended of what this file asks for.
fn fail<'a>(sandbox: &'a Sandbox, prefix: &str, flag: &str, status: i32) -> Job<'a> {
    let mut job = Job::start(sandbox, &format!("{prefix} ckpt-run -d ck -i never -- ./job > out"));
    job.checkpoint();
    sandbox.write(flag, "");
    job.open_gate();
    job.process.wait().exits(status);
    job
}

#[test]
fn one_crash_tells_nothing_until_a_rerun_repeats_it() {
    let sandbox = faulty();
    let _job = fail(&sandbox, "", "crash", 139);
    diagnosed(&sandbox, "", "unknown", "stumble");
    diagnosed(&sandbox, "--rerun", "program", "come back");
}

#[test]
fn a_rerun_that_gets_further_blames_the_system_and_leaves_the_job_stopped() {
    let sandbox = faulty();
    let mut job = fail(&sandbox, "", "fail", 3);
    sandbox.remove("fail");
    diagnosed(&sandbox, "--rerun", "system", "status 3");
    assert_eq!(sandbox.ask("status ck")["state"], "stopped");
    job.finish();
}

#[test]
fn a_fatal_signal_from_outside_is_never_the_programs_fault() {
    let sandbox = faulty();
    let mut job = Job::protect(&sandbox, "--retries 3 -- ./job");
    job.checkpoint();
    for _ in 0..3 {
        signal_rank(&sandbox, 0, Signal::SIGSEGV);
        job.advance();
    }
    job.complete();
    diagnosed(&sandbox, "", "system", "killed by SIGSEGV");
}

#[test]
fn a_job_that_vanishes_with_its_supervisor_is_put_down_to_the_system() {
    let sandbox = faulty();
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.checkpoint();
    job.crash();
    diagnosed(&sandbox, "", "system", "with its supervisor");
    job.finish();
    diagnosed(&sandbox, "", "system", "with its supervisor");
}

#[test]
fn a_memory_limit_is_named() {
    let sandbox = faulty();
    let _job = fail(&sandbox, "prlimit --data=1000000000:unlimited", "hoard", 139);
    diagnosed(&sandbox, "", "resources", "ulimit -v");
}

#[test]
fn a_full_disk_is_named() {
    let sandbox = faulty();
    let disk = SmallDisk::new(&sandbox);
    let _job = fail(&sandbox, &disk.within(""), "swell", 1);
    diagnosed(&sandbox, "", "resources", "/disk");
}
