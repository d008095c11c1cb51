//! Threads, their registers and their locks.

use crate::harness::{checkpoint_storms, programs, two_crashes};

programs! {
    two_crashes:
    blocked_thread_can_be_cancelled,
    general_registers_and_red_zone_are_kept,
    held_locks_stay_held,
    hundreds_of_threads_carry_on,
    names_are_kept,
    priority_inheritance_mutex_changes_hands,
    process_outlives_its_main_thread,
    robust_mutex_reports_its_dead_owner,
    rseq_stays_registered,
    thread_local_storage_is_kept,
    vector_and_x87_registers_are_kept,
}

programs! {
    checkpoint_storms:
    rseq_critical_section_is_aborted,
    threads_come_and_go,
}
