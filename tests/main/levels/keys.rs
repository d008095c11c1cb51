//! `--key-file`.

use std::fs;

use super::{STUCK, damage, lose_local_level, two_levels};
use crate::harness::{Job, Mpi, REFUSED, Sandbox};

const KEY: &str = "4f9c2d7e1b8a6c5d3e0f9a8b7c6d5e4f";
const SECRET: &str = "swordfish-7c1e9b";

fn with_keys(sandbox: Sandbox) -> Sandbox {
    sandbox.write("key", KEY);
    sandbox.write("wrong", &KEY.replace('4', "5"));
    sandbox
}

/// What a restart puts aside under `kept` is plain.
#[track_caller]
fn check_hidden(sandbox: &Sandbox) {
    let found = sandbox.run(&format!("grep -rlF --exclude-dir kept {SECRET} ck local")).exits(1);
    assert_eq!(found.stdout, "");
}

#[test]
fn neither_level_nor_the_journal_shows_arguments_variables_or_files() {
    let sandbox = with_keys(Sandbox::with_heap());
    sandbox.write(SECRET, SECRET);
    let script = format!("./job 1; mv {SECRET} moved; cat moved > copy; rm moved; kill -9 $$");
    let line = format!(
        "SLURM_TOKEN={SECRET} ckpt-run -d ck -i never --local-dir local --key-file key -- sh -c '{script}' > out"
    );
    let mut job = Job::start(&sandbox, &line);
    job.checkpoint();
    job.end().exits(137);
    check_hidden(&sandbox);
    sandbox.remove("copy");
    sandbox.succeed("ckpt verify ck");
    job.run_out("ckpt restart ck").exits(137);
    assert_eq!(sandbox.read("copy"), SECRET);
}

#[test]
fn a_launchers_line_is_hidden_and_every_rank_has_the_key() {
    let sandbox = with_keys(Mpi::OpenMpi.sandbox(crate::mpi::RING));
    let line = format!("CKPT_KEY_FILE=key CKPT_LOCAL_DIR=local {} {SECRET}", Mpi::OpenMpi.line(2));
    let mut job = Job::start(&sandbox, &line);
    job.stop();
    job.continue_with(&line);
    job.stop();
    check_hidden(&sandbox);
    job.finish();
}

#[test]
fn a_wrong_key_is_told_from_damage_and_costs_nothing() {
    let sandbox = with_keys(Sandbox::with_heap());
    let mut job = two_levels(&sandbox, "--key-file key ./job 8");
    job.stop();
    for command in ["restart", "verify", "inspect"] {
        let outcome = sandbox.run(&format!("ckpt {command} ck --key-file wrong")).says("encrypted with another key");
        assert!(outcome.status != 0 && !outcome.stderr.contains("damage"));
    }
    sandbox.run("ckpt-run --resume -d ck --key-file wrong ./job 8").exits(REFUSED).says("another key");
    sandbox.succeed("ckpt verify ck");
    job.finish_with("ckpt-run --resume -d ck --no-clean ./job 8 > out");
    damage(&sandbox, "ck/packs/*.pack");
    sandbox.run("ckpt verify ck").exits(1).says("is damaged");
}

#[test]
fn listing_draining_and_pruning_need_no_key() {
    let sandbox = with_keys(Sandbox::with_heap());
    let mut job = two_levels(&sandbox, &format!("{STUCK} --key-file key ./job 4"));
    job.checkpoint();
    job.advance();
    job.checkpoint();
    job.crash();
    fs::rename(sandbox.path("key"), sandbox.path("elsewhere")).unwrap();
    for command in ["list ck", "status ck", "flush ck --drain-rate unlimited", "prune ck --keep 1"] {
        sandbox.succeed(&format!("ckpt {command}"));
    }
    lose_local_level(&sandbox);
    sandbox.run("ckpt restart ck").exits(REFUSED).says("give its key with --key-file");
    job.finish_with("ckpt restart ck --key-file elsewhere").says("resumed from checkpoint 2");
}

#[test]
fn a_key_does_not_vouch_for_checkpoints_that_were_written_without_it() {
    let sandbox = with_keys(Sandbox::with_heap());
    Job::protect(&sandbox, "./job").stop();
    sandbox.run("ckpt restart ck --key-file key").exits(REFUSED).says("is not encrypted");
}

#[test]
fn a_key_is_the_same_however_an_editor_saves_it() {
    let sandbox = with_keys(Sandbox::with_heap());
    Job::protect(&sandbox, "--key-file key ./job").stop();
    for text in [format!("{KEY}\n"), format!("\u{feff}{KEY}\r\n")] {
        sandbox.write("saved", &text);
        sandbox.succeed("ckpt verify ck --key-file saved");
    }
}

#[test]
fn what_is_no_key_is_refused_before_anything_is_given_up() {
    let sandbox = with_keys(Sandbox::with_heap());
    Job::protect(&sandbox, "./job").stop();
    sandbox.write("short", &KEY[1..]);
    for (file, cause) in
        [("short", "32 bytes"), ("/dev/zero", "64 MiB"), ("missing", "No such file"), (".", "directory")]
    {
        sandbox.run(&format!("ckpt-run --fresh -d ck --key-file {file} ./job")).exits(REFUSED).says(cause);
    }
    assert_eq!(sandbox.checkpoints(), [1]);
}

#[test]
fn with_a_key_ranks_take_neither_agent_nor_ticket_from_the_checkpoint_directory() {
    let sandbox = with_keys(Mpi::Mpich.sandbox(crate::mpi::RING));
    let start = |line: String| {
        let mut job = Job::start(&sandbox, &line);
        job.checkpoint();
        assert!(!sandbox.path("ck/steps").exists());
        assert_eq!(sandbox.succeed("find ../home -name '*.so'").stdout.lines().count(), 1);
        assert_eq!(sandbox.ask("status ck")["processes"].as_array().unwrap().len(), 2);
        job
    };
    start(format!("CKPT_KEY_FILE=key {}", Mpi::Mpich.line(2))).complete();
    assert_eq!(sandbox.succeed("find ../home -name 'steps*'").stdout, "");
    sandbox.remove("finish");
    start(format!("{} ckpt-run -d ck -i never --fresh --key-file key ./job > out", Mpi::Mpich.launcher(2)));
}
