//! Stopping in time, and what follows.

use nix::sys::signal::Signal;

use super::Lsf;
use crate::harness::{Job, Mpi, REFUSED, STOPPED, Sandbox, on_each_mpi};

on_each_mpi!(a_signal_to_every_process_spares_the_launcher);

#[test]
fn stop_after_holds_in_each_attempt_until_it_is_taken_back() {
    let sandbox = Sandbox::with_heap();
    sandbox
        .run("ckpt-run -d ck --local-dir local --stop-after 1s -- ./job > out")
        .exits(STOPPED)
        .says("stopped in time");
    assert_eq!(sandbox.ask("list ck")[0]["levels"], serde_json::json!(["local", "shared"]));
    sandbox.run("ckpt restart ck").exits(STOPPED).says("stopped in time");
    let mut job = Job::watch(&sandbox, sandbox.start("ckpt restart ck --stop-after never"));
    job.advance();
    job.complete();
}

#[test]
fn a_stop_that_fails_leaves_the_job_running_and_is_tried_again() {
    let sandbox = Sandbox::with_program("tests/jobs/unsavable.c");
    sandbox.write("gate1", "");
    // On a slow machine the job may be stopped before it has become unsavable.
    let line =
        "sh -c 'until grep -q \" 3$\" out; do ckpt-run --resume --stop-after 1s -- ./job userfaultfd >> out; done'";
    let mut process = sandbox.start(line);
    process.until("two tries", |process| process.stderr().matches("the job runs on").count() >= 2);
    ["gate2", "gate3"].into_iter().for_each(|gate| sandbox.write(gate, ""));
    process.wait();
    assert_eq!(sandbox.ask("status")["state"], "stopped");
}

#[test]
fn the_script_is_ended_when_requeues_have_run_out() {
    let lsf = Lsf::new(
        "trap 'touch afterwards' EXIT\n(ckpt-run --stop-after 1s --max-requeues 1 -- ./job > out; touch afterwards)\ntouch afterwards",
    );
    lsf.sandbox.run(&lsf.line(1)).exits(STOPPED).says("requeueing LSF job 7");
    lsf.sandbox.run(&lsf.line(2)).exits(STOPPED).says("not requeued: --max-requeues 1");
    assert_eq!((lsf.sandbox.read("requeues"), lsf.sandbox.path("afterwards").exists()), ("7\n".into(), false));
}

#[test]
fn a_job_that_gets_nowhere_is_not_requeued_for_ever() {
    let lsf = Lsf::new("ckpt-run --stop-after 1ms -- ./job > out");
    let mut outcomes = (1..20).map(|run| lsf.sandbox.run(&lsf.line(run)));
    outcomes.find(|outcome| outcome.status != STOPPED).unwrap().exits(REFUSED).says("has made no progress");
}

#[test]
fn nor_is_one_that_is_another_job_each_time() {
    let lsf = Lsf::new("ckpt-run --stop-after 500ms -- ./job $LS_JOBPID > out");
    (1..3).for_each(|run| _ = lsf.sandbox.run(&lsf.line(run)).exits(STOPPED));
    lsf.sandbox.run(&lsf.line(3)).exits(REFUSED).says("differs in each allocation");
}

#[test]
fn a_job_that_is_stopped_by_hand_returns_to_its_script() {
    let lsf = Lsf::new("ckpt-run -d ck -- ./job > out; exit $(($? + 1))");
    let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
    lsf.sandbox.succeed("ckpt checkpoint ck --stop");
    job.process.wait().exits(STOPPED + 1);
    assert_eq!(lsf.sandbox.read("requeues"), "");
}

#[test]
fn a_shell_that_is_killed_alone_dies_only_after_the_checkpoint() {
    let lsf = Lsf::new("ckpt-run -d ck -- ./job 64 > out\ntouch afterwards");
    let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
    job.process.until("the guard", |process| {
        !std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap().contains("TracerPid:\t0")
    });
    job.process.signal(Signal::SIGTERM);
    job.process.wait().exits(-15);
    job.crash();
    assert_eq!(lsf.sandbox.ask("status ck")["state"], "stopped");
    job.finish();
}

#[test]
fn other_signals_reach_the_script_and_the_job() {
    let lsf =
        Lsf::new("trap 'echo script >> signals' USR1 USR2\nckpt-run -d ck -- ./catcher &\nuntil wait; do :; done");
    let sandbox = &lsf.sandbox;
    sandbox.program(
        "catcher",
        "trap 'echo job >> signals' USR1 USR2\ntouch ready\nuntil [ -e finish ]; do sleep 0.01; done 2> /dev/null",
    );
    let mut process = sandbox.start(&lsf.line(1));
    process.until("the job is set up", |_| sandbox.path("ready").exists());
    for (signal, count) in [(Signal::SIGUSR1, 2), (Signal::SIGUSR2, 4)] {
        process.signal_group(signal);
        process.until("both have it", |_| sandbox.read("signals").lines().count() >= count);
    }
    sandbox.write("finish", "");
    process.wait().exits(0);
    assert_eq!(
        [sandbox.read("signals").matches("job").count(), sandbox.read("signals").matches("script").count()],
        [2, 2]
    );
}

fn a_signal_to_every_process_spares_the_launcher(mpi: Mpi) {
    let sandbox = mpi.sandbox("test-programs/mpi/wildcards_keep_the_order.c");
    let mut job = mpi.protect(&sandbox, 3);
    job.advance();
    job.process.family().signal(Signal::SIGTERM);
    job.process.wait().exits(STOPPED);
    job.finish();
}
