//! Chooses, while memory is filled, the size of page that is quicker to get.
//!
//! A huge page is five times as quick as its small ones, unless the kernel must first compact memory for it, or a
//! hypervisor has taken back the large free blocks. Then it is three times as slow.

use crate::lock;
use nix::sys::prctl::{get_thp_disable, set_thp_disable};
use std::sync::Mutex;

/// Huge pages that take fewer nanoseconds a byte cannot be beaten.
const QUICK: f64 = 0.25;
/// The slower size is tried again after so many faults.
const TRIAL_EVERY: u32 = 48;

/// The choice holds for the whole process, until this is dropped.
pub struct Pager(Option<Mutex<State>>);

#[derive(Default)]
struct State {
    is_small: bool,
    /// Recent nanoseconds a byte, of huge pages and of small ones.
    costs: [f64; 2],
    faults: u32,
}

impl Pager {
    pub fn new(may_choose: bool) -> Self {
        Self((may_choose && get_thp_disable() == Ok(false)).then(Mutex::default))
    }

    /// Times the faulting in of so many bytes, all within one huge page.
    pub fn fault(&self, bytes: usize, fault: impl FnOnce()) {
        let Some(state) = &self.0 else { return fault() };
        let now = || crate::sys::nanoseconds(libc::CLOCK_THREAD_CPUTIME_ID);
        let (was_small, began) = (lock(state).is_small, now());
        fault();
        let (cost, mut state) = ((now() - began) as f64 / bytes as f64, lock(state));
        if state.is_small == was_small && state.learn(cost) != was_small {
            _ = set_thp_disable(state.is_small);
        }
    }
}

impl State {
    /// Says whether the next pages are to be small.
    fn learn(&mut self, cost: f64) -> bool {
        let known = &mut self.costs[usize::from(self.is_small)];
        // A delay may be an interrupt's, but nothing makes a fault seem quicker than it is.
        *known = if *known == 0.0 { cost } else { cost.min(*known * 1.5) };
        self.faults += 1;
        let [huge, small] = self.costs;
        self.is_small = huge > QUICK && (small < huge) != self.faults.is_multiple_of(TRIAL_EVERY);
        self.is_small
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        _ = self.0.as_ref().map(|_| set_thp_disable(false));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quicker_size_is_used_most_as_costs_change() {
        let mut state = State::default();
        for (costs, wants_small) in
            [([0.08, 0.4], false), ([1.2, 0.4], true), ([0.08, 0.4], false), ([1.2, 1.9], false)]
        {
            let small = (0..500).filter(|_| state.learn(costs[usize::from(state.is_small)])).count();
            assert!(if wants_small { small > 450 } else { small < 100 }, "{small} small for {costs:?}");
        }
    }
}
