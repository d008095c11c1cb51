//! Checkpoints that pass between stores, or are made again from parity.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ckpt_storage::{CHUNK_BYTES, CheckpointId, Copies, Error, Group, Key, Label, Parity, Result, Sources, Transfer};

use crate::fixture::{Chunks, Fixture, flip_bit, full_chunks, noise, restore, sources};

fn transfer(sources: &Sources, label: &Label, to: &Fixture) -> Result<u64> {
    Transfer { sources, label, is_exact: false, threads: 2, pace: &|_| true }.to(&to.store)
}

fn saved(fixture: &Fixture, chunks: &Chunks) -> Label {
    fixture.store.label(fixture.save(chunks)).unwrap()
}

#[test]
fn only_missing_chunks_move_and_they_need_no_key() {
    let (near, far) = (Fixture::with_key(Some(Key::new(b"key"))), Fixture::new());
    for (seeds, new) in [(0..8, 8), (6..9, 1)] {
        let label = saved(&near, &full_chunks(seeds.clone()));
        assert_eq!(transfer(&sources(&[&near]), &label, &far).unwrap() / CHUNK_BYTES as u64, new);
        assert_eq!(transfer(&sources(&[&near]), &label, &far).unwrap(), 0);
        restore(&sources(&[&far]), &label, &near.access, &full_chunks(seeds)).unwrap();
    }
}

#[test]
fn a_transfer_that_is_called_off_commits_nothing_and_is_built_on() {
    let (near, far, count) = (Fixture::new(), Fixture::new(), AtomicU64::new(0));
    let (label, sources) = (&saved(&near, &full_chunks(0..10)), &sources(&[&near]));
    let pace = &|_| count.fetch_add(1, Ordering::Relaxed) <= 6;
    assert!(matches!(
        Transfer { sources, label, is_exact: false, threads: 1, pace }.to(&far.store),
        Err(Error::CalledOff)
    ));
    assert_eq!(far.store.ids().unwrap(), []);
    let abandoned = far.snapshot();
    assert_eq!(transfer(sources, label, &far).unwrap() / CHUNK_BYTES as u64, 4);
    far.restore(label.id, &full_chunks(0..10)).unwrap();
    abandoned.save(&[]);
    abandoned.remove(&[label.id]).unwrap();
    assert_eq!(abandoned.space(), 0);
}

#[test]
fn two_damaged_copies_make_a_whole_one_and_damage_never_spreads() {
    let (one, chunks) = (Fixture::new(), full_chunks(0..4));
    let label = saved(&one, &chunks);
    let (other, third) = (one.snapshot(), Fixture::new());
    flip_bit(&one.files_ending("pack")[0], 10);
    flip_bit(&other.files_ending("pack")[0], 3 * CHUNK_BYTES as u64);
    assert!(transfer(&sources(&[&one]), &label, &third).unwrap_err().is_damage());
    assert_eq!(third.space(), 0);
    restore(&sources(&[&one, &other]), &label, &one.access, &chunks).unwrap();
    transfer(&sources(&[&one, &other]), &label, &one).unwrap();
    one.remove(&[]).unwrap();
    assert_eq!((one.files().len(), one.damaged()), (2, vec![]));
}

#[test]
fn another_checkpoint_with_the_same_number_is_never_taken_for_it() {
    let (stale, right) = (Fixture::new(), Fixture::new());
    stale.save(&full_chunks(0..1));
    let label = saved(&right, &full_chunks(1..3));
    assert!(restore(&sources(&[&stale]), &label, &right.access, &[]).unwrap_err().is_damage());
    transfer(&sources(&[&stale, &right]), &label, &stale).unwrap();
    stale.restore(label.id, &full_chunks(1..3)).unwrap();
}

#[test]
fn any_one_member_of_a_group_is_made_again_from_parity() {
    for (count, key) in [(2, None), (3, Some(Key::new(b"key"))), (8, None)] {
        // Members differ in how much they have, and the last has next to nothing.
        let contents = |member: u64| -> Chunks {
            let length = |seed| if seed % 3 == 0 { CHUNK_BYTES } else { 1 + seed as usize * 997 };
            (0..(count - 1 - member).min(2) * 40).map(|seed| noise(1000 * member + seed, length(seed))).collect()
        };
        let members: Vec<_> = (0..count).map(|_| Fixture::with_key(key.clone())).collect();
        let holders: Vec<_> = (0..count).map(|_| Fixture::new()).collect();
        let parity = Label { id: CheckpointId(1), summary: b"parity".to_vec().into() };
        let group = Group {
            members: members
                .iter()
                .zip(0..)
                .map(|(own, member)| Copies { sources: sources(&[own]), label: saved(own, &contents(member)) })
                .collect(),
            holders: holders.iter().map(|own| Copies { sources: sources(&[own]), label: parity.clone() }).collect(),
        };
        holders.iter().enumerate().for_each(|(holder, own)| group.protect(holder, &own.store, 2, &|| ()).unwrap());
        let [data, overhead] = [&members, &holders].map(|all| all.iter().map(Fixture::space).sum::<u64>());
        assert!(count < 8 || overhead < data / 3, "{overhead} bytes of parity for {data}");
        let without = |lost: &[usize]| {
            let mut group = group.clone();
            lost.iter().for_each(|lost| {
                [&mut group.members, &mut group.holders].into_iter().for_each(|all| all[*lost].sources.clear())
            });
            vec![Arc::new(Parity { group, lost: lost[0] }) as _]
        };
        for lost in 0..count as usize {
            let (label, new) = (&group.members[lost].label, Fixture::with_key(key.clone()));
            transfer(&without(&[lost]), label, &new).unwrap();
            new.restore(label.id, &contents(lost as u64)).unwrap();
        }
        assert!(transfer(&without(&[0, 1]), &group.members[0].label, &Fixture::new()).unwrap_err().is_damage());
    }
}

#[test]
fn an_exact_transfer_brings_the_very_bytes_that_parity_covers() {
    let (key, chunks) = (Some(Key::new(b"key")), full_chunks(0..3));
    let (near, far) = (Fixture::with_key(key.clone()), Fixture::with_key(key));
    far.save(&chunks);
    near.save(&[]);
    let (label, sources) = (&saved(&near, &chunks), &sources(&[&near]));
    assert_eq!(transfer(sources, label, &far).unwrap(), 0);
    assert!(
        Transfer { sources, label, is_exact: true, threads: 1, pace: &|_| true }.to(&far.store).unwrap()
            > 3 * CHUNK_BYTES as u64
    );
}
