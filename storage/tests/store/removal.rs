//! Removing checkpoints and clearing up after kills.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use ckpt_storage::{CHUNK_BYTES, CheckpointId};

use crate::fixture::{Fixture, flip_bit, full_chunks, id_of, noise, put_all};

#[test]
fn numbers_are_not_given_again_after_all_are_removed() {
    let fixture = Fixture::new();
    for number in 1..4 {
        let id = fixture.save(&[noise(number, 100)]);
        assert_eq!(id, CheckpointId(number));
        fixture.remove(&[id]).unwrap();
        assert_eq!((fixture.files().len(), fixture.space()), (1, 0));
    }
}

#[test]
fn a_mostly_dead_pack_is_repacked() {
    let fixture = Fixture::new();
    let first = fixture.save(&full_chunks(0..10));
    let second = fixture.save(&full_chunks(7..11));
    let before = fixture.space();
    assert_eq!(fixture.remove(&[first]).unwrap(), before - fixture.space());
    assert_eq!(fixture.space() / CHUNK_BYTES as u64, 4);
    fixture.restore(second, &full_chunks(7..11)).unwrap();
}

#[test]
fn space_and_files_stay_bounded_when_each_checkpoint_leaves_a_little_behind() {
    let fixture = Fixture::new();
    let mut chunks = vec![Vec::new()];
    for turn in 1..=120 {
        chunks[0] = noise(turn, 100_000);
        chunks.push(noise(1000 + turn, 100));
        let id = fixture.save(&chunks);
        fixture.remove(&[CheckpointId(id.0 - 1)]).unwrap();
        assert!(fixture.space() < 1_500_000 && fixture.files().len() < 40);
    }
    fixture.restore(CheckpointId(120), &chunks).unwrap();
}

#[test]
fn small_packs_are_merged_and_a_reader_copes_with_many() {
    let fixture = Fixture::new();
    let chunks: Vec<_> = (0..40).map(|seed| noise(seed, 5000)).collect();
    let ids: Vec<_> = (1..=40).map(|count| fixture.save(&chunks[..count])).collect();
    fixture.restore(ids[39], &chunks).unwrap();
    let reader = fixture.reader(ids[39]).unwrap();
    fixture.remove(&ids[..1]).unwrap();
    assert_eq!(fixture.files_ending("pack").len(), 1);

    // Most packs that the reader knows are gone, and it had too few descriptors to hold them open.
    let (mut lane, mut out) = (reader.lane(), [0; 5000]);
    for chunk in &chunks {
        lane.get(id_of(chunk), &mut out).unwrap();
        assert_eq!(out[..], chunk[..]);
    }
}

#[test]
fn what_a_dropped_or_killed_writer_leaves_is_cleared() {
    let fixture = Fixture::new();
    let first = fixture.save(&full_chunks(0..1));
    let files = fixture.files();
    let chunks = full_chunks(0..40);
    let begin = || {
        let writer = fixture.begin();
        put_all(&writer, &chunks);
        writer
    };

    let writer = begin();
    let mut killed = vec![fixture.snapshot()];
    drop(writer);
    assert_eq!(fixture.files(), files);
    let summary = |_| {
        killed.push(fixture.snapshot());
        Vec::new()
    };
    begin().commit(b"body", summary).unwrap();

    for killed in killed {
        assert!(killed.files().len() > files.len());
        assert_eq!((killed.store.ids().unwrap(), killed.damaged()), (vec![first], vec![]));
        let carried_on = killed.snapshot();
        let next = carried_on.save(&chunks);
        carried_on.remove(&[]).unwrap();
        carried_on.restore(next, &chunks).unwrap();

        killed.remove(&[]).unwrap();
        assert_eq!(killed.files().len(), files.len());
        killed.restore(first, &chunks[..1]).unwrap();
    }
}

#[test]
fn a_killed_removal_is_finished_by_the_next() {
    let before = Fixture::new();
    let first = before.save(&full_chunks(0..10));
    let second = before.save(&full_chunks(7..11));
    let after = before.snapshot();
    after.remove(&[first]).unwrap();
    fs::rename(before.manifest(first), before.manifest(first).with_extension("removed")).unwrap();

    for repacked in [false, true] {
        let killed = before.snapshot();
        if repacked {
            killed.add_files_of(&after);
        }
        assert_eq!((killed.store.ids().unwrap(), killed.damaged()), (vec![second], vec![]));
        killed.remove(&[]).unwrap();
        killed.restore(second, &full_chunks(7..11)).unwrap();
        assert_eq!(killed.space(), after.space());
    }
}

#[test]
fn an_unreadable_manifest_keeps_its_data_but_no_later_data() {
    let fixture = Fixture::new();
    let first = fixture.save(&full_chunks(0..8));
    let unreadable = fixture.save(&full_chunks(6..9));
    let later = fixture.save(&full_chunks(20..24));
    flip_bit(&fixture.manifest(unreadable), 20);
    assert_eq!(fixture.remove(&[first, later]).unwrap() / CHUNK_BYTES as u64, 4);
    flip_bit(&fixture.manifest(unreadable), 20);
    fixture.restore(unreadable, &full_chunks(6..9)).unwrap();

    flip_bit(&fixture.manifest(unreadable), 20);
    fixture.remove(&[unreadable]).unwrap();
    assert_eq!(fixture.space(), 0);
}

#[test]
fn verify_finds_no_damage_beside_writing_and_repacking() {
    let fixture = Fixture::new();
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let mutator = scope.spawn(|| {
            for turn in 0..25 {
                let id = fixture.save(&full_chunks((0..2).chain(10 + turn * 3..16 + turn * 3)));
                fixture.remove(&[CheckpointId(id.0 - 1)]).unwrap();
            }
        });
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                assert_eq!(fixture.damaged(), []);
            }
        });
        let outcome = mutator.join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert!(fixture.files_ending("damaged").is_empty());
}
