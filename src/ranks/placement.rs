//! Keeps a launcher's ranks off the nodes that a job has given up: on spares if it has any, and else packed.

use super::environment::Variables;
use crate::job::without_placement;
use ckpt_core::types::BytePath;
use minicbor::{Decode, Encode};

/// Slurm's description of how to fill the allocation, which `srun` reads. Other launchers need to know it as it is.
const SHAPE: [&str; 7] = [
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_TASKS_PER_NODE",
    "SLURM_JOB_CPUS_PER_NODE",
];

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Placement {
    /// The nodes to use. Empty if the launcher may choose.
    #[n(0)]
    pub nodes: Vec<String>,
    /// Whether the launch before may still count as running.
    #[n(1)]
    pub is_retry: bool,
}

impl Placement {
    /// `ranks` is known if the launch is resumed.
    pub fn apply(&self, words: &mut Vec<BytePath>, variables: &mut Variables, ranks: Option<u32>) {
        let is_srun = ckpt_abi::mpi::is_srun(words[0].as_os_str().as_encoded_bytes());
        let mut set = |name: &str, value: String| _ = variables.insert(name.into(), value.as_str().into());
        _ = (self.is_retry && ranks.is_some()).then(|| set("SLURM_OVERLAP", "1".into()));
        if self.nodes.is_empty() {
            return;
        }
        let given = || variables.get(&"SLURM_NTASKS".into())?.to_str()?.parse().ok();
        let (stated, count) = (ranks.is_some(), ranks.or_else(given).unwrap_or(self.nodes.len() as u32).max(1));
        let nodes = &self.nodes[..self.nodes.len().min(count as usize)];
        let shares = (0..).zip(nodes).map(|(place, _)| (count + nodes.len() as u32 - 1 - place) / nodes.len() as u32);
        let (list, shares) = (nodes.join(","), shares.map(|share| share.to_string()).collect::<Vec<_>>());
        SHAPE.into_iter().filter(|_| is_srun).for_each(|name| _ = variables.remove(&name.into()));
        let mut set = |name: &str, value: String| _ = variables.insert(name.into(), value.as_str().into());
        set("OMPI_MCA_rmaps_base_oversubscribe", "1".into());
        set("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe".into());
        let options: Vec<String> = match is_srun {
            true => {
                let tasks = stated.then(|| format!("--ntasks={count}"));
                [format!("--nodelist={list}"), format!("--nodes={}", nodes.len()), "--overcommit".into()]
                    .into_iter()
                    .chain(tasks)
                    .collect()
            }
            false => {
                let hosts = nodes.iter().zip(shares).map(|(node, share)| format!("{node}:{share}"));
                // Open MPI would count the slots that the scheduler has given these nodes.
                let is_option = |word: &BytePath| ["-n", "-np", "--n", "--np", "-c"].map(Some).contains(&word.to_str());
                let has_count =
                    words.windows(2).any(|pair| is_option(&pair[0]) && pair[1].to_str() == Some(&count.to_string()));
                let is_open = !has_count && !words.contains(&":".into()) && (stated || !words.iter().any(is_option));
                let ranks = is_open.then(|| ["-np".into(), count.to_string()]);
                ["-host".into(), hosts.collect::<Vec<_>>().join(",")]
                    .into_iter()
                    .chain(ranks.into_iter().flatten())
                    .collect()
            }
        };
        *words = without_placement(words);
        words.splice(1..1, options.iter().map(|option: &String| option.as_str().into()));
    }
}
