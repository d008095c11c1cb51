//! Reading ahead changes neither what is read nor what is found to be damaged.

use std::fs::File;

use ckpt_storage::{CHUNK_BYTES, CheckpointId, Key, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::fixture::{Chunks, Fixture, flip_bit, full_chunks, noise};

const LANES: usize = 3;

/// Announces the chunks in their order, and has each lane read its share of `order`.
fn read(fixture: &Fixture, id: CheckpointId, chunks: &Chunks, order: &[usize]) -> Result<()> {
    let reader = fixture.reader(id)?;
    for pack in fixture.files_ending("pack") {
        posix_fadvise(File::open(pack).unwrap(), 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    }
    let inflow = reader.inflow(chunks.iter().map(|chunk| reader.id_of(chunk)), LANES);
    let share = |first: usize| {
        let (mut lane, mut out) = (reader.lane().fed_by(&inflow), vec![0; CHUNK_BYTES]);
        order.iter().skip(first).step_by(LANES).try_for_each(|place| {
            lane.get(reader.id_of(&chunks[*place]), &mut out).map(|()| assert!(out == chunks[*place], "chunk {place}"))
        })
    };
    std::thread::scope(|scope| {
        let lanes: [_; LANES] = std::array::from_fn(|first| scope.spawn(move || share(first)));
        lanes.into_iter().try_for_each(|lane| lane.join().unwrap())
    })
}

#[test]
fn chunks_come_whole_in_any_order_and_damage_is_named() {
    let key_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key_file, noise(0, 32)).unwrap();
    for key in [None, Some(Key::read(key_file.path()).unwrap())] {
        let (fixture, chunks) = (Fixture::with_key(key), full_chunks(0..100));
        let (id, forwards) = (fixture.save(&chunks), Vec::from_iter(0..chunks.len()));
        let backwards = forwards.iter().rev().copied().collect();
        let scattered_twice = (0..200).map(|turn| turn * 37 % 100).collect();
        for order in [&forwards, &backwards, &scattered_twice] {
            read(&fixture, id, &chunks, order).unwrap();
        }
        flip_bit(&fixture.files_ending("pack")[0], 5 << 20);
        assert!(read(&fixture, id, &chunks, &forwards).unwrap_err().is_damage());
    }
}
