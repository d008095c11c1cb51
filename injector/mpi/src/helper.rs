//! The shim's own thread. It starts the guest and follows the supervisor's instructions, so a rank that is busy
//! computing delays no checkpoint.
//!
//! It is saved like any other thread, waiting for an instruction with the gate closed. After a restart it finds its
//! connection ended, and starts a new guest.

use crate::adopt::Adoption;
use crate::environment::Additions;
use crate::gate::{self, Closed};
use crate::guest::Guest;
use crate::state::Mpi;
use crate::{agent, lifecycle};
use ckpt_mpi_coord::library::{FromLibrary, Greeting, ToLibrary};
use ckpt_mpi_coord::{Inbox, Instruction, Link, Outbox, Tally};
use std::ffi::{CString, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How long a thread is given to leave a call that it makes with the gate.
const PATIENCE: Duration = Duration::from_millis(50);
/// A rank that is held goes on serving the others. It does so without pause for this long, and then spares the core.
const EAGER: Duration = Duration::from_micros(200);
const NAP: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 50_000 };

static OUTBOX: Mutex<Option<Outbox>> = Mutex::new(None);
static HAS_GUEST: AtomicBool = AtomicBool::new(false);
static HAS_BEGUN: (Mutex<bool>, Condvar) = (Mutex::new(false), Condvar::new());

type Task = (Result<Adoption, String>, i32);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn send(message: &FromLibrary) {
    _ = lock(&OUTBOX).as_mut().map(|outbox| outbox.send(message));
}

/// The launcher is about to kill every rank with its supervisor, so the word is given a moment to get out.
pub fn announce_abort(code: i32) {
    send(&FromLibrary::Aborting(code as u8));
    std::thread::sleep(Duration::from_millis(50));
}

/// Returns when MPI runs in a guest, or the library has been left to run by itself.
///
/// The thread is no thread of Rust's: that would take the linker's lock, which a constructor that starts MPI holds.
pub fn begin(adoption: Result<Adoption, String>, level: i32) {
    extern "C" fn main(task: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box below.
        let (adoption, level) = *unsafe { Box::from_raw(task.cast::<Task>()) };
        run(adoption, level);
        std::ptr::null_mut()
    }
    gate::favour_this_thread();
    let task = Box::into_raw(Box::<Task>::new((adoption, level)));
    // SAFETY: the sets are filled before they are read, and the new thread takes the box.
    let has_thread = unsafe {
        let (mut all, mut earlier, mut thread) = (std::mem::zeroed(), std::mem::zeroed(), 0);
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut earlier);
        let has_thread = libc::pthread_create(&mut thread, std::ptr::null(), main, task.cast()) == 0;
        libc::pthread_sigmask(libc::SIG_SETMASK, &earlier, std::ptr::null_mut());
        has_thread && libc::pthread_detach(thread) == 0
    };
    assert!(has_thread, "ckpt: cannot start a thread for MPI");
    drop(HAS_BEGUN.1.wait_while(lock(&HAS_BEGUN.0), |has_begun| !*has_begun));
}

fn let_program_on() {
    *lock(&HAS_BEGUN.0) = true;
    HAS_BEGUN.1.notify_all();
}

/// For a thread of the program's that waits outside MPI for other ranks.
pub fn poke() {
    if HAS_GUEST.load(Acquire) {
        let mut mpi = gate::enter();
        _ = (!lifecycle::has_finished() && !mpi.is_occupied() && !mpi.is_nested()).then(|| mpi.poke());
    }
}

/// MPI has been finalized.
pub fn finish() {
    send(&FromLibrary::Finished);
    _ = lock(&OUTBOX).take().map(|outbox| outbox.close());
}

/// Nothing if there is no supervisor. A checkpoint may be taken while this waits, and a restart ends the connection.
fn attach() -> Option<(Inbox, Greeting)> {
    loop {
        let Link { mut inbox, outbox } = Link::new(agent::attach(ckpt_abi::notice::LIBRARY, 0)?);
        *lock(&OUTBOX) = Some(outbox);
        if let Ok(greeting) = inbox.receive() {
            return Some((inbox, greeting));
        }
    }
}

fn run(adoption: Result<Adoption, String>, level: i32) {
    let Some((mut inbox, mut greeting)) = attach() else { return let_program_on() };
    let additions = Additions::since(&greeting);
    let adopted = adoption.and_then(|mut adoption| {
        let (path, constants) = (adoption.path.clone(), adoption.constants.take().unwrap_or_default());
        let guest = Guest::start(&path, &additions.applied(&greeting), greeting.hardware)?;
        let mpi = gate::install(Mpi::new(guest, constants));
        adoption.complete().map(|()| (path, mpi))
    });
    let (path, mut mpi) = match adopted {
        Ok(adopted) => adopted,
        Err(reason) => {
            return refuse_all(&mut inbox, format!("rank {} cannot be saved, since {reason}", greeting.rank));
        }
    };
    if let Err(error) = mpi.begin(level, &greeting) {
        eprintln!("ckpt: {error}");
        std::process::exit(1);
    }
    drop(mpi);
    HAS_GUEST.store(true, Release);
    let_program_on();
    while let Some(mut closed) = serve(&mut inbox, greeting.step) {
        (inbox, greeting) = attach().unwrap_or_else(|| wait_for_end());
        let environment = additions.applied(&greeting);
        // The library may lie elsewhere on this node.
        let name = path.to_bytes().rsplit(|byte| *byte == b'/').next().and_then(|name| CString::new(name).ok());
        let exists = agent::open_unheard(&path, libc::O_PATH).is_some();
        let guest = Guest::start(name.as_ref().filter(|_| !exists).unwrap_or(&path), &environment, greeting.hardware);
        let Some(mpi) = closed.get(PATIENCE) else { return };
        if let Err(error) = guest.and_then(|guest| mpi.rebuild(guest)) {
            send(&FromLibrary::Failed(format!("rank {}: {error}", mpi.rank)));
            wait_for_end();
        }
        mpi.acknowledge();
    }
}

/// The program has no MPI, so it must not go on. The supervisor ends it.
fn wait_for_end() -> ! {
    loop {
        std::thread::sleep(Duration::from_secs(3600));
    }
}

fn refuse_all(inbox: &mut Inbox, refusal: String) {
    let_program_on();
    send(&FromLibrary::Ready(gate::PULSE.as_ptr() as u64));
    while let Ok((wave, instruction)) = inbox.receive::<ToLibrary>() {
        let tally = Tally { refusal: Some(refusal.clone()), ..Tally::default() };
        _ = instruction.is_answered().then(|| send(&FromLibrary::Report(wave, tally)));
    }
}

fn is_readable(inbox: &Inbox, patience: &libc::timespec) -> bool {
    let mut entry = libc::pollfd { fd: inbox.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    inbox.has_backlog() || unsafe { libc::ppoll(&mut entry, 1, patience, std::ptr::null()) } > 0
}

/// Gives the closed gate if the connection has ended where a checkpoint is taken.
fn serve(inbox: &mut Inbox, step: u64) -> Option<Closed> {
    send(&FromLibrary::Ready(gate::PULSE.as_ptr() as u64));
    let (mut closed, mut is_still) = (None::<Closed>, false);
    loop {
        let began = Instant::now();
        while let Some(mpi) = closed.as_mut().filter(|_| !is_still).and_then(|closed| closed.get(Duration::ZERO)) {
            if is_readable(inbox, &if began.elapsed() < EAGER { libc::timespec { tv_sec: 0, tv_nsec: 0 } } else { NAP })
            {
                break;
            }
            _ = (!lifecycle::has_finished() && !mpi.is_occupied()).then(|| mpi.poke());
        }
        let Ok((wave, instruction)) = inbox.receive::<ToLibrary>() else { return closed.filter(|_| is_still) };
        is_still = instruction == Instruction::Still;
        let held = closed.get_or_insert_with(Closed::new);
        let Some(mpi) = held.get(if instruction.is_answered() { PATIENCE } else { Duration::MAX }) else {
            let obstacle = Some("a rank is in an MPI call that has yet to return".into());
            send(&FromLibrary::Report(wave, Tally { obstacle, ..Tally::default() }));
            continue;
        };
        if lifecycle::has_finished() {
            return None;
        }
        let is_free = !mpi.is_occupied();
        mpi.pace = None;
        match &instruction {
            Instruction::Hold if is_free => mpi.test_all(),
            Instruction::Drain if is_free => mpi.drain(),
            Instruction::Still => mpi.read_notices(),
            Instruction::Run(targets, is_lenient) => mpi.run_to(targets, *is_lenient, step),
            Instruction::Resume if is_free => mpi.acknowledge(),
            _ => {}
        }
        match instruction.is_answered() {
            true => send(&FromLibrary::Report(wave, mpi.tally(step))),
            false => closed = None,
        }
    }
}
