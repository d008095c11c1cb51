//! A limit on the size of files makes writes fail without privilege. It holds for the whole process, so this test has
//! one to itself.

use std::time::Duration;

use ckpt_storage::{Access, CHUNK_BYTES, CheckpointId, Store, private};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};

#[test]
fn a_failed_write_fails_the_checkpoint_and_leaves_nothing() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }.unwrap();
    setrlimit(Resource::RLIMIT_FSIZE, 1 << 20, 1 << 20).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().join("store");
    private::create_dir(&dir).unwrap();
    let store = Store::at(&dir, "", &Access::default());
    let mut noise = blake3::Hasher::new().finalize_xof();
    let mut chunk = vec![0; CHUNK_BYTES];

    // The write fails at the very end, in the background, and early enough for `put` to tell.
    for (chunks, put_must_fail) in [(8, false), (20, false), (300, true)] {
        let batch = store.begin(CheckpointId(1)).unwrap();
        let writer = batch.writer(Duration::MAX).unwrap();
        let mut lane = writer.lane();
        let mut put_failed = false;
        for _ in 0..chunks {
            noise.fill(&mut chunk);
            put_failed |= lane.put(&chunk).is_err();
        }
        drop(lane);
        assert!(put_failed || !put_must_fail);
        assert!(writer.finish(0, b"").is_err_and(|error| !error.is_damage()));
        drop(batch);
        assert_eq!(["packs", "manifests/idle"].map(|name| dir.join(name).read_dir().unwrap().count()), [0, 0]);
    }
    store.begin(CheckpointId(1)).unwrap().commit(Vec::new(), |_| Vec::new()).unwrap();
    assert_eq!(store.ids().unwrap(), [CheckpointId(1)]);
}
