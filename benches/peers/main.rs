//! The reference heap under `ckpt` and its peers, beside the physical limits:
//! `cargo bench --bench peers -- [MIB [TURNS]]`.
//!
//! `PEER_DMTCP` names the `bin` directory of DMTCP, `PEER_DMTCP_FORKED` that of a DMTCP compiled with
//! `FORKED_CHECKPOINTING` defined, and `PEER_CRIU` the `criu` program, which needs root. Any may be left unset.

mod baselines;
#[path = "../../tests/main/harness/family.rs"]
mod family;
mod heap;
mod images;
mod measures;
mod network;
mod report;
#[path = "../support/mod.rs"]
mod support;
mod tools;

use anyhow::{Context, Result};
use baselines::Baselines;
use report::Row;
use support::{argument, compile, enter_scratch_directory};
use tools::Tool;

fn main() -> Result<()> {
    let (mebibytes, turns) = (argument(0, "the heap's size in MiB", 1024)?, argument(1, "the number of turns", 3)?);
    let tools = Tool::available()?;
    if tools.iter().any(Tool::listens_on_the_network) {
        network::leave()?;
    }
    // DMTCP's coordinator and image writers leave their parents, and must still be found when the job is killed.
    nix::sys::prctl::set_child_subreaper(true)?;
    let _scratch = enter_scratch_directory()?;
    compile("peers/heap.c", "heap")?;

    // Each turn takes every tool, so that a drift of the machine does not favour one.
    let mut rows: Vec<Row> = tools.iter().map(Row::new).collect();
    let mut baselines = Baselines::default();
    for turn in 1..=turns {
        for (tool, row) in tools.iter().zip(&mut rows) {
            eprintln!("turn {turn} of {turns}: {}", tool.name());
            row.add(measures::take(tool, mebibytes).with_context(|| format!("cannot measure {}", tool.name()))?);
        }
        baselines.take(mebibytes)?;
    }

    println!("A heap of {mebibytes} MiB. Median (least–greatest) of {turns} turns.\n");
    report::print(&rows, &baselines);
    Ok(())
}
