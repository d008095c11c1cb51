//! What the kernel will add to System V semaphores when a process ends, for its operations with `SEM_UNDO`.
//!
//! No call tells these adjustments, but one that would take an adjustment out of its range fails with `ERANGE`. So they
//! are measured with lists of operations that can never succeed, and that therefore change nothing.

use crate::capture::Capture;
use crate::remote::{Call, Remote, data};
use crate::restore::Restore;
use crate::types::busy;
use crate::{call, ipc, sys};
use anyhow::{Context, Result, ensure};
use ckpt_abi::settings::SEMAPHORES;
use libc::{IPC_NOWAIT, SEM_UNDO};
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::unistd::Pid;

/// The range of an adjustment. A semaphore's own is from 0 to the same maximum.
const LEAST: i32 = i16::MIN as i32;
const MOST: i32 = i16::MAX as i32;

/// The id by which the job knows the set, the semaphore's number, and what is to be added to it.
#[derive(Debug, Default, Encode, Decode)]
#[cbor(transparent)]
pub struct Adjustments(#[n(0)] Vec<(i32, u16, i16)>);

#[derive(Clone, Copy)]
struct Semaphore {
    set: i32,
    number: u16,
    value: u16,
}

impl Semaphore {
    /// One atomic call that empties the semaphore, adds `change` to the adjustment, and goes on with `last`.
    fn adjust(self, mut change: i32, last: [i32; 2]) -> Call {
        let mut operations = vec![(-i32::from(self.value), 0), (0, 0)];
        while change != 0 {
            let (step, [up, down]) =
                (change.clamp(-MOST, MOST), if change < 0 { [SEM_UNDO, 0] } else { [0, SEM_UNDO] });
            operations.extend([(step.abs(), up), (-step.abs(), down)]);
            change -= step;
        }
        operations.extend(last.map(|amount| (amount, 0)));
        let list: Vec<[u16; 3]> = operations
            .into_iter()
            .map(|(amount, flags)| [self.number, amount as u16, (flags | IPC_NOWAIT) as u16])
            .collect();
        call!(SYS_semop, self.set, data(list.as_slice()), list.len())
    }

    /// Fails with `ERANGE` if the adjustment is at most `limit`. Its end adds one and then waits for zero.
    fn at_most(self, limit: i32) -> Call {
        self.adjust(LEAST - limit - 1, [1, 0]).may_fail()
    }

    /// Both fail with `ERANGE` only if this is the adjustment, whatever others do to the semaphore meanwhile.
    fn exactly(self, adjustment: i32) -> [Call; 2] {
        [self.at_most(adjustment), self.adjust(MOST - adjustment + 1, [1, 0]).may_fail()]
    }

    fn measure(self, remote: &Remote) -> Result<i16> {
        let (mut low, mut high) = (LEAST, MOST);
        while low < high {
            let middle = (low + high) >> 1;
            if remote.one(self.at_most(middle))?.failed_with(Errno::ERANGE) {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        if !remote.each(self.exactly(low))?.iter().all(|reply| reply.failed_with(Errno::ERANGE)) {
            busy!("its adjustment of semaphore {} of set {} cannot be measured", self.number, self.set);
        }
        Ok(low as i16)
    }
}

impl Adjustments {
    pub fn capture(remote: &Remote, parent: Pid, capture: &Capture) -> Result<Self> {
        let mut found = Vec::new();
        let sets = capture.witness.ipc.iter().filter(|(kind, _)| *kind == SEMAPHORES).map(|(_, set)| *set);
        let same_list = |other| sys::differ([remote.pid, other], sys::KCMP_SYSVSEM) == Some(false);
        // The keeper has no list of adjustments, like any process that has made neither one nor a thread.
        for set in sets.filter(|_| !same_list(capture.job.keeper)) {
            let values = ipc::semaphore_values(set).unwrap_or_default();
            let all: Vec<_> = (0..).zip(values).map(|(number, value)| Semaphore { set, number, value }).collect();
            let replies = remote.run(all.iter().flat_map(|semaphore| semaphore.exactly(0)))?;
            for (semaphore, is_zero) in all.iter().zip(replies.chunks(2)) {
                if !is_zero.iter().all(|reply| reply.failed_with(Errno::ERANGE)) {
                    let known = capture.job.aliases(SEMAPHORES).known(set);
                    found.push((known, semaphore.number, semaphore.measure(remote)?));
                }
            }
        }
        ensure!(
            found.is_empty() || !same_list(parent),
            "it was made by `clone`, and shares its semaphore adjustments with its parent"
        );
        Ok(Self(found))
    }

    /// The semaphores have their values already, and keep them.
    pub fn restore(&self, remote: &Remote, restore: &Restore) -> Result<()> {
        for (known, number, adjustment) in self.0.iter().copied() {
            let set = *restore.system_v.get(&(SEMAPHORES, known)).context("the image lacks a semaphore set")?;
            let value = ipc::semaphore_values(set).and_then(|values| values.get(usize::from(number)).copied());
            let value = value.context("the image lacks a semaphore")?;
            remote
                .one(Semaphore { set, number, value }.adjust(adjustment.into(), [0, value.into()]))
                .with_context(|| format!("cannot adjust semaphore {number} of set {known} again"))?;
        }
        Ok(())
    }
}
