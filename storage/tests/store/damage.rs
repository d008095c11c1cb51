//! Damage is found, never returned as data, and never built on.

use std::fs;
use std::path::Path;

use ckpt_storage::{CheckpointId, Error};
use twox_hash::XxHash3_128;

use crate::fixture::{Fixture, flip_bit, full_chunks, id_of, len, noise, put_all, truncate};

/// Applies `harm` at every offset of every file of a small store, one at a time.
fn at_every_offset(harm: impl Fn(&Path, u64)) {
    let fixture = Fixture::new();
    let counters = (0..4096u32).flat_map(u32::to_le_bytes).collect();
    let chunks = [noise(1, 50), b"text ".repeat(100), counters];
    let id = fixture.save(&chunks);
    for file in fixture.files() {
        let pristine = fs::read(&file).unwrap();
        for offset in 0..len(&file) {
            harm(&file, offset);
            let error = fixture.restore(id, &chunks).expect_err("the damage goes unnoticed");
            assert!(error.is_damage() && error.to_string().contains(file.to_str().unwrap()), "{offset}: {error}");
            assert_eq!(fixture.damaged(), [id]);
            fs::write(&file, &pristine).unwrap();
        }
    }
    fixture.restore(id, &chunks).unwrap();
}

#[test]
fn every_flipped_bit_is_found() {
    at_every_offset(flip_bit);
}

#[test]
fn every_truncation_is_found() {
    at_every_offset(truncate);
}

#[test]
fn a_manifest_under_another_number_is_damage() {
    let fixture = Fixture::new();
    let (first, second) = (fixture.save(&[]), fixture.save(&[]));
    fs::copy(fixture.manifest(first), fixture.manifest(second)).unwrap();
    assert!(fixture.store.label(second).unwrap_err().is_damage());
    assert_eq!(fixture.store.ids().unwrap(), [first, second]);
    assert_eq!(fixture.damaged(), [second]);
}

#[test]
fn only_checkpoints_that_need_a_bad_chunk_are_damaged() {
    let fixture = Fixture::new();
    let ids = [0..2, 1..3, 0..3].map(|seeds| fixture.save(&full_chunks(seeds)));
    flip_bit(&fixture.files_ending("pack")[0], 10);
    assert_eq!(fixture.damaged(), [ids[0], ids[2]]);
    fixture.restore(ids[1], &full_chunks(1..3)).unwrap();
}

#[test]
fn known_damage_is_stored_afresh_which_also_heals_older_checkpoints() {
    let chunks = full_chunks(0..3);
    type Harm<'a> = &'a dyn Fn(&Fixture, &Path);
    let harms: [Harm; 5] = [
        &|_, pack| fs::remove_file(pack).unwrap(),
        &|_, pack| truncate(pack, len(pack) / 2),
        &|_, pack| flip_bit(pack, len(pack) - 40),
        &|fixture, pack| {
            flip_bit(pack, 10);
            assert_eq!(fixture.damaged().len(), 1);
        },
        &|fixture, pack| {
            flip_bit(pack, 10);
            assert!(fixture.restore(CheckpointId(1), &chunks).is_err());
        },
    ];
    for harm in harms {
        let fixture = Fixture::new();
        let first = fixture.save(&chunks);
        harm(&fixture, &fixture.files_ending("pack")[0]);
        assert!(!fixture.begin().reuse(id_of(&chunks[0])));
        let second = fixture.save(&chunks);
        assert_eq!(fixture.damaged(), []);
        fixture.restore(first, &chunks).unwrap();
        fixture.remove(&[first]).unwrap();
        fixture.restore(second, &chunks).unwrap();
        assert_eq!(fixture.files().len(), 2, "the bad pack and its mark are gone");
    }
}

#[test]
fn damage_found_during_a_checkpoint_fails_it() {
    let fixture = Fixture::new();
    let first = fixture.save(&full_chunks(0..1));
    let writer = fixture.begin();
    put_all(&writer, &full_chunks(0..2));
    flip_bit(&fixture.files_ending("pack")[0], 10);
    assert_eq!(fixture.damaged(), [first]);
    assert!(writer.commit(b"", |_| Vec::new()).is_err());
    assert_eq!(fixture.store.ids().unwrap(), [first]);
    assert_eq!((fixture.files_ending("pack").len(), fixture.files_ending("tmp").len()), (1, 0));
}

#[test]
fn of_two_copies_the_intact_one_is_read_and_kept() {
    let chunks = full_chunks(0..2);
    for victim in 0..2 {
        let (fixture, twin) = (Fixture::new(), Fixture::new());
        let id = fixture.save(&chunks);
        twin.save(&chunks);
        fixture.add_files_of(&twin);
        flip_bit(&fixture.files_ending("pack")[victim], 10);
        fixture.snapshot().restore(id, &chunks).unwrap();
        fixture.remove(&[fixture.save(&[])]).unwrap();
        fixture.restore(id, &chunks).unwrap();
    }
}

#[test]
fn repacking_stops_at_damage_and_records_it() {
    let fixture = Fixture::new();
    let first = fixture.save(&full_chunks(0..8));
    fixture.save(&full_chunks(0..2));
    flip_bit(&fixture.files_ending("pack")[0], 10);
    fixture.remove(&[first]).unwrap();
    let third = fixture.save(&full_chunks(0..2));
    fixture.restore(third, &full_chunks(0..2)).unwrap();
}

/// Rewrites the record at `start` to say that format 2 wrote it, and that `oldest_reader` can read it.
fn from_the_future(path: &Path, start: usize, seed: u64, oldest_reader: u8) {
    let mut bytes = fs::read(path).unwrap();
    let record = &mut bytes[start..];
    let end = 16 + usize::from_le_bytes(record[8..16].try_into().unwrap());
    record[16..21].copy_from_slice(&[0xa2, 0, 2, 1, oldest_reader]);
    let checksum = XxHash3_128::oneshot_with_seed(seed, &record[..end]);
    record[end..end + 16].copy_from_slice(&checksum.to_le_bytes());
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_newer_format_is_refused_by_name_unless_it_admits_this_reader() {
    let fixture = Fixture::new();
    let id = fixture.save(&[]);
    from_the_future(&fixture.manifest(id), 0, id.0, 1);
    fixture.restore(id, &[]).unwrap();
    from_the_future(&fixture.manifest(id), 0, id.0, 2);
    let error = fixture.restore(id, &[]).unwrap_err();
    assert!(!error.is_damage() && error.to_string().contains("1.manifest is in storage format 2"), "{error}");
}

#[test]
fn a_pack_in_a_newer_format_is_neither_damage_nor_deleted() {
    let fixture = Fixture::new();
    let id = fixture.save(&[]);
    let pack = fixture.files_ending("pack").remove(0);
    let index_at = usize::from_le_bytes(*fs::read(&pack).unwrap().last_chunk().unwrap());
    from_the_future(&pack, index_at, 0, 2);
    assert!(matches!(fixture.restore(id, &[]), Err(Error::NewerFormat { .. })));
    fixture.remove(&[id]).unwrap();
    assert!(pack.exists());
}

#[test]
fn a_small_file_in_a_newer_format_is_refused_by_name() {
    let fixture = Fixture::new();
    let path = fixture.dir.path().join("job");
    ckpt_storage::private::write(&path, b"record").unwrap();
    from_the_future(&path, 0, 0, 2);
    let error = ckpt_storage::private::read(&path, fixture.access.trust).unwrap_err();
    assert!(!error.is_damage() && error.to_string().contains("job is in storage format 2"), "{error}");
}
