//! Modes, trust, and small private files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ckpt_storage::{Access, Reader, Store, Trust, private};
use nix::unistd::geteuid;

use crate::fixture::{Fixture, flip_bit, len, noise};

#[test]
fn what_others_may_write_is_refused_by_name_unless_trusted() {
    let fixture = Fixture::new();
    let id = fixture.save(&[noise(1, 100)]);
    let dir = fixture.dir.path();
    let open = |trust| {
        let access = Access { trust, key: None };
        let store = Store::at(dir, "", &access);
        private::check(dir, trust).and(store.ids())?;
        Reader::open(&vec![std::sync::Arc::new(store.clone()) as _], &store.label(id)?, 0, &access).map(drop)
    };
    for path in fixture.files().into_iter().chain([dir.into(), dir.join("packs"), dir.join("manifests")]) {
        let original = fs::metadata(&path).unwrap().permissions();
        for bit in [0o020, 0o002] {
            fs::set_permissions(&path, Permissions::from_mode(original.mode() | bit)).unwrap();
            let error = open(Trust::OwnerOnly).unwrap_err();
            let message = error.to_string();
            assert!(message.starts_with(&format!("{} ", path.display())) && message.contains("--trust"), "{message}");
            assert!(!error.is_damage());
            open(Trust::Anyone).unwrap();
        }
        fs::set_permissions(&path, original).unwrap();
    }
}

#[test]
fn what_another_user_owns_is_refused() {
    let fixture = Fixture::new();
    let foreign = if geteuid().is_root() {
        std::os::unix::fs::chown(fixture.dir.path(), Some(1), None).unwrap();
        fixture.dir.path()
    } else {
        Path::new("/")
    };
    assert!(private::check(foreign, Trust::OwnerOnly).unwrap_err().to_string().contains("another user"));
    private::check(foreign, Trust::Anyone).unwrap();
}

#[test]
fn a_private_file_is_replaced_whole_and_checked() {
    let fixture = Fixture::new();
    let path = fixture.dir.path().join("job");
    assert_eq!(private::read(&path, Trust::OwnerOnly).unwrap(), None);
    for bytes in [&b""[..], b"some bytes"] {
        private::write(&path, bytes).unwrap();
        assert_eq!(private::read(&path, Trust::OwnerOnly).unwrap().unwrap(), bytes);
    }
    assert_eq!(fixture.dir.path().read_dir().unwrap().count(), 1);
    for offset in 0..len(&path) {
        flip_bit(&path, offset);
        assert!(private::read(&path, Trust::OwnerOnly).unwrap_err().is_damage());
        flip_bit(&path, offset);
    }
}
