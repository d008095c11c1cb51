//! Carries the agent into every new program, whatever environment it is given.

use super::Call;
use crate::sys::{mask_signals, string, until_zero};
use crate::{arch, settings};
use ckpt_abi::PARK_SIGNAL;
use ckpt_abi::settings::MARKER;
use core::slice;

pub const PRELOAD: &[u8] = b"LD_PRELOAD=";

struct Exec<'a> {
    call: Call,
    /// Which argument is the environment.
    place: usize,
    entries: &'a [u64],
    /// The pieces of the new `LD_PRELOAD` entry.
    preload: [&'a [u8]; 5],
}

pub fn exec(call: Call) -> i64 {
    // The new program has no handler for this signal until its agent has started.
    let mask = mask_signals(libc::SIG_BLOCK, 1 << (PARK_SIGNAL - 1));
    let place = if call.number == libc::SYS_execve { 2 } else { 3 };
    let list = call.args[place] as *const u64;
    // SAFETY: the program passes this to the kernel as a list of strings that ends with a null pointer, or as null.
    let result = unsafe {
        let count = (0..).take_while(|index| !list.is_null() && *list.add(*index) != 0).count();
        let entries = if count == 0 { &[] } else { slice::from_raw_parts(list, count) };
        // The linker obeys the last entry, so the program's own stays in place for it to see.
        let theirs = entries.iter().rev().find_map(|entry| string(*entry).strip_prefix(PRELOAD)).unwrap_or_default();
        let ours = until_zero(&settings().preload);
        if ours.is_empty() || !theirs.is_empty() && entries.iter().any(|entry| string(*entry) == MARKER.to_bytes()) {
            call.make()
        } else {
            let preload = [PRELOAD, theirs, if theirs.is_empty() { b"" } else { b":" }, ours, b"\0"];
            let bytes = (count + 3) * 8 + preload.iter().map(|piece| piece.len()).sum::<usize>();
            let mut exec = Exec { call, place, entries, preload };
            arch::with_stack((&raw mut exec).cast(), extend_and_exec, bytes)
        }
    };
    mask_signals(libc::SIG_SETMASK, mask);
    result
}

extern "C" fn extend_and_exec(exec: *mut (), room: *mut u8) -> i64 {
    // SAFETY: `exec` passes its own structure, and room for the longer list and the new entry.
    unsafe {
        let Exec { call, place, entries, preload } = &mut *exec.cast::<Exec>();
        let list = room.cast::<u64>();
        let mut text = list.add(entries.len() + 3).cast::<u8>();
        list.copy_from_nonoverlapping(entries.as_ptr(), entries.len());
        *list.add(entries.len()).cast() = [text as u64, MARKER.as_ptr() as u64, 0];
        if !settings().renewals.is_empty() {
            for entry in slice::from_raw_parts_mut(list, entries.len()) {
                *entry = settings().renewals.of(string(*entry)).map_or(*entry, |new| new.as_ptr() as u64);
            }
        }
        for piece in preload {
            text.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
            text = text.add(piece.len());
        }
        call.args[*place] = list as u64;
        call.make()
    }
}
