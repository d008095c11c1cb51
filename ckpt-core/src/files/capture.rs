//! Decides, from how the job uses each file, how much of it a checkpoint keeps.

use super::{File, FileId, REWRITABLE_LIMIT, Role, SMALL_LIMIT, Stamp};
use crate::contents::{Content, ContentId, Kind, Origin, Saver, Window};
use crate::proc::{self, Area, Memory};
use crate::types::{PAGE, Span};
use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::{Pid, Whence, lseek};
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The end of a large output is hashed, to tell it from another file that is as long.
const TAIL: u64 = 64 << 10;
/// Hashing inputs only spares a refusal when they are touched or copied, so a checkpoint spends no more on it than this.
const INPUT_BUDGET: u64 = 256 << 20;
/// Up to this many files are synced one by one; more, by file system.
const FEW: usize = 64;

/// The contents of files that had not changed lately at the last checkpoint, which the next need not read again.
#[derive(Default)]
pub struct Known {
    contents: HashMap<Key, Content>,
    expected: Vec<(Key, ContentId)>,
}

type Key = (Stamp, Vec<Span>, Kind);

impl Known {
    pub fn learn(&mut self, contents: &[Content]) {
        let learnt = self.expected.drain(..).map(|(key, id)| (key, contents[id.0].clone()));
        self.contents = learnt.filter(|(_, content)| content.kind != Kind::Unknown).collect();
    }
}

#[derive(Default)]
struct Usage {
    path: PathBuf,
    stamp: Stamp,
    mode: u32,
    named: bool,
    /// A way to the file through a descriptor of ours.
    reach: Option<PathBuf>,
    seals: Option<i32>,
    held: bool,
    writes: bool,
    /// It may also read back what it has written.
    rewrites: bool,
    seeks: bool,
    mapped_for_writing: bool,
    executable: bool,
    /// For a standard stream that is written, whether others may write to it too.
    stream: Option<bool>,
    sought: Option<i32>,
    scratch: bool,
    /// Its state when the job read it.
    input: Option<Stamp>,
    mapped: Vec<Span>,
    /// For a file with no name: memory that shows it, the address of its offset 0 there, and the offsets shown.
    views: Vec<(Arc<Memory>, u64, Vec<Span>)>,
}

/// The files of a job that is being captured.
#[derive(Default)]
pub struct Files {
    usages: Vec<Usage>,
    by_inode: HashMap<(u64, u64), FileId>,
    /// Directories in which the job may have given a file another name.
    pub haunts: Vec<PathBuf>,
}

/// The path that a link in `/proc` gives, if the file can still be found by it, or else its name in one of `others`.
/// Programs link a file under a new name, and remove the one that they have opened.
fn name_of<'a>(link: &Path, inode: u64, others: impl Iterator<Item = &'a Path>) -> Option<(PathBuf, Metadata)> {
    let found = |path: PathBuf| {
        // NFS gives a removed file that is still open a name of this kind.
        let is_hidden = path.file_name().is_some_and(|name| name.as_bytes().starts_with(b".nfs"));
        path.symlink_metadata().ok().filter(|file| file.ino() == inode && !is_hidden).map(|file| (path, file))
    };
    let entries = others.flat_map(fs::read_dir).flatten().flatten();
    [link.to_owned()]
        .into_iter()
        .chain(entries.filter(|entry| entry.ino() == inode).map(|entry| entry.path()))
        .find_map(found)
}

fn without_deleted(link: &Path) -> PathBuf {
    let bytes = link.as_os_str().as_bytes();
    std::ffi::OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).into()
}

impl Files {
    fn enter(&mut self, key: (u64, u64), new: impl FnOnce() -> Usage) -> (FileId, &mut Usage) {
        let id = *self.by_inode.entry(key).or_insert_with(|| {
            self.usages.push(new());
            FileId(self.usages.len() - 1)
        });
        (id, &mut self.usages[id.0])
    }

    fn enter_named(&mut self, path: &Path, file: &Metadata) -> (FileId, &mut Usage) {
        let new = || Usage {
            path: path.to_owned(),
            stamp: Stamp::of(file),
            mode: file.mode(),
            named: true,
            ..Usage::default()
        };
        self.enter((file.dev(), file.ino()), new)
    }

    /// Enters a file that is open. `fd` is ours, and stays open while the job is frozen.
    pub fn opened(&mut self, fd: impl AsFd, flags: i32) -> Result<FileId> {
        let reach = proc::own(&fd);
        let (link, file) = (fs::read_link(&reach)?, fs::metadata(&reach)?);
        let has_it = |dir: &&Path| file.nlink() > 0 && dir.metadata().is_ok_and(|dir| dir.dev() == file.dev());
        let others = link.parent().into_iter().chain(self.haunts.iter().map(PathBuf::as_path)).filter(has_it);
        let name = name_of(&link, file.ino(), others).map(|(name, _)| name);
        let (id, usage) = self.enter_named(name.as_deref().unwrap_or(&without_deleted(&link)), &file);
        let access = if flags & libc::O_PATH != 0 { libc::O_RDONLY } else { flags & libc::O_ACCMODE };
        let (writes, appends) = (access != libc::O_RDONLY, flags & libc::O_APPEND != 0);
        usage.reach.get_or_insert(reach);
        usage.named &= name.is_some();
        usage.seals = is_memfd(&link).then(|| fcntl(&fd, FcntlArg::F_GET_SEALS).ok()).flatten();
        usage.held = true;
        usage.writes |= writes;
        usage.seeks |= writes && !appends;
        usage.rewrites |= access == libc::O_RDWR && !appends;
        Ok(id)
    }

    /// Enters a standard stream, before any other use of its file. `fd` stays open until the job ends.
    pub fn stream(&mut self, fd: impl AsFd, flags: i32, shared: bool) -> Result<FileId> {
        let id = self.opened(fd, flags)?;
        let usage = &mut self.usages[id.0];
        match flags & libc::O_ACCMODE {
            libc::O_RDONLY => usage.input = Some(usage.stamp),
            _ => usage.stream = Some(shared && usage.stream != Some(false)),
        }
        Ok(id)
    }

    /// Enters a file that a stream is forwarded to, unless the job has it itself.
    pub fn forwarded(&mut self, path: &Path, sought: Option<i32>) {
        if path.metadata().is_ok_and(|file| self.find(&file).is_none()) {
            super::refill::await_launcher(path);
            if let Ok(file) = path.metadata() {
                let usage = self.enter_named(path, &file).1;
                (usage.stream, usage.sought) = (Some(true), sought);
            }
        }
    }

    /// Enters a file that a launcher has opened for the job's output, as one that the job appends to.
    pub fn written_for_job(&mut self, path: &Path) {
        if let Some(file) = path.metadata().ok().filter(|file| self.find(file).is_none()) {
            self.enter_named(path, &file).1.writes = true;
        }
    }

    /// Enters a file that is mapped. Gives nothing if it is a device. `visible` tells which of the mapping's addresses
    /// show the file's own bytes.
    pub fn mapped(
        &mut self,
        task: Pid,
        area: &Area,
        memory: &Arc<Memory>,
        visible: impl FnOnce() -> Result<Vec<Span>>,
    ) -> Result<Option<FileId>> {
        let key = (area.device, area.inode);
        let id = match self.by_inode.get(&key) {
            Some(id) => *id,
            None => {
                let escaped = area.name.as_os_str().as_bytes().contains(&b'\\');
                let link =
                    if escaped { proc::link(task, &format!("map_files/{}", area.span))? } else { area.name.clone() };
                // The kernel gives shared memory that has no file a name in one of these.
                let beside =
                    link.parent().filter(|dir| area.shared && ![Path::new("/"), Path::new("/dev")].contains(dir));
                let id = match name_of(&link, area.inode, beside.into_iter()) {
                    Some((_, file)) if !file.is_file() => return Ok(None),
                    Some((path, file)) => self.enter_named(&path, &file).0,
                    None => {
                        let path = without_deleted(&link);
                        ensure!(
                            path != link || !area.shared || !area.has("mw"),
                            "it maps {}, which cannot be found",
                            link.display()
                        );
                        let stamp = Stamp { device: area.device, inode: area.inode, ..Stamp::default() };
                        self.enter(key, || Usage { path, stamp, mode: 0o700, ..Usage::default() }).0
                    }
                };
                // On some file systems `maps` gives another device than `stat` does.
                *self.by_inode.entry(key).or_insert(id)
            }
        };
        let (usage, origin) = (&mut self.usages[id.0], area.span.start.wrapping_sub(area.offset));
        usage.held = true;
        usage.mapped.push(Span::at(area.offset, area.span.length()));
        usage.executable |= area.protection & libc::PROT_EXEC != 0;
        usage.mapped_for_writing |= area.shared && area.has("mw");
        if !usage.named && usage.reach.is_none() {
            usage.stamp.size = usage.stamp.size.max(area.offset + area.span.length());
            let offsets = visible()?.into_iter().map(|span| Span::at(span.start.wrapping_sub(origin), span.length()));
            usage.views.push((memory.clone(), origin, offsets.collect()));
        }
        Ok(Some(id))
    }

    /// The file that has this inode, if it has been entered.
    pub fn find(&self, file: &Metadata) -> Option<FileId> {
        self.by_inode.get(&(file.dev(), file.ino())).copied()
    }

    /// Whether the job has a descriptor through which it can write to this file.
    pub fn is_written(&self, path: &Path) -> bool {
        path.metadata().ok().and_then(|file| self.find(&file)).is_some_and(|id| self.usages[id.0].writes)
    }

    /// Enters an input, as it was when the job read it. A name that is not `real` may lead elsewhere by the restart.
    pub fn read_earlier(&mut self, path: &Path, then: Stamp, real: bool) {
        let now = fs::metadata(path).map(|now| Stamp::of(&now)).ok().filter(|now| now.resembles(&then));
        let new = || Usage { path: path.to_owned(), stamp: now.unwrap_or(then), named: true, ..Usage::default() };
        // Such a name, or an input that has changed already, gets an entry beside any for the file as it is now.
        let key = now.filter(|_| real).map_or((u64::MAX, self.usages.len() as u64), |now| (now.device, now.inode));
        if real || !self.is_written(path) {
            self.enter(key, new).1.input = Some(then);
        }
    }

    /// Enters a file that the job has made on this node's own disk, and that another node would lack.
    pub fn scratch(&mut self, path: &Path, file: &Metadata) {
        self.enter_named(path, file).1.scratch = true;
    }

    pub fn finish(self, saver: &mut Saver, known: &mut Known, unsynced: &mut Unsynced) -> Vec<File> {
        let mut budget = INPUT_BUDGET;
        known.expected.clear();
        let files = self.usages.into_iter().map(|mut usage| {
            let (role, kind, covered) = usage.decide();
            if usage.named && (usage.writes || usage.mapped_for_writing) {
                unsynced.add(&usage.path);
            }
            let key = kind.map(|kind| (usage.stamp, covered.clone(), kind));
            // Writes through a mapping need not show in the file's times.
            let lasting = key.filter(|_| usage.named && !usage.mapped_for_writing && usage.stamp.is_settled());
            let reused = lasting.as_ref().and_then(|key| saver.reuse(known.contents.get(key)?));
            let content = reused.or_else(|| {
                if role == Role::Source {
                    budget = budget.checked_sub(usage.stamp.size)?;
                }
                Some(usage.save(role, kind?, &covered, saver))
            });
            known.expected.extend(lasting.zip(content));
            let input = usage.stream.is_none() && usage.input.is_some_and(|then| then.resembles(&usage.stamp));
            File {
                path: (&usage.path).into(),
                mode: usage.mode & 0o7777,
                stamp: usage.stamp,
                role,
                content,
                covered,
                held: usage.held,
                input,
                scratch: usage.scratch,
                sought: usage.sought,
            }
        });
        files.collect()
    }
}

fn is_memfd(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"/memfd:")
}

impl Usage {
    /// The file's role, whether it is stored or hashed, and which parts.
    fn decide(&mut self) -> (Role, Option<Kind>, Vec<Span>) {
        let size = self.stamp.size;
        let (whole, small) = (vec![Span::at(0, size)], size <= SMALL_LIMIT);
        let readable =
            || nix::unistd::access(self.reach.as_ref().unwrap_or(&self.path), nix::unistd::AccessFlags::R_OK).is_ok();
        if !self.named {
            let on_disk = self.reach.is_some() && self.seals.is_none();
            return (
                if on_disk { Role::Deleted } else { Role::Memory { seals: self.seals.unwrap_or(0) } },
                Some(Kind::Stored),
                whole,
            );
        }
        if let Some(shared) = self.stream {
            return (Role::Stream { shared }, readable().then_some(Kind::Stored), whole);
        }
        let rewritable = self.rewrites || self.mapped_for_writing || self.scratch;
        if rewritable || self.writes {
            let role = Role::Output { append_only: self.writes && !self.seeks && !rewritable };
            let (kind, covered) = match rewritable {
                true if size <= REWRITABLE_LIMIT || self.path.starts_with("/dev/shm") => (Kind::Stored, whole),
                true => (Kind::Hashed, whole),
                false if small => (Kind::Stored, whole),
                false => (Kind::Hashed, vec![Span { start: (size - TAIL) / PAGE * PAGE, end: size }]),
            };
            return (role, readable().then_some(kind), covered);
        }
        let system_data = small
            && !self.mapped.is_empty()
            && ["/usr", "/etc", "/var/cache"].iter().any(|dir| self.path.starts_with(dir));
        if (self.executable || system_data) && readable() {
            let parts = if self.reach.is_some() { whole } else { Span::merged(std::mem::take(&mut self.mapped)) };
            let present = parts
                .into_iter()
                .map(|part| Span { end: part.end.min(size), ..part })
                .filter(|part| part.start < part.end);
            return (Role::Library, Some(Kind::Stored), present.collect());
        }
        (Role::Source, small.then_some(Kind::Hashed), whole)
    }

    fn save(&mut self, role: Role, kind: Kind, covered: &[Span], saver: &mut Saver) -> ContentId {
        let (content, length) = (saver.content(kind), self.stamp.size);
        let path = self.reach.clone().unwrap_or_else(|| self.path.clone());
        match role {
            Role::Source | Role::Library => {
                saver.add(content, Origin::Steady { path: self.path.clone(), stamp: self.stamp }, covered)
            }
            Role::Stream { .. } if length > SMALL_LIMIT => {
                saver.add(content, Origin::Growing { path, length }, covered)
            }
            _ if self.named || self.reach.is_some() => {
                let spans = without_holes(&path, covered);
                saver.add(content, Origin::Changing { path, length }, &spans);
            }
            _ => {
                let mut taken: BTreeMap<u64, u64> = BTreeMap::new();
                for (memory, address, spans) in self.views.drain(..) {
                    let fresh = Window::covering(&spans).into_iter().flat_map(|window| {
                        let taken = taken.entry(window.start).or_default();
                        let pages = window.pages & !std::mem::replace(taken, *taken | window.pages);
                        Window { pages, ..window }.runs().map(|(start, place)| Span::at(start, place.len() as u64))
                    });
                    saver.add(content, Origin::Mapping { memory, address }, &fresh.collect::<Vec<_>>());
                }
            }
        }
        content
    }
}

/// A sparse file costs what it holds.
fn without_holes(path: &Path, covered: &[Span]) -> Vec<Span> {
    let (Ok(file), [Span { start: 0, end }]) = (fs::File::open(path), covered) else { return covered.to_vec() };
    let (mut spans, mut offset) = (Vec::new(), 0);
    loop {
        match lseek(&file, offset, Whence::SeekData)
            .and_then(|start| Ok((start, lseek(&file, start, Whence::SeekHole)?)))
        {
            Ok((start, hole)) if (start as u64) < *end && hole > start => {
                spans.push(Span { start: start as u64, end: (hole as u64).min(*end) });
                offset = hole;
            }
            Ok(_) | Err(nix::Error::ENXIO) => return spans,
            Err(_) => return covered.to_vec(),
        }
    }
}

/// What the job has written, which must be durable before a checkpoint that builds on it is.
#[derive(Default)]
pub struct Unsynced {
    /// They are opened while the job is frozen, since it may rename them afterwards.
    files: BTreeMap<PathBuf, fs::File>,
    systems: BTreeMap<u64, (PathBuf, OwnedFd)>,
}

impl Unsynced {
    /// Takes a file or a directory.
    pub fn add(&mut self, path: &Path) {
        let Ok(found) = path.symlink_metadata() else { return };
        if !(found.is_file() || found.is_dir())
            || self.systems.contains_key(&found.dev())
            || self.files.contains_key(path)
        {
            return;
        }
        match fs::File::open(path) {
            Ok(file) if self.files.len() < FEW => _ = self.files.insert(path.to_owned(), file),
            _ => self.add_file_system(path),
        }
    }

    /// Takes everything on the same file system as `path`.
    pub fn add_file_system(&mut self, path: &Path) {
        let Ok(any) = fs::File::open(path).or_else(|_| fs::File::open(path.parent().unwrap_or(path))) else { return };
        self.systems.extend(any.metadata().map(|found| (found.dev(), (path.to_owned(), any.into()))));
    }

    pub fn sync(self) -> Result<()> {
        let failure = |path: &Path| format!("cannot make the job's file {} durable", path.display());
        for (path, any) in self.systems.values() {
            nix::unistd::syncfs(any).with_context(|| failure(path))?;
        }
        for (path, file) in &self.files {
            match file.sync_all() {
                Err(error) if error.kind() != std::io::ErrorKind::InvalidInput => {
                    return Err(error).with_context(|| failure(path));
                }
                _ => {}
            }
        }
        Ok(())
    }
}
