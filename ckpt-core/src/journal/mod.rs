//! The undo journal: how to take back what the job does to its files after a checkpoint.
//!
//! Each checkpoint starts a numbered segment, a directory that is made when the job first changes something. It holds a
//! log of [`Entry`]s, and the earlier contents of files. An entry is durable before the change that it undoes is made.
//! Each rank of a job has such a directory of its own for the segment, and their entries are undone in the order of time.

mod appends;
mod copies;
mod record;
mod segment;
mod undo;

pub use record::Recorder;
pub use undo::History;

use crate::files::Stamp;
use crate::types::{BytePath, Bytes};
use anyhow::{Context, Result, bail, ensure};
use ckpt_storage::{Access, Key};
use minicbor::{Decode, Encode};
use std::fs;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

const LOG: &str = "log";
/// An empty file that marks a segment whose log is not complete.
const BROKEN: &str = "broken";
/// An empty file that is made early, and becomes that mark when no file can be made any more.
const SPARE: &str = "spare";
/// Holds a journal for each node, of what ranks have done on its own disks.
const NODES: &str = "nodes";
const HEAD_BYTES: usize = 8;
const CHECK_BYTES: usize = 8;
/// An entry has two paths and a few numbers.
const MAX_ENTRY_BYTES: usize = 64 << 10;
const SEALED_AS: &[u8] = b"journal entry";

/// Where a journal is.
#[derive(Clone)]
pub struct Journal {
    /// The checkpoint directory, which is never made from here.
    base: PathBuf,
    dir: PathBuf,
    /// Takes what `dir` cannot, while that is full, hung or gone. It lies among the job's files, so a restart that finds
    /// those finds it too, whatever has become of the node.
    spill: PathBuf,
    access: Access,
    /// Whether the job can be checkpointed while `dir` hangs, so that it is worth a thread to notice that.
    pub may_hang: bool,
}

#[derive(Clone, Debug, Encode, Decode)]
struct Entry {
    #[n(0)]
    path: BytePath,
    #[n(1)]
    was: Was,
    /// Nanoseconds since 1970, and later than every change that had been made to the path.
    #[n(2)]
    time: i64,
}

/// What was at a path before the job changed it.
#[derive(Clone, Debug, Encode, Decode)]
enum Was {
    #[n(0)]
    Absent,
    /// A regular file, which the segment holds under the name `copy`: a hard link if the job was only removing it.
    #[n(1)]
    File {
        #[n(0)]
        copy: u64,
        #[n(2)]
        mode: u32,
        #[n(3)]
        stamp: Stamp,
        /// Of a copy that is no link.
        #[n(4)]
        digest: Option<Bytes>,
    },
    /// A regular file that is only appended to. With a digest, it is one that may be rewritten but was not copied.
    #[n(2)]
    Shorter {
        #[n(0)]
        stamp: Stamp,
        #[n(1)]
        digest: Option<Bytes>,
    },
    #[n(3)]
    Symlink(#[n(0)] BytePath),
    /// A directory, FIFO or socket.
    #[n(4)]
    Node {
        #[n(0)]
        mode: u32,
    },
    /// Something that is about to be renamed to `to`, or exchanged with it.
    #[n(5)]
    Moved {
        #[n(0)]
        to: BytePath,
        #[n(1)]
        exchanged: bool,
        #[n(2)]
        inode: u64,
    },
    /// No change, but a fact about a file that is appended to or may be updated in place.
    #[n(6)]
    Appended(#[n(0)] Appending),
    /// Something that had this mode.
    #[n(7)]
    Mode(#[n(0)] u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
enum Appending {
    /// The job has it open, so there is no telling who wrote what follows.
    #[n(0)]
    Open,
    /// The job has closed it, and left it like this.
    #[n(1)]
    Closed(#[n(0)] Stamp),
    /// Something outside the job appends to it.
    #[n(2)]
    Shared,
}

fn check(bytes: &[u8]) -> [u8; CHECK_BYTES] {
    blake3::hash(bytes).as_bytes().as_chunks().0[0]
}

/// Its length twice, the second time inverted, then the body and a check.
fn frame(body: Vec<u8>, key: Option<&Key>) -> Vec<u8> {
    let body = key.map(|key| key.seal(SEALED_AS, &body)).unwrap_or(body);
    let length = body.len() as u32;
    [&length.to_le_bytes()[..], &(!length).to_le_bytes(), &body, &check(&body)].concat()
}

/// As many of the next `length` bytes as there are.
fn next(log: &mut impl Read, length: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    log.take(length as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// A crash may leave zeros where the last entries were to be.
fn is_zero_to_end(log: &mut impl Read) -> std::io::Result<bool> {
    loop {
        match next(log, MAX_ENTRY_BYTES)? {
            block if block.is_empty() || !ckpt_storage::is_zero(&block) => return Ok(block.is_empty()),
            _ => {}
        }
    }
}

impl Entry {
    fn framed(&self, key: Option<&Key>) -> Result<Vec<u8>> {
        Ok(frame(minicbor::to_vec(self)?, key))
    }

    fn check_copy(&self, segment: &Path, key: Option<&Key>) -> Result<()> {
        let Was::File { copy, digest: known, .. } = &self.was else { return Ok(()) };
        let copy = segment.join(copy.to_string());
        let is_whole = copy.symlink_metadata().is_ok_and(|copy| copy.is_file())
            && known.as_ref().is_none_or(|known| copies::digest(&copy, key).is_ok_and(|found| found == *known));
        ensure!(is_whole, "{} is damaged, so {} cannot be put back", copy.display(), self.path.display());
        Ok(())
    }

    /// The entries of a segment's log, each with its offset. A last entry that a crash has cut short announced nothing that
    /// happened; anything else that is wrong is damage.
    fn read_all(segment: &Path, key: Option<&Key>) -> Result<Vec<(u64, Self)>> {
        if segment.extension().is_some_and(|extension| extension == BROKEN) {
            bail!("the job changed its files when ckpt could not record how, so they cannot be put back");
        }
        let path = segment.join(LOG);
        let (unreadable, damaged) = (
            || format!("cannot read {}", path.display()),
            || format!("{} is damaged, so the job's files cannot be put back", path.display()),
        );
        let mut log = match fs::File::open(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
            opened => BufReader::new(opened.with_context(unreadable)?),
        };
        let (mut entries, mut offset) = (Vec::new(), 0);
        while let [length, inverse] = *next(&mut log, HEAD_BYTES).with_context(unreadable)?.as_chunks().0 {
            let [length, inverse] = [length, inverse].map(u32::from_le_bytes);
            if [length, inverse] == [0, 0] && is_zero_to_end(&mut log).with_context(unreadable)? {
                break;
            }
            ensure!(inverse == !length && length as usize <= MAX_ENTRY_BYTES, damaged());
            let mut rest = next(&mut log, length as usize + CHECK_BYTES).with_context(unreadable)?;
            let Some((body, sum)) = rest.split_last_chunk_mut().filter(|(body, _)| body.len() == length as usize)
            else {
                break;
            };
            ensure!(*sum == check(body), damaged());
            let body = match key {
                Some(key) => {
                    key.open(SEALED_AS, body).with_context(|| format!("{} is not authentic", path.display()))?
                }
                None => body,
            };
            entries.push((offset, minicbor::decode(body).with_context(damaged)?));
            offset += (HEAD_BYTES + rest.len()) as u64;
        }
        Ok(entries)
    }
}

impl Journal {
    pub fn new(checkpoints: &Path, spill: PathBuf, access: &Access) -> Self {
        Self {
            base: checkpoints.into(),
            dir: checkpoints.join("journal"),
            spill,
            access: access.clone(),
            may_hang: false,
        }
    }

    pub fn of_node(&self, node: impl AsRef<Path>) -> Self {
        let [dir, spill] = [&self.dir, &self.spill].map(|top| top.join(NODES).join(&node));
        Self { dir, spill, ..self.clone() }
    }

    fn key(&self) -> Option<&Key> {
        self.access.key.as_ref()
    }

    /// The spill may lie in a shared directory, and is not used while another user has its name.
    fn own_spill(&self) -> Option<&PathBuf> {
        Some(&self.spill).filter(|spill| self.access.trust.check_way(spill).is_ok())
    }

    fn places(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.dir].into_iter().chain(self.own_spill())
    }

    /// Its segments and the marks of broken ones, oldest first.
    fn segments(&self) -> Vec<(u64, PathBuf)> {
        let entries = self.places().flat_map(fs::read_dir).flatten().flatten();
        let mut found: Vec<_> = entries
            .filter_map(|entry| Some((entry.file_name().to_str()?.split('.').next()?.parse().ok()?, entry.path())))
            .collect();
        found.sort();
        found
    }

    /// Those of every node too.
    fn all_segments(&self) -> Vec<(u64, PathBuf)> {
        let nodes = self.places().flat_map(|top| fs::read_dir(top.join(NODES))).flatten().flatten();
        let nodes: std::collections::BTreeSet<_> = nodes.map(|node| node.file_name()).collect();
        nodes.into_iter().flat_map(|node| self.of_node(node).segments()).chain(self.segments()).collect()
    }

    /// Whether any node has a journal of its own.
    pub fn has_nodes(&self) -> bool {
        self.all_segments().len() > self.segments().len()
    }

    /// The highest segment number in use.
    pub fn newest_segment(&self) -> u64 {
        self.all_segments().into_iter().map(|(number, _)| number).max().unwrap_or(0)
    }

    /// Removes the segments that only checkpoints older than `segment` need.
    pub fn forget_before(&self, segment: u64) -> Result<()> {
        for (_, path) in self.all_segments().into_iter().filter(|(number, _)| *number < segment) {
            let removed = if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        }
        if segment == u64::MAX {
            _ = fs::remove_file(self.dir.join(SPARE));
        }
        let Some(spill) = self.own_spill() else { return Ok(()) };
        let nodes = fs::read_dir(spill.join(NODES)).into_iter().flatten().flatten().map(|node| node.path());
        nodes.chain([spill.join(NODES), spill.clone()]).for_each(|unused| _ = fs::remove_dir(unused));
        Ok(())
    }

    /// Checks the logs and copies, and gives each segment that is damaged.
    pub fn verify(&self) -> Vec<(u64, anyhow::Error)> {
        let failure = |(number, path): (u64, PathBuf)| {
            let check = |(_, entry): &(u64, Entry)| entry.check_copy(&path, self.key());
            Some((
                number,
                Entry::read_all(&path, self.key()).and_then(|entries| entries.iter().try_for_each(check)).err()?,
            ))
        };
        self.all_segments().into_iter().filter_map(failure).collect()
    }
}

pub(crate) fn repeated(path: &Path, bytes: u64) -> String {
    format!(
        "{} is left as it is, since others may write to it too; up to {bytes} bytes of it may be repeated",
        path.display()
    )
}

fn digest(path: &Path, length: u64) -> Result<Bytes> {
    let file = crate::files::open_own(path, libc::O_RDONLY)?.take(length);
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().as_bytes().to_vec().into())
}

#[cfg(test)]
mod tests;
