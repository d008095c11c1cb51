//! Files end up as an uninterrupted run would have left them.

use crate::harness::{Job, REFUSED, Sandbox, programs, two_crashes};

programs! {
    two_crashes:
    changes_by_own_instructions_are_undone,
    changes_through_an_io_uring_are_undone,
    created_files_can_be_created_again,
    files_that_are_left_another_name_keep_it,
    nameless_files_keep_their_contents,
    removed_files_come_back,
    renamed_and_rewritten_files_are_put_back,
    reopened_log_has_each_line_once,
    work_of_finished_children_is_undone,
}

const OWN_CALLS: &str = "test-programs/rollback/changes_by_own_instructions_are_undone.c";

#[test]
fn changes_by_own_instructions_are_undone_however_they_are_compiled() {
    for flags in ["-O0", "-Os", "-no-pie", "-static-pie", "-fsanitize=undefined", "-fno-asynchronous-unwind-tables"] {
        let sandbox = Sandbox::new();
        sandbox.compile(OWN_CALLS, flags);
        two_crashes(&sandbox);
    }
}

#[test]
fn a_static_program_with_musl_is_followed() {
    let sandbox = Sandbox::new();
    let name = sandbox.import("tests/jobs/musl.c");
    sandbox.succeed(&format!("musl-gcc -O2 -static {name} -o job"));
    let mut job = sandbox.start("ckpt-run --dir ck -- ./job");
    job.until("it has started", |_| sandbox.path("started").exists());
    sandbox.succeed("ckpt checkpoint ck");
    sandbox.write("go", "");
    job.wait().exits(3);
    sandbox.run("ckpt restart ck").exits(3);
    assert_eq!(sandbox.read("log"), "once\n");
}

/// Another's lease holds it up.
#[test]
fn an_open_that_waits_through_a_checkpoint_is_undone() {
    let sandbox = Sandbox::new();
    sandbox.write("log", "");
    let lease = "fcntl.fcntl(os.open('log', 0), fcntl.F_SETLEASE, fcntl.F_RDLCK); print('held', flush=True)";
    let on_break = "signal.signal(signal.SIGIO, lambda *_: os.write(1, b'asked'))";
    let mut holder =
        sandbox.start(&format!("python3 -c \"import fcntl, os, signal, time; {on_break}; {lease}; time.sleep(600)\""));
    holder.until("it has the lease", |holder| holder.stdout().contains("held"));
    let mut job = sandbox.start("ckpt-run --dir ck -- sh -c 'echo once >> log; exit 3'");
    holder.until("the job waits", |holder| holder.stdout().contains("asked"));
    sandbox.succeed("ckpt checkpoint ck");
    holder.crash();
    job.wait().exits(3);
    sandbox.run("ckpt restart ck").exits(3);
    assert_eq!(sandbox.read("log"), "once\n");
}

/// `./job` is `tests/jobs/latecomers.c`, and `tool` and `tool.so` are made from `source`.
fn with_latecomers(source: &str) -> Sandbox {
    let sandbox = Sandbox::with_program("tests/jobs/latecomers.c");
    let name = sandbox.import(source);
    sandbox.succeed(&format!("gcc -O2 {name} -o tool"));
    sandbox.succeed(&format!("gcc -O2 -shared -fPIC {name} -o tool.so"));
    sandbox
}

#[test]
fn own_instructions_of_programs_that_start_after_a_checkpoint_are_followed() {
    let sandbox = with_latecomers(OWN_CALLS);
    sandbox.write("start", "");
    lose_a_stage_twice(&mut Job::protect(&sandbox, "-- ./job"));
}

#[test]
fn own_instructions_of_libraries_that_are_loaded_after_a_checkpoint_are_followed() {
    lose_a_stage_twice(&mut Job::protect(&with_latecomers(OWN_CALLS), "-- ./job"));
}

#[test]
fn own_instructions_of_a_library_that_a_familiar_program_loads_are_followed() {
    let sandbox = with_latecomers(OWN_CALLS);
    sandbox.write("again", "");
    lose_a_stage_twice(&mut Job::protect(&sandbox, "-- ./job"));
}

#[test]
fn own_instructions_of_a_program_whose_file_is_removed_are_followed() {
    let sandbox = Sandbox::with_program(OWN_CALLS);
    let mut job = Job::protect(&sandbox, "-- ./job");
    sandbox.remove("job");
    lose_a_stage_twice(&mut job);
}

fn lose_a_stage_twice(job: &mut Job) {
    for _ in 0..2 {
        job.checkpoint();
        job.advance();
        job.crash();
        job.restart();
    }
    job.crash();
    job.finish();
}

#[test]
fn code_that_cannot_be_hooked_is_refused_by_name() {
    let sandbox = Sandbox::with_program("tests/jobs/unhookable.c");
    let mut job = Job::protect(&sandbox, "-- ./job");
    sandbox.run("ckpt checkpoint ck").exits(1).says("/job cannot be hooked");
    job.advance();
}

#[test]
fn code_that_cannot_be_hooked_and_comes_after_a_checkpoint_ends_the_way_back() {
    let sandbox = with_latecomers("tests/jobs/unhookable.c");
    sandbox.write("stay", "");
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.checkpoint();
    job.advance();
    job.process.until("the library is named", |process| process.stderr().contains("tool.so cannot be hooked"));
    job.crash();
    job.run_out("ckpt restart ck").exits(REFUSED).says("cannot be put back");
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
