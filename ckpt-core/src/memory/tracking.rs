//! Spares a checkpoint from reading memory that the kernel vouches has not been written since the last one.
//!
//! A write to a protected page costs the job a fault, and splits a huge page. So only what two checkpoints in a row have
//! found alike is protected. That happens only while the job is frozen and has nothing pinned, since a device writes to
//! pinned pages unseen. It takes a userfaultfd that resolves its faults by itself, which Linux has from 6.7.

use crate::contents::{Content, ContentId, Extent, Saver, WINDOW, Window};
use crate::freeze::Parked;
use crate::proc::{self, Area, Fields};
use crate::remote::Remote;
use crate::types::{HUGE_PAGE, Span};
use crate::{call, sys};
use nix::unistd::Pid;
use std::collections::HashMap;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

/// A smaller mapping is read in a few milliseconds.
const WORTH_TRACKING: u64 = 16 << 20;

const USER_MODE_ONLY: i32 = 1;
const UFFDIO_API: u64 = 0xc018_aa3f;
const UFFDIO_REGISTER: u64 = 0xc020_aa00;
const UFFDIO_WRITEPROTECT: u64 = 0xc018_aa06;
const FEATURE_WP_ASYNC: u64 = 1 << 15;
const REGISTER_MODE_WP: u64 = 1 << 1;

/// What a checkpoint has found in a window.
#[derive(Clone, Copy)]
struct Record {
    /// The pages that it had, and what was stored for those that were not zeros.
    pages: u64,
    extent: Option<Extent>,
    /// Whether the checkpoint before had found the same.
    is_steady: bool,
}

/// One process. Dropping it lifts the protection.
#[derive(Default)]
pub struct Tracked {
    guard: Option<OwnedFd>,
    is_allowed: bool,
    /// By the window's start. A page that is protected now has not been written since these were read.
    records: HashMap<u64, Record>,
    /// What the checkpoint that is under way takes.
    taken: Vec<(ContentId, Vec<Window>)>,
}

/// A checkpoint that fails forgets the processes that it has come to, since it may have protected pages anew.
#[derive(Default)]
pub struct Tracker(HashMap<Pid, Tracked>);

/// A driver or an io_uring may pin pages without counting them, and a filter may answer the call with a signal.
fn may_track(parked: &Parked, areas: &[Area]) -> bool {
    const MEMORY_AND_TERMINALS: [u32; 3] = [1, 5, 136];
    let task = parked.remote.pid;
    let is_device = |fd: &RawFd| {
        let file = proc::path(task, &format!("fd/{fd}")).metadata();
        file.is_ok_and(|file| {
            file.file_type().is_char_device() && !MEMORY_AND_TERMINALS.contains(&libc::major(file.rdev()))
        })
    };
    let is_clear =
        |status: Fields| ["VmPin", "Seccomp"].iter().all(|key| status.number::<u64>(key).is_ok_and(|count| count == 0));
    areas.iter().any(is_worth_tracking)
        && !areas.iter().any(|area| area.named("anon_inode:"))
        && !parked.own_descriptors.iter().any(is_device)
        && Fields::read(task, "status").is_ok_and(is_clear)
}

fn is_worth_tracking(area: &Area) -> bool {
    area.inode == 0 && area.private_bytes >= WORTH_TRACKING && !["gd", "ht", "dp"].iter().any(|flag| area.has(flag))
}

fn new_guard(remote: &Remote) -> Option<OwnedFd> {
    let fd = remote.one(call!(SYS_userfaultfd, libc::O_CLOEXEC | USER_MODE_ONLY).may_fail()).ok()?.ok()? as RawFd;
    let guard = remote.take(&[fd]);
    remote.one(call!(SYS_close, fd)).ok()?;
    // SAFETY: this is a `uffdio_api`.
    guard.ok()?.pop().filter(|guard| unsafe { sys::ioctl(guard, UFFDIO_API, [0xaa, FEATURE_WP_ASYNC, 0]) }.is_ok())
}

impl Tracker {
    /// To be given to a new tracker, which then [`learn`](Self::learn)s from the checkpoint.
    pub fn take(&mut self, parked: &Parked, areas: &[Area]) -> Tracked {
        let mut tracked = self.0.remove(&parked.pid).unwrap_or_default();
        // The process may have started another program.
        tracked.guard.take_if(|_| !areas.iter().any(|area| area.has("uw")));
        Tracked { is_allowed: may_track(parked, areas), ..tracked }
    }

    pub fn give_back(&mut self, process: Pid, tracked: Tracked) {
        self.0.insert(process, tracked);
    }

    /// About how many bytes the next checkpoint need not copy.
    pub fn steady_bytes(&self) -> u64 {
        let records = self.0.values().filter(|own| own.guard.is_some()).flat_map(|own| own.records.values());
        records
            .filter(|record| record.is_steady)
            .map(|record| Window { start: 0, pages: record.pages }.bytes() as u64)
            .sum()
    }

    pub fn learn(mut self, contents: &[Content]) -> Self {
        for tracked in self.0.values_mut() {
            let earlier = std::mem::take(&mut tracked.records);
            for (content, windows) in std::mem::take(&mut tracked.taken) {
                let extents = &contents[content.0].extents;
                tracked.records.extend(windows.into_iter().map(|Window { start, pages }| {
                    let place = extents.binary_search_by_key(&start, |extent| extent.window.start);
                    let extent = place.ok().map(|place| extents[place]);
                    let is_steady =
                        earlier.get(&start).is_some_and(|then| (then.pages, then.extent) == (pages, extent));
                    (start, Record { pages, extent, is_steady })
                }));
            }
        }
        self
    }
}

impl Tracked {
    /// Whether the mapping is registered with our userfaultfd, which this brings about unless it is with another.
    pub fn claims(&self, area: Span) -> bool {
        let range = [area.start, area.length(), REGISTER_MODE_WP, 0];
        // SAFETY: this is a `uffdio_register`.
        self.guard.as_ref().is_some_and(|guard| unsafe { sys::ioctl(guard, UFFDIO_REGISTER, range) }.is_ok())
    }

    /// Gives the saver the windows that it can take over, and returns the rest. `protected` are among the `present` pages.
    pub fn sift(
        &mut self,
        (area, remote): (&Area, &Remote),
        [present, protected]: [&[Span]; 2],
        (saver, content): (&mut Saver, ContentId),
    ) -> Vec<Window> {
        let mut windows = Window::covering(present);
        if !self.is_allowed || !is_worth_tracking(area) {
            return windows;
        }
        let is_inside = |start: u64, length: u64| area.span.start <= start && start + length <= area.span.end;
        self.taken.push((content, windows.iter().copied().filter(|own| is_inside(own.start, WINDOW)).collect()));
        let record = |window: &Window| {
            self.records
                .get(&window.start)
                .filter(|record| record.pages == window.pages && is_inside(window.start, WINDOW))
        };
        // The bit means nothing in a mapping that has been moved since, which has lost its registration.
        let protected = Window::covering(if area.has("uw") { protected } else { &[] });
        let is_protected = |window: &Window| protected.binary_search(window).is_ok();
        let is_due = |region: &&[Window]| {
            is_inside(region[0].start / HUGE_PAGE * HUGE_PAGE, HUGE_PAGE)
                && region.iter().all(|window| record(window).is_some_and(|record| record.is_steady))
                && !region.iter().all(is_protected)
        };
        let regions = windows.chunk_by(|one, next| one.start / HUGE_PAGE == next.start / HUGE_PAGE).filter(is_due);
        let runs = regions.flatten().flat_map(|window| window.runs());
        let due = Span::merged(runs.map(|(start, place)| Span::at(start, place.len() as u64)).collect());
        windows.retain(|window| {
            !record(window).is_some_and(|record| is_protected(window) && saver.take_over(content, record.extent))
        });
        if !due.is_empty() {
            self.protect(area, &due, remote);
        }
        windows
    }

    fn protect(&mut self, area: &Area, spans: &[Span], remote: &Remote) {
        if self.guard.is_none() {
            self.guard = new_guard(remote);
        }
        let Some(guard) = self.guard.as_ref().filter(|_| self.claims(area.span)) else { return };
        // SAFETY: this is a `uffdio_writeprotect`.
        let set = |span: &Span, mode: u64| unsafe {
            sys::ioctl(guard, UFFDIO_WRITEPROTECT, [span.start, span.length(), mode])
        };
        // Before Linux 6.13, pages that have been moved keep their bit though they can be written.
        if !area.has("uw") && set(&area.span, 0).is_err() {
            return self.taken.clear();
        }
        spans.iter().for_each(|span| _ = set(span, 1));
    }
}
