//! Links the MPI shim as a shared object, for the programs to embed. It needs no MPI.

#[path = "injector/nested.rs"]
mod nested;

fn main() {
    nested::shared_object("injector/mpi", "ckpt_mpi_shim", "shim", &[], &["injector/mpi", "abi", "mpi-coord"]);
}
