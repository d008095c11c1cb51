//! timerfd: a timer, with the time that it had left and the ticks that have not been read.

use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::proc::Fields;
use crate::restore::Restore;
use crate::sys;
use anyhow::{Context, Result};
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use nix::unistd::Pid;
use std::os::fd::AsRawFd;
use std::time::Duration;

const TFD_IOC_SET_TICKS: u64 = 0x4008_5400;

#[derive(Debug, Encode, Decode)]
pub struct TimerFd {
    #[n(0)]
    id: DescriptionId,
    #[n(1)]
    clock: i32,
    /// With `TFD_TIMER_ABSTIME`, which is kept only for the real-time clock, `next` is a date.
    #[n(2)]
    flags: i32,
    #[n(3)]
    next: Duration,
    #[n(4)]
    period: Duration,
    #[n(5)]
    ticks: u64,
}

impl Resource for TimerFd {
    fn claims(held: &Held) -> bool {
        held.is_anonymous("timerfd")
    }

    fn capture(held: &[&Held], _: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        each(held, |held| {
            let mut setting = [0i64; 4];
            // SAFETY: there is room for an `itimerspec`. Asking makes the kernel count a periodic timer's ticks.
            Errno::result(unsafe { libc::timerfd_gettime(held.fd.as_raw_fd(), setting.as_mut_ptr().cast()) })?;
            let info = Fields::of_descriptor(Pid::this(), held.fd.as_raw_fd())?;
            let time = |key| {
                let (seconds, nanoseconds) = info.get(key)?.trim_matches(['(', ')']).split_once(", ")?;
                Some(Duration::new(seconds.parse().ok()?, nanoseconds.parse().ok()?))
            };
            let (mut next, period) = time("it_value").zip(time("it_interval")).context("cannot understand it")?;
            let (clock, mut flags) = (info.number("clockid")?, info.radix("settime flags", 8)? as i32);
            if next.is_zero() && setting[2..] != [0, 0] {
                next = period;
            }
            if clock == libc::CLOCK_REALTIME && flags & libc::TFD_TIMER_ABSTIME != 0 && !next.is_zero() {
                next += Duration::from_nanos(sys::nanoseconds(clock));
            } else {
                flags = 0;
            }
            Ok(Self { id: held.id, clock, flags, next, period, ticks: info.number("ticks")? })
        })
    }

    fn open(&self, _: &mut Restore) -> Result<Made> {
        // SAFETY: it makes a descriptor.
        Ok(vec![(self.id, unsafe { sys::adopt(libc::timerfd_create(self.clock, libc::TFD_CLOEXEC)) }?)])
    }

    fn attach(&self, restore: &Restore) -> Result<()> {
        let timer = restore.description(self.id)?;
        let [it_interval, it_value] = [self.period, self.next].map(|time| *TimeSpec::from(time).as_ref());
        // SAFETY: the setting is an `itimerspec`, and the request takes a count.
        unsafe {
            Errno::result(libc::timerfd_settime(
                timer.as_raw_fd(),
                self.flags,
                &libc::itimerspec { it_interval, it_value },
                std::ptr::null_mut(),
            ))?;
            if self.ticks > 0 {
                sys::ioctl(timer, TFD_IOC_SET_TICKS, self.ticks)?;
            }
        }
        Ok(())
    }
}
