//! Appending to a file while the disk works in the background.
//!
//! All lanes fill the same segment. That keeps memory independent of their number, leaves no padding in the file, and
//! stores chunks in the order in which they are read back.

use std::io;
use std::mem;
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use memmap2::{Advice, MmapMut};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::error::Context;
use crate::file::Draft;
use crate::{Error, Result};

/// A multiple of every block size and of the size of a huge page.
const SEGMENT_BYTES: usize = 4 << 20;
/// Enough to keep the lanes busy through a stretch of incompressible data or a slow moment of the disk.
const MAX_SEGMENTS: usize = 12;
/// How often a background sync is asked for; a multiple of the segment.
const SYNC_BYTES: u64 = 16 << 20;

pub(super) struct Spool {
    /// Starts with the first full segment, so that a small file costs no thread.
    flusher: Option<Flusher>,
    draft: Arc<Draft>,
    /// An anonymous mapping is aligned as `O_DIRECT` requires, and costs only the pages that are touched.
    segment: MmapMut,
    filled: usize,
    /// Where the segment belongs in the file.
    offset: u64,
}

impl Spool {
    pub fn create(dir: &Path) -> Result<Self> {
        let draft = Draft::create(dir)?;
        Ok(Self { flusher: None, segment: allocate(&draft)?, draft: Arc::new(draft), filled: 0, offset: 0 })
    }

    pub fn len(&self) -> u64 {
        self.offset + self.filled as u64
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.filled == SEGMENT_BYTES {
                self.hand_over()?;
            }
            let (now, later) = bytes.split_at(bytes.len().min(SEGMENT_BYTES - self.filled));
            self.segment[self.filled..][..now.len()].copy_from_slice(now);
            self.filled += now.len();
            bytes = later;
        }
        Ok(())
    }

    fn hand_over(&mut self) -> Result<()> {
        let flusher = match &mut self.flusher {
            Some(flusher) => flusher,
            none => none.insert(Flusher::start(&self.draft)?),
        };
        let full = mem::replace(&mut self.segment, flusher.spare(&self.draft)?);
        flusher.submit(full, self.offset);
        self.offset += SEGMENT_BYTES as u64;
        self.filled = 0;
        Ok(())
    }

    /// Returns the file with all of its bytes written, but not synced.
    pub fn finish(self) -> Result<Draft> {
        if let Some(mut flusher) = self.flusher {
            flusher.stop()?;
            // The last segment has any length.
            set_direct(&self.draft, false);
        }
        self.draft.write_sparingly(&self.segment[..self.filled], self.offset)?;
        Ok(Arc::into_inner(self.draft).expect("the flusher has ended"))
    }
}

fn allocate(draft: &Draft) -> Result<MmapMut> {
    MmapMut::map_anon(SEGMENT_BYTES).cannot("allocate a buffer for", draft.path())
}

/// Does nothing where the file system has no direct writes.
fn set_direct(draft: &Draft, direct: bool) {
    let _ = fcntl(draft.file(), FcntlArg::F_SETFL(if direct { OFlag::O_DIRECT } else { OFlag::empty() }));
}

/// A segment and its offset in the file.
type Full = (MmapMut, u64);

/// The thread that writes full segments. It ends at its first error.
struct Flusher {
    running: Option<(Sender<Full>, JoinHandle<Result<()>>)>,
    outcome: Result<()>,
    written: Receiver<MmapMut>,
    segments: usize,
}

impl Flusher {
    fn start(draft: &Arc<Draft>) -> Result<Self> {
        let (submit, full) = mpsc::channel();
        let (give_back, written) = mpsc::channel();
        let shared = Arc::clone(draft);
        let thread = thread::Builder::new().name("ckpt-flush".into()).spawn(move || flush(&shared, full, give_back));
        let thread = thread.cannot("start a thread to write", draft.path())?;
        Ok(Self { running: Some((submit, thread)), outcome: Ok(()), written, segments: 1 })
    }

    /// An empty segment; waits for the disk if all are in use.
    fn spare(&mut self, draft: &Draft) -> Result<MmapMut> {
        let written = match self.written.try_recv() {
            Err(mpsc::TryRecvError::Empty) if self.segments < MAX_SEGMENTS => {
                self.segments += 1;
                let segment = allocate(draft)?;
                // Huge pages are quicker to fault in and to pin, and make larger requests to the disk.
                let _ = segment.advise(Advice::HugePage);
                return Ok(segment);
            }
            Err(_) => self.written.recv().ok(),
            Ok(segment) => Some(segment),
        };
        written.ok_or_else(|| self.stop().expect_err("only an error ends the thread early"))
    }

    /// If the thread has failed, the next call of `spare` or `stop` tells.
    fn submit(&self, segment: MmapMut, offset: u64) {
        if let Some((submit, _)) = &self.running {
            let _ = submit.send((segment, offset));
        }
    }

    fn stop(&mut self) -> Result<()> {
        if let Some((submit, thread)) = self.running.take() {
            drop(submit);
            self.outcome = thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
        self.outcome.clone()
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

/// A disk's write cache takes data much faster than it makes it durable. Syncing along the way, on a thread that no
/// write waits for, leaves little for the final sync.
fn flush(draft: &Draft, full: Receiver<Full>, give_back: Sender<MmapMut>) -> Result<()> {
    thread::scope(|scope| {
        let (request_sync, requests) = mpsc::sync_channel(1);
        // The kernel reports a failed write-back only once, so this thread's error has to fail the file.
        let sync = move || requests.iter().try_for_each(|()| draft.sync());
        let syncer = thread::Builder::new().name("ckpt-sync".into()).spawn_scoped(scope, sync);
        let syncer = syncer.cannot("start a thread to sync", draft.path())?;
        // Direct writes take next to no processor time, and charge no page cache to the job's memory limit.
        set_direct(draft, true);
        for (segment, offset) in full {
            write_segment(draft, &segment, offset)?;
            let _ = give_back.send(segment);
            if (offset + SEGMENT_BYTES as u64).is_multiple_of(SYNC_BYTES) {
                let _ = request_sync.try_send(());
            }
        }
        drop(request_sync);
        syncer.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

fn write_segment(draft: &Draft, segment: &[u8], offset: u64) -> Result<()> {
    match draft.write_sparingly(segment, offset) {
        // Some file systems accept `O_DIRECT` and then refuse the write.
        Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::InvalidInput => {
            set_direct(draft, false);
            draft.write_sparingly(segment, offset)
        }
        other => other,
    }
}
