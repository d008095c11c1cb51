//! A store in a temporary directory, and repeatable data for it.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ckpt_storage::{
    Access, Batch, CHUNK_BYTES, CheckpointId, ChunkId, Key, Label, Reader, Result, Sources, Store, Writer, private,
};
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

pub fn id_of(chunk: &[u8]) -> ChunkId {
    Access::default().id_of(chunk)
}

pub fn sources(fixtures: &[&Fixture]) -> Sources {
    fixtures.iter().map(|fixture| Arc::new(fixture.store.clone()) as _).collect()
}

/// Panics on wrong data; an error is a refusal.
pub fn restore(sources: &Sources, label: &Label, access: &Access, chunks: &[Vec<u8>]) -> Result<()> {
    let reader = Reader::open(sources, label, 0, access)?;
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

/// A batch with its only writer.
pub struct Begun {
    pub writer: Writer,
    batch: Batch,
}

impl Begun {
    pub fn commit(self, body: &[u8], summary: impl FnOnce(u64) -> Vec<u8>) -> Result<CheckpointId> {
        Ok(self.batch.commit(vec![self.writer.finish(0, body)?], summary)?.id)
    }
}

impl std::ops::Deref for Begun {
    type Target = Writer;

    fn deref(&self) -> &Writer {
        &self.writer
    }
}

pub struct Fixture {
    pub dir: TempDir,
    pub access: Access,
    pub store: Store,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with_key(None)
    }

    pub fn with_key(key: Option<Key>) -> Self {
        let dir = tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700)).tempdir();
        let (dir, access) = (dir.unwrap(), Access { key, ..Access::default() });
        Self { store: Store::at(dir.path(), "", &access), dir, access }
    }

    pub fn begin(&self) -> Begun {
        let batch = self.store.begin(self.store.next_id().unwrap()).unwrap();
        Begun { writer: batch.writer(Duration::MAX).unwrap(), batch }
    }

    pub fn reader(&self, id: CheckpointId) -> Result<Reader> {
        Reader::open(&sources(&[self]), &self.store.label(id)?, 0, &self.access)
    }

    pub fn remove(&self, ids: &[CheckpointId]) -> Result<u64> {
        self.store.retain(|id| !ids.contains(&id))
    }

    /// What a kill at this moment would leave, in another place.
    pub fn snapshot(&self) -> Self {
        let copy = Self::new();
        copy.add_files_of(self);
        copy
    }

    pub fn add_files_of(&self, other: &Self) {
        for entry in fs::read_dir(other.dir.path().join("manifests")).into_iter().flatten() {
            let turn = Some(entry.unwrap().path()).filter(|path| path.is_dir());
            turn.inspect(|turn| {
                private::create_dir(&self.dir.path().join(turn.strip_prefix(other.dir.path()).unwrap())).unwrap()
            });
        }
        for file in other.files() {
            let target = self.dir.path().join(file.strip_prefix(other.dir.path()).unwrap());
            private::create_dir(target.parent().unwrap()).unwrap();
            fs::copy(file, target).unwrap();
        }
    }

    /// Commits the chunks with their ids as the body.
    pub fn save(&self, chunks: &[Vec<u8>]) -> CheckpointId {
        let writer = self.begin();
        let body = minicbor::to_vec(put_all(&writer, chunks)).unwrap();
        writer.commit(&body, |added| added.to_le_bytes().into()).unwrap()
    }

    /// The bytes that a checkpoint from `save` was said to add.
    pub fn added(&self, id: CheckpointId) -> u64 {
        u64::from_le_bytes(self.store.label(id).unwrap().summary.to_vec().try_into().unwrap())
    }

    pub fn restore(&self, id: CheckpointId, chunks: &[Vec<u8>]) -> Result<()> {
        restore(&sources(&[self]), &self.store.label(id)?, &self.access, chunks)
    }

    pub fn damaged(&self) -> Vec<CheckpointId> {
        let report = self.store.verify(&|_, _| ()).unwrap();
        report.into_iter().inspect(|(_, error)| assert!(error.is_damage(), "{error}")).map(|(id, _)| id).collect()
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let inside = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
        let paths = ["manifests", "packs"].into_iter().flat_map(|name| inside(self.dir.path().join(name)));
        let mut files: Vec<_> =
            paths.flat_map(|path| inside(path.clone()).chain([path])).filter(|path| path.is_file()).collect();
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
