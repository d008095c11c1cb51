//! Saving and restoring while nothing goes wrong.

use std::sync::Mutex;
use std::thread;

use ckpt_storage::{CHUNK_BYTES, CheckpointId, is_zero};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::fixture::{Fixture, full_chunks, id_of, noise, put_all};

#[test]
fn looking_at_an_empty_store_writes_nothing() {
    let fixture = Fixture::new();
    assert_eq!(fixture.store.ids().unwrap(), []);
    assert_eq!(fixture.damaged(), []);
    assert_eq!(fixture.remove(&[CheckpointId(1)]).unwrap(), 0);
    assert!(fixture.reader(CheckpointId(1)).is_err());
    assert_eq!(fixture.dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn lanes_that_put_the_same_chunks_store_them_once() {
    let fixture = Fixture::new();
    // More than the writer buffers, so that buffers are used again.
    let chunks = full_chunks(0..240);
    let writer = fixture.begin();
    let ids = thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| put_all(&writer, &chunks));
        }
        put_all(&writer, &chunks)
    });
    let id = writer.commit(&minicbor::to_vec(ids).unwrap(), |added| added.to_le_bytes().into()).unwrap();
    fixture.restore(id, &chunks).unwrap();
    assert!(fixture.space() < 241 * CHUNK_BYTES as u64);
    assert!(fixture.space().abs_diff(fixture.added(id)) < 200);
}

#[test]
fn a_checkpoint_of_reused_chunks_outlives_the_first() {
    let fixture = Fixture::new();
    let chunks = full_chunks(0..4);
    let first = fixture.save(&chunks);
    let writer = fixture.begin();
    let ids: Vec<_> = chunks.iter().map(|chunk| id_of(chunk)).collect();
    assert!(ids.iter().all(|&id| writer.reuse(id)));
    assert!(!writer.reuse(id_of(b"never stored")));
    let second = writer.commit(&minicbor::to_vec(ids).unwrap(), |added| added.to_le_bytes().into()).unwrap();
    assert!(fixture.added(second) < 1000);
    fixture.remove(&[first]).unwrap();
    fixture.snapshot().restore(second, &chunks).unwrap();
}

#[test]
fn a_body_has_any_length_and_is_compressed() {
    let fixture = Fixture::new();
    for body in [Vec::new(), vec![7], noise(1, 1000).repeat(3000)] {
        let id = fixture.begin().commit(&body, |_| Vec::new()).unwrap();
        assert!(fixture.reader(id).unwrap().body() == body);
    }
    assert!(fixture.space() < 100_000);
}

#[test]
fn wrong_lengths_and_foreign_chunks_are_errors_but_not_damage() {
    let fixture = Fixture::new();
    let writer = fixture.begin();
    assert!(writer.lane().put(&[]).is_err());
    assert!(writer.lane().put(&vec![1; CHUNK_BYTES + 1]).is_err());
    let chunk = writer.lane().put(b"abc").unwrap();
    let reader = fixture.reader(writer.commit(b"", |_| Vec::new()).unwrap()).unwrap();
    assert_eq!((reader.stored_len(chunk), reader.stored_len(id_of(b"xyz"))), (Some(3), None));
    assert!(!reader.lane().get(chunk, &mut [0; 4]).unwrap_err().is_damage());
    assert!(!reader.lane().get(id_of(b"xyz"), &mut [0; 3]).unwrap_err().is_damage());
}

#[test]
fn a_reader_works_in_a_forked_child() {
    let fixture = Fixture::new();
    let chunks = [noise(1, 5000).repeat(20)];
    let reader = fixture.reader(fixture.save(&chunks)).unwrap();
    reader.prefetch();
    // SAFETY: the child takes no lock but the allocator's, which libc keeps consistent across `fork`.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let mut out = vec![0; chunks[0].len()];
            let right = reader.lane().get(id_of(&chunks[0]), &mut out).is_ok() && out == chunks[0];
            // SAFETY: `_exit` is always safe to call, and keeps the child out of the test harness.
            unsafe { nix::libc::_exit(i32::from(!right)) }
        }
        ForkResult::Parent { child } => assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0))),
    }
}

#[test]
fn verify_counts_each_shared_chunk_once() {
    let fixture = Fixture::new();
    fixture.save(&full_chunks(0..4));
    fixture.save(&full_chunks(2..6));
    let calls = Mutex::new(Vec::new());
    fixture.store.verify(&|done, total| calls.lock().unwrap().push((done, total))).unwrap();
    let calls = calls.into_inner().unwrap();
    let &(done, total) = calls.last().unwrap();
    assert!(calls.is_sorted() && done == total);
    assert_eq!(total / CHUNK_BYTES as u64, 6);
}

#[test]
fn is_zero_sees_every_byte() {
    for len in [0, 1, 127, 128, 129, 4096, 4100] {
        let mut bytes = vec![0; len];
        assert!(is_zero(&bytes));
        for at in 0..len {
            bytes[at] = 1;
            assert!(!is_zero(&bytes));
            bytes[at] = 0;
        }
    }
}
