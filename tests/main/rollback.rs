//! Files end up as an uninterrupted run would have left them.

use crate::harness::{Job, REFUSED, Sandbox, programs, two_crashes};

programs! {
    two_crashes:
    created_files_can_be_created_again,
    nameless_files_keep_their_contents,
    removed_files_come_back,
    renamed_and_rewritten_files_are_put_back,
    reopened_log_has_each_line_once,
    work_of_finished_children_is_undone,
}

#[test]
fn resume_refuses_an_edited_input_by_name_but_restart_goes_on() {
    let sandbox = Sandbox::with_heap();
    let command = "-- sh -c 'cat settings.txt > /dev/null && exec ./job'";
    sandbox.write("settings.txt", "old");
    let mut job = Job::protect(&sandbox, command);
    job.stop();
    sandbox.write("settings.txt", "edited");
    job.run_out(&format!("ckpt-run --dir ck --resume {command}")).exits(REFUSED).says("settings.txt");
    job.finish().says("settings.txt");
}

#[test]
fn resume_refuses_a_rebuilt_executable_by_name_but_restart_goes_on() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.stop();
    sandbox.compile("tests/jobs/heap.c", "-O0");
    job.run_out("ckpt-run --dir ck --resume -- ./job").exits(REFUSED).says("/job");
    job.finish();
}

#[test]
fn a_log_that_another_writer_has_appended_to_is_named_and_not_cut() {
    let sandbox = Sandbox::with_program("tests/jobs/shared_log.c");
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.checkpoint();
    job.advance();
    sandbox.succeed("echo neighbour >> results.csv");
    job.advance();
    job.crash();
    job.finish().says("results.csv");
    assert_eq!(sandbox.read("results.csv"), "1\nneighbour\n2\n1\n2\n");
}

#[test]
fn a_job_continues_in_a_copy_of_its_directory() {
    let old = Sandbox::with_program("test-programs/files/updates_in_place_are_undone.c");
    let (new, mut job) = (Sandbox::new(), Job::protect(&old, "-- ./job"));
    job.checkpoint();
    job.advance();
    job.crash();
    let (from, to) = (old.path("").canonicalize().unwrap(), new.path("").canonicalize().unwrap());
    let left_behind = old.read("out");
    new.succeed(&format!("cp -a '{}/.' .", from.display()));
    new.write("finish", "");
    new.succeed(&format!("ckpt restart ck --map '{}={}'", from.display(), to.display()));
    assert_eq!(old.read("out"), left_behind);
    assert_eq!(new.read("out"), left_behind + &job.line("ok"));
}
