//! One call fails, writes short or kills, in a checkpoint or in a restart with its rollback. The job runs on, or its last
//! checkpoint restarts, and nothing is left behind.
//!
//! Each function is struck at its first calls and then ever more thinly. `FAULT_DENSITY=20` strikes far more of them.

use std::fs;

use crate::harness::{Job, Sandbox, setting, wait_for};

const PROGRAM: &str = "test-programs/rollback/renamed_and_rewritten_files_are_put_back.c";
const CALLS: &str = "open64 read pread64 write pwrite64 fsync fdatasync ftruncate64 rename mkdir unlink mmap fork \
    pthread_create sendmsg recvmsg process_vm_readv";

/// `strike` is given the words that arm a command, and a fresh sandbox.
fn sweep(kind: &str, calls: &str, strike: impl Fn(&str, &Sandbox)) {
    let (built, density, mut struck) = (Sandbox::with_program(PROGRAM), setting("FAULT_DENSITY", 0), 0);
    built.succeed(&format!("gcc -shared -fPIC {} -o points.so -ldl", built.import("tests/jobs/fault_points.c")));
    for call in calls.split_whitespace() {
        let next = |count: &u64| Some(count + 1 + count.checked_div(density).unwrap_or(5 * count));
        for count in std::iter::successors(Some(1), next) {
            let sandbox = Sandbox::new();
            fs::hard_link(built.path("job"), sandbox.path("job")).unwrap();
            println!("{call} {count} {kind}");
            strike(
                &format!("FAULT='{call} {count} {kind}' LD_PRELOAD={}", built.path("points.so").display()),
                &sandbox,
            );
            let is_temporary =
                |path: &&std::path::PathBuf| path.extension().is_some_and(|extension| extension == "tmp");
            assert_eq!(sandbox.store().keys().find(is_temporary), None);
            assert_eq!(fs::read_dir(sandbox.path("../tmp")).unwrap().count(), 0);
            if !sandbox.path("struck").exists() {
                break;
            }
            struck += 1;
        }
    }
    println!("{struck} faults");
    assert!(struck > 0, "nothing was struck");
}

/// Takes the job to its end from wherever the fault has left it.
fn recover(job: &mut Job, sandbox: &Sandbox) {
    job.open_gate();
    wait_for("the job to go on or to end", || job.has_arrived() || job.process.has_ended());
    sandbox.remove("armed");
    if job.process.has_ended() {
        let family = job.process.family();
        wait_for("the rest of the job to end", || family.is_dead());
        job.restart();
    }
    job.checkpoint();
    job.crash();
    job.finish();
}

fn in_a_checkpoint(prefix: &str, sandbox: &Sandbox) {
    let mut job = Job::start(sandbox, &format!("{prefix} ckpt-run -d ck -i never --keep 1 -- ./job > out"));
    job.checkpoint();
    job.advance();
    sandbox.write("armed", "");
    sandbox.run("ckpt checkpoint ck");
    sandbox.remove("armed");
    assert!(prefix.contains("kill") || !job.process.has_ended(), "{}", job.process.stderr());
    recover(&mut job, sandbox);
}

fn in_a_restart(prefix: &str, sandbox: &Sandbox) {
    let mut job = Job::protect(sandbox, "-- ./job");
    job.checkpoint();
    job.advance();
    job.crash();
    job.close_gates(0);
    sandbox.write("armed", "");
    job.process = sandbox.start(&format!("{prefix} ckpt restart ck"));
    wait_for("the restart", || {
        job.process.has_ended()
            || job.process.stderr().contains("resumed from")
            || sandbox.ask("status ck")["state"] == "running"
    });
    sandbox.remove("armed");
    job.open_gate();
    recover(&mut job, sandbox);
}

#[test]
fn errors_in_a_checkpoint() {
    sweep("error", CALLS, in_a_checkpoint);
}

#[test]
fn kills_in_a_checkpoint() {
    sweep("kill", "open64 pread64 pwrite64 fsync rename unlink sendmsg", in_a_checkpoint);
}

#[test]
fn errors_in_a_restart() {
    sweep("error", CALLS, in_a_restart);
}

#[test]
fn kills_in_a_restart() {
    sweep("kill", "open64 pread64 fsync ftruncate64 rename unlink sendmsg", in_a_restart);
}

#[test]
fn short_writes() {
    sweep("short", "pwrite64", in_a_checkpoint);
    sweep("short", "pwrite64", in_a_restart);
}
