//! Hooks the system calls that programs and libraries make by instructions of their own, where the supervisor says.

use super::{send, tell, want};
use crate::patch::patch;
use crate::sys::{insist, sys};
use ckpt_abi::arch::OwnSite;
use ckpt_abi::notice::{FILE_CALLS, LOADED, Notice, UNHOOKED};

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
