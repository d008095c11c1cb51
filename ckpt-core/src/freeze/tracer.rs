//! ptrace, held only for the length of a stop.

use crate::arch::vector::Vector;
use crate::lock;
use nix::errno::Errno;
use nix::unistd::Pid;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{LazyLock, Mutex};
use std::thread::{self, Thread};
use std::time::Duration;

const NT_X86_XSTATE: u64 = 0x202;
const PTRACE_GETSIGMASK: u32 = 0x420a;
const PTRACE_SETSIGMASK: u32 = 0x420b;
const PTRACE_GET_RSEQ_CONFIGURATION: u32 = 0x420f;

pub enum Event {
    /// At our request, or with `by_signal` because its process is stopped.
    Stopped {
        by_signal: bool,
    },
    AtSystemCall,
    /// It has just started another program.
    Started,
    Gone,
}

/// The threads that have lately been asked to stop.
static ASKED: Mutex<Vec<Pid>> = Mutex::new(Vec::new());
/// So many at once are a burst.
const SEVERAL: usize = 4;

/// Hears what traced threads do.
///
/// It waits on a thread of its own. A thread that calls `exec` waits until its traced siblings have been reaped, and
/// attaching to it waits for the `exec`, so a tracer that did both would wait for itself.
pub struct Tracer {
    statuses: Mutex<Receiver<(Pid, i32)>>,
    reaper: Thread,
}

impl Tracer {
    /// The process's one tracer, which two users at once would take each other's events from.
    pub fn get() -> std::io::Result<&'static Self> {
        static TRACER: LazyLock<std::io::Result<Tracer>> = LazyLock::new(Tracer::new);
        TRACER.as_ref().map_err(|error| error.kind().into())
    }

    fn new() -> std::io::Result<Self> {
        let (sender, statuses) = channel();
        let reaper = thread::Builder::new().name("reaper".into()).spawn(move || reap(&sender))?;
        Ok(Self { statuses: Mutex::new(statuses), reaper: reaper.thread().clone() })
    }

    /// Attaches to a thread and asks it to stop. The kernel lets go of it if the calling thread ends.
    pub fn seize(&self, task: Pid) -> nix::Result<()> {
        self.attach(task, 0).and_then(|()| interrupt(task))
    }

    /// Attaches to a thread, which stops when it has started another program.
    pub fn watch_for_start(&self, task: Pid) -> nix::Result<()> {
        self.attach(task, libc::PTRACE_O_TRACEEXEC)
    }

    fn attach(&self, task: Pid, options: i32) -> nix::Result<()> {
        plain(libc::PTRACE_SEIZE, task, (libc::PTRACE_O_TRACESYSGOOD | options) as u64).map(|()| self.reaper.unpark())
    }

    /// The next event. A signal that a thread is about to take is passed on, and the thread is asked again to stop.
    pub fn next(&self, patience: Duration) -> Option<(Pid, Event)> {
        let statuses = self.statuses.lock().ok()?;
        loop {
            let (task, status) = statuses.recv_timeout(patience).ok()?;
            let event = match libc::WSTOPSIG(status) {
                _ if !libc::WIFSTOPPED(status) => Event::Gone,
                signal if status >> 16 == libc::PTRACE_EVENT_STOP => {
                    Event::Stopped { by_signal: signal != libc::SIGTRAP }
                }
                _ if status >> 16 == libc::PTRACE_EVENT_EXEC => Event::Started,
                signal if signal == libc::SIGTRAP | 0x80 => Event::AtSystemCall,
                signal => {
                    _ = interrupt(task).and_then(|()| plain(libc::PTRACE_CONT, task, signal as u64));
                    continue;
                }
            };
            return Some((task, event));
        }
    }

    /// Lets threads that are in the agent run on, though a `SIGSTOP` or `SIGCONT` has stopped them.
    pub fn keep_running(&self) {
        while let Some((task, _)) = self.next(Duration::ZERO) {
            _ = proceed(task);
        }
    }
}

/// Waiting for any thread takes a look at every one that is traced. So when they are asked to stop faster than that,
/// they are given a moment, and waited for by name.
fn reap(statuses: &Sender<(Pid, i32)>) -> ! {
    let hear = |task: i32, flags: i32| {
        let mut status = 0;
        // SAFETY: there is room for the status. `__WCLONE` matches traced threads, but not our own children.
        let found = unsafe { libc::waitpid(task, &mut status, libc::__WCLONE | flags) };
        _ = (found > 0).then(|| statuses.send((Pid::from_raw(found), status)));
        found
    };
    loop {
        let mut awaited = std::mem::take(&mut *lock(&ASKED));
        while awaited.len() >= SEVERAL {
            thread::sleep(Duration::from_micros(200));
            awaited.append(&mut lock(&ASKED));
            let before = awaited.len();
            awaited.retain(|task| hear(task.as_raw(), libc::WNOHANG) == 0);
            if awaited.len() == before {
                break;
            }
        }
        if hear(-1, 0) < 0 {
            thread::park();
        }
    }
}

fn plain(request: u32, task: Pid, data: u64) -> nix::Result<()> {
    // SAFETY: the callers' requests take a number, not a pointer.
    Errno::result(unsafe { libc::ptrace(request, task.as_raw(), 0u64, data) }).map(drop)
}

/// For the requests that take a value's size and address.
fn sized<T>(request: u32, task: Pid, mut value: T) -> nix::Result<T> {
    // SAFETY: the kernel touches no more than the size given.
    Errno::result(unsafe { libc::ptrace(request, task.as_raw(), size_of::<T>(), &raw mut value) }).map(|_| value)
}

pub fn interrupt(task: Pid) -> nix::Result<()> {
    plain(libc::PTRACE_INTERRUPT, task, 0).map(|()| lock(&ASKED).push(task))
}

pub fn proceed(task: Pid) -> nix::Result<()> {
    plain(libc::PTRACE_CONT, task, 0)
}

pub fn proceed_to_call(task: Pid) -> nix::Result<()> {
    plain(libc::PTRACE_SYSCALL, task, 0)
}

pub fn detach(task: Pid) -> nix::Result<()> {
    plain(libc::PTRACE_DETACH, task, 0)
}

/// In a call such as `sigsuspend`, this is the mask that the thread has outside it.
pub fn mask(task: Pid) -> nix::Result<u64> {
    sized(PTRACE_GETSIGMASK, task, 0)
}

pub fn set_mask(task: Pid, mask: u64) -> nix::Result<()> {
    sized(PTRACE_SETSIGMASK, task, mask).map(drop)
}

/// The address, length and signature of a thread's rseq area. Linux tells from 5.13.
pub fn rseq(task: Pid) -> Option<[u64; 3]> {
    let [address, length_and_signature, _] = sized(PTRACE_GET_RSEQ_CONFIGURATION, task, [0u64; 3]).ok()?;
    Some([address, length_and_signature & u64::from(u32::MAX), length_and_signature >> 32])
}

fn transfer_xsave(request: u32, task: Pid, area: &mut Vec<u8>) -> nix::Result<()> {
    let mut part = libc::iovec { iov_base: area.as_mut_ptr().cast(), iov_len: area.len() };
    let registers = if Vector::has_xsave() { NT_X86_XSTATE } else { libc::NT_PRFPREG as u64 };
    // SAFETY: the part describes the area.
    Errno::result(unsafe { libc::ptrace(request, task.as_raw(), registers, &raw mut part) })?;
    area.truncate(part.iov_len);
    Ok(())
}

pub fn xsave(task: Pid) -> nix::Result<Vec<u8>> {
    let mut area = vec![0; Vector::most_bytes()];
    transfer_xsave(libc::PTRACE_GETREGSET, task, &mut area).map(|()| area)
}

pub fn set_xsave(task: Pid, area: &mut Vec<u8>) -> nix::Result<()> {
    transfer_xsave(libc::PTRACE_SETREGSET, task, area)
}
