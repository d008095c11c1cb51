//! The guest's environment: what the launcher has given the rank this time, and what the job has added to that.

use ckpt_abi::mpi::GUEST_MARKER;
use ckpt_mpi_coord::library::Greeting;
use std::collections::{BTreeMap, HashSet};
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The guest does not see the program unmap memory, so a cache of registered pages would go stale, and send old data.
/// UCX's watch on memory would also replace the guest's `sbrk` with one that takes from the program's heap.
const NO_CACHES: [&str; 13] = [
    "UCX_MEM_EVENTS=no",
    "UCX_MEM_MMAP_HOOK_MODE=none",
    "OMPI_MCA_opal_common_ucx_opal_mem_hooks=1",
    "UCX_RCACHE_ENABLE=n",
    "UCX_IB_REG_METHODS=direct",
    "UCX_KNEM_RCACHE=n",
    "UCX_WARN_UNUSED_ENV_VARS=n",
    "FI_MR_CACHE_MAX_COUNT=0",
    "PSM3_MR_CACHE_MODE=0",
    "OMPI_MCA_mpi_leave_pinned=0",
    "OMPI_MCA_mpi_leave_pinned_pipeline=0",
    "MV2_USE_LAZY_MEM_UNREGISTER=0",
    "MVP_USE_LAZY_MEM_UNREGISTER=0",
];
const AROUND_BUGS: [&str; 2] = [
    // `treematch` has a race that hangs `MPI_Dist_graph_create`, and the shim's timing brings it out.
    "OMPI_MCA_topo=^treematch",
    // Open MPI 4 loses what it fetches element by element into a derived type, from memory that it has not allocated.
    "OMPI_MCA_osc_rdma_network_max_amo=0",
];
/// Before glibc 2.35, the linker moves the program's `brk` to read its tunables.
const WITHHELD: [&str; 3] = ["LD_PRELOAD", "LD_AUDIT", "GLIBC_TUNABLES"];

pub struct Additions {
    entries: Vec<Vec<u8>>,
    /// Where the program has found its libraries, perhaps by a search path in its executable.
    directories: Vec<Vec<u8>>,
}

impl Additions {
    pub fn since(greeting: &Greeting) -> Self {
        let given = greeting.first_environment.as_ref().unwrap_or(&greeting.environment);
        let given: HashSet<&[u8]> = given.iter().map(|entry| &entry[..]).collect();
        let entries = std::env::vars_os().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='));
        let mut directories: Vec<Vec<u8>> = Vec::new();
        for object in crate::adopt::objects() {
            let directory =
                Path::new(std::ffi::OsStr::from_bytes(object.path.to_bytes())).parent().unwrap_or(Path::new(""));
            let is_special = !directory.is_absolute()
                || ["/proc", "/lib", "/lib64", "/usr/lib64", "/usr/lib"]
                    .iter()
                    .any(|system| directory.starts_with(system));
            if !is_special && !directories.iter().any(|known| known == directory.as_os_str().as_bytes()) {
                directories.push(directory.as_os_str().as_bytes().to_vec());
            }
        }
        Self { entries: entries.filter(|entry| !given.contains(&entry[..])).collect(), directories }
    }

    pub fn applied(&self, greeting: &Greeting) -> Vec<CString> {
        let given = greeting.environment.iter().map(|entry| &entry[..]).chain(self.entries.iter().map(Vec::as_slice));
        let entries =
            given.chain(NO_CACHES.into_iter().chain(AROUND_BUGS).map(str::as_bytes)).chain([GUEST_MARKER.to_bytes()]);
        let split = entries.filter_map(|entry| {
            entry.iter().position(|byte| *byte == b'=').map(|end| (&entry[..end], entry[end + 1..].to_vec()))
        });
        let mut variables: BTreeMap<&[u8], Vec<u8>> = split.collect();
        variables.retain(|name, _| !WITHHELD.iter().any(|withheld| withheld.as_bytes() == *name));
        if !self.directories.is_empty() {
            let path = variables.entry(b"LD_LIBRARY_PATH").or_default();
            *path = [&*path]
                .into_iter()
                .filter(|path| !path.is_empty())
                .chain(&self.directories)
                .cloned()
                .collect::<Vec<_>>()
                .join(&b':');
        }
        variables.into_iter().filter_map(|(name, value)| CString::new([name, &value].join(&b'=')).ok()).collect()
    }
}
