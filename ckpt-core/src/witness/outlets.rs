//! Finds the file that a launcher on another host writes the job's output to, by what the job has last printed.
//!
//! Nothing on this node leads to that file, and the shell truncates it before a restart all the same.

use super::Witness;
use crate::capture::Job;
use crate::descriptors::LastWords;
use crate::files::{Files, LAUNCHER_DELAY};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// The search is part of the pause, so it covers no more than this of the working directory and those in it.
const ENTRIES: usize = 4096;
/// So much is read in all, from the ends of the files. Other ranks may have printed more since.
const TAILS: u64 = 32 << 20;

/// Whether the lines are in the file, in their order, and whether the last of them ends it. Labels and the lines of
/// other tasks may come between them.
fn holds(path: &Path, lines: &[u8], most: u64) -> Option<bool> {
    let (mut file, mut tail) = (File::open(path).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(most))).ok()?;
    file.take(most).read_to_end(&mut tail).ok()?;
    let is_same = |found: &[u8], line: &[u8]| found.strip_suffix(line).is_some_and(is_label);
    let (mut present, mut wanted) = (from_the_end(&tail).peekable(), from_the_end(lines).peekable());
    let is_last = is_same(present.peek()?, wanted.peek()?);
    wanted.all(|line| present.any(|found| is_same(found, line))).then_some(is_last)
}

fn from_the_end(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').rev()
}

/// Whether this is nothing, or what `srun --label` puts before a line.
fn is_label(start: &[u8]) -> bool {
    start.is_empty()
        || start.trim_ascii_start().strip_suffix(b": ").is_some_and(|task| task.iter().all(u8::is_ascii_digit))
}

impl Witness {
    /// Nothing if several fit equally well, since one of them is another job's.
    fn search(&self, words: &LastWords, known: Option<&PathBuf>) -> Option<PathBuf> {
        std::thread::sleep(LAUNCHER_DELAY);
        let has_changed = |path: &&PathBuf| {
            let is_own = |file: &std::fs::Metadata| file.uid() == nix::unistd::geteuid().as_raw();
            path.metadata().is_ok_and(|file| is_own(&file) && file.modified().is_ok_and(|time| time >= words.since))
        };
        known.filter(has_changed).filter(|path| holds(path, &words.lines, TAILS).is_some()).cloned().or_else(|| {
            let entries = WalkDir::new(&self.home).max_depth(2).into_iter();
            let entries = entries.filter_entry(|entry| entry.path() != self.checkpoints).flatten().take(ENTRIES);
            let files = entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path);
            let others = Vec::from_iter(files.filter(|path| !self.has_written(path) && has_changed(&path)));
            let each = TAILS.checked_div(others.len() as u64)?;
            let mut found =
                Vec::from_iter(others.into_iter().filter_map(|path| Some((holds(&path, &words.lines, each)?, path))));
            found.sort();
            let (is_last, best) = found.pop()?;
            found.last().is_none_or(|next| is_last && !next.0).then_some(best)
        })
    }

    /// Brings [`Self::outlets`] up to date. The job is frozen or has ended.
    pub fn seek_outlets(&mut self, job: &Job) {
        for (number, words) in job.relays().filter_map(|(number, relay)| Some((number, relay.last_words()?))) {
            match self.search(&words, self.outlets.get(&number)) {
                Some(path) => self.outlets.insert(number, path),
                None => self.outlets.remove(&number),
            };
        }
    }

    /// Enters the files that the job's output is forwarded to.
    pub(crate) fn enter_outlets(&mut self, job: &Job, files: &mut Files) {
        self.seek_outlets(job);
        let given = job.inherited.iter().filter_map(|stream| Some((&stream.outlet.as_ref()?.path, None)));
        let found = self.outlets.iter().map(|(number, path)| (path, Some(*number)));
        given.chain(found).for_each(|(path, sought)| files.forwarded(path, sought));
    }
}
