//! The namespaces that give a restarted job its old process ids and clocks, with no privilege.

use crate::fork::{close_all_but, fork, pipe, rename};
use anyhow::{Context, Result, ensure};
use ckpt_core::sys::nanoseconds;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::wait::{wait, waitpid};
use nix::unistd::{getegid, geteuid};
use std::fs;

pub const LAST_PID: &str = "/proc/sys/kernel/ns_last_pid";
const CLOCKS: [libc::clockid_t; 2] = [libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME];

#[derive(Clone, Debug, PartialEq)]
pub enum Isolation {
    /// The job has its own ids. `clocks` says whether it has its own monotonic clocks too.
    Namespaces { clocks: bool },
    /// The reason why it has not.
    Unavailable(String),
}

/// Makes the next process or thread in this PID namespace get `id`.
pub fn next_id(id: i32) -> Result<()> {
    fs::write(LAST_PID, (id - 1).to_string()).context("process ids cannot be chosen here")
}

/// What is to be added to this process's monotonic and boot clocks to make them read `wanted` now.
pub fn clock_offsets(wanted: [u64; 2]) -> [i64; 2] {
    [0, 1].map(|index| wanted[index] as i64 - nanoseconds(CLOCKS[index]) as i64)
}

/// Runs `body` in a grandchild that is the first process of new namespaces, and that ends, with all in them, when its
/// children have. If they cannot be made, nothing runs.
pub fn isolate(clocks: [u64; 2], highest_id: i32, body: impl FnOnce() -> Result<()>) -> Result<Isolation> {
    let (news, reporter) = pipe()?;
    let report = |text: &str| _ = nix::unistd::write(&reporter, text.as_bytes());
    let maker = fork(|| {
        let made = enter().and_then(|()| {
            let has_clocks = set_clocks(clocks).is_ok();
            fork(|| {
                rename(c"ckpt-init");
                if let Err(error) = furnish(highest_id) {
                    return report(&format!("{error:#}"));
                }
                report(if has_clocks { "+" } else { "-" });
                if body().is_ok() {
                    close_all_but(&[]);
                    _ = std::env::set_current_dir("/");
                    while wait().is_ok() {}
                }
            })
        });
        _ = made.inspect_err(|error| report(&format!("{error:#}")));
    })?;
    drop(reporter);
    waitpid(maker, None)?;
    let mut text = [0; 512];
    let length = nix::unistd::read(&news, &mut text)?;
    Ok(match &text[..length] {
        b"+" | b"-" => Isolation::Namespaces { clocks: text[0] == b'+' },
        reason => Isolation::Unavailable(String::from_utf8_lossy(reason).into_owned()),
    })
}

/// What a restart on this node would get.
pub fn probe() -> Result<Isolation> {
    isolate([0; 2].map(|_| nanoseconds(libc::CLOCK_BOOTTIME)), 2, || Ok(()))
}

/// Root needs no user namespace, and would lose its access to others' files in one.
fn enter() -> Result<()> {
    let (wanted, user, group) = (CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS, geteuid(), getegid());
    if unshare(wanted).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | wanted).context("user namespaces are denied here")?;
        let maps = [
            ("setgroups", "deny".into()),
            ("uid_map", format!("{user} {user} 1")),
            ("gid_map", format!("{group} {group} 1")),
        ];
        maps.iter()
            .try_for_each(|(file, text)| fs::write(format!("/proc/self/{file}"), text))
            .context("user namespaces are restricted here")?;
    }
    // Mounts made outside, by an automounter say, still come in; the new `/proc` must not go out.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_SLAVE | MsFlags::MS_REC, None::<&str>)
        .context("mounting is denied here")
}

fn set_clocks(wanted: [u64; 2]) -> Result<()> {
    const FILE: &str = "/proc/self/timens_offsets";
    unshare(CloneFlags::from_bits_retain(libc::CLONE_NEWTIME))?;
    // Offsets count from the host's clocks, which this process's own may differ from.
    let own = fs::read_to_string(FILE)?;
    let lines = own.lines().zip(clock_offsets(wanted)).zip(CLOCKS).map(|((line, offset), clock)| {
        let total = line
            .split_whitespace()
            .skip(1)
            .fold(0, |total, part| total * 1_000_000_000 + part.parse::<i64>().unwrap_or(0))
            + offset;
        format!("{clock} {} {}\n", total.div_euclid(1_000_000_000), total.rem_euclid(1_000_000_000))
    });
    Ok(fs::write(FILE, lines.collect::<String>())?)
}

fn furnish(highest_id: i32) -> Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), "/proc", Some("proc"), flags, None::<&str>)
        .context("a PID namespace cannot have its own /proc here")?;
    let limit: i32 = fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse()?;
    ensure!(highest_id < limit, "its id {highest_id} is beyond this node's kernel.pid_max");
    next_id(2)
}
