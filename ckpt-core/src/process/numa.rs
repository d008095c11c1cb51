//! The NUMA policies of threads and mappings.
//!
//! They decide only how fast a job runs, so one that the new node refuses is left out. Nodes are mapped as cores are.

use super::threads::map_places;
use crate::call;
use crate::capture::Job;
use crate::freeze::Parked;
use crate::proc::Area;
use crate::remote::{Call, Remote, Seat, data, room};
use crate::types::{PAGE, Span, TaskId};
use anyhow::Result;
use libc::{MPOL_DEFAULT, MPOL_F_RELATIVE_NODES, SYS_get_mempolicy, SYS_mbind, SYS_set_mempolicy, syscall};
use minicbor::{Decode, Encode};

const MPOL_F_ADDR: u64 = 2;
const MPOL_F_MEMS_ALLOWED: u64 = 4;
const MPOL_MF_MOVE: u64 = 2;

type Mask = [u64; 16];
/// The kernel uses one bit fewer than it is told of.
const MASK_BITS: u64 = 8 * size_of::<Mask>() as u64 + 1;

#[derive(Debug, Default, Encode, Decode)]
pub struct Policies {
    /// The nodes that the job was given.
    #[n(0)]
    nodes: Vec<u32>,
    /// Only those that differ from what the job was started with. The others take the restart's.
    #[n(1)]
    threads: Vec<(TaskId, Policy)>,
    #[n(2)]
    mappings: Vec<(Span, Policy)>,
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
struct Policy {
    /// With its flags.
    #[n(0)]
    mode: i32,
    #[n(1)]
    nodes: Vec<u32>,
}

impl Policy {
    fn new(mode: i32, mask: Mask) -> Self {
        let nodes = (0..MASK_BITS as u32 - 1).filter(|node| mask[*node as usize / 64] >> (node % 64) & 1 != 0);
        Self { mode, nodes: nodes.collect() }
    }

    /// This thread's, or with `MPOL_F_MEMS_ALLOWED` the nodes that it may use: none, where policies are denied.
    fn own(flags: u64) -> Self {
        let (mut mode, mut mask) = (MPOL_DEFAULT, Mask::default());
        // SAFETY: there is room for the mode and that many bits.
        unsafe { syscall(SYS_get_mempolicy, &raw mut mode, &raw mut mask, MASK_BITS, 0u64, flags) };
        Self::new(mode, mask)
    }

    /// For this node, given the nodes that the job had `then`.
    fn mask(&self, then: &[u32]) -> Mask {
        let (mut mask, now) = (Mask::default(), Self::own(MPOL_F_MEMS_ALLOWED).nodes);
        let as_it_is = self.nodes.is_empty() || now.is_empty() || self.mode & MPOL_F_RELATIVE_NODES != 0;
        let nodes = if as_it_is { self.nodes.clone() } else { map_places(&self.nodes, then, &now) };
        nodes.into_iter().for_each(|node| mask[node as usize / 64 % 16] |= 1 << (node % 64));
        mask
    }

    fn adopt(&self, then: &[u32]) {
        let mask = self.mask(then);
        // SAFETY: the kernel reads that many bits.
        unsafe { syscall(SYS_set_mempolicy, self.mode, &raw const mask, MASK_BITS) };
    }
}

/// What is asked about.
#[derive(Clone, Copy)]
enum Subject {
    Thread(Seat),
    Address(u64),
}

impl Subject {
    fn ask(self, mode: crate::remote::Arg, mask: crate::remote::Arg) -> Call {
        match self {
            Self::Thread(seat) => call!(SYS_get_mempolicy, mode, mask, MASK_BITS, 0, 0).on(seat),
            Self::Address(address) => call!(SYS_get_mempolicy, mode, mask, MASK_BITS, address, MPOL_F_ADDR),
        }
        .may_fail()
    }
}

/// Nearly all have the default policy, so nodes are asked for only where there are some.
fn policies(remote: &Remote, subjects: &[Subject]) -> Result<Vec<Policy>> {
    let modes = remote.run(subjects.iter().map(|subject| subject.ask(room(4), 0.into())))?;
    let mut found: Vec<Policy> = modes.iter().map(|reply| Policy { mode: reply.get(), nodes: Vec::new() }).collect();
    let (special, calls): (Vec<_>, Vec<_>) = (found.iter_mut().zip(subjects))
        .filter(|(policy, _)| policy.mode != MPOL_DEFAULT)
        .map(|(policy, subject)| (policy, subject.ask(0.into(), room(size_of::<Mask>()))))
        .unzip();
    for (policy, reply) in special.into_iter().zip(remote.run(calls)?) {
        *policy = Policy::new(policy.mode, reply.get());
    }
    Ok(found)
}

impl Policies {
    pub fn capture(parked: &Parked, areas: &[Area], job: &Job) -> Result<Self> {
        let (remote, nodes, given) = (&parked.remote, Policy::own(MPOL_F_MEMS_ALLOWED).nodes, Policy::own(0));
        if nodes.is_empty() {
            return Ok(Self::default());
        }
        let subjects = (parked.threads.iter().map(|thread| Subject::Thread(thread.seat)))
            .chain(areas.iter().map(|area| Subject::Address(area.span.start)));
        let mut of_threads = policies(remote, &subjects.collect::<Vec<_>>())?;
        let of_areas = areas.iter().zip(of_threads.split_off(parked.threads.len()));
        let ids = parked.threads.iter().map(|thread| job.known(thread.seat.tid));
        let mut mappings = Vec::new();
        for (area, policy) in of_areas.filter(|(_, policy)| policy.mode != MPOL_DEFAULT) {
            // Shared memory has a policy for each page, but it is split only in the process that has set them.
            if !area.shared || policies(remote, &[Subject::Address(area.span.end - PAGE)])?.contains(&policy) {
                mappings.push((area.span, policy));
            }
        }
        Ok(Self { nodes, threads: ids.zip(of_threads).filter(|(_, policy)| *policy != given).collect(), mappings })
    }

    pub fn is_empty(&self) -> bool {
        self.threads.is_empty() && self.mappings.is_empty()
    }

    /// Runs `fill` under the first thread's policy, as a program started by `numactl` has filled its memory.
    pub fn while_filling<T>(&self, process: TaskId, fill: impl FnOnce() -> T) -> T {
        let Some((_, policy)) = self.threads.iter().find(|(thread, _)| *thread == process) else { return fill() };
        let own = Policy::own(0);
        policy.adopt(&self.nodes);
        let filled = fill();
        own.adopt(&Policy::own(MPOL_F_MEMS_ALLOWED).nodes);
        filled
    }

    /// Gives a mapping's policy to the memory of this process, at `place`, that is about to be filled for it.
    pub fn prepare(&self, mapping: Span, place: u64) {
        let Ok(index) = self.mappings.binary_search_by_key(&mapping, |(span, _)| *span) else { return };
        let policy = &self.mappings[index].1;
        let mask = policy.mask(&self.nodes);
        // SAFETY: the kernel reads that many bits, and a policy changes no byte of memory.
        unsafe { syscall(SYS_mbind, place, mapping.length(), i64::from(policy.mode), &raw const mask, MASK_BITS, 0) };
    }

    pub fn calls(&self, seat_of: impl Fn(TaskId) -> Option<Seat>) -> Vec<Call> {
        let mask = |policy: &Policy| data(&policy.mask(&self.nodes));
        let threads = self.threads.iter().filter_map(|(thread, policy)| {
            Some(call!(SYS_set_mempolicy, policy.mode, mask(policy), MASK_BITS).on(seat_of(*thread)?))
        });
        let mappings = self.mappings.iter().map(|(span, policy)| {
            call!(SYS_mbind, span.start, span.length(), policy.mode, mask(policy), MASK_BITS, MPOL_MF_MOVE)
        });
        threads.chain(mappings).map(Call::may_fail).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_for_nodes_that_are_absent_gets_nodes_that_are_here() {
        let here = Policy::own(MPOL_F_MEMS_ALLOWED).nodes;
        let policy = Policy { mode: libc::MPOL_BIND, nodes: vec![1001] };
        let expected = if here.is_empty() { 1001 } else { here[1 % here.len()] };
        assert_eq!(Policy::new(policy.mode, policy.mask(&[1000, 1001])).nodes, [expected]);
    }
}
