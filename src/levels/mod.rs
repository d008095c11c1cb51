//! The two levels of storage at work.
//!
//! A [`shelf`] writes one store's checkpoints to the level that can take them. The first supervisor has one in its
//! [`vault`], and on each node a [`depot`] has one for the ranks there; the vault leads its [`depots`]. A [`mover`] on each
//! node copies checkpoints between levels and nodes as the [`drain`] asks, finding their chunks by [`directions`], among
//! others from [`peers`]. When the job is dead, [`flush`] does the drain's work, and a scheduler's epilog clears its
//! [`leftovers`].

pub mod depot;
pub mod depots;
pub mod directions;
mod drain;
pub mod flush;
pub mod leftovers;
mod mover;
mod peers;
mod protocol;
pub mod shelf;
pub mod vault;

pub use peers::Address;
use std::time::Duration;

/// How long `DIR` or another node may get nowhere with a transfer.
const PATIENCE: Duration = Duration::from_secs(30);
