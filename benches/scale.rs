//! How each command grows with its input: `cargo bench --bench scale -- [TURNS] [SHAPE]`.
//!
//! Each shape is timed at a tenth of its size and in full. The ranks need Debian's `libopenmpi-dev`.

#[path = "../tests/main/harness/family.rs"]
mod family;
#[allow(dead_code, reason = "the comparison with peers uses the rest")]
#[path = "peers/heap.rs"]
mod heap;
mod support;

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use heap::{Heap, Request};
use support::{
    CKPT, CKPT_RUN, Samples, argument, compile, enter_scratch_directory, print_header, print_row, run, source,
};

const SHAPES: [(&str, [usize; 2]); 8] = [
    ("small", [1, 10]),
    ("heap", [1024, 10240]),
    ("threads", [1000, 10_000]),
    ("descriptors", [1000, 10_000]),
    ("mappings", [6000, 60_000]),
    ("processes", [50, 500]),
    ("files", [10_000, 100_000]),
    ("ranks", [3, 32]),
];
const OF_A_JOB: [&str; 7] =
    ["checkpoint, ms", "changes, ms", "second, ms", "fourth, ms", "its pause, ms", "restart, ms", "supervisor, MiB"];
const COMMANDS: [&str; 8] = ["checkpoint", "list", "status", "verify", "flush", "report", "restart", "prune"];

fn milliseconds<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let began = Instant::now();
    work().map(|outcome| (outcome, began.elapsed().as_secs_f64() * 1e3))
}

fn ckpt(words: &[&str]) -> Result<(serde_json::Value, f64)> {
    let (report, time) = milliseconds(|| run(Command::new(CKPT).args(words).args(["ck", "--json"])))?;
    Ok((serde_json::from_str(&report)?, time))
}

fn launch(shape: &str, count: usize, options: &[&str]) -> Result<Heap> {
    ["ck", "files", "local"].into_iter().for_each(|earlier| _ = fs::remove_dir_all(earlier));
    nix::unistd::sync();
    let program = match shape {
        "small" | "heap" => format!("./heap {count}"),
        "ranks" => format!("mpirun.openmpi --allow-run-as-root --oversubscribe -n {count} ./ranks ranks 0"),
        _ => format!("./shapes {shape} {count}"),
    };
    let mut command = Command::new(CKPT_RUN);
    command.args(["--dir", "ck", "--interval", "never"]).args(options).arg("--").args(program.split(' '));
    let mut job = Heap::attach(command)?;
    job.answer().map(|_| job)
}

fn restart() -> Result<f64> {
    let mut command = Command::new(CKPT);
    command.args(["restart", "ck"]);
    milliseconds(|| Heap::attach(command).and_then(|mut job| job.ask(Request::Ping).map(|_| job))).map(|(_, time)| time)
}

/// The job changes again after its last checkpoint, so that the restart has that to undo.
fn job(shape: &str, count: usize) -> Result<Vec<f64>> {
    let mut job = launch(shape, count, &[])?;
    let (first, changes) = (ckpt(&["checkpoint"])?.1, milliseconds(|| job.ask(Request::Touch))?.1);
    let second = ckpt(&["checkpoint"])?.1;
    job.ask(Request::Touch).and_then(|_| ckpt(&["checkpoint"])).and_then(|_| job.ask(Request::Touch))?;
    let (report, fourth) = ckpt(&["checkpoint"])?;
    let status = fs::read_to_string(format!("/proc/{}/status", job.pid()))?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<f64>().ok());
    job.ask(Request::Touch)?;
    drop(job);
    let pause = report["pause_seconds"].as_f64().context("the report has no pause")?;
    Ok(vec![
        first,
        changes,
        second,
        fourth,
        pause * 1e3,
        restart()?,
        peak.context("the supervisor has ended")? / 1024.0,
    ])
}

fn history(count: usize) -> Result<Vec<f64>> {
    let (mut job, mut last) = (launch("small", 10, &["--keep", "100000", "--local-dir", "local"])?, 0.0);
    for _ in 0..count {
        job.ask(Request::Touch)?;
        last = ckpt(&["checkpoint"])?.1;
        ckpt(&["flush"])?;
    }
    drop(job);
    let time = |command: &str| match command {
        "checkpoint" => Ok(last),
        "restart" => restart(),
        "prune" => ckpt(&["prune", "--keep", "2"]).map(|(_, time)| time),
        _ => ckpt(&[command]).map(|(_, time)| time),
    };
    COMMANDS.into_iter().map(time).collect()
}

fn print_growth(
    name: &str,
    counts: [usize; 2],
    turns: usize,
    measure: impl Fn(usize) -> Result<Vec<f64>>,
) -> Result<()> {
    let mut medians = Vec::new();
    for count in counts {
        let turns = (0..turns)
            .map(|_| measure(count))
            .collect::<Result<Vec<_>>>()
            .with_context(|| format!("{count} {name}"))?;
        let median = |column: usize| turns.iter().map(|turn| turn[column]).collect::<Samples>().median();
        medians.push((0..turns[0].len()).map(median).collect::<Vec<_>>());
    }
    let cells = medians[0].iter().zip(&medians[1]).map(|(small, large)| format!("{small:.0} → {large:.0}"));
    print_row(&format!("{name}: {} → {}", counts[0], counts[1]), cells);
    Ok(())
}

fn main() -> Result<()> {
    let turns = argument(0, "the number of turns", 3)?;
    let only = support::words().nth(1);
    let is_wanted = |name: &str| only.as_ref().is_none_or(|only| only == name);
    let _scratch = enter_scratch_directory()?;
    compile("peers/heap.c", "heap")?;
    compile("shapes.c", "shapes")?;
    run(Command::new("mpicc.openmpi").args(["-O2", "-DRANKS", "-o", "ranks"]).arg(source("shapes.c")))?;
    nix::sys::prctl::set_child_subreaper(true)?;

    println!("Medians of {turns} turns.\n");
    print_header("", &OF_A_JOB);
    for (shape, counts) in SHAPES.into_iter().filter(|(shape, _)| is_wanted(shape)) {
        print_growth(shape, counts, turns, |count| job(shape, count))?;
    }
    if is_wanted("checkpoints") {
        println!();
        print_header("ms", &COMMANDS);
        print_growth("checkpoints", [100, 1000], 1, history)?;
    }
    Ok(())
}
