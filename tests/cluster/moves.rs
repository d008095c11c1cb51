//! Jobs that are restarted on other nodes and under other launchers.
//!
//! Each ends on one node, because Debian's MPICH often hangs in `MPI_Finalize` across nodes.

use crate::cluster::{Cluster, RANKS};
use crate::harness::{Job, Mpi, on_each_mpi, protected};

on_each_mpi!(srun_inside, srun_outside, mpirun_inside);

/// For an `srun` that stands outside; see docs/mpi.md.
const FENCE: &str = "SLURM_PMIX_FENCE=ring";

fn srun(mpi: Mpi, nodes: &str) -> String {
    let interface = match mpi {
        Mpi::Mpich => "pmi2",
        Mpi::OpenMpi => "pmix",
    };
    format!("srun --mpi {interface} --nodelist {nodes} --ntasks {RANKS}")
}

fn salloc(nodes: &str) -> String {
    format!("salloc --nodelist {nodes} --ntasks {RANKS}")
}

fn mpirun(mpi: Mpi) -> String {
    format!("mpirun.{} -n {RANKS}", mpi.suffix())
}

fn srun_inside(mpi: Mpi) {
    let cluster = Cluster::boot(mpi);
    let mut job = Job::start(&cluster.sandbox, &protected(&format!("{} ./job", srun(mpi, "n1,n2,n3"))));
    cluster.check_nodes("n1,n2,n3");
    cluster.lose_work(&mut job);

    job.restart();
    cluster.check_nodes("n1,n2,n3");
    cluster.lose_work(&mut job);

    // The host list is no part of the job's identity.
    job.continue_with(&protected(&format!("{} ./job", srun(mpi, "n2,n3"))));
    cluster.check_nodes("n2,n3");
    cluster.lose_work(&mut job);

    job.finish_with(&format!("{} ckpt restart ck -- {}", salloc("n1"), mpirun(mpi)));
}

fn srun_outside(mpi: Mpi) {
    let cluster = Cluster::boot(mpi);
    let line = format!("{FENCE} {} {}", srun(mpi, "n1,n2"), protected("./job"));
    let mut job = Job::start(&cluster.sandbox, &line);
    cluster.check_nodes("n1,n2");
    cluster.lose_work(&mut job);

    job.continue_with(&line);
    job.stop();
    cluster.await_idle();

    job.continue_with(&format!("{} ckpt restart ck", srun(mpi, "n3")));
    cluster.check_nodes("n3");
    job.complete();
}

fn mpirun_inside(mpi: Mpi) {
    let cluster = Cluster::boot(mpi);
    let protected = protected(&format!("{} ./job", mpirun(mpi)));
    let mut job = Job::start(&cluster.sandbox, &format!("{} {protected}", salloc("n1,n2,n3")));
    cluster.check_nodes("n1,n2,n3");
    cluster.lose_work(&mut job);

    job.continue_with(&format!("{} {protected}", salloc("n1,n2")));
    cluster.check_nodes("n1,n2");
    cluster.lose_work(&mut job);

    job.continue_with(&format!("ckpt restart ck -- {}", srun(mpi, "n3")));
    cluster.check_nodes("n3");
    job.complete();
}
