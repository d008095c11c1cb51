//! Mutants of everything that a store holds: as they lie, and with their checksums made right again.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use minicbor::encode::{Encode, Encoder, Write};

use crate::codec;
use crate::manifest::{Manifest, State};
use crate::pack::{Pack, Slot};
use crate::record::{self, Kind};
use crate::*;

const ID: CheckpointId = CheckpointId(1);

/// Bytes that stand for CBOR, whatever they are.
struct Verbatim<'a>(&'a [u8]);

impl Encode<()> for Verbatim<'_> {
    fn encode<W: Write>(
        &self,
        out: &mut Encoder<W>,
        _: &mut (),
    ) -> std::result::Result<(), minicbor::encode::Error<W::Error>> {
        out.writer_mut().write_all(self.0).map_err(minicbor::encode::Error::write)
    }
}

fn framed(kind: Kind, content: &[u8]) -> Vec<u8> {
    record::encode(kind, Verbatim(content), Path::new("")).unwrap()
}

fn unframed(kind: Kind, record: &[u8]) -> &[u8] {
    let (before, after) = (framed(kind, &[]).len() - size_of::<record::Checksum>(), size_of::<record::Checksum>());
    &record[before..record.len() - after]
}

/// Between them, they take both layouts and every mode of a plane.
fn chunks(seed: u64) -> Vec<Vec<u8>> {
    let words = |word: &dyn Fn(u64) -> u64| (seed..seed + 4100).flat_map(|at| word(at).to_le_bytes()).collect();
    let noise = |at: u64| ChunkId::from(blake3::hash(&at.to_le_bytes())).words()[0];
    vec![
        format!("step {seed}: converged\n").repeat(500).into_bytes(),
        words(&|at| (at as f64 / 1e4).sin().to_bits()),
        words(&|at| noise(at) & 0x0000_0fff_0000_0fff),
        words(&|at| noise(at) & 0xffff | (noise(at % 7) & 0xff) << 16 | u64::from(at % 999 == 0) << 40),
        noise(seed).to_le_bytes().into(),
    ]
}

struct Specimen {
    _dir: tempfile::TempDir,
    store: Store,
    copies: Copies,
    chunks: Vec<Vec<u8>>,
}

impl Specimen {
    fn empty(key: Option<Key>) -> Self {
        let dir = ckpt_fuzz::scratch();
        let store = Store::at(dir.path(), "", &Access { key, ..Access::default() });
        let label = Label { id: ID, summary: b"summary".to_vec().into() };
        Self { _dir: dir, copies: Copies { sources: vec![Arc::new(store.clone())], label }, store, chunks: Vec::new() }
    }

    fn new(key: Option<Key>, seed: u64) -> Self {
        let specimen = Self { chunks: chunks(seed), ..Self::empty(key) };
        specimen
            .commit(b"body", |writer| specimen.chunks.iter().for_each(|chunk| _ = writer.lane().put(chunk).unwrap()));
        specimen
    }

    fn commit(&self, body: &[u8], fill: impl FnOnce(&Writer)) {
        let batch = self.store.begin(ID).unwrap();
        let writer = batch.writer(Duration::MAX).unwrap();
        fill(&writer);
        batch.commit(vec![writer.finish(0, body).unwrap()], |_| self.copies.label.summary.to_vec()).unwrap();
    }

    fn manifest(&self) -> PathBuf {
        State::Committed.path(&self.store, ID)
    }

    fn pack(&self) -> Pack {
        Pack::list(&self.store).unwrap().remove(0)
    }

    /// Whether all chunks come back as they were.
    fn is_read_from(&self, sources: &Sources) -> Result<bool> {
        let reader = Reader::open(sources, &self.copies.label, 0, &self.store.access)?;
        let mut lane = reader.lane();
        self.chunks.iter().try_fold(true, |is_right, chunk| {
            let mut out = vec![0; chunk.len()];
            lane.get(reader.id_of(chunk), &mut out).map(|()| is_right && out == *chunk)
        })
    }

    /// Lists, verifies and reads the store with these bytes in a file. Only a forger without a key to fear can make a
    /// reader give wrong bytes, and verifying finds those.
    fn accepts(&self, path: &Path, bytes: &[u8]) -> bool {
        fs::write(path, bytes).unwrap();
        let is_verified = self.store.label(ID).is_ok() & self.store.verify(&|_, _| ()).is_ok_and(|bad| bad.is_empty());
        let read = self.is_read_from(&self.copies.sources);
        assert!(!matches!(read, Ok(false)) || !is_verified && self.store.access.key.is_none(), "wrong bytes pass");
        is_verified && read.is_ok()
    }
}

fn with_and_without_a_key(test: impl Fn(&Specimen, &dyn Fn(&str) -> String)) {
    for (key, kind) in [(None, "plain"), (Some(Key::new(b"key")), "sealed")] {
        test(&Specimen::new(key, 0), &|name| format!("{name}, {kind}"));
    }
}

#[test]
fn files_that_have_changed_at_all_are_refused() {
    with_and_without_a_key(|specimen, name| {
        for (path, what) in [(specimen.manifest(), "manifest file"), (specimen.pack().path, "pack file")] {
            let pristine = fs::read(&path).unwrap();
            ckpt_fuzz::run(&name(what), 400, std::slice::from_ref(&pristine), |bytes| {
                let is_accepted = specimen.accepts(&path, bytes);
                assert_eq!(is_accepted, bytes == pristine);
                is_accepted
            });
            fs::write(path, pristine).unwrap();
        }
    });
}

#[test]
fn manifests_with_right_checksums_do_no_harm() {
    with_and_without_a_key(|specimen, name| {
        let (path, bytes) = (specimen.manifest(), fs::read(specimen.manifest()).unwrap());
        let second = bytes.windows(8).rposition(|tag| tag == b"ckptcont").unwrap();
        let (summary, contents) = bytes.split_at(second);
        ckpt_fuzz::run(&name("manifest summary"), 200, &[unframed(Kind::Summary(ID), summary).into()], |cbor| {
            specimen.accepts(&path, &[&framed(Kind::Summary(ID), cbor), contents].concat())
        });
        ckpt_fuzz::run(&name("manifest contents"), 600, &[unframed(Kind::Contents(ID), contents).into()], |cbor| {
            specimen.accepts(&path, &[summary, &framed(Kind::Contents(ID), cbor)].concat())
        });
    });
}

fn pack_of(chunks: &[u8], index: &[u8]) -> Vec<u8> {
    [chunks, &framed(Kind::Index, index), &(chunks.len() as u64).to_le_bytes()].concat()
}

#[test]
fn indexes_with_right_checksums_do_no_harm() {
    with_and_without_a_key(|specimen, name| {
        let (path, bytes) = (specimen.pack().path, fs::read(specimen.pack().path).unwrap());
        let (rest, start) = bytes.split_last_chunk().unwrap();
        let (chunks, index) = rest.split_at(usize::from_le_bytes(*start));
        ckpt_fuzz::run(&name("pack index"), 600, &[unframed(Kind::Index, index).into()], |cbor| {
            specimen.accepts(&path, &pack_of(chunks, cbor))
        });
    });
}

#[test]
fn chunks_with_right_checksums_never_pass_for_others() {
    with_and_without_a_key(|specimen, name| {
        let (pack, bytes) = (specimen.pack(), fs::read(specimen.pack().path).unwrap());
        let slots = pack.slots(Trust::OwnerOnly).unwrap();
        let stored = |slot: &Slot| &bytes[slot.offset as usize..][..slot.entry.stored_len as usize];
        for (victim, slot) in slots.iter().enumerate() {
            ckpt_fuzz::run(&name(&format!("chunk {victim}")), 80, &[stored(slot).into()], |mutant| {
                let (mut chunks, mut index) = (Vec::new(), Vec::new());
                for (number, slot @ Slot { entry, .. }) in slots.iter().enumerate() {
                    let stored = if number == victim { mutant } else { stored(slot) };
                    let entry = Entry::new(entry.id, entry.plain_len as usize, stored);
                    index.push(Slot { offset: chunks.len() as u64, entry });
                    chunks.extend(stored);
                }
                let index = minicbor::to_vec(std::collections::BTreeMap::from([(0, index)])).unwrap();
                specimen.accepts(&pack.path, &pack_of(&chunks, &index))
            });
        }
    });
}

#[test]
fn the_codec_survives_any_chunk() {
    let mut decoder = codec::Decoder::new();
    for (number, mut plain) in chunks(0).into_iter().enumerate() {
        let stored = codec::Encoder::new().encode(&plain).to_vec();
        ckpt_fuzz::run(&format!("codec {number}"), 4000, &[stored], |stored| {
            decoder.decode(stored, &mut plain).is_some()
        });
    }
}

#[test]
fn small_files_that_have_changed_at_all_are_refused() {
    let dir = ckpt_fuzz::scratch();
    let path = dir.path().join("job");
    private::write(&path, b"some bytes").unwrap();
    let pristine = fs::read(&path).unwrap();
    ckpt_fuzz::run("small file", 2000, std::slice::from_ref(&pristine), |bytes| {
        fs::write(&path, bytes).unwrap();
        let is_accepted = private::read(&path, Trust::OwnerOnly).is_ok();
        assert_eq!(is_accepted, bytes == pristine);
        is_accepted
    });
}

#[test]
fn parity_with_any_table_gives_the_right_bytes_or_none() {
    let (members, holders) = ([0, 1, 2].map(|seed| Specimen::new(None, seed)), [(); 3].map(|()| Specimen::empty(None)));
    let copies = |all: &[Specimen]| all.iter().map(|one| one.copies.clone()).collect();
    let group = Group { members: copies(&members), holders: copies(&holders) };
    (0..3).for_each(|holder| group.protect(holder, &holders[holder].store, 1, &|| ()).unwrap());
    let (holder, rebuilt): (_, Sources) = (&holders[1], vec![Arc::new(Parity { group, lost: 0 })]);
    let table =
        Reader::open(&holder.copies.sources, &holder.copies.label, 0, &Access::default()).unwrap().body().to_vec();
    let (rows, first) = (Manifest::read(&holder.store, ID).unwrap().chunks(), holder.pack());
    ckpt_fuzz::run("parity table", 400, &[table], |table| {
        holder.commit(table, |writer| assert!(rows.iter().all(|id| writer.reuse(*id))));
        let read = members[0].is_read_from(&rebuilt);
        let packs = Pack::list(&holder.store).unwrap();
        packs.iter().filter(|pack| pack.path != first.path).for_each(|pack| fs::remove_file(&pack.path).unwrap());
        read.inspect(|is_right| assert!(is_right)).is_ok()
    });
}

#[test]
fn a_body_beyond_the_limit_is_refused_before_it_is_read() {
    let specimen = Specimen::empty(None);
    specimen.commit(&[0; CHUNK_BYTES], |_| ());
    let mut parts = Manifest::read(&specimen.store, ID).unwrap().parts().to_vec();
    parts[0].body = parts[0].body.repeat(100_000);
    let manifest = Manifest::new(&specimen.store, specimen.copies.label.clone(), parts).unwrap();
    fs::write(&manifest.path, manifest.bytes).unwrap();
    let error = specimen.is_read_from(&specimen.copies.sources).unwrap_err();
    assert!(error.is_damage() && error.to_string().contains("2 GiB"), "{error}");
}

#[test]
fn a_manifest_with_a_huge_tail_is_refused_before_it_is_read() {
    let specimen = Specimen::new(None, 0);
    fs::File::options().write(true).open(specimen.manifest()).unwrap().set_len(1 << 40).unwrap();
    let (read, bytes) = ckpt_fuzz::peak_of(|| specimen.is_read_from(&specimen.copies.sources));
    assert!(read.unwrap_err().is_damage() && bytes < 1 << 20, "{bytes} bytes");
}
