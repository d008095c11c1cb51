//! Finds libc's code, and the functions in it, without calling it.

use crate::arch;
use crate::sys::string;
use ckpt_abi::elf::{GLIBC_NAMES, LINKER_NAMES, is_named};
use core::ops::Range;
use core::slice;
use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};

const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_GNU_HASH: u64 = 0x6fff_fef5;

#[repr(C)]
struct LinkMap {
    base: u64,
    name: u64,
    dynamic: u64,
    next: *const LinkMap,
}

/// The start of the dynamic linker's `struct r_debug`.
#[repr(C)]
struct Debug {
    version: i32,
    first: *const LinkMap,
    /// An empty function that the linker calls before and after each change to the list.
    breakpoint: u64,
    state: i32,
}

core::arch::global_asm!(".weak _r_debug");

unsafe extern "C" {
    static _r_debug: Debug;
}

/// A loaded shared object.
#[derive(Clone, Copy)]
pub struct Library {
    base: u64,
    hashes: *const u32,
    symbols: *const Elf64_Sym,
    names: u64,
}

fn link_maps() -> impl Iterator<Item = &'static LinkMap> {
    // SAFETY: the symbol is weak, so its address is null under any linker but glibc's. That keeps the list whole at
    // every instruction, and no other thread runs while the agent reads it.
    unsafe {
        let first = core::hint::black_box(&raw const _r_debug).as_ref().and_then(|debug| debug.first.as_ref());
        core::iter::successors(first, |map| map.next.as_ref())
    }
}

/// Has the linker call `hook` in place of the function on which debuggers wait for libraries.
pub fn on_load(hook: extern "C" fn()) {
    // SAFETY: this is called only under glibc's linker. The function is padded to 16 bytes, and no thread is inside it.
    unsafe {
        let function = _r_debug.breakpoint;
        let is_empty = matches!(*(function as *const [u8; 5]), [0xc3, ..] | [0xf3, 0xc3, ..] | [.., 0xfa, 0xc3]);
        if is_empty && function.is_multiple_of(16) {
            crate::patch::overwrite(function, &ckpt_abi::arch::far_jump(hook as usize as u64));
        }
    }
}

/// False while the linker is adding or removing objects.
pub fn is_consistent() -> bool {
    // SAFETY: this is called only by glibc's linker, which holds its lock.
    unsafe { (&raw const _r_debug.state).read_volatile() == 0 }
}

/// The path of each loaded object, still followed by its zero. The program's own is empty.
pub fn paths() -> impl Iterator<Item = &'static [u8]> {
    // SAFETY: the linker keeps each name for as long as its object.
    link_maps().map(|map| unsafe { string(map.name) })
}

/// The loaded objects whose file names start with one of `prefixes`.
pub fn libraries(prefixes: &[&[u8]]) -> impl Iterator<Item = Library> {
    let named = link_maps().zip(paths()).filter(|(_, path)| is_named(path, prefixes));
    // SAFETY: the linker has loaded each.
    named.filter_map(|(map, _)| unsafe { Library::at(map.base, map.dynamic) })
}

/// glibc's dynamic linker, if that is the one in use.
pub fn linker() -> impl Iterator<Item = Library> {
    libraries(LINKER_NAMES)
}

pub fn c_libraries() -> impl Iterator<Item = Library> {
    libraries(GLIBC_NAMES).filter(|library| arch::in_reach(library.base, arch::layout()))
}

impl Library {
    unsafe fn at(base: u64, dynamic: u64) -> Option<Self> {
        let table = |wanted| {
            // SAFETY: the section is a list of pairs that ends with a zero tag.
            let entries = (0..).map(|index| unsafe { *(dynamic as *const [u64; 2]).add(index) });
            let [_, address] = entries.take_while(|[tag, _]| *tag != 0).find(|[tag, _]| *tag == wanted)?;
            // The linker relocates these in place, except in the vDSO.
            Some(if address < base { address + base } else { address })
        };
        Some(Self { base, hashes: table(DT_GNU_HASH)? as _, symbols: table(DT_SYMTAB)? as _, names: table(DT_STRTAB)? })
    }

    /// Where each version of a symbol lies.
    pub fn find(self, name: &[u8]) -> impl Iterator<Item = Range<u64>> {
        let hash = name.iter().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(u32::from(*byte)));
        // SAFETY: this follows the layout of a GNU hash table, which the linker has already relied on.
        unsafe {
            let [bucket_count, first_symbol, filter_words, _] = *self.hashes.cast::<[u32; 4]>();
            let buckets = self.hashes.add(4 + 2 * filter_words as usize);
            let chain = move |index: u32| *buckets.add((bucket_count + index - first_symbol) as usize);
            let first = Some(*buckets.add((hash % bucket_count) as usize)).filter(|index| *index != 0);
            core::iter::successors(first, move |index| (chain(*index) & 1 == 0).then_some(index + 1))
                .filter(move |index| chain(*index) | 1 == hash | 1)
                .map(move |index| &*self.symbols.add(index as usize))
                .filter(move |symbol| string(self.names + u64::from(symbol.st_name)) == name)
                .map(move |symbol| self.base + symbol.st_value..self.base + symbol.st_value + symbol.st_size)
        }
    }

    pub fn address(self, name: &[u8]) -> Option<u64> {
        self.find(name).next().map(|symbol| symbol.start)
    }

    pub fn text(self) -> Range<u64> {
        // SAFETY: a shared object's first segment holds its headers.
        let segments = unsafe {
            let header = &*(self.base as *const Elf64_Ehdr);
            slice::from_raw_parts((self.base + header.e_phoff) as *const Elf64_Phdr, header.e_phnum.into())
        };
        let text = segments.iter().find(|segment| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_X != 0);
        text.map_or(0..0, |text| self.base + text.p_vaddr..self.base + text.p_vaddr + text.p_filesz)
    }
}
