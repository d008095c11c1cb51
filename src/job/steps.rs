//! The launches that were under way at a checkpoint, and where their ranks' parts are.

use ckpt_core::types::BytePath;
use minicbor::{Decode, Encode};

pub type StepId = u64;

/// How a step's ranks are started.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub enum Launcher {
    /// By the command that the job has run.
    #[default]
    #[n(0)]
    AsCalled,
    /// By this command, which has the program in it too.
    #[n(1)]
    Line(#[n(0)] Vec<BytePath>),
    /// By this launcher, to which a program is added.
    #[n(2)]
    Given(#[n(0)] Vec<BytePath>),
    /// By one that has started ckpt itself, once for each rank.
    #[n(3)]
    Outside,
}

impl Launcher {
    pub fn name(&self) -> Option<&BytePath> {
        if let Self::Line(words) | Self::Given(words) = self { words.first() } else { None }
    }
}

/// A launch that was under way at a checkpoint.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SavedStep {
    #[n(0)]
    pub id: StepId,
    #[n(1)]
    pub ranks: u32,
    /// The ranks that had ended, and so have no part, with their exit statuses.
    #[n(2)]
    pub ended: Vec<(u32, u8)>,
    #[n(3)]
    pub launcher: Launcher,
}

/// The parts of one step's ranks on one node, which share a store.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Shard {
    #[n(0)]
    pub step: StepId,
    /// In order, and at least one.
    #[n(1)]
    pub ranks: Vec<u32>,
    #[n(2)]
    pub host: String,
    /// Whether it was written to the node's own level.
    #[n(3)]
    pub is_local: bool,
    /// That of its store, which begins with the step.
    #[n(4)]
    pub name: String,
}

impl Shard {
    /// A node that gets the same ranks after a restart builds on the same store.
    pub fn name_for(step: StepId, first_rank: u32) -> String {
        format!("{step:x}-{first_rank}")
    }

    /// The step that a store of this name belongs to.
    pub fn step_of(name: &str) -> Option<StepId> {
        StepId::from_str_radix(name.split_once('-')?.0, 16).ok()
    }
}
