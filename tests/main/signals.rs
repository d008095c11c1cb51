//! Signal handlers, masks, stacks and queues.

use crate::harness::{checkpoint_storms, programs, two_crashes};

programs! {
    two_crashes:
    alternate_stacks_are_kept,
    dispositions_are_kept,
    handler_on_an_alternate_stack_carries_on,
    masks_are_kept,
    pending_signals_keep_their_order_and_owner,
    waits_for_a_signal_end_only_with_one,
}

programs! {
    checkpoint_storms:
    no_signal_is_lost_or_invented,
}
