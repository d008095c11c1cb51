//! One node of the control tree: it waits for the reports of those that it has passed an order to.

use std::collections::BTreeSet;

/// How many nodes report to one.
const FAN_OUT: usize = 8;

pub trait Merge: Default {
    fn merge(&mut self, other: Self);
}

/// The parent of the node that was the `index`th to join, counting from 0; nothing for the root.
pub fn parent_of(index: usize) -> Option<usize> {
    (index / FAN_OUT).checked_sub(1)
}

/// Children are known by numbers of the caller's choosing.
#[derive(Default)]
pub struct Relay<R> {
    wave: u64,
    awaited: BTreeSet<u64>,
    merged: R,
}

impl<R: Merge> Relay<R> {
    /// Gives up any earlier wave. Here and below, the result is the report to pass up, once it is whole.
    pub fn begin(&mut self, wave: u64, children: impl IntoIterator<Item = u64>, own: R) -> Option<(u64, R)> {
        *self = Self { wave, awaited: children.into_iter().collect(), merged: own };
        self.whole()
    }

    /// A report for a wave that has been given up is dropped.
    pub fn report(&mut self, child: u64, wave: u64, report: R) -> Option<(u64, R)> {
        if wave != self.wave || !self.awaited.remove(&child) {
            return None;
        }
        self.merged.merge(report);
        self.whole()
    }

    /// A child has gone, and `report` stands for what it would have said.
    pub fn leave(&mut self, child: u64, report: R) -> Option<(u64, R)> {
        self.report(child, self.wave, report)
    }

    fn whole(&mut self) -> Option<(u64, R)> {
        self.awaited.is_empty().then(|| (self.wave, std::mem::take(&mut self.merged)))
    }
}
