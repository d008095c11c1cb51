//! Trees of processes.

use crate::harness::{Sandbox, checkpoint_storms, programs, two_crashes};

programs! {
    two_crashes:
    child_with_an_empty_environment_is_kept,
    cpu_clocks_never_run_backwards,
    forked_children_keep_their_own_memory,
    groups_and_sessions_are_kept,
    orphans_stay_in_the_job,
    pidfd_still_names_its_process,
    stopped_child_stays_stopped,
    zombies_can_still_be_waited_for,
}

programs! {
    checkpoint_storms:
    children_come_and_go,
}

#[test]
fn static_program_is_kept() {
    let sandbox = Sandbox::new();
    sandbox.compile("test-programs/processes/static_program_is_kept.c", "-static");
    two_crashes(&sandbox);
}

#[test]
fn static_programs_files_are_put_back() {
    let sandbox = Sandbox::new();
    sandbox.compile("test-programs/rollback/reopened_log_has_each_line_once.c", "-static");
    two_crashes(&sandbox);
}

fn go_job(cgo: u8) {
    let sandbox = Sandbox::new();
    let source = sandbox.import("tests/jobs/ledger.go");
    sandbox.succeed(&format!("env CGO_ENABLED={cgo} GOCACHE=\"$PWD/cache\" /usr/bin/go build -o job {source}"));
    two_crashes(&sandbox);
}

#[test]
fn static_go_program_is_kept_and_its_files_are_put_back() {
    go_job(0);
}

#[test]
fn dynamic_go_program_is_kept_and_its_files_are_put_back() {
    go_job(1);
}
