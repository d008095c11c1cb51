//! Puts a job's output back in a file that has been truncated, and that others may be writing to just now.
//!
//! It only appends, and only the lines that are missing. A batch script that is run again has repeated some of them.

use super::{File, open_own};
use crate::contents::Loader;
use anyhow::{Context, Result};
use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

/// A longer line is compared in pieces.
const LINE_BYTES: u64 = 1 << 20;
/// How long another restart may take over the same file.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a launcher may take to pass something on, and how long it is waited for if it never rests.
pub const LAUNCHER_DELAY: Duration = Duration::from_millis(60);
const RESTLESS: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(5);

/// Returns when a launcher has written what it had to this file.
pub fn await_launcher(path: &Path) {
    let (size, began) = (|| path.metadata().map(|file| file.len()).ok(), Instant::now());
    let (mut last, mut since) = (size(), began);
    while since.elapsed() < LAUNCHER_DELAY && began.elapsed() < RESTLESS {
        std::thread::sleep(POLL);
        if std::mem::replace(&mut last, size()) != last {
            since = Instant::now();
        }
    }
}

fn lines(file: impl Read) -> impl Iterator<Item = std::io::Result<Vec<u8>>> {
    let mut reader = BufReader::new(file);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        (&mut reader)
            .take(LINE_BYTES)
            .read_until(b'\n', &mut line)
            .map(|length| (length > 0).then_some(line))
            .transpose()
    })
}

fn write_missing(stored: impl Read, present: impl Read, sink: impl Write) -> std::io::Result<()> {
    let (mut stored, mut sink, mut others) = (lines(stored).peekable(), BufWriter::new(sink), HashMap::<_, u64>::new());
    for line in lines(present) {
        let line = line?;
        // The last line may have been cut short.
        match stored.next_if(|next| others.is_empty() && next.as_ref().is_ok_and(|next| next.starts_with(&line))) {
            Some(next) => sink.write_all(&next?[line.len()..])?,
            None => *others.entry(blake3::hash(&line)).or_default() += 1,
        }
    }
    for line in stored {
        let line = line?;
        match others.get_mut(&blake3::hash(&line)) {
            Some(count @ 1..) => *count -= 1,
            _ => sink.write_all(&line)?,
        }
    }
    sink.flush()
}

/// A launcher that does not append would overwrite whatever did not come `through` it.
pub fn refill(saved: &File, path: &Path, through: Option<BorrowedFd>, loader: Loader) -> Result<()> {
    let stored = tempfile::tempfile_in(path.parent().unwrap_or(path)).or_else(|_| tempfile::tempfile())?;
    stored.set_len(saved.stamp.size)?;
    loader.write_to(saved.content.context("it was not stored")?, &stored, saved.stamp.size)?;
    let (file, began) = (open_own(path, libc::O_RDWR | libc::O_APPEND)?, Instant::now());
    // Without locks, jobs that share the file may each put the same lines back.
    while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) && began.elapsed() < PATIENCE {
        std::thread::sleep(POLL);
    }
    let present = open_own(path, libc::O_RDONLY)?.take(file.metadata()?.len());
    match through {
        Some(fd) => {
            write_missing(stored, present, fs::File::from(fd.try_clone_to_owned()?)).map(|()| await_launcher(path))?
        }
        None => write_missing(stored, present, &file)?,
    }
    Ok(file.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stored_line_ends_up_in_the_file_once() {
        for (present, missing) in [("", "a\nb\nb\nc"), ("a\nb", "\nb\nc"), ("new\nb\n", "a\nb\nc"), ("a\nb\nb\nc", "")]
        {
            let mut written = Vec::new();
            write_missing(&b"a\nb\nb\nc"[..], present.as_bytes(), &mut written).unwrap();
            assert_eq!(str::from_utf8(&written), Ok(missing), "{present:?}");
        }
    }
}
