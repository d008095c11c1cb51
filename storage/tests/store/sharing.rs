//! Several writers in one checkpoint, and several parties at one store.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use ckpt_storage::{CHUNK_BYTES, CheckpointId, ChunkId, Error, Reader, Standing, Transfer, Writer};

use crate::fixture::{Fixture, full_chunks, noise, put_all, sources};

#[test]
fn writers_fill_one_pack_and_store_what_they_have_in_common_once() {
    let (fixture, writers) = (Fixture::new(), 6);
    let own = |number: u32| {
        (0..30)
            .map(|seed| noise(1000 * u64::from(number + 1) + seed, 50_001))
            .chain(full_chunks(0..20))
            .collect::<Vec<_>>()
    };
    let batch = fixture.store.begin(CheckpointId(1)).unwrap();
    let write = |number| {
        let (invitation, descriptors) = batch.invite(64, Duration::MAX).unwrap();
        let writer = Writer::join(&invitation, descriptors, &fixture.access).unwrap();
        let body = minicbor::to_vec(put_all(&writer, &own(number))).unwrap();
        writer.finish(number, &body).unwrap()
    };
    let parts = thread::scope(|scope| {
        let threads: Vec<_> = (0..writers).map(|number| scope.spawn(move || write(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let label = batch.commit(parts, |_| Vec::new()).unwrap();
    assert_eq!((fixture.files().len(), fixture.damaged()), (2, vec![]));
    assert!(fixture.space() < u64::from(writers) * 30 * 51_000 + 21 * CHUNK_BYTES as u64);
    for number in 0..writers {
        let reader = Reader::open(&sources(&[&fixture]), &label, number, &fixture.access).unwrap();
        for (id, chunk) in minicbor::decode::<Vec<ChunkId>>(reader.body()).unwrap().into_iter().zip(own(number)) {
            let mut out = vec![0; chunk.len()];
            reader.lane().get(id, &mut out).unwrap();
            assert!(out == chunk);
        }
    }
}

#[test]
fn a_checkpoint_that_counts_on_a_writer_who_has_died_is_not_committed() {
    let fixture = Fixture::new();
    let batch = fixture.store.begin(CheckpointId(1)).unwrap();
    let [dying, living] = [(); 2].map(|()| batch.writer(Duration::MAX).unwrap());
    [&dying, &living].into_iter().for_each(|writer| _ = put_all(writer, &full_chunks(0..2)));
    drop(dying);
    assert!(batch.commit(vec![living.finish(0, b"").unwrap()], |_| Vec::new()).is_err());
    assert_eq!(fixture.files(), Vec::<std::path::PathBuf>::new());
}

#[test]
fn a_writer_that_builds_on_what_is_pruned_meanwhile_fails() {
    let fixture = Fixture::new();
    let first = fixture.save(&full_chunks(0..4));
    let overtaken = fixture.begin();
    put_all(&overtaken, &full_chunks(0..5));
    fixture.remove(&[first]).unwrap();
    assert!(matches!(overtaken.commit(b"", |_| Vec::new()), Err(Error::Displaced { .. })));
    assert_eq!(fixture.space(), 0);
}

/// Each displaces the others at will, as an owner does that has been taken for dead.
#[test]
fn whatever_is_committed_among_rival_writers_and_pruners_is_whole() {
    let (fixture, origin, done) = (Fixture::new(), Fixture::new(), AtomicBool::new(false));
    let contents = |turn: u64| full_chunks((turn % 3)..6 + turn % 5);
    let labels: Vec<_> = (1..=40).map(|turn| origin.store.label(origin.save(&contents(turn))).unwrap()).collect();
    thread::scope(|scope| {
        scope.spawn(|| {
            for pause in (0..10).cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
                let newest = fixture.store.ids().unwrap().pop();
                let _ = fixture.store.retain(|id| Some(id) >= newest);
                thread::sleep(Duration::from_micros(200 << pause));
            }
        });
        let outcome = scope
            .spawn(|| {
                for label in &labels {
                    let transfer =
                        Transfer { sources: &sources(&[&origin]), label, is_exact: false, threads: 1, pace: &|_| true };
                    let standing = if label.id.0 % 2 == 0 { Standing::Owner } else { Standing::Background };
                    while transfer.to(&fixture.store.with_standing(standing)).is_err() {
                        assert_eq!(fixture.damaged(), []);
                    }
                    fixture.restore(label.id, &contents(label.id.0)).unwrap();
                    assert_eq!(fixture.damaged(), []);
                }
            })
            .join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_guest_waits_for_an_owner_that_lives() {
    let fixture = Fixture::new();
    let (begun, chunks) = (fixture.begin(), full_chunks(0..2));
    let body = minicbor::to_vec(put_all(&begun, &chunks)).unwrap();
    let id = thread::scope(|scope| {
        scope.spawn(|| fixture.store.with_standing(Standing::Guest { owner_lives: true }).retain(|_| true).unwrap());
        thread::sleep(Duration::from_millis(100));
        begun.commit(&body, |_| Vec::new()).unwrap()
    });
    fixture.restore(id, &chunks).unwrap();
}
