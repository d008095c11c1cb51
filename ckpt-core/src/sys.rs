//! System calls that `nix` does not wrap, behind safe functions.

use nix::errno::Errno;
use nix::sys::socket::SockFlag;
use nix::unistd::Pid;
use std::cmp::Ordering;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const KCMP_FILE: i32 = 0;
pub const KCMP_VM: i32 = 1;
pub const KCMP_FILES: i32 = 2;
pub const KCMP_FS: i32 = 3;
pub const KCMP_SYSVSEM: i32 = 6;
const KCMP_EPOLL_TFD: i32 = 7;
const SIOCATMARK: u64 = 0x8905;

fn kcmp(tasks: [Pid; 2], kind: i32, indexes: [u64; 2]) -> nix::Result<Ordering> {
    // SAFETY: the kernel only reads, and checks any pointer.
    let order =
        unsafe { libc::syscall(libc::SYS_kcmp, tasks[0].as_raw(), tasks[1].as_raw(), kind, indexes[0], indexes[1]) };
    Ok([Ordering::Equal, Ordering::Less, Ordering::Greater][Errno::result(order)?.min(2) as usize])
}

/// Whether two tasks are known to differ in the given resource.
pub fn differ(tasks: [Pid; 2], kind: i32) -> Option<bool> {
    kcmp(tasks, kind, [0; 2]).ok().map(Ordering::is_ne)
}

/// Orders our own descriptors by the open file description behind them.
pub fn compare_descriptions(one: impl AsFd, other: impl AsFd) -> nix::Result<Ordering> {
    kcmp([Pid::this(); 2], KCMP_FILE, [one.as_fd().as_raw_fd() as u64, other.as_fd().as_raw_fd() as u64])
}

/// Whether `file` is the `nth` thing that `epoll` watches under the descriptor number `number`.
pub fn is_epoll_target(file: impl AsFd, epoll: impl AsFd, number: RawFd, nth: u32) -> bool {
    let slot = [epoll.as_fd().as_raw_fd() as u32, number as u32, nth];
    kcmp([Pid::this(); 2], KCMP_EPOLL_TFD, [file.as_fd().as_raw_fd() as u64, slot.as_ptr() as u64])
        == Ok(Ordering::Equal)
}

/// An `ioctl` that reads or writes one value.
///
/// # Safety
/// `T` is what the request takes, and any pointer in it is valid.
pub unsafe fn ioctl<T>(fd: impl AsFd, request: u64, mut value: T) -> nix::Result<(i32, T)> {
    // SAFETY: the caller's promise.
    Errno::result(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, &raw mut value) }).map(|result| (result, value))
}

/// Requests that take one integer.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum IntegerRequest {
    Unread = libc::FIONREAD,
    Unsent = libc::TIOCOUTQ,
    AtUrgentByte = SIOCATMARK,
    PtyNumber = libc::TIOCGPTN,
    PtyLock = libc::TIOCSPTLCK,
    PtyPacketMode = libc::TIOCGPKT,
    SetPtyPacketMode = libc::TIOCPKT,
}

pub fn request(fd: impl AsFd, request: IntegerRequest, value: i32) -> nix::Result<i32> {
    // SAFETY: each of these requests takes an integer.
    Ok(unsafe { ioctl(fd, request as u64, value) }?.1)
}

/// Takes charge of what a call that makes a descriptor has returned.
///
/// # Safety
/// `result` is such a call's.
pub unsafe fn adopt(result: impl Into<i64>) -> nix::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    Errno::result(result.into()).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

pub fn socket(family: i32, kind: i32, protocol: i32) -> nix::Result<OwnedFd> {
    // SAFETY: it makes a descriptor.
    unsafe { adopt(libc::socket(family, kind | libc::SOCK_CLOEXEC, protocol)) }
}

/// Makes an IP socket unconnected again. A TCP connection is reset.
pub fn disconnect(socket: impl AsFd) -> nix::Result<()> {
    let none = libc::sockaddr { sa_family: libc::AF_UNSPEC as u16, sa_data: [0; 14] };
    // SAFETY: the address is that long.
    Errno::result(unsafe { libc::connect(socket.as_fd().as_raw_fd(), &none, size_of_val(&none) as u32) }).map(drop)
}

pub fn pidfd(process: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: it makes a descriptor.
    unsafe { adopt(libc::syscall(libc::SYS_pidfd_open, process.as_raw(), 0)) }
}

/// Helps a process that has been killed to give back its memory, which alone takes it 80 ms a GiB. From Linux 5.15.
pub fn free_memory(process: Pid) -> nix::Result<()> {
    // SAFETY: it takes no address, and does nothing to a process that is not dying.
    Errno::result(unsafe { libc::syscall(libc::SYS_process_mrelease, pidfd(process)?.as_raw_fd(), 0) }).map(drop)
}

pub fn option_bytes(socket: impl AsFd, level: i32, name: i32, room: usize) -> nix::Result<Vec<u8>> {
    let (mut value, mut length) = (vec![0u8; room], room as u32);
    // SAFETY: there is room for `length` bytes.
    Errno::result(unsafe {
        libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length)
    })?;
    value.truncate(length as usize);
    Ok(value)
}

pub fn option<T: FromBytes>(socket: impl AsFd, level: i32, name: i32) -> nix::Result<T> {
    T::read_from_bytes(&option_bytes(socket, level, name, size_of::<T>())?).map_err(|_| Errno::EINVAL)
}

pub fn set_option<T: IntoBytes + Immutable + ?Sized>(
    socket: impl AsFd,
    level: i32,
    name: i32,
    value: &T,
) -> nix::Result<()> {
    let (fd, bytes) = (socket.as_fd().as_raw_fd(), value.as_bytes());
    // SAFETY: the kernel reads only the bytes given.
    Errno::result(unsafe { libc::setsockopt(fd, level, name, bytes.as_ptr().cast(), bytes.len() as u32) }).map(drop)
}

/// The events that are ready now, or within `patience`, among `wanted` and those that are always reported.
pub fn ready(fd: impl AsFd, wanted: i16, patience: Duration) -> i16 {
    let mut entry = libc::pollfd { fd: fd.as_fd().as_raw_fd(), events: wanted, revents: 0 };
    let patience = nix::sys::time::TimeSpec::from(patience);
    // SAFETY: there is one entry.
    unsafe { libc::ppoll(&mut entry, 1, patience.as_ref(), std::ptr::null()) };
    entry.revents
}

/// Sends a thread a signal that carries a value.
pub fn queue_signal(process: Pid, thread: Pid, signal: i32, value: u64) -> nix::Result<()> {
    let mut info = [0u64; 16];
    (info[0], info[1], info[3]) = (signal as u64, u64::from(libc::SI_QUEUE as u32), value);
    // SAFETY: the array is as long as a `siginfo_t`.
    let sent = unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, process.as_raw(), thread.as_raw(), signal, &info) };
    Errno::result(sent).map(drop)
}

pub fn nanoseconds(clock: libc::clockid_t) -> u64 {
    let time = nix::time::clock_gettime(nix::time::ClockId::from_raw(clock));
    time.map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

pub fn accept(listener: impl AsFd) -> nix::Result<OwnedFd> {
    let accepted = nix::sys::socket::accept4(listener.as_fd().as_raw_fd(), SockFlag::SOCK_CLOEXEC)?;
    // SAFETY: it has just been accepted.
    unsafe { adopt(accepted) }
}

/// Receives a message, and any descriptors that come with it.
pub fn receive(socket: impl AsFd, data: &mut [u8], flags: i32) -> nix::Result<(usize, Vec<OwnedFd>)> {
    use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
    let mut control = nix::cmsg_space!([RawFd; 253], libc::ucred, libc::timespec);
    let (flags, mut parts) =
        (MsgFlags::from_bits_retain(flags | libc::MSG_CMSG_CLOEXEC), [std::io::IoSliceMut::new(data)]);
    let message = recvmsg::<()>(socket.as_fd().as_raw_fd(), &mut parts, Some(&mut control), flags)?;
    let mut descriptors = Vec::new();
    for control in message.cmsgs().map_err(|_| Errno::EMFILE)? {
        if let ControlMessageOwned::ScmRights(fds) = control {
            // SAFETY: the kernel has just installed them.
            descriptors.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((message.bytes, descriptors))
}

pub fn send(socket: impl AsFd, data: &[u8], descriptors: &[RawFd], flags: i32) -> nix::Result<usize> {
    use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
    let rights = [ControlMessage::ScmRights(descriptors)];
    let (control, flags) =
        (&rights[..descriptors.len().min(1)], MsgFlags::from_bits_retain(flags | libc::MSG_NOSIGNAL));
    sendmsg::<()>(socket.as_fd().as_raw_fd(), &[std::io::IoSlice::new(data)], control, flags, None)
}

/// Ends a fork without running anything that belongs to its parent.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: it does not return.
    unsafe { libc::_exit(status) }
}
