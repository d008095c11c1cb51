//! Slurm.

use super::{Allocation, Fate, Forwarder, Outlook, PATIENCE, Scheduler, ask, clock, variable};
use anyhow::{Context, Result, bail};
use std::process::Command;
use std::time::{Duration, SystemTime};

const FIELDS: &str =
    "cluster:99,state:30,endtime:20,preempttime:20,restartcnt:9,batchflag:5,requeue:5,partition:99,qos:99,reason:99";

pub struct Slurm;

/// Users' own defaults would filter the answer, or change its form.
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    let names = std::env::vars_os().map(|(name, _)| name);
    names.filter(|name| name.as_encoded_bytes().starts_with(b"SQUEUE_")).for_each(|name| _ = command.env_remove(name));
    command.env("SLURM_TIME_FORMAT", "%s");
    command
}

fn time(text: &str) -> Option<SystemTime> {
    text.parse::<u32>().ok().map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()))
}

/// A line for each component of the job.
fn show(allocation: &Allocation, patience: Duration) -> Result<Vec<[String; 10]>> {
    let text = ask(
        command("squeue").args(["--noheader", "--states=all", "--Format", FIELDS, "--jobs", &allocation.id]),
        patience,
    )?;
    let rows = text
        .lines()
        .filter_map(|line| line.split_whitespace().take(10).map(String::from).collect::<Vec<_>>().try_into().ok());
    // Another cluster may have a job with the same id.
    let is_ours = |[cluster, ..]: &[String; 10]| {
        allocation.lineage.split_once(' ').is_none_or(|(own, _)| own.is_empty() || own == cluster)
    };
    Ok(rows.filter(is_ours).collect())
}

/// The value after `name=` or `name = ` in what `scontrol show` prints.
fn setting(subject: &[&str], name: &str) -> Option<String> {
    let text = ask(command("scontrol").arg("show").args(subject), PATIENCE).ok()?;
    text.split([' ', '\n', '='])
        .filter(|word| !word.is_empty())
        .skip_while(|word| *word != name)
        .nth(1)
        .map(String::from)
}

/// A job that is being ended shows only as completing. If that began within its grace time, its user has cancelled it.
fn has_had_its_grace(waited: Duration, partition: &str, quality: &str) -> bool {
    let of_quality =
        || ask(command("sacctmgr").args(["-nP", "show", "qos", quality, "format=gracetime"]), PATIENCE).ok();
    let graces = || {
        [setting(&["partition", partition], "GraceTime"), of_quality()]
            .into_iter()
            .flatten()
            .filter_map(|text| clock(&text))
    };
    waited <= Duration::from_secs(1) || graces().any(|grace| !grace.is_zero() && waited >= grace)
}

impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        "Slurm"
    }

    fn id_variable(&self) -> &'static str {
        "SLURM_JOB_ID"
    }

    fn identify(&self, id: String) -> Option<Allocation> {
        // One task of an array has the id of the whole. A heterogeneous job goes by its first component.
        let in_array =
            variable("SLURM_ARRAY_JOB_ID").zip(self.array_index()).map(|(array, index)| format!("{array}_{index}"));
        let id = in_array.or(variable("SLURM_JOB_ID_HET_GROUP_0")).unwrap_or(id);
        let restarts = variable("SLURM_RESTART_COUNT").unwrap_or("0".into());
        Some(Allocation {
            lineage: format!("{} {id}", variable("SLURM_CLUSTER_NAME").unwrap_or_default()),
            is_rerun: restarts != "0",
            run: restarts,
            is_batch: variable("ENVIRONMENT").is_some_and(|kind| kind == "BATCH"),
            is_task: variable("SLURM_STEP_ID").is_some(),
            nodes: variable("SLURM_JOB_NODELIST").unwrap_or_default(),
            id,
            ..Allocation::default()
        })
    }

    fn array_index(&self) -> Option<String> {
        variable("SLURM_ARRAY_TASK_ID")
    }

    fn outlook(&self, allocation: &Allocation, patience: Duration) -> Result<Outlook> {
        let is_here = Allocation::here().is_some_and(|here| here.is_same_run(allocation));
        let rows = match (show(allocation, patience), variable("SLURM_JOB_END_TIME").filter(|_| is_here)) {
            // Newer versions give it also where their commands are out of reach.
            (Err(_), Some(end)) => return Ok(Outlook::new(Fate::Running, time(&end))),
            (rows, _) => rows?,
        };
        let [_, state, end, preempted, restarts, is_batch, _, partition, quality, reason] =
            rows.first().context("squeue does not know the job")?;
        let waited =
            time(end).zip(time(preempted)).map(|(end, preempted)| end.duration_since(preempted).unwrap_or_default());
        let fate = match state.as_str() {
            _ if *restarts != allocation.run => Fate::Requeued,
            "PENDING" | "REQUEUED" | "REQUEUE_HOLD" => Fate::Requeued,
            "RUNNING" if waited.is_some() => Fate::Evicted,
            "RUNNING" | "SUSPENDED" | "CONFIGURING" | "RESIZING" | "SIGNALING" | "STOPPED" => Fate::Running,
            "TIMEOUT" | "PREEMPTED" => Fate::Evicted,
            "COMPLETING" if reason == "TimeLimit" => Fate::Evicted,
            "COMPLETING" if waited.is_some_and(|waited| has_had_its_grace(waited, partition, quality)) => Fate::Evicted,
            _ => Fate::Ended,
        };
        let end = rows.iter().filter_map(|[_, _, end, ..]| time(end)).min();
        Ok(Outlook { fate, end, is_batch: is_batch != "0" })
    }

    fn shows_endings(&self) -> bool {
        true
    }

    /// Where the site lets jobs be requeued by default, one that may not be has been submitted so.
    fn allow_reruns(&self, allocation: &Allocation) {
        let is_barred = show(allocation, PATIENCE).is_ok_and(|rows| rows.iter().any(|row| row[6] == "0"));
        if is_barred && setting(&["config"], "JobRequeue").is_some_and(|default| default == "0") {
            _ = ask(command("scontrol").args(["update", &format!("JobId={}", allocation.id), "Requeue=1"]), PATIENCE);
        }
    }

    fn requeue(&self, allocation: &Allocation, _: bool) -> Result<Option<u8>> {
        match ask(command("scontrol").args(["requeue", &allocation.id]), PATIENCE) {
            Err(_) if self.outlook(allocation, PATIENCE).is_ok_and(|outlook| outlook.fate == Fate::Requeued) => {
                Ok(None)
            }
            Err(_) if show(allocation, PATIENCE).is_ok_and(|rows| rows.iter().any(|row| row[6] == "0")) => {
                bail!("it was submitted with `sbatch --no-requeue`")
            }
            outcome => outcome.map(|_| None),
        }
    }

    fn cancel(&self, allocation: &Allocation) {
        _ = ask(command("scancel").arg(&allocation.id), PATIENCE);
    }

    fn forwarder(&self, allocation: &Allocation) -> Forwarder {
        let step = ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variable(name).unwrap_or_default()).join(".");
        let launcher = setting(&["step", &step], "SrunHost:Pid").and_then(|place| {
            let (host, process) = place.rsplit_once(':')?;
            let own = std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?;
            process.parse().ok().filter(|_| own.trim().split('.').next() == host.split('.').next())
        });
        let job = ask(command("scontrol").args(["show", "job", &allocation.id]), PATIENCE).unwrap_or_default();
        let file = |name| job.lines().find_map(|line| line.trim_start().strip_prefix(name)).map(Into::into);
        Forwarder { launcher, files: ["StdOut=", "StdErr="].into_iter().map_while(file).collect() }
    }

    fn on_every_node(&self) -> Option<Command> {
        let (nodes, mut command) = (variable("SLURM_JOB_NUM_NODES")?, Command::new("srun"));
        command.args(["--overlap", "--quiet", "--mpi=none", "--cpu-bind=none", "--cpus-per-task=1", "--immediate=60"]);
        command.args(["--kill-on-bad-exit=0", "--ntasks-per-node=1", "--nodes", &nodes, "--ntasks", &nodes]);
        Some(command)
    }
}
