//! What protection costs an MPI job of two ranks: `cargo bench --bench mpi -- [TURNS]`.
//!
//! It needs Debian's `libmpich-dev`, `libopenmpi-dev` and `lammps`. To add the NAS Parallel Benchmarks, set `NPB` to
//! the full path of a directory whose folders `mpich` and `openmpi` hold their programs, named like `cg.B.x`.

#[allow(dead_code, reason = "the other benchmarks use the rest")]
mod support;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use support::{CKPT_RUN, Samples, argument, enter_scratch_directory, print_header, print_row, run, source};

struct Mpi {
    name: &'static str,
    /// The ending of its commands' names.
    suffix: &'static str,
    options: &'static [&'static str],
}

const MPICH: Mpi = Mpi { name: "MPICH", suffix: "mpich", options: &["-bind-to", "core"] };
const OPEN_MPI: Mpi = Mpi { name: "Open MPI", suffix: "openmpi", options: &["--allow-run-as-root", "--oversubscribe"] };

/// The named values in a program's output.
type Values = Result<Vec<(String, f64)>>;

/// Native and protected samples, by row.
struct Table {
    turns: usize,
    rows: BTreeMap<String, [Samples; 2]>,
}

impl Table {
    fn new(turns: usize) -> Self {
        Self { turns, rows: BTreeMap::new() }
    }

    fn measure(&mut self, mpi: &Mpi, ranks: u32, program: &[&str], read: impl Fn(&str) -> Values) -> Result<()> {
        let (launcher, ranks) = (format!("mpirun.{}", mpi.suffix), ranks.to_string());
        let native = [&[launcher.as_str(), "-n", &ranks], mpi.options, program].concat();
        let protected = [&[CKPT_RUN, "--dir", "ck", "--interval", "never", "--"], &native[..]].concat();
        for turn in 0..self.turns {
            // Neither side always runs on the machine as the other has left it.
            for side in [turn % 2, 1 - turn % 2] {
                let line = [&native, &protected][side];
                for (name, value) in read(&run(Command::new(line[0]).args(&line[1..]))?)? {
                    self.rows.entry(format!("{}: {name}", mpi.name)).or_default()[side].add(value);
                }
            }
        }
        Ok(())
    }

    fn print(self, unit: &str, decimals: usize) {
        let columns = ["native", "under `ckpt-run`", "added"].map(|column| format!("{column}, {unit}"));
        println!();
        print_header("", &[&columns[0], &columns[1], &columns[2], "ratio"]);
        for (name, [native, protected]) in self.rows {
            let (added, ratio) = (protected.median() - native.median(), protected.median() / native.median());
            let (added, ratio) = (format!("{added:.decimals$}"), format!("{ratio:.3}×"));
            print_row(&name, [native.show(decimals), protected.show(decimals), added, ratio]);
        }
    }
}

fn named_values(output: &str) -> Values {
    let read = |line: &str| {
        let (name, value) = line.split_once('\t').context("a line of `mpi_calls` has no tab")?;
        Ok((name.to_owned(), value.parse()?))
    };
    output.lines().map(read).collect()
}

/// The time that a program reports for its own work, which leaves out the launch.
fn seconds_after(label: &str, name: &str, output: &str) -> Values {
    let word = output.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(vec![(name.to_owned(), word.with_context(|| format!("{name} does not print {label:?}"))?.parse()?)])
}

fn measure_npb(table: &mut Table, mpi: &Mpi, folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        let file = entry.file_name();
        let Some(name) = file.to_str().and_then(|file| file.strip_suffix(".x")) else { continue };
        // These two need a square number of ranks.
        let ranks = if name.starts_with("bt") || name.starts_with("sp") { 4 } else { 2 };
        table.measure(mpi, ranks, &[&entry.path().to_string_lossy()], |output| {
            ensure!(output.contains(" SUCCESSFUL"), "{name} does not verify:\n{output}");
            seconds_after("Time in seconds =", &format!("NPB {name}"), output)
        })?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let turns = argument(0, "the number of turns", 5)?;
    let _scratch = enter_scratch_directory()?;
    println!("Median (least–greatest) of {turns} turns.");

    let (mut calls, mut bandwidth) = (Table::new(turns), Table::new(turns));
    for mpi in [&MPICH, &OPEN_MPI] {
        run(Command::new(format!("mpicc.{}", mpi.suffix)).args(["-O2", "-o", "calls"]).arg(source("mpi_calls.c")))?;
        calls.measure(mpi, 2, &["./calls"], named_values)?;
        bandwidth.measure(mpi, 2, &["./calls", "bandwidth"], named_values)?;
    }
    calls.print("ns", 1);
    bandwidth.print("MB/s", 0);

    let mut programs = Table::new(turns);
    // Debian builds LAMMPS for Open MPI only.
    fs::copy(source("melt.lmp"), "melt.lmp")?;
    let melt = ["lmp", "-log", "none", "-in", "melt.lmp"];
    programs.measure(&OPEN_MPI, 2, &melt, |output| seconds_after("Loop time of", "LAMMPS melt", output))?;
    if let Some(top) = env::var_os("NPB") {
        for mpi in [&MPICH, &OPEN_MPI] {
            measure_npb(&mut programs, mpi, &Path::new(&top).join(mpi.suffix))?;
        }
    }
    programs.print("s", 3);
    Ok(())
}
