//! Announces what the requests that are submitted to an io_uring will do to files.

use super::{Call, files, send, tell};
use crate::sys::{insist, sys};
use ckpt_abi::notice::{CHAINED, Notice, POLLED, Queue, REGISTERED, RING, UNFOLLOWED_RING};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};
use libc::*;

const SETUP_SQPOLL: u32 = 1 << 1;
const ENTER_REGISTERED_RING: u64 = 1 << 4;
const DRAIN: u8 = 1 << 1;
const LINKS: u8 = 1 << 2 | 1 << 3;

type Words = [u64; size_of::<Queue>() / 8];

/// Queues by the inode of their ring, each with its [`seal`], which also shows one that is half written.
static KNOWN: [(AtomicU64, [AtomicU64; size_of::<Queue>() / 8]); 61] =
    [const { (AtomicU64::new(0), [const { AtomicU64::new(0) }; _]) }; _];
static HAS_ANY: AtomicBool = AtomicBool::new(false);
/// Whether the supervisor knows that it has lost track.
static HAS_TOLD: AtomicBool = AtomicBool::new(false);

/// The start of an `io_uring_sqe`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Request {
    operation: u8,
    flags: u8,
    priority: u16,
    fd: i32,
    second: u64,
    address: u64,
    length: u32,
    detail: u32,
}

impl Request {
    /// The system call that does the same, if that concerns a path or a file's length.
    fn as_call(&self) -> Option<Call> {
        let Self { second, address, .. } = *self;
        let (fd, length, detail) = (self.fd as u64, u64::from(self.length), u64::from(self.detail));
        let (number, [a, b, c, d, e]) = match self.operation {
            18 => (SYS_openat, [fd, address, detail, length, 0]),
            28 => (SYS_openat2, [fd, address, second, length, 0]),
            35 => (SYS_renameat2, [fd, address, length, second, detail]),
            36 => (SYS_unlinkat, [fd, address, detail, 0, 0]),
            37 => (SYS_mkdirat, [fd, address, length, 0, 0]),
            38 => (SYS_symlinkat, [address, fd, second, 0, 0]),
            39 => (SYS_linkat, [fd, address, length, second, detail]),
            55 => (SYS_ftruncate, [fd, second, 0, 0, 0]),
            56 => (SYS_bind, [fd, address, second, 0, 0]),
            _ => return None,
        };
        Some(Call { number, args: [a, b, c, d, e, 0] })
    }
}

/// A checkpoint needs to be told again, and a restart gives rings other inodes.
pub fn forget() {
    if HAS_ANY.swap(false, Relaxed) {
        KNOWN.iter().for_each(|(seal, _)| seal.store(0, Relaxed));
    }
    HAS_TOLD.store(false, Relaxed);
}

fn give_up(cause: i32) {
    if !HAS_TOLD.load(Relaxed) {
        tell(Notice { kind: UNFOLLOWED_RING, detail: cause, directories: [0; 2] }, [&[], &[]]);
        HAS_TOLD.store(true, Relaxed);
    }
}

fn seal(inode: u64, words: &Words) -> u64 {
    words.iter().fold(inode, |seal, word| (seal.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)) | 1
}

/// One without places if the supervisor cannot tell.
fn ask(fd: i32) -> Queue {
    let mut queue = Queue { lasts: 1, ..Queue::default() };
    while let Some(socket) = send(Notice { kind: RING, detail: fd, directories: [0; 2] }, [&[], &[]]) {
        // SAFETY: there is room for a queue, which any bytes are. A bare answer changes only its first address.
        if insist(|| unsafe { sys!(SYS_read, socket.0, &raw mut queue, size_of::<Queue>()) }) > 0 {
            break;
        }
    }
    queue
}

fn queue(fd: i32) -> Option<Queue> {
    // SAFETY: the status is plain integers, which the call fills in.
    let inode = unsafe {
        let mut status: stat = core::mem::zeroed();
        (sys!(SYS_fstat, fd, &raw mut status) == 0).then_some(status.st_ino)?
    };
    let (sealed, stored) = &KNOWN[inode as usize % KNOWN.len()];
    let words: Words = stored.each_ref().map(|word| word.load(Relaxed));
    if sealed.load(Relaxed) == seal(inode, &words) {
        return Some(zerocopy::transmute!(words));
    }
    let queue = ask(fd);
    if queue.lasts != 0 {
        let words: Words = zerocopy::transmute!(queue);
        HAS_ANY.store(true, Relaxed);
        stored.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        sealed.store(seal(inode, &words), Relaxed);
    }
    Some(queue)
}

/// The first `most` of those that wait.
fn requests(queue: Queue, most: u32) -> impl Iterator<Item = Request> {
    // SAFETY: the addresses are in the ring's mappings, which a program that submits requests has.
    let word = |address: u64| unsafe { (address as *const u32).read_volatile() };
    let (head, tail) = (word(queue.head), word(queue.tail));
    let turns = (0..tail.wrapping_sub(head).min(most).min(queue.places))
        .map(move |turn| head.wrapping_add(turn) & (queue.places - 1));
    let places =
        turns.map(move |turn| if queue.indexes == 0 { turn } else { word(queue.indexes + 4 * u64::from(turn)) });
    places.take_while(move |place| *place < queue.places).map(move |place| {
        // SAFETY: as above.
        unsafe { *((queue.requests + u64::from(place) * u64::from(queue.request_bytes)) as *const Request) }
    })
}

#[inline(never)]
pub fn announce(call: &Call) {
    let [fd, second, _, flags, ..] = call.args;
    if call.number == SYS_io_uring_setup {
        // SAFETY: the program passes this to the kernel as its parameters, whose third word holds the flags.
        if second != 0 && unsafe { *(second as *const u32).add(2) } & SETUP_SQPOLL != 0 {
            give_up(POLLED);
        }
    } else if flags & ENTER_REGISTERED_RING != 0 && second as u32 != 0 {
        give_up(REGISTERED);
    } else if let Some(queue) =
        (second as u32 != 0).then(|| queue(fd as i32)).flatten().filter(|queue| queue.places != 0)
    {
        // An entry describes the files as they are now, so it is wrong for a request that runs after another change.
        let mut follows_change = false;
        for request in requests(queue, second as u32) {
            let call = request.as_call();
            let only_reads = |call: Call| {
                call.number == SYS_openat && call.args[2] as i32 & (O_ACCMODE | O_CREAT | O_TRUNC) == O_RDONLY
            };
            let changes = call.is_some_and(|call| !only_reads(call));
            if changes && (follows_change || request.flags & DRAIN != 0) {
                give_up(CHAINED);
            }
            call.inspect(files::announce);
            follows_change = (follows_change || changes) && request.flags & LINKS != 0;
        }
    }
}
