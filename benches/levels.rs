//! What a second level and a key cost the reference heap: `cargo bench --bench levels -- [MIB [TURNS]]`.
//!
//! The drain is capped at 100 MB/s. `SLOW_DIR` names a directory on a device that is itself that slow, to measure an
//! uncapped drain to it too.

#[path = "../tests/main/harness/family.rs"]
mod family;
#[allow(dead_code, reason = "the comparison with peers uses the rest")]
#[path = "peers/heap.rs"]
mod heap;
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use heap::{Heap, Request};
use support::{CKPT, CKPT_RUN, Samples, argument, compile, enter_scratch_directory, print_header, print_row, run};

const DIR: &str = "ck";

struct Setting {
    name: &'static str,
    dir: PathBuf,
    options: &'static [&'static str],
}

impl Setting {
    fn launch(&self, mebibytes: usize) -> Result<Heap> {
        [&self.dir, Path::new("local")].into_iter().for_each(|earlier| _ = fs::remove_dir_all(earlier));
        nix::unistd::sync();
        let mut command = Command::new(CKPT_RUN);
        command.arg("--dir").arg(&self.dir).args(self.options).args(["--", "./heap", &mebibytes.to_string()]);
        let mut heap = Heap::attach(command)?;
        heap.answer().map(|_| heap)
    }

    /// The report, and the seconds that it took.
    fn ask(&self, words: &[&str]) -> Result<(serde_json::Value, f64)> {
        let began = Instant::now();
        let report = run(Command::new(CKPT).args(words).arg(&self.dir).arg("--json"))?;
        Ok((serde_json::from_str(&report)?, began.elapsed().as_secs_f64()))
    }

    /// The seconds that the job loses and that the checkpoint takes, and the megabytes a second of the drain.
    fn running(&self, mebibytes: usize) -> Result<[f64; 3]> {
        let mut heap = self.launch(mebibytes)?;
        let undisturbed = heap.ask(Request::Work)?;
        heap.tell(Request::Work)?;
        std::thread::sleep(Duration::from_millis(200));
        let ((saved, saving), (_, draining)) = (self.ask(&["checkpoint"])?, self.ask(&["flush"])?);
        let megabytes = saved["stored_bytes"].as_f64().context("the report has no size")? / 1e6;
        Ok([heap.answer()? - undisturbed, saving, megabytes / draining])
    }

    /// The seconds of a checkpoint that stops the job, and of a restart from the disk.
    fn stopping(&self, mebibytes: usize) -> Result<[f64; 2]> {
        let heap = self.launch(mebibytes)?;
        let (_, saving) = self.ask(&["checkpoint", "--stop"])?;
        drop(heap);
        let (mut restart, began) = (Command::new(CKPT), Instant::now());
        restart.arg("restart").arg(&self.dir);
        let mut heap = Heap::attach(restart)?;
        let restarting = heap.ask(Request::Ping).map(|_| began.elapsed().as_secs_f64())?;
        ensure!(heap.ask(Request::Verify)? == 1.0, "the heap is wrong after a restart");
        Ok([saving, restarting])
    }
}

/// Each turn takes every setting, so that a drift of the machine does not favour one. Ratios are to the first.
fn compare<const N: usize>(
    settings: &[Setting],
    columns: [&str; N],
    turns: usize,
    take: impl Fn(&Setting) -> Result<[f64; N]>,
) -> Result<()> {
    let mut rows = vec![columns.map(|_| Samples::default()); settings.len()];
    for _ in 0..turns {
        for (setting, row) in settings.iter().zip(&mut rows) {
            row.iter_mut().zip(take(setting)?).for_each(|(samples, value)| samples.add(value));
        }
    }
    print_header("", &columns);
    for (number, (setting, row)) in settings.iter().zip(&rows).enumerate() {
        let cell = |(column, samples): (usize, &Samples)| match (columns[column].ends_with("MB/s"), number) {
            (true, 0) => String::new(),
            (true, _) => samples.show(0),
            (false, 0) => samples.show(3),
            (false, _) => format!("{}, {:.2}×", samples.show(3), samples.median() / rows[0][column].median()),
        };
        print_row(setting.name, row.iter().enumerate().map(cell));
    }
    println!();
    Ok(())
}

fn main() -> Result<()> {
    let (mebibytes, turns) = (argument(0, "the heap's size in MiB", 1024)?, argument(1, "the number of turns", 5)?);
    let slow = env::var_os("SLOW_DIR").map(fs::canonicalize).transpose().context("SLOW_DIR must exist")?;
    let slow = slow.map(|place| tempfile::TempDir::with_prefix_in("ckpt-bench-", place)).transpose()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let _scratch = enter_scratch_directory()?;
    compile("peers/heap.c", "heap")?;
    fs::write("key", rand::random::<[u8; 32]>())?;
    let here = |name, options| Setting { name, dir: DIR.into(), options };

    println!(
        "A heap of {mebibytes} MiB. Median (least–greatest) of {turns} turns, and for the key of twice as many.\n"
    );
    let mut levels = vec![
        here("Local disk alone", &[]),
        here("Drain capped at 100 MB/s", &["--local-dir", "local", "--drain-rate", "100MB"]),
    ];
    levels.extend(slow.iter().map(|place| Setting {
        dir: place.path().join(DIR),
        ..here("Drain to the slow device", &["--local-dir", "local"])
    }));
    compare(&levels, ["job loses, s", "durable after, s", "drain, MB/s"], turns, |setting| setting.running(mebibytes))?;
    let keys = [here("Plain", &[]), here("With a key", &["--key-file", "key"])];
    compare(&keys, ["checkpoint and stop, s", "restart, s"], 2 * turns, |setting| setting.stopping(mebibytes))
}
