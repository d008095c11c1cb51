//! Finds the files that a job's output ends up in, when something outside the job forwards it there.
//!
//! A requeue truncates them like any other, so checkpoints store them.

use super::pipeline::{self, Reader};
use crate::batch::Line;
use crate::ranks::streams::{self, is_launcher};
use crate::ranks::{environment, outside};
use anyhow::Result;
use ckpt_core::descriptors::{Inherited, Outlet};
use ckpt_core::proc::{self, Fields};
use nix::unistd::Pid;
use std::cell::LazyCell;
use std::os::unix::fs::MetadataExt;

#[derive(Default)]
pub struct Outlets {
    /// For standard output and standard error.
    pub files: [Option<Outlet>; 2],
    /// Whether the output feeds something that a requeue would start afresh, and that no checkpoint can make up for.
    pub is_forgetful: bool,
}

/// The file that a process writes to through this descriptor.
pub fn outlet(process: Pid, number: i32) -> Option<Outlet> {
    let path = proc::link(process, &format!("fd/{number}")).ok().filter(|path| path.is_absolute() && path.is_file())?;
    let flags = Fields::of_descriptor(process, number).and_then(|about| about.radix("flags", 8)).ok()? as i32;
    (flags & libc::O_ACCMODE != libc::O_RDONLY).then_some(Outlet { path, appends: flags & libc::O_APPEND != 0 })
}

/// Whether this is still the stream that the launcher has made, rather than a pipeline's within a task.
fn is_as_launched(number: i32) -> bool {
    let inode = |process| proc::path(process, &format!("fd/{number}")).metadata().ok().map(|stream| stream.ino());
    let is_task =
        |process: &Pid| proc::read(*process, "environ").is_ok_and(|entries| environment::marks_task(&entries));
    proc::ancestors(Pid::this())
        .take_while(is_task)
        .all(|process| is_launcher(process) || inode(process) == inode(Pid::this()))
}

impl Outlets {
    pub fn find(line: Option<&Line>) -> Self {
        let (is_task, shell) = (line.is_some_and(|line| line.allocation.is_task), line.and_then(Line::shell));
        let is_launched = is_task || environment::mpi_place().is_some();
        let launcher =
            is_launched.then(|| proc::ancestors(Pid::this()).filter(|process| is_launcher(*process)).last()).flatten();
        let forwarded = LazyCell::new(|| {
            line.filter(|_| is_task).map(|line| line.scheduler.task_outputs(&line.allocation)).unwrap_or_default()
        });
        let find = |number: i32| {
            proc::path(Pid::this(), &format!("fd/{number}"))
                .metadata()
                .ok()
                .filter(|own| !own.is_file() && own.rdev() != libc::makedev(1, 3))?;
            let of_scheduler = || {
                forwarded[number as usize - 1]
                    .clone()
                    .filter(|(path, _)| path.is_file())
                    .map(|(path, appends)| Outlet { path, appends })
            };
            let of_launcher = launcher.and_then(|launcher| outlet(launcher, number)).or_else(of_scheduler);
            of_launcher
                .filter(|file| file.appends || is_as_launched(number))
                .or_else(|| outlet(shell?, number).filter(|file| file.appends))
        };
        let files = [1, 2].map(find);
        match shell.filter(|_| !is_launched).map(pipeline::reader) {
            None | Some(Reader::Harmless) => Self { files, is_forgetful: false },
            Some(Reader::Forgetful) => Self { files, is_forgetful: true },
            // What `tee` is given reaches the script's own output too.
            Some(Reader::Tee(file)) => {
                let [output, errors] = files;
                let errors = errors.filter(|errors| output.is_none_or(|output| output.path != errors.path));
                Self { files: [Some(file), errors], is_forgetful: false }
            }
        }
    }

    /// What this process was given. The caller has one thread.
    pub fn inherited(&self) -> Result<Vec<Inherited>> {
        let mut inherited = Inherited::all()?;
        for given in inherited.iter_mut().filter(|given| matches!(given.number, 1 | 2) && given.is_channel()) {
            given.outlet = self.files[given.number as usize - 1].clone();
        }
        Ok(inherited)
    }

    /// The same as a job gets it. If that is a launcher's stand-in, rank 0 has a supervisor of its own.
    pub fn for_job(&self) -> Result<Vec<Inherited>> {
        let inherited = self.inherited()?;
        let unplaced = streams::unplaced(&inherited);
        if outside::rank().is_some() { Ok(inherited) } else { streams::relayed(inherited, &unplaced) }
    }
}
