//! What the subcommands print.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Job, Sandbox};

fn summary(sandbox: &Sandbox) -> Value {
    let status = sandbox.ask("status ck");
    json!(["state", "exit_status", "latest", "attempts"].map(|key| status.get(key).expect(key)))
}

#[test]
fn a_checkpoint_describes_itself() {
    let sandbox = Sandbox::with_heap();
    let taken = Job::protect(&sandbox, "-- ./job 16").checkpoint();
    let number = |key: &str| taken[key].as_f64().unwrap_or_else(|| panic!("{key} is no number in {taken}"));
    let shape = taken["created"].as_str().unwrap().replace(|letter: char| letter.is_ascii_digit(), "0");

    assert!(taken["id"].is_u64());
    assert_eq!(shape, "0000-00-00T00:00:00Z");
    assert_eq!(["ranks", "processes", "threads"].map(number), [1.0; 3]);
    for key in ["memory_bytes", "stored_bytes"] {
        assert!((16.0..32.0).contains(&(number(key) / f64::from(1 << 20))), "{key} in {taken}");
    }
    assert!(number("pause_seconds") >= 0.0 && number("save_seconds") >= 0.0);
    assert_eq!(taken["levels"], json!(["shared"]));
}

#[test]
fn list_shows_what_checkpoint_showed_oldest_first() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    assert_eq!(sandbox.ask("list ck"), json!([]));
    let taken = [job.checkpoint(), job.checkpoint()];
    let listed = sandbox.ask("list ck");

    assert!(taken[0]["id"].as_u64() < taken[1]["id"].as_u64());
    assert_eq!(listed.as_array().unwrap().len(), 2);
    for (index, taken) in taken.iter().enumerate() {
        for key in ["id", "created", "ranks", "processes", "threads", "memory_bytes", "stored_bytes", "levels"] {
            assert_eq!(listed[index][key], taken[key], "{key}");
        }
        assert!(listed[index]["pause_seconds"].is_number() && listed[index]["save_seconds"].is_number());
    }
}

#[test]
fn status_follows_the_job_through_its_life() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 1 100 7");
    sandbox.await_running(&mut job.process);
    assert_eq!(summary(&sandbox), json!(["running", null, null, 1]));
    let first = job.checkpoint();
    job.crash();
    assert_eq!(summary(&sandbox), json!(["interrupted", null, first["id"], 1]));
    job.restart();
    assert_eq!(summary(&sandbox), json!(["running", null, first["id"], 2]));
    let second = job.stop();
    assert_eq!(summary(&sandbox), json!(["stopped", null, second["id"], 2]));
    job.run_out("ckpt restart ck").exits(7);
    assert_eq!(summary(&sandbox), json!(["finished", 7, second["id"], 3]));
}

#[test]
fn status_gives_the_pid_that_this_host_sees() {
    let sandbox = Sandbox::with_heap();
    let check = || {
        let processes = sandbox.ask("status ck")["processes"].take();
        let (host, pid) = (nix::unistd::gethostname().unwrap(), &processes[0]["pid"]);
        assert_eq!(processes.as_array().unwrap().len(), 1);
        assert_eq!((processes[0]["host"].as_str(), &processes[0]["rank"]), (host.to_str(), &json!(0)));
        assert_eq!(fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().replace('\0', " "), "./job 1 42 ");
    };
    let mut job = Job::protect(&sandbox, "-- ./job 1 42");
    sandbox.await_running(&mut job.process);
    check();
    job.stop();
    job.restart();
    check();
}

#[test]
fn inspect_names_the_files_of_the_chosen_checkpoint() {
    let sandbox = Sandbox::with_heap();
    sandbox.write("held.dat", "");
    let first = Job::protect(&sandbox, "-- ./job 3< held.dat").stop();
    for words in [String::new(), format!("--from {}", first["id"]), "--json".into()] {
        let shown = sandbox.succeed(&format!("ckpt inspect ck {words}")).stdout;
        assert!(shown.contains("held.dat") && shown.contains("/libc"), "{shown}");
    }
    sandbox.run("ckpt inspect ck --from 999").exits(1).says("999");
}

#[test]
fn every_report_comes_as_text_and_as_json() {
    let sandbox = Sandbox::with_heap();
    Job::protect(&sandbox, "-- ./job").stop();
    for words in ["list ck", "status ck", "inspect ck", "verify ck", "prune ck --keep 1"] {
        let text = sandbox.succeed(&format!("ckpt {words}"));
        assert!(!(text.stdout + &text.stderr).is_empty(), "`ckpt {words}` says nothing");
        sandbox.ask(words);
    }
}

#[test]
fn each_event_is_one_line_unless_quiet() {
    for (option, lines) in [("", 2), ("-q", 0)] {
        let sandbox = Sandbox::with_heap();
        let mut job = Job::protect(&sandbox, &format!("{option} --no-clean -- ./job"));
        job.checkpoint();
        job.checkpoint();
        let said = job.end().exits(0).stderr;
        assert_eq!(said.lines().count(), lines, "{said}");
        job.check_output();
    }
}
