//! An image holds a job's secrets, and restarting one runs its code.

use std::os::unix::fs::MetadataExt;

use crate::harness::{Job, REFUSED, Sandbox};

#[test]
fn stored_files_are_private_whatever_the_umask() {
    let sandbox = Sandbox::with_heap();
    let check = || {
        let exposed: Vec<_> = sandbox.store().into_iter().filter(|(_, about)| about.mode() & 0o077 != 0).collect();
        assert!(exposed.is_empty(), "open to others: {exposed:?}");
    };
    let mut job = Job::start(&sandbox, "sh -c 'umask 0 && exec ckpt-run --dir ck --interval never -- ./job' > out");
    job.checkpoint();
    job.advance();
    check();
    job.crash();
    job.finish_with("sh -c 'umask 0 && exec ckpt restart ck'");
    check();
}

#[test]
fn the_job_keeps_the_umask_that_it_was_given() {
    let outcome = Sandbox::new().succeed("sh -c 'umask 027 && exec ckpt-run --dir ck -- sh -c umask'");
    assert_eq!(outcome.stdout, "0027\n");
}

#[test]
fn a_store_that_others_may_write_is_refused_unless_trusted() {
    for exposure in ["chmod o+rwx ck", "chmod g+rwx ck", "chmod -R a+rwX ck"] {
        let sandbox = Sandbox::with_heap();
        let mut job = Job::protect(&sandbox, "-- ./job");
        job.stop();
        sandbox.succeed(exposure);
        job.run_out("ckpt restart ck").exits(REFUSED).says("--trust");
        job.run_out("ckpt-run --dir ck --resume -- ./job").exits(REFUSED).says("--trust");
        assert_eq!(sandbox.read("out"), job.line(0));
        job.finish_with("ckpt restart ck --trust");
    }
}
