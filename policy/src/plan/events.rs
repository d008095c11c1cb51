//! Failures of nodes, from `sacctmgr show event` or a plain list.

use super::history::{Evidence, History, Nodes};
use super::table::{END, JOB, NODE, REASON, START, STATE, Table};
use super::times::is_pending;
use anyhow::{Context, Result, ensure};

const COMMAND: &str = "sacctmgr -P show event start=2026-01-01 format=NodeName,Start,End,State,Reason,ClusterNodes";
const STATES: [&str; 13] = [
    "DOWN", "DRAIN", "DRAINED", "DRAINING", "DRNG", "FAIL", "FAILG", "FAILING", "IDLE", "ALLOC", "MIX", "MAINT", "RESV",
];
/// How the words of a reason begin when the node was taken down on purpose.
const PLANNED: [&str; 11] = [
    "maint",
    "planned",
    "scheduled",
    "upgrad",
    "update",
    "reboot",
    "reinstall",
    "decommission",
    "power sav",
    "powered down",
    "cold start",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Planned,
    Failure,
    /// A drain ends no job, but does not excuse a failure that follows it.
    Other,
}

/// Slurm adds signs and flags, as in `DOWN*` and `IDLE+DRAIN`.
pub(super) fn is_state(text: &str) -> bool {
    text.split(|letter: char| !letter.is_alphanumeric()).next().is_some_and(|base| STATES.contains(&base))
        && !text.contains(' ')
}

fn kind(state: &str, reason: &str) -> Kind {
    let state = state.to_uppercase();
    let reason = format!(" {}", reason.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), " "));
    let says = |words: &str| reason.match_indices(words).any(|(at, _)| reason[..at].ends_with(' '));
    let is = |flags: &[&str]| flags.iter().any(|flag| state.contains(flag));
    let is_sudden = ["unexpected", "unplanned", "unscheduled", "not responding"].into_iter().any(says);
    let is_silent = is(&["*", "RESPOND"]) && !is(&["DRAIN"]);
    // The signs stand for power saving, a maintenance reservation and a requested reboot.
    if is(&["MAINT", "POW", "BOOT", "FUTR", "FUTURE", "~", "#", "%", "!", "$", "@", "^"])
        || !is_sudden && PLANNED.into_iter().any(says)
    {
        Kind::Planned
    } else if is(&["DOWN", "FAIL"]) || is_silent || says("not responding") {
        Kind::Failure
    } else {
        Kind::Other
    }
}

pub(super) fn read(table: &Table) -> Result<History> {
    let [end, node, state, reason, all] =
        [END, NODE, STATE, REASON, &["clusternodes"]].map(|names| table.column(names));
    let (line, is_slurm) = (table.line, table.column(&["timestart"]).is_some());
    let node = node.or_else(|| table.named_column());
    let start = table.column(START).or_else(|| table.dated_column());
    let start =
        start.with_context(|| format!("line {line}: no column holds the time of each failure; name one `time`"))?;
    ensure!(
        !is_slurm || state.and(node).is_some(),
        "line {line}: it lacks the nodes or their states; save `{COMMAND}`"
    );
    ensure!(
        state.is_some() || table.column(JOB).and(end).is_none(),
        "line {line}: without a State column, nothing shows which jobs failed; save `{}`",
        super::jobs::COMMAND
    );
    let has_states = is_slurm || table.rows.iter().any(|row| is_state(&row.get(state).to_uppercase()));
    let times = table.times(Some(start), end.filter(|end| *end != start))?;
    let nodes = Nodes::read(table, &[node, all])?;

    let mut events = Vec::new();
    for (row, &[from, to]) in table.rows.iter().zip(&times) {
        let (line, hit) = (row.line, nodes.of(row.get(node)));
        if is_slurm && hit.is_empty() {
            continue;
        }
        let from = from.with_context(|| format!("line {line}: it has no time; add one, or remove the line"))?;
        let to = if is_pending(row.get(end)) { i64::MAX } else { to.unwrap_or(from).max(from) };
        let kind = if has_states { kind(row.get(state), row.get(reason)) } else { Kind::Failure };
        events.extend(hit.iter().map(|node| (Some(*node), from, kind, to)));
        events.extend(hit.is_empty().then_some((None, from, kind, to)));
    }
    events.sort_unstable();
    let known = || events.iter().flat_map(|&(_, from, _, to)| [from, to]).filter(|time| *time != i64::MAX);
    let (first, last) = (known().min().unwrap_or(0), known().max().unwrap_or(0));

    let mut exposure = vec![last - first; nodes.names.len()];
    let (mut failures, mut suspects) = (Vec::new(), Vec::new());
    let mut events = events.into_iter().peekable();
    while let Some((node, from, mut kind, mut to)) = events.next() {
        let mut began = from;
        // Slurm ends an event up to a second before the next state or reason begins. Unnamed nodes may be different.
        let reach = |to: i64| if node.is_some() { to.saturating_add(1) } else { from };
        while let Some((_, at, next, until)) = events.next_if(|next| next.0 == node && next.1 <= reach(to)) {
            if kind == Kind::Other {
                (kind, began) = (next, at);
            }
            to = to.max(until);
        }
        if let Some(node) = node {
            exposure[node] -= to.min(last) - from;
        }
        if kind == Kind::Failure {
            failures.push(began);
            suspects.extend(node.map(|node| vec![node]));
        }
    }
    Ok(History::new(nodes.names, &exposure, suspects, Evidence::failures(failures, last)))
}
