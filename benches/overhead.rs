//! What protection costs a running job: `cargo bench --bench overhead -- [TURNS]`.

mod support;

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use support::{CKPT_RUN, Samples, argument, compile, enter_scratch_directory, print_header, print_row, run};

const STARTS_A_TURN: u32 = 20;

fn native(program: &str) -> Command {
    Command::new(program)
}

fn protected(program: &str) -> Command {
    let mut command = Command::new(CKPT_RUN);
    command.args(["--dir", "ck", "--", program]);
    command
}

/// The nanoseconds of each call, and of a whole run of a program that does nothing.
fn measure(launch: fn(&str) -> Command) -> Result<Vec<(String, f64)>> {
    let mut times = Vec::new();
    for line in run(&mut launch("./calls"))?.lines() {
        let (name, nanoseconds) = line.split_once('\t').context("a line of `calls` has no tab")?;
        times.push((name.to_owned(), nanoseconds.parse()?));
    }
    let began = Instant::now();
    for _ in 0..STARTS_A_TURN {
        run(&mut launch("/bin/true"))?;
    }
    times.push(("start-up and exit".into(), (began.elapsed() / STARTS_A_TURN).as_nanos() as f64));
    Ok(times)
}

fn main() -> Result<()> {
    let turns = argument(0, "the number of turns", 5)?;
    let _scratch = enter_scratch_directory()?;
    compile("calls.c", "calls")?;

    let mut results: BTreeMap<String, [Samples; 2]> = BTreeMap::new();
    for _ in 0..turns {
        for (side, launch) in [native, protected].into_iter().enumerate() {
            for (name, nanoseconds) in measure(launch)? {
                results.entry(name).or_default()[side].add(nanoseconds);
            }
        }
    }

    println!("Median (least–greatest) of {turns} turns.\n");
    print_header("", &["native, ns", "under `ckpt-run`, ns", "added, ns", "ratio"]);
    for (name, [native, protected]) in results {
        let (added, ratio) = (protected.median() - native.median(), protected.median() / native.median());
        print_row(&name, [native.show(1), protected.show(1), format!("{added:.1}"), format!("{ratio:.2}×")]);
    }
    Ok(())
}
