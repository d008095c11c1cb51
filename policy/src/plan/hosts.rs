//! Slurm's host lists, such as `n[01-04,09],gpu1`. The crates for them drop leading zeros or expand without limit.

use anyhow::{Context, Result, bail, ensure};
use std::ops::RangeInclusive;

pub(super) const MOST_NODES: usize = 200_000;
const LONGEST_NAME: usize = 255;

/// A list that has been checked and counted, but not expanded.
pub(super) struct Hosts<'a> {
    patterns: Vec<Vec<Part<'a>>>,
    pub count: usize,
}

/// Some text and the numbers that follow it, if any, each range with its width.
struct Part<'a>(&'a str, Vec<(RangeInclusive<u32>, usize)>);

impl<'a> Hosts<'a> {
    pub fn parse(list: &'a str) -> Result<Self> {
        ensure!(
            !list.ends_with('+'),
            "the node list {list:.60} is cut short; save the output with -P, or widen its column, as in NodeList%200"
        );
        ensure!(list.len() <= 16 * MOST_NODES, "`{list:.60}` is too long to be a list of nodes; check its column");
        let mut hosts = Self { patterns: Vec::new(), count: 0 };
        if ["", "none assigned", "(null)", "none", "unknown", "n/a", "na", "null", "-"].contains(&&*list.to_lowercase())
        {
            return Ok(hosts);
        }
        let mut is_inside = false;
        let separates = |letter| {
            is_inside = letter == '[' || is_inside && letter != ']';
            letter == ',' && !is_inside
        };
        for text in list.split(separates).map(str::trim).filter(|text| !text.is_empty()) {
            let parts = pattern(text).with_context(|| {
                format!("`{list:.60}` is not a node or a list of them; write it like n1 or n[01-04,09]")
            })?;
            let size =
                |Part(_, ranges): &Part| ranges.iter().map(|(range, _)| range.size_hint().0).sum::<usize>().max(1);
            hosts.count = hosts.count.saturating_add(parts.iter().map(size).fold(1, usize::saturating_mul));
            if hosts.count > MOST_NODES {
                bail!("`{list:.60}` names more than {MOST_NODES} nodes, which is the limit; check its ranges");
            }
            hosts.patterns.push(parts);
        }
        Ok(hosts)
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.patterns.iter().flat_map(|parts| {
            parts.iter().fold(vec![String::new()], |stems, Part(text, ranges)| {
                let mut names = Vec::new();
                for stem in stems {
                    if ranges.is_empty() {
                        names.push(format!("{stem}{text}"));
                    }
                    for (range, width) in ranges {
                        names.extend(range.clone().map(|number| format!("{stem}{text}{number:0width$}")));
                    }
                }
                names
            })
        })
    }
}

fn pattern(text: &str) -> Option<Vec<Part<'_>>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (range, width) = (first.trim().parse().ok()?..=last.trim().parse().ok()?, first.trim().len());
        (!range.is_empty() && width <= 10).then_some((range, width))
    };
    let (mut parts, mut length) = (Vec::new(), 0);
    for piece in text.split_inclusive(']') {
        let (text, ranges) = match piece.strip_suffix(']') {
            Some(piece) => {
                piece.split_once('[').map(|(text, ranges)| (text, ranges.split(',').map(range).collect()))?
            }
            None => (piece, Some(Vec::new())),
        };
        length += text.len() + 10;
        // Names end up in a command line.
        if length > LONGEST_NAME || !text.chars().all(|letter| letter.is_alphanumeric() || "-_.".contains(letter)) {
            return None;
        }
        parts.push(Part(text, ranges?));
    }
    Some(parts)
}

/// Splits off the number, in a form that sorts n9 before n10.
pub(super) fn order(name: &str) -> (&str, usize, &str) {
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    (stem, name.len() - stem.len(), &name[stem.len()..])
}

/// As `sbatch --nodelist` and `--exclude` take them. Neither heeds the order.
pub fn host_list(names: &[String]) -> String {
    let mut names: Vec<_> = names.iter().map(|name| order(name)).collect();
    names.sort_unstable();
    names.dedup();
    let number = |digits: &str| digits.parse::<u32>().ok().filter(|_| digits.len() < 10);
    let groups = names.chunk_by(|one, next| one.0 == next.0 && number(one.2).and(number(next.2)).is_some());
    let groups = groups.map(|group| {
        let (stem, _, digits) = group[0];
        if group.len() == 1 {
            return format!("{stem}{digits}");
        }
        let runs = group
            .chunk_by(|&(_, width, one), next| number(one).is_some_and(|one| format!("{:0width$}", one + 1) == next.2));
        let runs = runs.map(|run| match run {
            [first, .., last] => format!("{}-{}", first.2, last.2),
            _ => run[0].2.to_owned(),
        });
        format!("{stem}[{}]", runs.collect::<Vec<_>>().join(","))
    });
    groups.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(list: &str) -> Vec<String> {
        Hosts::parse(list).unwrap().names().collect()
    }

    #[test]
    fn lists_keep_their_zeros_and_multiply_their_ranges() {
        assert_eq!(expand("n[08-10,3], gpu"), ["n08", "n09", "n10", "n3", "gpu"]);
        assert_eq!(expand("r[1-2]n[1,3]-ib"), ["r1n1-ib", "r1n3-ib", "r2n1-ib", "r2n3-ib"]);
        assert!(expand("None assigned").is_empty());
    }

    #[test]
    fn names_fold_into_the_list_that_they_came_from() {
        for list in ["", "n1", "gpu,n[1-3,9-11]", "n,n[1-2,01-02,099-100]", "a1b,r1n[1-2],r2n1", "n1,n99999999999"] {
            let names: Vec<_> = expand(list).into_iter().rev().chain(expand(list)).collect();
            assert_eq!(host_list(&names), list);
        }
    }

    #[test]
    fn broken_and_vast_lists_are_refused() {
        for list in
            ["n[1-", "n[3-1]", "n[]", "n]", "n[1[2]]", "a b", "$(x)", "n[1-3,+", "n[0-4294967295]", "[1-999][1-999]"]
        {
            assert!(Hosts::parse(list).is_err(), "{list}");
        }
    }
}
