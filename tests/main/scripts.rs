//! What shell scripts do to their files, and what others do to those files meanwhile.

use crate::harness::{Job, Outcome, REFUSED, STOPPED, Sandbox};

const RESUME: &str = "ckpt-run --dir ck --resume -- bash script > out";

/// Runs `before`, takes a checkpoint, runs `after` and waits. `script` stays as it is throughout.
fn past_checkpoint<'a>(sandbox: &'a Sandbox, before: &str, after: &str) -> Job<'a> {
    let wait = |gate| format!("until [ -e {gate} ]; do sleep 0.01; done");
    let lines = [
        "set -e; token=$(od -An -N8 -tx8 /dev/urandom | tr -d ' ')",
        before,
        "echo $token 0",
        &wait("gate1"),
        after,
        "echo $token 1",
        &wait("finish"),
        "echo $token ok",
    ];
    sandbox.write("script", &lines.join("\n"));
    let mut job = Job::protect(sandbox, "-- bash script");
    job.checkpoint();
    job.advance();
    job
}

fn shell(sandbox: &Sandbox, commands: &str) -> Outcome {
    sandbox.write("../commands", commands);
    sandbox.succeed("bash -e ../commands")
}

/// Every name under the working directory, with its kind, mode and contents.
fn files(sandbox: &Sandbox) -> String {
    let own = "-name ck -prune -o -name out -o -name script -o -name 'gate*' -o -name finish";
    shell(
        sandbox,
        &format!("find . {own} -o -printf '%p %y %m %l\\n' -type f -exec cksum {{}} \\; | sort; chmod -R u+w ."),
    )
    .stdout
}

/// The files end up as they do when the three pieces run undisturbed.
fn ends_as_undisturbed(set_up: &str, before: &str, after: &str) {
    let (native, sandbox) = (Sandbox::new(), Sandbox::new());
    for place in [&native, &sandbox] {
        place.import("tests/jobs/append.c");
        shell(place, set_up);
    }
    shell(&native, &[before, after].join("\n"));
    let mut job = past_checkpoint(&sandbox, before, after);
    job.crash();
    job.finish_with(RESUME);
    assert_eq!(files(&sandbox), files(&native));
}

macro_rules! scripts {
    ($check:ident: $($name:ident: $($piece:expr),+;)+) => {$(
        #[test]
        fn $name() {
            $check($($piece),+);
        }
    )+};
}

scripts! {
    ends_as_undisturbed:
    a_file_made_read_only_can_be_written_again: "", "echo a > result", "echo b >> result; chmod a-w result";
    a_read_only_directory_is_taken_back: "mkdir from; echo a > from/file; chmod 555 from", "", "cp -r from to; [ ! -e to/from ]";
    a_directory_is_removed_and_made_again: "mkdir d; echo a > d/x", "", "cat d/x > y; rm -r d; mkdir d; echo b > d/x";
    a_link_in_a_directorys_place_is_not_followed: "mkdir real; echo a > real/x", "", "mkdir d; echo b > d/x; rm -r d; ln -s real d";
    a_log_is_edited_between_appends: "echo 0 > log", "", "for n in 1 2; do echo $n >> log; sed -i \"s/^$n/step $n/\" log; done";
    a_log_is_removed_and_begun_again: "", "", "echo a >> log; rm log; exec 3>> log; echo longer >&3";
    a_log_is_rotated: "echo old > log", "", "mv log log.1; echo new >> log";
    a_counter_is_truncated_through_an_append_descriptor: "echo 10 > n", "", "perl -e 'open F, \"+>>n\"; seek F, 0, 0; $n = <F>; truncate F, 0; print F $n + 1'";
    the_job_reads_its_own_output: "", "grep -c x out > /dev/null 2>&1 || :", "";
    a_static_program_comes_and_goes: "gcc -static append.c -o append; echo a > in; echo 0 > log", "", "./append in log";
}

/// `--resume` refuses by name after `edit`.
fn edit_is_noticed(set_up: &str, before: &str, after: &str, edit: &str) {
    let sandbox = Sandbox::new();
    sandbox.import("tests/jobs/append.c");
    shell(&sandbox, set_up);
    let mut job = past_checkpoint(&sandbox, before, after);
    job.crash();
    shell(&sandbox, edit);
    job.run_out(RESUME).exits(REFUSED).says("/in").says("changed since");
}

scripts! {
    edit_is_noticed:
    an_input_beside_a_moved_file_still_counts: "echo 1 > in; mkdir d", "cat in > d/x; mv d/x .", "", "echo 2 > in";
    a_link_is_pointed_at_another_input: "echo 1 > a; echo 2 > b; ln -s a in", "cat in > x", "", "ln -sfn b in";
    an_input_elsewhere_is_reached_by_a_link: "echo 1 > ../in; ln -s ../in link", "cat link > x", "", "echo 2 > ../in";
    an_input_is_opened_for_writing_too: "echo 1 > in", "read x <> in", "read x <> in; echo > y", "echo 22 > in";
    a_consumed_input_is_replaced: "echo 1 > in", "cat in > x", "mv in done", "echo 2 > in";
    a_static_program_has_read_the_input: "gcc -static append.c -o append; echo 1 > in", "./append in x", "", "echo 2 > in";
}

#[test]
fn a_static_program_that_has_finished_is_not_skipped_when_its_input_changes() {
    let sandbox = Sandbox::new();
    sandbox.compile("tests/jobs/append.c", "-static");
    sandbox.write("in", "1\n");
    let line = "ckpt-run --resume -- ./job in log";
    sandbox.succeed(line);
    sandbox.succeed(line).says("finished");
    sandbox.write("in", "22\n");
    sandbox.run(line).exits(REFUSED).says("/in changed");
    assert_eq!(sandbox.read("log"), "1\n");
}

#[test]
fn an_edited_here_document_is_another_job() {
    let sandbox = Sandbox::new();
    let run = |text: &str| format!("ckpt-run --dir ck --resume -- cat <<END\n{text}\nEND");
    assert_eq!(shell(&sandbox, &run("first")).stdout, "first\n");
    shell(&sandbox, &run("first")).says("finished");
    shell(&sandbox, &format!("! {}", run("second"))).says("other text");
}

#[test]
fn another_writers_lines_stay_in_a_log_that_the_job_has_touched() {
    let sandbox = Sandbox::new();
    sandbox.write("log", "old\n");
    let mut job = past_checkpoint(&sandbox, "", "touch log; echo job >> log; echo > other");
    shell(&sandbox, "echo neighbour >> log");
    job.crash();
    job.finish().says("log is left");
    assert_eq!(sandbox.read("log"), "old\njob\nneighbour\njob\n");
}

#[test]
fn rotating_a_log_that_another_then_appends_to_loses_no_line() {
    let sandbox = Sandbox::new();
    sandbox.write("log", "old\n");
    let mut job = past_checkpoint(&sandbox, "", "mv log log.1; echo new >> log; echo > other");
    shell(&sandbox, "echo neighbour >> log");
    job.crash();
    job.finish();
    assert_eq!([sandbox.read("log.1"), sandbox.read("log")], ["old\n", "new\n"]);
    shell(&sandbox, "grep -rq neighbour ck/kept");
}

#[test]
fn a_copy_of_a_running_jobs_directory_does_not_touch_its_files() {
    let sandbox = Sandbox::new();
    let mut job = past_checkpoint(&sandbox, "", "");
    sandbox.succeed("cp -a ck copy");
    for _ in 0..2 {
        sandbox.run("ckpt restart copy").exits(REFUSED).says("still runs");
    }
    job.end().exits(0);
    job.check_output();
}

#[test]
fn a_job_kept_to_a_level_has_its_libraries_told() {
    let listing =
        |options| Sandbox::new().succeed(&format!("ckpt-run {options} -- /lib64/ld-linux-x86-64.so.2 --help")).stdout;
    assert!(listing("").contains("x86-64-v3 (supported"));
    assert!(!listing("--cpu x86-64-v2").contains("x86-64-v3 (supported"));
}

#[test]
fn scratch_files_follow_the_job_to_another_tmpdir() {
    let sandbox = Sandbox::new();
    let mut job =
        past_checkpoint(&sandbox, "d=$(mktemp -d); echo a > $d/x", "cat $d/x > result; rm -r $d; mktemp >> result");
    job.crash();
    shell(&sandbox, "rm -r ../tmp; mkdir ../elsewhere");
    job.finish_with("TMPDIR=../elsewhere ckpt restart ck");
    assert!(sandbox.read("result").starts_with("a\n"));
    assert_eq!(shell(&sandbox, "ls ../elsewhere | wc -l; [ ! -e ../tmp ]").stdout, "1\n");
}

#[test]
fn absolute_paths_that_the_job_remembers_follow_a_moved_directory() {
    let sandbox = Sandbox::new();
    let mut job = past_checkpoint(
        &sandbox,
        "mkdir old; data=$PWD/old; echo a > $data/log",
        "echo b >> $data/log; cp $data/log $data/copy",
    );
    job.crash();
    shell(&sandbox, "mv old new");
    job.finish_with("ckpt restart ck --map old=new");
    assert_eq!([sandbox.read("new/log"), sandbox.read("new/copy")], ["a\nb\n"; 2]);
}

#[test]
fn sigterm_to_every_process_spares_a_static_program() {
    let sandbox = Sandbox::new();
    sandbox.compile("tests/jobs/heap.c", "-static");
    let mut job = Job::protect(&sandbox, "-- sh -c './job; exit $?'");
    job.process.signal_group(nix::sys::signal::SIGTERM);
    job.process.wait().exits(STOPPED);
    job.finish();
}
