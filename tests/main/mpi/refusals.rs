//! What cannot be saved or restarted is refused by name, and no harm is done.

use super::RING;
use crate::harness::{Mpi, REFUSED, Sandbox, lose_work};

fn is_refused_and_runs_on(sandbox: &Sandbox, mpi: Mpi, cause: &str) {
    let mut job = mpi.protect(sandbox, 2);
    sandbox.run("ckpt checkpoint ck").exits(1).says(cause);
    assert_eq!(sandbox.checkpoints(), [0; 0]);
    job.advance();
    job.complete();
}

#[test]
fn memory_that_ranks_share_outside_mpi() {
    is_refused_and_runs_on(&Mpi::OpenMpi.sandbox("tests/jobs/mpi/sharer.c"), Mpi::OpenMpi, "/common");
}

#[test]
fn a_library_that_is_linked_statically() {
    let sandbox = Sandbox::new();
    Mpi::Mpich.compile(&sandbox, RING, "-c");
    sandbox.succeed("mv job job.o");
    sandbox.succeed("gcc job.o -o job -l:libmpich.a -l:libhwloc.so.15 -l:libucp.so.0 -l:libucs.so.0 -lm -lrt -pthread");
    is_refused_and_runs_on(&sandbox, Mpi::Mpich, "without a shared MPI library");
}

#[test]
fn a_library_with_another_interface() {
    let sandbox = Sandbox::new();
    let link = |library: &str| sandbox.succeed(&format!("ln -sf $(gcc -print-file-name={library}) libmpich.so.12"));
    link("libmpich.so.12");
    Mpi::Mpich.compile(&sandbox, RING, "-Wl,-rpath,$PWD");
    let mut job = Mpi::Mpich.protect(&sandbox, 2);
    lose_work(&mut job, 2);
    link("libmpi.so.40");
    job.run_out("ckpt restart ck").exits(REFUSED).says("ABI of MPICH").says("Open MPI");
    link("libmpich.so.12");
    job.finish();
}

#[test]
fn the_launcher_of_another_library() {
    let sandbox = Mpi::Mpich.sandbox(RING);
    let mut job = Mpi::Mpich.protect(&sandbox, 2);
    lose_work(&mut job, 2);
    job.run_out(&format!("ckpt restart ck -- {}", Mpi::OpenMpi.launcher(2))).exits(REFUSED).says("rank 0 of 1");
    job.finish();
}
