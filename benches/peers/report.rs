//! The results, as Markdown.

use anyhow::Result;

use crate::baselines::Baselines;
use crate::measures::Measure;
use crate::support::{Samples, print_header, print_row};
use crate::tools::Tool;

/// The time lost is a difference of two timings, so on a small heap either figure can come out as zero or less.
fn ratio(ours: f64, theirs: f64) -> String {
    if ours > 0.0 && theirs > 0.0 { format!("{:.2}", ours / theirs) } else { "within noise".into() }
}

/// Each turn takes every tool, so that a drift of the machine does not favour one. The first tool is ours, and may not
/// fail. A peer that does is not tried again.
pub fn compare(
    title: &str,
    measures: &[Measure],
    tools: &[&Tool],
    turns: usize,
    take: impl Fn(&Tool) -> Result<Vec<f64>>,
) -> Result<()> {
    let mut rows = vec![Some(vec![Samples::default(); measures.len()]); tools.len()];
    for turn in 1..=turns {
        for (tool, row) in tools.iter().zip(&mut rows) {
            let Some(samples) = row else { continue };
            eprintln!("{title}, turn {turn} of {turns}: {}", tool.name());
            match take(tool) {
                Ok(values) => samples.iter_mut().zip(values).for_each(|(samples, value)| samples.add(value)),
                Err(error) if matches!(tool, Tool::Ckpt) => return Err(error),
                Err(error) => (_, *row) = (eprintln!("{error:#}"), None),
            }
        }
    }
    print_header(title, &measures.iter().map(|(heading, _)| *heading).collect::<Vec<_>>());
    for (tool, row) in tools.iter().zip(&rows) {
        let cell = |(column, (_, decimals)): (usize, &Measure)| {
            row.as_ref().map_or("fails".into(), |row| row[column].show(*decimals))
        };
        print_row(tool.name(), measures.iter().enumerate().map(cell));
    }
    if let [ours, peers @ ..] = &rows.into_iter().flatten().collect::<Vec<_>>()[..]
        && !peers.is_empty()
    {
        let best = |column: usize| peers.iter().map(|peer| peer[column].median()).fold(f64::MAX, f64::min);
        print_row(
            "**ckpt ÷ the best peer mode**",
            ours.iter().enumerate().map(|(column, samples)| ratio(samples.median(), best(column))),
        );
    }
    println!();
    Ok(())
}

pub fn print(baselines: &Baselines) {
    print_header("physical baseline", &["s"]);
    print_row("copy of the heap", [baselines.copy.show(3)]);
    print_row("write and fsync of the heap", [baselines.write_and_sync.show(3)]);
}
