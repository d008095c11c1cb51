//! PBS Professional, OpenPBS and Torque. Only operators may rerun a job, so it is submitted again, under a new id.

use super::{Allocation, Fate, Outlook, PATIENCE, Scheduler, ask, clock, hosts_in, variable};
use anyhow::{Context, Result};
use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

/// The options of `qsub` that take no value.
const FLAGS: [char; 9] = ['f', 'G', 'h', 'I', 'n', 'V', 'x', 'X', 'z'];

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

/// The value of `-W`, less what does not hold for a second submission. An attribute's own value may have commas too.
fn attributes_to_repeat(list: &str) -> String {
    let mut is_kept = true;
    let kept = list.split(',').filter(|piece| {
        if let Some((name, _)) = piece.split_once('=') {
            is_kept = !["depend", "block"].contains(&name);
        }
        is_kept
    });
    kept.collect::<Vec<_>>().join(",")
}

/// Less those that do not hold for a second submission, or hide its id. PBS has joined them with spaces, so only the
/// script, which comes last, can be told to have any in it.
fn arguments_to_repeat(line: &str, exists: impl Fn(&str) -> bool) -> Option<Vec<String>> {
    let (mut rest, mut kept) = (line, Vec::new());
    while let Some(options) = rest.strip_prefix('-') {
        let word;
        (word, rest) = options.split_once(' ')?;
        if word == "-" {
            kept.extend(["--"].into_iter().chain(rest.split(' ')).map(String::from));
            return Some(kept);
        }
        // Flags may share a word, and an option may follow them there, with its value or without.
        let (flags, valued) = word.split_at(word.len() - word.trim_start_matches(FLAGS).len());
        kept.extend(flags.chars().filter(|flag| !['h', 'z'].contains(flag)).map(|flag| format!("-{flag}")));
        let Some((option, mut value)) = valued.split_at_checked(1) else { continue };
        if value.is_empty() {
            (value, rest) = rest.split_once(' ')?;
        }
        let value = if option == "W" { attributes_to_repeat(value) } else { value.into() };
        if !["J", "t", "a"].contains(&option) && !value.is_empty() {
            kept.extend([format!("-{option}"), value]);
        }
    }
    kept.push(rest.into());
    exists(rest).then_some(kept)
}

/// PBS Professional lets nothing depend on one place of an array, so its whole array stands in.
fn whole_array(id: &str) -> String {
    let parts = id.split_once('[').and_then(|(number, rest)| Some((number, rest.split_once(']')?.1)));
    parts.map_or(id.into(), |(number, server)| format!("{number}[]{server}"))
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
        let index = variable("PBS_ARRAY_INDEX").and_then(|index| index.parse::<u64>().ok());
        let awaited = if index.is_some() { whole_array(&allocation.id) } else { allocation.id.clone() };
        command.current_dir(&home).args(["-W", &format!("depend=afterany:{awaited}")]);
        // An array has at least two places, of which a step of two takes the first.
        match (index, self.array_index()) {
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

    fn repeated(line: &str) -> Option<String> {
        arguments_to_repeat(line, |file| ["job.sh", "log"].contains(&file)).map(|words| words.join(" "))
    }

    #[test]
    fn options_are_read_in_every_form_that_qsub_takes() {
        for (line, kept) in [
            ("-z -Vh -a1200 -t1-9 -qlong job.sh", "-V -q long job.sh"),
            ("-W depend=afterok:7,afterany:8,group_list=g,h job.sh", "-W group_list=g,h job.sh"),
            ("-hVNhello -Vq long job.sh", "-V -N hello -V -q long job.sh"),
            ("-Wumask=22,block=true,depend=afterok:7 job.sh", "-W umask=22 job.sh"),
            ("-h -- /bin/ckpt-run -h -t 3", "-- /bin/ckpt-run -h -t 3"),
        ] {
            assert_eq!(repeated(line).as_deref(), Some(kept));
        }
    }

    #[test]
    fn a_script_from_standard_input_cannot_be_submitted_again() {
        assert_eq!(["-o log", "-o log -", ""].map(repeated), [None, None, None]);
    }

    #[test]
    fn a_place_in_an_array_is_waited_for_through_the_whole() {
        assert_eq!(["12[4].server", "12.server"].map(whole_array), ["12[].server", "12.server"]);
    }
}
