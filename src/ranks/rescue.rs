//! Has a batch job requeued when the node of its first supervisor has died. Slurm leaves one that was submitted with
//! `--no-kill` running, without its script, until its time is up.

use crate::job::JobDir;
use crate::job::owner::Owner;
use ckpt_policy::scheduler::Fate;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(5);

/// For a node's leader that has lost its parent. A supervisor that has only been killed is missed at once, while its
/// heartbeat is still fresh.
pub fn requeue_if_headless(dir: &JobDir) -> Option<()> {
    let allocation = Owner::of(dir).filter(Owner::has_fallen_silent)?.claim?.allocation?;
    let (scheduler, course) = (allocation.scheduler()?, dir.record().ok()??.course);
    let outlook = course.bar_to_requeue().is_none().then(|| scheduler.outlook(&allocation, PATIENCE))?.ok()?;
    (outlook.is_batch && allocation.is_batch && outlook.fate == Fate::Running)
        .then(|| _ = scheduler.requeue(&allocation, false))
}
