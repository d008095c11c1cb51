//! Encryption hides what is stored, and nobody without the key can change it unnoticed.

use std::fs;

use ckpt_storage::{Access, Error, Key, Store};
use twox_hash::XxHash3_128;

use crate::fixture::{Fixture, id_of, noise, restore, sources};

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[test]
fn neither_chunks_nor_their_plain_hashes_are_stored_and_equal_ones_are_still_stored_once() {
    let (fixture, chunks) = (Fixture::with_key(Some(Key::new(b"key"))), [noise(1, 50_000)]);
    let ids = [(); 2].map(|()| fixture.save(&chunks));
    fixture.restore(ids[1], &chunks).unwrap();
    assert!(fixture.added(ids[1]) < 1000);
    for bytes in fixture.files().iter().map(|file| fs::read(file).unwrap()) {
        assert!(
            !contains(&bytes, &chunks[0][100..116]) && !contains(&bytes, &minicbor::to_vec(id_of(&chunks[0])).unwrap())
        );
    }
}

#[test]
fn a_wrong_or_missing_key_is_not_damage() {
    for written in [None, Some(Key::new(b"key"))] {
        let fixture = Fixture::with_key(written.clone());
        let label = fixture.store.label(fixture.save(&[])).unwrap();
        for key in [Some(Key::new(b"other")), written.is_none().then(|| Key::new(b"key"))] {
            let access = Access { key, ..Access::default() };
            assert!(matches!(restore(&sources(&[&fixture]), &label, &access, &[]), Err(Error::WrongKey { .. })));
            assert!(matches!(
                Store::at(fixture.dir.path(), "", &access).verify(&|_, _| ()),
                Err(Error::WrongKey { .. })
            ));
        }
        assert!(fixture.files_ending("damaged").is_empty());
    }
}

/// Sets the checksum of the record at `start` right again, and returns where the record ends.
fn mend_record(bytes: &mut [u8], start: usize, seed: u64) -> usize {
    let end = start + 16 + usize::from_le_bytes(bytes[start + 8..start + 16].try_into().unwrap());
    let checksum = XxHash3_128::oneshot_with_seed(seed, &bytes[start..end]);
    bytes[end..end + 16].copy_from_slice(&checksum.to_le_bytes());
    end + 16
}

#[test]
fn a_change_to_a_manifest_is_found_though_its_checksums_are_right() {
    let (fixture, chunks) = (Fixture::with_key(Some(Key::new(b"key"))), [noise(1, 50), noise(2, 50)]);
    let id = fixture.save(&chunks);
    let pristine = fs::read(fixture.manifest(id)).unwrap();
    let second = mend_record(&mut pristine.clone(), 0, id.0);
    // Each record begins with 16 bytes of frame and 5 of versions.
    for offset in (21..second - 16).chain(second + 21..pristine.len() - 16) {
        let mut bytes = pristine.clone();
        bytes[offset] ^= 1;
        [0, second].into_iter().for_each(|start| _ = mend_record(&mut bytes, start, id.0));
        fs::write(fixture.manifest(id), bytes).unwrap();
        assert!(fixture.restore(id, &chunks).is_err(), "byte {offset}");
    }
}

#[test]
fn a_change_to_a_chunk_is_found_though_its_checksum_is_right() {
    let (fixture, chunks) = (Fixture::with_key(Some(Key::new(b"key"))), [noise(1, 100)]);
    let id = fixture.save(&chunks);
    let (pack, stored) = (fixture.files_ending("pack").remove(0), 100 + Key::OVERHEAD);
    let (mut bytes, chunk) = (fs::read(&pack).unwrap(), minicbor::to_vec(fixture.access.id_of(&chunks[0])).unwrap());
    let checksum = |bytes: &[u8]| {
        XxHash3_128::oneshot_with_seed(u64::from_le_bytes(chunk[2..10].try_into().unwrap()), &bytes[..stored])
            .to_le_bytes()
    };
    let place = bytes.windows(16).position(|window| window == checksum(&bytes)).unwrap();
    bytes[50] ^= 1;
    let (forged, index) = (checksum(&bytes), usize::from_le_bytes(*bytes.last_chunk().unwrap()));
    bytes[place..place + 16].copy_from_slice(&forged);
    mend_record(&mut bytes, index, 0);
    fs::write(pack, bytes).unwrap();
    assert!(fixture.restore(id, &chunks).unwrap_err().to_string().contains("lacks the key"));
}
