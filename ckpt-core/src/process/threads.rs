//! The state of each thread.

use crate::agent::RSEQ_OFFSET;
use crate::arch::RSEQ_SIGNATURE;
use crate::arch::interrupted::Position;
use crate::arch::vector::{TILE_DATA, Vector};
use crate::call;
use crate::capture::Job;
use crate::freeze::{self, Parked};
use crate::remote::{Call, Remote, Reply, Seat, data, room};
use crate::sys;
use crate::types::{Bytes, TaskId, busy};
use anyhow::{Result, ensure};
use ckpt_abi::arch::Base;
use ckpt_abi::mpi::GUEST;
use libc::*;
use minicbor::{Decode, Encode};
use nix::unistd::Pid;

const CAPABILITY_HEADER: [u32; 2] = [0x2008_0522, 0];
const ROBUST_LIST_BYTES: usize = 24;
const IOPRIO_WHO_PROCESS: i32 = 1;

#[derive(Debug, Encode, Decode)]
pub struct Thread {
    #[n(0)]
    pub id: TaskId,
    #[n(1)]
    pub name: Bytes,
    #[n(2)]
    pub position: Position,
    #[n(3)]
    pub vector: Vector,
    /// The FS and GS bases. The first is the thread pointer.
    #[n(4)]
    bases: [u64; 2],
    #[n(5)]
    pub mask: u64,
    /// Signals that wait for this thread, as `siginfo_t`s.
    #[n(6)]
    pub pending: Vec<Bytes>,
    /// A `stack_t`.
    #[n(7)]
    pub signal_stack: [u64; 3],
    /// What the kernel clears and wakes when the thread ends.
    #[n(8)]
    tid_address: u64,
    #[n(9)]
    robust_list: u64,
    /// The address, length and signature of its rseq area.
    #[n(10)]
    rseq: Option<[u64; 3]>,
    #[n(11)]
    cores: Vec<u32>,
    /// Its scheduling policy, priority and nice value.
    #[n(12)]
    scheduling: [i32; 3],
    #[n(13)]
    timer_slack: u64,
    #[n(14)]
    parent_death_signal: i32,
    #[n(15)]
    no_new_privileges: bool,
    /// Its effective, permitted and inheritable sets, as `capget` gives them.
    #[n(16)]
    capabilities: [u32; 6],
    /// The nanoseconds that it has run.
    #[n(17)]
    pub cpu: u64,
    #[n(18)]
    pub holds_robust_mutex: bool,
    /// Its class and level for disk requests. With 0 they follow from its nice value.
    #[cbor(n(19), default)]
    io_priority: i32,
}

pub fn cores_of(task: Pid) -> Result<Vec<u32>> {
    let set = nix::sched::sched_getaffinity(task)?;
    Ok((0..nix::sched::CpuSet::count()).filter(|core| set.is_set(*core) == Ok(true)).map(|core| core as u32).collect())
}

/// Where a thread that was pinned to `own` of the cores `then` runs, now that the job has the cores `now`. The
/// same goes for NUMA nodes.
pub(super) fn map_places(own: &[u32], then: &[u32], now: &[u32]) -> Vec<u32> {
    let places: Vec<usize> = own.iter().filter_map(|core| then.binary_search(core).ok()).collect();
    match places.len() {
        _ if then == now => own.to_vec(),
        count if count == 0 || count == then.len() => now.to_vec(),
        _ => places.into_iter().map(|place| now[place % now.len()]).collect(),
    }
}

const QUESTIONS: usize = 15;

fn questions() -> [Call; QUESTIONS] {
    [
        call!(SYS_prctl, PR_GET_NAME, room(16)),
        call!(SYS_arch_prctl, Base::Fs.getter(), room(8)),
        call!(SYS_arch_prctl, Base::Gs.getter(), room(8)),
        call!(SYS_sigaltstack, 0, room(24)),
        call!(SYS_prctl, PR_GET_TID_ADDRESS, room(8)),
        call!(SYS_get_robust_list, 0, room(8), room(8)),
        call!(SYS_sched_getscheduler, 0),
        call!(SYS_sched_getparam, 0, room(4)),
        call!(SYS_getpriority, PRIO_PROCESS, 0),
        call!(SYS_prctl, PR_GET_TIMERSLACK),
        call!(SYS_prctl, PR_GET_PDEATHSIG, room(4)),
        call!(SYS_prctl, PR_GET_NO_NEW_PRIVS),
        call!(SYS_capget, data(&CAPABILITY_HEADER), room(24)),
        call!(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, room(16)),
        call!(SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0).may_fail(),
    ]
}

impl Thread {
    pub fn capture_all(parked: &Parked, job: &Job) -> Result<Vec<Self>> {
        let remote = &parked.remote;
        let replies =
            remote.run(parked.threads.iter().flat_map(|thread| questions().map(|call| call.on(thread.seat))))?;
        let rseq_offset = remote.memory.get(remote.agent.variable(RSEQ_OFFSET))?;
        let threads = parked.threads.iter().zip(replies.as_chunks().0);
        threads.map(|(thread, replies)| Self::capture(thread, replies, remote, rseq_offset, job)).collect()
    }

    fn capture(
        thread: &freeze::Thread,
        replies: &[Reply; QUESTIONS],
        remote: &Remote,
        rseq_offset: u64,
        job: &Job,
    ) -> Result<Self> {
        let [
            name,
            fs,
            gs,
            signal_stack,
            tid_address,
            robust_list,
            policy,
            priority,
            nice,
            slack,
            death,
            privileges,
            capabilities,
            cpu,
            io_priority,
        ] = replies;
        let own_table = |kind| sys::differ([thread.tid, remote.pid], kind) == Some(true);
        ensure!(
            !own_table(sys::KCMP_FILES) && !own_table(sys::KCMP_FS),
            "thread {} has descriptors or a directory of its own",
            thread.tid
        );
        if thread.vector.uses(TILE_DATA) {
            busy!("thread {} has matrix tiles in use", thread.tid);
        }
        // One that has called an MPI guest keeps a GS base in that.
        let [pointer, gs] =
            thread.bases.unwrap_or([fs.get(), Some(gs.get()).filter(|gs| !GUEST.contains(gs)).unwrap_or(0)]);
        let rseq = match thread.rseq {
            None if rseq_offset != 0 => probe_rseq(remote, thread.seat, pointer.wrapping_add(rseq_offset))?,
            told => told,
        };
        let (robust_list, [seconds, nanoseconds]): (u64, [u64; 2]) = (robust_list.get(), cpu.get());
        let holds_robust_mutex =
            robust_list != 0 && remote.memory.get::<u64>(robust_list).is_ok_and(|first| first != robust_list);
        Ok(Self {
            id: job.known(thread.seat.tid),
            name: name.data.split(|byte| *byte == 0).next().unwrap_or_default().to_vec().into(),
            position: thread.position.clone(),
            vector: thread.vector.clone(),
            bases: [pointer, gs],
            mask: thread.mask,
            pending: Vec::new(),
            signal_stack: signal_stack.get(),
            tid_address: tid_address.get(),
            robust_list,
            rseq: rseq.filter(|[address, ..]| *address != 0),
            cores: cores_of(thread.tid)?,
            scheduling: [policy.result as i32, priority.get(), 20 - nice.result as i32],
            timer_slack: slack.result as u64,
            parent_death_signal: death.get(),
            no_new_privileges: privileges.result != 0,
            capabilities: capabilities.get(),
            cpu: job.history(thread.seat.tid).thread_cpu + seconds * 1_000_000_000 + nanoseconds,
            holds_robust_mutex,
            io_priority: io_priority.ok().unwrap_or(0) as i32,
        })
    }

    /// The calls that the new thread makes. `cores` are those that the job had and those that it has. `allowed` are the
    /// capabilities of whoever restarts it: the thread gives up those that its namespace has lent it.
    pub fn calls(&self, seat: Seat, cores: [&[u32]; 2], allowed: [u32; 6]) -> impl Iterator<Item = Call> {
        let mut affinity = [0u64; 16];
        map_places(&self.cores, cores[0], cores[1])
            .into_iter()
            .for_each(|core| affinity[core as usize / 64 % 16] |= 1 << (core % 64));
        let capabilities: [u32; 6] = std::array::from_fn(|index| self.capabilities[index] & allowed[index]);
        let [policy, priority, nice] = self.scheduling;
        let calls = [
            call!(SYS_prctl, PR_SET_NAME, data([&self.name[..], b"\0"].concat().as_slice())),
            call!(SYS_arch_prctl, Base::Fs.setter(), self.bases[0]),
            call!(SYS_arch_prctl, Base::Gs.setter(), self.bases[1]),
            call!(SYS_set_tid_address, self.tid_address),
            call!(SYS_set_robust_list, self.robust_list, ROBUST_LIST_BYTES),
            call!(SYS_sched_setaffinity, 0, size_of_val(&affinity), data(&affinity)).may_fail(),
            call!(SYS_sched_setscheduler, 0, policy, data(&priority)).may_fail(),
            call!(SYS_setpriority, PRIO_PROCESS, 0, nice).may_fail(),
            call!(SYS_prctl, PR_SET_TIMERSLACK, self.timer_slack),
            call!(SYS_capset, data(&CAPABILITY_HEADER), data(&capabilities)),
            call!(SYS_prctl, PR_SET_PDEATHSIG, self.parent_death_signal),
        ];
        let rseq = self.rseq.map(|[address, length, signature]| call!(SYS_rseq, address, length, 0, signature));
        let privileges = self.no_new_privileges.then(|| call!(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1));
        let disk =
            (self.io_priority != 0).then(|| call!(SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, self.io_priority).may_fail());
        calls.into_iter().chain(rseq).chain(privileges).chain(disk).map(move |call| call.on(seat))
    }

    /// For a first thread that is only there to exit: the kernel must forget its addresses in the restorer's memory.
    pub fn surplus_calls(seat: Seat, allowed: [u32; 6]) -> [Call; 3] {
        let capabilities = call!(SYS_capset, data(&CAPABILITY_HEADER), data(&allowed));
        [call!(SYS_set_tid_address, 0), call!(SYS_set_robust_list, 0, ROBUST_LIST_BYTES), capabilities]
            .map(|call| call.on(seat))
    }
}

/// Whether glibc's area is registered, where ptrace does not tell. Its contents are no guide in a thread that is starting.
/// An attempt to give it up with the wrong signature is denied only if all else is right.
fn probe_rseq(remote: &Remote, seat: Seat, area: u64) -> Result<Option<[u64; 3]>> {
    const AT_RSEQ_FEATURE_SIZE: u64 = 27;
    // SAFETY: it only reads the auxiliary vector.
    let lengths = [32, unsafe { getauxval(AT_RSEQ_FEATURE_SIZE) }];
    let replies = remote.each(lengths.map(|length| {
        call!(SYS_rseq, area, length, crate::arch::RSEQ_UNREGISTER, !RSEQ_SIGNATURE).may_fail().on(seat)
    }))?;
    let length = replies.iter().position(|reply| reply.failed_with(nix::Error::EPERM)).map(|place| lengths[place]);
    // A seccomp filter may deny every try, and glibc has then put a negative core number in the area.
    let is_usable = remote.memory.get::<i32>(area + 4).is_ok_and(|core| core >= 0);
    Ok(length.filter(|_| is_usable).map(|length| [area, length, RSEQ_SIGNATURE.into()]))
}

/// This thread's capabilities, as `capget` gives them.
pub fn own_capabilities() -> [u32; 6] {
    let (mut header, mut sets) = (CAPABILITY_HEADER, [0; 6]);
    // SAFETY: both have the sizes that this version takes.
    unsafe { syscall(SYS_capget, &raw mut header, &raw mut sets) };
    sets
}

/// Gives up all but these.
pub fn set_own_capabilities(sets: [u32; 6]) {
    let mut header = CAPABILITY_HEADER;
    // SAFETY: both have the sizes that this version takes.
    unsafe { syscall(SYS_capset, &raw mut header, &raw const sets) };
}

#[cfg(test)]
mod tests {
    use super::map_places;

    #[test]
    fn pinning_keeps_its_place_among_other_cores() {
        assert_eq!(map_places(&[5], &[4, 5, 6], &[10, 11, 12, 13]), [11]);
        assert_eq!(map_places(&[6], &[4, 5, 6], &[10, 11]), [10]);
        assert_eq!(map_places(&[4, 5, 6], &[4, 5, 6], &[10, 11, 12, 13]), [10, 11, 12, 13]);
    }
}
