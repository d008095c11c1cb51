//! The calls that a program may make.
//!
//! A process that holds checkpoints back or has hooks gets a thread, its liaison. The supervisor asks that before each
//! checkpoint, and after a restart it finds its connection ended.

use crate::hooks::send;
use crate::library::libraries;
use crate::sys::{Socket, error, mask_signals, part, sys};
use crate::{STATE, arch, mpi, settings};
use ckpt_abi::PARK_SIGNAL;
use ckpt_abi::arch::RETRY;
use ckpt_abi::calls::*;
use ckpt_abi::notice::{CALL, LIAISON, Notice};
use core::mem::{ManuallyDrop, transmute};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

const PAGE: u64 = 4096;
/// The gate counts holds below these. A checkpoint is wanted, and no hold may begin.
const WANTED: u32 = 1 << 30;
const CLOSED: u32 = 1 << 31;
/// Programs count on getting the lowest free descriptors.
const OUT_OF_THE_WAY: u64 = 900;
/// Stands for the supervisor of a process that has none.
const NOBODY: u64 = u64::MAX;

/// A fork finds it empty.
struct Book {
    has_liaison: AtomicU32,
    gate: AtomicU32,
    /// The token of the supervisor that the liaison serves, once the hooks of a restart have run.
    served: AtomicU64,
    /// The liaison's thread pointer.
    liaison: AtomicU64,
    hook_count: AtomicU32,
    /// Each is a function, its event and its argument.
    hooks: [[AtomicU64; 3]; 64],
}

static BOOK: AtomicU64 = AtomicU64::new(0);

fn book() -> Option<&'static Book> {
    const _: () = assert!(size_of::<Book>() as u64 <= PAGE);
    // SAFETY: the page is new, and stays for good. Zeros are an empty book.
    unsafe {
        if BOOK.load(Acquire) == 0 {
            let page = sys!(
                SYS_mmap,
                0,
                PAGE,
                libc::PROT_READ | libc::PROT_WRITE,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
                u64::MAX,
                0
            );
            let page = u64::try_from(page).ok()?;
            sys!(SYS_madvise, page, PAGE, libc::MADV_WIPEONFORK);
            _ = BOOK.compare_exchange(0, page, AcqRel, Acquire).map_err(|_| sys!(SYS_munmap, page, PAGE));
        }
        Some(&*(BOOK.load(Acquire) as *const Book))
    }
}

/// A restart changes it while a thread waits.
fn supervisor() -> u64 {
    // SAFETY: it is a static word.
    unsafe { (&raw const settings().supervisor).read_volatile() }
}

/// Makes a call in which the thread can be saved.
fn wait(number: i64, [first, second, third]: [u64; 3]) -> i64 {
    loop {
        // SAFETY: the callers pass their own buffers.
        let result = unsafe { arch::pass(number as u64, &[first, second, third, 0, 0, 0]) };
        if result != RETRY && result != error(libc::EINTR) {
            return result;
        }
    }
}

fn nap() {
    let moment = [0u64, 200_000];
    wait(libc::SYS_nanosleep, [&raw const moment as u64, 0, 0]);
}

/// A connection that lasts while the program runs, which may close its descriptor and use the number for another.
struct Line {
    socket: ManuallyDrop<Socket>,
    file: Option<[u64; 2]>,
}

fn file_of(socket: &Socket) -> Option<[u64; 2]> {
    let mut status = [0u64; size_of::<libc::stat>() / 8];
    // SAFETY: there is room for the status, which begins with the device and the inode.
    (unsafe { sys!(SYS_fstat, socket.0, &raw mut status) } == 0).then_some([status[0], status[1]])
}

impl Line {
    fn connect(kind: u32) -> Option<Self> {
        let socket = send(Notice { kind, detail: 0, directories: [0; 2] }, [&[], &[]])?;
        // SAFETY: this only makes a descriptor.
        let aside = unsafe { sys!(SYS_fcntl, socket.0, libc::F_DUPFD_CLOEXEC, OUT_OF_THE_WAY) };
        let socket = if aside < 0 { socket } else { Socket(aside) };
        Some(Self { file: file_of(&socket), socket: ManuallyDrop::new(socket) })
    }

    /// It is not after a restart either.
    fn is_intact(&self) -> bool {
        file_of(&self.socket) == self.file
    }

    /// Also true if it has ended.
    fn speaks_within(&self, milliseconds: i32) -> bool {
        let mut entry = libc::pollfd { fd: self.socket.0 as i32, events: libc::POLLIN, revents: 0 };
        !self.is_intact() || wait(libc::SYS_poll, [&raw mut entry as u64, 1, milliseconds as u64]) != 0
    }

    fn receive(&self) -> Option<u8> {
        let mut byte = 0u8;
        while !self.speaks_within(1000) {}
        // SAFETY: there is room for one byte.
        let mut take = || unsafe { sys!(SYS_recvfrom, self.socket.0, &raw mut byte, 1, libc::MSG_DONTWAIT, 0, 0) };
        (self.is_intact() && take() == 1).then_some(byte)
    }

    fn answer(&self, byte: u8) {
        _ = self.is_intact().then(|| self.socket.send(&[part(&byte)]));
    }

    /// `token` is the supervisor's that it was made to. After a restart the descriptor is a stand-in.
    fn end(self, token: u64) {
        _ = (self.is_intact() || token != supervisor()).then(|| ManuallyDrop::into_inner(self.socket));
    }
}

impl Book {
    /// Returns when the supervisor knows of this process, which it learns only between checkpoints.
    fn enlist(&'static self) -> bool {
        if self.served.load(Acquire) == 0 {
            if self.has_liaison.swap(1, AcqRel) == 0 && start_thread(self).is_none() {
                self.served.store(NOBODY, Release);
            }
            while self.served.load(Acquire) == 0 {
                nap();
            }
        }
        self.served.load(Acquire) != NOBODY
    }

    fn is_in_hook(&self) -> bool {
        self.liaison.load(Relaxed) == arch::thread_pointer()
    }

    fn run_hooks(&self, event: u64) {
        for [function, kind, argument] in &self.hooks {
            // SAFETY: the program has given the function.
            if let Some(hook) = unsafe { transmute::<u64, Option<extern "C" fn(u64)>>(function.load(Acquire)) }
                && kind.load(Relaxed) == event
            {
                hook(argument.load(Relaxed));
            }
        }
    }

    fn open(&self) {
        self.gate.fetch_and(!(WANTED | CLOSED), AcqRel);
        // SAFETY: waking does not touch the word.
        unsafe { sys!(SYS_futex, self.gate.as_ptr(), libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG, i32::MAX) };
    }

    /// False if the supervisor has spoken again first.
    fn close(&self, line: &Line) -> bool {
        self.gate.update(AcqRel, Acquire, |gate| if gate == 0 { CLOSED } else { gate | WANTED });
        while self.gate.load(Acquire) & CLOSED == 0 {
            if line.speaks_within(1) {
                return false;
            }
        }
        true
    }

    fn serve(&self) {
        let (mut token, mut is_announced) = (supervisor(), false);
        while let Some(line) = Line::connect(LIAISON) {
            while let Some(order) = line.receive() {
                match order {
                    GREETING => {
                        _ = (core::mem::take(&mut is_announced) && token != supervisor())
                            .then(|| self.run_hooks(RESTARTED));
                        token = supervisor();
                        self.open();
                        self.served.store(token, Release);
                        continue;
                    }
                    CLOSE if !self.close(&line) => continue,
                    ANNOUNCE => (is_announced, _) = (true, self.run_hooks(BEFORE)),
                    OPEN => (core::mem::take(&mut is_announced).then(|| self.run_hooks(CONTINUING)), self.open()).1,
                    _ => {}
                }
                line.answer(order);
            }
            line.end(token);
        }
        self.open();
        self.served.store(NOBODY, Release);
    }
}

fn in_libc(name: &[u8]) -> Option<u64> {
    libraries(&[b"libc.so.6", b"libc-2.", b"libpthread", b"libdl"]).find_map(|library| library.address(name))
}

/// Whether a checkpoint has to wait for this process's threads to leave their holds.
pub fn has_liaison() -> bool {
    BOOK.load(Acquire) != 0 && book().is_some_and(|book| book.has_liaison.load(Relaxed) != 0)
}

fn start_thread(book: &'static Book) -> Option<()> {
    extern "C" fn main(book: &Book) -> u64 {
        book.liaison.store(arch::thread_pointer(), Relaxed);
        // glibc ends a process with its last thread, and this one is not to count.
        // SAFETY: glibc changes the number atomically.
        let threads = in_libc(b"__nptl_nthreads").map(|address| unsafe { &*(address as *const AtomicU32) });
        _ = threads.map(|threads| threads.fetch_sub(1, AcqRel));
        book.serve();
        _ = threads.map(|threads| threads.fetch_add(1, AcqRel));
        0
    }
    // SAFETY: the functions are libc's.
    unsafe {
        // Before glibc 2.34 it has a library of its own.
        if in_libc(b"pthread_create").is_none() {
            transmute::<u64, extern "C" fn(*const u8, i32)>(in_libc(b"dlopen")?)(
                c"libpthread.so.0".as_ptr().cast(),
                libc::RTLD_NOW,
            );
        }
        type Create = extern "C" fn(&mut u64, u64, extern "C" fn(&Book) -> u64, &Book) -> i32;
        let create = transmute::<u64, Create>(in_libc(b"pthread_create")?);
        let mask = mask_signals(libc::SIG_SETMASK, !(1 << (PARK_SIGNAL - 1)));
        let failure = create(&mut 0, 0, main, book);
        mask_signals(libc::SIG_SETMASK, mask);
        (failure == 0).then_some(())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ckpt_hold() {
    let Some(book) = book().filter(|book| !book.is_in_hook() && book.enlist()) else { return };
    while let Err(gate) = book.gate.try_update(AcqRel, Acquire, |gate| (gate & CLOSED == 0).then_some(gate + 1)) {
        wait(
            libc::SYS_futex,
            [book.gate.as_ptr() as u64, (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG) as u64, gate.into()],
        );
    }
}

/// The last one closes the gate itself if a checkpoint is wanted, so that the next hold cannot get in first.
#[unsafe(no_mangle)]
pub extern "C" fn ckpt_release() {
    let released = |gate: u32| (gate & (WANTED - 1) > 0).then(|| if gate == WANTED + 1 { CLOSED } else { gate - 1 });
    _ = book().filter(|book| !book.is_in_hook()).map(|book| book.gate.try_update(AcqRel, Acquire, released));
}

#[unsafe(no_mangle)]
pub extern "C" fn ckpt_on(event: i32, hook: u64, argument: u64) -> i32 {
    let Some(book) = book().filter(|book| hook != 0 && event as u64 <= RESTARTED && book.enlist()) else { return -1 };
    let Some([function, kind, given]) = book.hooks.get(book.hook_count.fetch_add(1, Relaxed) as usize) else {
        return -1;
    };
    kind.store(event as u64, Relaxed);
    given.store(argument, Relaxed);
    function.store(hook, Release);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ckpt_checkpoint() -> i32 {
    let Some(book) = book().filter(|book| !book.is_in_hook()) else { return -1 };
    loop {
        let (token, mut is_accepted) = (supervisor(), false);
        let Some(line) = Line::connect(CALL) else { return -1 };
        let answer = loop {
            // Other ranks may need this one's library to get as far.
            while mpi::poke() && !line.speaks_within(1) {}
            match line.receive() {
                Some(ACCEPTED) => (is_accepted, _) = (true, line.answer(ACCEPTED)),
                answer => break answer,
            }
        };
        line.end(token);
        match answer {
            Some(SAVED) => return 0,
            None if supervisor() != token => {}
            _ => return -1,
        }
        // Otherwise the checkpoint was another's, and ranks that had not come this far have yet to call.
        if is_accepted {
            while ![0, NOBODY, supervisor()].contains(&book.served.load(Acquire)) {
                nap();
            }
            return 1;
        }
    }
}

/// Two of the kernel's marks go with the mapping, so memory that is mapped there later is saved. A program may set
/// either for its own reasons.
#[unsafe(no_mangle)]
pub extern "C" fn ckpt_exclude(start: u64, length: u64) -> i32 {
    let advise = |[start, end]: [u64; 2], advice: [i32; 2]| {
        let (first, last) = (start.div_ceil(PAGE) * PAGE, end / PAGE * PAGE);
        // SAFETY: this advice changes no memory.
        first >= last || advice.iter().all(|advice| unsafe { sys!(SYS_madvise, first, last - first, *advice) } == 0)
    };
    let Some(end) = start.checked_add(length).filter(|end| start != 0 && *end < 1 << 62) else { return -1 };
    for [earlier, its_end] in STATE.excluded.iter().filter(|[earlier, _]| earlier.load(Acquire) == start) {
        advise([start, its_end.swap(0, AcqRel)], [libc::MADV_DODUMP, libc::MADV_NORMAL]);
        earlier.store(0, Release);
    }
    if length == 0 {
        return 0;
    }
    let claim = || STATE.excluded.iter().find(|[place, _]| place.compare_exchange(0, start, AcqRel, Acquire).is_ok());
    let sweep = || {
        // SAFETY: this only asks whether the page is mapped.
        let is_gone = |start: u64| unsafe { sys!(SYS_msync, start.div_ceil(PAGE) * PAGE, 1, libc::MS_ASYNC) } < 0;
        for [place, its_end] in STATE.excluded.iter().filter(|[place, _]| is_gone(place.load(Acquire))) {
            [its_end, place].into_iter().for_each(|word| word.store(0, Release));
        }
        claim()
    };
    let Some([place, its_end]) = claim().or_else(sweep) else { return -1 };
    if !advise([start, end], [libc::MADV_DONTDUMP, libc::MADV_SEQUENTIAL]) {
        place.store(0, Release);
        return -1;
    }
    its_end.store(end, Release);
    0
}
