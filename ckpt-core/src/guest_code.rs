//! Finds the instructions by which an MPI guest's code reaches a thread's record, for the shim to rewrite.
//!
//! A shared object can reach a thread-local variable by itself only if it has one of three relocations, and otherwise
//! asks the linker. Only glibc's parts know more of the record than its address and the canary. So few files are decoded.

use crate::arch::prefixes;
use crate::elf::{Elf, Read};
use crate::proc::{self, Area};
use crate::types::Span;
use ckpt_abi::mpi::GUEST;
use goblin::elf::reloc::{R_X86_64_TLSDESC, R_X86_64_TPOFF32, R_X86_64_TPOFF64};
use nix::unistd::Pid;
use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

/// The addresses of the prefixes in each mapping of the file at `library`, or in all the guest's code. Nothing if some
/// may have been missed.
pub fn prefixes(process: Pid, library: Option<RawFd>) -> Option<Vec<Vec<u64>>> {
    let code = || {
        let areas = proc::areas(process, "maps").ok()?.into_iter();
        let is_code = |area: &Area| area.protection & libc::PROT_EXEC != 0 && area.inode != 0;
        Some(areas.filter(move |area| GUEST.contains(&area.span.start) && is_code(area)))
    };
    let Some(fd) = library else {
        let open = |area: &Area| File::open(&area.name).ok().filter(|file| inode(file) == Some(area.inode));
        return code()?.map(|area| Some(placed(&in_file(&open(&area)?)?, &area))).collect();
    };
    let file = File::open(proc::path(process, &format!("fd/{fd}"))).ok()?;
    let (offsets, own) = (in_file(&file)?, inode(&file)?);
    if offsets.is_empty() {
        return Some(Vec::new());
    }
    let mappings = Vec::from_iter(code()?.filter(|area| area.inode == own).map(|area| placed(&offsets, &area)));
    (mappings.iter().map(Vec::len).sum::<usize>() == offsets.len()).then_some(mappings)
}

fn inode(file: &File) -> Option<u64> {
    Some(file.metadata().ok()?.ino())
}

fn placed(offsets: &[u64], area: &Area) -> Vec<u64> {
    let mapped = Span::at(area.offset, area.span.length());
    offsets
        .iter()
        .filter(|offset| mapped.contains(**offset))
        .map(|offset| area.span.start + offset - area.offset)
        .collect()
}

fn in_file(file: &File) -> Option<Vec<u64>> {
    find(&|offset, bytes| file.read_exact_at(bytes, offset).ok())
}

/// Gives offsets in the file, in order.
fn find(read: Read) -> Option<Vec<u64>> {
    let elf = Elf::new(read)?;
    let is_direct = |kind: u32| [R_X86_64_TPOFF64, R_X86_64_TPOFF32, R_X86_64_TLSDESC].contains(&kind);
    if !elf.relocation_kinds()?.into_iter().any(is_direct) && !elf.has_dynamic_name(b"GLIBC_PRIVATE\0")? {
        return Some(Vec::new());
    }
    let (functions, mut found) = (elf.functions().unwrap_or_default(), Vec::new());
    for section in elf.code_sections()? {
        let code = elf.bytes(section)?;
        let within = |span: Span| {
            prefixes::find(code.get((span.start - section.start) as usize..(span.end - section.start) as usize)?)
        };
        let listed = Vec::from_iter(functions.iter().copied().filter(|function| section.contains(function.start)));
        for function in &listed {
            found.extend(within(*function)?.into_iter().map(|offset| function.start + offset as u64));
        }
        // What no unwind table lists may be data.
        section.without(listed).into_iter().try_for_each(|gap| within(gap)?.is_empty().then_some(()))?;
    }
    found.sort();
    found.dedup();
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";

    /// Its code lies at the addresses of its offsets.
    #[test]
    fn agrees_with_a_disassembler_on_the_c_library() {
        let listing = Command::new("objdump").args(["--disassemble", "--no-show-raw-insn", LIBC]).output().unwrap();
        let listing = String::from_utf8(listing.stdout).unwrap();
        let wanted = listing.lines().filter(|line| line.contains("%fs:") && !line.contains("%fs:0x28,"));
        let starts = wanted.map(|line| u64::from_str_radix(line.split_once(':').unwrap().0.trim(), 16).unwrap());
        let (starts, found) = (Vec::from_iter(starts), in_file(&File::open(LIBC).unwrap()).unwrap());
        assert!(found.len() > 1000 && found.len() == starts.len(), "{} of {}", found.len(), starts.len());
        assert!(found.iter().zip(starts).all(|(prefix, start)| (start..start + 3).contains(prefix)));
    }

    #[test]
    fn a_truncated_library_is_in_doubt() {
        let whole = std::fs::read(LIBC).unwrap();
        for part in [0, 100, 5000, whole.len() / 2, whole.len() - 1].map(|length| &whole[..length]) {
            let read = |offset: u64, bytes: &mut [u8]| {
                part.get(offset as usize..)?.get(..bytes.len()).map(|found| bytes.copy_from_slice(found))
            };
            assert_eq!(find(&read), None);
        }
    }
}
