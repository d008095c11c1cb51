//! How the guest's code finds its record of a thread, which holds its thread-local variables.
//!
//! It is built to look at the FS base, and so is the program's. Setting that there and back takes 25 ns, and drains the
//! processor's pipeline. So each instruction of the guest's that looks there is changed to look at the GS base, which
//! the program has no use for, and which can therefore stay. The supervisor finds those instructions. If it is in doubt
//! about any library, both bases are set, and the guest works whichever an instruction looks at.

use super::{call, header};
use crate::arch::{self, exchange_base, gs_base, has_base_instructions, thread_pointer};
use crate::words::{Args, Word, words};
use crate::{adopt, agent};
use ckpt_abi::arch::{Base, GS_PREFIX};
use ckpt_abi::mpi::{Door, GUEST};
use ckpt_abi::notice::{ALL_FOUND, GUEST_CODE, PREFIXES_AT_ONCE};
use std::os::fd::IntoRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Whether only the linker and the C library are being loaded.
static IS_STARTING: AtomicBool = AtomicBool::new(true);
/// Whether no code of the guest's needs the FS base.
static IS_REWRITTEN: AtomicBool = AtomicBool::new(false);

/// The GS base that the thread had, if anything had to be set.
pub struct Borrowed(Option<u64>);

#[inline(always)]
pub fn borrow(door: &Door) -> Borrowed {
    let is_ready = IS_REWRITTEN.load(Relaxed) && gs_base() == door.guest.load(Relaxed);
    Borrowed((!is_ready).then(|| set_bases(door)))
}

impl Borrowed {
    /// A library that has been loaded meanwhile may have made the thread set its FS base after all.
    #[inline(always)]
    pub fn give_back(self, door: &Door, own: u64) {
        if self.0.is_some() || thread_pointer() != own {
            restore_bases(door, own, self.0);
        }
    }
}

#[cold]
fn set_bases(door: &Door) -> u64 {
    let record = door.guest.load(Relaxed);
    let earlier = if has_base_instructions() { gs_base() } else { 0 };
    door.displaced.store(if GUEST.contains(&earlier) { 0 } else { earlier }, Relaxed);
    // SAFETY: only this thread is using the door's record.
    unsafe {
        _ = has_base_instructions().then(|| exchange_base(Base::Gs, record));
        _ = (!IS_REWRITTEN.load(Relaxed)).then(|| exchange_base(Base::Fs, record));
    }
    earlier
}

/// A thread that had no GS base keeps that of the first door, for its next call.
#[cold]
fn restore_bases(door: &Door, own: u64, earlier: Option<u64>) {
    let kept = earlier.map(|base| if base == 0 { header().doors[0].guest.load(Relaxed) } else { base });
    // SAFETY: the thread goes back to the code that it has come from.
    unsafe {
        exchange_base(Base::Fs, own);
        _ = kept.filter(|_| has_base_instructions()).map(|base| exchange_base(Base::Gs, base));
    }
    door.displaced.store(0, Relaxed);
}

/// Stands for `clone`, whose child would keep its parent's GS base.
pub fn start_thread(args: &Args) -> i64 {
    let [function, stack, flags, argument, parent_tid, pointer, child_tid, ..] = args.map(|arg| arg.0 as u64);
    if function == 0 || stack == 0 {
        return -i64::from(libc::EINVAL);
    }
    let (flags, top) = (u64::from(flags as u32), (stack & !15) - 32);
    Word::from(top).write([arch::address(arch::shim_guest_thread), function, argument, flags]);
    // SAFETY: the guest has asked for it.
    unsafe { arch::shim_spawn(flags, top, parent_tid, child_tid, pointer) }
}

pub extern "C" fn run_thread(function: Word, argument: Word, flags: i32) -> ! {
    // SAFETY: the record is this thread's, and the thread has ended its work when it exits.
    unsafe {
        if flags & libc::CLONE_SETTLS != 0 && has_base_instructions() {
            exchange_base(Base::Gs, thread_pointer());
        }
        let status = function.call(&[argument]);
        loop {
            arch::syscall(libc::SYS_exit, [status.0 as u64, 0, 0, 0, 0, 0]);
        }
    }
}

/// Before a guest is loaded.
pub fn reset() {
    IS_STARTING.store(true, Relaxed);
    IS_REWRITTEN.store(false, Relaxed);
}

/// Rewrites the linker and the C library, once a thread that they start has been seen to get its GS base.
pub fn begin(create: Word, join: Word) {
    extern "C" fn has_its_base(_: Word) -> Word {
        (gs_base() == thread_pointer()).into()
    }
    let (mut thread, mut outcome) = (0u64, 0u64);
    IS_STARTING.store(false, Relaxed);
    if has_base_instructions()
        && call(create, &words![&mut thread, 0, has_its_base as *const () as usize, 0]).int() == 0
    {
        call(join, &words![thread, &mut outcome]);
        IS_REWRITTEN.store(outcome == 1 && rewrite(-1), Relaxed);
    }
}

/// The guest has mapped code from a file, and has yet to run it.
pub fn take_in(code: Word, length: usize, fd: i32) {
    if IS_STARTING.load(Relaxed) {
        // Threads then start by `clone`, which has a name by which to replace it.
        for offset in memchr::memmem::find_iter(code.bytes(length), &arch::CLONE3_SITE) {
            _ = adopt::overwrite(code.plus(offset).0 as u64, &arch::NOT_IMPLEMENTED);
        }
    } else if IS_REWRITTEN.load(Relaxed) && !rewrite(fd) {
        IS_REWRITTEN.store(false, Relaxed);
        // SAFETY: the thread is inside the guest, so that is its record there.
        unsafe { exchange_base(Base::Fs, gs_base()) };
    }
}

/// Says whether that was all.
fn rewrite(fd: i32) -> bool {
    let Some(socket) = agent::attach(GUEST_CODE, fd).map(|socket| socket.into_raw_fd() as u64) else { return false };
    let mut places = [0u64; PREFIXES_AT_ONCE];
    let is_complete = loop {
        let args = [socket, places.as_mut_ptr() as u64, size_of_val(&places) as u64, 0, 0, 0];
        // SAFETY: there is that much room.
        let length = unsafe { arch::syscall(libc::SYS_read, args) };
        let edited = match &places[..length.max(0) as usize / 8] {
            _ if length == -i64::from(libc::EINTR) => continue,
            [] => break false,
            [ALL_FOUND] => break true,
            some => adopt::while_writable(some[0]..some[some.len() - 1] + 1, || {
                let intact = some.iter().filter(|place| !super::hooks::has_replaced(**place));
                intact.for_each(|place| Word::from(*place).write(GS_PREFIX));
            }),
        };
        if edited.is_err() {
            break false;
        }
    };
    // SAFETY: the descriptor is this function's.
    unsafe { arch::syscall(libc::SYS_close, [socket, 0, 0, 0, 0, 0]) };
    is_complete
}
