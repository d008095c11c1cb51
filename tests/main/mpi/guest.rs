//! Libraries that the running copy of MPI loads, and how they reach their thread-local variables.

use super::RING;
use crate::harness::{Mpi, ranks_survive_crashes, source};

/// What a plug-in that is compiled with these flags reports, over a run and its restarts.
fn bases(flags: &str) -> Vec<String> {
    let (mpi, component) = (Mpi::OpenMpi, source("tests/jobs/mpi/component.c"));
    let sandbox = mpi.sandbox(RING);
    sandbox.succeed(&format!("gcc -O2 -shared -fPIC -pthread {flags} '{}' -o mca_btl_probe.so", component.display()));
    let places = "$PWD:/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3";
    let options = format!("--mca mca_base_component_path {places} --mca mca_base_component_show_load_errors 0");
    ranks_survive_crashes(&sandbox, &format!("{} {options} ./job", mpi.launcher(2)), 2);
    sandbox.read("bases").lines().map(str::to_owned).collect()
}

#[test]
fn calls_leave_the_thread_pointer_alone_where_the_kernel_allows() {
    const HAS_FSGSBASE: u64 = 2;
    // SAFETY: it only reads the auxiliary vector.
    let is_allowed = unsafe { libc::getauxval(libc::AT_HWCAP2) } & HAS_FSGSBASE != 0;
    for flag in ["-ftls-model=global-dynamic", "-ftls-model=initial-exec", "-mtls-dialect=gnu2"] {
        assert_eq!(bases(flag), [if is_allowed { "kept" } else { "switched" }; 6]);
    }
}

#[test]
fn a_library_without_unwind_tables_gets_its_own_thread_pointer() {
    assert_eq!(bases("-ftls-model=initial-exec -fno-asynchronous-unwind-tables"), ["switched"; 6]);
}
