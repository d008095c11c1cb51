//! Stands between the job and a pipe that Slurm reads. Slurm keeps a line until its end comes, where no checkpoint can
//! get at it, so the relay keeps it instead.

use crate::capture::lock;
use crate::sys::{self, IntegerRequest};
use crate::types::busy;
use anyhow::Result;
use std::fs::File;
use std::io::{PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Slurm passes a longer line on in pieces of this length.
const PIECE: usize = 1024;
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Relay {
    sink: File,
    state: Mutex<State>,
}

struct State {
    /// Nothing once the sink is closed, so that the job finds that out.
    source: Option<PipeReader>,
    unended: Vec<u8>,
}

impl State {
    fn unread(&self) -> usize {
        self.source.as_ref().and_then(|pipe| sys::request(pipe, IntegerRequest::Unread, 0).ok()).unwrap_or(0) as usize
    }

    fn pass_on(&mut self, mut sink: &File) -> std::io::Result<()> {
        let unread = self.unread() as u64;
        self.source.as_ref().map(|source| source.take(unread).read_to_end(&mut self.unended)).transpose()?;
        let last_line = self.unended.len() - memchr::memrchr(b'\n', &self.unended).map_or(0, |end| end + 1);
        let whole = self.unended.len() - last_line % PIECE;
        sink.write_all(self.unended.drain(..whole).as_slice())
    }
}

impl Relay {
    /// Gives the job's end too.
    pub fn to(sink: OwnedFd) -> Result<(Self, OwnedFd)> {
        let (source, inlet) = std::io::pipe()?;
        let state = Mutex::new(State { source: Some(source), unended: Vec::new() });
        Ok((Self { sink: sink.into(), state }, inlet.into()))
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
