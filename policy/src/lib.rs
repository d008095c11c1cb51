//! Decides when to take checkpoints and when to stop, and speaks to batch schedulers.
#![forbid(unsafe_code)]

pub mod duration;
mod interval;
mod margin;
pub mod plan;
pub mod recovery;
pub mod scheduler;

pub use interval::{Interval, LOCAL_FLOOR, SHARED_FLOOR};
pub use margin::{Cost, Load, Margin};

/// Where ckpt keeps what belongs to a user rather than to one job's directory.
pub fn state_directory() -> Option<std::path::PathBuf> {
    std::env::home_dir().filter(|home| home.is_absolute()).map(|home| home.join(".cache/ckpt"))
}
