//! Where the project's files are.
//!
//! An unprivileged user may be unable to read the checkout, so `scripts/unprivileged` copies what the tests need to
//! the folder that it names in `TEST_STAGE`.

use std::env;
use std::path::PathBuf;

fn stage() -> Option<PathBuf> {
    env::var_os("TEST_STAGE").map(PathBuf::from)
}

/// A file of `tests/`, `test-programs/` or `scripts/`, given by its path in the repository.
pub fn source(path: &str) -> PathBuf {
    stage().unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into()).join(path)
}

/// The folder of `ckpt` and `ckpt-run`.
pub fn binaries() -> PathBuf {
    stage().map_or_else(|| PathBuf::from(env!("CARGO_BIN_EXE_ckpt")).with_file_name(""), |stage| stage.join("bin"))
}
