//! The umask belongs to the whole process, so this test has one to itself.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ckpt_storage::{Access, CheckpointId, Store, private};
use nix::sys::stat::{Mode, umask};

/// Returns the number of files.
fn check_modes(path: &Path) -> usize {
    let mode = fs::metadata(path).unwrap().mode() & 0o777;
    assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{}", path.display());
    path.read_dir().map_or(1, |entries| entries.map(|entry| check_modes(&entry.unwrap().path())).sum())
}

#[test]
fn modes_do_not_depend_on_the_umask() {
    let scratch = tempfile::tempdir().unwrap();
    for mask in [0, 0o777] {
        umask(Mode::from_bits_truncate(mask));
        let top = scratch.path().join(mask.to_string());
        let dir = top.join("below");
        private::create_dir(&dir).unwrap();
        private::create_dir(&dir).unwrap();
        private::write(&dir.join("job"), b"job").unwrap();
        let store = Store::at(&dir, "some/store", &Access::default());
        for (id, body) in [(1, b"kept"), (2, b"gone")] {
            let batch = store.begin(CheckpointId(id)).unwrap();
            let part = batch.writer(std::time::Duration::MAX).unwrap().finish(0, body).unwrap();
            batch.commit(vec![part], |_| Vec::new()).unwrap();
        }
        store.retain(|id| id.0 == 1).unwrap();
        assert_eq!(check_modes(&top), 4);
    }
}
