//! The exit statuses of `ckpt-run` and `ckpt`.

use crate::harness::{Job, REFUSED, Sandbox};

#[test]
fn the_status_of_the_job_is_passed_on() {
    let sandbox = Sandbox::new();
    sandbox.run("ckpt-run -d zero -- true").exits(0);
    sandbox.run("ckpt-run -d seven -- sh -c 'exit 7'").exits(7);
    sandbox.run("ckpt-run -d signalled -- sh -c 'kill -ALRM $$'").exits(128 + libc::SIGALRM);
}

#[test]
fn the_status_of_a_restarted_job_is_passed_on() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 1 100 7");
    job.stop();
    job.run_out("ckpt restart ck").exits(7);
    job.check_output();
}

#[test]
fn a_signal_that_ends_a_restarted_job_is_passed_on() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.stop();
    job.restart();
    job.process.signal(nix::sys::signal::SIGUSR1);
    job.process.wait().exits(128 + libc::SIGUSR1);
}

#[test]
fn commands_that_cannot_run_exit_as_in_a_shell() {
    let sandbox = Sandbox::new();
    sandbox.write("data", "");
    sandbox.run("ckpt-run -d unrunnable -- ./data").exits(126).says("data");
    sandbox.run("ckpt-run -d missing -- ./absent").exits(127).says("absent");
    sandbox.run("ckpt-run -d unlisted -- no-such-command").exits(127).says("no-such-command");
}

#[test]
fn options_after_the_command_belong_to_the_job() {
    let outcome = Sandbox::new().succeed("ckpt-run -d ck printf '%s|' --fresh -d '' 'a b'");
    assert_eq!(outcome.stdout, "--fresh|-d||a b|");
}

#[test]
fn wrong_usage_of_ckpt_run_and_restart_exits_125() {
    let sandbox = Sandbox::new();
    for words in ["", "--no-such-option -- true", "--resume --fresh -- true", "--keep many -- true"] {
        sandbox.run(&format!("ckpt-run {words}")).exits(REFUSED);
    }
    sandbox.run("ckpt restart ck --no-such-option").exits(REFUSED);
}

#[test]
fn wrong_usage_of_other_subcommands_exits_2() {
    let sandbox = Sandbox::new();
    for words in ["", "no-such-subcommand", "list ck --no-such-option", "prune ck --keep many"] {
        sandbox.run(&format!("ckpt {words}")).exits(2);
    }
}

#[test]
fn asking_for_help_succeeds() {
    let sandbox = Sandbox::new();
    for command in ["ckpt-run", "ckpt", "ckpt restart"] {
        assert!(!sandbox.succeed(&format!("{command} --help")).stdout.is_empty());
    }
}

#[test]
fn a_missing_directory_is_named_and_not_made() {
    let sandbox = Sandbox::new();
    for words in ["checkpoint", "list", "status", "inspect", "verify", "prune --keep 1"] {
        sandbox.run(&format!("ckpt {words} nowhere")).exits(1).says("nowhere");
    }
    sandbox.run("ckpt restart nowhere").exits(REFUSED).says("nowhere");
    assert!(!sandbox.path("nowhere").exists());
}

#[test]
fn a_checkpoint_of_a_dead_job_fails() {
    let sandbox = Sandbox::with_heap();
    Job::protect(&sandbox, "-- ./job").crash();
    sandbox.run("ckpt checkpoint ck").exits(1);
    sandbox.run("ckpt restart ck").exits(REFUSED);
}
