//! Parking. The first thread to arrive serves the supervisor's scripts; the others wait for their share of them.

use crate::sys::{Socket, beyond_limit, gettid, insist, part, sys};
use crate::{BUFFER, STATE, arch, hooks};
use ckpt_abi::Seat;
use ckpt_abi::script::{ACTIVATE, BUFFER_BYTES, COPY, Call, HOOK, HOOK_OWN, JUMP, MOVE_SOCKET, SPAWN, failed};
use core::slice;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

const IDLE: u32 = 0;
const WORK: u32 = 1;
const LEAVE: u32 = 2;

/// Returns when the supervisor lets go, or is gone. Every signal is blocked.
pub extern "C" fn park(token: u64, context: u64) {
    let seat = Seat {
        next: AtomicU64::new(0),
        tid: gettid() as u64,
        context,
        order: AtomicU32::new(IDLE),
        count: AtomicU32::new(0),
        calls: AtomicU64::new(0),
        room: [const { AtomicU64::new(0) }; _],
    };
    let own = &raw const seat as u64;
    let earlier = STATE.seats.update(AcqRel, Acquire, |newest| {
        seat.next.store(newest, Relaxed);
        own
    });
    if earlier != 0 {
        return follow(&seat);
    }
    hooks::rings::forget();
    let socket = Socket::connect(token).map(|socket| serve(socket, token));
    let mut next = STATE.seats.swap(0, AcqRel);
    while next != own {
        // SAFETY: a thread stays in its seat until it is told to leave.
        let follower = unsafe { &*(next as *const Seat) };
        next = follower.next.load(Relaxed);
        announce(&follower.order, LEAVE);
    }
    // A tracer takes the thread back as soon as it sees the socket close, so that comes last.
    drop(socket);
}

fn follow(seat: &Seat) {
    while wait_while(&seat.order, IDLE) == WORK {
        let (first, count) = (seat.calls.load(Relaxed) as *mut Call, seat.count.load(Relaxed) as usize);
        // SAFETY: the serving thread leaves these calls alone until it is told that they are done.
        run(unsafe { slice::from_raw_parts_mut(first, count) }, |call| {
            // SAFETY: the supervisor is trusted with the whole process.
            unsafe { arch::syscall(call.number, &call.args) }
        });
        announce(&seat.order, IDLE);
    }
}

fn serve(mut socket: Socket, token: u64) -> Socket {
    let buffer = BUFFER.0.get().cast::<u8>();
    let mut connected = socket.send(&[part(&[arch::layout(), buffer as u64, socket.0 as u64])]);
    while connected {
        // SAFETY: only the serving thread uses the buffer.
        let length = insist(|| unsafe { sys!(SYS_read, socket.0, buffer, BUFFER_BYTES) });
        if length <= 0 {
            break;
        }
        // SAFETY: a script is a count and that many calls.
        let calls = unsafe { slice::from_raw_parts_mut(buffer.add(8).cast::<Call>(), *buffer.cast::<usize>()) };
        for share in calls.chunk_by_mut(|one, next| one.seat == next.seat) {
            match share[0].seat {
                0 => run(share, |call| operate(call, &mut socket, token)),
                // SAFETY: the supervisor has read the seat's address from the list.
                seat => delegate(share, unsafe { &*(seat as *const Seat) }),
            }
            if share.iter().any(ends_script) {
                break;
            }
        }
        connected = socket.send(&[libc::iovec { iov_base: buffer.cast(), iov_len: length as usize }]);
    }
    socket
}

fn ends_script(call: &Call) -> bool {
    failed(call.result) && call.may_fail == 0
}

fn run(calls: &mut [Call], mut make: impl FnMut(&Call) -> i64) {
    for call in calls {
        call.result = make(call);
        if ends_script(call) {
            break;
        }
    }
}

fn delegate(calls: &mut [Call], seat: &Seat) {
    seat.count.store(calls.len() as u32, Relaxed);
    seat.calls.store(calls.as_mut_ptr() as u64, Relaxed);
    announce(&seat.order, WORK);
    wait_while(&seat.order, WORK);
}

fn operate(call: &Call, socket: &mut Socket, token: u64) -> i64 {
    let [first, second, third, fourth, ..] = call.args;
    // SAFETY: the supervisor is trusted with the whole process.
    unsafe {
        match call.number {
            SPAWN => arch::spawn(first, token, second),
            JUMP => {
                sys!(SYS_close, socket.0);
                arch::jump(first, second, third, fourth)
            }
            MOVE_SOCKET => {
                let moved = sys!(SYS_dup3, socket.0, first, libc::O_CLOEXEC);
                if moved >= 0 {
                    *socket = Socket(moved);
                }
                moved
            }
            ACTIVATE => hooks::after_restart(),
            HOOK => hooks::in_program(first..second, third != 0),
            HOOK_OWN => hooks::own_calls::hook(slice::from_raw_parts(first as *const _, second as usize)),
            COPY => {
                (first as *mut u8).copy_from_nonoverlapping(second as *const u8, third as usize);
                0
            }
            number if number == libc::SYS_open as u64 => beyond_limit(|| arch::syscall(number, &call.args)),
            number => arch::syscall(number, &call.args),
        }
    }
}

/// Has no timeout: a timed wait would overwrite what the kernel remembers of the program's interrupted sleep.
/// The futex is not private, since from Linux 6.17 those of a process share only a few chains for each core.
fn wait_while(word: &AtomicU32, value: u32) -> u32 {
    loop {
        match word.load(Acquire) {
            // SAFETY: the word outlives the call.
            now if now == value => unsafe { sys!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value) },
            now => return now,
        };
    }
}

fn announce(word: &AtomicU32, value: u32) {
    let address = word.as_ptr();
    word.store(value, Release);
    // SAFETY: waking does not touch the word, which may be gone by now.
    unsafe { sys!(SYS_futex, address, libc::FUTEX_WAKE, 1) };
}
