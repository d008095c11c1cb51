//! Decides when to take checkpoints. It does no I/O.
#![forbid(unsafe_code)]

mod duration;
mod interval;

pub use interval::Interval;
