//! Black-box tests of batch and MPI jobs on the three Slurm nodes of `scripts/cluster`. Booting them needs root, which
//! `scripts/test` arranges.

#[allow(dead_code, unused_imports, unused_macros, reason = "the tests on one node use the rest")]
#[path = "../main/harness/mod.rs"]
mod harness;

mod batch;
mod campaign;
mod cluster;
mod endings;
mod faults;
mod hooks;
mod limit;
mod losses;
mod moves;
mod output;
mod recipes;
mod workflows;
