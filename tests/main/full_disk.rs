//! The journal gives way before the job runs out of space, and a restart never builds on what it has given up.

use crate::harness::{Job, REFUSED, Sandbox, SmallDisk, wait_for};

const GIVEN_UP: &str = "only a new checkpoint can be restarted";

impl<'a> SmallDisk<'a> {
    /// `sizes` are the arguments of `tests/jobs/replace.c`. The job has checkpoint 1. It starts on the disk, so that
    /// the journal has nowhere else to go.
    fn protect(&self, sizes: &str) -> Job<'a> {
        let line = format!("env -C disk ckpt-run --interval never --dir ck --keep 3 -- env -C .. ./job {sizes} > out");
        let job = Job::start(self.sandbox, &self.within(&line));
        self.run("ckpt checkpoint disk/ck");
        job
    }

    fn free_mib(&self) -> u64 {
        self.run("stat -f -c %a disk").trim().parse::<u64>().unwrap() / 256
    }

    fn leave_2_mib(&self) {
        self.run(&format!("fallocate -l {}M disk/filler", self.free_mib() - 2));
    }

    /// Waits for the journal to give way, and for the checkpoint that follows.
    fn await_new_start(&self, job: &mut Job, checkpoints: usize) {
        job.process.until("the journal gives way", |process| process.stderr().contains(GIVEN_UP));
        let listed = || self.sandbox.succeed(&self.within("ckpt list disk/ck --json")).json();
        wait_for("a new checkpoint", || listed().as_array().unwrap().len() >= checkpoints);
    }

    fn refuses(&self, job: &mut Job, options: &str) {
        job.run_out(&self.within(&format!("ckpt restart disk/ck {options}"))).exits(REFUSED).says("cannot be put back");
    }
}

fn sandbox() -> Sandbox {
    Sandbox::with_program("tests/jobs/replace.c")
}

#[test]
fn a_file_that_there_is_no_room_to_keep_is_changed_all_the_same() {
    for size in ["22", "-22"] {
        let sandbox = sandbox();
        let disk = SmallDisk::new(&sandbox);
        let mut job = disk.protect(size);
        job.advance();
        disk.await_new_start(&mut job, 2);
        job.advance();
        job.crash();
        disk.refuses(&mut job, "--from 1");
        job.finish_with(&disk.within("ckpt restart disk/ck"));
    }
}

#[test]
fn kept_files_are_given_up_when_the_disk_fills_and_later_ones_are_kept_again() {
    let sandbox = sandbox();
    let disk = SmallDisk::new(&sandbox);
    let mut job = disk.protect("8 1");
    job.advance();
    disk.leave_2_mib();
    disk.await_new_start(&mut job, 2);
    assert!(disk.free_mib() >= 8);
    disk.run("rm disk/filler");
    job.advance();
    job.crash();
    disk.refuses(&mut job, "--from 1");
    job.finish_with(&disk.within("ckpt restart disk/ck"));
}

#[test]
fn files_that_were_kept_before_a_restart_are_given_up_too() {
    let sandbox = sandbox();
    let disk = SmallDisk::new(&sandbox);
    let mut job = disk.protect("8");
    job.advance();
    disk.run("ckpt checkpoint disk/ck");
    job.crash();
    job.process = sandbox.start(&disk.within("ckpt restart disk/ck"));
    job.advance();
    disk.leave_2_mib();
    disk.await_new_start(&mut job, 3);
    assert!(disk.free_mib() >= 8);
}

#[test]
fn a_change_that_cannot_even_be_noted_in_a_new_file_is_not_forgotten() {
    let sandbox = sandbox();
    let disk = SmallDisk::new(&sandbox);
    let mut job = disk.protect("-1");
    disk.run("sh -c 'mkdir disk/many && cd disk/many && ! touch $(seq 200)'");
    job.advance();
    job.process.until("no checkpoint can follow", |process| process.stderr().contains("cannot checkpoint"));
    job.crash();
    disk.run("rm -r disk/many");
    disk.refuses(&mut job, "");
}
