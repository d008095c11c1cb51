//! Which checkpoints are kept, and the space that they take.

use crate::harness::{Job, Sandbox};

fn space(sandbox: &Sandbox) -> u64 {
    sandbox.stored_sizes().values().sum()
}

/// Takes four checkpoints, the last with `--stop`, and tells how many are left. They must be the newest.
pub fn kept_of_four(sandbox: &Sandbox, job: &mut Job) -> usize {
    let taken =
        [job.checkpoint(), job.checkpoint(), job.checkpoint(), job.stop()].map(|one| one["id"].as_u64().unwrap());
    let kept = sandbox.checkpoints();
    assert!(taken.ends_with(&kept), "{kept:?} are kept of {taken:?}");
    kept.len()
}

#[test]
fn the_newest_two_are_kept_unless_told_otherwise() {
    for (option, count) in [("", 2), ("--keep 1", 1), ("--keep 3", 3)] {
        let sandbox = Sandbox::with_heap();
        let mut job = Job::protect(&sandbox, &format!("{option} -- ./job"));
        assert_eq!(kept_of_four(&sandbox, &mut job), count);
        job.finish();
    }
}

#[test]
fn prune_removes_older_checkpoints_and_frees_their_space() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "--keep 3 -- ./job 16");
    for _ in 0..2 {
        job.checkpoint();
        job.advance();
    }
    let newest = job.stop();
    let before = space(&sandbox);
    sandbox.succeed("ckpt prune ck --keep 1");
    assert_eq!(sandbox.checkpoints(), [newest["id"].clone()]);
    assert!(space(&sandbox) < before / 2, "{} bytes are left of {before}", space(&sandbox));
    job.close_gates(2);
    job.finish();
}

#[test]
fn unchanged_memory_is_stored_once_and_outlives_its_first_checkpoint() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 32 0");
    job.checkpoint();
    let first = space(&sandbox);
    job.advance();
    let claimed = job.stop()["stored_bytes"].as_u64().unwrap();
    let added = space(&sandbox) - first;
    assert!(added.max(claimed) < first / 20, "{added} bytes were added ({claimed} reported) to {first}");
    sandbox.succeed("ckpt prune ck --keep 1");
    job.close_gates(1);
    job.finish();
}

#[test]
fn images_do_not_grow_from_restart_to_restart() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 4");
    let sizes = [(); 10].map(|()| {
        let sizes = (job.stop()["memory_bytes"].as_u64().unwrap(), space(&sandbox));
        job.restart();
        sizes
    });
    let ((held_early, stored_early), (held, stored)) = (sizes[1], sizes[9]);
    assert!(held < held_early + (1 << 20) && stored < stored_early * 2, "held and stored: {sizes:?}");
}

/// Ends a job that has both periodic checkpoints and one that was asked for. Gives the latter, and all that are left.
fn left_at_the_end(option: &str, status: i32) -> (u64, Vec<u64>) {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, &format!("--interval 1s --keep 100 {option} -- ./job 1 100 {status}"));
    job.process.until("a periodic checkpoint", |_| !sandbox.checkpoints().is_empty());
    let requested = job.checkpoint()["id"].as_u64().unwrap();
    job.end().exits(status);
    (requested, sandbox.checkpoints())
}

#[test]
fn success_removes_only_the_checkpoints_that_nobody_asked_for() {
    let (requested, left) = left_at_the_end("", 0);
    assert_eq!(left, [requested]);
}

#[test]
fn success_with_clean_removes_all() {
    assert_eq!(left_at_the_end("--clean", 0).1, [0; 0]);
}

#[test]
fn success_with_no_clean_removes_none() {
    assert!(left_at_the_end("--no-clean", 0).1.len() >= 2);
}

#[test]
fn failure_removes_none_even_with_clean() {
    assert!(left_at_the_end("--clean", 7).1.len() >= 2);
}
