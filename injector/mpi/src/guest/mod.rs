//! The copy of the MPI library that really runs, on a dynamic linker and a C library of its own.
//!
//! Nothing of the program's points into it and its memory lies apart, so it can be left out of an image. `dlmopen`
//! cannot give that: it shares the linker's state, and runs out of namespaces after a dozen restarts.

pub mod hooks;
mod loader;
pub mod records;

use crate::arch::{self, thread_pointer};
use crate::words::{Word, words};
use ckpt_abi::mpi::{Door, GUEST, Header};
use std::cell::LazyCell;
use std::ffi::{CStr, CString};
use std::hint::cold_path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The door for whoever holds the gate. It is the first, which a thread enters fastest, unless a call that is made
/// without the gate has taken that. Then it is the second, and further such calls take the others.
static GATES_DOOR: AtomicUsize = AtomicUsize::new(0);

pub struct Guest {
    imports: loader::Imports,
    library: Word,
    /// The doors from the third on that no thread is using.
    idle_doors: Vec<&'static Door>,
    doors: usize,
}

pub fn header() -> &'static Header {
    // SAFETY: it is mapped before anything of the guest runs, and all its fields are atomic.
    unsafe { &*(GUEST.start as *const Header) }
}

pub fn exists() -> bool {
    // SAFETY: it only asks whether the page is mapped.
    unsafe { arch::syscall(libc::SYS_msync, [GUEST.start, 1, libc::MS_ASYNC as u64, 0, 0, 0]) == 0 }
}

/// Runs `body`, which calls the guest's functions and must neither allocate nor use anything else of the program's C
/// library.
#[inline(always)]
pub fn through<T>(door: &Door, body: impl FnOnce() -> T) -> T {
    let (own, earlier) = (thread_pointer(), door.host.load(Relaxed));
    door.host.store(own, Relaxed);
    let borrowed = records::borrow(door);
    let result = body();
    borrowed.give_back(door, own);
    door.host.store(earlier, Relaxed);
    result
}

/// The same for a caller that holds the gate.
#[inline(always)]
pub fn inside<T>(body: impl FnOnce() -> T) -> T {
    through(&header().doors[GATES_DOOR.load(Relaxed) & 1], body)
}

#[inline(always)]
pub fn call(function: Word, args: &[Word]) -> Word {
    inside(
        #[inline(always)]
        || function.call(args),
    )
}

/// Runs the program's code from a function that the guest has called. A thread of the guest's own stays as it is.
pub fn call_back<T>(body: impl FnOnce() -> T) -> T {
    match header().visited_by(thread_pointer()) {
        // SAFETY: they are the bases that the thread has come with, and then those that it has now.
        Some(door) => door.step_out(thread_pointer(), |base, value| unsafe { arch::exchange_base(base, value) }, body),
        None => body(),
    }
}

/// Gives this thread's record to a door. The thread stays, so that its id is not given to another.
pub extern "C" fn donate(door: usize) -> ! {
    let blocked = !(1u64 << (ckpt_abi::PARK_SIGNAL - 1));
    // SAFETY: the set is 8 bytes long.
    unsafe {
        arch::syscall(libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as u64, &raw const blocked as u64, 0, 8, 0, 0]);
        header().doors[door].guest.store(thread_pointer(), Release);
        loop {
            arch::syscall(libc::SYS_pause, [0; 6]);
        }
    }
}

fn await_donor(door: usize) -> &'static Door {
    while header().doors[door].guest.load(Acquire) == 0 {
        std::thread::yield_now();
    }
    &header().doors[door]
}

/// Before glibc 2.34, libpthread takes its two signals as soon as it is loaded. They are the program's and the agent's.
fn keeping_handlers<T>(load: impl FnOnce() -> T) -> T {
    // SAFETY: each address is null or that of the kernel's structure, and only the earlier handlers are set.
    let exchange =
        |signal: u64, new: u64, old: u64| unsafe { arch::syscall(libc::SYS_rt_sigaction, [signal, new, old, 8, 0, 0]) };
    let mut actions = [32, 33].map(|signal| (signal, [0u64; 4]));
    actions.iter_mut().for_each(|(signal, action)| _ = exchange(*signal, 0, action.as_mut_ptr() as u64));
    let loaded = load();
    actions.iter().for_each(|(signal, action)| _ = exchange(*signal, action.as_ptr() as u64, 0));
    loaded
}

impl Guest {
    /// The calling thread blocks signals, and the guest's threads take after it.
    pub fn start(library: &CStr, environment: &[CString], hardware: [u64; 2]) -> Result<Self, String> {
        arch::learn_hardware(hardware);
        records::reset();
        GATES_DOOR.store(0, Relaxed);
        let imports = keeping_handlers(|| loader::load(environment, hardware).inspect(|_| _ = await_donor(0)))?;
        let mut guest = Self { imports, library: Word(0), idle_doors: Vec::new(), doors: 1 };
        let libc = LazyCell::new(|| call(guest.imports.get(c"dlopen"), &words![c"libc.so.6", libc::RTLD_LAZY]));
        hooks::install(|name, in_libc| match in_libc {
            false => guest.imports.find(name).unwrap_or_else(|| guest.symbol(name)),
            true => call(guest.imports.get(c"dlsym"), &words![*libc, name]),
        })?;
        records::begin(guest.imports.get(c"pthread_create"), guest.symbol(c"pthread_join"));
        // A non-blocking collective allocates and frees its schedule, and merging the fast bins costs it up to 70 ns.
        call(guest.symbol(c"mallopt"), &words![libc::M_MXFAST, 0]);
        guest.library = call(guest.imports.get(c"dlopen"), &words![library, libc::RTLD_LAZY | libc::RTLD_GLOBAL]);
        if guest.library.is_null() {
            return Err(call(guest.imports.get(c"dlerror"), &[]).string().to_string_lossy().into_owned());
        }
        Ok(guest)
    }

    /// Null if there is none. Until the library is loaded, this looks in the C library.
    pub fn symbol(&self, name: &CStr) -> Word {
        call(self.imports.get(c"dlsym"), &words![self.library, name])
    }

    /// A library that has been promised one thread sees only one.
    #[inline(always)]
    pub fn take_door(&mut self, is_concurrent: bool) -> &'static Door {
        if is_concurrent {
            if self.doors == 1 {
                self.new_door();
            }
            if GATES_DOOR.load(Relaxed) != 0 {
                cold_path();
                return self.idle_doors.pop().unwrap_or_else(|| self.new_door());
            }
            GATES_DOOR.store(1, Relaxed);
        }
        &header().doors[0]
    }

    #[cold]
    fn new_door(&mut self) -> &'static Door {
        let (door, mut thread) = (self.doors, 0u64);
        assert!(door < header().doors.len(), "ckpt: more than {door} threads are waiting in MPI calls");
        let args = words![&mut thread, 0, donate as *const () as usize, door];
        assert!(call(self.imports.get(c"pthread_create"), &args).int() == 0, "ckpt: cannot start a thread for MPI");
        self.doors += 1;
        await_donor(door)
    }

    #[inline(always)]
    pub fn return_door(&mut self, door: &'static Door) {
        if std::ptr::eq(door, &header().doors[0]) {
            GATES_DOOR.store(0, Relaxed);
        } else {
            cold_path();
            self.idle_doors.push(door);
        }
    }

    /// Whether a thread is in the guest without the gate.
    pub fn is_occupied(&self) -> bool {
        header().doors[..self.doors].iter().any(|door| door.stack.load(Acquire) != 0)
    }

    /// Does what `exit` would. MPICH 5 takes leave of its launcher only there.
    pub fn wind_up(&self) {
        call(self.symbol(c"__cxa_finalize"), &words![0]);
        call(self.symbol(c"fflush"), &words![0]);
    }
}
