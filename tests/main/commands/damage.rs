//! A damaged checkpoint is never run.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use crate::harness::{Job, REFUSED, Sandbox};

fn open_for_damage(path: &Path) -> File {
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    File::options().read(true).write(true).open(path).unwrap()
}

/// As a bad disk would, this leaves the size and the time as they were.
fn flip_bit(path: &Path, offset: u64) {
    let (file, mut byte) = (open_for_damage(path), [0]);
    let modified = file.metadata().unwrap().modified().unwrap();
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
    file.set_modified(modified).unwrap();
}

/// Damages the middle of the largest thing that the second of two checkpoints has written.
fn falls_back_after(damage: impl Fn(&Path, u64)) {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 8");
    job.checkpoint();
    let before = sandbox.stored_sizes();
    job.advance();
    let newest = job.stop()["id"].to_string();
    sandbox.succeed("ckpt verify ck");

    let earlier = |path: &Path| before.get(path).copied().unwrap_or(0);
    let grown = sandbox.stored_sizes().into_iter().max_by_key(|(path, size)| size.saturating_sub(earlier(path)));
    let (victim, size) = grown.unwrap();
    damage(&victim, (earlier(&victim) + size) / 2);

    let verdict = sandbox.run("ckpt verify ck").exits(1);
    assert!((verdict.stdout + &verdict.stderr).contains(&newest));
    job.close_gates(0);
    let output = sandbox.read("out");
    job.run_out(&format!("ckpt restart ck --from {newest}")).exits(REFUSED);
    assert_eq!(sandbox.read("out"), output, "the refused restart touched the output");
    job.finish().says("damaged");
}

#[test]
fn a_flipped_bit_falls_back_to_the_older_checkpoint() {
    falls_back_after(flip_bit);
}

#[test]
fn a_truncated_file_falls_back_to_the_older_checkpoint() {
    falls_back_after(|path, length| open_for_damage(path).set_len(length).unwrap());
}

#[test]
fn a_missing_file_falls_back_to_the_older_checkpoint() {
    falls_back_after(|path, _| fs::remove_file(path).unwrap());
}

#[test]
fn resume_does_not_start_over_when_the_only_checkpoint_is_damaged() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job 8");
    job.stop();
    for (path, size) in sandbox.stored_sizes().into_iter().filter(|(_, size)| *size > 1 << 20) {
        flip_bit(&path, size / 2);
    }
    job.run_out("ckpt restart ck").exits(REFUSED);
    job.run_out("ckpt-run --dir ck --resume -- ./job 8").exits(REFUSED);
}

#[test]
fn damage_to_any_file_gives_the_right_output_or_a_refusal() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.advance();
    job.stop();
    let files = sandbox.stored_sizes();
    sandbox.succeed("cp -a ck pristine");
    for (path, size) in files.into_iter().filter(|(_, size)| *size > 0) {
        for offset in [0, size / 2, size - 1] {
            println!("damaging byte {offset} of {}", path.display());
            sandbox.succeed("sh -c 'rm -r ck && cp -a pristine ck'");
            flip_bit(&path, offset);
            let outcome = job.run_out("ckpt restart ck > out");
            if outcome.status != REFUSED {
                outcome.exits(0);
                job.check_output();
            }
        }
    }
}
