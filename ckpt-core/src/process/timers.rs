//! Interval timers and POSIX timers, with the time that they had left.

use crate::call;
use crate::capture::Capture;
use crate::freeze::Parked;
use crate::proc::Fields;
use crate::remote::{Call, Remote, Reply, Seat, data, room};
use crate::types::TaskId;
use anyhow::{Context, Result, ensure};
use libc::*;
use minicbor::{Decode, Encode};
use nix::unistd::Pid;

const INTERVAL_TIMERS: [i32; 3] = [ITIMER_REAL, ITIMER_VIRTUAL, ITIMER_PROF];
/// A timer is given at least this long, so that it cannot fire before its thread is back in the call that it interrupts.
const LEAST_MICROSECONDS: u64 = 20_000;

/// The period and the time left, each in seconds and either micro- or nanoseconds.
type Setting = [u64; 4];

#[derive(Debug, Encode, Decode)]
pub struct Timers {
    #[n(0)]
    interval: Vec<Setting>,
    /// In the order of their ids.
    #[n(1)]
    posix: Vec<Timer>,
}

#[derive(Debug, Encode, Decode)]
struct Timer {
    #[n(0)]
    id: i32,
    /// For a CPU clock, this is the id that its task uses for its own.
    #[n(1)]
    clock: i32,
    #[n(2)]
    clock_task: Option<TaskId>,
    #[n(3)]
    signal: i32,
    #[n(4)]
    value: u64,
    #[n(5)]
    notify: i32,
    #[n(6)]
    thread: Option<TaskId>,
    #[n(7)]
    setting: Setting,
}

impl Timer {
    fn parse(entry: [&str; 4], capture: &Capture) -> Option<Self> {
        let [id, signal, notify, clock] = entry;
        let ((signal, value), (how, target), clock) =
            (signal.split_once('/')?, notify.split_once('/')?, clock.parse::<i32>().ok()?);
        // A timer whose thread has ended tells nobody.
        let thread =
            target.strip_prefix("tid.").map(|tid| capture.tasks.get(&Pid::from_raw(tid.parse().ok()?)).copied());
        let notify = match thread {
            Some(Some(_)) => SIGEV_THREAD_ID,
            None if how != "none" => SIGEV_SIGNAL,
            _ => SIGEV_NONE,
        };
        let of_task = clock < 0 && clock & 3 != 3;
        Some(Self {
            id: id.parse().ok()?,
            clock: if of_task { clock | !7 } else { clock },
            clock_task: Some(!(clock >> 3)).filter(|task| of_task && *task != 0).map(|task| capture.job.known(task)),
            signal: signal.parse().ok()?,
            value: u64::from_str_radix(value, 16).ok()?,
            notify,
            thread: thread.flatten(),
            setting: [0; 4],
        })
    }
}

impl Timers {
    pub fn capture(parked: &Parked, capture: &Capture) -> Result<Self> {
        let list = Fields::read(parked.pid, "timers")?;
        let entries = list.all("ID").zip(list.all("signal")).zip(list.all("notify").zip(list.all("ClockID")));
        let posix = entries.map(|((id, signal), (notify, clock))| Timer::parse([id, signal, notify, clock], capture));
        let mut timers =
            Self { interval: Vec::new(), posix: posix.collect::<Option<_>>().context("cannot understand its timers")? };
        timers.posix.sort_by_key(|timer| timer.id);
        timers.interval = timers.settings(&parked.remote)?;
        for (timer, setting) in timers.posix.iter_mut().zip(timers.interval.split_off(INTERVAL_TIMERS.len())) {
            timer.setting = setting;
        }
        Ok(timers)
    }

    fn settings(&self, remote: &Remote) -> Result<Vec<Setting>> {
        let interval = INTERVAL_TIMERS.map(|kind| call!(SYS_getitimer, kind, room(32)));
        let posix = self.posix.iter().map(|timer| call!(SYS_timer_gettime, timer.id, room(32)));
        Ok(remote.run(interval.into_iter().chain(posix))?.iter().map(Reply::get).collect())
    }

    /// Whether a timer that fires only once has done so since the capture.
    pub fn one_has_fired(&self, remote: &Remote) -> Result<bool> {
        let once = |setting: &Setting| setting[..2] == [0, 0] && setting[2..] != [0, 0];
        let saved = || self.interval.iter().chain(self.posix.iter().map(|timer| &timer.setting));
        Ok(saved().any(once) && saved().zip(self.settings(remote)?).any(|(saved, now)| once(saved) && !once(&now)))
    }

    /// Makes the POSIX timers. The kernel numbers them in order, so the ids in between are used up.
    pub fn create(
        &self,
        remote: &Remote,
        seat_of: impl Fn(TaskId) -> Option<Seat>,
        inner: impl Fn(TaskId) -> i32,
    ) -> Result<()> {
        let mut next = 0;
        for timer in &self.posix {
            let idle = [0, u64::from(SIGEV_NONE as u32) << 32, 0, 0, 0, 0, 0, 0];
            let skips = (next..timer.id).flat_map(|id| {
                [call!(SYS_timer_create, CLOCK_MONOTONIC, data(&idle), room(4)), call!(SYS_timer_delete, id)]
            });
            remote.run(skips)?;
            let event = [
                timer.value,
                u64::from(timer.signal as u32) | (timer.notify as u64) << 32,
                timer.thread.map_or(0, &inner) as u64,
                0,
                0,
                0,
                0,
                0,
            ];
            let clock = timer.clock_task.map_or(timer.clock, |task| !inner(task) << 3 | timer.clock & 7);
            let create = call!(SYS_timer_create, clock, data(&event), room(4));
            // The kernel does not say whose clock a thread's own was. It is most likely the thread that is told.
            let made = remote.one(match timer.thread.and_then(&seat_of) {
                Some(seat) => create.on(seat),
                None => create,
            })?;
            ensure!(made.get::<i32>() == timer.id, "timer {} cannot have its id again", timer.id);
            next = timer.id + 1;
        }
        Ok(())
    }

    /// A periodic timer whose signal is pending shows no time left, unless it is on a CPU clock. One of those that shows
    /// none has been stopped, and may still show its period.
    pub fn start_calls(&self) -> Vec<Call> {
        let armed = |setting: &Setting, least: u64, counts_cpu: bool| {
            let [period @ .., seconds, fraction] = *setting;
            let [seconds, fraction] =
                if [seconds, fraction] == [0, 0] && !counts_cpu { period } else { [seconds, fraction] };
            ([seconds, fraction] != [0, 0]).then(|| {
                data(&[period[0], period[1], seconds, if seconds == 0 { fraction.max(least) } else { fraction }])
            })
        };
        let interval = INTERVAL_TIMERS.into_iter().zip(&self.interval);
        let interval = interval.filter_map(|(kind, setting)| {
            Some(call!(SYS_setitimer, kind, armed(setting, LEAST_MICROSECONDS, kind != ITIMER_REAL)?, 0))
        });
        let posix = self.posix.iter().filter_map(|timer| {
            let counts_cpu = matches!(timer.clock, ..0 | CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID);
            Some(call!(
                SYS_timer_settime,
                timer.id,
                0,
                armed(&timer.setting, LEAST_MICROSECONDS * 1000, counts_cpu)?,
                0
            ))
        });
        interval.chain(posix).collect()
    }
}
