//! Keeps clocks from running backwards after a restart: CPU clocks always, and the monotonic ones where no time
//! namespace could be made.

use super::{Call, Outcome, ids};
use crate::library::{Library, libraries};
use crate::patch::Patcher;
use crate::sys::{getpid, gettid, sys};
use crate::{STATE, aliases, settings};
use ckpt_abi::settings::{Alias, TASK};
use core::mem::transmute;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use libc::*;

pub const USAGE: &[i64] = &[SYS_times, SYS_getrusage, SYS_clock_gettime];
pub const DEADLINES: &[i64] = &[SYS_clock_nanosleep, SYS_futex, SYS_timerfd_settime, SYS_timer_settime];

const SECOND: i64 = 1_000_000_000;
const TICK: u64 = 10_000_000;

static VDSO_CLOCK: AtomicU64 = AtomicU64::new(0);
static ERRNO_LOCATION: AtomicU64 = AtomicU64::new(0);

fn history(real: i32) -> Alias {
    aliases(TASK).by_real(real).copied().unwrap_or_default()
}

/// Whether this process ran before the restart.
pub fn has_history() -> bool {
    aliases(TASK).by_real(getpid()).is_some()
}

pub fn locate(library: Library) {
    if let Some(address) = library.address(b"clock_gettime") {
        STATE.clock_gettime.store(address, Relaxed);
    }
}

pub fn replace(library: Library, patcher: &Patcher) {
    let (Some(function), Some(errno)) = (library.address(b"clock_gettime"), library.address(b"__errno_location"))
    else {
        return;
    };
    let vdso = libraries(&[b"linux-vdso"]).find_map(|vdso| vdso.address(b"__vdso_clock_gettime"));
    VDSO_CLOCK.store(vdso.unwrap_or(0), Relaxed);
    ERRNO_LOCATION.store(errno, Relaxed);
    patcher.replace(function, read_clock as *const () as u64);
    for function in library.find(b"times").chain(library.find(b"getrusage")) {
        patcher.hook_calls(function);
    }
}

/// What is added to a clock, which is named by its real id.
fn offset(clock: clockid_t) -> i64 {
    let of_task = |id, thread: bool| match (id, thread) {
        (0, true) => history(gettid()).thread_cpu,
        (id, true) => history(id).thread_cpu,
        (id, false) => history(if id == 0 { getpid() } else { id }).process_cpu.iter().sum(),
    } as i64;
    match clock {
        CLOCK_MONOTONIC | CLOCK_MONOTONIC_RAW | CLOCK_MONOTONIC_COARSE => settings().monotonic_offset,
        CLOCK_BOOTTIME | CLOCK_BOOTTIME_ALARM => settings().boottime_offset,
        CLOCK_PROCESS_CPUTIME_ID => of_task(0, false),
        CLOCK_THREAD_CPUTIME_ID => of_task(0, true),
        ..=-1 if clock & 3 != 3 => of_task(!(clock >> 3), clock & 4 != 0),
        _ => 0,
    }
}

/// The result is never zero, which would disarm a timer.
fn shifted(time: timespec, nanoseconds: i64) -> timespec {
    let sum = time.tv_nsec + nanoseconds;
    match time.tv_sec.saturating_add(sum.div_euclid(SECOND)) {
        ..0 => timespec { tv_sec: 0, tv_nsec: 1 },
        tv_sec => timespec { tv_sec, tv_nsec: sum.rem_euclid(SECOND) },
    }
}

unsafe fn read(clock: clockid_t, time: *mut timespec) -> i64 {
    let clock = ids::real_clock(clock);
    // SAFETY: the address is the vDSO's function, and the caller gives room for the time.
    unsafe {
        let result = match VDSO_CLOCK.load(Relaxed) {
            0 => sys!(SYS_clock_gettime, clock, time),
            vdso => transmute::<u64, extern "C" fn(clockid_t, *mut timespec) -> i32>(vdso)(clock, time).into(),
        };
        match offset(clock) {
            offset if offset != 0 && result == 0 => *time = shifted(*time, offset),
            _ => {}
        }
        result
    }
}

/// Stands in for libc's `clock_gettime`, whose system call is made inside the vDSO.
unsafe extern "C" fn read_clock(clock: clockid_t, time: *mut timespec) -> i32 {
    // SAFETY: the caller's promise is that of `clock_gettime`, and the address is libc's `__errno_location`.
    unsafe {
        let error = -read(clock, time) as i32;
        if error != 0 {
            *transmute::<u64, extern "C" fn() -> *mut i32>(ERRNO_LOCATION.load(Relaxed))() = error;
        }
        super::linger();
        -i32::from(error != 0)
    }
}

#[allow(non_upper_case_globals)]
pub fn translate(mut call: Call) -> Outcome {
    let [first, second, ..] = call.args.map(|arg| arg as i32);
    // The clock, the argument that points to the deadline, and how many times lie there, the deadline last.
    let (clock, argument, count) = match call.number {
        // SAFETY: the program passes this to the kernel as a time.
        SYS_clock_gettime => return Some(unsafe { read(first, call.args[1] as *mut timespec) }),
        SYS_times | SYS_getrusage => return Some(usage(call)),
        SYS_clock_nanosleep if second & TIMER_ABSTIME != 0 => (Some(first), 2, 1),
        SYS_futex if second & FUTEX_CLOCK_REALTIME == 0 && second & 127 == FUTEX_WAIT_BITSET => {
            (Some(CLOCK_MONOTONIC), 3, 1)
        }
        SYS_timerfd_settime | SYS_timer_settime if second & TIMER_ABSTIME != 0 => (None, 2, 2),
        _ => return None,
    };
    let mut times = [timespec { tv_sec: 0, tv_nsec: 0 }; 2];
    if call.args[argument] == 0 {
        return None;
    }
    // SAFETY: the program passes this to the kernel as that many times.
    unsafe { times.as_mut_ptr().copy_from_nonoverlapping(call.args[argument] as *const timespec, count) };
    let deadline = times[count - 1];
    // A timer does not say which clock it is on, but only the real-time clock is past 30 years.
    let clock = clock.unwrap_or(if deadline.tv_sec < SECOND { CLOCK_MONOTONIC } else { CLOCK_REALTIME });
    let disarms = count == 2 && (deadline.tv_sec, deadline.tv_nsec) == (0, 0);
    if offset(clock) == 0 || disarms || !(0..SECOND).contains(&deadline.tv_nsec) {
        return None;
    }
    times[count - 1] = shifted(deadline, -offset(clock));
    call.args[argument] = times.as_ptr() as u64;
    Some(call.make())
}

fn usage(call: Call) -> i64 {
    let (result, process) = (call.make(), history(getpid()));
    let add = |time: &mut timeval, nanoseconds: u64| {
        let sum = time.tv_usec + (nanoseconds / 1000) as i64;
        (time.tv_sec, time.tv_usec) = (time.tv_sec + sum / 1_000_000, sum % 1_000_000);
    };
    // SAFETY: the kernel has written to these.
    unsafe {
        if call.number == SYS_times && result >= 0 {
            if let Some(ticks) = (call.args[0] as *mut [u64; 4]).as_mut() {
                let earlier = [process.process_cpu, process.children_cpu];
                ticks.iter_mut().zip(earlier.as_flattened()).for_each(|(ticks, earlier)| *ticks += earlier / TICK);
            }
        } else if result == 0 {
            let [user, system] = match call.args[0] as i32 {
                RUSAGE_SELF => process.process_cpu,
                RUSAGE_CHILDREN => process.children_cpu,
                _ => [history(gettid()).thread_cpu, 0],
            };
            let usage = &mut *(call.args[1] as *mut rusage);
            add(&mut usage.ru_utime, user);
            add(&mut usage.ru_stime, system);
        }
    }
    result
}
