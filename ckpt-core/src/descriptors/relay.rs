//! Stands between the job and a pipe that Slurm reads. Slurm keeps a line until its end comes, where no checkpoint can
//! get at it, so the relay keeps it instead.

use crate::lock;
use crate::sys::{self, IntegerRequest};
use crate::types::busy;
use anyhow::Result;
use std::fs::File;
use std::io::{PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

/// Slurm passes a longer line on in pieces of this length.
const PIECE: usize = 1024;
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Relay {
    sink: File,
    /// When it began, if the file that Slurm writes to is unknown.
    seeks_since: Option<SystemTime>,
    state: Mutex<State>,
}

/// What a file that Slurm writes the stream to can be told by.
pub struct LastWords {
    pub since: SystemTime,
    pub lines: Vec<u8>,
}

struct State {
    /// Nothing once the sink is closed, so that the job finds that out.
    source: Option<PipeReader>,
    unended: Vec<u8>,
    /// The end of the lines that have been passed on.
    recent: Vec<u8>,
}

impl State {
    fn unread(&self) -> usize {
        self.source.as_ref().and_then(|pipe| sys::request(pipe, IntegerRequest::Unread, 0).ok()).unwrap_or(0) as usize
    }

    fn pass_on(&mut self, mut sink: &File) -> std::io::Result<()> {
        let unread = self.unread() as u64;
        self.source.as_ref().map(|source| source.take(unread).read_to_end(&mut self.unended)).transpose()?;
        let last_line = self.unended.len() - memchr::memrchr(b'\n', &self.unended).map_or(0, |end| end + 1);
        let ended = &self.unended[..self.unended.len() - last_line];
        self.recent.extend_from_slice(&ended[ended.len().saturating_sub(PIECE)..]);
        self.recent.drain(..self.recent.len().saturating_sub(PIECE));
        let whole = self.unended.len() - last_line % PIECE;
        sink.write_all(self.unended.drain(..whole).as_slice())
    }
}

impl Relay {
    /// Gives the job's end too.
    pub fn to(sink: OwnedFd, seeks: bool) -> Result<(Self, OwnedFd)> {
        let (source, inlet) = std::io::pipe()?;
        let state = Mutex::new(State { source: Some(source), unended: Vec::new(), recent: Vec::new() });
        // The times of files lag behind the clock.
        let seeks_since = seeks.then(|| SystemTime::now() - PATIENCE);
        Ok((Self { sink: sink.into(), seeks_since, state }, inlet.into()))
    }

    pub fn sink(&self) -> BorrowedFd<'_> {
        self.sink.as_fd()
    }

    /// For a thread of its own.
    pub fn run(&self) {
        let Some(Ok(source)) = lock(&self.state).source.as_ref().map(PipeReader::try_clone) else { return };
        while sys::ready(&source, libc::POLLIN, Duration::from_secs(3600)) & !libc::POLLIN == 0
            && lock(&self.state).pass_on(&self.sink).is_ok()
        {}
        lock(&self.state).source = None;
    }

    /// Waits until all else has been passed on. The job is frozen.
    pub fn unended(&self) -> Result<Vec<u8>> {
        let began = Instant::now();
        loop {
            match self.state.try_lock().ok().filter(|state| state.unread() == 0) {
                Some(state) => return Ok(state.unended.clone()),
                None if began.elapsed() > PATIENCE => busy!("Slurm is not taking its output"),
                None => std::thread::sleep(Duration::from_micros(100)),
            }
        }
    }

    /// Nothing if there is no file to seek, or nothing to tell it by.
    pub fn last_words(&self) -> Option<LastWords> {
        let (since, recent) = (self.seeks_since?, &lock(&self.state).recent);
        let cut = if recent.len() < PIECE { 0 } else { memchr::memchr(b'\n', recent)? + 1 };
        (!recent[cut..].trim_ascii().is_empty()).then(|| LastWords { since, lines: recent[cut..].to_vec() })
    }

    /// A restart will finish the line.
    pub fn forget(&self) {
        lock(&self.state).unended.clear();
    }

    /// The job has ended.
    pub fn flush(&self) {
        let mut state = lock(&self.state);
        _ = state.pass_on(&self.sink).and_then(|()| (&self.sink).write_all(&std::mem::take(&mut state.unended)));
    }
}
