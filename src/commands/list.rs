//! `ckpt list`: a job's checkpoints, oldest first.

use crate::control::Report;
use crate::job::JobDir;
use crate::output::{alert, size};
use anyhow::Result;

pub fn list(dir: &JobDir) -> Result<Report> {
    let row = |[id, date, processes, threads, memory, written, pause, save, levels]: [&str; 9]| {
        format!(
            "{id:>4}  {date:<20}  {processes:>9}  {threads:>7}  {memory:>10}  {written:>10}  {pause:>7}  {save:>7}  {levels}\n"
        )
    };
    let (mut entries, mut text) =
        (Vec::new(), row(["id", "created", "processes", "threads", "memory", "written", "pause", "save", "levels"]));
    for (id, entry) in dir.ledger()?.entries {
        match entry {
            Ok(checkpoint) => {
                let (summary, totals) = (&checkpoint.summary, checkpoint.summary.totals);
                let [pause, save] = [totals.pause, summary.save].map(|time| format!("{:.2} s", time.as_secs_f64()));
                let [id, processes, threads] =
                    [id.0, totals.processes, totals.threads].map(|number| number.to_string());
                let ([memory, written], levels) =
                    ([totals.memory_bytes, totals.stored_bytes].map(size), checkpoint.levels().join(", "));
                text += &row([&id, &summary.date(), &processes, &threads, &memory, &written, &pause, &save, &levels]);
                entries.push(checkpoint.json());
            }
            Err(error) if error.is_damage() => alert(format_args!("checkpoint {id} is left out: {error}")),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(Report { text: if entries.is_empty() { "no checkpoints".into() } else { text }, json: entries.into() })
}
