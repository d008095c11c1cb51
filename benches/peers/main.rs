//! The reference heap and real programs under `ckpt` and its peers, beside the physical limits, as root:
//! `cargo bench --bench peers -- [MIB [TURNS [TABLE...]]]`. The tables are `loss`, `full`, `heap` and each program's name.
//!
//! The programs are Debian's `lammps`, `gromacs`, `python3-numpy` and `default-jdk-headless`. `NPB` adds CG, as it does
//! for the `mpi` benchmark.
//!
//! `PEER_DMTCP` names the `bin` directory of DMTCP, `PEER_DMTCP_FORKED` that of a DMTCP compiled with
//! `FORKED_CHECKPOINTING` defined, and `PEER_CRIU` the `criu` program, which needs root. Any may be left unset.

mod baselines;
#[path = "../../tests/main/harness/family.rs"]
mod family;
mod heap;
mod images;
#[path = "../../tests/cluster/limit.rs"]
mod limit;
mod measures;
mod network;
mod programs;
mod report;
#[path = "../support/mod.rs"]
mod support;
mod tools;

use anyhow::Result;
use baselines::Baselines;
use measures::{CYCLE, LOSSES, cycle, loss_on_a_full_node, loss_with_room};
use report::compare;
use support::{argument, compile, enter_scratch_directory, words};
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

    let (heap, tables) = (format!("./heap {mebibytes}"), words().skip(2).collect::<Vec<_>>());
    let is_wanted = |table: &str| tables.is_empty() || tables.iter().any(|wanted| wanted == table);
    let tools: Vec<&Tool> = tools.iter().collect();
    println!("A heap of {mebibytes} MiB. Median (least–greatest) of {turns} turns.\n");
    if is_wanted("loss") {
        compare("heap", &LOSSES[..1], &tools, turns, |tool| Ok(vec![loss_with_room(tool, &heap)?]))?;
    }
    if is_wanted("full") {
        compare("heap", &LOSSES[1..], &tools, turns, |tool| Ok(vec![loss_on_a_full_node(tool, &heap, mebibytes)?]))?;
    }
    if is_wanted("heap") {
        compare("heap", &CYCLE, &tools, turns, |tool| cycle(tool, &heap))?;
    }
    for (name, program) in programs::prepare()?.into_iter().filter(|(name, _)| is_wanted(name)) {
        compare(name, &CYCLE, &tools, turns, |tool| cycle(tool, &program))?;
    }
    let mut baselines = Baselines::default();
    (0..turns).try_for_each(|_| baselines.take(mebibytes))?;
    report::print(&baselines);
    Ok(())
}
