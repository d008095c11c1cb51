//! Retries, diagnosis, planning, and the calls that a program may make.

mod calls;
mod diagnosis;
mod hangs;
mod reports;
mod retries;
mod workflows;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::harness::{Sandbox, places};

fn faulty() -> Sandbox {
    Sandbox::with_program("tests/jobs/faulty.c")
}

fn signal_rank(sandbox: &Sandbox, rank: usize, signal: Signal) {
    kill(Pid::from_raw(places(sandbox)[rank].1 as i32), signal).unwrap();
}

fn attempts(sandbox: &Sandbox) -> u64 {
    sandbox.ask("status ck")["attempts"].as_u64().unwrap()
}

/// `ckpt diagnose ck OPTIONS` gives this cause, and evidence with these words.
#[track_caller]
fn diagnosed(sandbox: &Sandbox, options: &str, cause: &str, words: &str) -> Value {
    let found = sandbox.ask(&format!("diagnose ck {options}"));
    assert!(found["cause"] == cause && found["evidence"].to_string().contains(words), "{found:#}");
    found
}
