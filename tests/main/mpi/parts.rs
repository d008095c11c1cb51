//! The ranks' parts of checkpoints. Storage is the same under either library.

use super::RING;
use crate::harness::{Job, Mpi, REFUSED, Sandbox, lose_work};

fn manifests(sandbox: &Sandbox) -> Vec<String> {
    let found = sandbox.succeed("find ck/nodes -name '*.manifest' -printf '%f\\n' | sort");
    found.stdout.lines().map(str::to_owned).collect()
}

fn falls_back_after(damage: &str) {
    let sandbox = Mpi::OpenMpi.sandbox(RING);
    let mut job = Mpi::OpenMpi.protect(&sandbox, 2);
    job.checkpoint();
    job.advance();
    lose_work(&mut job, 2);
    sandbox.succeed("ckpt verify ck");
    sandbox.succeed(damage);
    sandbox.run("ckpt verify ck").exits(1).says("checkpoint 2 is damaged");
    job.run_out("ckpt restart ck --from 2").exits(REFUSED).says("rank ");
    job.finish().says("checkpoint 2 is damaged").says("resumed from checkpoint 1");
}

#[test]
fn a_damaged_part_falls_back_to_the_older_checkpoint() {
    falls_back_after("printf damage | dd of=$(echo ck/nodes/*/packs/2-*.pack) bs=1 seek=1000 conv=notrunc");
}

#[test]
fn a_missing_part_falls_back_to_the_older_checkpoint() {
    falls_back_after("rm ck/nodes/*/manifests/2.manifest");
}

#[test]
fn parts_go_with_their_checkpoints() {
    let sandbox = Mpi::OpenMpi.sandbox(RING);
    let mut job = Job::start(&sandbox, &Mpi::OpenMpi.line(2).replace("--resume", "--clean"));
    (0..4).for_each(|_| _ = job.checkpoint());
    assert_eq!(manifests(&sandbox), ["3.manifest", "4.manifest"]);
    job.crash();
    sandbox.succeed("ckpt prune ck --keep 1");
    assert_eq!(manifests(&sandbox), ["4.manifest"]);
    job.finish();
    assert_eq!(sandbox.succeed("find ck -path 'ck/nodes/*' -o -path 'ck/steps/*'").stdout, "");
}

#[test]
fn inspect_shows_each_rank() {
    let sandbox = Mpi::OpenMpi.sandbox(RING);
    Mpi::OpenMpi.protect(&sandbox, 2).stop();
    let report = sandbox.ask("inspect ck");
    let jobs = report["processes"].as_array().unwrap().iter().filter(|process| process["name"] == "job");
    assert_eq!(jobs.map(|process| process["rank"].as_u64()).collect::<Vec<_>>(), [Some(0), Some(1)]);
}
