//! A store in a temporary directory, and repeatable data for it.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ckpt_storage::{CHUNK_BYTES, CheckpointId, ChunkId, Result, Store, Trust, Writer, private};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

pub type Chunks = Vec<Vec<u8>>;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Incompressible bytes.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// One incompressible chunk of the greatest length for each seed.
pub fn full_chunks(seeds: impl IntoIterator<Item = u64>) -> Chunks {
    seeds.into_iter().map(|seed| noise(seed, CHUNK_BYTES)).collect()
}

pub fn put_all(writer: &Writer, chunks: &[Vec<u8>]) -> Vec<ChunkId> {
    let mut lane = writer.lane();
    chunks.iter().map(|chunk| lane.put(chunk).unwrap()).collect()
}

pub fn flip_bit(path: &Path, offset: u64) {
    let file = fs::File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1 << (offset % 8)], offset).unwrap();
}

pub fn truncate(path: &Path, len: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(len).unwrap();
}

pub fn len(path: &Path) -> u64 {
    fs::metadata(path).unwrap().len()
}

pub struct Fixture {
    pub dir: TempDir,
    pub store: Store,
}

impl Fixture {
    pub fn new() -> Self {
        let dir = tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700)).tempdir();
        let dir = dir.unwrap();
        Self { store: Store::open(dir.path(), Trust::OwnerOnly).unwrap(), dir }
    }

    /// What a kill at this moment would leave, in another place.
    pub fn snapshot(&self) -> Self {
        let copy = Self::new();
        copy.add_files_of(self);
        copy
    }

    pub fn add_files_of(&self, other: &Self) {
        for file in other.files() {
            let target = self.dir.path().join(file.strip_prefix(other.dir.path()).unwrap());
            private::create_dir(target.parent().unwrap()).unwrap();
            fs::copy(file, target).unwrap();
        }
    }

    /// Commits the chunks with their ids as the body.
    pub fn save(&self, chunks: &[Vec<u8>]) -> CheckpointId {
        let writer = self.store.writer().unwrap();
        let body = minicbor::to_vec(put_all(&writer, chunks)).unwrap();
        writer.commit(&body, |added| added.to_le_bytes().into()).unwrap()
    }

    /// The bytes that a checkpoint from `save` was said to add.
    pub fn added(&self, id: CheckpointId) -> u64 {
        u64::from_le_bytes(self.store.summary(id).unwrap().try_into().unwrap())
    }

    /// Panics on wrong data; an error is the store's refusal.
    pub fn restore(&self, id: CheckpointId, chunks: &[Vec<u8>]) -> Result<()> {
        let reader = self.store.reader(id)?;
        reader.prefetch();
        let ids: Vec<ChunkId> = minicbor::decode(reader.body()).unwrap();
        assert_eq!(ids.len(), chunks.len());
        let mut lane = reader.lane();
        for (id, chunk) in ids.into_iter().zip(chunks) {
            let mut out = vec![0xa5; chunk.len()];
            lane.get(id, &mut out)?;
            assert!(out == *chunk, "wrong bytes for {id}");
        }
        Ok(())
    }

    pub fn damaged(&self) -> Vec<CheckpointId> {
        let report = self.store.verify(&|_, _| ()).unwrap();
        report.into_iter().inspect(|(_, error)| assert!(error.is_damage(), "{error}")).map(|(id, _)| id).collect()
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let dirs = ["manifests", "packs"].into_iter().flat_map(|name| fs::read_dir(self.dir.path().join(name)));
        let mut files: Vec<_> = dirs.flatten().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files
    }

    pub fn files_ending(&self, extension: &str) -> Vec<PathBuf> {
        self.files().into_iter().filter(|file| file.extension().unwrap() == extension).collect()
    }

    pub fn manifest(&self, id: CheckpointId) -> PathBuf {
        self.dir.path().join(format!("manifests/{id}.manifest"))
    }

    pub fn space(&self) -> u64 {
        self.files().iter().map(|file| len(file)).sum()
    }
}
