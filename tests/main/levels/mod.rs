//! The local level and `DIR`: draining, healing, keys, and levels that fail.

mod failures;
mod keys;
mod power_cuts;

use serde_json::{Value, json};

use crate::harness::{Job, Mpi, REFUSED, Sandbox, protected, wait_for};

/// So slow that no drain ends while a test lasts.
const STUCK: &str = "--drain-rate 1kB";

fn two_levels<'a>(sandbox: &'a Sandbox, options_and_command: &str) -> Job<'a> {
    Job::protect(sandbox, &format!("--local-dir local {options_and_command}"))
}

/// The levels of each checkpoint, by its id.
fn levels(sandbox: &Sandbox) -> Value {
    let listed = sandbox.ask("list ck");
    listed.as_array().unwrap().iter().map(|entry| (entry["id"].to_string(), entry["levels"].clone())).collect()
}

fn mebibytes(sandbox: &Sandbox, path: &str) -> u64 {
    sandbox.succeed(&format!("du -smb {path}")).stdout.split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 20
}

fn lose_local_level(sandbox: &Sandbox) {
    sandbox.succeed("rm -r local");
}

fn damage(sandbox: &Sandbox, packs: &str) {
    sandbox.succeed(&format!(
        "sh -c 'for pack in {packs}; do printf damage | dd of=$pack bs=1 seek=3000000 conv=notrunc; done'"
    ));
}

#[test]
fn a_checkpoint_lands_locally_and_then_drains_by_itself() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, "./job 8");
    assert_eq!(job.checkpoint()["levels"], json!(["local"]));
    wait_for("the drain", || levels(&sandbox) == json!({"1": ["local", "shared"]}));
    job.crash();
    lose_local_level(&sandbox);
    assert_eq!(levels(&sandbox), json!({"1": ["shared"]}));
    job.finish();
}

#[test]
fn a_checkpoint_that_has_not_drained_restarts_from_the_local_level() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, &format!("{STUCK} ./job 8"));
    job.checkpoint();
    job.advance();
    job.crash();
    assert_eq!((levels(&sandbox), mebibytes(&sandbox, "ck")), (json!({"1": ["local"]}), 0));
    job.continue_with("ckpt restart ck --drain-rate unlimited");
    wait_for("the drain", || levels(&sandbox) == json!({"1": ["local", "shared"]}));
    job.complete();
}

#[test]
fn only_new_chunks_are_drained() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, "./job 32 10");
    let sizes = [(); 2].map(|()| {
        job.advance();
        job.checkpoint();
        sandbox.succeed("ckpt flush ck");
        mebibytes(&sandbox, "ck")
    });
    assert!(sizes[0] >= 32 && (3..=5).contains(&(sizes[1] - sizes[0])), "{sizes:?}");
}

#[test]
fn a_drain_that_falls_behind_skips_to_the_newest_and_flush_finishes_it_after_a_crash() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, &format!("{STUCK} --keep 1 ./job 4"));
    for _ in 0..4 {
        job.advance();
        job.checkpoint();
    }
    assert_eq!(levels(&sandbox), json!({"1": ["local"], "4": ["local"]}));
    job.crash();
    assert_eq!(sandbox.ask("flush ck --drain-rate unlimited")["id"], 4);
    lose_local_level(&sandbox);
    job.finish().says("resumed from checkpoint 4");
}

#[test]
fn a_job_that_stops_or_fails_leaves_its_newest_checkpoint_in_dir() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, "--drain-rate 20MB ./job 8 100 3");
    job.checkpoint();
    job.advance();
    assert_eq!(job.stop()["levels"], json!(["local", "shared"]));
    lose_local_level(&sandbox);
    job.restart();
    job.checkpoint();
    job.end().exits(3);
    lose_local_level(&sandbox);
    job.run_out("ckpt restart ck").exits(3).says("resumed from checkpoint 3");
}

#[test]
fn a_job_that_ends_well_drains_what_stays_and_frees_the_local_disk() {
    for (options, left) in
        [("--drain-rate 20MB", json!({"1": ["shared"], "2": ["shared"]})), ("--clean --drain-rate 1kB", json!({}))]
    {
        let sandbox = Sandbox::with_heap();
        let mut job = two_levels(&sandbox, &format!("{options} ./job 4"));
        job.checkpoint();
        job.advance();
        job.checkpoint();
        job.complete();
        assert_eq!((levels(&sandbox), sandbox.succeed("ls -A local").stdout), (left, String::new()));
    }
}

#[test]
fn a_checkpoint_on_a_lost_disk_is_passed_over_by_name() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, "./job 4");
    job.stop();
    job.continue_with(&format!("ckpt restart ck {STUCK}"));
    job.checkpoint();
    job.crash();
    lose_local_level(&sandbox);
    sandbox.run("ckpt flush ck").exits(1).says("only on the local disks of");
    job.run_out("ckpt restart ck --from 2").exits(REFUSED).says("run `ckpt flush`");
    job.finish().says("checkpoint 2 is not whole").says("resumed from checkpoint 1");
}

#[test]
fn a_restart_heals_the_local_copy_and_verify_heals_either() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, "./job 8");
    job.stop();
    let (local, shared) = ("local/*/*/*/*/top/packs/*.pack", "ck/packs/*.pack");
    damage(&sandbox, local);
    job.restart();
    sandbox.succeed("ckpt flush ck");
    job.crash();
    assert_eq!(sandbox.ask("verify ck")["healed"], json!([]));
    for packs in [shared, local] {
        damage(&sandbox, packs);
        sandbox.succeed("ckpt verify ck").says("has been healed");
    }
    sandbox.succeed("sh -c 'rm ck/packs/* && truncate -s 10 local/*/*/*/*/top/manifests/1.manifest'");
    sandbox.succeed("ckpt verify ck").says("has been healed");
    assert!([mebibytes(&sandbox, "ck"), mebibytes(&sandbox, "local")].iter().all(|size| (8..12).contains(size)));
    sandbox.succeed(&format!("sh -c 'truncate -s 1M {shared} {local}'"));
    sandbox.run("ckpt verify ck").exits(1).says("checkpoint 1 is damaged");
}

#[test]
fn pruning_spares_the_last_checkpoint_of_each_level() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, "--keep 5 ./job 4");
    job.stop();
    job.continue_with(&format!("ckpt restart ck {STUCK}"));
    (0..2).for_each(|_| _ = job.checkpoint());
    job.crash();
    sandbox.succeed("ckpt prune ck --keep 1");
    assert_eq!(sandbox.checkpoints(), [1, 3]);
    // What is pruned from a host that cannot see the local disk stays pruned.
    sandbox.succeed("sh -c 'mv local away && ckpt prune ck --keep 0 && mv away local'");
    assert_eq!(sandbox.checkpoints(), [0u64; 0]);
}

#[test]
fn space_and_files_stay_bounded_over_a_thousand_checkpoints() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::start(&sandbox, "ckpt-run -q -d ck --local-dir local -i 0.001s -- ./job 2 10 > out");
    let mut latest = 0;
    while latest < 1000 {
        job.advance();
        latest = sandbox.ask("status ck")["latest"].as_u64().unwrap_or(0);
        let listing = sandbox.run("find ck local -type f -printf '%s\\n'").stdout;
        let sizes: Vec<u64> = listing.lines().map(|size| size.parse().unwrap()).collect();
        assert!(sizes.len() < 120 && sizes.iter().sum::<u64>() < 40 << 20, "{sizes:?} at checkpoint {latest}");
    }
    sandbox.succeed("ckpt verify ck");
    job.crash();
    job.finish();
}

#[test]
fn jobs_share_a_local_directory_and_a_fresh_run_clears_its_own() {
    let sandbox = Sandbox::with_heap();
    let mut other = sandbox.start("ckpt-run -d other --local-dir local -- sleep 1000");
    let mut job = two_levels(&sandbox, "./job 16");
    job.stop();
    sandbox.succeed("ckpt checkpoint other");
    two_levels(&sandbox, "--fresh ./job 1").checkpoint();
    assert!(mebibytes(&sandbox, "local") < 12);
    other.crash();
    sandbox.succeed("ckpt verify other");
}

#[test]
fn copies_of_the_directory_restart_from_their_new_places() {
    let sandbox = Mpi::OpenMpi.sandbox(crate::mpi::RING);
    let mut job = Job::start(&sandbox, &format!("CKPT_LOCAL_DIR=local {}", Mpi::OpenMpi.line(2)));
    job.stop();
    sandbox.succeed(
        "sh -c 'cp -r ck copied && rsync -r ck/ synced && mkdir unpacked && tar c -C ck . | tar x -C unpacked'",
    );
    let held = mebibytes(&sandbox, "local");
    job.finish_with("ckpt restart copied --clean");
    assert_eq!(mebibytes(&sandbox, "local"), held, "the original's local level is left alone");
    sandbox.succeed("rm -r ck local");
    for place in ["synced", "unpacked"] {
        job.finish_with(&format!("ckpt restart {place}"));
    }
}

#[test]
fn the_ranks_of_a_node_share_one_pack_and_their_common_data() {
    let sandbox = Mpi::Mpich.sandbox("tests/jobs/mpi/table.c");
    let mut job = Job::start(
        &sandbox,
        &format!("CKPT_LOCAL_DIR=local {}", protected(&format!("{} ./job 48", Mpi::Mpich.launcher(4)))),
    );
    job.stop();
    assert!((48..96).contains(&mebibytes(&sandbox, "ck")));
    assert_eq!(sandbox.succeed("find ck/nodes -type f").stdout.lines().count(), 2);
    job.finish();
}

#[test]
fn a_rate_needs_its_unit() {
    let sandbox = Sandbox::new();
    for rate in ["100", "0MB", "fast"] {
        sandbox.run(&format!("ckpt-run --drain-rate {rate} true")).exits(REFUSED).says("such as 100MB");
    }
    for rate in ["'100 MB/s'", "1.5gib", "Unlimited"] {
        sandbox.succeed(&format!("ckpt-run --drain-rate {rate} true"));
    }
}
