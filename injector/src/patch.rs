//! Sends system call instructions through the agent's hooks.
//!
//! Interposing symbols would miss the calls that libc makes itself, as in `fopen` and `posix_spawn`.

use crate::arch::{self, When};
use crate::sys::{error, sys};
use crate::{STATE, hooks};
use ckpt_abi::arch::{GO_CALL, OwnSite, SYSCALL, THUNK_BYTES, call_site};
use ckpt_abi::{MAX_OWN_SITES, MAX_SITES, Site};
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use libc::{MAP_ANONYMOUS, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};

const PAGE: u64 = 4096;
const THUNKS_BYTES: u64 = (MAX_SITES * THUNK_BYTES) as u64;
const OPEN: i32 = PROT_READ | PROT_WRITE | PROT_EXEC;

/// Mappings for thunks: libraries and the executable may be too far apart to share one. Each site has its place in all.
static THUNKS: [AtomicU64; 16] = [const { AtomicU64::new(0) }; _];

/// Exists while some code is writable.
pub struct Patcher {
    thunks: u64,
}

fn protect(area: Range<u64>, rights: i32) -> i64 {
    let start = area.start / PAGE * PAGE;
    // SAFETY: the code stays executable.
    unsafe { sys!(SYS_mprotect, start, area.end - start, rights) }
}

/// Replaces a few bytes of code.
///
/// # Safety
/// No thread is inside them.
pub unsafe fn overwrite(address: u64, code: &[u8]) {
    let area = address..address + code.len() as u64;
    if protect(area.clone(), OPEN) == 0 {
        // SAFETY: the caller's promise, and they are writable now.
        unsafe { (address as *mut u8).copy_from_nonoverlapping(code.as_ptr(), code.len()) };
        protect(area, PROT_READ | PROT_EXEC);
    }
}

/// A writable mapping for thunks near `code`, or an error.
fn open_thunks(code: u64) -> i64 {
    let mappings = THUNKS.each_ref().map(|mapping| mapping.load(Relaxed));
    if let Some(earlier) = mappings.into_iter().find(|mapping| *mapping != 0 && arch::in_reach(*mapping, code)) {
        return match protect(earlier..earlier + THUNKS_BYTES, OPEN) {
            0 => earlier as i64,
            error => error,
        };
    }
    let Some(free) = THUNKS.iter().find(|mapping| mapping.load(Relaxed) == 0) else { return error(libc::ENOSPC) };
    // The kernel's own choice is near the libraries; just below an executable there is room too.
    for wish in [0, code.saturating_sub(2 << 20)].into_iter().chain((1..64).map(|step| code.saturating_sub(step << 24)))
    {
        // SAFETY: the mapping is new.
        unsafe {
            let made = sys!(SYS_mmap, wish / PAGE * PAGE, THUNKS_BYTES, OPEN, MAP_PRIVATE | MAP_ANONYMOUS, u64::MAX, 0);
            if made < 0 || arch::in_reach(made as u64, code) {
                free.store(made.max(0) as u64, Relaxed);
                return made;
            }
            sys!(SYS_munmap, made, THUNKS_BYTES);
        }
    }
    error(libc::ENOMEM)
}

/// Runs `edit` while `text` can be written, and gives 0 or an error. No other thread may be running.
pub fn patch(text: Range<u64>, edit: impl FnOnce(&Patcher)) -> i64 {
    let thunks = match open_thunks(text.start) {
        error @ ..0 => return error,
        address => address as u64,
    };
    let opened = protect(text.clone(), OPEN);
    if opened == 0 {
        edit(&Patcher { thunks });
    }
    [text, thunks..thunks + THUNKS_BYTES]
        .map(|area| protect(area, PROT_READ | PROT_EXEC))
        .into_iter()
        .fold(opened, i64::min)
}

/// If `code` ends with a site that is to be hooked: where that starts, the call's number, and when the hook runs.
fn wanted_site(code: &[u8]) -> Option<(usize, u64, When)> {
    let before = code.strip_suffix(&SYSCALL)?;
    if before.ends_with(&GO_CALL) {
        return Some((before.len() - GO_CALL.len(), Site::any(-8), When::BeforeGo));
    }
    if let Some((start, number)) = call_site(code) {
        return Some((start, number.into(), hooks::when(number)?));
    }
    // `mov rax, [rsp + offset]`, as glibc 2.41 and later have it for calls that need not be ready for cancellation.
    if let [.., 0x48, 0x8b, 0x44, 0x24, offset] = before {
        return Some((before.len() - 5, Site::any(*offset as i8), When::Before));
    }
    // Only those two functions go from `mov rax, rdi` or `mov rax, rsi` straight to shifting their arguments.
    let shifts =
        |code: &[u8]| matches!(code, [0x48, 0x89, 0xf8, 0x48, 0x89, 0xf7] | [0x48, 0x89, 0xf0, 0x48, 0x89, 0xd7]);
    let makes_any = arch::ANY_CALL.iter().any(|last| before.ends_with(last))
        && before[before.len().saturating_sub(36)..].windows(6).any(shifts);
    makes_any.then(|| (before.len() - 5, Site::any(-8), When::BeforeAny))
}

impl Patcher {
    /// Hooks the sites in `code` that make a wanted call, or any call, and says whether there were some.
    /// A hooked site no longer matches, so code may be gone over twice.
    pub fn hook_calls(&self, code: Range<u64>) -> bool {
        self.hook_calls_where(code, |_| true)
    }

    pub fn hook_calls_where(&self, code: Range<u64>, allowed: impl Fn(When) -> bool) -> bool {
        let (earlier, first) = (STATE.site_count.load(Relaxed), code.start as *const u8);
        for end in SYSCALL.len()..=(code.end - code.start) as usize {
            // SAFETY: the range is part of the text, and no patch is written while the slice lives.
            let so_far = unsafe { core::slice::from_raw_parts(first, end) };
            if so_far.last_chunk() != Some(&SYSCALL) {
                continue;
            }
            let index = STATE.site_count.load(Relaxed);
            let fits = |(.., when): &(_, _, When)| allowed(*when) && (index as usize) < MAX_SITES;
            if let Some((start, number, when)) = wanted_site(so_far).filter(fits) {
                let site = code.start + start as u64..code.start + (end - SYSCALL.len()) as u64;
                // SAFETY: the site has the right shape.
                unsafe { self.enter(index, site, 0, number, when) };
            }
        }
        STATE.site_count.load(Relaxed) > earlier
    }

    /// Gives 0, also for a site that is hooked already, or an error.
    pub fn hook_own(&self, site: &OwnSite) -> i64 {
        let (start, count) = (site.address - u64::from(site.length), STATE.site_count.load(Relaxed));
        // A library that is loaded again takes its earlier entries.
        let mut entries = STATE.sites.iter().take(count as usize);
        let earlier = entries.position(|[address, ..]| address.load(Relaxed) == site.address);
        // SAFETY: the supervisor has found these bytes in the text.
        let code = unsafe { core::slice::from_raw_parts(start as *const u8, site.length as usize) };
        if !site.code.starts_with(code) {
            return if earlier.is_some() { 0 } else { error(libc::EILSEQ) };
        }
        if earlier.is_none() && count as usize >= MAX_OWN_SITES {
            return error(libc::ENOSPC);
        }
        let when = match site.number & (Site::OWN | Site::LINKER) {
            0 => When::BeforeGo,
            Site::OWN => When::BeforeOwn,
            _ => When::BeforeLinker,
        };
        let index = earlier.map_or(count, |index| index as u64);
        // SAFETY: the supervisor has decoded the site, and these are the bytes that it saw.
        unsafe { self.enter(index, start..site.address, site.relative, site.number, when) };
        0
    }

    /// Hooks a site, and enters it at `index` of the table.
    ///
    /// # Safety
    /// `moves` can run elsewhere, take five bytes or more, and are followed by `syscall`.
    unsafe fn enter(&self, index: u64, moves: Range<u64>, relative: u32, number: u64, when: When) {
        let (thunk, length) = (self.thunks + index * THUNK_BYTES as u64, (moves.end - moves.start) as usize);
        let site = core::ptr::slice_from_raw_parts(moves.start as *const u8, length + SYSCALL.len());
        // SAFETY: the caller's promise, and a patcher's areas are writable.
        unsafe { arch::hook_site(site, relative, thunk, when) };
        let words = STATE.sites.get(index as usize).into_iter().flatten();
        words.zip([moves.end, moves.start, thunk, number]).for_each(|(word, value)| word.store(value, Relaxed));
        STATE.site_count.fetch_max(index + 1, Relaxed);
    }

    /// `with` is in the function's reach.
    pub fn replace(&self, function: u64, with: u64) {
        // SAFETY: the text is writable, and a checkpoint leaves no thread at the start of a function that is replaced.
        unsafe { arch::divert(function, with) }
    }
}
