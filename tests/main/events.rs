//! What language runtimes open for themselves: pipes, socket pairs, epoll, eventfd and timers.

use crate::harness::{programs, two_crashes};

programs! {
    two_crashes:
    epoll_keeps_its_triggers,
    epoll_watches_a_file_whose_descriptor_has_moved,
    eventfds_keep_their_counts,
    interval_timers_keep_running,
    message_socket_pairs_keep_their_boundaries,
    nested_epoll_sets_still_report,
    pipes_keep_their_data_and_ends,
    posix_timers_keep_their_ids_and_targets,
    socket_pairs_stay_shut_down,
    stream_socket_pair_keeps_its_data_and_options,
    timerfds_keep_their_deadlines,
}
