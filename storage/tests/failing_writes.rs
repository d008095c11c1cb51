//! A limit on the size of files makes writes fail without privilege. It holds for the whole process, so this test has
//! one to itself.

use ckpt_storage::{CHUNK_BYTES, CheckpointId, Store, Trust, private};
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
    let store = Store::open(&dir, Trust::OwnerOnly).unwrap();
    let mut noise = blake3::Hasher::new().finalize_xof();
    let mut chunk = vec![0; CHUNK_BYTES];

    // The write fails in the commit itself, in the background, and early enough for `put` to tell.
    for (chunks, put_must_fail) in [(8, false), (20, false), (300, true)] {
        let writer = store.writer().unwrap();
        let mut lane = writer.lane();
        let mut put_failed = false;
        for _ in 0..chunks {
            noise.fill(&mut chunk);
            put_failed |= lane.put(&chunk).is_err();
        }
        drop(lane);
        assert!(put_failed || !put_must_fail);
        assert!(!writer.commit(b"", |_| Vec::new()).unwrap_err().is_damage());
        assert_eq!(["packs", "manifests"].map(|name| dir.join(name).read_dir().unwrap().count()), [0, 0]);
    }
    assert_eq!(store.writer().unwrap().commit(b"small", |_| Vec::new()).unwrap(), CheckpointId(1));
}
