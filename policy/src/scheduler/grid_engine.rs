//! Grid Engine, in its Sun, Son of, Univa and Altair forms.

use super::{Allocation, Fate, Outlook, PATIENCE, Scheduler, ask, clock, hosts_in, variable};
use anyhow::{Result, ensure};
use roxmltree::{Document, Node};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

/// A script that ends with this status is run again.
const RERUN: u8 = 99;

pub struct GridEngine;

/// When this run began. A parallel job's tasks have their own directories within the job's.
fn start() -> Option<SystemTime> {
    let spool = PathBuf::from(variable("SGE_JOB_SPOOL_DIR")?);
    let own = spool.ancestors().find(|dir| dir.parent().is_some_and(|parent| parent.ends_with("active_jobs")));
    [own?, &spool].into_iter().find_map(|dir| dir.join("config").metadata().ok()?.modified().ok())
}

fn text<'a>(job: Node<'a, '_>, name: &str) -> Option<&'a str> {
    job.children().find(|child| child.has_tag_name(name))?.text()
}

/// Whether the cluster, by what `qconf -sconf` prints, takes no notice of [`RERUN`].
fn forbids_reruns(configuration: &str) -> bool {
    let configuration = configuration.to_lowercase();
    let mut settings = configuration.split([' ', '\t', '\n', ',', ';']);
    settings.any(|setting| matches!(setting.strip_prefix("forbid_reschedule"), Some("" | "=true" | "=1")))
}

impl Scheduler for GridEngine {
    fn name(&self) -> &'static str {
        "Grid Engine"
    }

    fn id_variable(&self) -> &'static str {
        "JOB_ID"
    }

    fn identify(&self, id: String) -> Option<Allocation> {
        variable("SGE_JOB_SPOOL_DIR")?;
        let id = self.array_index().map_or(id.clone(), |index| format!("{id}.{index}"));
        let started = start().and_then(|start| start.duration_since(SystemTime::UNIX_EPOCH).ok()).unwrap_or_default();
        let cluster = ["SGE_CLUSTER_NAME", "SGE_CELL"].map(|name| variable(name).unwrap_or_default()).join("/");
        Some(Allocation {
            lineage: format!("{cluster} {id}"),
            run: started.as_nanos().to_string(),
            is_rerun: variable("RESTARTED").is_some_and(|restarted| restarted != "0"),
            is_batch: variable("JOB_SCRIPT")
                .is_some_and(|script| !["QRLOGIN", "QLOGIN", "QRSH", "INTERACTIVE"].contains(&&*script)),
            nodes: Some(hosts_in("PE_HOSTFILE"))
                .filter(|nodes| !nodes.is_empty())
                .or(variable("HOSTNAME"))
                .unwrap_or_default(),
            id,
            ..Allocation::default()
        })
    }

    fn array_index(&self) -> Option<String> {
        variable("SGE_TASK_ID").filter(|index| index != "undefined")
    }

    fn outlook(&self, allocation: &Allocation, patience: Duration) -> Result<Outlook> {
        let user = variable("LOGNAME").or(variable("USER")).unwrap_or("*".into());
        let listing =
            ask(Command::new("qstat").args(["-xml", "-r", "-F", "h_rt,s_rt", "-s", "rs", "-u", &user]), patience)?;
        let listing = Document::parse(&listing)?;
        let (number, task) =
            allocation.id.split_once('.').map_or((&*allocation.id, None), |(number, task)| (number, Some(task)));
        let is_here = Allocation::here().is_some_and(|here| here.is_same_run(allocation));
        let Some(job) = listing
            .descendants()
            .find(|job| text(*job, "JB_job_number") == Some(number) && text(*job, "tasks") == task)
        else {
            let is_known = ask(Command::new("qstat").args(["-j", number]), patience).is_ok();
            // Another cluster's job is unknown too.
            ensure!(is_known || is_here, "qstat does not know the job");
            return Ok(Outlook::new(if is_known { Fate::Requeued } else { Fate::Ended }, None));
        };
        // The limits are those that the job has asked for, and those of its queue.
        let limits = job.children().chain(job.parent().into_iter().flat_map(|queue| queue.children()));
        let limits = limits.filter(|limit| {
            !limit.has_tag_name("soft_request") && matches!(limit.attribute("name"), Some("h_rt" | "s_rt"))
        });
        let end = limits
            .filter_map(|limit| clock(limit.text()?))
            .min()
            .zip(start().filter(|_| is_here))
            .map(|(limit, start)| start + limit);
        let fate = match text(job, "state").unwrap_or_default() {
            state if state.contains('d') => Fate::Ended,
            _ if end.is_some_and(|end| end <= SystemTime::now() + Duration::from_secs(1)) => Fate::Evicted,
            _ => Fate::Running,
        };
        Ok(Outlook::new(fate, end))
    }

    /// With `qsub -notify`.
    fn warning(&self) -> Option<i32> {
        Some(libc::SIGUSR2)
    }

    /// The status counts for nothing once the limit has passed.
    fn requeue(&self, allocation: &Allocation, can_end_script: bool) -> Result<Option<u8>> {
        let is_forbidden =
            || ask(Command::new("qconf").arg("-sconf"), PATIENCE).is_ok_and(|text| forbids_reruns(&text));
        let is_late = || self.outlook(allocation, PATIENCE).is_ok_and(|outlook| outlook.fate == Fate::Evicted);
        if can_end_script && !is_forbidden() && !is_late() {
            return Ok(Some(RERUN));
        }
        let answer = ask(Command::new("qmod").args(["-rj", &allocation.id]), PATIENCE)?;
        ensure!(!answer.contains("not rerunable"), "it was submitted without `qsub -r y`");
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_may_forbid_scripts_to_ask_for_a_rerun() {
        let forbids = |settings| forbids_reruns(&format!("qmaster_params   {settings}\nexecd_params     none\n"));
        assert_eq!(["FORBID_RESCHEDULE", "MAX_DYN_EC=9,forbid_reschedule=TRUE"].map(forbids), [true; 2]);
        assert_eq!(["none", "FORBID_APPERROR", "FORBID_RESCHEDULE=false"].map(forbids), [false; 3]);
    }
}
