//! What the benchmarks share.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

#[allow(dead_code, reason = "some benchmarks only start jobs")]
pub const CKPT: &str = env!("CARGO_BIN_EXE_ckpt");
pub const CKPT_RUN: &str = env!("CARGO_BIN_EXE_ckpt-run");

/// Cargo adds `--bench` to the arguments.
pub fn words() -> impl Iterator<Item = String> {
    env::args().skip(1).filter(|word| word != "--bench")
}

pub fn argument(index: usize, name: &str, default: usize) -> Result<usize> {
    let Some(word) = words().nth(index) else { return Ok(default) };
    word.parse().ok().filter(|&number| number > 0).with_context(|| format!("{name} must be above 0, not {word:?}"))
}

/// Moves to a new directory, which is on a disk even where `/tmp` is not. `TMPDIR` chooses another file system.
pub fn enter_scratch_directory() -> Result<TempDir> {
    let parent = env::var_os("TMPDIR").map_or_else(|| "/var/tmp".into(), PathBuf::from);
    let scratch = TempDir::with_prefix_in("ckpt-bench-", parent)?;
    env::set_current_dir(scratch.path())?;
    Ok(scratch)
}

/// Runs a command to its successful end, and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    let done = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(done.status.success(), "{command:?}: {}\n{}", done.status, String::from_utf8_lossy(&done.stderr));
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

/// A file of `benches/`.
pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("benches").join(name)
}

/// Compiles a C file of `benches/`.
pub fn compile(name: &str, program: &str) -> Result<()> {
    run(Command::new("gcc").args(["-O2", "-pthread", "-o", program]).arg(source(name))).map(drop)
}

/// The values that one measure took, a turn each.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|&known| known < value), value);
    }

    pub fn median(&self) -> f64 {
        (self.0[(self.0.len() - 1) / 2] + self.0[self.0.len() / 2]) / 2.0
    }

    /// The median, with the least and the greatest in brackets.
    #[allow(dead_code, reason = "some benchmarks show only medians")]
    pub fn show(&self, decimals: usize) -> String {
        format!("{:.decimals$} ({:.decimals$}–{:.decimals$})", self.median(), self.0[0], self.0[self.0.len() - 1])
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        let mut samples = Self::default();
        values.into_iter().for_each(|value| samples.add(value));
        samples
    }
}

/// Prints a row of a Markdown table.
pub fn print_row(label: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {label} | {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}

pub fn print_header(label: &str, columns: &[&str]) {
    print_row(label, columns.iter().map(|&column| column.into()));
    println!("|---|{}", "--:|".repeat(columns.len()));
}
