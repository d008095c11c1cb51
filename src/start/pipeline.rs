//! What reads a job's output in a batch script's pipeline. It is not saved, and a requeue starts it afresh.

use super::outlets::outlet;
use ckpt_core::descriptors::Outlet;
use ckpt_core::proc;
use nix::unistd::Pid;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

/// How long the reader is given to open its files.
const START: Duration = Duration::from_millis(100);

pub enum Reader {
    /// There is none, or it only appends to files.
    Harmless,
    /// It is `tee`, and can be given again what this file had.
    Tee(Outlet),
    /// What it has made of the output is lost with each requeue.
    Forgetful,
}

fn stream(process: Pid, number: i32) -> Option<(u64, u64)> {
    proc::path(process, &format!("fd/{number}")).metadata().ok().map(|found| (found.dev(), found.ino()))
}

/// Follows the standard output of this process, which is a descendant of the script's `shell`.
pub fn reader(shell: Pid) -> Reader {
    let is_piped = |process| {
        let is_pipe = proc::path(process, "fd/1").metadata().is_ok_and(|found| found.file_type().is_fifo());
        is_pipe && stream(process, 1) != stream(shell, 1)
    };
    let (mut writer, mut verdict) = (Pid::this(), Reader::Harmless);
    _ = is_piped(writer).then(|| std::thread::sleep(START));
    let mut others = if is_piped(writer) { proc::descendants(shell) } else { Vec::new() };
    while is_piped(writer) {
        // The shell itself reads a command substitution.
        let Some(place) = others.iter().position(|other| stream(*other, 0) == stream(writer, 1)) else {
            return Reader::Forgetful;
        };
        let (next, is_first) = (others.swap_remove(place), writer == Pid::this());
        let is_own =
            |number: &i32| *number > 0 && [1, 2].iter().all(|theirs| stream(next, *number) != stream(shell, *theirs));
        let files = proc::numbers(next, "fd")
            .unwrap_or_default()
            .into_iter()
            .filter(is_own)
            .filter_map(|number| outlet(next, number));
        match files.into_iter().find(|file| !file.appends) {
            Some(file) if is_first && proc::stat(next).is_ok_and(|stat| stat.comm == "tee") => {
                verdict = Reader::Tee(file)
            }
            Some(_) => return Reader::Forgetful,
            None => {}
        }
        writer = next;
    }
    verdict
}
