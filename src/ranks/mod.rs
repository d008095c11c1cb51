//! Jobs that have ranks.
//!
//! A launcher in the job is replaced by a [`stand_in`], and really runs outside the job under a [`runner`]. Each such
//! launch is one of the job's [`steps`]. Every [`rank`] has a supervisor of its own, and hangs in a [`tree`]
//! of [`hub`]s under the first supervisor, whose [`conductor`] takes all of them through a checkpoint together.

pub mod conductor;
pub mod environment;
mod foreign;
pub mod hub;
mod input;
mod member;
pub mod network;
pub mod outside;
pub mod placement;
pub mod protocol;
pub mod rank;
mod rescue;
mod resume;
pub mod runner;
pub mod stand_in;
pub mod steps;
pub mod streams;
mod tree;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub fn own_program() -> OsString {
    std::env::current_exe().unwrap_or_default().into()
}

/// Ends this process as another has ended, for a parent that looks at how.
fn end_like(status: ExitStatus) -> ! {
    ckpt_restart::end_with(status.into_raw())
}
