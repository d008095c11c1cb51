//! Appending to a pack while the disk works in the background.
//!
//! All lanes of a process fill the same segment. That keeps memory independent of their number, and stores chunks in the
//! order in which they are read back. A full segment takes the next free place in the file, which other processes share.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::mem;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use memmap2::{Advice, MmapMut};

use super::{Entry, Slot};
use crate::claims::Claims;
use crate::error::Context;
use crate::{Error, Invitation, Result, file};

/// What direct writes are aligned to.
pub(super) const BLOCK_BYTES: usize = 4096;
/// The most is a multiple of the size of a huge page.
const SEGMENT_BYTES: [usize; 2] = [512 << 10, 4 << 20];
/// For all writers together: enough to keep the lanes busy through incompressible data or a slow moment of the disk.
const BUFFER_BYTES: usize = 48 << 20;
/// How often a background sync is asked for.
const SYNC_BYTES: usize = 16 << 20;

/// One process's way into a pack.
pub(crate) struct Outlet {
    pub claims: Arc<Claims>,
    file: File,
    /// Direct writes take next to no processor time, and charge no page cache to the job's memory limit.
    direct: Option<File>,
    place: PathBuf,
    buffer_bytes: usize,
    patience: Duration,
}

impl Outlet {
    pub fn join(invitation: &Invitation, descriptors: Vec<OwnedFd>) -> Result<Self> {
        let (place, mut descriptors) = (PathBuf::from(OsStr::from_bytes(&invitation.place)), descriptors.into_iter());
        let mut next = || descriptors.next().ok_or(nix::Error::EMFILE);
        let claims = Claims::map(next().cannot("open", &place)?).cannot("map the table for", &place)?.into();
        let (file, direct) = (next().cannot("open", &place)?.into(), next().ok().map(File::from));
        let buffer_bytes = BUFFER_BYTES / invitation.writers.max(1);
        Ok(Self { claims, file, direct, place, buffer_bytes, patience: invitation.patience })
    }

    fn write(&self, Full { segment, len, offset }: &Full, is_last: bool) -> Result<()> {
        file::check_room(&self.file, &self.place, *len as u64)?;
        let direct = self.direct.as_ref().filter(|_| !is_last);
        match direct.map(|direct| direct.write_all_at(&segment[..len.next_multiple_of(BLOCK_BYTES)], *offset)) {
            // Some file systems accept `O_DIRECT` and then refuse the write.
            Some(written) if !written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) => {
                written
            }
            _ => self.file.write_all_at(&segment[..*len], *offset),
        }
        .cannot("write in", &self.place)
    }
}

struct Full {
    /// An anonymous mapping is aligned as `O_DIRECT` requires, and costs only the pages that are touched.
    segment: MmapMut,
    len: usize,
    offset: u64,
}

pub(crate) struct Spool {
    outlet: Arc<Outlet>,
    segment_bytes: usize,
    /// The one that is being filled, how far, and the chunks in it.
    current: Option<(MmapMut, usize, Vec<Entry>)>,
    slots: Vec<Slot>,
    allocated: usize,
    flusher: Option<Flusher>,
}

/// The thread that writes. It gives back each segment, and ends with its first error, or with nothing if all is written.
struct Flusher {
    submit: Sender<(Full, bool)>,
    written: Receiver<Result<Option<MmapMut>>>,
}

impl Spool {
    pub fn new(outlet: Outlet) -> Self {
        let segment_bytes = (outlet.buffer_bytes / 4).next_power_of_two().clamp(SEGMENT_BYTES[0], SEGMENT_BYTES[1]);
        Self { outlet: outlet.into(), segment_bytes, current: None, slots: Vec::new(), allocated: 0, flusher: None }
    }

    /// Has another thread fault in half of the segments, which takes a virtual machine 5 ms for each.
    pub fn warm_up(&mut self) -> Result<()> {
        if self.flusher.is_none() {
            let segments = (0..self.most_segments() / 2).map(|_| self.allocate(true)).collect::<Result<_>>()?;
            self.flusher = Some(Flusher::start(self.outlet.clone(), segments)?);
        }
        Ok(())
    }

    fn most_segments(&self) -> usize {
        (self.outlet.buffer_bytes / self.segment_bytes).max(2)
    }

    /// After an error, the spool is only good for dropping.
    pub fn append(&mut self, entry: Entry, stored: &[u8]) -> Result<()> {
        if self.current.as_ref().is_some_and(|(_, len, _)| len + stored.len() > self.segment_bytes) {
            self.hand_over(false)?;
        }
        let current = self.current.take().map_or_else(|| Ok((self.spare()?, 0, Vec::new())), Ok)?;
        let (segment, len, entries) = self.current.insert(current);
        segment[*len..][..stored.len()].copy_from_slice(stored);
        *len += stored.len();
        entries.push(entry);
        Ok(())
    }

    fn hand_over(&mut self, is_last: bool) -> Result<()> {
        let Some((mut segment, len, entries)) = self.current.take() else { return Ok(()) };
        let padded = len.next_multiple_of(BLOCK_BYTES);
        segment[len..padded].fill(0);
        let offset = self.outlet.claims.reserve(padded as u64);
        self.slots.extend(entries.into_iter().scan(offset, |next, entry| {
            Some(Slot { entry, offset: mem::replace(next, *next + u64::from(entry.stored_len)) })
        }));
        let flusher = self.flusher.take().map_or_else(|| Flusher::start(self.outlet.clone(), Vec::new()), Ok)?;
        // If the thread has failed, it has said why.
        let _ = self.flusher.insert(flusher).submit.send((Full { segment, len, offset }, is_last));
        Ok(())
    }

    /// The flusher's next word, or `None` if it has none within `patience`.
    fn hear(&self, patience: Duration) -> Option<Result<Option<MmapMut>>> {
        match self.flusher.as_ref()?.written.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => None,
            word => Some(word.map_err(io::Error::other).cannot("write in", &self.outlet.place).flatten()),
        }
    }

    fn await_word(&self) -> Result<Option<MmapMut>> {
        let Outlet { place, patience, .. } = &*self.outlet;
        self.hear(*patience).unwrap_or_else(|| Err(Error::Stalled { path: place.clone(), seconds: patience.as_secs() }))
    }

    /// An empty segment; waits for the disk if all are in use.
    fn spare(&mut self) -> Result<MmapMut> {
        let may_allocate = self.allocated < self.most_segments();
        let written = if may_allocate { self.hear(Duration::ZERO).unwrap_or(Ok(None)) } else { self.await_word() };
        written?.map_or_else(|| self.allocate(self.allocated > 0), Ok)
    }

    fn allocate(&mut self, will_fill: bool) -> Result<MmapMut> {
        let segment = MmapMut::map_anon(self.segment_bytes).cannot("allocate a buffer for", &self.outlet.place)?;
        if will_fill {
            // Huge pages are quicker to fault in and to pin, and make larger requests to the disk.
            let _ = segment.advise(Advice::HugePage);
        }
        self.allocated += 1;
        Ok(segment)
    }

    /// Returns where the chunks are, when all are written, though not synced.
    pub fn finish(mut self) -> Result<Vec<Slot>> {
        let has_last = self.current.is_some();
        self.hand_over(true)?;
        while has_last && self.await_word()?.is_some() {}
        Ok(self.slots)
    }
}

impl Flusher {
    /// Nothing waits for the thread to end, since the disk may hang.
    fn start(outlet: Arc<Outlet>, fresh: Vec<MmapMut>) -> Result<Self> {
        let ((submit, full), (give_back, written), place) = (mpsc::channel(), mpsc::channel(), outlet.place.clone());
        let body = move || {
            for mut segment in fresh {
                segment.iter_mut().step_by(BLOCK_BYTES).for_each(|byte| *byte = 1);
                let _ = give_back.send(Ok(Some(segment)));
            }
            let outcome = flush(&outlet, full, &give_back);
            drop(outlet);
            let _ = give_back.send(outcome.map(|()| None));
        };
        thread::Builder::new().name("ckpt-flush".into()).spawn(body).cannot("start a thread to write in", &place)?;
        Ok(Self { submit, written })
    }
}

/// A disk's write cache takes data much faster than it makes it durable. Syncing along the way, on a thread that no
/// write waits for, leaves little for the final sync.
fn flush(outlet: &Outlet, full: Receiver<(Full, bool)>, give_back: &Sender<Result<Option<MmapMut>>>) -> Result<()> {
    thread::scope(|scope| {
        let (mut syncer, mut unsynced) = (None, 0);
        for (full, is_last) in full {
            outlet.write(&full, is_last)?;
            unsynced += full.len;
            if is_last || give_back.send(Ok(Some(full.segment))).is_err() {
                break;
            }
            if unsynced >= SYNC_BYTES && syncer.is_none() {
                let (request, requests) = mpsc::sync_channel(1);
                // The kernel reports a failed write-back only once, so this thread's error has to fail the file.
                let sync =
                    move || requests.iter().try_for_each(|()| outlet.file.sync_all().cannot("sync in", &outlet.place));
                let thread = thread::Builder::new().name("ckpt-sync".into()).spawn_scoped(scope, sync);
                syncer = Some((request, thread.cannot("start a thread to sync in", &outlet.place)?));
            }
            if let Some((request, _)) = syncer.as_ref().filter(|_| unsynced >= SYNC_BYTES) {
                (_, unsynced) = (request.try_send(()), 0);
            }
        }
        let Some((request, thread)) = syncer else { return Ok(()) };
        drop(request);
        thread.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}
