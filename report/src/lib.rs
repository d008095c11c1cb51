//! A job's attempts and checkpoints as one self-contained web page.

#![forbid(unsafe_code)]

mod axis;
mod course;
mod document;
mod plots;
#[cfg(test)]
mod tests;
mod words;

use std::time::{Duration, SystemTime};

/// What has happened to a job. The lists may be in any order, and may lack some of their older entries.
#[derive(Clone, Debug, Default)]
pub struct Story {
    pub command: String,
    pub directory: String,
    pub state: String,
    pub diagnosis: Option<Diagnosis>,
    pub attempts: Vec<Attempt>,
    pub checkpoints: Vec<Checkpoint>,
}

#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub cause: String,
    pub evidence: Vec<String>,
    pub next_step: String,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub number: u32,
    pub began: SystemTime,
    /// For one that still runs, now.
    pub ended: SystemTime,
    pub hosts: String,
    /// The checkpoint that it restarted from.
    pub from: Option<u64>,
    /// The job's running time already done when it began.
    pub position: Duration,
    pub outcome: String,
    pub has_failed: bool,
}

#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub id: u64,
    pub attempt: u32,
    pub created: SystemTime,
    /// The job's running time that it holds.
    pub position: Duration,
    pub memory_bytes: u64,
    pub stored_bytes: u64,
    pub pause: Duration,
    pub save: Duration,
}

/// An HTML page that runs no script and loads nothing.
pub fn page(story: &Story) -> String {
    document::render(story, &course::Course::of(story)).into_string()
}
