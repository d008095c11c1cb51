//! Reads ahead of the lanes, in long direct reads, when it is known which chunks they will ask for.
//!
//! Filling the page cache takes as much processor time as decoding does. Whatever goes wrong here leaves the chunk to the
//! usual way of reading, which knows of other copies and of damage.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};
use nix::libc;

use crate::{ChunkId, Entry, Supply, lock};

const BLOCK: u64 = 4096;
/// The longest read is one huge page. Below the shortest, the kernel's own reading ahead does better.
const STRETCH_BYTES: [u64; 2] = [256 << 10, 2 << 20];
/// Reading past this much that is not wanted costs less than another request.
const GAP_BYTES: u64 = 64 << 10;
const MOST_BUFFERS: usize = 64;

/// A part of a pack that is read at once.
struct Stretch {
    pack: usize,
    start: u64,
    end: u64,
    /// The place of its earliest chunk in the order of reading.
    turn: usize,
    chunks: Vec<(u64, Entry)>,
}

enum Progress {
    Unread,
    Reading,
    Read(Arc<MmapMut>),
    Over,
}

struct State {
    /// The stretch and the offset of each chunk that has yet to be asked for.
    places: HashMap<ChunkId, (usize, u64, Entry)>,
    /// For each stretch, with how many of its chunks have yet to be dealt with.
    progress: Vec<(Progress, usize)>,
    next: usize,
    /// How many more reads may be under way, and how many more buffers may be made.
    reads: usize,
    unmade: usize,
    free: Vec<MmapMut>,
}

/// For the lanes of one large piece of work.
pub struct Inflow {
    packs: Vec<File>,
    stretches: Vec<Stretch>,
    state: Mutex<State>,
    news: Condvar,
}

#[allow(unsafe_code)]
fn is_cached(pack: &MmapRaw, offset: u64) -> bool {
    let (page, mut is_present) = (pack.as_ptr().wrapping_add((offset / BLOCK * BLOCK) as usize), 0u8);
    // SAFETY: it only looks at the page tables, and writes one byte for the one page.
    unsafe { libc::mincore(page.cast_mut().cast(), 1, &mut is_present) == 0 && is_present & 1 != 0 }
}

/// The stretches of a pack that are worth reading directly. Each chunk comes with its offset and its turn.
fn stretches_of(pack: usize, file: &File, mut chunks: Vec<(u64, usize, Entry)>) -> Vec<Stretch> {
    let (mut all, Ok(view)) = (Vec::<Stretch>::new(), MmapOptions::new().map_raw_read_only(file)) else {
        return Vec::new();
    };
    chunks.sort_unstable_by_key(|(offset, turn, _)| (*offset, *turn));
    chunks.dedup_by_key(|(offset, ..)| *offset);
    for (offset, turn, entry) in chunks {
        let end = offset + u64::from(entry.stored_len);
        match all.last_mut().filter(|last| offset <= last.end + GAP_BYTES && end <= last.start + STRETCH_BYTES[1]) {
            Some(last) => {
                (last.end, last.turn) = (end, last.turn.min(turn));
                last.chunks.push((offset, entry));
            }
            None => all.push(Stretch { pack, start: offset / BLOCK * BLOCK, end, turn, chunks: vec![(offset, entry)] }),
        }
    }
    all.retain(|own| own.end - own.start >= STRETCH_BYTES[0] && !is_cached(&view, own.start.midpoint(own.end)));
    all
}

impl Inflow {
    /// So many of the lanes may be waiting for the disk, so there should be that many more lanes than cores.
    pub const READS: usize = 2;

    pub(crate) fn plan(supply: &dyn Supply, ids: &mut dyn Iterator<Item = ChunkId>, lanes: usize) -> Self {
        let mut by_pack = HashMap::<_, Vec<_>>::new();
        for (turn, (file, offset, entry)) in ids.filter_map(|id| supply.locate(id)).enumerate() {
            by_pack.entry(file.as_raw_fd()).or_default().push((offset, turn, entry));
        }
        let (mut packs, mut stretches) = (Vec::new(), Vec::new());
        for (fd, chunks) in by_pack {
            let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(format!("/proc/self/fd/{fd}"));
            let Ok(direct) = direct else { continue };
            stretches.extend(stretches_of(packs.len(), &direct, chunks));
            packs.push(direct);
        }
        stretches.sort_unstable_by_key(|stretch| stretch.turn);
        let places = stretches.iter().enumerate().flat_map(|(index, stretch)| {
            stretch.chunks.iter().map(move |(offset, entry)| (entry.id, (index, offset - stretch.start, *entry)))
        });
        let state = State {
            places: places.collect(),
            progress: stretches.iter().map(|stretch| (Progress::Unread, stretch.chunks.len())).collect(),
            next: 0,
            reads: Self::READS,
            unmade: (lanes + Self::READS + packs.len()).min(MOST_BUFFERS),
            free: Vec::new(),
        };
        Self { packs, stretches, state: Mutex::new(state), news: Condvar::new() }
    }

    fn read(&self, index: usize, buffer: Option<MmapMut>) -> Option<MmapMut> {
        let Stretch { pack, start, end, .. } = self.stretches[index];
        let fresh =
            || MmapMut::map_anon(STRETCH_BYTES[1] as usize).ok().inspect(|new| _ = new.advise(Advice::HugePage));
        let mut buffer = buffer.or_else(fresh)?;
        let length = self.packs[pack].read_at(&mut buffer[..(end - start).next_multiple_of(BLOCK) as usize], start);
        (length.ok()? as u64 >= end - start).then_some(buffer)
    }

    fn read_next<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let (index, buffer) = (state.next, state.free.pop());
        (state.next, state.reads) = (index + 1, state.reads - 1);
        state.unmade -= usize::from(buffer.is_none());
        state.progress[index].0 = Progress::Reading;
        drop(state);
        let buffer = self.read(index, buffer);
        let mut state = lock(&self.state);
        (state.reads, state.unmade) = (state.reads + 1, state.unmade + usize::from(buffer.is_none()));
        state.progress[index].0 = buffer.map_or(Progress::Over, |buffer| Progress::Read(Arc::new(buffer)));
        state.release_if_done(index);
        self.news.notify_all();
        state
    }

    /// Gives `take` the chunk's stored bytes, if they come this way and match their checksum.
    pub(crate) fn with_chunk<T>(&self, id: ChunkId, take: impl FnOnce(&Entry, &[u8]) -> Option<T>) -> Option<T> {
        let mut state = lock(&self.state);
        let (index, offset, entry) = state.places.remove(&id)?;
        let buffer = loop {
            let may_read = state.reads > 0 && state.has_buffer() && state.next < self.stretches.len();
            if may_read {
                state = self.read_next(state);
            }
            match &state.progress[index].0 {
                Progress::Read(buffer) => break Some(buffer.clone()),
                Progress::Over => break None,
                // The buffers may be held for chunks that only come after this one.
                Progress::Unread if !state.has_buffer() => break None,
                _ if may_read => {}
                _ => state = self.news.wait(state).unwrap_or_else(PoisonError::into_inner),
            }
        };
        drop(state);
        let taken = buffer.and_then(|buffer| {
            take(
                &entry,
                Some(&buffer[offset as usize..][..entry.stored_len as usize]).filter(|own| entry.matches(own))?,
            )
        });
        let mut state = lock(&self.state);
        state.progress[index].1 -= 1;
        state.release_if_done(index);
        taken
    }
}

impl State {
    fn has_buffer(&self) -> bool {
        self.unmade > 0 || !self.free.is_empty()
    }

    fn release_if_done(&mut self, index: usize) {
        if let (progress @ Progress::Read(_), 0) = &mut self.progress[index]
            && let Progress::Read(buffer) = std::mem::replace(progress, Progress::Over)
        {
            self.free.extend(Arc::into_inner(buffer));
        }
    }
}
