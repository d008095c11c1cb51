//! What a process is and inherits: ids, clocks, limits, and `exec`.

use crate::harness::{checkpoint_storms, programs, two_crashes};

programs! {
    two_crashes:
    exec_carries_on,
    exec_from_a_thread_carries_on,
    ids_are_unchanged,
    limits_are_kept,
    no_thread_descriptor_or_child_is_added,
    priorities_and_affinity_are_kept,
    proc_still_describes_the_program,
    process_controls_are_kept,
    working_directory_and_umask_are_kept,
}

programs! {
    checkpoint_storms:
    endless_execs_can_be_stopped_anywhere,
    vdso_clocks_agree_with_the_kernel,
}
