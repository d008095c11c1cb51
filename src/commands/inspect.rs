//! `ckpt inspect`: what a checkpoint holds, and where its bytes went.

use crate::control::Report;
use crate::job::JobDir;
use crate::output::{printable, size};
use anyhow::{Context, Result};
use ckpt_core::contents::{ContentId, Kind};
use ckpt_core::files::{File, Role};
use ckpt_core::image::Image;
use ckpt_core::memory::{Backing, Mapping};
use ckpt_core::process::Process;
use ckpt_storage::{CheckpointId, Reader};
use serde::Serialize;
use std::collections::HashSet;
use std::fmt::Write;

#[derive(Serialize)]
struct ProcessView {
    /// Nothing outside MPI, or for a script around it.
    rank: Option<u32>,
    pid: i32,
    parent: i32,
    name: String,
    state: &'static str,
    threads: Vec<ThreadView>,
    mappings: Vec<MappingView>,
    descriptors: Vec<DescriptorView>,
}

#[derive(Serialize)]
struct ThreadView {
    tid: i32,
    name: String,
}

#[derive(Serialize)]
struct MappingView {
    range: String,
    mode: String,
    name: String,
    memory_bytes: u64,
    stored_bytes: u64,
}

#[derive(Serialize)]
struct DescriptorView {
    fd: i32,
    name: String,
}

#[derive(Serialize)]
struct FileView {
    path: String,
    role: &'static str,
    size_bytes: u64,
    stored_bytes: u64,
}

struct Viewer<'a> {
    image: &'a Image,
    reader: &'a Reader,
    rank: Option<u32>,
}

impl Viewer<'_> {
    /// The space that its chunks take, whichever checkpoint first wrote them.
    fn stored(&self, content: Option<ContentId>) -> u64 {
        let content =
            content.and_then(|id| self.image.contents.get(id.0)).filter(|content| content.kind == Kind::Stored);
        let chunks: HashSet<_> =
            content.iter().flat_map(|content| &content.extents).map(|extent| extent.chunk).collect();
        chunks.into_iter().filter_map(|chunk| self.reader.stored_len(chunk)).map(u64::from).sum()
    }

    fn process(&self, process: &Process) -> ProcessView {
        let live = process.live();
        let threads = live
            .iter()
            .flat_map(|live| &live.threads)
            .map(|thread| ThreadView { tid: thread.id.0, name: String::from_utf8_lossy(&thread.name).into_owned() });
        let descriptors = live.iter().flat_map(|live| {
            let named = live
                .descriptors
                .list
                .iter()
                .map(|own| (own.number, self.image.descriptions[own.description.0].name.display().to_string()));
            named
                .chain(live.descriptors.rings.iter().map(|number| (*number, "io_uring".into())))
                .map(|(fd, name)| DescriptorView { fd, name })
        });
        ProcessView {
            rank: self.rank,
            pid: process.id.0,
            parent: process.parent.0,
            name: process.name.clone(),
            state: live.map_or("zombie", |live| if live.stopped { "stopped" } else { "running" }),
            threads: threads.collect(),
            mappings: live.iter().flat_map(|live| &live.memory.mappings).map(|mapping| self.mapping(mapping)).collect(),
            descriptors: descriptors.collect(),
        }
    }

    fn mapping(&self, mapping: &Mapping) -> MappingView {
        let rights = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        let rights = rights.map(|(letter, right)| if mapping.protection & right != 0 { letter } else { '-' });
        let name = match mapping.backing {
            Backing::Anonymous => String::new(),
            Backing::File { file, .. } => self.image.files[file.0].path.display().to_string(),
            Backing::Segment { id, .. } => format!("System V segment {id}"),
            Backing::Ring => "io_uring".into(),
        };
        let mode = rights.into_iter().chain([if mapping.shared { 's' } else { 'p' }]).collect();
        MappingView {
            range: mapping.span.to_string(),
            mode,
            name,
            memory_bytes: mapping.resident,
            stored_bytes: self.stored(mapping.content),
        }
    }

    fn file(&self, file: &File) -> FileView {
        let role = match file.role {
            Role::Source => "read",
            Role::Library => "library",
            Role::Output { .. } => "written",
            Role::Stream { .. } => "stream",
            Role::Deleted => "deleted",
            Role::Memory { .. } => "memory",
        };
        FileView {
            path: file.path.display().to_string(),
            role,
            size_bytes: file.stamp.size,
            stored_bytes: self.stored(file.content),
        }
    }
}

pub fn inspect(dir: &JobDir, from: Option<CheckpointId>) -> Result<Report> {
    let ledger = dir.ledger()?;
    let id = from.or(ledger.newest()).with_context(|| format!("{} holds no checkpoint", dir.name.display()))?;
    let (checkpoint, mut processes, mut files) = (ledger.get(id)?, Vec::new(), Vec::new());
    let (summary, ways) = (&checkpoint.summary, checkpoint.directions_here());
    let ranks = summary
        .shards
        .iter()
        .zip(&ways[1..])
        .flat_map(|(shard, way)| shard.ranks.iter().map(move |rank| (Some(*rank), way)));
    let mut parts: Vec<_> = [(None, &ways[0])].into_iter().chain(ranks).collect();
    parts.sort_by_key(|(rank, _)| *rank);
    for (rank, way) in parts {
        let reader = way
            .reader(dir, rank.unwrap_or(0))
            .map_err(|error| crate::levels::flush::explain(checkpoint, error.into()))?;
        let image = Image::decode(reader.body())?;
        let viewer = Viewer { image: &image, reader: &reader, rank };
        processes.extend(image.processes.iter().map(|process| viewer.process(process)));
        files.extend(image.files.iter().map(|file| viewer.file(file)));
    }

    let mut text = format!(
        "checkpoint {id}, taken {}: {} of memory, {} written\n",
        summary.date(),
        size(summary.totals.memory_bytes),
        size(summary.totals.stored_bytes)
    );
    for ProcessView { rank, pid, parent, name, state, threads, mappings, descriptors } in &processes {
        let rank = rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        writeln!(text, "\n{rank}pid {pid} ({}), {state}, child of {parent}", printable(name))?;
        threads.iter().try_for_each(|thread| writeln!(text, "  thread {} {}", thread.tid, printable(&thread.name)))?;
        descriptors
            .iter()
            .try_for_each(|descriptor| writeln!(text, "  fd {} {}", descriptor.fd, printable(&descriptor.name)))?;
        for MappingView { range, mode, name, memory_bytes, stored_bytes } in mappings {
            writeln!(
                text,
                "  {range} {mode} {:>10} in {:>10}  {}",
                size(*memory_bytes),
                size(*stored_bytes),
                printable(name)
            )?;
        }
    }
    text += "\nfiles\n";
    for FileView { path, role, size_bytes, stored_bytes } in &files {
        writeln!(text, "  {role:<8}{:>10} in {:>10}  {}", size(*size_bytes), size(*stored_bytes), printable(path))?;
    }
    Ok(Report {
        json: serde_json::json!({"checkpoint": checkpoint.json(), "id": id.0, "processes": processes, "files": files}),
        text,
    })
}
