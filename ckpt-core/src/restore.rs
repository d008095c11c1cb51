//! What the parts of a restore share.

use crate::contents::Loader;
use crate::descriptors::{DescriptionId, Inherited};
use crate::files::Opened;
use crate::image::Image;
use crate::remote::Remote;
use crate::types::{PathMap, TaskId};
use crate::witness::Witness;
use anyhow::{Context, Result};
use nix::unistd::Pid;
use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub struct Restore<'a> {
    pub image: &'a Image,
    pub loader: Loader<'a>,
    pub map: &'a PathMap,
    pub files: Opened,
    pub witness: &'a mut Witness,
    /// The descriptors that the restart was given. Restoring replaces each stream that goes on in its earlier file.
    pub inherited: Vec<Inherited>,
    /// What the user should be told.
    pub notes: &'a mut Vec<String>,
    /// Each live process, parked in its agent.
    pub remotes: HashMap<TaskId, Remote>,
    /// Each process's id on this host.
    pub hosts: HashMap<TaskId, Pid>,
    /// Each task's id in the job's PID namespace.
    pub inner: HashMap<TaskId, i32>,
    /// The real id of each System V object, by its kind and the id that the job knows.
    pub system_v: HashMap<(u64, i32), i32>,
    pub descriptions: HashMap<DescriptionId, OwnedFd>,
}

impl Restore<'_> {
    pub fn remote(&self, process: TaskId) -> Result<&Remote> {
        self.remotes.get(&process).with_context(|| format!("the image has no process {process}"))
    }

    pub fn inner(&self, task: TaskId) -> i32 {
        self.inner.get(&task).copied().unwrap_or(task.0)
    }

    pub fn description(&self, id: DescriptionId) -> Result<BorrowedFd<'_>> {
        Ok(self.descriptions.get(&id).context("the image names a descriptor that it does not have")?.as_fd())
    }
}
