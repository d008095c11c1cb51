//! Small files and directories that only their owner may use.

use std::fs;
use std::path::Path;

use minicbor::bytes::{ByteSlice, ByteVec};

use crate::error::Context;
use crate::file::{self, Draft, Input};
pub use crate::planted::{check_way, is_anchored};
use crate::record::{self, Kind};
use crate::{Result, Trust};

/// Creates a directory, and any missing above it, with mode 0700. One that exists is left as it is.
pub fn create_dir(path: &Path) -> Result<()> {
    let parent = file::parent(path);
    if matches!(parent.try_exists(), Ok(false)) {
        create_dir(parent)?;
    }
    if file::make_dir(path)? {
        // A shared parent may allow creating entries but not the read access that syncing takes.
        let _ = file::sync_dir(parent);
    }
    Ok(())
}

/// The same where others may write. One of them may be quicker, so the way is checked before and after.
pub fn create_dir_among_others(path: &Path, trust: Trust) -> Result<()> {
    trust.check_way(path).and_then(|()| create_dir(path)).and_then(|()| trust.check_way(path))
}

/// Refuses a file or directory that another user owns or may write, unless anyone is trusted.
pub fn check(path: &Path, trust: Trust) -> Result<()> {
    trust.admit(path, &fs::metadata(path).cannot("examine", path)?)
}

/// Replaces a file atomically and durably. Meanwhile a hidden file, `.*.tmp`, lies beside it.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let dir = file::parent(path);
    let draft = Draft::create(dir)?;
    draft.write_at(&record::encode(Kind::Private, <&ByteSlice>::from(bytes), path)?, 0)?;
    draft.sync()?;
    draft.publish(path)?;
    file::sync_dir(dir)
}

/// Removes what a [`write()`] that was killed has left in a directory.
pub fn remove_drafts(dir: &Path, trust: Trust) -> Result<()> {
    let is_draft = |name: &&String| Draft::is_name(name);
    file::list(dir, trust)?.iter().filter(is_draft).try_for_each(|name| file::delete(&dir.join(name)).map(drop))
}

/// Reads and verifies what [`write()`] wrote; `None` if there is no such file.
pub fn read(path: &Path, trust: Trust) -> Result<Option<Vec<u8>>> {
    let Some(input) = Input::open(path, trust)? else { return Ok(None) };
    let bytes: ByteVec = record::read_last(&input, Kind::Private, 0..input.len)?;
    Ok(Some(bytes.into()))
}

/// Durably removes a file, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    file::delete(path).and_then(|_| file::sync_dir(file::parent(path)))
}

/// Durably renames a file within its directory, if it is there.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    crate::error::if_present(fs::rename(from, to)).cannot("rename", from)?;
    file::sync_dir(file::parent(to))
}
