//! pidfd: a handle on a process.

use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::restore::Restore;
use crate::sys;
use crate::types::TaskId;
use anyhow::{Result, ensure};
use minicbor::{Decode, Encode};
use nix::unistd::Pid;

#[derive(Debug, Encode, Decode)]
pub struct PidFd {
    #[n(0)]
    id: DescriptionId,
    /// Nothing for a process that has been waited for, or is outside the job. After a restart it has ended.
    #[n(1)]
    process: Option<TaskId>,
}

impl Resource for PidFd {
    fn claims(held: &Held) -> bool {
        held.is_anonymous("pidfd") || held.link.to_str().is_some_and(|link| link.starts_with("pidfd:"))
    }

    fn capture(held: &[&Held], _: &Table, capture: &mut Capture) -> Result<Vec<Self>> {
        each(held, |held| {
            ensure!(held.flags & libc::O_EXCL == 0, "it is a handle on a single thread, which cannot be saved");
            Ok(Self { id: held.id, process: capture.tasks.get(&Pid::from_raw(held.info.number("Pid")?)).copied() })
        })
    }

    fn open(&self, restore: &mut Restore) -> Result<Made> {
        if let Some(process) = self.process.and_then(|process| restore.hosts.get(&process)) {
            return Ok(vec![(self.id, sys::pidfd(*process)?)]);
        }
        // SAFETY: the child only exits.
        let nix::unistd::ForkResult::Parent { child } = (unsafe { nix::unistd::fork() })? else { sys::exit_now(0) };
        let handle = sys::pidfd(child);
        nix::sys::wait::waitpid(child, None)?;
        Ok(vec![(self.id, handle?)])
    }
}
