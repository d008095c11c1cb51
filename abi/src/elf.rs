//! What the first page of an executable tells.

use zerocopy::FromBytes;

pub const HEAD_BYTES: usize = 4096;
/// How the file names of glibc's parts start. Before 2.34, libpthread has its own copies of some calls.
pub const GLIBC_NAMES: &[&[u8]] = &[b"libc.so.6", b"libc-2.", b"libpthread.so.0", b"libpthread-2."];
pub const LINKER_NAMES: &[&[u8]] = &[b"ld-linux-", b"ld-2."];
const PT_INTERP: u32 = 3;
const PT_NOTE: u32 = 4;

/// Whether a file's name starts with one of `prefixes`.
pub fn is_named(path: &[u8], prefixes: &[&[u8]]) -> bool {
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// Go's linker leaves a note there.
pub fn is_go(head: &[u8]) -> bool {
    segments(head)
        .filter(|(kind, _)| *kind == PT_NOTE)
        .any(|(_, offset)| head.get(offset + 8..).is_some_and(|note| note.starts_with(b"\x04\0\0\0Go\0\0")))
}

/// Whether the program makes system calls that no preloaded agent sees: it names no dynamic linker, or is Go.
pub fn bypasses_libc(head: &[u8]) -> bool {
    segments(head).next().is_some() && (segments(head).all(|(kind, _)| kind != PT_INTERP) || is_go(head))
}

/// The type and file offset of each segment of a 64-bit program.
fn segments(head: &[u8]) -> impl Iterator<Item = (u32, usize)> {
    let header = <[u64; 8]>::read_from_prefix(head).ok().filter(|_| head.starts_with(b"\x7fELF\x02"));
    let (first, count) = header.map_or((0, 0), |(words, _)| (words[4] as usize, usize::from(words[7] as u16)));
    let table = head.get(first..).unwrap_or_default().chunks_exact(56).take(count);
    table
        .filter_map(|entry| <[u64; 2]>::read_from_prefix(entry).ok())
        .map(|([kind, offset], _)| (kind as u32, offset as u32 as usize))
}
