//! Reads memory and files, and puts them in the store on all cores.

use super::{Buffer, Content, ContentId, Extent, Kind, Meter, PAGE_BYTES, Staging, Window, parallel};
use crate::files::Stamp;
use crate::proc::Memory;
use crate::types::Span;
use anyhow::{Context, Result, bail};
use ckpt_storage::{ChunkId, WriteLane, Writer};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use std::fs::{self, File};
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Windows that a thread takes at a time.
const BATCH: usize = 8;

pub enum Origin {
    /// Private pages. With `over_file`, a page of zeros is kept, since it hides the file's own.
    /// A `sole_owner` is read with one copy instead of two, by a call that would unshare pages which a fork has left shared.
    Memory { memory: Arc<Memory>, sole_owner: Option<Pid>, over_file: bool },
    /// A file that can only be reached through a mapping, whose offset 0 is at `address`. Pages past its end fail.
    Mapping { memory: Arc<Memory>, address: u64 },
    /// The first `length` bytes of a file that the job may change as soon as it runs.
    Changing { path: PathBuf, length: u64 },
    /// The same of a file that only grows, which can wait until the job runs again.
    Growing { path: PathBuf, length: u64 },
    /// A file that is not expected to change at all, and is checked afterwards.
    Steady { path: PathBuf, stamp: Stamp },
}

struct Source {
    content: ContentId,
    origin: Origin,
    spoiled: AtomicBool,
}

struct Piece {
    source: usize,
    window: Window,
    chunk: Option<ChunkId>,
}

/// Gathers what is to be saved while the job stands still, then saves it.
pub struct Saver<'a> {
    writer: &'a Writer,
    meter: &'a Meter,
    contents: Vec<Content>,
    sources: Vec<Source>,
    /// What must be read before the job runs again. The first `staged` of them wait in the staging area.
    urgent: Vec<Piece>,
    staged: usize,
    later: Vec<Piece>,
}

/// One thread's tools.
struct Lane<'a> {
    store: WriteLane<'a>,
    buffer: Buffer,
    open: Option<(usize, File)>,
}

impl<'a> Saver<'a> {
    pub fn new(writer: &'a Writer, meter: &'a Meter) -> Self {
        meter.reset();
        Self {
            writer,
            meter,
            contents: Vec::new(),
            sources: Vec::new(),
            urgent: Vec::new(),
            staged: 0,
            later: Vec::new(),
        }
    }

    pub fn content(&mut self, kind: Kind) -> ContentId {
        self.contents.push(Content { extents: Vec::new(), kind });
        ContentId(self.contents.len() - 1)
    }

    /// Takes over what an earlier checkpoint has saved, if the store still holds it.
    pub fn reuse(&mut self, earlier: &Content) -> Option<ContentId> {
        let whole =
            earlier.kind == Kind::Hashed || earlier.extents.iter().all(|extent| self.writer.reuse(extent.chunk));
        whole.then(|| {
            self.contents.push(earlier.clone());
            ContentId(self.contents.len() - 1)
        })
    }

    /// The same for one window, which has no extent if it is all zeros.
    pub fn take_over(&mut self, content: ContentId, extent: Option<Extent>) -> bool {
        let is_held = extent.is_none_or(|extent| self.writer.reuse(extent.chunk));
        self.contents[content.0].extents.extend(extent.filter(|_| is_held));
        is_held
    }

    pub fn add(&mut self, content: ContentId, origin: Origin, spans: &[Span]) {
        self.add_windows(content, origin, Window::covering(spans));
    }

    pub fn add_windows(&mut self, content: ContentId, origin: Origin, windows: Vec<Window>) {
        let can_wait = matches!(origin, Origin::Growing { .. } | Origin::Steady { .. });
        let source = self.sources.len();
        self.meter.expect(windows.iter().map(|window| window.bytes() as u64).sum());
        let pieces = windows.into_iter().map(|window| Piece { source, window, chunk: None });
        if can_wait { &mut self.later } else { &mut self.urgent }.extend(pieces);
        self.sources.push(Source { content, origin, spoiled: AtomicBool::new(false) });
    }

    /// Reads all that the job may change. What fits is copied to `staging`; the rest is stored at once.
    pub fn while_frozen(&mut self, staging: &mut Staging) -> Result<()> {
        let mut pieces = std::mem::take(&mut self.urgent);
        let batches = staged(&mut pieces, staging);
        self.staged = batches.iter().map(|(batch, _)| batch.len()).sum();
        parallel::each(
            batches.into_iter(),
            parallel::cores(),
            || None,
            |open, (batch, mut room)| {
                batch.iter().try_for_each(|piece| {
                    self.read(piece, room.split_off_mut(..piece.window.bytes()).unwrap_or_default(), open)
                })
            },
        )?;
        self.read_and_store(&mut pieces[self.staged..], parallel::cores())?;
        self.urgent = pieces;
        Ok(())
    }

    /// Stores the rest, on `threads` threads.
    pub fn finish(mut self, mut staging: Staging, threads: usize) -> Result<Vec<Content>> {
        let (mut urgent, mut later) = (std::mem::take(&mut self.urgent), std::mem::take(&mut self.later));
        let batches = staged(&mut urgent[..self.staged], &mut staging);
        parallel::each(
            batches.into_iter(),
            threads,
            || self.writer.lane(),
            |lane, (batch, mut room)| {
                batch.iter_mut().try_for_each(|piece| {
                    self.store(piece, room.split_off_mut(..piece.window.bytes()).unwrap_or_default(), lane)
                })
            },
        )?;
        drop(staging);
        self.read_and_store(&mut later, threads)?;
        for source in &self.sources {
            let Origin::Steady { path, stamp } = &source.origin else { continue };
            if source.spoiled.load(Relaxed) || !fs::metadata(path).is_ok_and(|now| Stamp::of(&now) == *stamp) {
                match &mut self.contents[source.content.0].kind {
                    Kind::Stored => crate::types::busy!("{} changed while it was saved", path.display()),
                    kind => *kind = Kind::Unknown,
                }
            }
        }
        for piece in urgent.into_iter().chain(later) {
            let extents = &mut self.contents[self.sources[piece.source].content.0].extents;
            extents.extend(piece.chunk.map(|chunk| Extent { window: piece.window, chunk }));
        }
        self.contents.iter_mut().for_each(|content| content.extents.sort_by_key(|extent| extent.window));
        Ok(self.contents)
    }

    fn read_and_store(&self, pieces: &mut [Piece], threads: usize) -> Result<()> {
        let lane = || Lane { store: self.writer.lane(), buffer: Buffer::default(), open: None };
        parallel::each(pieces.chunks_mut(BATCH), threads, lane, |lane, batch| {
            batch.iter_mut().try_for_each(|piece| {
                let bytes = lane.buffer.for_window(piece.window);
                self.read(piece, bytes, &mut lane.open)?;
                self.store(piece, bytes, &mut lane.store)
            })
        })
    }

    fn read(&self, piece: &Piece, bytes: &mut [u8], open: &mut Option<(usize, File)>) -> Result<()> {
        let source = &self.sources[piece.source];
        let mut from_file = |path: &PathBuf, length, bytes: &mut [u8]| {
            let file = match open.take().filter(|(source, _)| *source == piece.source) {
                Some((_, file)) => file,
                None => File::open(path)?,
            };
            read_window(&open.insert((piece.source, file)).1, piece.window, length, bytes)
        };
        match &source.origin {
            Origin::Memory { sole_owner: Some(process), .. } if read_directly(*process, piece.window, bytes) => Ok(()),
            Origin::Memory { memory, .. } => piece.window.runs().try_for_each(|(address, place)| {
                memory
                    .0
                    .read_exact_at(&mut bytes[place], address)
                    .with_context(|| format!("cannot read memory at {address:#x}"))
            }),
            Origin::Mapping { memory, address } => piece.window.runs().try_for_each(|(offset, place)| {
                let pages =
                    (address.wrapping_add(offset)..).step_by(PAGE_BYTES).zip(bytes[place].chunks_mut(PAGE_BYTES));
                for (address, page) in pages {
                    match memory.0.read_exact_at(page, address) {
                        Err(error) if error.raw_os_error() == Some(libc::EIO) => page.fill(0),
                        Err(error) => bail!("cannot read memory at {address:#x}: {error}"),
                        Ok(()) => {}
                    }
                }
                Ok(())
            }),
            Origin::Changing { path, length } | Origin::Growing { path, length } => from_file(path, *length, bytes)
                .with_context(|| format!("cannot read {}", fs::read_link(path).unwrap_or(path.clone()).display())),
            Origin::Steady { path, stamp } => {
                source.spoiled.fetch_or(from_file(path, stamp.size, bytes).is_err(), Relaxed);
                Ok(())
            }
        }
    }

    fn store(&self, piece: &mut Piece, bytes: &mut [u8], lane: &mut WriteLane) -> Result<()> {
        let source = &self.sources[piece.source];
        self.meter.advance(bytes.len() as u64);
        if !matches!(source.origin, Origin::Memory { over_file: true, .. }) {
            piece.window = piece.window.without_zeros(bytes);
        }
        piece.chunk = match &bytes[..piece.window.bytes()] {
            [] => None,
            bytes if self.contents[source.content.0].kind == Kind::Stored => Some(lane.put(bytes)?),
            bytes => Some(self.writer.id_of(bytes)),
        };
        Ok(())
    }
}

/// Some sites deny the call, and it cannot read all kinds of page.
fn read_directly(process: Pid, window: Window, bytes: &mut [u8]) -> bool {
    let runs: Vec<_> =
        window.runs().map(|(address, place)| RemoteIoVec { base: address as usize, len: place.len() }).collect();
    process_vm_readv(process, &mut [IoSliceMut::new(bytes)], &runs) == Ok(window.bytes())
}

/// Pairs batches of pieces with their places in the staging area, for as far as that goes.
fn staged<'a>(pieces: &'a mut [Piece], staging: &'a mut Staging) -> Vec<(&'a mut [Piece], &'a mut [u8])> {
    let mut free = staging.bytes();
    let place = |batch: &'a mut [Piece]| {
        let room = free.split_off_mut(..batch.iter().map(|piece| piece.window.bytes()).sum::<usize>())?;
        Some((batch, room))
    };
    pieces.chunks_mut(BATCH).map_while(place).collect()
}

/// Reads a window of a file as if the file ended at `length` and zeros followed.
pub(super) fn read_window(file: &File, window: Window, length: u64, bytes: &mut [u8]) -> std::io::Result<()> {
    window.runs().try_for_each(|(offset, place)| {
        let present = length.saturating_sub(offset).min(place.len() as u64) as usize;
        let (data, padding) = bytes[place].split_at_mut(present);
        padding.fill(0);
        file.read_exact_at(data, offset)
    })
}
