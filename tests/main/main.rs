//! Black-box tests of `ckpt` and `ckpt-run`. Each folder of `test-programs/` has the module of its name.

mod harness;

mod batch;
mod commands;
mod context;
mod events;
mod fault_points;
mod files;
mod full_disk;
mod ipc;
mod levels;
mod listing;
mod locked_down;
mod memory;
mod mpi;
mod processes;
mod real_programs;
mod recovery;
mod rollback;
mod scripts;
mod signals;
mod soak;
mod threads;
mod waits;
