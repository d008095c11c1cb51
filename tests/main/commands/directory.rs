//! The default checkpoint directory, and leaving it out.

use std::fs;

use crate::harness::{Job, REFUSED, STOPPED, Sandbox};

fn default_directories(sandbox: &Sandbox) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path("checkpoints")).unwrap().map(Result::unwrap);
    entries.filter(|entry| entry.path().is_dir()).map(|entry| entry.file_name().into_string().unwrap()).collect()
}

#[test]
fn each_identity_has_its_own_directory_named_after_the_program() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "");
    for command in ["/bin/echo one", "/bin/echo one", "/bin/echo two", "/bin/echo two < input", "/bin/echo t wo"] {
        sandbox.succeed(&format!("ckpt-run --no-clean -- {command}"));
    }
    let names = default_directories(&sandbox);
    assert!(names.len() == 4 && names.iter().all(|name| name.starts_with("echo-")), "{names:?}");
}

#[test]
fn the_only_job_need_not_be_named() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::start(&sandbox, "ckpt-run ./job > out");
    let taken = sandbox.ask("checkpoint --stop");
    job.process.wait().exits(STOPPED);
    assert_eq!(sandbox.ask("status")["latest"], taken["id"]);
    for words in ["list", "inspect", "verify", "prune --keep 1"] {
        sandbox.ask(words);
    }
    job.finish_with("ckpt restart");
}

#[test]
fn several_jobs_are_listed_when_none_is_named() {
    let sandbox = Sandbox::new();
    sandbox.run("ckpt-run sh -c 'exit 1'").exits(1);
    sandbox.run("ckpt-run sh -c 'exit 2'").exits(2);
    let names = default_directories(&sandbox);
    let status = sandbox.run("ckpt status").says(&names[0]).says(&names[1]).status;
    assert!(status == 1 || status == 2, "{status}");
    sandbox.run("ckpt restart").exits(REFUSED).says(&names[0]).says(&names[1]);
}

#[test]
fn a_directory_may_have_a_long_and_awkward_path() {
    let sandbox = Sandbox::with_heap();
    // Longer than the address of a Unix socket can be.
    let directory = format!("'run 1: \"計算\" $x\nend/{}'", "deep".repeat(40));
    let mut job = Job::start(&sandbox, &format!("ckpt-run --dir {directory} -- ./job > out"));
    sandbox.succeed(&format!("ckpt checkpoint {directory}"));
    job.crash();
    job.finish_with(&format!("ckpt restart {directory}"));
}

#[test]
fn a_job_is_restarted_from_any_working_directory() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.stop();
    sandbox.succeed("mkdir elsewhere");
    job.open_gate();
    job.finish_with("-C elsewhere ckpt restart ../ck");
}

#[test]
fn a_job_is_reached_through_its_directory_from_where_its_socket_is_not() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    let elsewhere = |line| sandbox.run(&format!("unshare --map-current-user --net --pid --fork --mount-proc {line}"));
    assert_eq!(elsewhere("ckpt status ck --json").json()["state"], "running");
    elsewhere("ckpt restart ck").exits(125).says("in use");
    assert_eq!(elsewhere("ckpt checkpoint ck --stop --json").exits(0).json()["id"], 1);
    job.process.wait().exits(75);
    job.finish();
}
