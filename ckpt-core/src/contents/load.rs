//! Brings contents back from the store, verified, on all cores.

use super::paging::Pager;
use super::save::read_window;
use super::{Buffer, Content, ContentId, Extent, Kind, Meter, Window, parallel};
use crate::types::{HUGE_PAGE, Span};
use anyhow::{Context, Result};
use ckpt_storage::{Inflow, Reader};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

/// Smaller processes come in numbers, and read the same chunks, so they are better served by the page cache.
const LARGE: u64 = 16 << 20;

/// The contents of one checkpoint.
#[derive(Clone, Copy)]
pub struct Loader<'a> {
    pub contents: &'a [Content],
    pub reader: &'a Reader,
    pub meter: &'a Meter,
}

/// Extents that share a huge page go to one thread, which then faults it in once and fills it while it is in cache.
fn batches(content: &Content) -> impl Iterator<Item = &[Extent]> {
    content.extents.chunk_by(|one, next| one.window.start / HUGE_PAGE == next.window.start / HUGE_PAGE)
}

impl<'a> Loader<'a> {
    pub fn get(&self, id: ContentId) -> Result<&'a Content> {
        self.contents.get(id.0).context("the image names content that it does not have")
    }

    /// Passes each run of stored pages, with its offset, to `sink`.
    pub fn read(&self, id: ContentId, sink: impl Fn(u64, &[u8]) -> Result<()> + Sync) -> Result<()> {
        let batches: Vec<_> = batches(self.get(id)?).collect();
        parallel::each(
            batches.into_iter(),
            parallel::cores(),
            || (self.reader.lane(), Vec::new()),
            |(lane, buffer), batch| {
                batch.iter().try_for_each(|extent| {
                    buffer.resize(extent.window.bytes(), 0);
                    lane.get(extent.chunk, buffer)?;
                    extent.window.runs().try_for_each(|(offset, place)| sink(offset, &buffer[place]))
                })
            },
        )
    }

    /// Checks that the content can be read, if it is stored.
    pub fn verify(&self, id: ContentId) -> Result<()> {
        if self.get(id)?.kind == Kind::Stored { self.read(id, |_, _| Ok(())) } else { Ok(()) }
    }

    /// Writes the content into a file of `length` bytes that holds only zeros.
    pub fn write_to(&self, id: ContentId, file: &File, length: u64) -> Result<()> {
        self.read(id, |offset, bytes| {
            let wanted = length.saturating_sub(offset).min(bytes.len() as u64) as usize;
            Ok(file.write_all_at(&bytes[..wanted], offset)?)
        })
    }

    /// Whether `file`, cut to `length`, holds this content within `spans`.
    pub fn matches(&self, id: ContentId, file: &File, length: u64, spans: &[Span]) -> Result<bool> {
        let (content, found) = (self.get(id)?, Mutex::new(Vec::new()));
        if content.kind == Kind::Unknown || file.metadata()?.len() < length {
            return Ok(false);
        }
        let windows = Window::covering(spans);
        parallel::each(windows.chunks(8), parallel::cores(), Buffer::default, |buffer, batch| {
            for window in batch {
                let buffer = buffer.for_window(*window);
                read_window(file, *window, length, buffer)?;
                let window = window.without_zeros(buffer);
                let extent =
                    (window.pages != 0).then(|| Extent { window, chunk: self.reader.id_of(&buffer[..window.bytes()]) });
                _ = found.lock().map(|mut found| found.extend(extent));
            }
            Ok(())
        })?;
        let mut found = found.into_inner()?;
        found.sort_by_key(|extent| extent.window);
        Ok(found == content.extents)
    }
}

/// Decodes contents straight into this process's memory. Each comes with what is added to its offsets to give
/// addresses, and whether it is in huge pages. Unless the program `wants_huge` pages, small ones may take their place.
///
/// # Safety
/// Those addresses are writable memory that nothing else uses.
pub unsafe fn load_in_place(loader: Loader, targets: &[(&Content, u64, bool)], wants_huge: bool) -> Result<()> {
    let work = targets.iter().flat_map(|(content, shift, huge)| batches(content).map(|batch| (batch, *shift, *huge)));
    let (work, pager): (Vec<_>, _) = (work.collect(), Pager::new(!wants_huge));
    let bytes: u64 = targets.iter().map(|(content, ..)| content.bytes()).sum();
    let threads = (parallel::cores() + Inflow::READS).min((bytes / HUGE_PAGE) as usize);
    let chunks = work.iter().filter(|_| bytes >= LARGE).flat_map(|(batch, ..)| *batch).map(|extent| extent.chunk);
    let inflow = loader.reader.inflow(chunks, threads);
    parallel::each(
        work.into_iter(),
        threads,
        || (loader.reader.lane().fed_by(&inflow), Vec::new()),
        |(lane, buffer), (batch, shift, huge)| {
            let runs = batch.iter().flat_map(|extent| extent.window.runs());
            let spans = Span::merged(
                runs.map(|(offset, place)| Span::at(offset.wrapping_add(shift), place.len() as u64)).collect(),
            );
            let populate = || {
                for span in &spans {
                    // SAFETY: faulting in bulk changes no byte, and is only a speed-up.
                    unsafe { libc::madvise(span.start as *mut _, span.length() as usize, libc::MADV_POPULATE_WRITE) };
                }
            };
            match spans.iter().map(|span| span.length()).sum() {
                HUGE_PAGE if huge => pager.fault(HUGE_PAGE as usize, populate),
                _ => populate(),
            }
            for extent in batch {
                let mut runs = extent.window.runs().map(|(offset, place)| {
                    // SAFETY: the caller's promise; no two extents share a page.
                    (
                        unsafe { std::slice::from_raw_parts_mut(offset.wrapping_add(shift) as *mut u8, place.len()) },
                        place,
                    )
                });
                match runs.next() {
                    Some((whole, place)) if place.len() == extent.window.bytes() => lane.get(extent.chunk, whole)?,
                    first => {
                        buffer.resize(extent.window.bytes(), 0);
                        lane.get(extent.chunk, buffer)?;
                        first.into_iter().chain(runs).for_each(|(run, place)| run.copy_from_slice(&buffer[place]));
                    }
                }
                loader.meter.advance(extent.window.bytes() as u64);
            }
            Ok(())
        },
    )
}
