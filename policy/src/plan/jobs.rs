//! The jobs that `sacct` lists, of which only those that a node has ended are failures.

use super::history::{Evidence, History, Nodes};
use super::law::Spell;
use super::table::{ELAPSED, END, JOB, NODE, Row, START, STATE, Table};
use super::times::DAY;
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeMap, HashSet};

pub(super) const COMMAND: &str = "sacct -aXDP -S now-90days -o JobID,State,Start,End,NodeList";
const STATES: [&str; 9] =
    ["NODE_FAIL", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "RUNNING", "PENDING", "PREEMPTED", "REQUEUED"];

pub(super) fn is_state(text: &str) -> bool {
    STATES.iter().any(|state| text.starts_with(state))
}

pub(super) fn fits(table: &Table) -> bool {
    let state = table.column(STATE);
    let has_lengths = table.column(END).or(table.column(ELAPSED)).is_some();
    state.is_some()
        && (table.column(JOB).is_some() || has_lengths && table.rows.iter().any(|row| is_state(row.get(state))))
}

/// `[days-][hours:]minutes:seconds`, or seconds alone.
fn seconds(text: &str) -> Option<i64> {
    let number = |text: &str| text.parse::<u32>().ok().map(i64::from);
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let fields = clock.split(':').map(number).collect::<Option<Vec<_>>>().filter(|fields| fields.len() <= 3)?;
    Some(number(days)? * DAY + fields.iter().fold(0, |sum, field| sum * 60 + field))
}

/// Slurm shortens 2048 to `2K`.
fn count(text: &str) -> Option<f64> {
    let (digits, unit) = text.strip_suffix('K').map_or((text, 1.0), |digits| (digits, 1024.0));
    digits.parse::<f64>().ok().map(|count| count * unit).filter(|count| (0.0..1e9).contains(count))
}

/// A narrow column may have cut off the dot that marks a step.
fn drop_steps(table: &mut Table) {
    let [id, name, owner] = [JOB, &["jobname"], &["partition", "user"]].map(|names| table.column(names));
    let ids: HashSet<_> = table.rows.iter().map(|row| row.get(id).to_owned()).collect();
    table.rows.retain(|row| {
        let stem = row.get(id).strip_suffix('+');
        let looks_like_step =
            ["batch", "extern"].contains(&row.get(name)) || owner.is_some() && row.get(owner).is_empty();
        let is_unmarked =
            stem.is_some_and(|stem| ids.contains(stem)) || (id.is_none() || stem.is_some()) && looks_like_step;
        !row.get(id).contains('.') && !is_unmarked
    });
}

pub(super) fn read(mut table: Table) -> Result<History> {
    drop_steps(&mut table);
    let [id, state, start, end, elapsed, list, size, culprit] =
        [JOB, STATE, START, END, ELAPSED, NODE, &["nnodes", "allocnodes"], &["failednode"]]
            .map(|names| table.column(names));
    ensure!(
        start.and(end).or(elapsed).is_some(),
        "line {}: nothing shows how long the jobs ran; save `{COMMAND}`",
        table.line
    );
    let times = table.times(start, end)?;
    let last = times.iter().flatten().flatten().copied().max().unwrap_or(0);
    let nodes = Nodes::read(&table, &[list, culprit])?;

    // Files that were saved on different days and joined may show a job first running and then ended.
    let mut runs = BTreeMap::<_, (bool, i64, Option<i64>, &Row)>::new();
    for (row, &[from, to]) in table.rows.iter().zip(&times) {
        let (line, state) = (row.line, row.get(state).to_uppercase());
        ensure!(
            !state.is_empty(),
            "line {line}: it has no state, and may be cut short; remove it, or save `{COMMAND}`"
        );
        let length = match (row.get(elapsed), from) {
            (_, None) if start.is_some() => continue,
            // A run across the end of summer time may seem to end up to an hour before its start.
            ("", Some(from)) if to.is_some_and(|to| to < from - 3600) => {
                bail!("line {line}: the job ends before it starts; correct or remove it")
            }
            ("", Some(from)) => (to.unwrap_or(last) - from).max(0),
            (text, _) => seconds(text)
                .with_context(|| format!("line {line}: `{text:.60}` is not an elapsed time; save `{COMMAND}`"))?,
        };
        let is_identified = from.is_some() && !row.get(id).is_empty() && !row.get(id).ends_with('+');
        let key = (from, if is_identified { vec![row.get(id), row.get(list)] } else { row.cells.iter().collect() });
        let run = (state.starts_with("NODE_") || state == "NF", length, to, row);
        let kept = runs.entry(key).or_insert(run);
        if (run.0, run.1) > (kept.0, kept.1) {
            *kept = run;
        }
    }

    let mut exposure = vec![0; nodes.names.len()];
    let (mut spells, mut suspects, mut ends) = (Vec::new(), Vec::new(), Vec::new());
    for (failed, length, to, row) in runs.into_values().filter(|(failed, length, ..)| *failed || *length > 0) {
        let (used, named) = (nodes.of(row.get(list)), nodes.of(row.get(culprit)));
        used.iter().for_each(|node| exposure[*node] += length);
        let size = if used.is_empty() { count(row.get(size)).unwrap_or(1.0).max(1.0) } else { used.len() as f64 };
        spells.push(Spell { seconds: length as f64, nodes: size, failed });
        if failed {
            suspects.push(if named.is_empty() { used } else { named }.to_vec());
            ends.extend(to);
        }
    }
    spells.sort_by(|one, other| one.partial_cmp(other).expect("spells are finite"));
    // `--state=NODE_FAIL` hides the time in which nothing failed, but leaves the times of the failures.
    let evidence = if ends.len() > 1 && ends.len() == spells.len() {
        exposure.fill(1);
        Evidence::failures(ends, last)
    } else {
        Evidence::Jobs { spells, has_sizes: list.or(size).is_some() }
    };
    Ok(History::new(nodes.names, &exposure, suspects, evidence))
}
