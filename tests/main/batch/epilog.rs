//! What the epilog does with a node's disk. `tests/cluster/` runs it as root.

use serde_json::json;

use crate::harness::{Job, Sandbox};

const EPILOG: &str = "ckpt epilog --local-dir local";

fn undrained(sandbox: &Sandbox) -> Job<'_> {
    let mut job = Job::protect(sandbox, "--local-dir local --drain-rate 1kB -- ./job 8");
    assert_eq!(job.checkpoint()["levels"], json!(["local"]));
    job.advance();
    job
}

fn is_clear(sandbox: &Sandbox) -> bool {
    sandbox.succeed("ls -A local").stdout.is_empty()
}

#[test]
fn a_running_job_is_left_alone_and_a_killed_one_is_drained() {
    let sandbox = Sandbox::with_heap();
    let mut job = undrained(&sandbox);
    sandbox.succeed(&format!("{EPILOG} --expire 1ms"));
    assert_eq!(sandbox.ask("list ck")[0]["levels"], json!(["local"]));
    assert!(!is_clear(&sandbox));
    job.crash();
    sandbox.succeed(EPILOG);
    assert!(is_clear(&sandbox));
    assert!(sandbox.succeed("ckpt status ck").stdout.contains("killed for an unknown reason"));
    job.finish();
}

#[test]
fn what_cannot_be_drained_stays_until_it_expires() {
    let sandbox = Sandbox::with_heap();
    undrained(&sandbox).crash();
    sandbox.succeed("mv ck away");
    sandbox.succeed(EPILOG).says("cannot open");
    assert!(!is_clear(&sandbox));
    sandbox.succeed("find local -type d -exec touch -d '8 days ago' {} +");
    sandbox.succeed(&format!("{EPILOG} --expire never"));
    assert!(!is_clear(&sandbox));
    sandbox.succeed(EPILOG).says("has expired");
    assert!(is_clear(&sandbox));
}

#[test]
fn an_epilog_that_runs_out_of_time_loses_nothing() {
    let sandbox = Sandbox::with_heap();
    let mut job = undrained(&sandbox);
    job.crash();
    sandbox.succeed(&format!("{EPILOG} --drain-rate 1kB --timeout 1s")).says("time is up");
    job.finish_with("ckpt restart ck --drain-rate unlimited");
}

#[test]
fn hooks_succeed_whatever_they_find() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    for hook in ["prolog", "epilog"] {
        sandbox.succeed(&format!("ckpt {hook}")).says("CKPT_LOCAL_DIR is not set");
        sandbox.succeed(&format!("ckpt {hook} --local-dir file"));
    }
}
