//! Periodic checkpoints.

use crate::harness::{Job, REFUSED, Sandbox};

fn await_two_more_checkpoints(sandbox: &Sandbox, job: &mut Job) {
    for _ in 0..2 {
        let latest = sandbox.checkpoints().pop();
        job.process.until("a periodic checkpoint", |_| sandbox.checkpoints().pop() > latest);
    }
}

#[test]
fn every_documented_form_is_accepted() {
    let sandbox = Sandbox::new();
    for interval in ["90s", "10m", "1h30m", "01:30:00", "auto", "never"] {
        sandbox.succeed(&format!("ckpt-run --dir ck -i {interval} -- true"));
    }
}

#[test]
fn a_bare_number_or_nonsense_is_refused_before_the_job_runs() {
    let sandbox = Sandbox::new();
    for interval in ["60", "soon", "10x", "-5s", "''"] {
        sandbox.run(&format!("ckpt-run --dir ck --interval={interval} -- touch ran")).exits(REFUSED);
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn checkpoints_come_unasked_before_and_after_a_restart() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--interval 1s -- ./job");
    await_two_more_checkpoints(&sandbox, &mut job);
    job.crash();
    job.restart();
    // The first of the two may have begun before the stage.
    await_two_more_checkpoints(&sandbox, &mut job);
    job.crash();
    job.close_gates(1);
    job.finish();
}
