//! IBM Spectrum LSF.

use super::{Allocation, Fate, Outlook, PATIENCE, Scheduler, ask, clock, variable};
use anyhow::{Context, Result};
use std::process::Command;
use std::time::{Duration, SystemTime};

pub struct Lsf;

impl Scheduler for Lsf {
    fn name(&self) -> &'static str {
        "LSF"
    }

    fn id_variable(&self) -> &'static str {
        "LSB_JOBID"
    }

    fn identify(&self, id: String) -> Option<Allocation> {
        let id = self.array_index().map_or(id.clone(), |index| format!("{id}[{index}]"));
        // Each host is followed by its number of slots.
        let nodes =
            variable("LSB_MCPU_HOSTS").unwrap_or_default().split_whitespace().step_by(2).collect::<Vec<_>>().join(",");
        // The name of the job's file begins with the time of its submission, which tells jobs with the same id apart.
        let file = variable("LSB_JOBFILENAME").unwrap_or_default();
        let submitted = file.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or_default();
        Some(Allocation {
            lineage: format!("{submitted} {id}"),
            run: format!("{} {}", nodes.split(',').next()?, variable("LS_JOBPID").unwrap_or_default()),
            is_rerun: true,
            is_batch: variable("LSB_INTERACTIVE").is_none(),
            id,
            nodes,
            ..Allocation::default()
        })
    }

    fn array_index(&self) -> Option<String> {
        variable("LSB_JOBINDEX").filter(|index| index != "0")
    }

    fn outlook(&self, allocation: &Allocation, patience: Duration) -> Result<Outlook> {
        let text = ask(Command::new("bjobs").args(["-noheader", "-o", "stat time_left", &allocation.id]), patience)?;
        let words: Vec<&str> = text.split_whitespace().collect();
        // Hours and minutes. `E` marks an estimate, and `X` a limit that has passed.
        let left = match words[..] {
            [_, left, "L"] => clock(left).map(|left| left * 60),
            [_, _, "X"] => Some(Duration::ZERO),
            _ => None,
        };
        let fate = match *words.first().context("bjobs does not know the job")? {
            "PEND" | "PSUSP" => Fate::Requeued,
            "DONE" | "EXIT" => Fate::Ended,
            _ if left == Some(Duration::ZERO) => Fate::Evicted,
            _ => Fate::Running,
        };
        Ok(Outlook::new(fate, left.map(|left| SystemTime::now() + left)))
    }

    fn warning(&self) -> Option<i32> {
        Some(libc::SIGUSR2)
    }

    fn requeue(&self, allocation: &Allocation, _: bool) -> Result<Option<u8>> {
        ask(Command::new("brequeue").arg(&allocation.id), PATIENCE).map(|_| None)
    }
}
