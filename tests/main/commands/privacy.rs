//! An image holds a job's secrets, and restarting one runs its code.

use std::os::unix::fs::MetadataExt;

use crate::harness::{Job, Mpi, Outcome, REFUSED, Sandbox};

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

#[test]
fn ranks_load_no_agent_from_a_directory_that_others_could_swap() {
    let sandbox = Mpi::Mpich.sandbox(crate::mpi::RING);
    sandbox.succeed("sh -c 'chmod 755 .. ../home && chmod 777 .'");
    let mut job = Job::start(&sandbox, &Mpi::Mpich.line(2));
    assert!(sandbox.succeed("find ck ../home -name '*.so'").stdout.starts_with("../home/.cache/ckpt/"));
    job.stop();
    job.finish();
}

/// Runs a command after `mount`. In its user namespace, root's files are another user's.
fn beside_a_stranger(sandbox: &Sandbox, mount: &str, command: &str) -> Outcome {
    sandbox.run(&format!("unshare --map-root-user --mount sh -c 'mount {mount} && exec {command}'"))
}

#[test]
fn a_strangers_link_is_not_followed_to_the_checkpoint_directory() {
    let sandbox = Sandbox::new();
    sandbox.succeed("mkdir -m 1777 shared shared/proc");
    let (mount, through) = ("--rbind /proc shared/proc", "--dir shared/proc/self/cwd/ck true");
    beside_a_stranger(&sandbox, mount, &format!("ckpt-run {through}"))
        .exits(REFUSED)
        .says("proc/self belongs to another");
    assert!(!sandbox.path("ck").exists());
    beside_a_stranger(&sandbox, mount, &format!("ckpt-run --trust {through}")).exits(0);
    assert!(sandbox.path("ck").exists());
}

#[test]
fn nothing_is_written_to_a_strangers_file_in_a_shared_directory() {
    let sandbox = Sandbox::with_heap();
    sandbox.succeed("mkdir -m 1777 shared");
    let mut job = Job::protect(&sandbox, "sh -c 'exec ./job 3<> shared/file'");
    job.stop();
    for command in ["ckpt restart ck", "ckpt report ck --output shared/file"] {
        let outcome = beside_a_stranger(&sandbox, "--bind /dev/null shared/file", command);
        assert_ne!(outcome.says("shared/file belongs to another user").status, 0);
    }
    job.finish();
}
