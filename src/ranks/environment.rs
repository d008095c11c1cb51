//! The variables by which launchers, schedulers and MPI libraries are told things.

use ckpt_core::types::BytePath;
use ckpt_mpi_coord::library::Greeting;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;

/// What an MPI launcher gives each rank.
pub const MPI_RANKS: [&str; 3] = ["PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"];
/// What `srun` gives each task, with or without MPI. A batch script has it too.
pub const SLURM_RANK: &str = "SLURM_PROCID";
const SIZES: [&str; 5] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "PALS_SIZE"];

/// These describe an allocation, and go with it.
const ALLOCATION: [&str; 11] =
    ["SLURM", "PBS_", "LSB_", "LSF_", "SGE_", "PE_HOSTFILE", "NSLOTS", "NHOSTS", "JOB_ID", "TMPDIR", "HOSTNAME"];
/// These choose a transport, among other things.
const TUNING: [&str; 11] =
    ["OMPI_", "PRTE_", "PMIX_MCA_", "UCX_", "FI_", "PSM", "I_MPI_", "MPIR_", "MPICH_", "HYDRA_", "MV2_"];

pub type Variables = BTreeMap<BytePath, BytePath>;

fn first_number(names: &[&str]) -> Option<u32> {
    names.iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// This process's rank and the number of ranks, if an MPI launcher has started it.
pub fn mpi_place() -> Option<(u32, u32)> {
    first_number(&MPI_RANKS).zip(first_number(&SIZES))
}

pub fn place() -> Option<(u32, u32)> {
    mpi_place().or_else(|| first_number(&[SLURM_RANK]).zip(first_number(&SIZES[2..])))
}

/// The descriptors that the launcher has named in variables, such as `PMI_FD`.
pub fn channels() -> Vec<(String, RawFd)> {
    let named =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.to_str()?.parse().ok()?)));
    named.filter(|(name, fd)| name.starts_with('P') && name.ends_with("_FD") && *fd > 2).collect()
}

pub fn all() -> Variables {
    std::env::vars_os().map(|(name, value)| ((&name).into(), (&value).into())).collect()
}

fn is_among(name: &OsStr, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
}

/// Those that a restart takes from where it is run, rather than from the job.
pub fn of_site() -> Variables {
    all()
        .into_iter()
        .filter(|(name, _)| [ALLOCATION, TUNING].iter().any(|prefixes| is_among(name.as_os_str(), prefixes)))
        .collect()
}

/// Brings what the job has inherited from its first site up to date. What it has set itself stays.
pub fn move_to_site(variables: &mut Variables, then: &Variables) {
    let now = of_site();
    for name in then.keys().chain(now.keys()) {
        match now.get(name) {
            _ if variables.get(name) != then.get(name) => {}
            Some(value) => _ = variables.insert(name.clone(), value.clone()),
            None if is_among(name.as_os_str(), &ALLOCATION) => _ = variables.remove(name),
            None => {}
        }
    }
}

/// Adds an item to a variable that holds a list.
pub fn append(variables: &mut Variables, name: &str, separator: &str, item: &OsStr) {
    let list = variables.entry(name.into()).or_default().0.as_mut_os_string();
    list.push(if list.is_empty() { "" } else { separator });
    list.push(item);
}

/// The caller has only one thread.
pub fn set(name: &str, value: Option<OsString>) {
    // SAFETY: the caller's promise.
    unsafe { value.map_or_else(|| std::env::remove_var(name), |value| std::env::set_var(name, value)) }
}

pub fn greeting(step: u64, (rank, ranks): (u32, u32)) -> Greeting {
    let entries = std::env::vars_os().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'=').into());
    // SAFETY: it only reads the auxiliary vector.
    let hardware = [libc::AT_HWCAP, libc::AT_HWCAP2].map(|kind| unsafe { libc::getauxval(kind) });
    Greeting { step, rank, ranks, environment: entries.collect(), hardware }
}
