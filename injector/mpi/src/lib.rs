//! The shim: what stands between a program and its MPI library.
//!
//! The library and its network are never saved. The one that the program has loaded stays idle, with the start of each
//! function replaced by a jump to here ([`adopt`]). A second copy, the [`guest`], does the work and is left out of every
//! checkpoint. The program sees only the shim's handles ([`objects`], [`requests`]), so a restart can load a new guest
//! and make everything again ([`rebuild`]). A thread of the shim's own ([`helper`]) follows the supervisor's
//! instructions, whether or not the program is calling MPI.
//!
//! Every address that comes from the program is trusted as far as the library itself would trust it.

mod adopt;
mod agent;
mod arch;
mod attributes;
mod calls;
mod collectives;
mod comms;
mod completion;
mod datatypes;
mod dialect;
mod early;
mod environment;
mod errors;
mod files;
mod fortran;
mod gate;
mod general;
mod guest;
mod helper;
mod lifecycle;
mod mail;
mod messages;
mod objects;
mod ops;
mod pairs;
mod partitioned;
mod real;
mod rebuild;
mod requests;
mod sessions;
mod settle;
mod shared_windows;
mod state;
mod table;
mod windows;
mod words;
