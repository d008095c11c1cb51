//! Rebuilds an address space in a fork of the supervisor.
//!
//! While it is still an ordinary program, the fork decodes its anonymous memory into a [`Landing`] that neither it nor
//! the image uses. It then enters a copy of the agent there, and the supervisor has it unmap the rest of itself and move
//! the pages into place. No byte is copied after it is decoded.

use super::{AddressSpace, Backing, By, Mapping, Pool, Vdso};
use crate::agent::Flat;
use crate::arch::USER_END;
use crate::call;
use crate::contents::{Content, Loader, load_in_place};
use crate::files::FileId;
use crate::proc;
use crate::process::Live;
use crate::remote::{Call, FDS_AT_ONCE, Remote, linked};
use crate::restore::Restore;
use crate::types::{HUGE_PAGE, PAGE, Span, TaskId};
use anyhow::{Context, Result, ensure};
use ckpt_abi::Layout;
use ckpt_abi::settings::SHARED_MEMORY;
use libc::*;
use nix::errno::Errno;
use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::os::fd::{AsRawFd, RawFd};
use zerocopy::IntoBytes;

/// The distance kept from every other mapping, so that the fork's own threads and heap have room.
const MARGIN: u64 = 16 << 30;
const WRITABLE: i32 = PROT_READ | PROT_WRITE;
const MADV_GUARD_INSTALL: i32 = 102;

/// Where a process's memory waits before it is moved into place. The supervisor plans it before it forks.
pub struct Landing {
    pub whole: Span,
    /// Where this kernel's vDSO goes first. It lies just outside `whole`, since it may stay there.
    vdso: u64,
    restorer: Span,
    /// For each anonymous mapping that has content, by its index: its address here, and whether it gets huge pages.
    places: HashMap<usize, (u64, bool)>,
}

/// Huge pages make filling memory four times as fast, and are used where they add little to what the process held.
pub(super) fn fills_huge_pages(mapping: &Mapping, content: &Content) -> bool {
    let touched: HashSet<u64> = content.extents.iter().map(|extent| extent.window.start / HUGE_PAGE).collect();
    mapping.resident >= 2 * HUGE_PAGE
        && touched.len() as u64 * HUGE_PAGE <= mapping.resident + mapping.resident / 8 + 2 * HUGE_PAGE
}

/// The flags with which a mapping is made writable. The kernel refuses one request for more than the node's memory and
/// swap, but merges smaller ones into a mapping of any size.
fn writable_flags(mapping: &Mapping) -> i32 {
    static MOST: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| {
        nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |node| node.ram_total() + node.swap_total())
    });
    mapping.map_flags() | if !mapping.shared && mapping.span.length() > *MOST { MAP_NORESERVE } else { 0 }
}

fn flags_for(mapping: &Mapping, protection: i32) -> i32 {
    if protection & PROT_WRITE != 0 { writable_flags(mapping) } else { mapping.map_flags() }
}

impl Landing {
    /// `own` are the supervisor's mappings.
    pub fn plan(space: &AddressSpace, loader: Loader, own: &[Span], vdso: &Vdso) -> Result<Self> {
        let restorer = Span::at(vdso.whole().length() + PAGE, Flat::length()?);
        let (mut end, mut places) = (restorer.end, HashMap::new());
        for (index, mapping) in
            space.mappings.iter().enumerate().filter(|(_, mapping)| mapping.backing == Backing::Anonymous)
        {
            let Some(content) = mapping.content.map(|id| loader.get(id)).transpose()? else { continue };
            let huge = fills_huge_pages(mapping, content);
            // A huge page survives the move only between addresses that are alike within one.
            let start =
                if huge { end.next_multiple_of(HUGE_PAGE) + mapping.span.start % HUGE_PAGE } else { end + PAGE };
            places.insert(index, (start, huge));
            end = start + mapping.span.length();
            loader.meter.expect(content.bytes());
        }
        let guest = Span { start: ckpt_abi::mpi::GUEST.start, end: ckpt_abi::mpi::GUEST.end };
        let taken = space
            .mappings
            .iter()
            .map(|mapping| mapping.span)
            .chain([space.vdso.whole(), guest])
            .chain(own.iter().copied());
        let gaps = Span { start: 1 << 32, end: USER_END }.without(taken.collect());
        let gap = gaps
            .iter()
            .max_by_key(|gap| gap.length())
            .filter(|gap| gap.length() > end + 2 * MARGIN)
            .context("the address space is too full")?;
        let base = (gap.start + (gap.length() - end) / 2) / HUGE_PAGE * HUGE_PAGE;
        places.values_mut().for_each(|(start, _)| *start += base);
        Ok(Self {
            whole: Span { start: base + restorer.start, end: base + end },
            vdso: base,
            restorer: Span::at(base + restorer.start, restorer.length()),
            places,
        })
    }

    /// Runs in the fork: decodes the memory, and gives the restorer to enter.
    pub fn load(&self, (process, live): (TaskId, &Live), pool: &Pool, loader: Loader) -> Result<Layout> {
        let mut targets = Vec::new();
        for (index, (start, huge)) in &self.places {
            let mapping = &live.memory.mappings[*index];
            let (content, place) = (
                loader.get(mapping.content.context("a mapping has no pages")?)?,
                Span::at(*start, mapping.span.length()),
            );
            ensure!(lies_within(content, mapping), "the image has pages outside their mapping");
            // A large reservation that could not be written was never counted against the memory limit.
            let unreserved =
                if mapping.protection & PROT_WRITE == 0 && mapping.span.length() > 1 << 30 { MAP_NORESERVE } else { 0 };
            map_new(place, writable_flags(mapping) | unreserved)?;
            live.numa.prepare(mapping.span, *start);
            if *huge {
                advise_huge(place);
            } else if mapping.has("nh") {
                // SAFETY: the advice changes no byte. Where huge pages are the default, it must come before the pages.
                unsafe { madvise(place.start as *mut _, place.length() as usize, MADV_NOHUGEPAGE) };
            }
            // SAFETY: the place has just been mapped, and no fork that loads memory releases the pool.
            let rest = unsafe { pool.take((process, *index), mapping.span, content, *start) }?;
            let rest = rest.map_or(Cow::Borrowed(content), Cow::Owned);
            loader.meter.advance(content.bytes() - rest.bytes());
            targets.push((rest, start.wrapping_sub(mapping.span.start), *huge));
        }
        let mut targets: Vec<_> = targets.iter().map(|(content, shift, huge)| (&**content, *shift, *huge)).collect();
        // The store is read in the order in which it was written.
        targets.sort_by_key(|(content, ..)| content.extents.first().map(|extent| extent.window));
        let flat = Flat::at(self.restorer.start)?;
        map_new(self.restorer, MAP_PRIVATE)?;
        // SAFETY: each target and the restorer lie within a mapping that has just been made for it.
        unsafe {
            load_in_place(
                loader,
                &targets,
                always_huge() || live.memory.mappings.iter().any(|mapping| mapping.has("hg")),
            )?;
            std::ptr::copy_nonoverlapping(flat.bytes.as_ptr(), self.restorer.start as *mut u8, flat.bytes.len());
            Errno::result(mprotect(flat.text.start as *mut _, flat.text.length() as usize, PROT_READ | PROT_EXEC))?;
        }
        Ok(flat.layout)
    }
}

pub(super) fn lies_within(content: &Content, mapping: &Mapping) -> bool {
    let mut runs = content.extents.iter().flat_map(|extent| extent.window.runs());
    runs.all(|(address, bytes)| mapping.span.contains(address) && address + bytes.len() as u64 <= mapping.span.end)
}

pub(super) fn advise_huge(span: Span) {
    if !always_huge() {
        // SAFETY: the advice changes no byte of memory.
        unsafe { madvise(span.start as *mut _, span.length() as usize, MADV_HUGEPAGE) };
    }
}

pub(super) fn always_huge() -> bool {
    static SETTING: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
            .is_ok_and(|modes| modes.contains("[always]"))
    });
    *SETTING
}

fn map_new(span: Span, flags: i32) -> Result<()> {
    // SAFETY: nothing is replaced.
    let start = unsafe {
        mmap(span.start as *mut _, span.length() as usize, WRITABLE, flags | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0)
    };
    ensure!(start as u64 == span.start, "cannot map {} bytes of its memory: {}", span.length(), Errno::last().desc());
    Ok(())
}

impl AddressSpace {
    /// Turns the fork, which waits in the restorer, into this address space. `vdso` is the one that it has.
    /// Says whether `/proc/self/exe` could be set.
    pub fn restore(&self, remote: &Remote, landing: &Landing, vdso: &Vdso, restore: &Restore) -> Result<bool> {
        let mut calls: Vec<Call> = vdso.moves(vdso.whole().start, landing.vdso).collect();
        calls.push(call!(SYS_munmap, 0, landing.vdso));
        calls.push(call!(SYS_munmap, landing.whole.end, USER_END - landing.whole.end));
        let mut files: HashMap<(FileId, bool), Vec<&Mapping>> = HashMap::new();
        for (index, mapping) in self.mappings.iter().enumerate() {
            let (start, length) = (mapping.span.start, mapping.span.length());
            match (mapping.backing, landing.places.get(&index)) {
                (Backing::Anonymous, Some((from, huge))) => {
                    calls.push(call!(SYS_mremap, *from, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start));
                    // The advice cannot be withdrawn, but where it is needed to get huge pages this means the same.
                    calls.extend(
                        (*huge && !always_huge())
                            .then(|| call!(SYS_madvise, start, length, MADV_NOHUGEPAGE).may_fail()),
                    );
                }
                (Backing::Anonymous, None) => {
                    calls.push(call!(
                        SYS_mmap,
                        start,
                        length,
                        mapping.protection,
                        flags_for(mapping, mapping.protection) | MAP_ANONYMOUS | MAP_FIXED,
                        -1,
                        0
                    ));
                }
                (Backing::File { file, .. }, _) => {
                    files.entry((file, mapping.shared && mapping.has("mw"))).or_default().push(mapping)
                }
                (Backing::Segment { id, offset: 0 }, _) => {
                    let id = restore
                        .system_v
                        .get(&(SHARED_MEMORY, id))
                        .context("the image lacks a shared memory segment")?;
                    calls.push(call!(SYS_shmat, *id, start, if mapping.has("mw") { 0 } else { SHM_RDONLY }));
                }
                (Backing::Segment { .. } | Backing::Ring, _) => {}
            }
        }
        remote.run(calls)?;
        self.vdso.restore(remote, vdso, landing.vdso)?;
        for batch in Vec::from_iter(files).chunks(FDS_AT_ONCE) {
            map_files(batch, remote, restore)?;
        }
        remote.run(self.finishing_calls())?;
        self.set_bounds(remote, restore)
    }

    /// How far the main stack can grow before it meets new mappings. The kernel has chosen their place by the stack
    /// limit that the restart was started with.
    pub fn stack_room(&self, remote: &Remote) -> Result<u64> {
        let probe = remote.one(call!(SYS_mmap, 0, PAGE, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))?.result as u64;
        remote.one(call!(SYS_munmap, probe, PAGE))?;
        let [.., stack, _, _, _, _] = self.bounds;
        Ok(stack.wrapping_sub(probe))
    }

    fn finishing_calls(&self) -> Vec<Call> {
        // Keys are handed out in order. Where the processor has none, the memory is merely less protected.
        let keys = 1..u16::BITS - self.keys.leading_zeros();
        let mut calls: Vec<Call> = keys.clone().map(|_| call!(SYS_pkey_alloc, 0, 0).may_fail()).collect();
        for mapping in self.mappings.iter().filter(|mapping| mapping.backing != Backing::Ring) {
            let (start, length, protection) = (mapping.span.start, mapping.span.length(), mapping.protection);
            if mapping.content.is_some() && protection != WRITABLE || matches!(mapping.backing, Backing::Segment { .. })
            {
                calls.push(call!(SYS_mprotect, start, length, protection));
            }
            calls.extend(
                (mapping.key != 0).then(|| call!(SYS_pkey_mprotect, start, length, protection, mapping.key).may_fail()),
            );
            for (name, by) in mapping.traits() {
                calls.extend(match (name, by) {
                    // These two change what a program sees; the rest only how fast it runs.
                    ("dc" | "wf", By::Advice(advice)) => Some(call!(SYS_madvise, start, length, advice)),
                    (_, By::Advice(advice)) => Some(call!(SYS_madvise, start, length, advice).may_fail()),
                    ("lo", _) => Some(call!(SYS_mlock2, start, length, mapping.has("lf")).may_fail()),
                    _ => None,
                });
            }
            calls.extend(
                mapping
                    .guards
                    .iter()
                    .map(|guard| call!(SYS_madvise, guard.start, guard.length(), MADV_GUARD_INSTALL).may_fail()),
            );
            calls.extend(mapping.has("sl").then(|| call!(SYS_mseal, start, length, 0).may_fail()));
        }
        calls.extend(keys.filter(|key| self.keys >> key & 1 == 0).map(|key| call!(SYS_pkey_free, key).may_fail()));
        calls.extend((self.lock_future != 0).then(|| call!(SYS_mlockall, self.lock_future).may_fail()));
        calls
    }

    /// Setting the executable takes a capability, which only a user namespace gives.
    fn set_bounds(&self, remote: &Remote, restore: &Restore) -> Result<bool> {
        let set = |executable: RawFd| {
            let rest = [13 * 8, self.auxiliary_vector.len() as u64 | u64::from(executable as u32) << 32];
            let map = [self.bounds.as_bytes(), rest.as_bytes(), &self.auxiliary_vector].concat();
            call!(SYS_prctl, PR_SET_MM, PR_SET_MM_MAP, linked(map, &[11]), 13 * 8, 0)
        };
        if let Some(file) = self.executable_file.and_then(|file| restore.files.open(file, O_RDONLY).ok()) {
            let fd = remote.give(&[file.as_raw_fd()])?[0];
            let [set, _] = remote.each([set(fd).may_fail(), call!(SYS_close, fd)])?;
            if set.ok().is_some() {
                return Ok(true);
            }
        }
        remote
            .one(set(-1))
            .context("this kernel does not let a process set its heap's bounds (CONFIG_CHECKPOINT_RESTORE)")?;
        Ok(false)
    }
}

fn map_files(batch: &[((FileId, bool), Vec<&Mapping>)], remote: &Remote, restore: &Restore) -> Result<()> {
    let opened =
        batch.iter().map(|((file, writable), _)| restore.files.open(*file, if *writable { O_RDWR } else { O_RDONLY }));
    let opened = opened.collect::<Result<Vec<_>>>()?;
    let fds = remote.give(&opened.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>())?;
    let mut calls = Vec::new();
    for ((_, mappings), fd) in batch.iter().zip(fds) {
        for mapping in mappings {
            let Backing::File { offset, .. } = mapping.backing else { continue };
            let protection = if mapping.content.is_some() { WRITABLE } else { mapping.protection };
            calls.push(call!(
                SYS_mmap,
                mapping.span.start,
                mapping.span.length(),
                protection,
                flags_for(mapping, protection) | MAP_FIXED,
                fd,
                offset
            ));
        }
        calls.push(call!(SYS_close, fd));
    }
    remote.run(calls).context("cannot map its files")?;
    let memory: &proc::Memory = &remote.memory;
    let mut changed = batch.iter().flat_map(|(_, mappings)| mappings).filter_map(|mapping| mapping.content);
    changed.try_for_each(|content| restore.loader.read(content, |address, bytes| memory.put(address, bytes)))
}
