//! The `CKPT_*` variables: a flag beats them, and they beat what an earlier attempt recorded.

use super::retention::kept_of_four;
use crate::harness::{Job, REFUSED, Sandbox};

#[test]
fn a_flag_beats_the_variable_which_beats_the_record() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::start(&sandbox, "CKPT_KEEP=4 ckpt-run --dir ck --interval never --keep 1 -- ./job > out");
    assert_eq!(kept_of_four(&sandbox, &mut job), 1);
    for (line, count) in [
        ("ckpt restart ck", 1),
        ("ckpt-run --dir ck --resume -- ./job", 1),
        ("CKPT_KEEP=3 ckpt restart ck", 3),
        ("CKPT_KEEP=4 ckpt-run --dir ck --resume -- ./job", 4),
        ("CKPT_KEEP=3 ckpt restart ck --keep 1", 1),
    ] {
        job.continue_with(line);
        assert_eq!(kept_of_four(&sandbox, &mut job), count, "{line}");
    }
}

#[test]
fn the_directory_comes_from_its_variable_unless_given() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::start(&sandbox, "CKPT_DIR=ck ckpt-run -- ./job > out");
    job.stop();
    job.finish_with("CKPT_DIR=unused ckpt-run --dir ck --resume -- ./job");
    assert!(!sandbox.path("unused").exists() && !sandbox.path("checkpoints").exists());
}

#[test]
fn switches_have_variables_too() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.stop();
    job.finish_with("CKPT_RESUME=1 CKPT_CLEAN=1 ckpt-run --dir ck -- ./job");
    assert_eq!(sandbox.checkpoints(), [0; 0]);
}

#[test]
fn a_switch_beats_the_variable_of_its_opposite() {
    let sandbox = Sandbox::with_heap();
    Job::protect(&sandbox, "-- ./job").stop();
    let mut job =
        Job::start(&sandbox, "CKPT_RESUME=1 CKPT_CLEAN=1 ckpt-run --dir ck --fresh --no-clean -- ./job > out");
    let taken = job.checkpoint();
    job.end().exits(0);
    assert_eq!(sandbox.checkpoints(), [taken["id"].clone()]);
}

#[test]
fn a_wrong_value_in_a_variable_is_refused() {
    let sandbox = Sandbox::new();
    for setting in ["CKPT_INTERVAL=60", "CKPT_KEEP=many"] {
        sandbox.run(&format!("{setting} ckpt-run --dir ck -- true")).exits(REFUSED);
    }
}
