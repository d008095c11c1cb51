//! The system calls that pass through the agent.

mod clocks;
pub mod exec;
mod files;
pub mod ids;
mod ipc;
mod moves;
mod mutexes;
pub mod own_calls;
pub mod rings;
mod shield;
pub mod signals;

use crate::arch::{self, When};
use crate::library::{c_libraries, linker};
use crate::patch::patch;
use crate::sys::{Socket, insist, part, sys};
use crate::{STATE, settings};
use ckpt_abi::arch::{RETRY, SYSCALL};
use ckpt_abi::notice::{FILE_CALLS, Notice, STARVED};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

pub const CALLS: usize = 512;
pub static WANTED: [AtomicBool; CALLS] = [const { AtomicBool::new(false) }; CALLS];

/// Marks a request that is no call but the id of a new task, on its way back to the parent.
pub const NEW_TASK: u64 = 1 << 32;

/// Marks a call that is only to be announced, and is then made as it is.
pub const ANNOUNCE_ONLY: u64 = 1 << 33;

/// Marks the linker's `close`, which is then made as it is.
pub const LOADED_LIBRARY: u64 = 1 << 34;

/// The registers of a thread at a hooked site.
#[repr(C)]
pub struct Request {
    rax: u64,
    args: [u64; 6],
    resume: u64,
}

/// A system call, which each hook may change before it is made.
#[derive(Clone, Copy, PartialEq)]
pub struct Call {
    number: i64,
    args: [u64; 6],
}

impl Call {
    fn make(&self) -> i64 {
        // SAFETY: the program asked for this call.
        unsafe { arch::pass(self.number as u64, &self.args) }
    }
}

/// What a hook decides: `Some` result if the call has been made, or `None` to let libc make it as it is.
type Outcome = Option<i64>;

pub extern "C" fn intercept(request: &mut Request) {
    if request.rax & LOADED_LIBRARY != 0 {
        request.rax &= !LOADED_LIBRARY;
        own_calls::loaded(request.args[0] as i32);
        return linger();
    }
    let call = Call { number: (request.rax & !ANNOUNCE_ONLY) as i64, args: request.args };
    if request.rax & ANNOUNCE_ONLY != 0 {
        request.rax = call.number as u64;
        ipc::announce(&call);
        return files::announce(&call);
    }
    let outcome = loop {
        let outcome = match request.rax & NEW_TASK {
            0 if settings().translate_ids != 0 => ids::translate(call, dispatch),
            0 => dispatch(call),
            _ => Some(ids::known(request.rax as i32).into()),
        };
        if outcome != Some(RETRY) {
            break outcome;
        }
    };
    if let Some(result) = outcome {
        request.rax = result as u64;
        request.resume += SYSCALL.len() as u64;
        linger();
    }
}

/// A thread can be saved only once its hook is done, and one that does little else is never caught there. So while
/// the supervisor asks, hooks end with a short wait.
pub fn linger() {
    let asked = || STATE.linger.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
    if STATE.linger.load(Relaxed) != 0 && asked() {
        let moment = [0u64, 5_000_000];
        Call { number: libc::SYS_nanosleep, args: [&raw const moment as u64, 0, 0, 0, 0, 0] }.make();
    }
}

fn dispatch(call: Call) -> Outcome {
    if moves::are_any() { moves::translate(call, act) } else { act(call) }
}

fn act(call: Call) -> Outcome {
    files::announce(&call);
    match call.number {
        libc::SYS_openat => None,
        libc::SYS_rt_sigaction => signals::sigaction(call),
        libc::SYS_rt_sigtimedwait if shield::is_up() => Some(shield::wait(call)),
        libc::SYS_execve | libc::SYS_execveat => Some(exec::exec(call)),
        libc::SYS_mmap => Some(map_under_limit(call)),
        _ => ipc::translate(call).or_else(|| clocks::translate(call)),
    }
}

/// A program that is refused memory may fail in any way, and would seem to have a bug.
fn map_under_limit(call: Call) -> i64 {
    let result = call.make();
    if result == crate::sys::error(libc::ENOMEM) {
        tell(Notice { kind: STARVED, detail: 0, directories: [0; 2] }, [&[], &[]]);
    }
    result
}

fn has_limit(resource: u32) -> bool {
    let mut limits = [u64::MAX; 2];
    // SAFETY: there is room for both limits.
    unsafe { sys!(SYS_getrlimit, resource, &raw mut limits) };
    limits[0] != u64::MAX
}

pub fn when(number: u32) -> Option<When> {
    let creates_task = matches!(i64::from(number), libc::SYS_clone | libc::SYS_clone3 | libc::SYS_vfork);
    match creates_task {
        true => (settings().translate_ids != 0).then_some(When::AfterClone),
        false => WANTED.get(number as usize)?.load(Relaxed).then_some(When::Before),
    }
}

fn want(numbers: &[i64]) {
    for wanted in numbers.iter().filter_map(|number| WANTED.get(*number as usize)) {
        wanted.store(true, Relaxed);
    }
}

/// The functions that make the calls which are always hooked. Going over all of libc would slow every `exec`.
const FUNCTIONS: &[u8] = b"openat64 __open64_nocancel __open_nocancel creat64 truncate64 ftruncate64 chmod \
    fchmod fchmodat mkdir mkdirat mknodat \
    __xmknod __xmknodat link linkat symlink symlinkat unlink unlinkat rmdir rename renameat renameat2 chdir fchdir \
    bind inotify_add_watch execve execveat fexecve __libc_sigaction shmget semget msgget syscall";

pub fn at_start() {
    want(FILE_CALLS);
    want(ipc::CREATING);
    want(&[libc::SYS_rt_sigaction, libc::SYS_execve, libc::SYS_execveat]);
    c_libraries().filter(|library| library.address(b"open64").is_some()).for_each(clocks::locate);
    hook_functions(b"open64", FUNCTIONS);
    hook_unnamed_sigaction();
    if has_limit(libc::RLIMIT_AS) || has_limit(libc::RLIMIT_DATA) {
        want(&[libc::SYS_mmap]);
        hook_functions(b"mmap64", b"");
    }
    own_calls::at_start();
}

pub fn in_launcher() {
    shield::raise();
    want(&[libc::SYS_rt_sigaction, libc::SYS_rt_sigtimedwait]);
    hook_functions(b"sigtimedwait", b"__libc_sigaction");
    hook_unnamed_sigaction();
    signals::wrap_fatal();
}

/// Before glibc 2.34, libc and libpthread each have a `__libc_sigaction` with no symbol, just before `sigaction`.
fn hook_unnamed_sigaction() {
    for library in c_libraries() {
        if let (None, Some(next)) = (library.address(b"__libc_sigaction"), library.address(b"sigaction")) {
            patch(library.text(), |patcher| _ = patcher.hook_calls(next - 512..next));
        }
    }
}

/// `first` is a function that can be cancelled.
fn hook_functions(first: &[u8], others: &[u8]) {
    for library in c_libraries() {
        let Some(first) = library.find(first).next() else { continue };
        patch(library.text(), |patcher| {
            if !patcher.hook_calls(first) {
                // From glibc 2.41, it shares two unnamed sites with every call that can be cancelled.
                let near = library.address(b"_pthread_cleanup_push").unwrap_or(0);
                let text = library.text();
                patcher.hook_calls(text.start.max(near.saturating_sub(64 << 10))..text.end.min(near + (64 << 10)));
            }
            for function in others.split(|byte| *byte == b' ').flat_map(|name| library.find(name)) {
                patcher.hook_calls(function);
            }
        });
    }
}

/// The code of a static program, which has its C library inside.
static STATIC_TEXT: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Hooks the calls that change files or make System V objects in a static or Go program's own code.
pub fn in_program(text: core::ops::Range<u64>, is_go: bool) -> i64 {
    want(FILE_CALLS);
    want(ipc::CREATING);
    if !is_go {
        STATIC_TEXT.iter().zip([text.start, text.end]).for_each(|(bound, address)| bound.store(address, Relaxed));
        want(&[libc::SYS_rt_sigaction]);
        signals::wrap_fatal();
        signals::wrap_crashes();
    }
    // Go's other calls are made on stacks that may have no room for a hook.
    patch(text.clone(), |patcher| _ = patcher.hook_calls_where(text, |when| !is_go || when == When::BeforeGo))
}

/// Hooks what a restart has made necessary.
pub fn after_restart() -> i64 {
    let settings = settings();
    if STATE.clock_gettime.load(Relaxed) == 0 {
        // Such a program is restarted only in namespaces, which give it all its ids but those of System V.
        let [start, end] = STATIC_TEXT.each_ref().map(|bound| bound.load(Relaxed));
        if settings.translate_ipc == 0 || start == 0 {
            return 0;
        }
        want(ipc::USING);
        return patch(start..end, |patcher| _ = patcher.hook_calls(start..end));
    }
    signals::wrap_fatal();
    let shifted = settings.monotonic_offset != 0 || settings.boottime_offset != 0;
    let groups = [
        (settings.translate_ids != 0, ids::CALLS),
        (settings.translate_ipc != 0, ipc::USING),
        (shifted, clocks::DEADLINES),
    ];
    let anywhere = groups.iter().any(|(needed, _)| *needed) || moves::are_any();
    if !anywhere && !clocks::has_history() {
        return 0;
    }
    groups.iter().filter(|(needed, _)| *needed).for_each(|(_, calls)| want(calls));
    want(clocks::USAGE);
    if moves::are_any() {
        moves::CALLS.into_iter().for_each(want);
        // The linker opens libraries without libc.
        for text in linker().map(|linker| linker.text()) {
            patch(text.clone(), |patcher| _ = patcher.hook_calls(text));
        }
    }
    if settings.translate_ids != 0 {
        signals::wrap_all();
    }
    let results = c_libraries().filter(|library| library.address(b"open64").is_some()).map(|library| {
        patch(library.text(), |patcher| {
            clocks::replace(library, patcher);
            if anywhere {
                patcher.hook_calls(library.text());
            }
        })
    });
    results.min().unwrap_or(0)
}

pub fn send(notice: Notice, paths: [&[u8]; 2]) -> Option<Socket> {
    let socket = Socket::connect(Some(settings().supervisor).filter(|token| *token != 0)?)?;
    socket.send(&[part(&notice), part(paths[0]), part(&0u8), part(paths[1]), part(&0u8)]);
    Some(socket)
}

/// Returns when the supervisor has dealt with the notice, or the job has ended and left this process behind. If the
/// supervisor is killed, the keeper holds its socket open until it has ended the job, so nothing happens unrecorded.
pub fn tell(notice: Notice, paths: [&[u8]; 2]) {
    let mut byte = 0u8;
    while let Some(socket) = send(notice, paths) {
        // SAFETY: there is room for one byte.
        if insist(|| unsafe { sys!(SYS_read, socket.0, &raw mut byte, 1) }) == 1 {
            break;
        }
    }
}
