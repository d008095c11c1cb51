//! Open files, directories and devices.

use crate::harness::{Job, Sandbox, programs, two_crashes};

programs! {
    two_crashes:
    appends_happen_once,
    awkward_names_do_no_harm,
    directory_listing_continues,
    duplicates_still_share_their_offset,
    grown_output_is_rolled_back,
    offsets_and_flags_are_kept,
    open_proc_files_are_read_afresh,
    path_descriptors_still_name_their_files,
    stateless_devices_are_reopened,
    updates_in_place_are_undone,
}

#[test]
fn a_finished_listing_stays_finished_on_another_file_system() {
    let sandbox = Sandbox::with_program("test-programs/files/directory_listing_continues.c");
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let (from, to) = (in_memory.path().display(), sandbox.path("folder"));
    let mut job = Job::protect(&sandbox, &format!("-- ./job {from}"));
    job.stop();
    let restart = job.finish_with(&format!("ckpt restart ck --map '{from}={}'", to.display()));
    assert!(!restart.stderr.contains("was listing"), "{}", restart.stderr);
}
