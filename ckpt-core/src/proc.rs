//! Reads `/proc`. Names in it are arbitrary bytes, so nothing here needs them to be text.

use crate::types::Span;
use anyhow::{Context, Result};
use nix::unistd::Pid;
use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

pub use procfs::process::Stat;

/// A thread's id works here as well as a process's, and also when the process's first thread has exited.
pub fn path(task: Pid, name: &str) -> PathBuf {
    format!("/proc/{task}/{name}").into()
}

/// A path that opens the same file as one of our own descriptors.
pub fn own(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

pub fn read(task: Pid, name: &str) -> Result<Vec<u8>> {
    let (path, mut bytes) = (path(task, name), Vec::with_capacity(4096));
    let file = fs::File::open(&path);
    // These files claim to be empty, and `take` hides that from the reader, which would start with tiny reads.
    file.and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

pub fn link(task: Pid, name: &str) -> Result<PathBuf> {
    let path = path(task, name);
    fs::read_link(&path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn stat(task: Pid) -> Result<Stat> {
    Ok(procfs::FromRead::from_read(read(task, "stat")?.as_slice())?)
}

/// For [`stat`], the kernel adds up all threads of the process.
pub fn stat_of_thread(thread: Pid) -> Result<Stat> {
    Ok(procfs::FromRead::from_read(read(thread, &format!("task/{thread}/stat"))?.as_slice())?)
}

/// The entries of a directory such as `task` or `fd`, in order.
pub fn numbers(task: Pid, name: &str) -> Result<Vec<i32>> {
    let path = path(task, name);
    let entries = fs::read_dir(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut numbers: Vec<i32> = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// Empty if the process has gone.
pub fn threads(process: Pid) -> Vec<Pid> {
    numbers(process, "task").unwrap_or_default().into_iter().map(Pid::from_raw).collect()
}

pub fn ancestors(process: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(Some(process), |process| stat(*process).ok().map(|stat| Pid::from_raw(stat.ppid))).skip(1)
}

pub fn children(process: Pid) -> Vec<Pid> {
    let of_thread = |thread| {
        let list = read(process, &format!("task/{thread}/children")).unwrap_or_default();
        String::from_utf8_lossy(&list).split_whitespace().filter_map(|pid| pid.parse().ok()).collect::<Vec<_>>()
    };
    threads(process).into_iter().flat_map(of_thread).map(Pid::from_raw).collect()
}

/// Parents come before their children.
pub fn descendants(process: Pid) -> Vec<Pid> {
    let mut found = children(process);
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children(*parent));
        next += 1;
    }
    found
}

/// A file of `Key: value` lines, such as `status` or an entry of `fdinfo`.
#[derive(Clone)]
pub struct Fields(String);

impl Fields {
    pub fn read(task: Pid, name: &str) -> Result<Self> {
        Ok(Self(String::from_utf8_lossy(&read(task, name)?).into_owned()))
    }

    pub fn of_descriptor(task: Pid, number: i32) -> Result<Self> {
        Self::read(task, &format!("fdinfo/{number}"))
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn all<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.lines().filter_map(move |line| Some(line.trim_start().strip_prefix(key)?.strip_prefix(':')?.trim()))
    }

    pub fn get<'a>(&'a self, key: &'a str) -> Option<&'a str> {
        self.all(key).next()
    }

    /// The last word of the value, which for an id is the one in the innermost namespace.
    pub fn number<T: FromStr>(&self, key: &str) -> Result<T> {
        let word = self.get(key).and_then(|value| value.trim_end_matches(" kB").split_whitespace().last());
        word.and_then(|word| word.parse().ok()).with_context(|| format!("/proc does not give {key}"))
    }

    pub fn radix(&self, key: &str, radix: u32) -> Result<u64> {
        let value = self.get(key).and_then(|value| u64::from_str_radix(value, radix).ok());
        value.with_context(|| format!("/proc does not give {key}"))
    }
}

/// The number after `key:` in a line of several such pairs.
pub fn word(line: &str, key: &str, radix: u32) -> Result<u64> {
    let digits = line.split_once(&format!("{key}:")).and_then(|(_, rest)| rest.split_whitespace().next());
    digits
        .and_then(|digits| u64::from_str_radix(digits, radix).ok())
        .with_context(|| format!("/proc does not give {key}"))
}

/// An entry of `maps` or `smaps`.
#[derive(Clone, Debug, Default)]
pub struct Area {
    pub span: Span,
    pub protection: i32,
    pub shared: bool,
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    /// With any newline written as `\012`.
    pub name: PathBuf,
    /// Bytes of private pages, in memory or in swap. This and what follows are only in `smaps`.
    pub private_bytes: u64,
    /// Bytes of pages that another process maps too.
    pub common_bytes: u64,
    pub key: u8,
    /// Each is a space and two letters.
    flags: String,
}

impl Area {
    pub fn has(&self, flag: &str) -> bool {
        self.flags.as_bytes().as_chunks().0.iter().any(|[_, own @ ..]: &[u8; 3]| own == flag.as_bytes())
    }

    pub fn named(&self, prefix: &str) -> bool {
        self.name.as_os_str().as_bytes().starts_with(prefix.as_bytes())
    }

    /// The vDSO, or the data that it reads.
    pub fn is_vdso_part(&self) -> bool {
        self.inode == 0 && (self.named("[vdso]") || self.named("[vvar"))
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut parts = line.splitn(6, |byte| *byte == b' ');
        let mut next = || str::from_utf8(parts.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let ((start, end), mode, offset) = (next()?.split_once('-')?, next()?, next()?);
        let ((major, minor), inode) = (next()?.split_once(':')?, next()?);
        let rights = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        Some(Self {
            span: Span { start: hex(start)?, end: hex(end)? },
            protection: rights.iter().filter(|(letter, _)| mode.contains(*letter)).map(|(_, right)| right).sum(),
            shared: mode.ends_with('s'),
            offset: hex(offset)?,
            device: libc::makedev(hex(major)? as u32, hex(minor)? as u32),
            inode: inode.parse().ok()?,
            name: OsStr::from_bytes(parts.next().unwrap_or_default().trim_ascii_start()).into(),
            ..Self::default()
        })
    }
}

/// Reads `maps` or `smaps`, without the `[vsyscall]` page, which is the kernel's.
pub fn areas(task: Pid, file: &str) -> Result<Vec<Area>> {
    let mut areas: Vec<Area> = Vec::new();
    let (text, mut start) = (read(task, file)?, 0);
    for line in memchr::memchr_iter(b'\n', &text)
        .map(|end| &text[std::mem::replace(&mut start, end + 1)..end])
        .filter(|line| !line.is_empty())
    {
        let Some(area) = areas.last_mut().filter(|_| line[0].is_ascii_uppercase()) else {
            areas.push(Area::parse(line).with_context(|| format!("cannot understand /proc/{task}/{file}"))?);
            continue;
        };
        let number = |rest: &[u8]| str::from_utf8(rest).ok()?.split_whitespace().next()?.parse::<u64>().ok();
        if let Some(rest) =
            [&b"Anonymous:"[..], b"Swap:", b"Private_Hugetlb:"].iter().find_map(|key| line.strip_prefix(*key))
        {
            area.private_bytes += number(rest).unwrap_or(0) << 10;
        } else if let Some(rest) = line.strip_prefix(b"Shared_") {
            area.common_bytes += rest.splitn(2, |byte| *byte == b':').nth(1).and_then(number).unwrap_or(0) << 10;
        } else if let Some(rest) = line.strip_prefix(b"ProtectionKey:") {
            area.key = number(rest).unwrap_or(0) as u8;
        } else if let Some(rest) = line.strip_prefix(b"VmFlags:") {
            area.flags = String::from_utf8_lossy(rest).into_owned();
        }
    }
    areas.retain(|area| !area.named("[vsyscall]"));
    Ok(areas)
}

/// A process's memory, read and written whatever its protection.
pub struct Memory(pub fs::File);

impl Memory {
    pub fn open(task: Pid) -> Result<Self> {
        let file = fs::File::options().read(true).write(true).open(path(task, "mem"));
        Ok(Self(file.with_context(|| format!("cannot open the memory of pid {task}"))?))
    }

    pub fn bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.fill(address, &mut bytes)?;
        Ok(bytes)
    }

    pub fn get<T: zerocopy::FromBytes + zerocopy::IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.fill(address, value.as_mut_bytes())?;
        Ok(value)
    }

    fn fill(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let read = std::os::unix::fs::FileExt::read_exact_at(&self.0, bytes, address);
        read.with_context(|| format!("cannot read memory at {address:#x}"))
    }

    pub fn put<T: zerocopy::IntoBytes + zerocopy::Immutable + ?Sized>(&self, address: u64, value: &T) -> Result<()> {
        let written = std::os::unix::fs::FileExt::write_all_at(&self.0, value.as_bytes(), address);
        written.with_context(|| format!("cannot write memory at {address:#x}"))
    }
}

/// A value of the auxiliary vector.
pub fn auxiliary(vector: &[u8], key: u64) -> Option<u64> {
    let words: Vec<u64> = vector.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
    words.as_chunks().0.iter().find(|[own, _]| *own == key).map(|[_, value]| *value)
}

/// The directories of this process's memory cgroups, each with whether it is of the second version.
pub fn memory_groups() -> Vec<(PathBuf, bool)> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let place = |line: &str| match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => Some((std::path::Path::new("/sys/fs/cgroup").join(group), true)),
        (controllers, group) => controllers
            .split(',')
            .any(|controller| controller == "memory")
            .then(|| (std::path::Path::new("/sys/fs/cgroup/memory").join(group), false)),
    };
    groups.lines().filter_map(place).collect()
}

/// Differs between nodes, and between boots of one node.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// The id of a task in its own PID namespace.
pub fn inner_id(task: Pid) -> Result<i32> {
    Fields::read(task, "status")?.number("NSpid")
}
