//! Open files, directories and devices.

use crate::harness::{programs, two_crashes};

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
