//! Random histories, compared with a map from checkpoints to their chunks.

use std::collections::{BTreeMap, HashSet};

use ckpt_storage::{CHUNK_BYTES, CheckpointId};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixture::{Chunks, Fixture, noise, put_all, seeded};

#[derive(Clone, Debug)]
enum Step {
    Commit(Vec<u64>),
    Abandon(Vec<u64>),
    /// The writer is killed when its pack is in place and its manifest is not.
    Kill(Vec<u64>),
    /// Each bit selects a checkpoint.
    Remove(u32),
}

fn step() -> impl Strategy<Value = Step> {
    // Few seeds, so that checkpoints share chunks.
    let seeds = || vec(0..48u64, 0..24);
    prop_oneof![
        4 => seeds().prop_map(Step::Commit),
        1 => seeds().prop_map(Step::Abandon),
        1 => seeds().prop_map(Step::Kill),
        3 => any::<u32>().prop_map(Step::Remove),
    ]
}

fn chunks(seeds: &[u64]) -> Chunks {
    let chunk = |&seed: &u64| match seed % 4 {
        0 => noise(seed, 1 + seed as usize * 97),
        1 => (0..20_000).flat_map(|at| (at * seed).to_le_bytes()).collect(),
        _ => noise(seed, CHUNK_BYTES),
    };
    seeds.iter().map(chunk).collect()
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn the_store_holds_what_was_committed_and_little_else(steps in vec(step(), 1..16)) {
        let mut fixture = Fixture::new();
        let mut model = BTreeMap::<CheckpointId, Chunks>::new();
        let mut commits = 0;
        for step in steps {
            match step {
                Step::Commit(seeds) => {
                    commits += 1;
                    prop_assert_eq!(fixture.save(&chunks(&seeds)), CheckpointId(commits));
                    model.insert(CheckpointId(commits), chunks(&seeds));
                }
                Step::Abandon(seeds) => {
                    let files = fixture.files();
                    put_all(&fixture.begin(), &chunks(&seeds));
                    prop_assert_eq!(fixture.files(), files);
                }
                Step::Kill(seeds) => {
                    let writer = fixture.begin();
                    put_all(&writer, &chunks(&seeds));
                    let mut left = None;
                    writer.commit(b"lost", |_| {
                        left = Some(fixture.snapshot());
                        Vec::new()
                    })?;
                    fixture = left.unwrap();
                }
                Step::Remove(bits) => {
                    let ids: Vec<_> = (0..20).filter(|bit| bits >> bit & 1 == 1).map(CheckpointId).collect();
                    fixture.remove(&ids)?;
                    model.retain(|id, _| !ids.contains(id));
                    let live: usize = model.values().flatten().collect::<HashSet<_>>().iter().map(|c| c.len()).sum();
                    prop_assert!(fixture.space() as usize <= live * 3 / 2 + (1 << 20) + 50_000);
                }
            }
            prop_assert!(fixture.store.ids()?.iter().eq(model.keys()));
            for (&id, chunks) in &model {
                fixture.restore(id, chunks)?;
            }
        }
        prop_assert_eq!(fixture.damaged(), []);
    }
}
