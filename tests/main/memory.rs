//! Mappings and their contents.

use crate::harness::{Job, Sandbox, checkpoint_storms, programs, two_crashes};

programs! {
    two_crashes:
    advice_and_locks_are_kept,
    discarded_memory_reads_as_zeros,
    generated_code_still_runs,
    heap_and_brk_still_grow,
    huge_page_mappings_keep_their_data,
    mappings_can_still_be_resized,
    numa_policies_are_kept,
    pages_past_end_of_file_still_fault,
    private_file_mapping_keeps_its_changes,
    protections_are_kept,
    shared_file_mapping_stays_shared,
    stack_still_grows,
    terabyte_reservations_stay_sparse,
    thousands_of_mappings_keep_their_places,
}

programs! {
    checkpoint_storms:
    allocator_and_loader_can_be_stopped_anywhere,
    busy_memory_is_saved_at_one_instant,
}

#[test]
fn another_address_layout_than_the_restarts_is_kept() {
    let sandbox = Sandbox::with_program("test-programs/memory/heap_and_brk_still_grow.c");
    let mut job = Job::protect(&sandbox, "-- sh -c 'ulimit -s $(ulimit -Hs); exec setarch -R ./job'");
    job.stop();
    job.restart();
    job.stop();
    job.finish();
}

#[test]
fn a_restart_says_when_it_leaves_the_stack_less_room() {
    let sandbox = Sandbox::with_program("test-programs/memory/stack_still_grows.c");
    let mut job = Job::protect(&sandbox, "-- prlimit --stack=1000000000 setarch -R ./job");
    job.stop();
    let restart = job.finish_with("prlimit --stack=8000000 setarch -R ckpt restart ck");
    restart.says("`ulimit -s` was higher").says("less room to grow");
}

/// Memory is protected at the third checkpoint that finds it, and the fourth relies on that.
#[test]
fn every_kind_of_change_to_steady_memory_is_saved() {
    let sandbox = Sandbox::with_program("tests/jobs/steady.c");
    let mut job = Job::protect(&sandbox, "-- ./job");
    for _ in 0..3 {
        job.checkpoint();
    }
    job.advance();
    job.checkpoint();
    job.advance();
    job.stop();
    job.finish();
}
