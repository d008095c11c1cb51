//! Translates process and thread ids, in a job that was restarted where no PID namespace could be made.

use super::{Call, Outcome};
use crate::sys::{error, getpid, gettid, string, sys};
use crate::{STATE, aliases};
use ckpt_abi::settings::TASK;
use core::sync::atomic::Ordering::Relaxed;
use libc::*;

#[rustfmt::skip]
pub const CALLS: &[i64] = &[
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getpgrp, SYS_getpgid, SYS_setpgid, SYS_getsid, SYS_setsid, SYS_kill,
    SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_rt_sigtimedwait, SYS_wait4, SYS_waitid,
    SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sched_getparam, SYS_sched_setparam, SYS_sched_getscheduler,
    SYS_sched_setscheduler, SYS_sched_getattr, SYS_sched_setattr, SYS_sched_rr_get_interval, SYS_getpriority,
    SYS_setpriority, SYS_prlimit64, SYS_pidfd_open, SYS_process_vm_readv, SYS_process_vm_writev, SYS_get_robust_list,
    SYS_set_robust_list, SYS_move_pages, SYS_migrate_pages, SYS_ptrace, SYS_clock_getres, SYS_timer_create, SYS_ioctl,
    SYS_fcntl, SYS_stat, SYS_lstat, SYS_newfstatat, SYS_statx, SYS_access, SYS_faccessat, SYS_faccessat2, SYS_readlink,
    SYS_readlinkat,
];

const F_SETOWN_EX: i32 = 15;
const F_GETOWN_EX: i32 = 16;
const PATH_BYTES: usize = 160;

/// A negative id names a group; 0 and -1 name no task in particular.
fn signed(id: i32, translate: impl Fn(i32) -> i32) -> i32 {
    if id > 0 {
        translate(id)
    } else if id < -1 && id != i32::MIN {
        -translate(-id)
    } else {
        id
    }
}

pub fn known(real: i32) -> i32 {
    signed(real, |id| aliases(TASK).known(id))
}

pub fn real(known: i32) -> i32 {
    signed(known, |id| aliases(TASK).real(id))
}

/// The id of a task's CPU clock holds that task's id.
pub fn real_clock(clock: i32) -> i32 {
    if clock < 0 && clock & 3 != 3 { !real(!(clock >> 3)) << 3 | clock & 7 } else { clock }
}

pub fn translate_sender(info: &mut siginfo_t) {
    let from_kernel_and_task =
        matches!(info.si_code, SI_USER | SI_TKILL) || info.si_signo == SIGCHLD && info.si_code > 0;
    if from_kernel_and_task {
        // SAFETY: with these codes the sender's id follows three integers and padding.
        let sender = unsafe { &mut *core::ptr::from_mut(info).cast::<i32>().add(4) };
        *sender = known(*sender);
    }
}

/// The kernel has written a new thread's real id into libc's record of it, and a restored task may be known by that id.
pub fn adopt_thread() {
    let (tid, mut record) = (gettid(), core::ptr::null_mut::<i32>());
    // SAFETY: the address is the thread's own id field, if it has one.
    unsafe {
        if known(tid) != tid
            && sys!(SYS_prctl, PR_GET_TID_ADDRESS, &raw mut record) == 0
            && record.as_ref() == Some(&tid)
        {
            *record = known(tid);
        }
    }
}

#[allow(non_upper_case_globals)]
pub fn translate(given: Call, next: fn(Call) -> Outcome) -> Outcome {
    let mut call = given;
    let (mut path, mut scratch) = ([0; PATH_BYTES], [0i32; 16]);
    let [first, second, third, ..] = given.args.map(|arg| arg as i32);
    let id_arguments = match call.number {
        SYS_setpgid | SYS_tgkill | SYS_rt_tgsigqueueinfo => 0..2,
        SYS_getpgid
        | SYS_getsid
        | SYS_kill
        | SYS_tkill
        | SYS_rt_sigqueueinfo
        | SYS_wait4
        | SYS_sched_getaffinity
        | SYS_sched_setaffinity
        | SYS_sched_getparam
        | SYS_sched_setparam
        | SYS_sched_getscheduler
        | SYS_sched_setscheduler
        | SYS_sched_getattr
        | SYS_sched_setattr
        | SYS_sched_rr_get_interval
        | SYS_prlimit64
        | SYS_pidfd_open
        | SYS_process_vm_readv
        | SYS_process_vm_writev
        | SYS_get_robust_list
        | SYS_move_pages
        | SYS_migrate_pages => 0..1,
        SYS_waitid if matches!(first as u32, P_PID | P_PGID) => 1..2,
        SYS_getpriority | SYS_setpriority if first as u32 != PRIO_USER => 1..2,
        SYS_ptrace => 1..2,
        SYS_fcntl if second == F_SETOWN => 2..3,
        _ => 0..0,
    };
    for arg in &mut call.args[id_arguments] {
        *arg = real(*arg as i32) as u64;
    }
    let terminal = |request| call.number == SYS_ioctl && second == request as i32 && third != 0;
    // SAFETY: the program passes this to the kernel as a `sigevent`.
    let event = || unsafe { (given.args[1] as *const sigevent).as_ref() };
    let tells_thread = || event().is_some_and(|event| event.sigev_notify == SIGEV_THREAD_ID);
    // An id inside a structure: the argument, the structure's length, and the id's place, both in integers.
    let inner = match call.number {
        _ if terminal(TIOCSPGRP) => Some((2, 1, 0)),
        SYS_fcntl if second == F_SETOWN_EX && third != 0 => Some((2, 2, 1)),
        SYS_timer_create if tells_thread() => Some((1, 16, 4)),
        _ => None,
    };
    // The argument that points to an id which the kernel gives back, and the id's place in integers.
    let given_back = match call.number {
        _ if terminal(TIOCGPGRP) || terminal(TIOCGSID) => Some((2, 0)),
        SYS_fcntl if second == F_GETOWN_EX => Some((2, 1)),
        SYS_fcntl if second == F_GETLK => Some((2, 6)),
        SYS_waitid => Some((2, 4)),
        _ => None,
    };
    if let Some((argument, length, place)) = inner {
        // SAFETY: the program passes this to the kernel as a structure of that length.
        unsafe { scratch.as_mut_ptr().copy_from_nonoverlapping(given.args[argument] as *const i32, length) };
        scratch[place] = real(scratch[place]);
        call.args[argument] = scratch.as_ptr() as u64;
    }
    if let [index] = *super::moves::path_arguments(call.number) {
        // SAFETY: the program passes this to the kernel as a path.
        let named = unsafe { string(call.args[index]) };
        if let Some(executable) = own_executable(named) {
            if matches!(call.number, SYS_readlink | SYS_readlinkat) {
                return Some(copy_link(executable, call.args[index + 1], call.args[index + 2] as i32));
            }
            call.args[index] = executable;
        } else if proc_path(named, &mut path).is_some() {
            call.args[index] = path.as_ptr() as u64;
        }
    }
    match call.number {
        SYS_set_robust_list => adopt_thread(),
        SYS_clock_getres | SYS_timer_create => call.args[0] = real_clock(first) as u64,
        _ => {}
    }
    let gives_id = matches!(
        call.number,
        SYS_getpid | SYS_getppid | SYS_gettid | SYS_getpgrp | SYS_getpgid | SYS_getsid | SYS_setsid | SYS_wait4
    );
    if call == given && !gives_id && given_back.is_none() && call.number != SYS_rt_sigtimedwait {
        return next(call);
    }
    let result = next(call).unwrap_or_else(|| call.make());
    // SAFETY: the call has succeeded, so the kernel has written to these.
    unsafe {
        if let Some((argument, place)) = given_back.filter(|(argument, _)| result >= 0 && call.args[*argument] != 0) {
            let id = (call.args[argument] as *mut i32).add(place);
            *id = known(*id);
        }
        if call.number == SYS_rt_sigtimedwait && result > 0 && call.args[1] != 0 {
            translate_sender(&mut *(call.args[1] as *mut siginfo_t));
        }
    }
    Some(if gives_id && result > 0 { known(result as i32).into() } else { result })
}

fn number(digits: &[u8]) -> Option<i32> {
    core::str::from_utf8(digits).ok()?.parse().ok()
}

/// The executable's path, if `path` is the link to it and that leads to the restorer instead.
fn own_executable(path: &[u8]) -> Option<u64> {
    let task = path.strip_prefix(b"/proc/")?.strip_suffix(b"/exe")?;
    let own = task == b"self" || number(task).is_some_and(|id| real(id) == getpid());
    Some(STATE.executable.load(Relaxed)).filter(|address| own && *address != 0)
}

fn copy_link(target: u64, buffer: u64, room: i32) -> i64 {
    if room <= 0 {
        return error(EINVAL);
    }
    // SAFETY: the program passes the buffer to the kernel with that length.
    unsafe {
        let length = string(target).len().min(room as usize);
        (buffer as *mut u8).copy_from_nonoverlapping(target as *const u8, length);
        length as i64
    }
}

/// Writes `/proc/ID/task/ID/...` with real ids.
fn proc_path(path: &[u8], out: &mut [u8; PATH_BYTES]) -> Option<()> {
    let rest = path.strip_prefix(b"/proc/")?;
    let mut free = &mut out[..PATH_BYTES - 1];
    let mut put = |bytes: &[u8]| free.split_off_mut(..bytes.len()).map(|room| room.copy_from_slice(bytes));
    put(b"/proc")?;
    let mut names_task = true;
    for component in rest.split(|byte| *byte == b'/') {
        put(b"/")?;
        match number(component).filter(|id| names_task && *id > 0).map(real) {
            Some(id) => (0..=id.checked_ilog10()?)
                .rev()
                .try_for_each(|place| put(&[b'0' + (id / 10i32.pow(place) % 10) as u8]))?,
            None => put(component)?,
        }
        names_task = component == b"task";
    }
    Some(())
}
