//! How the ranks of a job agree on a checkpoint.
//!
//! The root sends orders down a tree, and each [`Relay`] on the way merges the reports that come back. The [`Settler`]
//! at the root and the [`Pace`] in each rank bring the job to a state that can be saved. None of these does any I/O;
//! [`Link`] carries their messages.
#![forbid(unsafe_code)]

pub mod library;
mod link;
#[cfg(feature = "network")]
pub mod network;
mod pace;
mod relay;
mod settle;
mod tally;

pub use link::{Inbox, Link, Outbox};
pub use pace::{Pace, Progress};
pub use relay::{Merge, Relay, parent_of};
pub use settle::{Instruction, Next, Settler};
pub use tally::{Standing, Tally, TeamId};
