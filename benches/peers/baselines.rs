//! What the machine takes to move the heap's bytes, with no checkpointer at all.

use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use crate::images::{self, IMAGES};
use crate::support::Samples;

#[derive(Default)]
pub struct Baselines {
    /// One thread, into memory that is already mapped.
    pub copy: Samples,
    /// Through the page cache, into a new file.
    pub write_and_sync: Samples,
}

impl Baselines {
    pub fn take(&mut self, mebibytes: usize) -> Result<()> {
        let heap = noise(mebibytes << 20);
        let mut copy = black_box(vec![1; heap.len()]);
        let began = Instant::now();
        copy.copy_from_slice(black_box(&heap));
        black_box(&copy);
        self.copy.add(began.elapsed().as_secs_f64());

        images::reset()?;
        let began = Instant::now();
        let mut file = File::create(Path::new(IMAGES).join("raw"))?;
        file.write_all(&heap)?;
        file.sync_all()?;
        self.write_and_sync.add(began.elapsed().as_secs_f64());
        Ok(())
    }
}

/// Bytes that a file system or a disk cannot shorten.
fn noise(bytes: usize) -> Vec<u8> {
    let word = |index: u64| {
        let mixed = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29).wrapping_mul(0xd6e8_feb8_6659_fd93).to_le_bytes()
    };
    (0..bytes as u64 / 8).flat_map(word).collect()
}
