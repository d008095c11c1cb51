//! io_urings that have no request in flight, and where the agent finds the requests of a running one.
//!
//! A ring cannot be passed between processes, so its own process makes it again. The kernel's counts of requests and
//! completions cannot be set, and the program has copies of them, so they are run up again with requests that do nothing.

use super::Descriptors;
use crate::arch::USER_END;
use crate::freeze::Parked;
use crate::proc::{self, Area, Fields, Memory};
use crate::remote::{Remote, linked};
use crate::types::{Bytes, PAGE, Span, busy};
use crate::{call, sys};
use anyhow::{Context, Result, ensure};
use ckpt_abi::notice::{POLLED, Queue, REGISTERED, UNFOLLOWED_RINGS};
use libc::*;
use minicbor::{Decode, Encode};
use nix::unistd::Pid;
use std::os::fd::RawFd;
use std::sync::LazyLock;
use zerocopy::IntoBytes;

const SETUP_CQSIZE: u32 = 1 << 3;
const SETUP_SQE128: u32 = 1 << 10;
const SETUP_CQE32: u32 = 1 << 11;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
const ENTER_GETEVENTS: u32 = 1;
const ENTER_REGISTERED_RING: u32 = 1 << 4;
const MOST_REGISTERED_RINGS: u32 = 16;
const OFFSET_OF_REQUESTS: u64 = 0x1000_0000;
const MAPPING_NAME: &str = "anon_inode:[io_uring]";
const REQUEST_BYTES: u64 = 64;
/// Running up more than this would take over a minute.
const MOST_REQUESTS: u32 = 1 << 26;

/// `io_uring_params`, and the places in it of the offsets within the rings.
type Parameters = [u32; 30];
const SQ_HEAD: usize = 10;
const SQ_TAIL: usize = 11;
const SQ_FLAGS: usize = 14;
const SQ_ARRAY: usize = 16;
const CQ_HEAD: usize = 20;
const CQ_FLAGS: usize = 26;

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
    /// Where the kernel has told the program that the parts of the rings are.
    #[n(6)]
    offsets: Vec<u32>,
}

/// What `/proc` tells of a ring.
struct Shape {
    info: Fields,
    entries: [u32; 2],
    flags: u32,
    /// Each with its offset.
    mappings: Vec<(Span, u64)>,
    rings: Span,
    requests: Span,
    /// Those of a ring that is made alike.
    parameters: Parameters,
}

fn parameters_for(entries: [u32; 2], flags: u32) -> Parameters {
    let mut parameters = Parameters::default();
    (parameters[1], parameters[2]) = (entries[1], flags);
    parameters
}

/// That of the array of indexes is left out, since it follows from the others if there is one.
fn offsets(parameters: &Parameters) -> Vec<u32> {
    [&parameters[SQ_HEAD..SQ_ARRAY], &parameters[CQ_HEAD..=CQ_FLAGS]].concat()
}

fn try_setup(places: u32, parameters: &mut Parameters) -> Result<()> {
    // SAFETY: the call fills in the parameters, and makes a descriptor.
    unsafe { sys::adopt(syscall(SYS_io_uring_setup, places, parameters.as_mut_ptr())) }?;
    Ok(())
}

static CAN_DO_WITHOUT_ARRAY: LazyLock<bool> =
    LazyLock::new(|| try_setup(1, &mut parameters_for([1, 0], SETUP_NO_SQARRAY)).is_ok());

impl Shape {
    fn read(task: Pid, number: RawFd, areas: &[Area]) -> Result<Self> {
        let info = Fields::of_descriptor(task, number)?;
        // The kernel leaves these out while the ring is busy, and has no way to tell them before Linux 5.16.
        if info.get("CqTail").is_none() {
            busy!("this kernel does not tell its state");
        }
        ensure!(info.number::<i32>("SqThread")? <= 0, UNFOLLOWED_RINGS[POLLED as usize]);
        let places = |key| {
            u32::from_str_radix(info.get(key).unwrap_or_default().trim_start_matches("0x"), 16).map(|mask| mask + 1)
        };
        let (entries, inode): (_, u64) = ([places("SqMask")?, places("CqMask")?], info.number("ino")?);
        let own = areas.iter().filter(|area| area.inode == inode && area.named(MAPPING_NAME));
        let mappings = Vec::from_iter(own.map(|area| (area.span, area.offset)));
        let at = |wanted| mappings.iter().find(|(_, offset)| *offset == wanted).map(|(span, _)| *span);
        let (rings, requests) = at(0).zip(at(OFFSET_OF_REQUESTS)).context("it lies in the program's own memory")?;
        let is_wide = |span: Span, narrow: u64| span.length() > narrow.next_multiple_of(PAGE);
        let [places, completions] = entries.map(u64::from);
        let flags = [
            (is_wide(requests, places * REQUEST_BYTES), SETUP_SQE128),
            (is_wide(rings, 320 + completions * 16 + places * 4), SETUP_CQE32),
        ];
        let flags = flags.iter().filter(|(set, _)| *set).fold(SETUP_CQSIZE, |flags, (_, flag)| flags | flag);
        let mut parameters = parameters_for(entries, flags);
        try_setup(entries[0], &mut parameters).context("its like cannot be made")?;
        Ok(Self { info, entries, flags, mappings, rings, requests, parameters })
    }

    fn address(&self, parameter: usize) -> u64 {
        self.rings.start + u64::from(self.parameters[parameter])
    }

    /// Nothing says whether requests are found through an array of indexes, so this tells only if the kernel knows no other
    /// way, there is no room for one, or it holds something.
    fn shows_index_array(&self, read: impl FnOnce(Span) -> Result<Vec<u8>>) -> Result<Option<bool>> {
        let array = Span::at(self.address(SQ_ARRAY), 4 * u64::from(self.entries[0]));
        if !*CAN_DO_WITHOUT_ARRAY {
            return Ok(Some(true));
        }
        if array.end > self.rings.end {
            return Ok(Some(false));
        }
        let is_used = !ckpt_storage::is_zero(&read(array)?);
        Ok((is_used || self.entries[0] == 1).then_some(true))
    }

    /// If the array looks unused, a request is made to seem queued for a moment, to see which one the kernel lists.
    fn has_index_array(&self, remote: &Remote, number: RawFd, completed: u32) -> Result<bool> {
        if let Some(shown) = self.shows_index_array(|span| remote.read(span))? {
            return Ok(shown);
        }
        let places = self.entries[0];
        let (tail, slot) = (self.address(SQ_TAIL), self.address(SQ_ARRAY) + 4 * u64::from(completed % places));
        let (own_tail, marker) = (remote.read(Span::at(tail, 4))?, (completed + 1) % places);
        let set = |end: &[u8], index: u32| remote.write(tail, end).and(remote.write(slot, index.as_bytes()));
        let queued = set((completed + 1).as_bytes(), marker);
        let listing = queued.and_then(|()| Fields::of_descriptor(remote.pid, number));
        set(&own_tail, 0)?;
        Ok(waiting_places(&listing?).eq([marker]))
    }
}

/// Where the kernel will take the requests from that have yet to be submitted.
fn waiting_places(info: &Fields) -> impl Iterator<Item = u32> {
    info.text().lines().filter_map(|line| line.split_once(": opcode")?.0.trim().parse().ok())
}

/// For the agent of a running process, which is about to submit requests.
pub fn ring_queue(process: Pid, number: RawFd) -> Result<Queue> {
    // The first thread may have exited, and with it the process's descriptors in `/proc`.
    let task = proc::threads(process).into_iter().find(|task| proc::link(*task, &format!("fd/{number}")).is_ok());
    let task = task.context("it is closed")?;
    let shape = Shape::read(task, number, &proc::areas(task, "maps")?)?;
    let (places, head) = (shape.entries[0], shape.info.number::<u32>("SqHead")?);
    let turns = || waiting_places(&shape.info).zip((0..).map(|turn| head.wrapping_add(turn) % places));
    let has_array = match shape.shows_index_array(|span| Memory::open(task)?.bytes(span.start, span.length() as usize))
    {
        // An array of zeros makes no difference to a request whose turn it is to be in the first place.
        Ok(shown) => shown.or_else(|| Some(turns().find(|(_, turn)| *turn != 0)?.0 == 0)),
        // Before Linux 6.10 it cannot be read. While each request is in the place of its turn, it makes no difference.
        Err(_) => turns().any(|(place, turn)| place != turn).then_some(true),
    };
    Ok(Queue {
        head: shape.address(SQ_HEAD),
        tail: shape.address(SQ_TAIL),
        indexes: if has_array == Some(true) { shape.address(SQ_ARRAY) } else { 0 },
        requests: shape.requests.start,
        places,
        request_bytes: (REQUEST_BYTES as u16) << u16::from(shape.flags & SETUP_SQE128 != 0),
        lasts: has_array.is_some().into(),
    })
}

impl Ring {
    fn capture(number: RawFd, remote: &Remote, areas: &[Area]) -> Result<Self> {
        let shape = Shape::read(remote.pid, number, areas)?;
        let (info, completed) = (&shape.info, shape.info.number::<u32>("CqTail")?);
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
        let mappings = shape.mappings.iter().map(|(span, offset)| Ok((*span, *offset, remote.read(*span)?.into())));
        Ok(Self {
            number,
            close_on_exec: info.radix("flags", 8)? as i32 & O_CLOEXEC != 0,
            entries: shape.entries,
            mappings: mappings.collect::<Result<_>>()?,
            flags: shape.flags | if shape.has_index_array(remote, number, completed)? { 0 } else { SETUP_NO_SQARRAY },
            completed,
            offsets: offsets(&shape.parameters),
        })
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

    fn restore(&self, remote: &Remote) -> Result<()> {
        let (rings, ..) = self.mappings.iter().find(|(_, offset, _)| *offset == 0).context("it has no rings")?;
        let parameters = linked(parameters_for(self.entries, self.flags).as_bytes().to_vec(), &[]);
        let made = remote.one(call!(SYS_io_uring_setup, self.entries[0], parameters))?;
        let (fd, parameters): (_, Parameters) = (made.result as RawFd, made.get());
        ensure!(
            offsets(&parameters) == self.offsets,
            "this kernel lays a ring out differently; restart the job on a kernel like the one that it was saved on"
        );
        if fd != self.number {
            remote.run([call!(SYS_dup3, fd, self.number, 0), call!(SYS_close, fd)])?;
        }
        self.mappings.iter().try_for_each(|(span, offset, _)| self.map(remote, *span, *offset))?;
        let word = |index: usize| rings.start + u64::from(parameters[index]);
        let mut done = 0;
        while done < self.completed {
            let count = self.entries[0].min(self.completed - done);
            done += count;
            remote.write(word(SQ_TAIL), done.as_bytes())?;
            remote.one(call!(SYS_io_uring_enter, self.number, count, count, ENTER_GETEVENTS, 0, 0))?;
            remote.write(word(CQ_HEAD), done.as_bytes())?;
        }
        // The flags are the kernel's.
        let flags = parameters[SQ_FLAGS] as usize;
        for (span, offset, bytes) in &self.mappings {
            let skipped = if *offset == OFFSET_OF_REQUESTS { 0..0 } else { flags..flags + 4 };
            remote.write(span.start + skipped.end as u64, &bytes[skipped.end..])?;
            remote.write(span.start, &bytes[..skipped.start])?;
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
            != areas.iter().filter(|area| area.named(MAPPING_NAME)).count()
        {
            busy!("it maps an io_uring that it does not have open");
        }
        // Each thread has its own, and nothing lists them.
        let seats = parked.threads.iter().filter(|_| !rings.is_empty()).map(|thread| thread.seat);
        let probe = |index: u32| call!(SYS_io_uring_enter, index, 0, 0, ENTER_REGISTERED_RING, 0, 0).may_fail();
        let probes = seats.flat_map(|seat| (0..MOST_REGISTERED_RINGS).map(move |index| probe(index).on(seat)));
        let is_registered = parked.remote.run(probes)?.iter().any(|reply| reply.ok().is_some());
        ensure!(!is_registered, "it has an io_uring, and {}", UNFOLLOWED_RINGS[REGISTERED as usize]);
        Ok(Self(rings))
    }

    pub fn restore(&self, remote: &Remote) -> Result<()> {
        self.0.iter().try_for_each(|ring| {
            ring.restore(remote).with_context(|| format!("cannot make the io_uring at fd {} again", ring.number))
        })
    }
}
