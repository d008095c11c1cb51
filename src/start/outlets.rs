//! Finds the files that a job's output ends up in, when something outside the job forwards it there.
//!
//! A requeue truncates them like any other, so checkpoints store them.

use crate::batch::Line;
use anyhow::Result;
use ckpt_core::descriptors::{Inherited, Outlet};
use ckpt_core::proc::{self, Fields};
use ckpt_policy::scheduler::Forwarder;
use nix::unistd::Pid;
use std::cell::LazyCell;
use std::os::unix::fs::MetadataExt;

fn is_launcher(process: &Pid) -> bool {
    proc::read(*process, "cmdline")
        .is_ok_and(|words| words.split(|byte| *byte == 0).next().is_some_and(ckpt_abi::mpi::is_launcher))
}

fn outlet(process: Pid, number: i32) -> Option<Outlet> {
    let path = proc::link(process, &format!("fd/{number}")).ok().filter(|path| path.is_absolute() && path.is_file())?;
    let flags = Fields::read(process, &format!("fdinfo/{number}")).and_then(|about| about.radix("flags", 8)).ok()?;
    Some(Outlet { path, appends: flags & libc::O_APPEND as u64 != 0 })
}

/// Whether this is still the stream that the launcher has made, rather than a pipeline's within a task.
fn is_as_launched(number: i32) -> bool {
    let inode = |process| proc::path(process, &format!("fd/{number}")).metadata().ok().map(|stream| stream.ino());
    let is_task = |process: &Pid| {
        proc::read(*process, "environ").is_ok_and(|entries| crate::ranks::environment::marks_task(&entries))
    };
    proc::ancestors(Pid::this())
        .take_while(is_task)
        .all(|process| is_launcher(&process) || inode(process) == inode(Pid::this()))
}

/// What this process was given. The caller has one thread.
pub fn inherited(line: Option<&Line>) -> Result<Vec<Inherited>> {
    let mut inherited = Inherited::all()?;
    let is_task = line.is_some_and(|line| line.allocation.is_task);
    let forwarder = LazyCell::new(|| {
        line.filter(|_| is_task).map(|line| line.scheduler.forwarder(&line.allocation)).unwrap_or_default()
    });
    let launcher = LazyCell::new(|| {
        let is_launched = is_task || crate::ranks::environment::mpi_place().is_some();
        let above = is_launched.then(|| proc::ancestors(Pid::this()).filter(is_launcher).last()).flatten();
        above.or_else(|| forwarder.launcher.map(Pid::from_raw).filter(is_launcher))
    });
    for given in inherited.iter_mut().filter(|given| matches!(given.number, 1 | 2) && given.is_channel()) {
        let number = given.number;
        let of_launcher = launcher
            .and_then(|launcher| outlet(launcher, number))
            .filter(|outlet| outlet.appends || is_as_launched(number));
        let of_script = || outlet(line?.shell()?, number).filter(|outlet| outlet.appends);
        let of_job = || {
            let Forwarder { files, .. } = &*forwarder;
            files
                .get(number as usize - 1)
                .filter(|path| path.is_file())
                .map(|path| Outlet { path: path.clone(), appends: true })
        };
        given.outlet = of_launcher.or_else(of_script).or_else(of_job);
    }
    Ok(inherited)
}
