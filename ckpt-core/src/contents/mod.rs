//! The bulk of an image: the bytes of memory and files, cut into chunks for the store.
//!
//! Bytes are taken in aligned windows of 64 pages. A chunk holds those pages of one window that matter, so untouched
//! and zero pages cost nothing, and a change in one window leaves the others' chunks as they were.

mod load;
mod paging;
pub mod parallel;
mod save;
mod staging;

pub use load::{Loader, load_in_place};
pub use save::{Origin, Saver};
pub use staging::Staging;

use crate::types::{PAGE, Span};
use ckpt_storage::{CHUNK_BYTES, ChunkId};
use minicbor::{Decode, Encode};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub const WINDOW: u64 = CHUNK_BYTES as u64;
const PAGE_BYTES: usize = PAGE as usize;
const _: () = assert!(WINDOW == PAGE * u64::BITS as u64);

/// An index into an image's contents.
#[derive(Clone, Copy, Debug, Encode, Decode)]
#[cbor(transparent)]
pub struct ContentId(#[n(0)] pub usize);

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Content {
    /// In the order of their offsets. Whatever they leave out is zero.
    #[n(0)]
    pub extents: Vec<Extent>,
    #[n(1)]
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(index_only)]
pub enum Kind {
    #[default]
    #[n(0)]
    Stored,
    /// Only the chunks' ids are kept, to tell later whether a file is the same.
    #[n(1)]
    Hashed,
    /// It was to be hashed, but changed while it was read.
    #[n(2)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Extent {
    #[n(0)]
    pub window: Window,
    #[n(1)]
    pub chunk: ChunkId,
}

/// Some pages of one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Window {
    /// An address for memory, an offset for a file.
    #[n(0)]
    pub start: u64,
    #[n(1)]
    pub pages: u64,
}

impl Window {
    /// The windows of all pages that the spans touch. The spans are in order.
    pub fn covering(spans: &[Span]) -> Vec<Self> {
        let mut windows: Vec<Self> = Vec::new();
        for span in spans.iter().filter(|span| span.start < span.end) {
            for start in (span.start / WINDOW * WINDOW..span.end).step_by(CHUNK_BYTES) {
                let (first, end) =
                    (span.start.saturating_sub(start) / PAGE, (span.end - start).min(WINDOW).div_ceil(PAGE));
                let pages = u64::MAX >> (64 - (end - first)) << first;
                match windows.last_mut() {
                    Some(last) if last.start == start => last.pages |= pages,
                    _ => windows.push(Self { start, pages }),
                }
            }
        }
        windows
    }

    pub fn bytes(self) -> usize {
        self.pages.count_ones() as usize * PAGE_BYTES
    }

    /// Each run of adjacent pages: where it is, and where it lies among the chunk's bytes.
    pub fn runs(self) -> impl Iterator<Item = (u64, Range<usize>)> {
        let (mut rest, mut packed) = (self.pages, 0);
        std::iter::from_fn(move || {
            let first = (rest != 0).then(|| rest.trailing_zeros())?;
            let count = (rest >> first).trailing_ones();
            rest &= u64::MAX.checked_shl(first + count).unwrap_or(0);
            let place = packed..packed + count as usize * PAGE_BYTES;
            packed = place.end;
            Some((self.start + u64::from(first) * PAGE, place))
        })
    }

    /// Closes up `bytes` over its zero pages, and gives the pages that remain.
    fn without_zeros(self, bytes: &mut [u8]) -> Self {
        let mut kept = Self { pages: 0, ..self };
        for (index, page) in (0..u64::BITS).filter(|page| self.pages >> page & 1 != 0).enumerate() {
            let place = index * PAGE_BYTES..(index + 1) * PAGE_BYTES;
            if !ckpt_storage::is_zero(&bytes[place.clone()]) {
                if kept.bytes() != place.start {
                    bytes.copy_within(place, kept.bytes());
                }
                kept.pages |= 1 << page;
            }
        }
        kept
    }
}

/// Room for one window. It is aligned as pages are, since AMD's processors copy at half speed to a place that lies a few
/// bytes further into its page than the source does, as `malloc`'s large blocks do.
#[derive(Default)]
struct Buffer(Vec<u8>);

impl Buffer {
    fn for_window(&mut self, window: Window) -> &mut [u8] {
        self.0.resize(self.0.len().max(window.bytes() + PAGE_BYTES), 0);
        let start = self.0.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
        &mut self.0[start..][..window.bytes()]
    }
}

impl Content {
    pub fn bytes(&self) -> u64 {
        self.extents.iter().map(|extent| extent.window.bytes() as u64).sum()
    }
}

/// How far a save or a restore has come, in bytes.
#[derive(Default)]
pub struct Meter {
    done: AtomicU64,
    total: AtomicU64,
}

impl Meter {
    fn reset(&self) {
        [&self.done, &self.total].into_iter().for_each(|count| count.store(0, Relaxed));
    }

    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }

    /// Bytes done, and bytes in all.
    pub fn read(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_hold_exactly_the_pages_that_spans_touch() {
        let spans = [Span { start: 10, end: PAGE + 1 }, Span::at(5 * PAGE, 130 * PAGE), Span::at(200 * PAGE, 0)];
        let runs = Window::covering(&spans).into_iter().flat_map(Window::runs);
        let touched = Span::merged(runs.map(|(start, place)| Span::at(start, place.len() as u64)).collect());
        assert_eq!(touched, [Span::at(0, 2 * PAGE), spans[1]]);
    }

    #[test]
    fn zero_pages_are_closed_up() {
        let mut bytes = [[0; PAGE_BYTES], [1; PAGE_BYTES], [0; PAGE_BYTES], [2; PAGE_BYTES]].concat();
        let kept = Window { start: 0, pages: 0b1_0110_0001 }.without_zeros(&mut bytes);
        assert_eq!(kept.pages, 0b1_0010_0000);
        assert_eq!(bytes[..kept.bytes()], [[1; PAGE_BYTES], [2; PAGE_BYTES]].concat());
    }
}
