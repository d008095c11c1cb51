//! The terminal that an interactive job was started on.

use crate::capture::Capture;
use crate::proc;
use crate::restore::Restore;
use crate::sys;
use crate::types::TaskId;
use minicbor::{Decode, Encode};
use nix::unistd::{getpgrp, tcgetpgrp, tcsetpgrp};
use std::fs::File;

#[derive(Debug, Encode, Decode)]
pub struct Console {
    /// The kernel's `termios`.
    #[n(0)]
    modes: [u32; 9],
    /// The job's own process group that was in the foreground, as a shell's is.
    #[n(1)]
    foreground: Option<TaskId>,
}

impl Console {
    /// Nothing unless the job is in the foreground of a terminal.
    pub fn capture(capture: &Capture) -> Option<Self> {
        let terminal = File::open("/dev/tty").ok()?;
        let group = tcgetpgrp(&terminal).ok()?;
        let foreground = if group == getpgrp() { None } else { Some(*capture.tasks.get(&group)?) };
        // SAFETY: the request gives the kernel's `termios`.
        Some(Self { modes: unsafe { sys::ioctl(&terminal, libc::TCGETS, [0; 9]) }.ok()?.1, foreground })
    }

    /// Leaves the terminal alone unless the restart is in its foreground.
    pub fn restore(&self, restore: &Restore) {
        let Some(terminal) = File::open("/dev/tty").ok().filter(|terminal| tcgetpgrp(terminal) == Ok(getpgrp())) else {
            return;
        };
        // A program that reads keys one by one has set that up, and puts it back when it ends.
        if self.modes[3] & libc::ICANON == 0 {
            // SAFETY: the request takes the kernel's `termios`.
            _ = unsafe { sys::ioctl(&terminal, libc::TCSETS, self.modes) };
        }
        let leader = self.foreground.and_then(|leader| proc::stat(*restore.hosts.get(&leader)?).ok());
        _ = leader.map(|leader| tcsetpgrp(&terminal, nix::unistd::Pid::from_raw(leader.pgrp)));
    }
}
