//! Names that another user has put in a shared directory, where this one expects something of its own.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;

use crate::{Error, Result};

/// Where a directory belongs to whoever was first after a reboot. Elsewhere it may be a colleague's or a project's.
const TEMPORARY: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// In a user namespace, this stands for root as well as for other users.
const UNMAPPED: u32 = 65534;
/// The kernel follows no more.
const MOST_LINKS: usize = 40;

/// Fails if the way to `path` leads through something that another user may have planted. The path need not exist.
///
/// That is their symbolic link below a directory that others may write in, their file in one that anyone may write in,
/// or their directory in one of the node's temporary ones.
pub fn check_way(path: &Path) -> Result<()> {
    let user = geteuid().as_raw();
    let planted =
        std::path::absolute(path).ok().and_then(|path| find(path, &|found| ![0, user].contains(&found.uid())));
    planted.map_or(Ok(()), |(path, owner)| Err(Error::Planted { path, owner }))
}

/// Whether nobody but this user and root can put something else in the place of a directory.
pub fn is_anchored(dir: &Path) -> bool {
    let is_firm = |step: Metadata| {
        [0, geteuid().as_raw()].contains(&step.uid())
            && (step.mode() & 0o022 == 0 || step.mode() & nix::libc::S_ISVTX != 0)
    };
    dir.canonicalize().is_ok_and(|real| real.ancestors().all(|step| step.metadata().is_ok_and(is_firm)))
}

fn find(mut path: PathBuf, is_foreign: &dyn Fn(&Metadata) -> bool) -> Option<(PathBuf, u32)> {
    'links: for _ in 0..=MOST_LINKS {
        let (mut here, mut parts) = (PathBuf::new(), path.components());
        // The mode of the parent, and those of all the directories above together.
        let (mut parent, mut above) = (0, 0);
        while let Some(part) = parts.next() {
            let next = here.join(part);
            let found = next.symlink_metadata().ok()?;
            let is_exposed = match () {
                () if found.is_symlink() => above & 0o022 != 0,
                () if found.is_dir() => found.uid() != UNMAPPED && TEMPORARY.iter().any(|dir| here == Path::new(dir)),
                () => parent & 0o002 != 0,
            };
            if is_exposed && is_foreign(&found) {
                return Some((next, found.uid()));
            }
            if found.is_symlink() {
                path = here.join(fs::read_link(&next).ok()?).join(parts.as_path());
                continue 'links;
            }
            (here, parent, above) = (next, found.mode(), above | found.mode());
        }
        break;
    }
    None
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn set_mode(path: &Path, mode: u32) {
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }

    /// An ordinary user cannot give a file away, so each case names the one that stands for another user's.
    #[test]
    fn what_another_user_has_planted_is_found_on_any_way() {
        let top = ckpt_fuzz::scratch();
        let at = |name: &str| top.path().join(name);
        fs::create_dir_all(at("shared/dir")).unwrap();
        [("shared", 0o1777), ("shared/dir", 0o755)].into_iter().for_each(|(name, mode)| set_mode(&at(name), mode));
        ["shared/file", "shared/dir/file"].into_iter().for_each(|name| fs::write(at(name), "").unwrap());
        for (link, target) in
            [("shared/link", "dir"), ("shared/dir/link", "gone"), ("own", "shared/link"), ("loop", "loop")]
        {
            symlink(target, at(link)).unwrap();
        }
        for (foreign, way, is_planted) in [
            ("shared/link", "shared/link", true),
            ("shared/link", "shared/link/new/newer", true),
            ("shared/link", "own/file", true),
            ("shared/link", "shared/dir/../link", true),
            ("shared/dir/link", "shared/dir/link", true),
            ("shared/file", "shared/file", true),
            ("shared/link", "shared/dir/file", false),
            ("shared/link", "loop", false),
            ("shared/dir", "shared/dir/file", false),
            ("shared/dir/file", "own/file", false),
        ] {
            let inode = at(foreign).symlink_metadata().unwrap().ino();
            let is_foreign = |found: &Metadata| found.ino() == inode && found.dev() == at("").metadata().unwrap().dev();
            assert_eq!(find(at(way), &is_foreign).is_some(), is_planted, "{foreign} on the way to {way}");
            check_way(&at(way)).unwrap();
        }
    }

    #[test]
    fn a_directory_is_not_anchored_below_one_in_which_others_may_rename() {
        let top = ckpt_fuzz::scratch();
        let dir = top.path().join("dir");
        crate::private::create_dir(&dir).unwrap();
        for (mode, expected) in [(0o755, true), (0o1777, true), (0o775, false), (0o757, false)] {
            set_mode(top.path(), mode);
            assert_eq!(is_anchored(&dir), expected, "{mode:o}");
        }
    }
}
