//! Slurm.

use super::{Allocation, Fate, Outlook, PATIENCE, Scheduler, ask, clock, variable};
use anyhow::{Context, Result, bail};
use std::cell::LazyCell;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

const FIELDS: &str =
    "cluster:99,state:30,endtime:20,preempttime:20,restartcnt:9,batchflag:5,requeue:5,partition:99,qos:99,reason:99";

pub struct Slurm;

/// Such a variable would filter an answer or an order, change its form, or send it to another cluster.
fn is_users_default(name: &str) -> bool {
    name.starts_with("SQUEUE_") || name.starts_with("SCANCEL_") || name == "SLURM_CLUSTERS"
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    let names = std::env::vars_os().map(|(name, _)| name);
    names.filter(|name| name.to_str().is_some_and(is_users_default)).for_each(|name| _ = command.env_remove(name));
    command.env("SLURM_TIME_FORMAT", "%s");
    command
}

fn time(text: &str) -> Option<SystemTime> {
    text.parse::<u32>().ok().map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()))
}

/// The [`FIELDS`] of one component of a job.
struct Row {
    cluster: String,
    state: String,
    end: Option<SystemTime>,
    preempted: Option<SystemTime>,
    restarts: String,
    is_batch: bool,
    may_requeue: bool,
    partition: String,
    quality: String,
    reason: String,
}

impl Row {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        Some(Self {
            cluster: words.next()?.into(),
            state: words.next()?.into(),
            end: time(words.next()?),
            preempted: time(words.next()?),
            restarts: words.next()?.into(),
            is_batch: words.next()? != "0",
            may_requeue: words.next()? != "0",
            partition: words.next()?.into(),
            quality: words.next()?.into(),
            reason: words.next()?.into(),
        })
    }

    /// Of the run that has followed so many restarts.
    fn fate(&self, run: &str) -> Fate {
        let waited =
            self.end.zip(self.preempted).map(|(end, preempted)| end.duration_since(preempted).unwrap_or_default());
        match self.state.as_str() {
            _ if self.restarts != run => Fate::Requeued,
            "PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "REQUEUE_FED" | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => {
                Fate::Requeued
            }
            // A job without a time limit shows no end, even in its grace time.
            "RUNNING" | "SIGNALING" if self.preempted.is_some() => Fate::Evicted,
            "RUNNING" | "SUSPENDED" | "CONFIGURING" | "RESIZING" | "SIGNALING" | "STOPPED" => Fate::Running,
            "TIMEOUT" | "PREEMPTED" => Fate::Evicted,
            "COMPLETING" if self.reason == "TimeLimit" => Fate::Evicted,
            "COMPLETING" if waited.is_some_and(|waited| has_had_its_grace(waited, &self.partition, &self.quality)) => {
                Fate::Evicted
            }
            _ => Fate::Ended,
        }
    }
}

fn show(allocation: &Allocation, patience: Duration) -> Result<Vec<Row>> {
    let text = ask(
        command("squeue").args(["--noheader", "--states=all", "--Format", FIELDS, "--jobs", &allocation.id]),
        patience,
    )?;
    // Another cluster may have a job with the same id.
    let is_ours =
        |row: &Row| allocation.lineage.split_once(' ').is_none_or(|(own, _)| own.is_empty() || own == row.cluster);
    Ok(text.lines().filter_map(Row::parse).filter(is_ours).collect())
}

/// Whether Slurm would refuse to requeue the job.
fn is_barred(allocation: &Allocation) -> bool {
    show(allocation, PATIENCE).is_ok_and(|rows| rows.iter().any(|row| !row.may_requeue))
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

fn expand(list: &str) -> Vec<String> {
    let names = (!list.is_empty() && list != "(null)")
        .then(|| ask(command("scontrol").args(["show", "hostnames", list]), PATIENCE).ok());
    names.flatten().unwrap_or_default().lines().map(String::from).collect()
}

fn job_nodes(allocation: &Allocation, name: &str) -> Vec<String> {
    expand(&setting(&["job", &allocation.id], name).unwrap_or_default())
}

/// From lines of a state and a list. `sinfo` counts a node that takes no more jobs as idle or allocated too.
fn open_nodes(listing: &str) -> String {
    let rows = listing.lines().filter_map(|line| line.trim().split_once(' '));
    let open = rows.filter(|(state, _)| !state.starts_with("drain") && !state.starts_with("fail"));
    open.map(|(_, list)| list).collect::<Vec<_>>().join(",")
}

/// `sbatch` reads no directive after the first command.
fn declines_requeues(script: &str) -> bool {
    let mut head = script.lines().take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#'));
    head.any(|line| line.starts_with("#SBATCH") && line.contains("--no-requeue"))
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

/// A line with the flags and the name of each output of this task's `srun`. Only one task of a step looks on another node.
fn describe_launcher() -> Option<String> {
    const SCRIPT: &str = r#"for fd in 1 2; do { read -r _; read -r _ flags; } < "/proc/$0/fdinfo/$fd"; echo "$flags $(readlink "/proc/$0/fd/$fd")"; done"#;
    let (job, own) = (variable("SLURM_JOB_ID")?, std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?);
    let place = setting(&["step", &format!("{job}.{}", variable("SLURM_STEP_ID")?)], "SrunHost:Pid")?;
    let (host, process) = place.rsplit_once(':')?;
    let mut command = Command::new("env");
    if own.trim().split('.').next() != host.split('.').next() {
        variable("SLURM_PROCID").filter(|task| task == "0")?;
        // This step's own shape is no part of the next.
        let names = std::env::vars_os().map(|(name, _)| name).filter(|name| name != "SLURM_CONF");
        names
            .filter(|name| name.as_encoded_bytes().starts_with(b"SLURM_"))
            .for_each(|name| _ = command.env_remove(name));
        command.args([
            "srun",
            "--overlap",
            "--quiet",
            "--mpi=none",
            "--immediate=10",
            "-N1",
            "-n1",
            "--jobid",
            &job,
            "--nodelist",
            host,
        ]);
    }
    ask(command.args(["sh", "-c", SCRIPT, process]), PATIENCE).ok()
}

/// A job inherits the variable from one that has been requeued, and has submitted it.
fn restarts(id: &str) -> String {
    static COUNT: OnceLock<u32> = OnceLock::new();
    let count = || {
        let given = variable("SLURM_RESTART_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0);
        let is_follower = ["PMI_RANK", "PMIX_RANK"].into_iter().filter_map(variable).any(|rank| rank != "0");
        let real = || {
            ask(command("squeue").args(["--noheader", "--Format=restartcnt", "--jobs", id]), PATIENCE)
                .ok()?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        };
        (given > 0 && !is_follower).then(real).flatten().map_or(given, |real: u32| real.min(given))
    };
    COUNT.get_or_init(count).to_string()
}

impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        "Slurm"
    }

    fn id_variable(&self) -> &'static str {
        "SLURM_JOB_ID"
    }

    fn identify(&self, id: String) -> Option<Allocation> {
        // One task of an array has the id of the whole. A heterogeneous job goes by its first component. Either variable
        // may have been inherited from the job that has submitted this one.
        let in_array = self.array_index().filter(|_| variable("SLURM_ARRAY_JOB_ID").as_ref() == Some(&id));
        let mut components = (0..).map_while(|group| variable(&format!("SLURM_JOB_ID_HET_GROUP_{group}")));
        let first = variable("SLURM_JOB_ID_HET_GROUP_0").filter(|_| components.any(|component| component == id));
        let id = in_array.map(|index| format!("{id}_{index}")).or(first).unwrap_or(id);
        let restarts = restarts(&id);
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
        let first = rows.first().context("squeue does not know the job")?;
        let end = rows.iter().filter_map(|row| row.end).min();
        Ok(Outlook { fate: first.fate(&allocation.run), end, is_batch: first.is_batch })
    }

    fn shows_endings(&self) -> bool {
        true
    }

    /// Where the site lets jobs be requeued by default, one that may not be has been submitted so.
    fn allow_reruns(&self, allocation: &Allocation) {
        if std::env::var_os("SBATCH_NO_REQUEUE").is_some() {
            return;
        }
        let script = || ask(command("scontrol").args(["write", "batch_script", &allocation.id, "-"]), PATIENCE);
        let is_default = || setting(&["config"], "JobRequeue").is_some_and(|default| default == "0");
        if is_barred(allocation) && is_default() && script().is_ok_and(|script| !declines_requeues(&script)) {
            _ = ask(command("scontrol").args(["update", &format!("JobId={}", allocation.id), "Requeue=1"]), PATIENCE);
        }
    }

    fn requeue(&self, allocation: &Allocation, _: bool) -> Result<Option<u8>> {
        match ask(command("scontrol").args(["requeue", &allocation.id]), PATIENCE) {
            Err(_) if self.outlook(allocation, PATIENCE).is_ok_and(|outlook| outlook.fate == Fate::Requeued) => {
                Ok(None)
            }
            Err(_) if is_barred(allocation) => {
                bail!("it was submitted with `sbatch --no-requeue`")
            }
            outcome => outcome.map(|_| None),
        }
    }

    fn node_names(&self, _: &Allocation) -> Vec<String> {
        expand(&variable("SLURM_JOB_NODELIST").unwrap_or_default())
    }

    fn can_exclude(&self, allocation: &Allocation, node: &str) -> bool {
        let Some(Row { may_requeue, partition, .. }) =
            show(allocation, PATIENCE).ok().and_then(|rows| rows.into_iter().next())
        else {
            return false;
        };
        let [required, excluded] = ["ReqNodeList", "ExcNodeList"].map(|name| job_nodes(allocation, name));
        let listing = [
            "--noheader",
            "--responding",
            "--states=idle,mixed,allocated,completing",
            "--format=%T %N",
            "--partition",
            &partition,
        ];
        let usable = ask(command("sinfo").args(listing), PATIENCE).map(|text| expand(&open_nodes(&text)));
        let others =
            usable.unwrap_or_default().into_iter().filter(|other| other != node && !excluded.contains(other)).count();
        may_requeue && !required.iter().any(|other| other == node) && others >= self.node_names(allocation).len()
    }

    fn exclude(&self, allocation: &Allocation, node: &str) -> Result<()> {
        let nodes = [job_nodes(allocation, "ExcNodeList"), vec![node.into()]].concat().join(",");
        ask(
            command("scontrol").args(["update", &format!("JobId={}", allocation.id), &format!("ExcNodeList={nodes}")]),
            PATIENCE,
        )
        .map(drop)
    }

    fn cancel(&self, allocation: &Allocation) {
        _ = ask(command("scancel").arg(&allocation.id), PATIENCE);
    }

    /// They are those of the `srun` that has started it, or else the batch script's.
    fn task_outputs(&self, allocation: &Allocation) -> [Option<(PathBuf, bool)>; 2] {
        let job = LazyCell::new(|| {
            ask(command("scontrol").args(["show", "job", &allocation.id]), PATIENCE).unwrap_or_default()
        });
        let of_job =
            |name| job.lines().find_map(|line| line.trim_start().strip_prefix(name)).map(|path| (path.into(), true));
        let described = describe_launcher().unwrap_or_default();
        let of_launcher = |place: usize| {
            let (flags, path) =
                described.lines().nth(place)?.split_once(' ').filter(|(_, path)| path.starts_with('/'))?;
            Some((path.into(), i32::from_str_radix(flags, 8).ok()? & libc::O_APPEND != 0))
        };
        [(0, "StdOut="), (1, "StdErr=")].map(|(place, name)| of_launcher(place).or_else(|| of_job(name)))
    }

    fn on_every_node(&self) -> Option<Command> {
        let (nodes, mut command) = (variable("SLURM_JOB_NUM_NODES")?, Command::new("srun"));
        command.args(["--overlap", "--quiet", "--mpi=none", "--cpu-bind=none", "--cpus-per-task=1", "--immediate=60"]);
        command.args(["--kill-on-bad-exit=0", "--ntasks-per-node=1", "--nodes", &nodes, "--ntasks", &nodes]);
        Some(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_is_held_for_another_run_has_not_ended() {
        let fate = |state| Row::parse(&format!("c {state} 1800000000 N/A 0 1 1 main normal None")).unwrap().fate("0");
        assert_eq!(["REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"].map(fate), [Fate::Requeued; 4]);
        assert_eq!(["RUNNING", "TIMEOUT", "CANCELLED"].map(fate), [Fate::Running, Fate::Evicted, Fate::Ended]);
    }

    #[test]
    fn a_users_defaults_do_not_redirect_a_command() {
        assert!(["SQUEUE_USERS", "SCANCEL_PARTITION", "SLURM_CLUSTERS"].into_iter().all(is_users_default));
        assert!(!is_users_default("SLURM_CONF"));
    }

    #[test]
    fn a_drained_node_cannot_stand_in_for_a_bad_one() {
        let listing = "idle n[1-2]\ndrained n3\ndraining n4\nfailing n5\nmixed n6\nidle~ n7\n";
        assert_eq!(open_nodes(listing), "n[1-2],n6,n7");
    }

    #[test]
    fn only_a_directive_before_the_first_command_counts() {
        assert!(declines_requeues("#!/bin/sh\n\n  # short\n#SBATCH -t 5 --no-requeue\nwork\n"));
        assert!(!declines_requeues("#!/bin/sh\nsbatch <<END\n#SBATCH --no-requeue\nEND\n"));
    }
}
