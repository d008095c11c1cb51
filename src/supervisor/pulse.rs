//! Tells whether the processes under one keeper get anywhere.
//!
//! They do if they finish MPI calls, read or write, start or end, or compute. A process that waits inside MPI polls, so
//! its processor time and its small reads and writes do not count.

use super::Watch;
use crate::job::owner::node;
use ckpt_core::lock;
use ckpt_core::proc::{self, Fields, Memory, Stat};
use ckpt_policy::recovery::{Failure, Symptom};
use minicbor::{Decode, Encode};
use nix::unistd::Pid;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A process waits in MPI if so many of so many looks find it there.
const INSIDE: [usize; 2] = [8, 32];
const LOOK: Duration = Duration::from_micros(150);
/// Polling with pauses takes less than this share of a core, and polling in MPI moves fewer bytes a second.
const COMPUTING: f64 = 0.03;
const CHATTER: f64 = 1e6;
/// The weight of a process that a signal has stopped, as a suspect.
const STOPPED: u8 = 4;
const TICKS: f64 = 100.0;

#[derive(Clone, Copy, Default)]
struct Counts {
    bytes: u64,
    calls: u64,
}

pub struct Sample {
    taken: Instant,
    processes: HashMap<Pid, Counts>,
    /// Of each process, and of each thread of one that uses MPI.
    ticks: HashMap<(Pid, Option<Pid>), u64>,
}

#[derive(Default, Encode, Decode)]
pub struct Pulse {
    #[n(0)]
    pub is_moving: bool,
    /// Whether something may be spinning on a frozen process, as much as computing.
    #[n(1)]
    pub is_computing: bool,
    /// The likeliest reason for a hang, with how likely it is.
    #[n(2)]
    pub suspect: Option<(u8, Failure)>,
}

impl Pulse {
    pub fn merge(&mut self, other: Self) {
        self.is_moving |= other.is_moving;
        self.is_computing |= other.is_computing;
        self.suspect = [other.suspect, self.suspect.take()]
            .into_iter()
            .flatten()
            .max_by_key(|(weight, failure)| (*weight, Reverse(failure.rank)));
    }

    /// A rank may compute for as long as it likes, but not while another stands still under a signal.
    pub fn has_progress(&self) -> bool {
        self.is_moving || self.is_computing && !self.has_stopped_process()
    }

    pub fn has_stopped_process(&self) -> bool {
        self.suspect.as_ref().is_some_and(|(weight, _)| *weight == STOPPED)
    }
}

/// How many MPI calls a process has finished, and how many of its threads wait in one. The shim's words are at this address.
fn look_into(process: Pid, address: u64) -> Option<(u64, usize)> {
    let memory = Memory::open(process).ok()?;
    let look = |_| (std::thread::sleep(LOOK), memory.get::<[u64; 3]>(address).ok()).1;
    let looks: Vec<[u64; 3]> = (0..INSIDE[1]).map(look).collect::<Option<_>>()?;
    let mut inside: Vec<_> =
        looks.iter().map(|[owner, blocked, _]| usize::from(*owner != 0).saturating_add(*blocked as usize)).collect();
    inside.sort_by_key(|count| Reverse(*count));
    Some((looks.last()?[2], inside[INSIDE[0] - 1]))
}

impl Watch {
    /// Since the last time.
    pub fn pulse(&self) -> Pulse {
        let (libraries, earlier) = (self.hub.libraries(), lock(&self.sample).take());
        let seconds = earlier.as_ref().map_or(0.0, |earlier| earlier.taken.elapsed().as_secs_f64());
        let (mut pulse, mut sample) =
            (Pulse::default(), Sample { taken: Instant::now(), processes: HashMap::new(), ticks: HashMap::new() });
        for (process, stat) in proc::descendants(self.job.keeper)
            .into_iter()
            .filter_map(|process| Some((process, proc::stat(process).ok()?)))
        {
            let library = libraries
                .iter()
                .find(|(other, _)| *other == process)
                .and_then(|(_, address)| look_into(process, *address));
            let (calls, waiting) = library.unwrap_or_default();
            let is_inside = waiting > 0;
            let io = Fields::read(process, "io").ok();
            let bytes = ["rchar", "wchar"].into_iter().filter_map(|name| io.as_ref()?.number::<u64>(name).ok()).sum();
            let now = Counts { bytes, calls };
            sample.processes.insert(process, now);
            let then = earlier.as_ref().and_then(|earlier| earlier.processes.get(&process)).copied();
            let has_moved = |then: Counts| {
                calls != then.calls
                    || bytes.saturating_sub(then.bytes) as f64 > if is_inside { CHATTER * seconds } else { 0.0 }
            };
            let mut is_busy = |thread: Option<Pid>, stat: &Stat| {
                let (key, now) = ((process, thread), stat.utime + stat.stime);
                sample.ticks.insert(key, now);
                let then = earlier.as_ref().and_then(|earlier| earlier.ticks.get(&key));
                then.is_some_and(|then| now.saturating_sub(*then) as f64 > 1.0 + COMPUTING * TICKS * seconds)
            };
            let threads = library.iter().flat_map(|_| proc::threads(process));
            let busy = threads
                .filter(|thread| proc::stat_of_thread(*thread).is_ok_and(|stat| is_busy(Some(*thread), &stat)))
                .count();
            let is_computing = is_busy(None, &stat) && (!is_inside || busy > waiting);
            let (weight, symptom, doing) = match stat.state {
                'T' => (STOPPED, Symptom::Frozen, "stopped by a signal"),
                'D' => (3, Symptom::Frozen, "waiting for a disk or a file server"),
                _ if is_inside => (1, Symptom::Hang, "waiting in MPI"),
                _ if library.is_some() => (2, Symptom::Hang, "idle outside MPI"),
                _ => (0, Symptom::Hang, "idle"),
            };
            let failure =
                Failure { place: Some(format!("with {} {doing}", stat.comm)), ..Failure::new(symptom, node()) };
            // Someone has it under a debugger.
            let is_moving = earlier.is_some() && then.is_none_or(has_moved) || stat.state == 't';
            pulse.merge(Pulse { is_moving, is_computing, suspect: Some((weight, failure)) });
        }
        *lock(&self.sample) = Some(sample);
        pulse
    }
}
