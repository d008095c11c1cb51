//! Kernel objects that processes share.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::harness::{Job, Sandbox, checkpoint_storms, programs, two_crashes};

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

programs! {
    checkpoint_storms:
    waiting_connections_come_and_go,
}

#[test]
fn a_lock_that_the_job_was_given_is_taken_over_from_the_restart() {
    let sandbox = Sandbox::with_program("test-programs/ipc/signalfd_keeps_its_mask.c");
    let mut job = Job::start(&sandbox, "flock lock ckpt-run --dir ck -- ./job > out");
    job.stop();
    job.finish_with("flock lock ckpt restart ck");
}

#[test]
fn a_fifo_with_a_writer_outside_the_job_is_named_by_the_restart() {
    let sandbox = Sandbox::with_program("test-programs/ipc/fifo_keeps_its_data_and_name.c");
    let mut job = Job::protect(&sandbox, "-- ./job");
    let writer = std::fs::File::options().write(true).open(sandbox.path("fifo")).unwrap();
    job.stop();
    drop(writer);
    let restart = job.finish().says("/fifo led outside the job");
    assert!(!restart.stderr.contains("/unused"), "{}", restart.stderr);
}

#[test]
fn a_caller_from_outside_is_left_in_the_queue_and_named_by_the_restart() {
    let sandbox = Sandbox::with_program("test-programs/ipc/unix_connections_keep_their_names.c");
    let mut job = Job::protect(&sandbox, "-- ./job");
    let folder = std::fs::File::open(sandbox.path("")).unwrap();
    let mut caller = UnixStream::connect(ckpt_core::proc::own(&folder).join("open")).unwrap();
    caller.write_all(b"question").unwrap();
    job.checkpoint();
    caller.set_nonblocking(true).unwrap();
    assert_eq!(caller.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    job.crash();
    job.finish().says("waited at open are gone: 1");
}
