//! The few facts about a checkpoint that can be read without opening it.

use super::{Record, SavedStep, Shard};
use crate::output::size;
use ckpt_core::image::Image;
use ckpt_core::types::Bytes;
use ckpt_storage::CheckpointId;
use minicbor::{Decode, Encode};
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};

#[derive(Clone, Debug, Encode, Decode)]
pub struct Summary {
    #[n(0)]
    pub created: SystemTime,
    #[n(1)]
    pub totals: Totals,
    #[n(2)]
    pub steps: Vec<SavedStep>,
    #[n(3)]
    pub shards: Vec<Shard>,
    /// Binds the shards to it.
    #[n(4)]
    pub nonce: u64,
    /// The first supervisor's node.
    #[n(5)]
    pub host: String,
    #[n(6)]
    pub save: Duration,
    #[n(7)]
    pub by_hand: bool,
    #[n(8)]
    pub segment: u64,
    /// A copy, in case the job's own is damaged.
    #[n(9)]
    pub record: Record,
    /// Whether the top store's part was written to the local level.
    #[n(10)]
    pub is_local: bool,
    /// With a key, the steps. Their launchers are then empty above.
    #[n(11)]
    pub sealed: Option<Bytes>,
}

/// Over all of a job's supervisors.
#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
pub struct Totals {
    #[n(0)]
    pub processes: u64,
    #[n(1)]
    pub threads: u64,
    #[n(2)]
    pub memory_bytes: u64,
    #[n(3)]
    pub stored_bytes: u64,
    /// The longest.
    #[n(4)]
    pub pause: Duration,
}

impl Totals {
    /// The bytes stored are known only at the commit.
    pub fn of(image: &Image, pause: Duration) -> Self {
        let (processes, threads) =
            (image.live().count() as u64, image.live().map(|(_, live)| live.threads.len() as u64).sum());
        Self { processes, threads, memory_bytes: image.memory_bytes(), stored_bytes: 0, pause }
    }

    pub fn add(&mut self, other: Self) {
        self.processes += other.processes;
        self.threads += other.threads;
        self.memory_bytes += other.memory_bytes;
        self.stored_bytes += other.stored_bytes;
        self.pause = self.pause.max(other.pause);
    }
}

impl Summary {
    pub fn ranks(&self) -> u32 {
        self.steps.iter().map(|step| step.ranks).fold(0, u32::saturating_add).max(1)
    }

    pub fn date(&self) -> String {
        humantime::format_rfc3339_seconds(self.created).to_string()
    }

    pub fn json(&self, id: CheckpointId) -> Value {
        json!({
            "id": id.0,
            "created": self.date(),
            "ranks": self.ranks(),
            "processes": self.totals.processes,
            "threads": self.totals.threads,
            "memory_bytes": self.totals.memory_bytes,
            "stored_bytes": self.totals.stored_bytes,
            "pause_seconds": self.totals.pause.as_secs_f64(),
            "save_seconds": self.save.as_secs_f64(),
        })
    }

    pub fn saved(&self, id: CheckpointId) -> String {
        let (memory, stored, pause, save) = (
            size(self.totals.memory_bytes),
            size(self.totals.stored_bytes),
            self.totals.pause.as_secs_f64(),
            self.save.as_secs_f64(),
        );
        format!(
            "saved checkpoint {id}: {memory} of memory, {stored} written, in {save:.2} s with a pause of {pause:.2} s"
        )
    }
}
