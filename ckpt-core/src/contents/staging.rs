//! Memory that holds a copy of the job, so that the job can run on while the copy is stored.

use super::parallel;
use crate::proc::{self, Fields};
use crate::types::HUGE_PAGE;
use memmap2::{Advice, MmapMut, MmapOptions};
use nix::unistd::Pid;
use std::fs;
use std::path::Path;

/// For the threads that compress, and the buffers that they write from.
const WORKING_BYTES: u64 = 256 << 20;
/// Beyond the job's own size, for files that are stored with it.
const SLACK: u64 = 2 << 30;

#[derive(Default)]
pub struct Staging(Option<MmapMut>);

impl Staging {
    /// As much as the job may need, but at most half of what the node and the job's cgroups have free: the job may
    /// grow meanwhile, and a checkpoint must never be what gets it killed. It is faulted in before the job stops.
    /// `sharers` supervisors are doing the same on this node, and about `steady` bytes will not be copied.
    pub fn for_job(keeper: Pid, sharers: usize, steady: u64) -> Self {
        let resident =
            |pid| Fields::read(pid, "status").and_then(|status| status.number::<u64>("RssAnon")).unwrap_or(0) << 10;
        let expected: u64 = proc::descendants(keeper).into_iter().map(resident).sum();
        let length = (free_bytes().saturating_sub(WORKING_BYTES) / 2 / sharers as u64).min(expected + SLACK) as usize;
        let Ok(mut map) = MmapOptions::new().len(length).no_reserve_swap().map_anon() else { return Self(None) };
        _ = map.advise(Advice::HugePage);
        let touch = |(): &mut (), page: &mut [u8]| {
            page.iter_mut().step_by(super::PAGE_BYTES).for_each(|byte| *std::hint::black_box(byte) = 0);
            Ok(())
        };
        // One core is left to the job.
        _ = parallel::each(
            map[..length.min(expected.saturating_sub(steady) as usize)].chunks_mut(HUGE_PAGE as usize),
            parallel::cores() / 2,
            || (),
            touch,
        );
        Self(Some(map))
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}

fn free_bytes() -> u64 {
    let node = fs::read_to_string("/proc/meminfo").ok().and_then(|text| proc::word(&text, "MemAvailable", 10).ok());
    let groups = proc::memory_groups();
    let limits = groups.iter().flat_map(|(group, is_unified)| {
        let names = match is_unified {
            true => {
                &[["memory.max", "memory.current", "inactive_file"], ["memory.high", "memory.current", "inactive_file"]]
                    [..]
            }
            false => &[["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"]][..],
        };
        group.ancestors().flat_map(move |group| names.iter().filter_map(move |names| headroom(group, names)))
    });
    limits.fold(node.unwrap_or(0) << 10, u64::min)
}

/// What a cgroup may still take, counting cached file pages that it can drop. Nothing if it has no limit.
fn headroom(group: &Path, [limit, usage, droppable]: &[&str; 3]) -> Option<u64> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let limit = read(*limit)?.trim().parse::<u64>().ok().filter(|limit| *limit < 1 << 60)?;
    let usage: u64 = read(*usage)?.trim().parse().ok()?;
    let droppable = read("memory.stat")?.lines().find_map(|line| line.strip_prefix(droppable)?.trim().parse().ok());
    Some(limit.saturating_sub(usage.saturating_sub(droppable.unwrap_or(0))))
}
