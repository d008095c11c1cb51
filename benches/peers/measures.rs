//! One turn of one tool.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::heap::{Heap, Request};
use crate::images;
use crate::tools::{Then, Tool};

/// Each measure's heading, and the decimals worth showing. Less is better in all.
pub const MEASURES: [(&str, usize); 5] =
    [("job loses, s", 3), ("durable after, s", 3), ("image, MB", 1), ("restart warm, s", 3), ("restart cold, s", 3)];

pub type Turn = [f64; MEASURES.len()];

pub fn take(tool: &Tool, mebibytes: usize) -> Result<Turn> {
    let lost = time_lost(tool, mebibytes)?;

    let heap = launch(tool, mebibytes)?;
    let pipes = heap.pipes()?;
    let began = Instant::now();
    tool.save(&heap, Then::Stop)?;
    let durable = began.elapsed().as_secs_f64();
    drop(heap);
    let megabytes = images::bytes()? as f64 / 1e6;

    images::cache()?;
    let warm = time_to_restart(tool, &pipes)?;
    images::evict()?;
    let cold = time_to_restart(tool, &pipes)?;
    Ok([lost, durable, megabytes, warm, cold])
}

fn launch(tool: &Tool, mebibytes: usize) -> Result<Heap> {
    images::reset()?;
    let mut heap = Heap::attach(tool.launcher(mebibytes))?;
    heap.answer()?;
    Ok(heap)
}

/// The pause, and the page faults and contention that follow it: the same work without a checkpoint and with one.
fn time_lost(tool: &Tool, mebibytes: usize) -> Result<f64> {
    let mut heap = launch(tool, mebibytes)?;
    let undisturbed = heap.ask(Request::Work)?;
    heap.tell(Request::Work)?;
    sleep(Duration::from_millis(200));
    tool.save(&heap, Then::RunOn)?;
    Ok(heap.answer()? - undisturbed)
}

/// From the command to the job's first answer.
fn time_to_restart(tool: &Tool, pipes: &[String; 2]) -> Result<f64> {
    let restarter = tool.restarter(pipes)?;
    let began = Instant::now();
    let mut heap = Heap::attach(restarter)?;
    heap.ask(Request::Ping)?;
    let seconds = began.elapsed().as_secs_f64();
    ensure!(heap.ask(Request::Verify)? == 1.0, "the heap is wrong after a restart");
    Ok(seconds)
}
