//! Black-box tests of `ckpt` and `ckpt-run`. Each folder of `test-programs/` has the module of its name.

mod harness;

mod commands;
mod context;
mod events;
mod files;
mod listing;
mod memory;
mod real_programs;
mod signals;
mod threads;
mod waits;
