//! Hooks the system calls that programs and libraries make by instructions of their own, where the supervisor says.

use super::{send, tell, want};
use crate::library::{linker, paths};
use crate::patch::patch;
use crate::settings;
use crate::sys::{insist, sys, until_zero};
use ckpt_abi::arch::OwnSite;
use ckpt_abi::elf::{GLIBC_NAMES, LINKER_NAMES, is_named};
use ckpt_abi::notice::{FILE_CALLS, LOADED, Notice, UNHOOKED};
use ckpt_abi::settings::Examined;

pub fn at_start() {
    if settings().journals != 0 && !(is_all_examined() && hook_linker()) {
        loaded(-1);
    }
}

/// Whether the supervisor has seen every file that is loaded, and found nothing to hook but in the linker.
fn is_all_examined() -> bool {
    let (examined, agent) = (&settings().examined, until_zero(&settings().preload));
    let others = |path: &&[u8]| *path != agent && !is_named(path, GLIBC_NAMES) && !path.starts_with(b"linux-vdso");
    paths().filter(others).all(|path| {
        let file = if path.is_empty() { c"/proc/self/exe".as_ptr().cast() } else { path.as_ptr() };
        // SAFETY: the path is followed by its zero, and the status is plain integers.
        let (result, status) = unsafe {
            let mut status: libc::stat = core::mem::zeroed();
            (sys!(SYS_stat, file, &raw mut status), status)
        };
        let changed = status.st_ctime.wrapping_mul(1_000_000_000).wrapping_add(status.st_ctime_nsec);
        let identity = Examined::identity([status.st_dev, status.st_ino, status.st_size as u64, changed as u64]);
        let known =
            if is_named(path, LINKER_NAMES) { examined.linker } else { examined.clean[Examined::slot(identity)] };
        result == 0 && identity == known
    })
}

fn hook_linker() -> bool {
    let (Some(text), mut sites) = (linker().next().map(|linker| linker.text()), settings().examined.linker_sites)
    else {
        return false;
    };
    for site in &mut sites {
        (site.address, site.text) = (site.address + (text.start & !4095), [text.start, text.end]);
    }
    hook(&sites[..sites.iter().take_while(|site| site.length != 0).count()]) == 0
}

/// Gives 0 or an error. The sites are in one mapping, and no thread runs its code.
pub fn hook(sites: &[OwnSite]) -> i64 {
    let Some([start, end]) = sites.first().map(|site| site.text) else { return 0 };
    want(FILE_CALLS);
    let mut hooked = 0;
    let patched =
        patch(start..end, |patcher| hooked = sites.iter().map(|site| patcher.hook_own(site)).fold(0, i64::min));
    patched.min(hooked)
}

/// Asks about the library that has just been mapped from a descriptor, or with -1 about all code.
#[inline(never)]
pub fn loaded(library: i32) {
    // SAFETY: every field is an integer.
    let mut sites: [OwnSite; OwnSite::AT_ONCE] = unsafe { core::mem::zeroed() };
    let (room, mut failure) = (size_of_val(&sites), 0);
    'asking: while let Some(socket) = send(Notice { kind: LOADED, detail: library, directories: [0; 2] }, [&[], &[]]) {
        loop {
            // SAFETY: there is that much room.
            match insist(|| unsafe { sys!(SYS_read, socket.0, sites.as_mut_ptr(), room) }) {
                ..=0 => break,
                1 => break 'asking,
                length => failure = failure.min(hook(&sites[..(length as usize).min(room) / size_of::<OwnSite>()])),
            }
        }
    }
    if failure < 0 {
        tell(Notice { kind: UNHOOKED, detail: -failure as i32, directories: [0; 2] }, [&[], &[]]);
    }
}
