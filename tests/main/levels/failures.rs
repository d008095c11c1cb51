//! A level that is full, hung or gone is reported, and the other is used.

use serde_json::json;

use super::{levels, lose_local_level, two_levels};
use crate::harness::{Job, Mpi, STOPPED, Sandbox, SmallDisk, wait_for};

const LOGGER: &str = "test-programs/rollback/reopened_log_has_each_line_once.c";

#[track_caller]
fn await_word(job: &mut Job, words: &str) {
    job.process.until(words, |process| process.stderr().contains(words));
}

/// Gives the words that let a level be made to hang. See `tests/jobs/hang.c`.
fn with_hangs(sandbox: &Sandbox) -> &'static str {
    sandbox.succeed(&format!("gcc -O1 -shared -fPIC {} -o hang.so", sandbox.import("tests/jobs/hang.c")));
    "LD_PRELOAD=$PWD/hang.so ckpt-run -d ck -i never --local-dir local --"
}

#[test]
fn a_full_dir_catches_up_when_it_has_room() {
    let sandbox = Sandbox::with_heap();
    let disk = SmallDisk::new(&sandbox);
    disk.run("fallocate -l 50M disk/filler");
    let mut job =
        Job::start(&sandbox, &disk.within("ckpt-run -d disk/ck -i never --local-dir local -- ./job 16 > out"));
    disk.run("ckpt checkpoint disk/ck");
    await_word(&mut job, "cannot drain to disk/ck");
    sandbox.run(&disk.within("ckpt flush disk/ck")).exits(1).says("no space");
    disk.run("rm disk/filler");
    await_word(&mut job, "disk/ck has caught up");
    job.crash();
    lose_local_level(&sandbox);
    job.finish_with(&disk.within("ckpt restart disk/ck"));
}

#[test]
fn a_job_stops_though_dir_is_full_and_says_so() {
    let sandbox = Sandbox::with_heap();
    let disk = SmallDisk::new(&sandbox);
    let mut job =
        Job::start(&sandbox, &disk.within("ckpt-run -d disk/ck -i never --local-dir local -- ./job 70 > out"));
    sandbox.succeed(&disk.within("ckpt checkpoint disk/ck --stop")).says("only on the local disk");
    job.process.wait().exits(STOPPED).says("only on the local disk");
    job.finish_with(&disk.within("ckpt restart disk/ck --clean"));
}

#[test]
fn with_no_room_even_for_notes_checkpoints_and_changes_to_files_are_kept_elsewhere() {
    let sandbox = Sandbox::with_program(LOGGER);
    let disk = SmallDisk::new(&sandbox);
    let mut job = Job::start(&sandbox, &disk.within("ckpt-run -d disk/ck -i never --local-dir local -- ./job > out"));
    disk.run("sh -c 'mkdir disk/many && cd disk/many && ! touch $(seq 200)'");
    disk.run("ckpt checkpoint disk/ck");
    job.advance();
    job.crash();
    disk.run("rm -r disk/many");
    job.finish_with(&disk.within("ckpt restart disk/ck --clean"));
    assert!(!sandbox.succeed("ls -A").stdout.contains("journal"));
}

#[test]
fn a_full_local_level_sends_a_single_program_and_ranks_straight_to_dir() {
    let ranks = format!("{} ./job 40 own", Mpi::OpenMpi.launcher(2));
    for (sandbox, command) in
        [(Sandbox::with_heap(), "./job 70"), (Mpi::OpenMpi.sandbox("tests/jobs/mpi/table.c"), &ranks)]
    {
        let disk = SmallDisk::new(&sandbox);
        let mut job =
            Job::start(&sandbox, &disk.within(&format!("ckpt-run -d ck -i never --local-dir disk -- {command} > out")));
        assert_eq!(job.checkpoint()["levels"], json!(["shared"]));
        await_word(&mut job, "checkpoints go straight to");
        job.advance();
        job.crash();
        job.finish();
    }
}

#[test]
fn a_local_level_that_has_gone_is_made_again_or_done_without() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, "./job 4");
    job.checkpoint();
    sandbox.succeed("ckpt flush ck");
    lose_local_level(&sandbox);
    sandbox.write("local", "a file is in the way");
    assert_eq!(job.checkpoint()["levels"], json!(["shared"]));
    sandbox.remove("local");
    job.advance();
    assert_eq!(job.checkpoint()["levels"], json!(["local"]));
    await_word(&mut job, "takes checkpoints again");
    job.crash();
    job.finish().says("resumed from checkpoint 3");
}

#[test]
fn a_planted_link_is_not_followed() {
    let sandbox = Sandbox::with_heap();
    let mut job = two_levels(&sandbox, "./job");
    job.stop();
    sandbox.succeed("sh -c 'mkdir -p victim/run && own=$(echo local/*) && rm -r $own && ln -s ../victim $own'");
    job.restart();
    assert_eq!(job.checkpoint()["levels"], json!(["shared"]));
    await_word(&mut job, "is a symbolic link");
    job.complete();
    assert_eq!(sandbox.succeed("find victim").stdout, "victim\nvictim/run\n");
}

#[test]
fn a_local_level_that_hangs_before_or_in_a_checkpoint_is_given_up() {
    let check = |flag| {
        let sandbox = Sandbox::with_heap();
        let mut job = Job::start(&sandbox, &format!("{} ./job 64 > out", with_hangs(&sandbox)));
        sandbox.write(flag, "");
        assert_eq!(job.checkpoint()["levels"], json!(["shared"]));
        await_word(&mut job, "has not answered for 10 s");
        job.crash();
        job.finish();
    };
    std::thread::scope(|scope| _ = ["local.hung", "local.slow"].map(|flag| scope.spawn(move || check(flag))));
}

#[test]
fn the_job_and_its_checkpoints_go_on_while_dir_hangs() {
    let sandbox = Sandbox::with_program(LOGGER);
    let mut job = Job::start(&sandbox, &format!("{} ./job > out", with_hangs(&sandbox)));
    job.checkpoint();
    sandbox.succeed("ckpt flush ck");
    sandbox.write("ck.hung", "");
    job.advance();
    assert_eq!(job.checkpoint()["levels"], json!(["local"]));
    job.advance();
    job.crash();
    // What the job has done to its log since the older checkpoint is not lost with the node.
    lose_local_level(&sandbox);
    job.finish().says("resumed from checkpoint 1");
}

#[test]
fn a_dir_that_is_away_for_a_while_catches_up() {
    let sandbox = Sandbox::with_program(LOGGER);
    let mut job = Job::start(&sandbox, "ckpt-run -d ck -i 0.2s --local-dir local -- ./job > out");
    sandbox.succeed("mv ck away");
    await_word(&mut job, "ck has gone");
    job.advance();
    sandbox.succeed("mv -T away ck");
    await_word(&mut job, "ck has caught up");
    job.crash();
    lose_local_level(&sandbox);
    job.finish();
}

#[test]
fn a_dir_that_is_removed_is_made_again() {
    let sandbox = Sandbox::with_program(LOGGER);
    let mut job = two_levels(&sandbox, "./job");
    job.checkpoint();
    sandbox.succeed("ckpt flush ck");
    job.advance();
    sandbox.succeed("rm -r ck");
    await_word(&mut job, "saved checkpoint 2");
    wait_for("the drain", || levels(&sandbox) == json!({"2": ["local", "shared"]}));
    job.advance();
    job.crash();
    job.finish().says("resumed from checkpoint 2");
}
