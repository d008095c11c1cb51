//! Puts the agent in front of the program's action for a few signals.
//!
//! The program's action is kept in the kernel, in the restorer field of the agent's. So it follows `fork`, `vfork`
//! and `exec` exactly as a real action does, and there is no table to keep in step.

use super::{Call, Outcome, ids, send, shield, tell};
use crate::mpi::{self, Whereabouts};
use crate::sys::{getpid, gettid, insist, mask_signals, sys};
use crate::{STATE, arch, park, settings};
use ckpt_abi::PARK_SIGNAL;
use ckpt_abi::mpi::SHIMMED;
use ckpt_abi::notice::{CRASH, Crash, DEFER, Notice, TERMINATE};
use core::sync::atomic::Ordering::Relaxed;
use libc::{SA_ONSTACK, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGTERM};
use zerocopy::IntoBytes;

const SA_RESTORER: u64 = 0x0400_0000;
/// The flags that the agent's action sets for itself. The program's choice of them is kept above its handler's address.
const KEPT_FLAGS: [i32; 4] = [SA_SIGINFO, SA_RESTART, SA_ONSTACK, SA_RESETHAND];
/// The supervisor is told where these strike, unless the program handles them.
const CRASHES: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
const FLAGS_SHIFT: usize = 56;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Action {
    handler: u64,
    flags: u64,
    restorer: u64,
    mask: u64,
}

fn bit(flag: i32) -> u64 {
    u64::from(flag as u32)
}

impl Action {
    fn wrapped(self, signal: i32) -> Self {
        let default = self.handler == SIG_DFL as u64;
        let sees_ids = settings().translate_ids != 0 && !default && self.flags & bit(SA_SIGINFO) != 0;
        // A handler that interrupts the MPI guest must step out of it.
        let may_visit = STATE.mpi.load(Relaxed) == SHIMMED && !default;
        // An ignored signal must stay ignored across `exec`, but glibc leaves its own ignored in `posix_spawn`.
        let ignored = self.handler == SIG_IGN as u64 && signal != PARK_SIGNAL;
        let parks = (signal == PARK_SIGNAL || default && CRASHES.contains(&signal)) && !shield::is_up();
        if ignored || !(is_fatal(signal) || parks || sees_ids || may_visit) {
            return self;
        }
        let kept = KEPT_FLAGS.iter().rev().fold(0, |kept, flag| kept << 1 | u64::from(self.flags & bit(*flag) != 0));
        let unseen = if default || signal == PARK_SIGNAL { bit(SA_RESTART | SA_ONSTACK) } else { 0 };
        Self {
            handler: arch::ckpt_signal as *const () as u64,
            flags: self.flags & !bit(SA_RESETHAND) | bit(SA_SIGINFO) | SA_RESTORER | unseen,
            restorer: self.handler | kept << FLAGS_SHIFT,
            mask: self.mask,
        }
    }

    fn unwrapped(mut self) -> Self {
        if self.handler == arch::ckpt_signal as *const () as u64 {
            for (index, flag) in KEPT_FLAGS.into_iter().enumerate() {
                self.flags = self.flags & !bit(flag) | ((self.restorer >> (FLAGS_SHIFT + index) & 1) * bit(flag));
            }
            self.handler = self.restorer & ((1 << FLAGS_SHIFT) - 1);
            self.restorer = arch::ckpt_restorer as *const () as u64;
        }
        self
    }

    /// The program's action, after setting `new` in the kernel as it is.
    fn exchange(signal: i32, new: Option<&Self>) -> Result<Self, i64> {
        let (new, mut old) = (new.map_or(core::ptr::null(), core::ptr::from_ref), Self::default());
        // SAFETY: both are actions as the kernel lays them out.
        match unsafe { sys!(SYS_rt_sigaction, signal, new, &raw mut old, 8) } {
            0 => Ok(old.unwrapped()),
            error => Err(error),
        }
    }
}

pub fn sigaction(call: Call) -> Outcome {
    let [signal, new, old, 8, ..] = call.args else { return None };
    // SAFETY: the program passes both to the kernel as actions.
    let (new, old) = unsafe { ((new as *const Action).as_ref().copied(), (old as *mut Action).as_mut()) };
    let signal = signal as i32;
    Some(match Action::exchange(signal, new.map(|action| action.wrapped(signal)).as_ref()) {
        Ok(earlier) => old.map_or(0, |old| {
            *old = earlier;
            0
        }),
        Err(error) => error,
    })
}

pub fn wrap(signal: i32) {
    if let Ok(action) = Action::exchange(signal, None) {
        let wrapped = action.wrapped(signal);
        // Setting an action again would discard a pending signal that it ignores.
        if wrapped.handler != action.handler {
            _ = Action::exchange(signal, Some(&wrapped));
        }
    }
}

/// Whether a scheduler may send this signal to every process of a job that it is about to end.
pub fn is_fatal(signal: i32) -> bool {
    signal == SIGTERM || signal as u64 == settings().warning
}

pub fn wrap_fatal() {
    [SIGTERM, settings().warning as i32].into_iter().filter(|signal| *signal != 0).for_each(wrap);
}

pub fn wrap_crashes() {
    CRASHES.into_iter().for_each(wrap);
}

/// Says whether the instruction will raise the signal again, and so leave the right details in a core dump.
fn report_crash(signal: i32, info: &libc::siginfo_t, context: u64) -> bool {
    // SAFETY: the kernel has made the context, and a signal that a process has sent has a sender.
    let (registers, is_own) = unsafe {
        (
            (*(context as *const libc::ucontext_t)).uc_mcontext.gregs,
            info.si_code > 0 || info.si_pid() == ids::known(getpid()),
        )
    };
    let [instruction, stack] = [libc::REG_RIP, libc::REG_RSP].map(|name| registers[name as usize] as u64);
    let crash = Crash { instruction, stack, code: info.si_code, is_own: is_own.into() };
    tell(Notice { kind: CRASH, detail: signal, directories: [0; 2] }, [crash.as_bytes(), &[]]);
    info.si_code > 0 && info.si_code != libc::SI_KERNEL && (signal == libc::SIGSEGV || signal == libc::SIGILL)
}

pub fn at_start() {
    wrap_fatal();
    wrap_crashes();
    wrap(PARK_SIGNAL);
    mask_signals(libc::SIG_UNBLOCK, 1 << (PARK_SIGNAL - 1));
}

pub fn wrap_all() {
    (1..=64).for_each(wrap);
}

/// Asks the supervisor about a signal that a process has sent.
pub fn is_taken_over(kind: u32, info: &libc::siginfo_t) -> bool {
    let mut byte = 0u8;
    // SAFETY: such a signal has a sender, and there is room for one byte.
    unsafe {
        let socket = send(Notice { kind, detail: info.si_pid(), directories: [info.si_signo, 0] }, [&[], &[]]);
        socket.is_some_and(|socket| insist(|| sys!(SYS_read, socket.0, &raw mut byte, 1)) == 1)
    }
}

/// Returns the program's handler if that is to run, or 0.
pub extern "C" fn on_signal(signal: i32, info: &mut libc::siginfo_t, context: u64, kept: u64) -> u64 {
    // SAFETY: the codes say which fields the kernel has filled in.
    unsafe {
        if signal == PARK_SIGNAL && info.si_code == libc::SI_QUEUE {
            mask_signals(libc::SIG_SETMASK, u64::MAX);
            park::park(info.si_value().sival_ptr as u64, context);
            return 0;
        }
        if shield::is_up() {
            if shield::absorbs(info) {
                return 0;
            }
        // The supervisor wants a checkpoint first.
        } else if is_fatal(signal) && info.si_code == libc::SI_USER && info.si_pid() != getpid() {
            let notice = Notice { kind: TERMINATE, detail: info.si_pid(), directories: [0; 2] };
            if STATE.mpi.load(Relaxed) == SHIMMED || crate::calls::has_liaison() {
                if is_taken_over(DEFER, info) {
                    return 0;
                }
            } else if let Some(socket) = send(notice, [&[], &[]]) {
                insist(|| arch::hold(socket.0, context));
            }
        }
    }
    ids::translate_sender(info);
    let action =
        Action { handler: arch::ckpt_signal as *const () as u64, restorer: kept, ..Action::default() }.unwrapped();
    if action.handler == SIG_DFL as u64 {
        _ = Action::exchange(signal, Some(&Action::default()));
        if CRASHES.contains(&signal) && report_crash(signal, info, context) {
            return 0;
        }
        // SAFETY: it ends the process, as the signal would have.
        unsafe { sys!(SYS_tgkill, getpid(), gettid(), signal) };
    } else if action.flags & bit(SA_RESETHAND) != 0 {
        _ = Action::exchange(signal, Some(&Action::default().wrapped(signal)));
    }
    if action.handler > SIG_IGN as u64 { outside_guest(action.handler, signal, info, context) } else { 0 }
}

/// Gives the handler back if it can run as things are.
fn outside_guest(handler: u64, signal: i32, info: &mut libc::siginfo_t, context: u64) -> u64 {
    // SAFETY: the kernel has made the context, and the program has given the handler.
    unsafe {
        let frame = context as *mut libc::ucontext_t;
        match mpi::whereabouts((*frame).uc_mcontext.gregs[libc::REG_RSP as usize] as u64) {
            Whereabouts::Program => return handler,
            Whereabouts::Visiting(door) => {
                let handler = core::mem::transmute::<u64, extern "C" fn(i32, &mut libc::siginfo_t, u64)>(handler);
                let exchange = |base, value| arch::exchange_base(base, value);
                door.step_out(arch::thread_pointer(), exchange, || handler(signal, info, context));
            }
            // From now on this thread leaves the signal to the program's.
            Whereabouts::Guest => {
                *(&raw mut (*frame).uc_sigmask).cast::<u64>() |= 1 << (signal - 1);
                sys!(SYS_kill, getpid(), signal);
            }
        }
    }
    0
}
