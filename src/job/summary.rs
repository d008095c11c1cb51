//! The few facts about a checkpoint that can be read without opening it.

use super::Record;
use crate::output::size;
use ckpt_core::image::Image;
use ckpt_storage::CheckpointId;
use minicbor::{Decode, Encode};
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};

#[derive(Clone, Debug, Encode, Decode)]
pub struct Summary {
    #[n(0)]
    pub created: SystemTime,
    #[n(1)]
    pub processes: u64,
    #[n(2)]
    pub threads: u64,
    #[n(3)]
    pub memory_bytes: u64,
    #[n(4)]
    pub stored_bytes: u64,
    #[n(5)]
    pub pause: Duration,
    #[n(6)]
    pub save: Duration,
    #[n(7)]
    pub by_hand: bool,
    #[n(8)]
    pub segment: u64,
    /// A copy, in case the job's own is damaged.
    #[n(9)]
    pub record: Record,
}

impl Summary {
    /// The bytes stored and the time taken are filled in at the commit.
    pub fn of(image: &Image, created: SystemTime, pause: Duration, by_hand: bool, record: Record) -> Self {
        Self {
            created,
            processes: image.live().count() as u64,
            threads: image.live().map(|(_, live)| live.threads.len() as u64).sum(),
            memory_bytes: image.memory_bytes(),
            stored_bytes: 0,
            pause,
            save: Duration::ZERO,
            by_hand,
            segment: image.segment,
            record,
        }
    }

    pub fn date(&self) -> String {
        humantime::format_rfc3339_seconds(self.created).to_string()
    }

    pub fn json(&self, id: CheckpointId) -> Value {
        json!({
            "id": id.0,
            "created": self.date(),
            "ranks": 1,
            "processes": self.processes,
            "threads": self.threads,
            "memory_bytes": self.memory_bytes,
            "stored_bytes": self.stored_bytes,
            "pause_seconds": self.pause.as_secs_f64(),
            "save_seconds": self.save.as_secs_f64(),
            "levels": ["shared"],
        })
    }

    pub fn saved(&self, id: CheckpointId) -> String {
        let (memory, stored, pause, save) =
            (size(self.memory_bytes), size(self.stored_bytes), self.pause.as_secs_f64(), self.save.as_secs_f64());
        format!(
            "saved checkpoint {id}: {memory} of memory, {stored} written, in {save:.2} s with a pause of {pause:.2} s"
        )
    }
}
