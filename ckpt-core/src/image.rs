//! Everything that a checkpoint holds. `docs/format.md` describes how it is stored.

use crate::arch::cpu::Level;
use crate::console::Console;
use crate::contents::{Content, ContentId, Kind};
use crate::descriptors::{Description, DescriptionId, Object};
use crate::files::{File, Role};
use crate::ipc::SystemV;
use crate::memory::{Backing, Mapping};
use crate::process::{Life, Live, Process};
use crate::types::{BytePath, Bytes, Span, TaskId};
use anyhow::{Context, Result, bail, ensure};
use minicbor::{Decode, Encode};
use std::collections::{BTreeSet, HashSet};

/// Written before the image. A reader refuses an image that needs a higher one.
const FORMAT: u32 = 1;
/// Where user space ends with five levels of page tables.
const ADDRESS_END: u64 = 1 << 56;

#[derive(Debug, Default, Encode, Decode)]
pub struct Image {
    /// Parents come before their children.
    #[n(0)]
    pub processes: Vec<Process>,
    #[n(1)]
    pub descriptions: Vec<Description>,
    #[n(2)]
    pub objects: Vec<Object>,
    #[n(3)]
    pub files: Vec<File>,
    #[n(4)]
    pub contents: Vec<Content>,
    #[n(5)]
    pub system_v: Vec<SystemV>,
    #[n(6)]
    pub scratch_directories: Vec<BytePath>,
    #[n(7)]
    pub surroundings: Surroundings,
    /// The segment of the journal that starts at this checkpoint.
    #[n(8)]
    pub segment: u64,
    /// Files that others were seen to append to.
    #[n(9)]
    pub shared_files: Vec<BytePath>,
    /// What the supervisor of a rank keeps of its own.
    #[n(10)]
    pub annex: Option<Bytes>,
    /// For each standard stream, the start of a line that Slurm had yet to be given.
    #[cbor(n(11), default)]
    pub unended: Vec<(i32, Bytes)>,
}

/// What lay around the job.
#[derive(Debug, Default, Encode, Decode)]
pub struct Surroundings {
    /// The parent of the job's top process and of its orphans.
    #[n(0)]
    pub keeper: TaskId,
    #[n(1)]
    pub top: TaskId,
    /// The process group and session that the job was started in, or 0 if it could not see them.
    #[n(2)]
    pub group: TaskId,
    #[n(3)]
    pub session: TaskId,
    /// The job's monotonic and boot clocks, in nanoseconds.
    #[n(4)]
    pub clocks: [u64; 2],
    /// The cores that it was given.
    #[n(5)]
    pub cores: Vec<u32>,
    /// The instruction sets that it may be using.
    #[n(6)]
    pub cpu_features: BTreeSet<String>,
    #[n(7)]
    pub boot: String,
    #[n(8)]
    pub cpu_level: Option<Level>,
    #[n(9)]
    pub console: Option<Console>,
}

/// Whether each span runs forwards, after the one before it and no further than `end`.
fn are_in_order(spans: impl Iterator<Item = Span>, end: u64) -> bool {
    spans.flat_map(|span| [span.start, span.end]).chain([end]).is_sorted()
}

impl Image {
    pub fn encode(&self) -> Result<Vec<u8>> {
        self.check().context("the image makes no sense")?;
        Ok(minicbor::to_vec((FORMAT, self))?)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut decoder = minicbor::Decoder::new(bytes);
        let format = decoder.array().and_then(|_| decoder.u32()).context("the image cannot be understood")?;
        ensure!(
            format <= FORMAT,
            "the image is in format {format}, and this ckpt reads up to {FORMAT}; use a newer ckpt"
        );
        let image: Self = decoder.decode().context("the image cannot be understood")?;
        image.check().context("the image makes no sense").map(|()| image)
    }

    /// What is taken for granted by all that index it, walk its tree or size anything by it.
    fn check(&self) -> Result<()> {
        let (all, mut seen): (HashSet<_>, _) =
            (self.processes.iter().map(|process| process.id).collect(), HashSet::from([self.surroundings.keeper]));
        for Process { id, parent, .. } in &self.processes {
            ensure!(seen.contains(parent) || !all.contains(parent), "pid {id} comes before its parent");
            ensure!(seen.insert(*id), "it has pid {id} twice");
        }
        let has = |content: Option<ContentId>| content.is_none_or(|id| id.0 < self.contents.len());
        for file in &self.files {
            ensure!(
                has(file.content) && are_in_order(file.covered.iter().copied(), file.stamp.size),
                "it lacks the contents of {}",
                file.path.display()
            );
        }
        for (Process { id, .. }, Live { memory, threads, descriptors, .. }) in self.live() {
            let is_backed = |mapping: &Mapping| match mapping.backing {
                Backing::File { file, .. } => file.0 < self.files.len(),
                _ => true,
            };
            ensure!(
                memory.mappings.iter().all(|mapping| has(mapping.content) && is_backed(mapping))
                    && are_in_order(memory.mappings.iter().map(|mapping| mapping.span), ADDRESS_END)
                    && are_in_order(memory.vdso.parts.iter().copied(), ADDRESS_END),
                "pid {id} has an impossible mapping"
            );
            ensure!(!threads.is_empty(), "pid {id} has no thread");
            descriptors.list.iter().try_for_each(|descriptor| self.description(descriptor.description).map(drop))?;
        }
        Ok(())
    }

    pub fn description(&self, id: DescriptionId) -> Result<&Description> {
        self.descriptions.get(id.0).context("the image names a descriptor that it does not have")
    }

    /// The private pages that its processes held, and the memory that they shared.
    pub fn memory_bytes(&self) -> u64 {
        let private = self.live().flat_map(|(_, live)| &live.memory.mappings).map(|mapping| mapping.resident);
        let in_memory = self
            .files
            .iter()
            .filter(|file| matches!(file.role, Role::Memory { .. }) || file.path.starts_with("/dev/shm"));
        let shared = in_memory.filter_map(|file| file.content).chain(self.system_v.iter().filter_map(SystemV::content));
        private.chain(shared.filter_map(|id| self.contents.get(id.0)).map(Content::bytes)).fold(0, u64::saturating_add)
    }

    /// The files that the job may rewrite, and that are too large to be put back if it does.
    pub fn unprotected_files(&self) -> impl Iterator<Item = &std::path::Path> {
        let is_whole = |file: &&File| file.covered.first().is_some_and(|span| span.start == 0);
        let is_hashed = |file: &&File| file.content.is_some_and(|id| self.contents[id.0].kind == Kind::Hashed);
        self.files
            .iter()
            .filter(|file| matches!(file.role, Role::Output { .. }))
            .filter(is_whole)
            .filter(is_hashed)
            .map(|file| &*file.path)
    }

    /// What a restart makes anew for this image alone, though processes outside it may share it.
    pub fn private_objects(&self) -> BTreeSet<String> {
        let shared = self.live().flat_map(|(_, live)| &live.memory.mappings).filter(|mapping| mapping.shared);
        let files = shared.filter_map(|mapping| {
            if let Backing::File { file, .. } = mapping.backing { self.files.get(file.0) } else { None }
        });
        let nameless = files.filter(|file| matches!(file.role, Role::Memory { .. } | Role::Deleted));
        let memory = nameless.map(|file| format!("the memory of {} (inode {})", file.path.display(), file.stamp.inode));
        memory.chain(self.system_v.iter().map(SystemV::name)).collect()
    }

    /// Has the processes that do the work come back stopped, for a debugger.
    pub fn stop_leaves(&mut self) {
        let parents: HashSet<_> = self.processes.iter().map(|process| process.parent).collect();
        for process in self.processes.iter_mut().filter(|process| !parents.contains(&process.id)) {
            if let Life::Live(live) = &mut process.life {
                live.stopped = true;
            }
        }
    }

    /// For a checkpoint that answers a `SIGTERM`, which the restarted job is not to get.
    pub fn forget_termination(&mut self, signal: i32) -> Result<()> {
        for process in &mut self.processes {
            match &mut process.life {
                Life::Live(live) => live.signals.forget(signal),
                Life::Zombie(status) if *status == signal => {
                    bail!("the signal has already ended pid {} ({})", process.id, process.name)
                }
                Life::Zombie(_) => {}
            }
        }
        Ok(())
    }

    pub fn live(&self) -> impl Iterator<Item = (&Process, &Live)> {
        self.processes.iter().filter_map(|process| Some((process, process.live()?)))
    }
}
