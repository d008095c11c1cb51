//! The settings of a process as a whole.

use crate::arch::{ARCH_GET_XCOMP_PERM, ARCH_REQ_XCOMP_PERM, vector::TILE_DATA};
use crate::call;
use crate::capture::Job;
use crate::freeze::Parked;
use crate::proc::{self, Fields};
use crate::remote::{Call, Remote, Reply, data, room, string};
use crate::types::{BytePath, Bytes, PathMap};
use anyhow::{Context, Result, ensure};
use libc::*;
use minicbor::{Decode, Encode};
use nix::sys::resource::{Resource, getrlimit};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const LIMITS: u32 = 16;
/// The barriers that a process must register for. Each is registered by the command with twice its number.
const BARRIERS: [i32; 3] = [
    MEMBARRIER_CMD_PRIVATE_EXPEDITED,
    MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
    MEMBARRIER_CMD_PRIVATE_EXPEDITED_RSEQ,
];
/// Settings that are files in `/proc`, each with what its value needs in front to be written back.
const PROC_SETTINGS: [(&str, &str); 2] = [("oom_score_adj", ""), ("coredump_filter", "0x")];
/// The limits that can end a job which has run well under higher ones, with their letters for `ulimit`.
const VITAL_LIMITS: [(Resource, char); 6] = [
    (Resource::RLIMIT_CPU, 't'),
    (Resource::RLIMIT_FSIZE, 'f'),
    (Resource::RLIMIT_DATA, 'd'),
    (Resource::RLIMIT_STACK, 's'),
    (Resource::RLIMIT_NOFILE, 'n'),
    (Resource::RLIMIT_AS, 'v'),
];

#[derive(Debug, Encode, Decode)]
pub struct Attributes {
    /// Nothing if it has been removed.
    #[n(0)]
    pub directory: Option<BytePath>,
    #[n(1)]
    umask: u32,
    /// Each resource's soft and hard limit.
    #[n(2)]
    limits: Vec<[u64; 2]>,
    #[n(3)]
    personality: u64,
    #[n(4)]
    subreaper: bool,
    #[n(5)]
    no_huge_pages: bool,
    #[n(6)]
    dumpable: bool,
    #[n(7)]
    barriers: Vec<i32>,
    /// Whether it may use the processor's matrix tiles.
    #[n(8)]
    tiles: bool,
    /// The user and system nanoseconds that it has used, and that the children which it has waited for have.
    #[n(9)]
    pub cpu: [[u64; 2]; 2],
    /// Each of [`PROC_SETTINGS`] that the job has changed. The others are the restart's.
    #[cbor(n(10), default)]
    proc_settings: Vec<Option<Bytes>>,
}

impl Attributes {
    pub fn capture(parked: &Parked, status: &Fields, keeper: &Fields, job: &Job) -> Result<Self> {
        let (remote, task) = (&parked.remote, parked.remote.pid);
        let as_launched = |keys: &[&str]| keys.iter().all(|key| status.get(key) == keeper.get(key));
        ensure!(as_launched(&["Uid", "Gid"]), "it runs as another user or group");
        ensure!(
            as_launched(&["Seccomp", "Seccomp_filters"]),
            "it has installed a seccomp filter, which cannot be read back"
        );
        ensure!(proc::link(task, "root")? == Path::new("/"), "it has changed its root directory");
        let removed = std::fs::metadata(proc::path(task, "cwd")).is_ok_and(|directory| directory.nlink() == 0);
        let [personality, subreaper, no_huge_pages, dumpable, tiles, own, children] = remote.each([
            call!(SYS_personality, u32::MAX),
            call!(SYS_prctl, PR_GET_CHILD_SUBREAPER, room(4)),
            call!(SYS_prctl, PR_GET_THP_DISABLE),
            call!(SYS_prctl, PR_GET_DUMPABLE),
            call!(SYS_arch_prctl, ARCH_GET_XCOMP_PERM, room(8)).may_fail(),
            call!(SYS_getrusage, RUSAGE_SELF, room(size_of::<rusage>())),
            call!(SYS_getrusage, RUSAGE_CHILDREN, room(size_of::<rusage>())),
        ])?;
        let barriers = remote.run(BARRIERS.map(|barrier| call!(SYS_membarrier, barrier).may_fail()))?;
        let history = job.history(status.number("NStgid")?);
        let used = |usage: Reply, earlier: [u64; 2]| {
            let times: [[u64; 2]; 2] = usage.get();
            // Rounded up, since the process's clock counts nanoseconds.
            [0, 1].map(|kind| {
                earlier[kind]
                    + times[kind][0] * 1_000_000_000
                    + (times[kind][1] + u64::from(times[kind] != [0, 0])) * 1000
            })
        };
        let changed = |(name, _): (&str, _)| {
            let [own, given] = [task, job.keeper].map(|task| proc::read(task, name).ok());
            own.filter(|own| given.is_some_and(|given| given != *own)).map(Bytes::from)
        };
        Ok(Self {
            directory: (!removed).then_some((&proc::link(task, "cwd")?).into()),
            umask: status.radix("Umask", 8)? as u32,
            limits: current_limits(remote)?,
            personality: personality.result as u64,
            subreaper: subreaper.get::<i32>() != 0,
            no_huge_pages: no_huge_pages.result != 0,
            dumpable: dumpable.result != 0,
            barriers: BARRIERS
                .into_iter()
                .zip(barriers)
                .filter_map(|(barrier, reply)| reply.ok().map(|_| barrier))
                .collect(),
            tiles: tiles.get::<u64>() >> TILE_DATA & 1 != 0,
            cpu: [used(own, history.process_cpu), used(children, history.children_cpu)],
            proc_settings: PROC_SETTINGS.map(changed).into(),
        })
    }

    /// What is best set while the process has one thread.
    pub fn restore(&self, remote: &Remote, map: &PathMap) -> Result<()> {
        match self.directory.as_ref().map(|directory| map.apply(directory)) {
            Some(directory) => remote
                .one(call!(SYS_chdir, string(&directory)))
                .with_context(|| format!("cannot enter {}", directory.display()))?,
            None => remote.one(call!(SYS_chdir, string(tempfile::tempdir()?.path())))?,
        };
        for ((name, prefix), value) in PROC_SETTINGS.into_iter().zip(&self.proc_settings) {
            // The restart may be held to a higher score than the job had.
            _ = value
                .as_ref()
                .map(|value| std::fs::write(proc::path(remote.pid, name), [prefix.as_bytes(), value].concat()));
        }
        let calls = [
            call!(SYS_umask, self.umask),
            call!(SYS_personality, self.personality).may_fail(),
            call!(SYS_prctl, PR_SET_CHILD_SUBREAPER, self.subreaper),
            call!(SYS_prctl, PR_SET_THP_DISABLE, self.no_huge_pages),
        ];
        let barriers = self.barriers.iter().map(|barrier| call!(SYS_membarrier, barrier * 2));
        let tiles = self.tiles.then(|| call!(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, TILE_DATA));
        remote.run(calls.into_iter().chain(barriers).chain(tiles)).map(drop)
    }

    fn limit(&self, resource: Resource) -> u64 {
        self.limits.get(resource as usize).map_or(0, |[soft, _]| *soft)
    }

    pub fn stack_limit(&self) -> u64 {
        self.limit(Resource::RLIMIT_STACK)
    }

    /// The `ulimit` letters of the limits that this restart must lower, and that matter.
    pub fn lowered_limits(&self) -> impl Iterator<Item = char> {
        let is_lowered = |resource| getrlimit(resource).is_ok_and(|(_, ceiling)| ceiling < self.limit(resource));
        VITAL_LIMITS.into_iter().filter(move |(resource, _)| is_lowered(*resource)).map(|(_, letter)| letter)
    }

    /// What would get in the way of restoring the rest. No limit can be higher than the restart's own hard limit.
    pub fn last_calls(&self, remote: &Remote) -> Result<Vec<Call>> {
        let limits = (0..LIMITS).zip(self.limits.iter().zip(current_limits(remote)?));
        let limits = limits.map(|(resource, (saved, [_, ceiling]))| {
            call!(SYS_prlimit64, 0, resource, data(&saved.map(|limit| limit.min(ceiling))), 0)
        });
        Ok(limits.chain([call!(SYS_prctl, PR_SET_DUMPABLE, self.dumpable)]).collect())
    }
}

fn current_limits(remote: &Remote) -> Result<Vec<[u64; 2]>> {
    Ok(remote
        .run((0..LIMITS).map(|resource| call!(SYS_prlimit64, 0, resource, 0, room(16))))?
        .iter()
        .map(Reply::get)
        .collect())
}
