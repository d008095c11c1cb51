//! What a record of failures says about a machine and its nodes.

use super::hosts::{Hosts, MOST_NODES, order};
use super::law::{Law, Spell};
use super::table::{self, Table};
use super::times::DAY;
use super::{events, jobs};
use anyhow::{Context, Result, anyhow, ensure};
use std::collections::HashMap;

/// Of all the node lists in a file together.
const MOST_MENTIONS: usize = 10_000_000;
/// Nodes that fail within this many seconds share a cause, and end a job only once.
const TOGETHER: i64 = 10;
/// A node is unreliable if it fails this many times as often as the rest, and that is no chance.
const WORSE: f64 = 2.0;
/// The chance of calling any node unreliable when all are alike.
const RISK: f64 = 0.05;
const ROUNDS_OF_BLAME: usize = 8;

#[derive(Debug, PartialEq)]
pub struct History {
    /// In the order of their names.
    nodes: Vec<Node>,
    evidence: Evidence,
}

#[derive(Debug, PartialEq)]
struct Node {
    name: String,
    seconds: f64,
    /// The nodes of a failed job share its failure.
    failures: f64,
}

#[derive(Debug, PartialEq)]
pub(super) enum Evidence {
    Jobs {
        spells: Vec<Spell>,
        has_sizes: bool,
    },
    /// When each incident began and how many nodes it took, and when the record ends.
    Incidents {
        incidents: Vec<(i64, i32)>,
        end: i64,
        has_clock: bool,
    },
}

impl Evidence {
    pub fn failures(mut times: Vec<i64>, end: i64) -> Self {
        times.sort_unstable();
        // Dates alone show neither what failed together nor the short gaps that decide a shape.
        let has_clock = times.iter().any(|time| time % DAY != 0);
        let mut incidents = Vec::<(i64, i32)>::new();
        for time in times {
            match incidents.last_mut() {
                Some((began, nodes)) if has_clock && time - *began <= TOGETHER => *nodes += 1,
                _ => incidents.push((time, 1)),
            }
        }
        Self::Incidents { incidents, end, has_clock }
    }
}

/// The nodes that a table names, numbered in the order of their names so that the order of the rows has no effect.
pub(super) struct Nodes<'a> {
    pub names: Vec<String>,
    lists: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Nodes<'a> {
    pub fn read(table: &'a Table, columns: &[Option<usize>]) -> Result<Self> {
        let cells = || table.rows.iter().flat_map(|row| columns.iter().map(move |column| (row.line, row.get(*column))));
        // Counting comes first, so that a refusal is quick.
        let mut mentions = 0;
        for (line, list) in cells() {
            mentions += Hosts::parse(list).map_err(|error| anyhow!("line {line}: {error}"))?.count;
            ensure!(
                mentions <= MOST_MENTIONS,
                "line {line}: the node lists hold more than {MOST_MENTIONS} names in all, which is the limit; save a shorter period"
            );
        }
        let (mut numbers, mut lists) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (line, list) in cells() {
            if !lists.contains_key(list) {
                let number = |name| {
                    let next = numbers.len();
                    *numbers.entry(name).or_insert(next)
                };
                lists.insert(list, Hosts::parse(list)?.names().map(number).collect());
                ensure!(
                    numbers.len() <= MOST_NODES,
                    "line {line}: it names more than {MOST_NODES} nodes, which is the limit; save one partition"
                );
            }
        }
        let mut named: Vec<_> = numbers.into_iter().collect();
        named.sort_unstable_by(|one, other| order(&one.0).cmp(&order(&other.0)));
        let mut places = vec![0; named.len()];
        named.iter().enumerate().for_each(|(place, (_, number))| places[*number] = place);
        for list in lists.values_mut() {
            list.iter_mut().for_each(|number| *number = places[*number]);
            list.sort_unstable();
            list.dedup();
        }
        Ok(Self { names: named.into_iter().map(|(name, _)| name).collect(), lists })
    }

    pub fn of(&self, list: &str) -> &[usize] {
        self.lists.get(list).map_or(&[], Vec::as_slice)
    }
}

impl History {
    /// A caller need read only one byte more than this to have a larger file refused.
    pub const MOST_BYTES: usize = table::MOST_BYTES;

    /// Reads the output of `sacct` or `sacctmgr show event`, or a CSV of times and nodes. Errors call the file "it".
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let table = Table::read(bytes)?;
        if jobs::fits(&table) { jobs::read(table) } else { events::read(&table) }
    }

    /// Each failure has its `suspects`. They share it by their rates, over some rounds, so that a node is not blamed for
    /// having run beside a bad one.
    pub(super) fn new(names: Vec<String>, seconds: &[i64], mut suspects: Vec<Vec<usize>>, evidence: Evidence) -> Self {
        suspects.sort_unstable();
        let node = |(name, seconds): (String, &i64)| Node { name, seconds: (*seconds).max(1) as f64, failures: 0.0 };
        let mut history = Self { nodes: names.into_iter().zip(seconds).map(node).collect(), evidence };
        for _ in 0..ROUNDS_OF_BLAME {
            let rates = history.rates();
            history.nodes.iter_mut().for_each(|node| node.failures = 0.0);
            for nodes in &suspects {
                let sum: f64 = nodes.iter().map(|node| rates[*node]).sum();
                nodes.iter().for_each(|node| history.nodes[*node].failures += rates[*node] / sum);
            }
        }
        history
    }

    fn totals(&self) -> (f64, f64) {
        self.nodes
            .iter()
            .fold((0.0, 0.0), |(failures, seconds), node| (failures + node.failures, seconds + node.seconds))
    }

    /// Each node starts with one failure at the common rate, so that a node which has hardly run is not the best.
    fn rates(&self) -> Vec<f64> {
        let (failures, seconds) = self.totals();
        self.nodes.iter().map(|node| (node.failures + 1.0) / (node.seconds + seconds / failures.max(1.0))).collect()
    }

    /// For a job on so many nodes, or on all that are known. A record that names no nodes is taken to be the job's own.
    pub fn law(&self, nodes: Option<u32>) -> Result<Law> {
        ensure!(nodes != Some(0), "a job needs at least one node; give --nodes 1 or more");
        let known = Some(self.nodes.len() as f64).filter(|known| *known > 0.0);
        let nodes = nodes.map(f64::from).or(known);
        match &self.evidence {
            Evidence::Jobs { spells, has_sizes } => {
                let sum = |part: fn(&Spell) -> f64| spells.iter().map(part).sum::<f64>();
                let usual = || sum(|spell| spell.nodes * spell.seconds).max(1.0) / sum(|spell| spell.seconds).max(1.0);
                Law::fit(spells, nodes.filter(|_| *has_sizes).unwrap_or_else(usual), true).context(
                    "no job in it ended with NODE_FAIL; save a longer period, with -D to show requeued jobs, or give --mtbf",
                )
            }
            Evidence::Incidents { incidents, end, has_clock } => {
                let spell = |seconds: i64, failed| Spell { seconds: seconds as f64, nodes: 1.0, failed };
                let mut spells: Vec<_> = incidents.windows(2).map(|pair| spell(pair[1].0 - pair[0].0, true)).collect();
                let is_enough = spells.iter().any(|spell| spell.seconds > 0.0);
                spells.extend(incidents.last().filter(|last| last.0 < *end).map(|last| spell(end - last.0, false)));
                let law = Law::fit(&spells, 1.0, *has_clock).filter(|_| is_enough).context(
                    "it needs failures at two different times at least; save a longer period, or give --mtbf",
                )?;
                let part = nodes.zip(known).map_or(1.0, |(nodes, known)| nodes / known);
                let hits = incidents.iter().map(|(_, taken)| 1.0 - (1.0 - part).powi(*taken));
                Ok(law.thinned(if part < 1.0 { hits.sum::<f64>() / incidents.len() as f64 } else { part }))
            }
        }
    }

    /// The best first, and equals in the order of their names.
    pub fn most_reliable(&self, count: Option<usize>) -> Result<Vec<String>> {
        let (known, rates) = (self.nodes.len(), self.rates());
        let count = count.unwrap_or(known);
        ensure!(
            count <= known,
            "it names {known} nodes, fewer than the {count} asked for; ask for fewer, or save a record that names all the nodes"
        );
        let mut ranked: Vec<_> = self.nodes.iter().zip(rates).collect();
        ranked.sort_by(|one, other| one.1.total_cmp(&other.1));
        Ok(ranked[..count].iter().map(|(node, _)| node.name.clone()).collect())
    }

    /// In the order of their names. Chernoff's bound gives the chance of a node's share of the failures, since it holds
    /// for fractions of them too.
    pub fn unreliable(&self) -> Vec<String> {
        let (failures, seconds) = self.totals();
        let term = |seen: f64, expected: f64| if seen > 1e-9 { seen * (seen / expected).ln() } else { 0.0 };
        let is_unreliable = |node: &&Node| {
            let (others, expected) = (failures - node.failures, failures * node.seconds / seconds);
            let surprise = term(node.failures, expected) + term(others, failures - expected);
            node.failures > 2.0
                && node.failures * (seconds - node.seconds) > WORSE * others * node.seconds
                && surprise > (self.nodes.len() as f64 / RISK).ln()
        };
        self.nodes.iter().filter(is_unreliable).map(|node| node.name.clone()).collect()
    }
}
