//! Pages that several processes hold alike at the same addresses, as a pool of workers does since its `fork`.
//!
//! The supervisor decodes them once, before it forks. Each fork then starts its mapping from that copy, so the kernel
//! shares the pages again until one of them writes.

use super::restore::{advise_huge, always_huge, fills_huge_pages, lies_within};
use super::{Backing, Mapping};
use crate::contents::{Content, Extent, Loader, Meter, Window, load_in_place};
use crate::image::Image;
use crate::types::{HUGE_PAGE, Span, TaskId};
use anyhow::{Context, Result};
use libc::*;
use nix::errno::Errno;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

/// Less is not worth the faults that unshare it.
const LEAST_SAVING: u64 = 4 << 20;

/// A process, and the index of one of its mappings.
type Place = (TaskId, usize);

struct Member<'a> {
    place: Place,
    mapping: &'a Mapping,
    content: &'a Content,
    huge: bool,
}

struct Common {
    content: Content,
    /// What is added to the job's addresses to give this copy's.
    shift: u64,
}

#[derive(Default)]
pub struct Pool {
    commons: Vec<Common>,
    by_place: HashMap<Place, usize>,
    mapped: RefCell<Vec<Span>>,
}

fn has(content: &Content, extent: &Extent) -> bool {
    let found = content.extents.binary_search_by_key(&extent.window, |own| own.window);
    found.is_ok_and(|index| content.extents[index] == *extent)
}

/// A process with NUMA policies wants pages of its own.
fn members<'a>(image: &'a Image, loader: Loader<'a>) -> Result<Vec<Member<'a>>> {
    let mut members = Vec::new();
    for (process, live) in image.live().filter(|(_, live)| live.numa.is_empty()) {
        for (index, mapping) in live.memory.mappings.iter().enumerate() {
            let is_plain = mapping.backing == Backing::Anonymous
                && mapping.protection & PROT_READ != 0
                && mapping.map_flags() & !MAP_NORESERVE == MAP_PRIVATE
                && (mapping.protection & PROT_WRITE != 0 || mapping.span.length() <= 1 << 30);
            let content = mapping.content.filter(|_| is_plain).map(|id| loader.get(id)).transpose()?;
            members.extend(content.filter(|content| lies_within(content, mapping)).map(|content| Member {
                place: (process.id, index),
                mapping,
                content,
                huge: fills_huge_pages(mapping, content),
            }));
        }
    }
    Ok(members)
}

/// The sets of members that have extents in common, those that save most first.
fn sets(members: &[Member]) -> Vec<Vec<usize>> {
    let mut holders: HashMap<_, Vec<usize>> = HashMap::new();
    for (index, member) in members.iter().enumerate() {
        for Extent { window, chunk } in &member.content.extents {
            let kind = (member.mapping.map_flags(), member.huge);
            holders.entry((window.start, window.pages, *chunk, kind)).or_default().push(index);
        }
    }
    let mut savings: BTreeMap<Vec<usize>, u64> = BTreeMap::new();
    for ((start, pages, ..), set) in holders.into_iter().filter(|(_, set)| set.len() > 1) {
        let saving = (Window { start, pages }.bytes() * (set.len() - 1)) as u64;
        *savings.entry(set).or_default() += saving;
    }
    let mut sets = Vec::from_iter(savings.into_iter().filter(|(_, saving)| *saving >= LEAST_SAVING));
    sets.sort_by_key(|(_, saving)| std::cmp::Reverse(*saving));
    sets.into_iter().map(|(set, _)| set).collect()
}

impl Pool {
    pub fn load(image: &Image, loader: Loader) -> Result<Self> {
        let mut pool = Self::default();
        if image.live().nth(1).is_none() {
            return Ok(pool);
        }
        let members = members(image, loader)?;
        for set in sets(&members) {
            let set = set.into_iter().map(|index| &members[index]);
            let set: Vec<_> = set.filter(|member| !pool.by_place.contains_key(&member.place)).collect();
            if set.len() > 1 {
                pool.add(&set, loader)?;
            }
        }
        Ok(pool)
    }

    /// The copy spans all of the members' mappings, and holds only what every one of them has.
    fn add(&mut self, set: &[&Member], loader: Loader) -> Result<()> {
        let (first, spans) = (set[0], set.iter().map(|member| member.mapping.span));
        let whole = Span::merged(spans.collect())[0];
        let extents =
            first.content.extents.iter().filter(|extent| set.iter().all(|member| has(member.content, extent)));
        let content = Content { extents: extents.copied().collect(), kind: first.content.kind };
        let (length, flags) = (whole.length() + HUGE_PAGE, first.mapping.map_flags() | MAP_ANONYMOUS);
        // SAFETY: the kernel picks a free address.
        let start = unsafe { mmap(std::ptr::null_mut(), length as usize, PROT_READ | PROT_WRITE, flags, -1, 0) };
        // Each process can still decode its own.
        if start == MAP_FAILED {
            return Ok(());
        }
        let mapped = Span::at(start as u64, length);
        self.mapped.get_mut().push(mapped);
        if first.huge {
            advise_huge(mapped);
        }
        // A huge page survives a move only between addresses that are alike within one.
        let shift = mapped.start.wrapping_sub(whole.start).wrapping_add(HUGE_PAGE - 1) & !(HUGE_PAGE - 1);
        // SAFETY: the content lies within the members' mappings, for which there is room in the one just made.
        unsafe {
            load_in_place(
                Loader { meter: &Meter::default(), ..loader },
                &[(&content, shift, first.huge)],
                always_huge(),
            )
        }?;
        self.by_place.extend(set.iter().map(|member| (member.place, self.commons.len())));
        self.commons.push(Common { content, shift });
        Ok(())
    }

    /// Runs in a fork: if a mapping has common pages, moves them to `start` and gives what is left to decode.
    ///
    /// # Safety
    /// The memory at `start` has been set aside for that mapping, and the pool has not been released.
    pub(super) unsafe fn take(
        &self,
        place: Place,
        span: Span,
        content: &Content,
        start: u64,
    ) -> Result<Option<Content>> {
        let Some(common) = self.by_place.get(&place).map(|index| &self.commons[*index]) else { return Ok(None) };
        let (from, length) = (span.start.wrapping_add(common.shift), span.length() as usize);
        // SAFETY: the caller's promise; a process has no other mapping in the same part of the copy.
        let moved = unsafe { mremap(from as *mut _, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start) };
        Errno::result(moved as i64).context("cannot share its memory with other processes again")?;
        let rest = content.extents.iter().filter(|extent| !has(&common.content, extent));
        Ok(Some(Content { extents: rest.copied().collect(), kind: content.kind }))
    }

    /// A process that outlives the restart must let go, or it would keep the pages after the job has freed them.
    pub fn release(&self) {
        for span in self.mapped.take() {
            // SAFETY: nothing refers to the memory.
            unsafe { munmap(span.start as *mut _, span.length() as usize) };
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.release();
    }
}
