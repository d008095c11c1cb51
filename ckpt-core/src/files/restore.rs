//! Compares a checkpoint's files with what is on disk, and puts them back.

use super::refill::refill;
use super::{Aside, File, FileId, Role, Stamp, open_own, sync_parent};
use crate::contents::{Kind, Loader};
use crate::descriptors::Inherited;
use crate::journal::History;
use crate::proc;
use crate::types::PathMap;
use anyhow::{Context, Result, bail};
use ckpt_storage::private;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// How a file on disk stands to the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Same,
    /// It holds what it held, and this much more.
    Grown(u64),
    Different,
    Missing,
}

impl File {
    fn is_stored(&self, loader: Loader) -> bool {
        self.content.is_some_and(|id| loader.get(id).is_ok_and(|content| content.kind == Kind::Stored))
    }

    pub fn compare(&self, path: &Path, loader: Loader) -> Result<Finding> {
        let Some(now) = fs::metadata(path).ok().filter(|file| file.is_file()).map(|file| Stamp::of(&file)) else {
            return Ok(Finding::Missing);
        };
        let steady = matches!(self.role, Role::Source | Role::Library);
        let content = self.content.filter(|id| loader.get(*id).is_ok_and(|content| content.kind != Kind::Unknown));
        let holds_the_same = match content {
            _ if steady && now == self.stamp => true,
            Some(id) => loader.matches(id, &open_own(path, libc::O_RDONLY)?, self.stamp.size, &self.covered)?,
            None if steady => self.stamp.resembles(&now),
            None => now.size >= self.stamp.size,
        };
        Ok(match now.size.saturating_sub(self.stamp.size) {
            _ if !holds_the_same => Finding::Different,
            0 => Finding::Same,
            // Only the mapped parts of a library are compared, so one of another size is another library.
            _ if self.role == Role::Library => Finding::Different,
            more => Finding::Grown(more),
        })
    }

    fn is_forwarded_to(&self) -> bool {
        matches!(self.role, Role::Stream { .. }) && !self.held
    }

    /// For such a file, which has been truncated. It is left alone if the output now goes elsewhere.
    fn refill(&self, path: &Path, streams: &[Inherited], loader: Loader) -> Result<()> {
        let way = streams.iter().find_map(|stream| match &stream.outlet {
            Some(outlet) => (outlet.path == path).then(|| (!outlet.appends).then(|| stream.sink())),
            None if self.sought == Some(stream.number) && stream.is_channel() => {
                path.metadata().is_ok_and(|now| now.len() < self.stamp.size).then(|| Some(stream.sink()))
            }
            None => (stream.number > 0 && stream.is_file(path) == Some(true)).then(|| Some(stream.fd.as_fd())),
        });
        way.filter(|_| self.is_stored(loader)).map_or(Ok(()), |through| refill(self, path, through, loader))
    }

    /// Another user's file will do if it is the very one that the job had: nobody can set the time of a change.
    fn check_way(&self, path: &Path) -> Result<()> {
        let is_untouched = || fs::metadata(path).is_ok_and(|now| Stamp::of(&now) == self.stamp);
        let is_used = self.held || !matches!(self.role, Role::Source);
        if self.has_name() && is_used && !is_untouched() { Ok(private::check_way(path)?) } else { Ok(()) }
    }

    fn has_name(&self) -> bool {
        !matches!(self.role, Role::Deleted | Role::Memory { .. })
    }
}

/// Puts a job's files back as they were at a checkpoint: first what the journal records, then what the job held.
pub struct Rollback<'a> {
    files: &'a [File],
    loader: Loader<'a>,
    paths: Vec<PathBuf>,
    /// Nothing for a file that cannot be judged until the journal has been undone.
    findings: Vec<Option<Finding>>,
    /// Inputs and outputs that have been changed from outside.
    pub changed: Vec<PathBuf>,
    history: History,
}

impl<'a> Rollback<'a> {
    /// Looks at everything, and touches nothing. Fails if some file cannot be put back. A file that was modified after
    /// `died` was not modified by the job. `spare` are streams that need not be there, since the rest goes elsewhere.
    pub fn plan(
        files: &'a [File],
        loader: Loader<'a>,
        map: &PathMap,
        history: History,
        died: Option<SystemTime>,
        spare: &[FileId],
    ) -> Result<Self> {
        let paths: Vec<PathBuf> = files.iter().map(|file| map.apply(&file.path)).collect();
        let (mut findings, mut changed) = (Vec::new(), history.check()?);
        for (index, (file, path)) in files.iter().zip(&paths).enumerate() {
            file.check_way(path)?;
            let judged = file.has_name() && !history.covers(path);
            let mut finding = judged
                .then(|| file.compare(path, loader))
                .transpose()
                .with_context(|| format!("cannot read {}", path.display()))?;
            if finding == Some(Finding::Missing) && spare.contains(&FileId(index)) {
                finding = Some(Finding::Same);
            }
            let modified_since = || {
                fs::metadata(path)
                    .and_then(|file| file.modified())
                    .ok()
                    .zip(died)
                    .is_some_and(|(time, died)| time > died)
            };
            let from_outside = match (file.role, finding) {
                (_, None | Some(Finding::Same)) | (Role::Stream { .. }, _) => false,
                (Role::Output { append_only }, Some(finding)) => {
                    finding == Finding::Missing && file.input
                        || !(append_only && finding != Finding::Different) && modified_since()
                }
                _ => file.input,
            };
            changed.extend(from_outside.then(|| path.clone()));
            finding.map_or(Ok(()), |finding| can_restore(file, path, finding, loader))?;
            if let Some(content) = file.content.filter(|_| !matches!(finding, Some(Finding::Same | Finding::Grown(_))))
            {
                loader.verify(content)?;
            }
            findings.push(finding);
        }
        changed.sort();
        changed.dedup();
        Ok(Self { files, loader, paths, findings, changed, history })
    }

    /// If this is interrupted, it can be planned and carried out again. `root` leads to the job's own mounts.
    /// A file that `claim` denies is left to another rank that has it too.
    pub fn carry_out(
        self,
        root: PathBuf,
        streams: &[Inherited],
        aside: &mut Aside,
        notes: &mut Vec<String>,
        claim: &dyn Fn(&Path) -> bool,
    ) -> Result<Opened> {
        let shared = self.history.undo(aside, notes)?;
        let mut opened = Opened { root: root.clone(), paths: self.paths, stand_ins: Vec::new() };
        for ((file, path), finding) in self.files.iter().zip(&mut opened.paths).zip(self.findings) {
            let mut restore = || -> Result<Option<fs::File>> {
                if !file.has_name() {
                    return stand_in(file, path, &root, self.loader).map(Some);
                }
                let finding = finding.map_or_else(|| file.compare(path, self.loader), Ok)?;
                can_restore(file, path, finding, self.loader)?;
                if finding != Finding::Same {
                    file.check_way(path)?;
                }
                let is_shared = file.role == Role::Stream { shared: true } || shared.contains(path.as_path());
                match (file.role, finding) {
                    (_, Finding::Same) => {}
                    (Role::Library, _) => return stand_in(file, path, &root, self.loader).map(Some),
                    (Role::Source, Finding::Grown(_)) if file.held => {
                        notes.push(format!("{} has grown since the checkpoint", path.display()))
                    }
                    (Role::Source, _) => {}
                    _ if !claim(path) => {}
                    (_, Finding::Grown(more)) if is_shared => notes.push(crate::journal::repeated(path, more)),
                    (_, Finding::Different) if file.is_forwarded_to() => file.refill(path, streams, self.loader)?,
                    _ if file.is_forwarded_to() => {}
                    (_, Finding::Grown(_)) => cut(path, file.stamp, aside)?,
                    (_, Finding::Different | Finding::Missing) if file.is_stored(self.loader) => {
                        rewrite(file, path, is_shared, self.loader, aside)?
                    }
                    _ => {}
                }
                Ok(None)
            };
            let stand_in = restore().with_context(|| format!("cannot put back {}", path.display()))?;
            if let Some(stand_in) = stand_in {
                *path = proc::own(&stand_in);
                opened.stand_ins.push((file.role, stand_in));
            }
        }
        Ok(opened)
    }
}

/// For a job that has finished: gives the inputs that have changed since and are not `excused`. If there are none, it puts back each output
/// that one of `streams` leads to and that has been truncated.
pub fn put_back_outputs(
    files: &[File],
    loader: Loader,
    streams: &[Inherited],
    excused: &dyn Fn(&Path) -> bool,
    aside: &mut Aside,
) -> Result<Vec<PathBuf>> {
    let mut changed = Vec::new();
    for file in files.iter().filter(|file| file.input && file.has_name() && !excused(&file.path)) {
        changed.extend((file.compare(&file.path, loader)? != Finding::Same).then(|| file.path.0.clone()));
    }
    for file in files.iter().filter(|file| changed.is_empty() && matches!(file.role, Role::Stream { .. })) {
        let ours: Vec<_> = streams.iter().filter(|stream| stream.is_file(&file.path) == Some(true)).collect();
        let is_cut =
            (!ours.is_empty() || file.is_forwarded_to()) && file.compare(&file.path, loader)? == Finding::Different;
        if is_cut && file.is_forwarded_to() {
            file.refill(&file.path, streams, loader)?;
        } else if is_cut {
            loader.verify(file.content.context("it was not stored")?)?;
            rewrite(file, &file.path, file.role == Role::Stream { shared: true }, loader, aside)?;
            // Whatever shares the stream goes on after the job's output.
            ours.iter()
                .try_for_each(|stream| nix::unistd::lseek(&stream.fd, 0, nix::unistd::Whence::SeekEnd).map(drop))?;
        }
    }
    Ok(changed)
}

/// For a job that starts again: puts the files that it was given back to where they were.
pub fn rewind_streams(streams: &[Inherited], aside: &mut Aside, notes: &mut Vec<String>) -> Result<()> {
    for stream in streams.iter().filter(|stream| stream.number != 2) {
        let (Some(then), path) = (stream.appended_at, fs::read_link(proc::own(&stream.fd))?) else { continue };
        let added = path.metadata().map_or(0, |now| now.len().saturating_sub(then));
        notes.extend((added > 0).then(|| crate::journal::repeated(&path, added)));
    }
    for (stream, (offset, then)) in streams.iter().filter_map(|stream| Some((stream, stream.start?))) {
        let (path, writes) = (
            fs::read_link(proc::own(&stream.fd))?,
            fcntl(&stream.fd, FcntlArg::F_GETFL)? & libc::O_ACCMODE != libc::O_RDONLY,
        );
        if writes && path.metadata().is_ok_and(|now| now.len() > then.size) {
            cut(&path, then, aside).with_context(|| format!("cannot put back {}", path.display()))?;
        }
        nix::unistd::lseek(&stream.fd, offset as i64, nix::unistd::Whence::SeekSet)?;
    }
    Ok(())
}

fn can_restore(file: &File, path: &Path, finding: Finding, loader: Loader) -> Result<()> {
    // The job cannot have changed what it had appended. A shell or an earlier rollback may have cut it.
    let edited = file.role == Role::Output { append_only: true }
        && path.metadata().is_ok_and(|now| now.len() >= file.stamp.size);
    let path = path.display();
    match finding {
        _ if !file.held => Ok(()),
        Finding::Missing if !file.is_stored(loader) => {
            bail!("{path} is missing, and the job has it open; put it back, or name its new place with --map OLD=NEW")
        }
        Finding::Different if !file.is_stored(loader) || edited => {
            bail!("{path} has changed since the checkpoint, and the job has it open; put it back as it was")
        }
        _ => Ok(()),
    }
}

/// Cuts a file that has grown back to its earlier length.
fn cut(path: &Path, earlier: Stamp, aside: &mut Aside) -> Result<()> {
    Ok(cut_unsynced(path, earlier, aside)?.sync_all()?)
}

pub fn cut_unsynced(path: &Path, earlier: Stamp, aside: &mut Aside) -> Result<fs::File> {
    aside.copy(path, earlier.size)?;
    let file = open_own(path, libc::O_WRONLY)?;
    file.set_len(earlier.size)?;
    _ = file.set_modified(earlier.modified());
    Ok(file)
}

/// Works in place, since the restart's own streams may lead to the file.
fn rewrite(saved: &File, path: &Path, shared: bool, loader: Loader, aside: &mut Aside) -> Result<()> {
    let content = saved.content.context("it was not stored")?;
    let is_missing = path.symlink_metadata().is_err();
    if is_missing {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    }
    private::check_way(path)?;
    if is_missing {
        let file = open_own(path, libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL)?;
        file.set_permissions(fs::Permissions::from_mode(saved.mode))?;
    } else if shared {
        return refill(saved, path, None, loader);
    } else {
        aside.copy(path, 0)?;
    }
    let file = open_own(path, libc::O_RDWR | libc::O_TRUNC)?;
    file.set_len(saved.stamp.size)?;
    loader.write_to(content, &file, saved.stamp.size)?;
    _ = file.set_modified(saved.stamp.modified());
    file.sync_all()?;
    sync_parent(path);
    Ok(())
}

/// A file with no name that holds what was stored.
fn stand_in(saved: &File, path: &Path, root: &Path, loader: Loader) -> Result<fs::File> {
    let name = path.as_os_str().as_bytes();
    let name = name.strip_prefix(b"/memfd:").unwrap_or(name);
    let file = match saved.role {
        Role::Deleted => {
            tempfile::tempfile_in(under(root, path.parent().unwrap_or(path))).or_else(|_| tempfile::tempfile())?
        }
        _ => {
            memfd_create(&name[name.len().saturating_sub(240)..], MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?
                .into()
        }
    };
    file.set_len(saved.stamp.size)?;
    loader.write_to(saved.content.context("it was not stored")?, &file, saved.stamp.size)?;
    if saved.role == Role::Deleted {
        // It is opened again through `/proc`.
        file.set_permissions(fs::Permissions::from_mode(saved.mode | 0o600))?;
    }
    Ok(file)
}

/// The way to each of an image's files, once they have been put back.
pub struct Opened {
    root: PathBuf,
    paths: Vec<PathBuf>,
    stand_ins: Vec<(Role, fs::File)>,
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

impl Opened {
    /// Opens a path as the job would. Its mounts are copies of ours, and a link or rename between the two would fail.
    pub fn open_inside(&self, path: &Path, flags: i32) -> std::io::Result<fs::File> {
        open_own(&under(&self.root, path), flags)
    }

    pub fn path(&self, id: FileId) -> Result<&Path> {
        Ok(self.paths.get(id.0).context("the image names a file that it does not have")?)
    }

    /// `flags` are those of a description, so none of them creates or truncates.
    pub fn open(&self, id: FileId, flags: i32) -> Result<fs::File> {
        let (path, temporary) =
            (self.path(id)?, libc::O_TMPFILE | libc::O_NOFOLLOW | libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC);
        // The file may be on another file system now, and direct I/O changes no result.
        let open = |flags| {
            if path.starts_with("/proc/self") {
                open_own(path, flags & !temporary)
            } else {
                self.open_inside(path, flags & !temporary)
            }
        };
        open(flags)
            .or_else(|_| open(flags & !libc::O_DIRECT))
            .with_context(|| format!("cannot open {}", path.display()))
    }

    /// Seals forbid new writable mappings, so they come after those.
    pub fn seal(&self) -> Result<()> {
        for (role, file) in &self.stand_ins {
            if let Role::Memory { seals: seals @ 1.. } = role {
                fcntl(file, FcntlArg::F_ADD_SEALS(SealFlag::from_bits_retain(*seals)))
                    .context("cannot seal a memory file")?;
            }
        }
        Ok(())
    }
}
