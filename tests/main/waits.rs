//! Blocking calls, to which a checkpoint must be invisible.

use crate::harness::{checkpoint_storms, programs, two_crashes};

programs! {
    two_crashes:
    large_writes_are_not_cut_short,
    receiving_with_waitall_is_not_cut_short,
    untimed_waits_are_not_interrupted,
}

programs! {
    checkpoint_storms:
    timed_waits_neither_end_early_nor_starve,
}
