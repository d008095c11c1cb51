//! Works out, from outside a process, what its paths mean.

use crate::proc;
use nix::fcntl::OFlag;
use nix::unistd::Pid;
use std::fs;
use std::path::{Path, PathBuf};

const MOST_LINKS: usize = 40;
/// Names that mean something else to each process, and what they are under its directory in `/proc`.
const OWN: [(&str, &str); 6] = [
    ("/proc/self", ""),
    ("/proc/thread-self", ""),
    ("/dev/fd", "fd"),
    ("/dev/stdin", "fd/0"),
    ("/dev/stdout", "fd/1"),
    ("/dev/stderr", "fd/2"),
];

/// An absolute form of a path that `process` gives relative to `directory`, with its symbolic links still in it.
/// An empty path means that descriptor itself.
pub fn as_named(process: Pid, directory: i32, path: &Path) -> Option<PathBuf> {
    let own = OWN.iter().find_map(|(alias, name)| Some(proc::path(process, name).join(path.strip_prefix(alias).ok()?)));
    let start = || {
        let name = if directory == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{directory}") };
        // When a process's first thread has exited, only the others know its directories.
        proc::link(process, &name).ok().or_else(|| proc::link(proc::threads(process).pop()?, &name).ok())
    };
    let whole = own.or_else(|| if path.is_absolute() { Some(path.to_owned()) } else { Some(start()?.join(path)) })?;
    whole.is_absolute().then(|| whole.components().collect())
}

/// Where an absolute path leads, with no symbolic link in it but perhaps the last part. Nothing if it cannot exist, or
/// is no ordinary file's.
pub fn resolve(path: &Path, follow: bool) -> Option<PathBuf> {
    let real = |path: &Path| {
        let opened = nix::fcntl::open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, nix::sys::stat::Mode::empty()).ok()?;
        fs::read_link(proc::own(&opened)).ok()
    };
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        path = match path.file_name() {
            Some(name) => real(path.parent()?)?.join(name),
            None => real(&path)?,
        };
        match follow.then(|| fs::read_link(&path).ok()).flatten() {
            Some(target) => path = path.parent()?.join(target),
            None => break,
        }
    }
    let special = ["/proc", "/sys", "/dev"].iter().any(|dir| path.starts_with(dir)) && !path.starts_with("/dev/shm");
    (path.is_absolute() && !special).then_some(path)
}

/// The working directory under the name that the shell gives it, which may pass through symbolic links.
pub fn logical_name(directory: &Path) -> PathBuf {
    let logical = std::env::var_os("PWD").map(PathBuf::from).filter(|logical| logical.is_absolute());
    logical
        .filter(|logical| logical.canonicalize().is_ok_and(|real| real == directory))
        .unwrap_or_else(|| directory.to_owned())
}
