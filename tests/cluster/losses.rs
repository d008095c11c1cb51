//! Nodes that are lost with their disks before a checkpoint has drained.

use serde_json::json;

use crate::cluster::{Cluster, RANKS};
use crate::harness::{Job, Mpi, REFUSED};

/// Each rank holds a table in common and one of its own.
const PROGRAM: &str = "tests/jobs/mpi/table.c";

/// Starts one rank on each node, from the first, and takes two checkpoints that never drain.
fn protect<'a>(cluster: &'a Cluster, options: &str) -> Job<'a> {
    let options = format!("-d ck -i never --local-dir /run/scratch --drain-rate 1kB {options}");
    let mut job = Job::start(
        &cluster.sandbox,
        &Cluster::batch("n1,n2,n3", &format!("ckpt-run {options} -- srun --mpi pmix ./job 8 own")),
    );
    cluster.check_nodes("n1,n2,n3");
    job.checkpoint();
    job.advance();
    assert_eq!(job.checkpoint()["levels"], json!(["local"]));
    job.advance();
    assert!(!job.process.stderr().contains("may not survive"), "{}", job.process.stderr());
    job
}

fn restart_without(lost: &str, survivors: &str, options: &str) {
    let cluster = Cluster::with_program(Mpi::OpenMpi, PROGRAM);
    cluster.sandbox.succeed("sh -c 'head -c 32 /dev/urandom > key'");
    let mut job = protect(&cluster, options);
    cluster.kill(&mut job);
    cluster.lose_node(lost);
    job.continue_with(&Cluster::batch(survivors, "ckpt restart ck --from 2 --drain-rate unlimited"));
    cluster.check_nodes(survivors);
    // The lost node's share is drained too, so that nothing depends on any node any more.
    cluster.sandbox.succeed("ckpt flush ck");
    cluster.kill(&mut job);
    survivors.split(',').for_each(|node| cluster.wipe_disk(node));
    cluster.sandbox.succeed("ckpt verify ck");
    job.finish_with(&Cluster::batch(survivors, "ckpt restart ck --from 2"));
}

#[test]
fn partner_copies_survive_a_node() {
    restart_without("n2", "n1,n3", "");
}

#[test]
fn parity_survives_the_first_node_with_a_key() {
    restart_without("n1", "n2,n3", "--redundancy parity --key-file key");
}

fn flush_in_turn(options: &str) {
    let cluster = Cluster::with_program(Mpi::OpenMpi, PROGRAM);
    let mut job = protect(&cluster, options);
    cluster.kill(&mut job);
    cluster.wipe_disk("n2");
    let flush = |node| cluster.sandbox.run(&format!("srun --nodelist {node} ckpt flush ck --drain-rate unlimited"));
    flush("n1").exits(1).says("run `ckpt flush` on each");
    flush("n3").exits(0);
    ["n1", "n3"].into_iter().for_each(|node| cluster.wipe_disk(node));
    job.finish_with(&Cluster::batch("n1", "ckpt restart ck")).says("resumed from checkpoint 2");
}

#[test]
fn flush_on_each_survivor_gathers_partner_copies() {
    flush_in_turn("--redundancy partner");
}

#[test]
fn flush_on_each_survivor_rebuilds_from_parity() {
    flush_in_turn("--redundancy parity");
}

#[test]
fn without_redundancy_ranks_still_fetch_their_parts_and_a_loss_is_named() {
    let cluster = Cluster::with_program(Mpi::OpenMpi, PROGRAM);
    let mut job = protect(&cluster, "--redundancy none");
    cluster.kill(&mut job);
    move_ranks(&mut job);
    cluster.kill(&mut job);
    cluster.wipe_disk("n3");
    job.run_out(&Cluster::batch("n1,n2,n3", "ckpt restart ck --from 2")).exits(REFUSED).says("rank 2");
}

/// Each rank comes to another node than the one that has its part.
fn move_ranks(job: &mut Job) {
    let launcher = format!("srun --mpi pmix --ntasks {RANKS} --distribution arbitrary --nodelist n2,n3,n1");
    job.continue_with(&Cluster::batch("n1,n2,n3", &format!("ckpt restart ck -- {launcher}")));
}

#[test]
fn a_job_that_fails_drains_from_all_its_nodes_and_one_that_ends_well_clears_them() {
    let cluster = Cluster::with_program(Mpi::OpenMpi, PROGRAM);
    let line = "ckpt-run -d ck -i never --resume --local-dir /run/scratch --redundancy none --drain-rate 10MB -- srun --mpi pmix ./job 8 own";
    let mut job = Job::start(&cluster.sandbox, &Cluster::batch("n1,n2,n3", line));
    job.checkpoint();
    cluster.kill_ranks();
    assert_ne!(job.process.wait().status, 0);
    assert_eq!(cluster.sandbox.ask("list ck")[0]["levels"], json!(["shared"]));
    job.continue_with(&Cluster::batch("n1,n2,n3", line));
    job.checkpoint();
    job.complete();
    assert_eq!(cluster.sandbox.succeed("srun --nodes 3 find /run/scratch -mindepth 1").stdout, "");
    assert_eq!(cluster.sandbox.ask("verify ck")["intact"], json!([1, 2]));
}
