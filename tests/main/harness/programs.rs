//! The ordeals that the programs of `test-programs/` go through.

use super::{Job, Sandbox, wait_for};

/// `programs!(ORDEAL: name, ...)` makes a test of each `test-programs/MODULE/name.c`.
macro_rules! programs {
    ($ordeal:ident: $($name:ident),+ $(,)?) => {$(
        #[test]
        fn $name() {
            let subject = module_path!().rsplit("::").next().unwrap();
            let path = format!("test-programs/{subject}/{}.c", stringify!($name));
            $ordeal(&$crate::harness::Sandbox::with_program(&path));
        }
    )+};
}
pub(crate) use programs;

/// Tells a fault of the program, or of this machine, from a fault of the checkpointer.
fn passes_undisturbed(original: &Sandbox) {
    let sandbox = Sandbox::new();
    std::fs::hard_link(original.path("job"), sandbox.path("job")).unwrap();
    let mut job = Job::start(&sandbox, "./job > out");
    job.advance();
    job.end().exits(0);
    job.check_output();
}

/// Takes `./job` through two crashes, each after `lose_work` has taken a checkpoint and let the job do a stage.
fn crash_twice(sandbox: &Sandbox, lose_work: impl Fn(&mut Job)) {
    passes_undisturbed(sandbox);
    let mut job = Job::protect(sandbox, "-- ./job");
    lose_work(&mut job);
    job.crash();
    job.restart();
    lose_work(&mut job);
    job.reboot();
    job.finish();
}

/// Checkpoint, run on, `kill -9`, restart; twice.
pub fn two_crashes(sandbox: &Sandbox) {
    crash_twice(sandbox, |job| {
        job.checkpoint();
        job.advance();
    });
}

/// The same for a program that is always busy: one checkpoint follows another, and a stage must end all the same.
pub fn checkpoint_storms(sandbox: &Sandbox) {
    crash_twice(sandbox, |job| {
        for _ in 0..8 {
            job.checkpoint();
        }
        job.open_gate();
        wait_for("a stage to end between checkpoints", || {
            job.checkpoint();
            job.has_arrived()
        });
    });
}
