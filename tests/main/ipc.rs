//! Kernel objects that processes share.

use crate::harness::{programs, two_crashes};

programs! {
    two_crashes:
    anonymous_shared_memory_stays_shared,
    descriptors_in_flight_arrive,
    fifo_keeps_its_data_and_name,
    file_locks_stay_held,
    idle_io_uring_still_works,
    inotify_keeps_its_watches,
    memfd_keeps_its_contents_and_seals,
    multicast_memberships_are_kept,
    named_unix_sockets_stay_bound,
    netlink_socket_still_answers,
    posix_queue_keeps_its_messages,
    posix_shared_memory_keeps_its_name,
    pseudo_terminal_keeps_its_data_and_settings,
    signalfd_keeps_its_mask,
    system_v_queue_keeps_its_messages,
    system_v_semaphores_are_adjusted_at_exit,
    system_v_semaphores_keep_their_values,
    system_v_shared_memory_keeps_its_id,
    tcp_inside_the_job_keeps_its_data,
    tcp_listener_keeps_its_queue,
    udp_inside_the_job_keeps_its_datagrams,
    unix_connections_keep_their_names,
    unix_listener_keeps_its_queue,
}
