//! MPI jobs on one node. `tests/cluster/` has those on several.

mod commands;
mod guest;
mod languages;
mod launchers;
mod locked_down;
mod parts;
mod refusals;
mod streams;

use crate::harness::{Mpi, Sandbox, on_each_mpi, ranks_survive_crashes};

pub const RING: &str = "tests/jobs/mpi/ring.c";

fn continues(mpi: Mpi, name: &str, ranks: u32) {
    let sandbox = Sandbox::new();
    mpi.compile(&sandbox, &format!("test-programs/mpi/{name}.c"), "-fopenmp");
    ranks_survive_crashes(&sandbox, &format!("{} ./job", mpi.launcher(ranks)), ranks);
}

/// `programs!(RANKS: name, ...)` makes a test on each library of each `test-programs/mpi/name.c`.
macro_rules! programs {
    ($ranks:literal: $($name:ident),+ $(,)?) => {$(
        fn $name(mpi: Mpi) {
            continues(mpi, stringify!($name), $ranks);
        }
        on_each_mpi!($name);
    )+};
}

programs! {
    2:
    standard_sends_arrive_once,
    buffered_sends_keep_their_buffer,
    synchronous_sends_wait_for_their_match,
    blocking_synchronous_send_stays_blocked,
    ready_sends_find_their_receives_posted,
    probes_see_waiting_messages,
    matched_probes_keep_their_messages,
    receives_can_be_cancelled,
    persistent_requests_start_again,
    freed_requests_still_complete,
    requests_outlive_their_communicator_and_type,
    every_completion_call_reports_each_request_once,
    remapped_buffers_send_their_new_contents,

    blocking_collectives_give_right_answers,
    nonblocking_collectives_give_right_answers,
    neighbourhood_collectives_reach_their_neighbours,
    user_operations_are_called_back,

    communicators_stay_apart,
    topologies_keep_their_shape,
    names_and_info_are_kept,
    datatypes_outlive_their_parents,
    attributes_keep_their_values_and_callbacks,
    error_handlers_and_codes_are_kept,

    fenced_windows_keep_their_contents,
    allocated_windows_accumulate_rightly,
    posted_windows_keep_their_contents,
    locked_windows_keep_their_contents,
    lock_all_epoch_lasts_the_whole_run,
    shared_window_stays_shared,
    files_keep_their_views_and_positions,
    files_keep_their_shared_pointer,
    files_of_every_rank_are_rolled_back,

    wtime_never_goes_back,
    threads_call_mpi_at_once,
    signal_handlers_run_inside_mpi_calls,
    own_segment_base_is_kept,
    silent_rank_is_awaited_in_a_receive,
    silent_rank_is_awaited_in_a_broadcast,
}

programs! {
    3:
    wildcards_keep_the_order,
    overlapping_communicators_settle,
    groups_keep_their_members,
    intercommunicators_keep_both_sides,
    silent_rank_is_awaited_in_a_barrier,
    rank_goes_on_after_the_others_have_exited,
}

/// Debian's Open MPI lacks the calls of MPI 4.0.
macro_rules! programs_for_mpich {
    ($($name:ident),+) => {$(
        #[test]
        fn $name() {
            continues(Mpi::Mpich, stringify!($name), 2);
        }
    )+};
}

programs_for_mpich!(
    partitioned_transfers_start_again,
    sessions_keep_their_communicators,
    large_count_calls_continue,
    persistent_collectives_start_again,
    isendrecv_completes_both_halves
);

#[test]
fn allocated_windows_need_no_transport() {
    let mpi = Mpi::OpenMpi;
    for program in ["need_no_transport", "accumulate_rightly"] {
        let sandbox = mpi.sandbox(&format!("test-programs/mpi/allocated_windows_{program}.c"));
        ranks_survive_crashes(&sandbox, &format!("{} --mca btl tcp,self ./job", mpi.launcher(2)), 2);
    }
}
