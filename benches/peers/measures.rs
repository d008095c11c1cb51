//! One turn of one tool.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::heap::{Heap, Request};
use crate::images;
use crate::limit::Limit;
use crate::tools::{Then, Tool};

/// Each measure's heading, and the decimals worth showing. Less is better in all.
pub type Measure = (&'static str, usize);
pub const LOSSES: [Measure; 2] = [("job loses, s", 3), ("on a full node, s", 3)];
pub const CYCLE: [Measure; 4] =
    [("durable after, s", 3), ("image, MB", 1), ("restart warm, s", 3), ("restart cold, s", 3)];

/// The share of its memory limit that a job on a full node has.
const FULL: f64 = 0.9;

/// Saves a job, and restarts it twice.
pub fn cycle(tool: &Tool, job: &str) -> Result<Vec<f64>> {
    let heap = launch(tool, job)?;
    let pipes = heap.pipes()?;
    let began = Instant::now();
    tool.save(&heap, Then::Stop)?;
    let durable = began.elapsed().as_secs_f64();
    drop(heap);
    let megabytes = images::bytes()? as f64 / 1e6;

    images::cache()?;
    let warm = time_to_restart(tool, &pipes)?;
    images::evict()?;
    Ok(vec![durable, megabytes, warm, time_to_restart(tool, &pipes)?])
}

fn launch(tool: &Tool, job: &str) -> Result<Heap> {
    attach(tool.launcher(job))
}

fn attach(command: Command) -> Result<Heap> {
    images::reset()?;
    let mut heap = Heap::attach(command)?;
    heap.answer()?;
    Ok(heap)
}

/// The pause, and the page faults and contention that follow it: the same work without a checkpoint and with one.
fn time_lost(tool: &Tool, mut heap: Heap, work: Request) -> Result<f64> {
    let undisturbed = heap.ask(work)?;
    heap.tell(work)?;
    sleep(Duration::from_millis(200));
    tool.save(&heap, Then::RunOn)?;
    Ok(heap.answer()? - undisturbed)
}

pub fn loss_with_room(tool: &Tool, job: &str) -> Result<f64> {
    time_lost(tool, launch(tool, job)?, Request::Work)
}

/// The job uses every core and nearly all the memory that it may. Whatever the tool starts with it shares that limit.
pub fn loss_on_a_full_node(tool: &Tool, job: &str, mebibytes: usize) -> Result<f64> {
    let (limit, launcher) = (Limit::new("bench", (mebibytes as f64 / FULL) as usize)?, tool.launcher(job));
    let mut confined = Command::new("sh");
    confined
        .args(["-c", r#"echo $$ > "$0" && exec "$@""#])
        .arg(limit.members())
        .arg(launcher.get_program())
        .args(launcher.get_args());
    confined.envs(launcher.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let lost = time_lost(tool, attach(confined)?, Request::Crowd)?;
    ensure!(fs::read(limit.members())?.is_empty(), "a process has outlived the job");
    Ok(lost)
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
