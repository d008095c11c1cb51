//! `ckpt doctor`: what this node allows, found by trying it.

use crate::control::Report;
use anyhow::Result;
use ckpt_core::arch::cpu;
use ckpt_core::sys;
use ckpt_restart::isolation::{self, Isolation};
use nix::unistd::Pid;
use serde_json::{Map, Value};
use std::process::{Command, Stdio};

fn can_trace() -> Result<bool> {
    let mut child = Command::new("/bin/sh").args(["-c", "read line"]).stdin(Stdio::piped()).spawn()?;
    let traced = nix::sys::ptrace::seize(Pid::from_raw(child.id() as i32), nix::sys::ptrace::Options::empty());
    child.kill().and_then(|()| child.wait())?;
    Ok(traced.is_ok())
}

/// Whether the kernel has the calls that it offers to checkpointers. Asking for this size needs them all.
fn can_restore() -> bool {
    let mut size = 0u32;
    // SAFETY: there is room for the size.
    let sized = unsafe { libc::prctl(libc::PR_SET_MM, libc::PR_SET_MM_MAP_SIZE, &raw mut size, 0, 0) } == 0;
    sized && sys::differ([Pid::this(); 2], sys::KCMP_VM).is_some()
}

pub fn doctor() -> Result<Report> {
    let (has_ids, has_clocks, why) = match isolation::probe()? {
        Isolation::Namespaces { clocks } => (true, clocks, String::new()),
        Isolation::Unavailable(why) => (false, false, format!("{why}; ")),
    };
    let huge_pages = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|modes| !modes.contains("[never]"));
    let without_ids = format!(
        "{why}ids are translated, and static and Go programs, priority-inheriting mutexes and held robust ones cannot be restarted here"
    );
    let findings = [
        ("kernel_support", "kcmp and PR_SET_MM_MAP", can_restore(), "no job can be checkpointed or restarted here"),
        (
            "ptrace",
            "ptrace",
            can_trace()?,
            "threads are stopped with a signal, and static programs and stopped processes cannot be checkpointed here",
        ),
        ("pid_namespaces", "PID namespaces", has_ids, without_ids.as_str()),
        (
            "time_namespaces",
            "time namespaces",
            has_clocks,
            "monotonic clocks are adjusted in libc, which static and Go programs bypass",
        ),
        ("huge_pages", "transparent huge pages", huge_pages, "pauses and restarts take several times as long"),
    ];
    let features = Vec::from_iter(cpu::features());
    let lines = findings
        .iter()
        .map(|(_, name, has, lack)| if *has { format!("yes  {name}\n") } else { format!("no   {name}: {lack}\n") });
    let text = format!(
        "{}\nA job started here can be restarted on a processor with: {}",
        lines.collect::<String>(),
        features.join(" ")
    );
    let mut json: Map<String, Value> =
        findings.iter().map(|(key, _, has, _)| (key.to_string(), (*has).into())).collect();
    json.insert("cpu_features".into(), features.into());
    Ok(Report { json: json.into(), text })
}
