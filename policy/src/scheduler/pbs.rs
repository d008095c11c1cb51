//! PBS Professional, OpenPBS and Torque. Only operators may rerun a job, so it is submitted again, under a new id.

use super::{Allocation, Fate, Outlook, PATIENCE, Scheduler, ask, clock, hosts_in, variable};
use anyhow::{Context, Result};
use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

pub struct Pbs;

/// The file that names the job which this one continues. A variable would displace those that the script asks for.
fn birth_certificate(id: &str) -> Option<PathBuf> {
    Some(crate::state_directory()?.join("pbs").join(id.replace('/', "_")))
}

/// A long value goes on in the next line, after a tab.
fn attributes(id: &str, patience: Duration) -> Result<HashMap<String, String>> {
    let text = ask(Command::new("qstat").args(["-f", id]), patience)?.replace("\n\t", "");
    Ok(text
        .lines()
        .filter_map(|line| line.trim().split_once(" = "))
        .map(|(name, value)| (name.to_lowercase(), value.into()))
        .collect())
}

/// Less those that do not hold for a second submission. PBS has joined them with spaces, so only the script, which comes
/// last, can be told to have any in it.
fn arguments_to_repeat(line: &str, exists: impl Fn(&str) -> bool) -> Option<Vec<&str>> {
    let script = [0]
        .into_iter()
        .chain(line.match_indices(' ').map(|(space, _)| space + 1))
        .find(|start| exists(&line[*start..]))?;
    let (mut words, mut kept) = (line[..script].split_whitespace().peekable(), Vec::new());
    while let Some(word) = words.next() {
        match word {
            "-J" | "-t" | "-a" => _ = words.next(),
            "-W" if words.next_if(|value| value.starts_with("depend=") || value.starts_with("block=")).is_some() => {}
            "-h" => {}
            _ if ["-J", "-Wdepend=", "-Wblock="].iter().any(|option| word.starts_with(option)) => {}
            _ => kept.push(word),
        }
    }
    kept.push(&line[script..]);
    Some(kept)
}

impl Scheduler for Pbs {
    fn name(&self) -> &'static str {
        "PBS"
    }

    fn id_variable(&self) -> &'static str {
        "PBS_JOBID"
    }

    fn identify(&self, id: String) -> Option<Allocation> {
        // The cookie differs when the server itself reruns the job. It is a secret.
        let cookie = blake3::hash(variable("PBS_JOBCOOKIE").unwrap_or_default().as_bytes());
        Some(Allocation {
            lineage: birth_certificate(&id).and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or(id.clone()),
            run: format!("{id} {}", &cookie.to_hex()[..8]),
            is_rerun: true,
            is_batch: variable("PBS_ENVIRONMENT").is_none_or(|kind| kind == "PBS_BATCH"),
            nodes: hosts_in("PBS_NODEFILE"),
            id,
            ..Allocation::default()
        })
    }

    fn array_index(&self) -> Option<String> {
        variable("PBS_ARRAY_INDEX").or_else(|| variable("PBS_ARRAYID"))
    }

    fn outlook(&self, allocation: &Allocation, patience: Duration) -> Result<Outlook> {
        let attributes = attributes(&allocation.id, patience)?;
        let time = |name| attributes.get(name).and_then(|value| clock(value));
        // The time used is brought up to date only every two minutes, so the start counts where it is known.
        let by_use = SystemTime::now() - time("resources_used.walltime").unwrap_or_default();
        let start = attributes.get("stime").or(attributes.get("start_time")).and_then(|text| local_time(text));
        let end = time("resource_list.walltime").map(|limit| start.map_or(by_use, |start| start.min(by_use)) + limit);
        let fate = match attributes.get("job_state").context("qstat does not give the job's state")?.as_str() {
            "Q" | "H" | "W" => Fate::Requeued,
            _ if end.is_some_and(|end| end <= SystemTime::now()) => Fate::Evicted,
            "E" | "F" | "C" | "X" => Fate::Ended,
            _ => Fate::Running,
        };
        Ok(Outlook::new(fate, end))
    }

    fn requeue(&self, allocation: &Allocation, _: bool) -> Result<Option<u8>> {
        let (attributes, home) =
            (attributes(&allocation.id, PATIENCE)?, PathBuf::from(variable("PBS_O_WORKDIR").unwrap_or(".".into())));
        let line = attributes.get("submit_arguments").or(attributes.get("submit_args"));
        let arguments = line.and_then(|line| arguments_to_repeat(line, |script| home.join(script).is_file()));
        let arguments = arguments.context("its script is not where it was submitted from")?;
        let mut command = Command::new("qsub");
        command.current_dir(&home).args(["-W", &format!("depend=afterany:{}", allocation.id)]);
        // An array has at least two places, of which a step of two takes the first.
        match (variable("PBS_ARRAY_INDEX").and_then(|index| index.parse::<u64>().ok()), self.array_index()) {
            (Some(index), _) => _ = command.args(["-J", &format!("{index}-{}:2", index.saturating_add(1))]),
            (None, index) => _ = command.args(index.iter().flat_map(|index| ["-t", index])),
        }
        let certificates = birth_certificate("").context("HOME is not set")?;
        std::fs::create_dir_all(&certificates).with_context(|| format!("cannot make {}", certificates.display()))?;
        let answer = ask(command.args(arguments), PATIENCE)?;
        let id = answer.split_whitespace().last().context("qsub gives no id")?;
        let id = id.replace("[]", &format!("[{}]", self.array_index().unwrap_or_default()));
        birth_certificate(&id).map_or(Ok(()), |file| std::fs::write(file, &allocation.lineage))?;
        Ok(None)
    }
}

/// `Mon Feb 13 19:00:07 2023`.
fn local_time(text: &str) -> Option<SystemTime> {
    let time = jiff::civil::DateTime::strptime("%a %b %e %H:%M:%S %Y", text).ok()?;
    Some(time.to_zoned(jiff::tz::TimeZone::system()).ok()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_submission_drops_holds_dependencies_and_the_range() {
        let line = "-h -J 1-9 -W depend=afterok:7 -W group_list=g -l walltime=1:00:00 my runs/job.sh";
        let kept = arguments_to_repeat(line, |script| script == "my runs/job.sh");
        assert_eq!(kept.unwrap(), ["-W", "group_list=g", "-l", "walltime=1:00:00", "my runs/job.sh"]);
        assert_eq!(arguments_to_repeat("-l walltime=60", |_| false), None);
    }
}
