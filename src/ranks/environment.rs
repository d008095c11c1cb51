//! The variables by which launchers, schedulers and MPI libraries are told things.

use ckpt_abi::settings::Renewals;
use ckpt_core::types::BytePath;
use ckpt_mpi_coord::library::Greeting;
use minicbor::{Decode, Encode};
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
/// Of those, these say which work the job is to do.
#[rustfmt::skip]
const LASTING: [&str; 11] = [
    "SLURM_ARRAY_", "SLURM_SUBMIT_", "SLURM_JOB_NAME", "SGE_TASK_", "SGE_O_", "SGE_CWD_PATH", "PBS_O_", "PBS_ARRAY",
    "PBS_JOBNAME", "LSB_JOBINDEX", "LSB_JOBNAME",
];
const HOST_LISTS: [&str; 5] =
    ["SLURM_JOB_NODELIST", "SLURM_NODELIST", "PBS_NODEFILE", "PE_HOSTFILE", "LSB_DJOB_HOSTFILE"];
/// So many values of later sites are remembered, and so many of each variable are renewed in a new program.
const REMEMBERED: usize = 256;
const VALUES: usize = 12;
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

/// Whether these entries, each ended by a zero, are those of a process that a launcher has started.
pub fn marks_task(entries: &[u8]) -> bool {
    let mut names = entries.split(|byte| *byte == 0).filter_map(|entry| entry.split(|byte| *byte == b'=').next());
    let marks = if mpi_place().is_some() { &MPI_RANKS[..] } else { &["SLURM_STEP_ID"] };
    names.any(|name| marks.iter().any(|mark| mark.as_bytes() == name))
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

/// What the variables of the site have been in a job's attempts.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Sites {
    #[n(0)]
    first: Variables,
    /// Other values since, the newest last.
    #[n(1)]
    later: Vec<(BytePath, BytePath)>,
}

impl Sites {
    pub fn new() -> Self {
        Self { first: of_site(), later: Vec::new() }
    }

    pub fn visit(&mut self) {
        let now = of_site();
        self.later.retain(|(name, value)| now.get(name) != Some(value));
        self.later.extend(now.into_iter().filter(|(name, value)| self.first.get(name) != Some(value)));
        self.later.drain(..self.later.len().saturating_sub(REMEMBERED));
    }

    /// The first, and then the newest.
    fn values<'a>(&'a self, name: &'a BytePath) -> impl Iterator<Item = &'a BytePath> {
        let later = self.later.iter().rev().filter(move |(other, _)| other == name).map(|(_, value)| value);
        self.first.get(name).into_iter().chain(later)
    }

    /// Brings what a launcher has inherited from earlier sites up to date. What the job has set itself stays.
    pub fn renew_launch(&self, variables: &mut Variables, words: &mut [BytePath]) {
        let mut now = of_site();
        now.retain(|name, _| !is_among(name.as_os_str(), &LASTING));
        let names = self.first.keys().chain(self.later.iter().map(|(name, _)| name));
        for name in names.filter(|name| !is_among(name.as_os_str(), &LASTING)) {
            let is_inherited = variables
                .get(name)
                .map_or(!self.first.contains_key(name), |value| self.values(name).any(|old| old == value));
            match now.get(name) {
                _ if !is_inherited => {}
                Some(value) => _ = variables.insert(name.clone(), value.clone()),
                None if is_among(name.as_os_str(), &ALLOCATION) => _ = variables.remove(name),
                None => {}
            }
        }
        // A shell has put the value of a variable such as `PBS_NODEFILE` on the command line.
        let lists = || now.iter().filter(|(name, _)| HOST_LISTS.iter().any(|list| name.as_os_str() == *list));
        for place in 1..words.len() {
            let word = words[place].to_string_lossy().into_owned();
            let (option, start) =
                word.split_once('=').map_or((words[place - 1].to_string_lossy().into_owned(), 0), |(option, _)| {
                    (option.into(), option.len() + 1)
                });
            let renewed = lists().find(|(name, _)| self.values(name).any(|old| old.as_os_str() == &word[start..]));
            if let Some((_, value)) = renewed.filter(|_| crate::job::is_placement(&option)) {
                words[place] = (&[word[..start].as_ref(), value.as_os_str()].join(OsStr::new(""))).into();
            }
        }
    }

    /// The same for other programs that the job starts. They lose no variable, and keep the `TMPDIR` that has their files.
    pub fn renewals(&self, renewals: &mut Renewals) {
        let is_renewed = |name: &OsStr| is_among(name, &ALLOCATION) && !is_among(name, &LASTING) && name != "TMPDIR";
        for (name, now) in of_site().iter().filter(|(name, _)| is_renewed(name.as_os_str())) {
            let entry = |value: &BytePath| [name.as_os_str().as_bytes(), value.as_os_str().as_bytes()].join(&b'=');
            let old: Vec<_> = self.values(name).filter(|old| *old != now).take(VALUES).map(entry).collect();
            _ = (!old.is_empty()).then(|| renewals.add(old.iter().map(Vec::as_slice), &entry(now)));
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
    Greeting { step, rank, ranks, environment: entries.collect(), hardware, first_environment: None }
}
