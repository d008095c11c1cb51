//! Files that are private, appear whole or not at all, and leave room on the disk.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::libc;
use nix::sys::statvfs::fstatvfs;
use tempfile::NamedTempFile;

use crate::error::{Context, if_present};
use crate::{Error, Result, Trust};

/// A trusted file, open for reading.
pub(crate) struct Input {
    pub file: File,
    pub path: PathBuf,
    pub len: u64,
}

impl Input {
    /// `None` if there is no such file.
    pub fn open(path: &Path, trust: Trust) -> Result<Option<Self>> {
        // Without `O_NONBLOCK`, a FIFO in the file's place hangs the caller.
        let opened = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let Some(file) = if_present(opened).cannot("open", path)? else { return Ok(None) };
        let metadata = file.metadata().reading(path)?;
        trust.admit(path, &metadata)?;
        if !metadata.is_file() {
            return Err(Error::damaged(path, "it is not a regular file"));
        }
        Ok(Some(Self { file, path: path.into(), len: metadata.len() }))
    }

    pub fn read_at(&self, out: &mut [u8], offset: u64) -> Result<()> {
        self.file.read_exact_at(out, offset).reading(&self.path)
    }
}

/// A file under a temporary name, removed when dropped unless it has been published.
pub(crate) struct Draft(NamedTempFile);

impl Draft {
    pub fn create(dir: &Path) -> Result<Self> {
        let file = tempfile::Builder::new().suffix(".tmp").prefix(".").rand_bytes(12).tempfile_in(dir);
        let file = file.cannot("create a file in", dir)?;
        set_mode(file.as_file(), 0o600, file.path())?;
        Ok(Self(file))
    }

    pub fn is_name(name: &str) -> bool {
        name.strip_prefix('.').and_then(|name| name.strip_suffix(".tmp")).is_some_and(|random| random.len() == 12)
    }

    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file().write_all_at(bytes, offset).cannot("write", self.path())
    }

    pub fn sync(&self) -> Result<()> {
        self.file().sync_all().cannot("sync", self.path())
    }

    /// Renames a draft that has been synced. The name is durable once its directory is synced too.
    pub fn publish(&self, path: &Path) -> Result<()> {
        fs::rename(self.path(), path).cannot("create", path)
    }
}

/// Fails if `bytes` more would take space that is left for the job's own output.
pub(crate) fn check_room(file: &File, dir: &Path, bytes: u64) -> Result<()> {
    // A file system that does not tell its size still reports `ENOSPC`.
    let Some(disk) = fstatvfs(file).ok().filter(|disk| disk.blocks() > 0) else { return Ok(()) };
    let [size, free] = [disk.blocks(), disk.blocks_available()].map(|n| n.saturating_mul(disk.fragment_size()));
    let reserve = reserve(size);
    if free >= bytes.saturating_add(reserve) {
        return Ok(());
    }
    let cause = format!("it would leave the job less than {} MiB of the file system", reserve >> 20);
    Err(Error::NoSpace { path: dir.into(), cause })
}

/// The bytes that are left free for the job on a file system of this size.
pub fn reserve(file_system_bytes: u64) -> u64 {
    (file_system_bytes / 50).clamp(4 << 20, 256 << 20)
}

/// Sets what the umask may have taken away. Some file systems have no modes to set.
fn set_mode(file: &File, mode: u32, path: &Path) -> Result<()> {
    if file.metadata().cannot("examine", path)?.mode() & mode == mode {
        return Ok(());
    }
    file.set_permissions(Permissions::from_mode(mode)).cannot("set the mode of", path)
}

/// Creates an empty file whose name is all that it says.
pub(crate) fn create_empty(path: &Path) -> Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).cannot("create", path)?;
    set_mode(&file, 0o600, path)
}

/// Whether the directory is new. If so, it is durable once its parent is synced.
pub(crate) fn make_dir(path: &Path) -> Result<bool> {
    match DirBuilder::new().mode(0o700).create(path) {
        Ok(()) => {
            fs::set_permissions(path, Permissions::from_mode(0o700)).cannot("set the mode of", path).map(|()| true)
        }
        Err(_) if path.is_dir() => Ok(false),
        Err(error) => Err(error).cannot("create", path),
    }
}

pub(crate) fn sync_dir(path: &Path) -> Result<()> {
    match File::open(path).and_then(|dir| dir.sync_all()) {
        // Some network file systems change directories synchronously and refuse the call.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => Ok(()),
        other => other.cannot("sync", path),
    }
}

/// The names in a trusted directory, sorted; none if it does not exist.
pub(crate) fn list(dir: &Path, trust: Trust) -> Result<Vec<String>> {
    let Some(metadata) = if_present(fs::metadata(dir)).cannot("examine", dir)? else { return Ok(Vec::new()) };
    trust.admit(dir, &metadata)?;
    let mut names = Vec::new();
    for entry in fs::read_dir(dir).cannot("list", dir)? {
        names.extend(entry.cannot("list", dir)?.file_name().into_string());
    }
    names.sort_unstable();
    Ok(names)
}

/// Returns the length that the file had, or zero if there was none.
pub(crate) fn delete(path: &Path) -> Result<u64> {
    let len = fs::symlink_metadata(path).map_or(0, |metadata| metadata.len());
    if_present(fs::remove_file(path)).cannot("remove", path)?;
    Ok(len)
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_is_a_fiftieth_within_bounds() {
        assert_eq!([100 << 20, 5000 << 20, 1 << 50].map(reserve), [4 << 20, 100 << 20, 256 << 20]);
    }

    #[test]
    fn more_than_the_disk_holds_is_refused_and_is_not_damage() {
        let error = check_room(&tempfile::tempfile().unwrap(), Path::new("store"), u64::MAX).unwrap_err();
        assert!(matches!(error, Error::NoSpace { .. }) && !error.is_damage(), "{error}");
    }
}
