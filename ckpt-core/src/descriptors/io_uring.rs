//! io_urings that have no request in flight.
//!
//! A ring cannot be passed between processes, so its own process makes it again. The kernel's counts of requests and
//! completions cannot be set, and the program has copies of them, so they are run up again with requests that do nothing.

use super::Descriptors;
use crate::arch::USER_END;
use crate::call;
use crate::freeze::Parked;
use crate::proc::{self, Area, Fields};
use crate::remote::{Remote, linked};
use crate::types::{Bytes, PAGE, Span, busy};
use anyhow::{Context, Result, bail, ensure};
use libc::*;
use minicbor::{Decode, Encode};
use std::os::fd::RawFd;
use zerocopy::IntoBytes;

const SETUP_SQPOLL: u32 = 1 << 1;
const SETUP_CQSIZE: u32 = 1 << 3;
const SETUP_SQE128: u32 = 1 << 10;
const SETUP_CQE32: u32 = 1 << 11;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
const ENTER_GETEVENTS_AND_WAKE: u32 = 3;
const OFFSET_OF_REQUESTS: u64 = 0x1000_0000;
const REQUEST_BYTES: u64 = 64;
/// Running up more than this would take over a minute.
const MOST_REQUESTS: u32 = 1 << 26;

const OPENAT: u8 = 18;
/// The operations that no hook sees, though the journal needs them.
#[rustfmt::skip]
const CHANGES_FILES: [(u8, &str); 8] = [
    (OPENAT, "OPENAT"), (28, "OPENAT2"), (35, "RENAMEAT"), (36, "UNLINKAT"), (37, "MKDIRAT"), (38, "SYMLINKAT"),
    (39, "LINKAT"), (55, "FTRUNCATE"),
];

/// `io_uring_params`, and the places in it of the offsets within the rings.
type Parameters = [u32; 30];
const SQ_TAIL: usize = 11;
const SQ_FLAGS: usize = 14;
const SQ_ARRAY: usize = 16;
const CQ_HEAD: usize = 20;

#[derive(Debug, Encode, Decode)]
#[cbor(transparent)]
pub struct Rings(#[n(0)] Vec<Ring>);

#[derive(Debug, Encode, Decode)]
struct Ring {
    #[n(0)]
    number: RawFd,
    #[n(1)]
    close_on_exec: bool,
    /// The places for requests, and for completions.
    #[n(2)]
    entries: [u32; 2],
    #[n(3)]
    flags: u32,
    #[n(4)]
    completed: u32,
    /// Each mapping, its offset, and what it holds.
    #[n(5)]
    mappings: Vec<(Span, u64, Bytes)>,
}

impl Ring {
    fn capture(number: RawFd, remote: &Remote, areas: &[Area]) -> Result<Self> {
        let info = Fields::read(remote.pid, &format!("fdinfo/{number}"))?;
        // The kernel leaves these out while the ring is busy, and has no way to tell them before Linux 5.16.
        let Ok(completed) = info.number::<u32>("CqTail") else { busy!("this kernel does not tell its state") };
        let waits = info.text().lines().any(|line| line.trim_start().starts_with("op="));
        let in_flight = info.number::<u32>("SqHead")?.wrapping_sub(completed) as i32;
        if in_flight != 0 || waits {
            busy!("it has {} requests in flight", in_flight.max(1));
        }
        ensure!(
            info.number::<u32>("UserFiles")? + info.number::<u32>("UserBufs")? == 0,
            "it has registered files or buffers, which cannot be saved"
        );
        ensure!(
            completed <= MOST_REQUESTS,
            "it has served over {MOST_REQUESTS} requests, which would take too long to restore"
        );
        let mask = |key| {
            u32::from_str_radix(info.get(key).unwrap_or_default().trim_start_matches("0x"), 16).map(|mask| mask + 1)
        };
        let (entries, inode): (_, u64) = ([mask("SqMask")?, mask("CqMask")?], info.number("ino")?);
        let own = areas.iter().filter(|area| area.inode == inode && area.named("anon_inode:[io_uring]"));
        let mappings: Vec<(Span, u64, Bytes)> = own
            .map(|area| {
                Ok((area.span, area.offset, remote.memory.bytes(area.span.start, area.span.length() as usize)?.into()))
            })
            .collect::<Result<_>>()?;
        let length_at =
            |wanted| mappings.iter().find(|(_, offset, _)| *offset == wanted).map(|(span, ..)| span.length());
        let (rings, requests) = length_at(0)
            .zip(length_at(OFFSET_OF_REQUESTS))
            .context("it lies in the program's own memory, which cannot be saved")?;
        let is_wide = |length: u64, narrow: u64| length > narrow.next_multiple_of(PAGE);
        let [places, completions] = entries.map(u64::from);
        let flags = [
            (info.number::<i32>("SqThread")? > 0, SETUP_SQPOLL),
            (is_wide(requests, places * REQUEST_BYTES), SETUP_SQE128),
            (is_wide(rings, 320 + completions * 16 + places * 4), SETUP_CQE32),
        ];
        let flags = flags.iter().filter(|(set, _)| *set).fold(SETUP_CQSIZE, |flags, (_, flag)| flags | flag);
        let close_on_exec = info.radix("flags", 8)? as i32 & O_CLOEXEC != 0;
        let mut ring = Self { number, close_on_exec, entries, flags, completed, mappings };
        if let Some(name) = ring.file_change() {
            bail!("it has been used for {name}, and ckpt cannot undo such changes to files");
        }
        ring.flags |= if ring.has_index_array(remote)? { 0 } else { SETUP_NO_SQARRAY };
        Ok(ring)
    }

    /// A request that has been served stays in its place until that is used again.
    fn file_change(&self) -> Option<&'static str> {
        let (_, _, requests) = self.mappings.iter().find(|(_, offset, _)| *offset == OFFSET_OF_REQUESTS)?;
        let width = REQUEST_BYTES as usize * if self.flags & SETUP_SQE128 == 0 { 1 } else { 2 };
        requests.chunks_exact(width).find_map(|request| {
            let open_flags = i32::from_ne_bytes(request.as_chunks().0[7]);
            let (_, name) = CHANGES_FILES.iter().find(|(operation, _)| *operation == request[0])?;
            (request[0] != OPENAT || open_flags & (O_ACCMODE | O_CREAT | O_TRUNC) != O_RDONLY).then_some(*name)
        })
    }

    fn rings(&self) -> Result<(Span, &Bytes)> {
        let rings = self.mappings.iter().find(|(_, offset, _)| *offset == 0);
        rings.map(|(span, _, bytes)| (*span, bytes)).context("it has no rings")
    }

    /// Nothing says whether requests are found through an array of indexes. If that looks unused, a request is
    /// made to seem queued for a moment, to see which one the kernel lists.
    fn has_index_array(&self, remote: &Remote) -> Result<bool> {
        let (twin, parameters) = self.create(remote, self.flags & !SETUP_SQPOLL)?;
        remote.one(call!(SYS_close, twin))?;
        let ((rings, bytes), places, array) = (self.rings()?, self.entries[0], parameters[SQ_ARRAY]);
        let Some(indexes) = bytes.get(array as usize..(array + 4 * places) as usize) else { return Ok(false) };
        // A polling thread would act on the request.
        if places == 1 || !ckpt_storage::is_zero(indexes) || self.flags & SETUP_SQPOLL != 0 {
            return Ok(places == 1 || !ckpt_storage::is_zero(indexes));
        }
        let (tail, slot) = (
            rings.start + u64::from(parameters[SQ_TAIL]),
            rings.start + u64::from(array + 4 * (self.completed % places)),
        );
        let (own_tail, marker): (u32, _) = (remote.memory.get(tail)?, (self.completed + 1) % places);
        let set =
            |tail_value: u32, index: u32| remote.memory.put(tail, &tail_value).and(remote.memory.put(slot, &index));
        let listing =
            set(self.completed + 1, marker).and_then(|()| Fields::read(remote.pid, &format!("fdinfo/{}", self.number)));
        set(own_tail, 0)?;
        Ok(listing?.get(&marker.to_string()).is_some_and(|request| request.starts_with("opcode")))
    }

    /// The kernel picks a ring's address itself, so it is left no other.
    fn map(&self, remote: &Remote, span: Span, offset: u64) -> Result<()> {
        let taken = proc::areas(remote.pid, "maps")?.iter().map(|area| area.span).chain([span]).collect();
        let gaps = Span { start: 1 << 16, end: USER_END }.without(taken);
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
        remote.run(gaps.iter().map(|gap| call!(SYS_mmap, gap.start, gap.length(), PROT_NONE, flags, -1, 0)))?;
        let start = remote
            .one(call!(SYS_mmap, 0, span.length(), PROT_READ | PROT_WRITE, MAP_SHARED, self.number, offset))?
            .result;
        ensure!(start as u64 == span.start, "it cannot have its address again");
        remote.run(gaps.iter().map(|gap| call!(SYS_munmap, gap.start, gap.length()))).map(drop)
    }

    fn create(&self, remote: &Remote, flags: u32) -> Result<(RawFd, Parameters)> {
        let mut parameters = Parameters::default();
        (parameters[1], parameters[2]) = (self.entries[1], flags);
        let made =
            remote.one(call!(SYS_io_uring_setup, self.entries[0], linked(parameters.as_bytes().to_vec(), &[])))?;
        Ok((made.result as RawFd, made.get()))
    }

    fn restore(&self, remote: &Remote) -> Result<()> {
        let ((rings, _), (fd, parameters)) = (self.rings()?, self.create(remote, self.flags)?);
        if fd != self.number {
            remote.run([call!(SYS_dup3, fd, self.number, 0), call!(SYS_close, fd)])?;
        }
        self.mappings.iter().try_for_each(|(span, offset, _)| self.map(remote, *span, *offset))?;
        let word = |index: usize| rings.start + u64::from(parameters[index]);
        let mut done = 0;
        while done < self.completed {
            let count = self.entries[0].min(self.completed - done);
            done += count;
            remote.memory.put(word(SQ_TAIL), done.as_bytes())?;
            remote.one(call!(SYS_io_uring_enter, self.number, count, count, ENTER_GETEVENTS_AND_WAKE, 0, 0))?;
            remote.memory.put(word(CQ_HEAD), done.as_bytes())?;
        }
        // The requests come first, since a polling thread acts as soon as it sees the tail. The flags are the kernel's.
        let (flags, mut order) = (parameters[SQ_FLAGS] as usize, Vec::from_iter(&self.mappings));
        order.sort_by_key(|(_, offset, _)| *offset != OFFSET_OF_REQUESTS);
        for (span, offset, bytes) in order {
            let skipped = if *offset == OFFSET_OF_REQUESTS { 0..0 } else { flags..flags + 4 };
            remote.memory.put(span.start + skipped.end as u64, &bytes[skipped.end..])?;
            remote.memory.put(span.start, &bytes[..skipped.start])?;
        }
        remote.one(call!(SYS_fcntl, self.number, F_SETFD, self.close_on_exec)).map(drop)
    }
}

impl Rings {
    pub fn capture(parked: &Parked, descriptors: &Descriptors, areas: &[Area]) -> Result<Self> {
        let rings = descriptors.rings.iter().map(|number| {
            Ring::capture(*number, &parked.remote, areas).with_context(|| format!("fd {number} is an io_uring"))
        });
        let rings: Vec<Ring> = rings.collect::<Result<_>>()?;
        if rings.iter().map(|ring| ring.mappings.len()).sum::<usize>()
            != areas.iter().filter(|area| area.named("anon_inode:[io_uring]")).count()
        {
            busy!("it maps an io_uring that it does not have open");
        }
        Ok(Self(rings))
    }

    pub fn restore(&self, remote: &Remote) -> Result<()> {
        self.0.iter().try_for_each(|ring| {
            ring.restore(remote).with_context(|| format!("cannot make the io_uring at fd {} again", ring.number))
        })
    }
}
