//! A disk that a test can fill.

use super::{Process, Sandbox};

/// A file system of 64 MiB at `disk`, in namespaces that last as long as this does.
pub struct SmallDisk<'a> {
    pub sandbox: &'a Sandbox,
    holder: Process,
}

impl<'a> SmallDisk<'a> {
    pub fn new(sandbox: &'a Sandbox) -> Self {
        let mount =
            "mkdir disk && mount -t tmpfs -o size=64m,nr_inodes=200,mode=700 tmpfs disk && echo ready && exec cat";
        let mut holder = sandbox.start(&format!("unshare --map-current-user --keep-caps --mount sh -c '{mount}'"));
        holder.until("the disk is mounted", |holder| holder.stdout().contains("ready"));
        Self { sandbox, holder }
    }

    pub fn within(&self, line: &str) -> String {
        format!("nsenter --target {} --user --mount --wd --preserve-credentials {line}", self.holder.pid())
    }

    pub fn run(&self, line: &str) -> String {
        self.sandbox.succeed(&self.within(line)).stdout
    }
}
