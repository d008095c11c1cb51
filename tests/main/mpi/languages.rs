//! Programs that reach MPI through another language's binding.

use std::fs;

use crate::harness::{Mpi, Sandbox, on_each_mpi, ranks_survive_crashes, source};

on_each_mpi!(fortran_with_the_header, fortran_with_the_module, fortran_2008);

fn fortran(mpi: Mpi, flags: &str) {
    let sandbox = Sandbox::new();
    mpi.compile(&sandbox, "tests/jobs/mpi/bindings.F90", flags);
    ranks_survive_crashes(&sandbox, &format!("{} ./job", mpi.launcher(2)), 2);
}

fn fortran_with_the_header(mpi: Mpi) {
    fortran(mpi, "-DHEADER -fallow-argument-mismatch");
}

fn fortran_with_the_module(mpi: Mpi) {
    fortran(mpi, "");
}

fn fortran_2008(mpi: Mpi) {
    fortran(mpi, "-DF08");
}

/// Debian builds it for Open MPI only.
#[test]
fn mpi4py() {
    let sandbox = Sandbox::new();
    fs::copy(source("tests/jobs/mpi/objects.py"), sandbox.path("job")).unwrap();
    ranks_survive_crashes(&sandbox, &format!("{} python3 job", Mpi::OpenMpi.launcher(2)), 2);
}
