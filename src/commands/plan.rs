//! `ckpt plan`: the best interval, what it leaves of the time, and the most reliable nodes.

use super::diagnose::record_so_far;
use crate::arguments::Plan;
use crate::control::Report;
use crate::job::JobDir;
use crate::output::printable;
use anyhow::{Context, Result};
use ckpt_policy::plan::{History, Law, host_list, plan as best};
use serde_json::json;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

fn read(file: &Path) -> Result<History> {
    let mut bytes = Vec::new();
    std::fs::File::open(file)?.take(History::MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    History::read(&bytes)
}

fn rounded(time: Duration) -> humantime::FormattedDuration {
    let unit = if time.as_secs() >= 6 * 3600 { 3600.0 } else { 1.0 };
    humantime::format_duration(Duration::from_secs_f64((time.as_secs_f64() / unit).round() * unit))
}

pub fn plan(given: &Plan, open: impl FnOnce() -> Result<JobDir>) -> Result<Report> {
    let about = |file: &Path| format!("cannot use {}", file.display());
    let history =
        given.failures.as_deref().map(|file| read(file).with_context(|| about(file)).map(|history| (history, file)));
    let history = history.transpose()?;
    let job = match (&given.target.dir, given.cost) {
        (None, Some(_)) => None,
        (None, None) => Some(open().context("give --cost, or a job that has measured it")?),
        (Some(_), _) => Some(open()?),
    };
    let chronicle = job.as_ref().map(record_so_far).transpose()?.map(|record| record.chronicle).unwrap_or_default();
    let cost =
        given.cost.or(chronicle.cost()).context("the job has no checkpoint to take the cost from; give --cost")?;
    let law = match (given.mtbf, &history) {
        (Some(mtbf), _) => Law::exponential(mtbf),
        (None, Some((history, file))) => history.law(given.nodes.map(Into::into)).with_context(|| about(file))?,
        (None, None) => Law::of_job(&chronicle.spells(), Law::default()),
    };
    let count = given.nodes.map(|count| count.get() as usize);
    let nodes = history
        .as_ref()
        .map(|(history, file)| history.most_reliable(count).with_context(|| about(file)))
        .transpose()?
        .unwrap_or_default();
    let shunned = history.map(|(history, _)| history.unreliable()).unwrap_or_default();
    let best = best(cost, law);
    let kind = if law.shape() == 1.0 { "exponential".into() } else { format!("Weibull, shape {:.2}", law.shape()) };
    let option = |title: &str, nodes: &[String]| {
        (!nodes.is_empty()).then(|| format!("\n{title}={}", printable(host_list(nodes))))
    };
    let text = format!(
        "interval: {}\nefficiency: {:.1}%\ncost of a checkpoint: {:.2} s\nmean time between failures: {} ({kind}){}{}",
        rounded(best.interval),
        100.0 * best.efficiency,
        cost.as_secs_f64(),
        rounded(law.mtbf()),
        option("most reliable nodes: --nodelist", &nodes).filter(|_| count.is_some()).unwrap_or_default(),
        option("unreliable nodes: --exclude", &shunned).unwrap_or_default(),
    );
    let json = json!({
        "interval_seconds": best.interval.as_secs_f64().round() as u64, "efficiency": best.efficiency, "nodes": nodes,
        "nodelist": host_list(&nodes), "unreliable_nodes": shunned,
        "cost_seconds": cost.as_secs_f64(), "mtbf_seconds": law.mtbf().as_secs_f64(), "shape": law.shape(),
    });
    Ok(Report { json, text })
}
