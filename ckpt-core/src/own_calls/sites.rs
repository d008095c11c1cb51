//! The `syscall` instructions in a file that may change files, and how each can be hooked.
//!
//! Its two bytes also occur inside other instructions and in data, so the function around them is decoded. Outside the
//! functions that the unwind tables list, as in musl, a site counts if what leads up to it cannot well be data.

use crate::arch::function::Function;
use crate::elf::{Elf, Read};
use crate::types::Span;
use ckpt_abi::Site;
use ckpt_abi::arch::{GO_CALL, JUMP_BYTES, OwnSite, SITE_BYTES, SYSCALL};
use ckpt_abi::elf::{HEAD_BYTES, is_go};
use ckpt_abi::notice::FILE_CALLS;
use memchr::{memchr2_iter, memmem};
use std::collections::{BTreeMap, BTreeSet};

pub struct Found {
    /// Of the instruction.
    pub offset: u64,
    /// Without its addresses. Nothing if it cannot be hooked.
    pub site: Option<OwnSite>,
}

/// In a dynamic linker, the sites are those that close a file, as it does when it has mapped a library.
pub fn find(read: Read, is_linker: bool) -> Vec<Found> {
    let Some(elf) = Elf::new(read) else { return Vec::new() };
    let mut offsets = BTreeSet::new();
    elf.for_each_piece(1, |start, code| offsets.extend(memmem::find_iter(code, &SYSCALL).map(|at| start + at as u64)));
    let ending_at =
        |offset: u64| elf.bytes(Span { start: (offset + 2).saturating_sub(SITE_BYTES as u64), end: offset + 2 });
    let ends: BTreeMap<u64, Vec<u8>> = offsets.into_iter().filter_map(|at| Some((at, ending_at(at)?))).collect();

    // Go's other calls are made on stacks that may have no room for a hook.
    let of_go = ends.iter().filter(|(_, code)| code[..code.len() - SYSCALL.len()].ends_with(&GO_CALL));
    let of_go: Vec<_> =
        of_go.map(|(offset, _)| Found { offset: *offset, site: OwnSite::new(&GO_CALL, Site::any(-8)) }).collect();
    if !of_go.is_empty() || elf.bytes(Span::at(0, HEAD_BYTES as u64)).is_some_and(|head| is_go(&head)) {
        return of_go;
    }

    let wanted = if is_linker { &[libc::SYS_close] } else { FILE_CALLS };
    let tag = if is_linker { Site::OWN | Site::LINKER } else { Site::OWN };
    let (mut found, mut joined, mut listed) = (Vec::new(), Vec::new(), None::<Function>);
    for offset in ends.into_keys() {
        if !listed.as_ref().is_some_and(|function| function.span.contains(offset)) {
            listed = elf.function_at(offset).and_then(|span| Function::decode(span, elf.bytes(span)?));
        }
        let near = elf.code_at(offset).filter(|_| listed.is_none()).map(|code| surroundings(offset, code));
        let guessed = near.and_then(|near| Some(Function::around(offset, near, elf.bytes(near)?)));
        let Some(function) = listed.as_ref().or(guessed.as_ref()) else { continue };
        let Some(call) = function.system_call_at(offset) else { continue };
        if guessed.is_some() && !surely_may_make(function, call, wanted) {
            continue;
        }
        let ((numbers, are_all), lead) = (function.numbers(call), function.lead_up(call));
        // A site that gets a harmless number on some ways to it is all but sure to get it on the rest.
        let is_settled = are_all || is_linker || lead.is_none() && !numbers.is_empty();
        let is_null_device = |path| elf.has_text(offset, path, b"/dev/null\0");
        let number = match numbers[..] {
            _ if is_settled && !numbers.iter().any(|number| wanted.contains(number)) => continue,
            // As musl does when it starts, in a way that leaves no room for a hook.
            [libc::SYS_open] if are_all && function.first_argument(call).is_some_and(is_null_device) => continue,
            [number] if are_all => number as u64,
            _ if is_linker => continue,
            _ => Site::UNKNOWN,
        };
        joined
            .extend(lead.as_ref().filter(|lead| lead.joins).map(|lead| (found.len(), offset - lead.code.len() as u64)));
        let site =
            lead.and_then(|lead| Some(OwnSite { relative: lead.relative, ..OwnSite::new(lead.code, tag | number)? }));
        found.push(Found { offset, site });
    }
    if !joined.is_empty() {
        drop_jumped_into(&elf, &joined, &mut found);
    }
    found
}

fn surroundings(offset: u64, code: Span) -> Span {
    let (start, end) = (offset.saturating_sub(Function::SURROUNDINGS), offset.saturating_add(Function::SURROUNDINGS));
    Span { start: start.max(code.start), end: end.min(code.end) }
}

/// Whether bytes that may be data are a system call, and one that can have a wanted number.
fn surely_may_make(guessed: &Function, call: usize, wanted: &[i64]) -> bool {
    let (numbers, are_all) = guessed.numbers(call);
    numbers.iter().any(|number| wanted.contains(number)) || !are_all && guessed.passes_on_arguments(call)
}

/// The offset of the first call that may change files, in code that is no file's.
pub fn find_in_generated(code: &[u8]) -> Option<u64> {
    memmem::find_iter(code, &SYSCALL).map(|offset| offset as u64).find(|offset| {
        let near = surroundings(*offset, Span::at(0, code.len() as u64));
        let guessed = Function::around(*offset, near, code[near.start as usize..near.end as usize].to_vec());
        guessed.system_call_at(*offset).is_some_and(|call| surely_may_make(&guessed, call, FILE_CALLS))
    })
}

/// Where a jump replaces several instructions, nothing may lead between them. A function's cold part lies elsewhere,
/// and comes back by a long jump. `joined` gives the index and start of each such site.
fn drop_jumped_into(elf: &Elf, joined: &[(usize, u64)], found: &mut [Found]) {
    let inside: BTreeMap<u64, usize> = joined
        .iter()
        .flat_map(|(index, start)| (1..JUMP_BYTES as u64).map(move |byte| (start + byte, *index)))
        .collect();
    elf.for_each_piece(5, |start, code| {
        for at in memchr2_iter(0xe9, 0x0f, code) {
            let (length, distance) = match code[at..] {
                [0xe9, a, b, c, d, ..] => (5, [a, b, c, d]),
                [0x0f, 0x80..=0x8f, a, b, c, d, ..] => (6, [a, b, c, d]),
                _ => continue,
            };
            let target = (start + at as u64 + length).wrapping_add_signed(i32::from_le_bytes(distance).into());
            inside.get(&target).inspect(|index| found[**index].site = None);
        }
    });
}
