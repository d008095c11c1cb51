//! Replaces the functions of the guest's C library that take something which a checkpoint must know to be the guest's:
//! memory and descriptors. It gets no heap by `brk` and no signal handlers, since those are the program's.
//!
//! All of this runs inside the guest, and must use nothing of the program's C library.

use super::loader::CALL_STUB;
use super::{call_back, header, records};
use crate::arch::{self, NUMBERED_JUMP_BYTES, numbered_jump};
use crate::words::{Args, Word};
use ckpt_abi::mpi::{GUEST, mark};
use libc::*;
use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

const PAGE: u64 = 4096;
const HUGE_PAGE: u64 = 2 << 20;
/// Stand for functions that are no single system call.
const ANY: i64 = 1000;
const EXIT: i64 = 1001;
const SIGACTION: i64 = 1002;
const CLONE: i64 = 1003;

/// Each passes its arguments to the kernel as they are. Other names for them lead to the same code.
const REPLACED: &[(&CStr, i64)] = &[
    (c"mmap", SYS_mmap),
    (c"brk", SYS_brk),
    (c"sbrk", SYS_brk),
    (c"mremap", SYS_mremap),
    (c"munmap", SYS_munmap),
    (c"shmat", SYS_shmat),
    (c"open", SYS_open),
    (c"__open_nocancel", SYS_open),
    (c"openat", SYS_openat),
    (c"creat", SYS_creat),
    (c"close", SYS_close),
    (c"__close_nocancel", SYS_close),
    (c"socket", SYS_socket),
    (c"socketpair", SYS_socketpair),
    (c"accept", SYS_accept),
    (c"accept4", SYS_accept4),
    (c"recvmsg", SYS_recvmsg),
    (c"pipe", SYS_pipe),
    (c"pipe2", SYS_pipe2),
    (c"dup", SYS_dup),
    (c"fcntl", SYS_fcntl),
    (c"eventfd", SYS_eventfd2),
    (c"epoll_create", SYS_epoll_create),
    (c"epoll_create1", SYS_epoll_create1),
    (c"timerfd_create", SYS_timerfd_create),
    (c"inotify_init", SYS_inotify_init),
    (c"inotify_init1", SYS_inotify_init1),
    (c"memfd_create", SYS_memfd_create),
    (c"syscall", ANY),
    (c"clone", CLONE),
    (c"exit", EXIT),
    (c"__libc_sigaction", SIGACTION),
    (c"sigaction", SIGACTION),
];

static NEXT: AtomicU64 = AtomicU64::new(0);
static ERRNO_LOCATION: AtomicUsize = AtomicUsize::new(0);

/// Where the jumps have been written. Before glibc 2.34, libpthread has a second copy of some of the functions.
static JUMPS: [[AtomicU64; REPLACED.len()]; 2] = [const { [const { AtomicU64::new(0) }; _] }; _];

/// `symbol` looks in all libraries first, and then only in libc.
pub fn install(symbol: impl Fn(&CStr, bool) -> Word) -> Result<(), String> {
    ERRNO_LOCATION.store(symbol(c"__errno_location", false).0, Relaxed);
    JUMPS.as_flattened().iter().for_each(|jump| jump.store(0, Relaxed));
    for (in_libc, jumps) in [false, true].into_iter().zip(&JUMPS) {
        // Looking for a name may allocate, which is why the calls for memory come first.
        for ((name, number), place) in REPLACED.iter().zip(jumps) {
            let address = symbol(name, in_libc).0 as u64;
            if let Some(jump) = numbered_jump(address, *number as u32, CALL_STUB).filter(|_| !has_replaced(address)) {
                crate::adopt::overwrite(address, &jump)?;
                place.store(address, Relaxed);
            }
        }
    }
    Ok(())
}

/// Whether the code at this address is no longer the library's.
pub fn has_replaced(address: u64) -> bool {
    JUMPS.as_flattened().iter().any(|jump| address.wrapping_sub(jump.load(Relaxed)) < NUMBERED_JUMP_BYTES as u64)
}

pub fn allocate_from(address: u64) {
    NEXT.store(address, Relaxed);
    header().end.store(address, Relaxed);
}

#[allow(non_upper_case_globals)]
pub extern "C" fn on_call(number: u32, args: &Args) -> i64 {
    let from = |first: usize| std::array::from_fn(|index| args[first + index].0 as u64);
    let result = match i64::from(number) {
        ANY => on_syscall(args[0].wide(), &from(1)),
        // The program's buffers are written out, as they would be if the library had called the program's `exit`.
        // SAFETY: the library has asked for it.
        EXIT => call_back(|| unsafe { exit(args[0].int()) }),
        SIGACTION => {
            if !args[2].is_null() {
                args[2].write([0u8; size_of::<sigaction>()]);
            }
            0
        }
        CLONE => records::start_thread(args),
        SYS_brk => -i64::from(ENOMEM),
        number => on_syscall(number, &from(0)),
    };
    if (-4095..0).contains(&result) {
        Word(ERRNO_LOCATION.load(Relaxed)).call(&[]).write(-result as i32);
        return -1;
    }
    result
}

fn make(number: i64, args: [u64; 6]) -> i64 {
    // SAFETY: the guest has asked for this call, or for one that differs only in an address that is free.
    unsafe { arch::syscall(number, args) }
}

#[allow(non_upper_case_globals)]
pub extern "C" fn on_syscall(number: i64, args: &[u64; 6]) -> i64 {
    let [first, second, third, fourth, ..] = *args;
    match number {
        SYS_mmap => {
            let (mapped, fd) = (map(*args), args[4] as i32);
            if mapped >= 0 && third as i32 & PROT_EXEC != 0 && fourth as i32 & MAP_ANONYMOUS == 0 {
                records::take_in(Word::from(mapped), second as usize, fd);
            }
            return mapped;
        }
        SYS_brk => return make(number, [0; 6]),
        SYS_mremap if fourth as i32 == MREMAP_MAYMOVE && third > second => {
            let flags = (MREMAP_MAYMOVE | MREMAP_FIXED) as u64;
            return in_reserved(third, |place| make(number, [first, second, third, flags, place, 0]));
        }
        SYS_shmat if second == 0 => {
            let mut segment = [0u64; size_of::<shmid_ds>() / 8];
            make(SYS_shmctl, [first, IPC_STAT as u64, segment.as_mut_ptr() as u64, 0, 0, 0]);
            let length = segment[std::mem::offset_of!(shmid_ds, shm_segsz) / 8].max(1);
            return in_reserved(length, |place| make(number, [first, place, third | SHM_REMAP as u64, 0, 0, 0]));
        }
        SYS_munmap => {
            let strays = header().strays.iter().filter(|stray| stray[0].load(Relaxed) == first);
            strays.for_each(|stray| stray.iter().rev().for_each(|word| word.store(0, Relaxed)));
        }
        SYS_close => _ = header().descriptors.get(first as u32 as usize).map(|entry| entry.store(0, Relaxed)),
        _ => {}
    }
    let result = make(number, *args);
    match number {
        _ if result < 0 => {}
        SYS_pipe | SYS_pipe2 => Word::from(first).read::<[i32; 2]>().into_iter().for_each(claim),
        SYS_socketpair => Word::from(fourth).read::<[i32; 2]>().into_iter().for_each(claim),
        SYS_recvmsg => claim_received(&Word::from(second).read()),
        SYS_fcntl if matches!(second as i32, F_DUPFD | F_DUPFD_CLOEXEC) => claim(result as i32),
        SYS_open | SYS_openat | SYS_creat | SYS_socket | SYS_accept | SYS_accept4 | SYS_dup | SYS_eventfd2
        | SYS_epoll_create | SYS_epoll_create1 | SYS_timerfd_create | SYS_inotify_init | SYS_inotify_init1
        | SYS_memfd_create | SYS_userfaultfd | SYS_pidfd_open | SYS_pidfd_getfd | SYS_io_uring_setup
        | SYS_perf_event_open => claim(result as i32),
        _ => {}
    }
    result
}

fn claim(fd: i32) {
    let mut file = [0u64; size_of::<stat>() / 8];
    make(SYS_fstat, [fd as u64, file.as_mut_ptr() as u64, 0, 0, 0, 0]);
    let inode = file[std::mem::offset_of!(stat, st_ino) / 8];
    _ = header().descriptors.get(fd as usize).map(|entry| entry.store(mark(inode), Relaxed));
}

fn claim_received(message: &msghdr) {
    // SAFETY: the kernel has just filled in the message.
    unsafe {
        let controls =
            std::iter::successors(CMSG_FIRSTHDR(message).as_ref(), |one| CMSG_NXTHDR(message, *one).as_ref());
        for control in controls.filter(|control| (control.cmsg_level, control.cmsg_type) == (SOL_SOCKET, SCM_RIGHTS)) {
            let count = (control.cmsg_len - CMSG_LEN(0) as usize) / size_of::<i32>();
            (0..count).for_each(|index| claim(CMSG_DATA(control).cast::<i32>().add(index).read_unaligned()));
        }
    }
}

fn in_reserved(length: u64, fill: impl FnOnce(u64) -> i64) -> i64 {
    let flags = (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE) as u64;
    let place = map([0, length, PROT_NONE as u64, flags, u64::MAX, 0]);
    let filled = if place < 0 { return place } else { fill(place as u64) };
    if filled < 0 {
        make(SYS_munmap, [place as u64, length, 0, 0, 0, 0]);
    }
    filled
}

fn map([wish, length, rights, flags, fd, offset]: [u64; 6]) -> i64 {
    let is_fixed = flags as i32 & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0;
    let flags = if is_fixed { flags } else { flags | MAP_FIXED_NOREPLACE as u64 };
    let at = |address| make(SYS_mmap, [address, length, rights, flags, fd, offset]);
    let end = |start: u64| start + length.next_multiple_of(PAGE);
    // Ranks that share pointers need their shared memory at one address.
    if is_fixed || wish != 0 && !GUEST.contains(&wish) && flags as i32 & MAP_SHARED != 0 {
        let mapped = at(wish);
        if mapped >= 0 && !GUEST.contains(&wish) {
            let is_claimed = |stray: &&[AtomicU64; 2]| stray[0].compare_exchange(0, wish, Relaxed, Relaxed).is_ok();
            _ = header().strays.iter().find(is_claimed).map(|stray| stray[1].store(end(wish), Relaxed));
        }
        if mapped >= 0 || is_fixed {
            return mapped;
        }
    }
    if length > (GUEST.end - GUEST.start) / 4 {
        return -i64::from(ENOMEM);
    }
    let alignment = if length >= HUGE_PAGE || flags as i32 & MAP_HUGETLB != 0 { HUGE_PAGE } else { PAGE };
    let place =
        |next: u64| if end(next) + HUGE_PAGE > GUEST.end { CALL_STUB } else { next }.next_multiple_of(alignment);
    loop {
        let start = place(NEXT.update(Relaxed, Relaxed, |next| end(place(next)).next_multiple_of(alignment)));
        header().end.fetch_max(end(start).next_multiple_of(alignment), Relaxed);
        match at(start) {
            taken if taken == -i64::from(EEXIST) => {}
            mapped => return mapped,
        }
    }
}
