//! When `ckpt-run` starts, continues, skips or refuses a job.

use crate::harness::{Job, REFUSED, Sandbox};

const RESUME: &str = "ckpt-run --dir ck --resume -- ./job";

fn interrupted<'a>(sandbox: &'a Sandbox, options_and_command: &str) -> Job<'a> {
    let mut job = Job::protect(sandbox, options_and_command);
    job.checkpoint();
    job.advance();
    job.crash();
    job
}

#[test]
fn a_job_without_a_checkpoint_starts_again_with_or_without_resume() {
    let sandbox = Sandbox::with_heap();
    let tokens =
        ["--resume", "--resume", ""].map(|flag| Job::protect(&sandbox, &format!("{flag} -- ./job")).token.clone());
    assert!(tokens[0] != tokens[1] && tokens[1] != tokens[2]);
}

#[test]
fn resume_continues_an_interrupted_job() {
    let sandbox = Sandbox::with_heap();
    interrupted(&sandbox, "--resume -- ./job").finish_with(RESUME);
}

#[test]
fn resume_continues_a_job_that_failed() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 1 100 7");
    job.checkpoint();
    job.end().exits(7);
    job.open_gate();
    job.run_out(&format!("{RESUME} 1 100 7")).exits(7);
    job.check_output();
}

#[test]
fn an_unfinished_run_is_refused_without_a_flag() {
    let sandbox = Sandbox::with_heap();
    let mut job = interrupted(&sandbox, "-- ./job");
    job.run_out("ckpt-run --dir ck -- ./job").exits(REFUSED).says("--resume").says("--fresh");
    job.finish();
}

#[test]
fn fresh_starts_over_and_gives_up_the_earlier_checkpoints() {
    let sandbox = Sandbox::with_heap();
    let mut earlier = interrupted(&sandbox, "-- ./job");
    earlier.close_gates(0);
    let mut job = Job::protect(&sandbox, "--fresh -- ./job 2");
    assert_ne!(job.token, earlier.token);
    assert_eq!(sandbox.checkpoints(), [0; 0]);
    job.stop();
    job.finish();
}

#[test]
fn resume_skips_a_finished_job_and_says_so() {
    let sandbox = Sandbox::new();
    let line = "ckpt-run --dir ck --resume -- sh -c 'echo ran >> runs'";
    sandbox.succeed(line);
    let again = sandbox.succeed(line);
    assert!(again.stdout.is_empty() && !again.stderr.is_empty());
    assert_eq!(sandbox.read("runs"), "ran\n");
}

#[test]
fn a_finished_job_runs_again_without_resume() {
    let sandbox = Sandbox::with_heap();
    let mut first = Job::protect(&sandbox, "-- ./job");
    first.checkpoint();
    first.end().exits(0);
    let second = sandbox.succeed("ckpt-run --dir ck -- ./job");
    assert!(second.stdout.ends_with(" ok\n") && !second.stdout.contains(&first.token));
}

#[test]
fn restarting_a_finished_job_needs_from() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    let taken = job.checkpoint();
    job.end().exits(0);
    job.run_out("ckpt restart ck").exits(REFUSED).says("--from");
    job.open_gate();
    job.finish_with(&format!("ckpt restart ck --from {}", taken["id"]));
}

#[test]
fn restart_takes_the_newest_checkpoint_unless_told_another() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    let first = job.checkpoint();
    job.advance();
    job.stop();
    job.run_out("ckpt restart ck --from 999").exits(REFUSED).says("999");
    job.close_gates(1);
    job.finish();
    job.close_gates(0);
    job.finish_with(&format!("ckpt restart ck --from {}", first["id"]));
}

#[test]
fn a_job_with_another_identity_is_not_continued() {
    let sandbox = Sandbox::with_heap();
    sandbox.write("first", "");
    sandbox.write("second", "");
    sandbox.succeed("sh -c 'mkdir elsewhere && ln job elsewhere/job'");
    let mut job = interrupted(&sandbox, "-- ./job < first");
    job.run_out(&format!("{RESUME} 2 < first")).exits(REFUSED);
    job.run_out(&format!("{RESUME} < second")).exits(REFUSED);
    job.run_out("-C elsewhere ckpt-run --dir ../ck --resume -- ./job < first").exits(REFUSED);
    job.finish_with(&format!("{RESUME} < first"));
}

#[test]
fn a_job_with_another_identity_is_not_skipped() {
    let sandbox = Sandbox::new();
    sandbox.succeed("ckpt-run --dir ck --resume -- echo one");
    sandbox.run("ckpt-run --dir ck --resume -- echo two").exits(REFUSED);
}

#[test]
fn a_directory_in_use_is_refused() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.checkpoint();
    for second in ["ckpt-run --dir ck -- ./job", RESUME, "ckpt-run --dir ck --fresh -- ./job", "ckpt restart ck"] {
        sandbox.run(second).exits(REFUSED);
    }
    job.advance();
    job.crash();
    job.finish();
}
