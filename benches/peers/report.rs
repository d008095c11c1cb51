//! The results, as Markdown.

use crate::baselines::Baselines;
use crate::measures::{MEASURES, Turn};
use crate::support::{Samples, print_header, print_row};
use crate::tools::Tool;

pub struct Row {
    name: &'static str,
    measures: [Samples; MEASURES.len()],
}

impl Row {
    pub fn new(tool: &Tool) -> Self {
        Self { name: tool.name(), measures: Default::default() }
    }

    pub fn add(&mut self, turn: Turn) {
        self.measures.iter_mut().zip(turn).for_each(|(samples, value)| samples.add(value));
    }
}

/// The time lost is a difference of two timings, so on a small heap either figure can come out as zero or less.
fn ratio(ours: f64, theirs: f64) -> String {
    if ours > 0.0 && theirs > 0.0 { format!("{:.2}", ours / theirs) } else { "within noise".into() }
}

/// The first row is ours.
pub fn print(rows: &[Row], baselines: &Baselines) {
    print_header("", &MEASURES.map(|(heading, _)| heading));
    for row in rows {
        print_row(row.name, row.measures.iter().zip(MEASURES).map(|(samples, (_, decimals))| samples.show(decimals)));
    }
    if let [ours, peers @ ..] = rows
        && !peers.is_empty()
    {
        let best = |measure: usize| peers.iter().map(|peer| peer.measures[measure].median()).fold(f64::MAX, f64::min);
        let ratios = ours.measures.iter().enumerate().map(|(measure, samples)| ratio(samples.median(), best(measure)));
        print_row("**ckpt ÷ the best peer mode**", ratios);
    }
    println!();
    print_header("physical baseline", &["s"]);
    print_row("copy of the heap", [baselines.copy.show(3)]);
    print_row("write and fsync of the heap", [baselines.write_and_sync.show(3)]);
}
