//! The stores that make up a checkpoint, who protects whom, and where each can be found.

use super::peers::{Address, Peer};
use crate::job::{Checkpoint, JobDir, PARITY, Redundancy, Shard, TOP};
use ckpt_storage::{CheckpointId, Copies, Group, Label, Parity, Sources};
use minicbor::{Decode, Encode};
use std::sync::Arc;

/// Parity takes a share of the space that is one less than this, and rebuilding reads from as many nodes.
const GROUP: usize = 8;

/// One store's checkpoint, and the other nodes that may have it.
#[derive(Clone, Encode, Decode)]
pub struct Trail {
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub label: Label,
    #[n(2)]
    peers: Vec<Address>,
}

/// The members of a parity group, the parity of each, and the position of one of them.
#[derive(Clone, Encode, Decode)]
pub struct Circle {
    #[n(0)]
    members: Vec<Trail>,
    #[n(1)]
    pub holders: Vec<Trail>,
    #[n(2)]
    pub own: usize,
}

#[derive(Clone, Encode, Decode)]
pub struct Directions {
    #[n(0)]
    pub trail: Trail,
    #[n(1)]
    pub circle: Option<Circle>,
}

/// Tells the nodes that may have a store of this name.
pub type Finder<'a> = &'a dyn Fn(&str) -> Vec<Address>;

/// What a node's store calls its share of a checkpoint.
pub fn label(id: CheckpointId, nonce: u64, name: &str) -> Label {
    Label { id, summary: [&nonce.to_le_bytes(), name.as_bytes()].concat().into() }
}

impl Checkpoint {
    pub fn label_in(&self, name: &str) -> Label {
        if name == TOP { (*self.label).clone() } else { label(self.id(), self.summary.nonce, name) }
    }

    /// The stores that a restart needs, the top one first.
    pub fn stores(&self) -> impl Iterator<Item = (&str, Label)> {
        let names = [TOP].into_iter().chain(self.summary.shards.iter().map(|shard| shard.name.as_str()));
        names.map(|name| (name, self.label_in(name)))
    }

    /// The shards that protect each other: those of one step that are on local disks, if there are several.
    pub fn groups(&self) -> Vec<Vec<&Shard>> {
        let local: Vec<&Shard> = self.summary.shards.iter().filter(|shard| shard.is_local).collect();
        let steps = local.chunk_by(|one, next| one.step == next.step).filter(|shards| shards.len() > 1);
        let divide = |shards: &[&'_ Shard]| match self.summary.record.levels.redundancy {
            Redundancy::None => 0,
            Redundancy::Partner => 1,
            Redundancy::Parity => shards.len().div_ceil(GROUP),
        };
        // Neighbours are the likeliest to fail together, so they are dealt to different groups.
        let groups = steps.flat_map(|shards| {
            (0..divide(shards)).map(|first| shards[first..].iter().copied().step_by(divide(shards)).collect())
        });
        groups.collect()
    }

    fn trail(&self, name: &str, find: Finder) -> Trail {
        Trail { name: name.into(), label: self.label_in(name), peers: find(name) }
    }

    /// For each of [`stores`](Self::stores).
    pub fn directions(&self, find: Finder) -> Vec<Directions> {
        let mut circles = std::collections::HashMap::new();
        for group in self.groups().into_iter().filter(|_| self.summary.record.levels.redundancy == Redundancy::Parity) {
            let [members, holders]: [Vec<Trail>; 2] = ["", PARITY]
                .map(|ending| group.iter().map(|shard| self.trail(&(shard.name.clone() + ending), find)).collect());
            for (own, shard) in group.iter().enumerate() {
                circles.insert(shard.name.as_str(), Circle { members: members.clone(), holders: holders.clone(), own });
            }
        }
        self.stores()
            .map(|(name, _)| Directions { trail: self.trail(name, find), circle: circles.remove(name) })
            .collect()
    }

    /// The same, for a node that can ask no other.
    pub fn directions_here(&self) -> Vec<Directions> {
        self.directions(&|_| Vec::new())
    }

    /// For the top store alone, on such a node.
    pub fn top_here(&self) -> Directions {
        self.trail(TOP, &|_| Vec::new()).into()
    }

    /// The nodes that have written it to their own disks.
    pub fn hosts(&self) -> Vec<&str> {
        let shards = self.summary.shards.iter().filter(|shard| shard.is_local).map(|shard| shard.host.as_str());
        let hosts: std::collections::BTreeSet<_> =
            shards.chain(self.summary.is_local.then_some(self.summary.host.as_str())).collect();
        hosts.into_iter().collect()
    }
}

impl Trail {
    /// This node, other nodes, `parity`, and then `DIR`.
    fn sources(&self, dir: &JobDir, parity: Option<Parity>) -> Sources {
        let held = dir.held(&self.name).into_iter().map(|store| Arc::new(store) as _);
        let peers = self.peers.iter().filter(|address| !address.is_here());
        let peers = peers.map(|address| Arc::new(Peer { address: address.clone(), name: self.name.clone() }) as _);
        held.chain(peers)
            .chain(parity.map(|parity| Arc::new(parity) as _))
            .chain([Arc::new(dir.shared(&self.name)) as _])
            .collect()
    }
}

impl Circle {
    pub fn group(&self, dir: &JobDir) -> Group {
        let copies = |trail: &Trail| Copies { sources: trail.sources(dir, None), label: trail.label.clone() };
        Group { members: self.members.iter().map(copies).collect(), holders: self.holders.iter().map(copies).collect() }
    }

    pub fn is_whole_in(&self, dir: &JobDir) -> bool {
        self.members.iter().all(|member| dir.shared(&member.name).holds(&member.label))
    }
}

impl Directions {
    pub fn sources(&self, dir: &JobDir) -> Sources {
        self.trail
            .sources(dir, self.circle.as_ref().map(|circle| Parity { group: circle.group(dir), lost: circle.own }))
    }

    /// For the parity that this store's node keeps, if it keeps any.
    pub fn parity(&self) -> Option<Self> {
        self.circle.as_ref().map(|circle| circle.holders[circle.own].clone().into())
    }

    pub fn reader(&self, dir: &JobDir, part: u32) -> ckpt_storage::Result<ckpt_storage::Reader> {
        ckpt_storage::Reader::open(&self.sources(dir), &self.trail.label, part, &dir.access)
    }
}

impl From<Trail> for Directions {
    fn from(trail: Trail) -> Self {
        Self { trail, circle: None }
    }
}
