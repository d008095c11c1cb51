//! Pseudo-terminals that the job has made, and other terminals that it has opened.

use super::{DescriptionId, Held, Made, Resource, Table};
use crate::call;
use crate::capture::Capture;
use crate::files::open_own;
use crate::proc::{self, Fields};
use crate::remote::{data, string};
use crate::restore::Restore;
use crate::sys::{self, IntegerRequest};
use crate::types::{Bytes, TaskId, busy};
use anyhow::{Context, Result, ensure};
use libc::*;
use minicbor::{Decode, Encode};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;
use zerocopy::IntoBytes;

const MULTIPLEXER: dev_t = makedev(5, 2);
const CONTROLLING: dev_t = makedev(5, 0);
const SLAVE_MAJOR: u32 = 136;
/// What a terminal's reader is shown at once. The rest waits, as it was written, in the kernel's buffers.
const SHOWN_BYTES: usize = 4095;
/// Writes of this size fill those buffers without gaps, so that anything fits again which had left room in them.
const PIECE_BYTES: usize = 256;
/// With more than this in finished lines, the next line may not have been echoed yet.
const ECHOED_BYTES: i32 = 3072;

/// The kernel's `termios`: the input, output, control and local modes, then the control characters.
type Modes = [u32; 9];
/// The offset of the control characters, in bytes.
const CHARACTERS: usize = 17;

#[derive(Debug, Encode, Decode)]
pub enum Terminal {
    #[n(0)]
    Pair(#[n(0)] Pair),
    /// After a restart it is the restart's own terminal, if that has one.
    #[n(1)]
    Outside(#[n(0)] DescriptionId),
}

#[derive(Debug, Encode, Decode)]
pub struct Pair {
    #[n(0)]
    master: DescriptionId,
    #[n(1)]
    slaves: Vec<DescriptionId>,
    #[n(2)]
    modes: Modes,
    #[n(3)]
    window: [u16; 4],
    #[n(4)]
    packet_mode: bool,
    /// What the master has yet to read, and what the slave has.
    #[n(5)]
    unread: [Bytes; 2],
    /// The session that it controls, and that session's foreground group.
    #[n(6)]
    controls: Option<(TaskId, TaskId)>,
    /// Whether a slave has been opened and all have been closed.
    #[n(7)]
    hung_up: bool,
}

fn set_modes(master: impl AsFd, modes: Modes) -> nix::Result<()> {
    // SAFETY: the request takes the kernel's `termios`.
    unsafe { sys::ioctl(master, TCSETS, modes) }.map(drop)
}

fn open_slave(master: impl AsFd, flags: i32) -> nix::Result<OwnedFd> {
    // SAFETY: the request takes flags, and makes a descriptor.
    unsafe {
        sys::adopt(ioctl(
            master.as_fd().as_raw_fd(),
            TIOCGPTPEER,
            flags & (O_ACCMODE | O_NONBLOCK) | O_NOCTTY | O_CLOEXEC,
        ))
    }
}

/// Polling also makes the kernel pass on what has been written at the other end.
fn has_data(end: impl AsFd) -> bool {
    sys::ready(&end, POLLIN, Duration::ZERO) & POLLIN != 0
        && sys::request(&end, IntegerRequest::Unread, 0).is_ok_and(|bytes| bytes > 0)
}

fn drain(end: impl AsFd) -> Bytes {
    let (mut all, mut buffer) = (Vec::new(), [0; 4096]);
    while let Some(length) = has_data(&end).then(|| nix::unistd::read(&end, &mut buffer).ok()).flatten() {
        all.extend(&buffer[..length]);
    }
    all.into()
}

fn has_room(end: impl AsFd) -> bool {
    sys::ready(end, POLLOUT, Duration::ZERO) & POLLOUT != 0
}

fn put_back(end: &OwnedFd, data: &[u8]) -> bool {
    data.chunks(if data.len() > SHOWN_BYTES { PIECE_BYTES } else { SHOWN_BYTES }).all(|mut rest| {
        // The kernel makes room by itself, as it passes data on to the reader's side.
        for _ in 0..1000 {
            rest = &rest[nix::unistd::write(end, rest).unwrap_or(0)..];
            if rest.is_empty() {
                return true;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        false
    })
}

/// Takes the finished lines of a terminal in canonical mode. An end of file is no byte to a reader, so it is written
/// out as the character that made it.
fn drain_lines(slave: &OwnedFd, modes: &Modes) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), [0; 4096]);
    let [end_of_file, end_of_line] =
        [VEOF, VEOL].map(|index| Some(modes.as_bytes()[CHARACTERS + index]).filter(|character| *character != 0));
    while modes[3] & (ICANON | EXTPROC) == ICANON && sys::ready(slave, POLLIN, Duration::ZERO) == POLLIN {
        let Ok(length) = nix::unistd::read(slave, &mut buffer) else { break };
        let is_whole = buffer[..length].last().is_some_and(|last| *last == b'\n' || Some(*last) == end_of_line);
        all.extend(buffer[..length].iter().copied().chain(end_of_file.filter(|_| !is_whole)));
    }
    all
}

impl Pair {
    /// The number of the pseudo-terminal whose slave this is.
    fn slave_number(held: &Held) -> Option<i32> {
        // SAFETY: the request gives a device number.
        let (_, device) =
            unsafe { sys::ioctl(&held.fd, TIOCGDEV, 0u32) }.ok().filter(|_| held.file.rdev() != MULTIPLEXER)?;
        (major(device.into()) == SLAVE_MAJOR).then_some(minor(device.into()) as i32)
    }

    /// The data can only be read by taking it, so it is put back.
    fn capture(master: &Held, slaves: &[&Held], capture: &Capture) -> Result<Self> {
        let fd = &master.fd;
        // SAFETY: each request gives what it is given room for.
        let (modes, window, session, group) = unsafe {
            let id = |request| sys::ioctl(fd, request, 0i32).ok().map(|(_, id)| nix::unistd::Pid::from_raw(id));
            (
                sys::ioctl(fd, TCGETS, Modes::default())?.1,
                sys::ioctl(fd, TIOCGWINSZ, [0; 4])?.1,
                id(TIOCGSID),
                id(TIOCGPGRP),
            )
        };
        let in_group =
            |task: &&nix::unistd::Pid| proc::stat(**task).is_ok_and(|stat| Some(stat.pgrp) == group.map(Into::into));
        let member = session.and_then(|_| capture.tasks.keys().find(in_group));
        let foreground = member
            .and_then(|task| Fields::read(*task, "status").ok()?.number("NSpgid").ok())
            .map(|inner| capture.job.known(inner));
        let controls = session
            .and_then(|session| capture.tasks.get(&session))
            .map(|session| (*session, foreground.unwrap_or(*session)));
        let mut pair = Self {
            master: master.id,
            slaves: slaves.iter().map(|slave| slave.id).collect(),
            modes,
            window,
            packet_mode: sys::request(fd, IntegerRequest::PtyPacketMode, 0)? != 0,
            unread: Default::default(),
            controls,
            hung_up: sys::ready(fd, 0, Duration::ZERO) & POLLHUP != 0,
        };
        if !slaves.is_empty() || has_data(fd) {
            let slave = open_slave(fd, O_RDWR | O_NONBLOCK)?;
            if has_data(fd) && !has_room(&slave) || has_data(&slave) && !has_room(fd) {
                busy!("it is full or suspended, so its unread data could not be put back");
            }
            if modes[3] & ECHO != 0 && sys::request(&slave, IntegerRequest::Unread, 0)? > ECHOED_BYTES {
                busy!("it has so much unread input that some would be echoed twice");
            }
            sys::request(fd, IntegerRequest::SetPtyPacketMode, 0)?;
            let lines = drain_lines(&slave, &modes);
            // Outside canonical mode a line that is not finished can be read too.
            has_data(&slave);
            set_modes(
                fd,
                [[modes[0], modes[1], modes[2], modes[3] & !ICANON].as_slice(), &[0; 5]]
                    .concat()
                    .try_into()
                    .unwrap_or(modes),
            )?;
            pair.unread = [drain(fd), [lines, drain(&slave).0].concat().into()];
            pair.refill(fd, &slave)?;
        }
        Ok(pair)
    }

    /// The data has been through the terminal's conversions and echo once already.
    fn refill(&self, master: &OwnedFd, slave: &OwnedFd) -> Result<()> {
        let mut untouched = self.modes;
        (untouched[0], untouched[1], untouched[3]) = (0, 0, self.modes[3] & ICANON);
        for editing in [VERASE, VKILL] {
            untouched.as_mut_bytes()[CHARACTERS + editing] = 0;
        }
        set_modes(master, untouched)?;
        let written = [(slave, &self.unread[0]), (master, &self.unread[1])].map(|(end, data)| put_back(end, data));
        has_data(slave);
        set_modes(master, self.modes)?;
        sys::request(master, IntegerRequest::SetPtyPacketMode, self.packet_mode.into())?;
        ensure!(written == [true; 2], "a terminal's unread data does not fit in it");
        Ok(())
    }

    fn open(&self, restore: &Restore) -> Result<Made> {
        let master: OwnedFd = open_own("/dev/ptmx".as_ref(), O_RDWR | O_NOCTTY | O_NONBLOCK)
            .context("cannot make a pseudo-terminal")?
            .into();
        sys::request(&master, IntegerRequest::PtyLock, 0)?;
        // SAFETY: the request takes a window size.
        unsafe { sys::ioctl(&master, TIOCSWINSZ, self.window) }?;
        set_modes(&master, self.modes)?;
        let slaves =
            self.slaves.iter().map(|id| Ok((*id, open_slave(&master, restore.image.description(*id)?.flags)?)));
        let mut made = slaves.collect::<Result<Made>>()?;
        if !made.is_empty() || self.hung_up {
            self.refill(&master, &open_slave(&master, O_RDWR | O_NONBLOCK)?)?;
        }
        made.push((self.master, master));
        Ok(made)
    }
}

impl Resource for Terminal {
    fn claims(held: &Held) -> bool {
        let device = held.file.rdev();
        held.file.file_type().is_char_device()
            && ([MULTIPLEXER, CONTROLLING].contains(&device) || major(device) == SLAVE_MAJOR)
    }

    fn capture(held: &[&Held], _: &Table, capture: &mut Capture) -> Result<Vec<Self>> {
        let (masters, mut others): (Vec<&Held>, Vec<&Held>) =
            held.iter().partition(|held| held.file.rdev() == MULTIPLEXER);
        let mut terminals = Vec::new();
        for master in masters {
            let number = sys::request(&master.fd, IntegerRequest::PtyNumber, 0)?;
            let slaves: Vec<&Held> = others.extract_if(.., |held| Pair::slave_number(held) == Some(number)).collect();
            terminals.push(Self::Pair(
                Pair::capture(master, &slaves, capture).with_context(|| format!("{master} (a pseudo-terminal)"))?,
            ));
        }
        Ok(terminals.into_iter().chain(others.iter().map(|held| Self::Outside(held.id))).collect())
    }

    fn open(&self, restore: &mut Restore) -> Result<Made> {
        match self {
            Self::Pair(pair) => pair.open(restore),
            Self::Outside(id) => {
                let flags = restore.image.description(*id)?.flags;
                let open = |path: &str| open_own(path.as_ref(), flags & O_ACCMODE);
                Ok(vec![(*id, open("/dev/tty").or_else(|_| open("/dev/null"))?.into())])
            }
        }
    }

    fn attach(&self, restore: &Restore) -> Result<()> {
        let Self::Pair(Pair { master, controls: Some((session, group)), .. }) = self else { return Ok(()) };
        let (leader, number) =
            (restore.remote(*session)?, sys::request(restore.description(*master)?, IntegerRequest::PtyNumber, 0)?);
        let slave = leader.one(call!(SYS_open, string(format!("/dev/pts/{number}")), O_RDWR | O_NOCTTY))?.result;
        let foreground = call!(SYS_ioctl, slave, TIOCSPGRP, data(&restore.inner(*group)));
        leader.run([call!(SYS_ioctl, slave, TIOCSCTTY, 0), foreground, call!(SYS_close, slave)]).map(drop)
    }
}
