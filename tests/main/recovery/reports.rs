//! `ckpt plan` and `ckpt report`.

use nix::sys::signal::Signal;
use serde_json::json;

use super::signal_rank;
use crate::harness::{Job, Sandbox};

#[test]
fn a_plan_follows_daly() {
    let plan = Sandbox::new().ask("plan --cost 60s --mtbf 24h");
    assert_eq!((&plan["interval_seconds"], &plan["nodes"]), (&json!(3180), &json!([])));
    assert!((plan["efficiency"].as_f64().unwrap() - 0.963).abs() < 0.001);
}

#[test]
fn a_plan_picks_the_nodes_that_have_failed_least() {
    let sandbox = Sandbox::new();
    let rows: String = ["n1", "n2", "n2", "n3", "n2", "n2"]
        .iter()
        .zip(1..)
        .map(|(node, day)| format!("2026-03-0{day} 10:00;{node}\r\n"))
        .collect();
    sandbox.write("failures.csv", &format!("\u{feff}Time;Node\r\n{rows}"));
    let said = sandbox.succeed("ckpt plan --cost 1m --failures failures.csv --nodes 2").stdout;
    assert!(said.contains("--nodelist=n[1,3]"), "{said}");
    sandbox.write("failures.csv", "03/04/2026,n1\n05/06/2026,n2\n");
    sandbox.run("ckpt plan --cost 1m --failures failures.csv").exits(1).says("failures.csv").says("day");
    sandbox.run("ckpt plan --mtbf 1h").exits(1).says("--cost");
}

#[test]
fn a_jobs_history_gives_its_plan_and_its_page() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--retries 1 -- ./job 1 100 0 '<script>alert(1)</script>'");
    job.checkpoint();
    let before = sandbox.ask("plan ck")["mtbf_seconds"].as_f64().unwrap();
    signal_rank(&sandbox, 0, Signal::SIGKILL);
    job.advance();
    job.complete();
    assert!(sandbox.ask("plan ck")["mtbf_seconds"].as_f64().unwrap() < 0.6 * before);
    sandbox.succeed("ckpt report ck -o page.html");
    let page = sandbox.read("page.html");
    assert!(page.contains("killed by SIGKILL") && page.contains("&lt;script&gt;") && !page.contains("<script"));
}
