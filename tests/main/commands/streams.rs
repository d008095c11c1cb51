//! Where the standard streams lead after a restart.

use crate::harness::{Job, Sandbox, Terminal};

const RELAY: &str = "tests/jobs/relay.c";

/// The checkpoint is at stage 1, and stage 2 is lost.
fn lose_a_stage(job: &mut Job) {
    job.advance();
    job.checkpoint();
    job.advance();
    job.crash();
}

#[test]
fn a_file_that_the_shell_has_just_emptied_is_continued_whole() {
    for line in ["ckpt-run --dir ck --resume -- ./job > out", "ckpt restart ck > out"] {
        let sandbox = Sandbox::with_heap();
        let mut job = Job::protect(&sandbox, "-- ./job");
        lose_a_stage(&mut job);
        job.finish_with(line);
    }
}

#[test]
fn skipping_a_finished_job_puts_its_emptied_output_back() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--resume -- ./job");
    job.advance();
    job.end().exits(0);
    job.finish_with("ckpt-run --dir ck --resume -- ./job > out");
}

#[test]
fn the_rest_goes_to_another_file_if_the_restart_names_one() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    lose_a_stage(&mut job);
    job.run_out("ckpt restart ck > rest").exits(0);
    assert_eq!(sandbox.read("rest"), job.line(2) + &job.line("ok"));
    assert!(sandbox.read("out").starts_with(&(job.line(0) + &job.line(1))));
}

#[test]
fn what_a_rollback_cuts_off_is_kept_even_through_clean() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--clean -- ./job");
    lose_a_stage(&mut job);
    job.close_gates(1);
    job.finish().says("ck/");
    let tail = job.line(2);
    assert!(sandbox.stored_sizes().keys().any(|path| sandbox.read(path.to_str().unwrap()).ends_with(&tail)));
}

#[test]
fn a_stream_inherited_in_append_mode_is_not_cut() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::start(&sandbox, "ckpt-run --dir ck --interval never -- ./job >> out");
    lose_a_stage(&mut job);
    let before = sandbox.read("out");
    job.run_out("ckpt restart ck").exits(0).says("out");
    assert_eq!(sandbox.read("out"), before + &job.line(2) + &job.line("ok"));
}

#[test]
fn an_input_file_is_read_on_and_streams_that_share_a_file_still_do() {
    let sandbox = Sandbox::with_program(RELAY);
    sandbox.write("input", "one\ntwo\n");
    let mut job = Job::start(&sandbox, "ckpt-run -q --dir ck --interval never -- ./job < input > out 2>&1");
    lose_a_stage(&mut job);
    job.run_out("ckpt restart ck").exits(0);
    assert_eq!(sandbox.read("out"), job.line(0) + "one\n" + &job.line(1) + "two\n" + &job.line(2) + &job.line("ok"));
}

#[test]
fn pipes_are_connected_to_those_of_the_restart() {
    let sandbox = Sandbox::with_program(RELAY);
    let mut first = sandbox.start("ckpt-run --dir ck --interval never -- ./job");
    first.until("the job is set up", |process| process.stdout().ends_with(" 0\n"));
    let token = first.stdout().replace(" 0\n", "");
    sandbox.succeed("ckpt checkpoint ck");
    first.crash();

    sandbox.succeed("touch gate1 finish");
    let mut second = sandbox.start("ckpt restart ck");
    second.feed("through the new pipe\n");
    assert_eq!(second.wait().exits(0).says("through the new pipe").stdout, format!("{token} 1\n{token} ok\n"));
}

#[test]
fn a_terminal_is_replaced_by_that_of_the_restart() {
    let sandbox = Sandbox::with_program(RELAY);
    let (first, mut second) = (Terminal::new(), Terminal::new());
    let mut job = Job::protect(&sandbox, &format!("-- ./job < {0} 2> {0}", first.path));
    job.stop();
    second.press("typed\n");
    job.continue_with(&format!("ckpt restart ck < {0} 2> {0}", second.path));
    // Once as the terminal's echo, and once from the job.
    job.process.until("the line is shown", |_| second.shown().matches("typed").count() == 2);
}

#[test]
fn unread_input_is_not_taken_by_a_checkpoint() {
    let sandbox = Sandbox::with_program(RELAY);
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.process.feed("waiting\n");
    job.checkpoint();
    job.advance();
    job.end().exits(0).says("waiting");
}
