//! Tools for the forks that become the job.

use anyhow::{Context, Result};
use ckpt_core::contents::Meter;
use ckpt_core::image::Image;
use ckpt_core::sys::exit_now;
use memmap2::{MmapMut, MmapOptions};
use nix::fcntl::OFlag;
use nix::sys::prctl::{get_child_subreaper, set_child_subreaper};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{ForkResult, Pid};
use std::os::fd::{OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicI32;

/// Runs `body` in a child, which then exits.
pub fn fork(body: impl FnOnce()) -> Result<Pid> {
    // SAFETY: this crate's callers have one thread, so the child may run any code.
    match unsafe { nix::unistd::fork() }.context("cannot start a process")? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => exit_now(catch_unwind(AssertUnwindSafe(body)).map_or(125, |()| 0)),
    }
}

/// Runs `body` in a process that is neither this one's descendant nor in its session, since those are ended with the job.
/// It has no descriptor but `kept`, and takes no signal.
pub fn detach(name: &std::ffi::CStr, kept: RawFd, body: impl FnOnce()) -> Result<()> {
    let adopts = get_child_subreaper()?;
    set_child_subreaper(false)?;
    let parent = fork(|| {
        block_signals();
        _ = nix::unistd::setsid();
        _ = fork(|| {
            rename(name);
            close_all_but(&[kept]);
            let _standard = [(); 3].map(|()| std::fs::File::options().read(true).write(true).open("/dev/null"));
            body()
        });
    });
    _ = parent.as_ref().map(|parent| nix::sys::wait::waitpid(*parent, None));
    set_child_subreaper(adopts)?;
    parent.map(drop)
}

/// Blocks every signal, even those that libc keeps for itself.
pub fn block_signals() {
    // SAFETY: the set is 8 bytes long.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &u64::MAX, 0, 8) };
}

/// Closes all other descriptors. The process must never use or drop their owners again.
pub fn close_all_but(kept: &[RawFd]) {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: the caller's promise.
    open.into_iter().filter(|fd| !kept.contains(fd)).for_each(|fd| _ = unsafe { libc::close(fd) });
}

pub fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    nix::unistd::pipe2(OFlag::O_CLOEXEC).context("cannot make a pipe")
}

/// Holds processes until each one that has inherited it has arrived, or ended.
pub struct Barrier(OwnedFd, Option<OwnedFd>);

impl Barrier {
    pub fn new() -> Result<Self> {
        pipe().map(|(reader, writer)| Self(reader, Some(writer)))
    }

    pub fn wait(&mut self) {
        self.1 = None;
        _ = nix::unistd::read(&self.0, &mut [0]);
    }
}

/// Memory that the supervisor shares with all its forks: a meter, and the real id of each member of the family.
pub struct Board(MmapMut);

impl Board {
    pub fn new(image: &Image) -> Result<Self> {
        // A process may need a stand-in for its parent, its group's leader and its session's.
        let length = size_of::<Meter>() + size_of::<i32>() * (4 * image.processes.len() + 1);
        let file = std::fs::File::options().read(true).write(true).open("/dev/zero")?;
        // SAFETY: a shared mapping of this device is fresh memory, which is only used through atomics.
        Ok(Self(unsafe { MmapOptions::new().len(length).map_mut(&file) }?))
    }

    pub fn meter(&self) -> &Meter {
        // SAFETY: a meter is atomic integers, which start at zero.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub fn ids(&self) -> &[AtomicI32] {
        let ids = &self.0[size_of::<Meter>()..];
        // SAFETY: the bytes are aligned, and only used through atomics.
        unsafe { std::slice::from_raw_parts(ids.as_ptr().cast(), ids.len() / size_of::<i32>()) }
    }
}

/// Names this process, so that `pkill ckpt-run` leaves it to end the job.
pub fn rename(name: &std::ffi::CStr) {
    _ = nix::sys::prctl::set_name(name);
}

/// Ends with a given wait status.
pub fn end_with(status: i32) -> ! {
    if libc::WIFSIGNALED(status) {
        let signal = libc::WTERMSIG(status);
        // This limit is too small for any core dump, and is the one that also keeps it from a helper program.
        _ = setrlimit(Resource::RLIMIT_CORE, 1, 1);
        // SAFETY: the set is 8 bytes long, and no handler is installed.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::kill(libc::getpid(), signal);
            libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_UNBLOCK, &(1u64 << (signal - 1)), 0, 8);
        }
    }
    exit_now(libc::WEXITSTATUS(status))
}
