//! IBM Spectrum LSF.

use super::{Allocation, Fate, Outlook, PATIENCE, Scheduler, ask, clock, variable};
use anyhow::{Context, Result};
use std::process::Command;
use std::time::{Duration, SystemTime};

pub struct Lsf;

/// By the fields `runtimelimit`, in minutes and perhaps with a host, and `run_time`. A site may have both shown as clocks.
fn left_of_limit(text: &str) -> Option<Duration> {
    let mut words = text.split_whitespace();
    let (limit, used) = (words.next()?.split('/').next()?, clock(words.next()?)?);
    let limit = if limit.contains(':') { clock(limit)? } else { clock(limit.split('.').next()?)? * 60 };
    Some(limit.saturating_sub(used))
}

/// `bjobs` gives the job's values of some fields.
fn read_outlook(bjobs: impl Fn(&str) -> Result<String>) -> Result<Outlook> {
    let text = bjobs("stat time_left")?;
    let words: Vec<&str> = text.split_whitespace().collect();
    let left = match words[..] {
        // Hours and minutes.
        [_, left, "L"] => clock(left).map(|left| left * 60),
        // An estimate hides the limit, and ends no job when it is exceeded.
        [_, _, "E" | "X"] => left_of_limit(&bjobs("runtimelimit run_time")?),
        _ => None,
    };
    let fate = match *words.first().context("bjobs does not know the job")? {
        "PEND" | "PSUSP" => Fate::Requeued,
        "DONE" | "EXIT" | "ZOMBI" => Fate::Ended,
        _ if left == Some(Duration::ZERO) => Fate::Evicted,
        _ => Fate::Running,
    };
    Ok(Outlook::new(fate, left.map(|left| SystemTime::now() + left)))
}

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
        read_outlook(|fields| ask(Command::new("bjobs").args(["-noheader", "-o", fields, &allocation.id]), patience))
    }

    fn warning(&self) -> Option<i32> {
        Some(libc::SIGUSR2)
    }

    fn requeue(&self, allocation: &Allocation, _: bool) -> Result<Option<u8>> {
        ask(Command::new("brequeue").arg(&allocation.id), PATIENCE).map(|_| None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the minutes that are left.
    fn outlook(state: &str, limit: &str) -> (Fate, Option<u64>) {
        let outlook = read_outlook(|fields| Ok(if fields.starts_with("stat") { state } else { limit }.into())).unwrap();
        (outlook.fate, outlook.left().map(|left| left.as_secs().div_ceil(60)))
    }

    #[test]
    fn a_job_that_outlasts_its_estimate_runs_on() {
        assert_eq!(outlook("RUN 0:5 X", "- 900 second(s)"), (Fate::Running, None));
        assert_eq!(outlook("RUN 0:5 X", "60.0 900 second(s)"), (Fate::Running, Some(45)));
        assert_eq!(outlook("RUN 0:50 X", "60.0 3601 second(s)"), (Fate::Evicted, Some(0)));
    }

    #[test]
    fn the_limit_is_found_with_an_estimate_and_without() {
        for limit in ["120.0 600 second(s)", "120.0/host1 600 second(s)", "02:00:00 00:10:00"] {
            assert_eq!(outlook("RUN 0:20 E", limit), (Fate::Running, Some(110)), "{limit}");
        }
        assert_eq!(outlook("RUN 1:50 L", ""), (Fate::Running, Some(110)));
    }

    #[test]
    fn a_job_that_was_killed_out_of_reach_has_ended() {
        assert_eq!(outlook("ZOMBI -", ""), (Fate::Ended, None));
    }
}
