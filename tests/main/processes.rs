//! Trees of processes.

use crate::harness::{STOPPED, Sandbox, Terminal, checkpoint_storms, programs, two_crashes};

programs! {
    two_crashes:
    child_with_an_empty_environment_is_kept,
    cpu_clocks_never_run_backwards,
    forked_children_keep_their_own_memory,
    groups_and_sessions_are_kept,
    orphans_stay_in_the_job,
    pages_stay_shared_since_a_fork,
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

#[test]
fn static_programs_system_v_objects_are_kept() {
    for program in ["queue_keeps_its_messages", "semaphores_keep_their_values", "shared_memory_keeps_its_id"] {
        let sandbox = Sandbox::new();
        sandbox.compile(&format!("test-programs/ipc/system_v_{program}.c"), "-static");
        two_crashes(&sandbox);
    }
}

#[test]
fn go_programs_system_v_objects_are_refused_by_name() {
    let sandbox = Sandbox::new();
    let source = sandbox.import("tests/jobs/queue.go");
    sandbox.succeed(&format!("env CGO_ENABLED=0 GOCACHE=\"$PWD/cache\" /usr/bin/go build -o job {source}"));
    let mut job = sandbox.start("ckpt-run -d ck -- ./job");
    job.until("the queue is made", |_| sandbox.path("ready").exists());
    sandbox.run("ckpt checkpoint ck").exits(1).says("System V");
    sandbox.write("done", "");
    job.wait().exits(0);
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

#[test]
fn interactive_shell_is_in_the_foreground_of_another_terminal() {
    let (sandbox, mut first, mut second) = (Sandbox::new(), Terminal::new(), Terminal::new());
    let on = |terminal: &Terminal, line| sandbox.start(&format!("{line} < {0} > {0} 2>&1", terminal.path));
    let mut shell = on(&first, "ckpt-run --dir ck -- bash --norc");
    first.press("kept=$((6 * 7)); echo set $kept\n");
    shell.until("the shell answers", |_| first.shown().contains("set 42"));
    sandbox.succeed("ckpt checkpoint ck --stop");
    shell.wait().exits(STOPPED);
    let mut shell = on(&second, "ckpt restart ck");
    sandbox.await_running(&mut shell);
    second.press("/bin/echo still $kept; exit 3\n");
    shell.until("the shell answers", |_| second.shown().contains("still 42"));
    shell.wait().exits(3);
}
