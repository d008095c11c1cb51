//! Where a command stands: in which scheduler's job, and among which other ranks.

use super::outlets::Outlets;
use crate::batch::Line;
use crate::job::lines::{Mark, Sign, Signpost};
use crate::ranks::{environment, outside};
use anyhow::Result;
use ckpt_policy::scheduler::Allocation;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Names the job's directory, when ckpt starts itself again for a retry or an older checkpoint.
pub const CONTINUES_IN: &str = "CKPT_CONTINUES_IN";

/// Is set for a restart that is only to show whether a failure comes back.
pub const EXPERIMENT: &str = "CKPT_EXPERIMENT";

pub struct Place {
    pub is_experiment: bool,
    pub line: Option<Arc<Line>>,
    pub signpost: Option<Signpost>,
    pub continues_in: Option<PathBuf>,
    pub outlets: Outlets,
    pub mark: Mark,
}

impl Place {
    /// `first` is the directory that the command names, or that its identity leads to. The caller has one thread.
    pub fn new(line: Option<Arc<Line>>, first: &Path) -> Self {
        let continues_in = std::env::var_os(CONTINUES_IN).map(PathBuf::from);
        let is_experiment = std::env::var_os(EXPERIMENT).is_some();
        [CONTINUES_IN, EXPERIMENT].into_iter().for_each(|name| environment::set(name, None));
        let outlets = if super::is_follower() { Outlets::default() } else { Outlets::find(line.as_deref()) };
        let mark = line.as_ref().map(|line| {
            let output = outlets.files[0]
                .as_ref()
                .map(|file| file.path.clone())
                .or_else(|| Path::new("/proc/self/fd/1").canonicalize().ok());
            let shell = line.shell().filter(|_| !line.allocation.is_task);
            let given = shell.and_then(|shell| ckpt_core::proc::read(shell, "environ").ok()).unwrap_or_default();
            Mark::here(&line.allocation, &output.unwrap_or_default(), &given)
        });
        _ = line.as_ref().map(|line| line.is_forgetful.store(outlets.is_forgetful, Relaxed));
        Self {
            signpost: outside::signpost(first, line.as_deref()),
            line,
            continues_in,
            is_experiment,
            outlets,
            mark: mark.unwrap_or_default(),
        }
    }

    pub fn allocation(&self) -> Option<&Allocation> {
        self.line.as_ref().map(|line| &line.allocation)
    }

    /// The same, if this is a line that has yet to find its place among those of a batch script.
    pub fn in_script(&self) -> Option<&Allocation> {
        let can_tell_ranks = outside::rank().is_none() || self.signpost.is_some();
        self.allocation().filter(|allocation| allocation.is_batch && can_tell_ranks && self.continues_in.is_none())
    }

    /// From now on a failure leaves work half done.
    pub fn commit(&self) {
        _ = self.line.as_ref().map(|line| line.is_under_way.store(true, Relaxed));
    }

    pub fn show(&self, sign: Sign) {
        _ = self.signpost.as_ref().map(|signpost| signpost.put_up(sign));
    }

    /// Other ranks end as this one does, if no job has been run.
    pub fn conclude(&self, run: impl FnOnce() -> Result<u8>) -> Result<u8> {
        let outcome = run();
        self.show(Sign::Exit(*outcome.as_ref().unwrap_or(&crate::REFUSED)));
        outcome
    }
}
