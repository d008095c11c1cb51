//! Does for the guest what the kernel does for a program: maps a dynamic linker, builds a stack, and starts a thread.
//!
//! The program that the linker finds there has no code. It only needs the C library, and imports a few functions.

use super::hooks;
use crate::arch;
use crate::words::Word;
use ckpt_abi::arch::far_jump;
use ckpt_abi::mpi::{GUEST, Header};
use goblin::elf::dynamic::{DT_DEBUG, DT_NEEDED, DT_RELA, DT_RELAENT, DT_RELASZ, DT_STRSZ, DT_STRTAB, DT_SYMTAB};
use goblin::elf::{Elf, reloc};
use libc::*;
use std::ffi::{CStr, CString, OsStr};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

const PAGE: u64 = 4096;
const STACK_BYTES: u64 = 1 << 20;
/// Before glibc 2.34 the imports are spread over these.
const NEEDED: [&CStr; 3] = [c"libpthread.so.0", c"libdl.so.2", c"libc.so.6"];
/// Before glibc 2.34 the first `dlsym` allocates, so what `malloc` calls must be found, and replaced, without it.
const IMPORTED: [&CStr; 8] =
    [c"dlopen", c"dlsym", c"dlerror", c"pthread_create", c"__errno_location", c"mmap", c"brk", c"sbrk"];
const INHERITED: [c_ulong; 11] =
    [AT_SYSINFO_EHDR, AT_PAGESZ, AT_CLKTCK, AT_UID, AT_EUID, AT_GID, AT_EGID, AT_RANDOM, AT_EXECFN, AT_PLATFORM, 51];

/// Far jumps to the shim's hooks, within a near jump of the guest's linker and C library.
pub const CALL_STUB: u64 = GUEST.start + (size_of::<Header>() as u64).next_multiple_of(PAGE);
const MMAP_STUB: u64 = CALL_STUB + 16;

pub struct Imports(Word);

impl Imports {
    pub fn find(&self, name: &CStr) -> Option<Word> {
        IMPORTED.iter().position(|known| *known == name).map(|index| self.0.plus(8 * index).read())
    }

    pub fn get(&self, name: &CStr) -> Word {
        self.find(name).unwrap_or(Word(0))
    }
}

/// Memory of the guest's that is filled from its start.
struct Arena(u64);

impl Arena {
    fn new(length: u64) -> Result<Self, String> {
        map(0, length, PROT_READ | PROT_WRITE, MAP_ANONYMOUS, (-1, 0)).map(Self)
    }

    fn put<T: Copy>(&mut self, items: &[T]) -> u64 {
        let start = self.0;
        items.iter().enumerate().for_each(|(index, item)| Word::from(start).plus(index * size_of::<T>()).write(*item));
        self.0 += (size_of_val(items) as u64).next_multiple_of(16);
        start
    }
}

fn map(address: u64, length: u64, rights: i32, flags: i32, (fd, offset): (i32, u64)) -> Result<u64, String> {
    let args = [address, length, rights as u64, (flags | MAP_PRIVATE) as u64, fd as u64, offset];
    let mapped = hooks::on_syscall(SYS_mmap, &args);
    u64::try_from(mapped)
        .map_err(|_| format!("cannot map memory: {}", std::io::Error::from_raw_os_error(-mapped as i32)))
}

/// The imports can be used once the first door is there.
pub fn load(environment: &[CString], hardware: [u64; 2]) -> Result<Imports, String> {
    let length = CALL_STUB + PAGE - GUEST.start;
    let flags = MAP_ANONYMOUS | MAP_FIXED_NOREPLACE | MAP_NORESERVE;
    map(GUEST.start, length, PROT_READ | PROT_WRITE, flags, (-1, 0))?;
    hooks::allocate_from(CALL_STUB + PAGE);
    for (stub, hook) in [(CALL_STUB, arch::shim_guest_call as extern "C" fn()), (MMAP_STUB, arch::shim_guest_mmap)] {
        crate::adopt::overwrite(stub, &far_jump(arch::address(hook)))?;
    }
    // SAFETY: it only reads the auxiliary vector.
    let inherited = |kind| unsafe { getauxval(kind) };
    let linker = crate::adopt::object_at(Word::from(inherited(AT_BASE))).ok_or("the dynamic linker is unknown")?.path;
    let (base, entry) = map_linker(&linker)?;
    let (headers, imports) = make_program(&linker)?;

    let strings: u64 = environment.iter().map(|entry| entry.count_bytes() as u64 + 24).sum();
    let mut stack = Arena::new(STACK_BYTES + strings + PAGE)?;
    stack.0 += STACK_BYTES;
    let mut texts = Arena::new(strings + PAGE)?;
    let mut words = vec![1, texts.put(program_name().to_bytes_with_nul()), 0];
    words.extend(environment.iter().map(|entry| texts.put(entry.as_bytes_with_nul())).chain([0]));
    let own = [
        [AT_PHDR, headers.0],
        [AT_PHENT, size_of::<Elf64_Phdr>() as u64],
        [AT_PHNUM, headers.1],
        [AT_ENTRY, arch::address(arch::shim_guest_main)],
        [AT_BASE, base],
        [AT_HWCAP, hardware[0]],
        [AT_HWCAP2, hardware[1]],
        [AT_SECURE, 0],
        [AT_NULL, 0],
    ];
    let passed = INHERITED.map(|kind| [kind, inherited(kind)]).into_iter().filter(|[_, value]| *value != 0);
    words.extend(passed.chain(own).flatten());
    let flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
    let top = stack.put(&words) - 8;
    Word::from(top).write(entry);
    // SAFETY: the stack is laid out as the linker expects it.
    let thread = unsafe { arch::shim_spawn(flags as u64, top, 0, 0, 0) };
    if thread < 0 { Err("cannot start a thread".into()) } else { Ok(imports) }
}

fn program_name() -> CString {
    let name = std::env::args_os().next().unwrap_or_default();
    CString::new(name.as_bytes()).unwrap_or_default()
}

/// Gives its base and its entry point.
fn map_linker(path: &CStr) -> Result<(u64, u64), String> {
    let failure = |error: &dyn std::fmt::Display| format!("cannot load {}: {error}", path.to_string_lossy());
    let file = std::fs::File::open(OsStr::from_bytes(path.to_bytes())).map_err(|error| failure(&error))?;
    // SAFETY: the program runs from such mappings too.
    let bytes = unsafe { memmap2::Mmap::map(&file) }.map_err(|error| failure(&error))?;
    let elf = Elf::parse(&bytes).map_err(|error| failure(&error))?;
    let segments = || elf.program_headers.iter().filter(|segment| segment.p_type == PT_LOAD);
    let base = Arena::new(segments().map(|segment| segment.p_vaddr + segment.p_memsz).max().unwrap_or(0))?.0;
    let mut sites = 0;
    for segment in segments() {
        let (start, slack) = (base + segment.p_vaddr, segment.p_vaddr % PAGE);
        let rights = PROT_READ | if segment.is_write() { PROT_WRITE } else { PROT_EXEC };
        map(start - slack, segment.p_filesz + slack, rights, MAP_FIXED, (file.as_raw_fd(), segment.p_offset - slack))?;
        let end = start + segment.p_filesz;
        if segment.is_write() {
            (end..end.next_multiple_of(PAGE)).for_each(|address| Word::from(address).write(0u8));
        }
        let code = if segment.is_executable() { &bytes[segment.file_range()] } else { &[] };
        for site in memchr::memmem::find_iter(code, &arch::MMAP_SITE).map(|offset| start + offset as u64) {
            crate::adopt::overwrite(site, &arch::near_call(site, MMAP_STUB))?;
            sites += 1;
        }
    }
    if sites == 0 { Err(failure(&"it is of an unknown make")) } else { Ok((base, base + elf.entry)) }
}

/// Gives the address and count of its program headers, and where the linker puts its imports.
fn make_program(linker: &CStr) -> Result<((u64, u64), Imports), String> {
    const SEGMENTS: usize = 5;
    const GLOBAL_FUNCTION: u64 = 0x12;
    let mut arena = Arena::new(2 * PAGE)?;
    let (base, mut names) = (arena.put(&[[0u8; size_of::<Elf64_Phdr>()]; SEGMENTS]), vec![0u8]);
    let mut name = |name: &CStr| {
        names.extend(name.to_bytes_with_nul());
        (names.len() - name.to_bytes_with_nul().len()) as u64
    };
    let needed = NEEDED.map(|library| [DT_NEEDED, name(library)]);
    let symbols: Vec<[u64; 3]> =
        [[0; 3]].into_iter().chain(IMPORTED.map(|symbol| [name(symbol) | GLOBAL_FUNCTION << 32, 0, 0])).collect();
    let slots = arena.put(&[0u64; IMPORTED.len()]);
    let relocations: Vec<[u64; 3]> = (0..IMPORTED.len() as u64)
        .map(|index| [slots - base + 8 * index, (index + 1) << 32 | u64::from(reloc::R_X86_64_GLOB_DAT), 0])
        .collect();
    let tables = [
        [DT_STRTAB, arena.put(&names) - base],
        [DT_STRSZ, names.len() as u64],
        [DT_SYMTAB, arena.put(&symbols) - base],
        [DT_RELA, arena.put(&relocations) - base],
        [DT_RELASZ, size_of_val(relocations.as_slice()) as u64],
        [DT_RELAENT, 24],
        [DT_DEBUG, 0],
        [0, 0],
    ];
    let (dynamic, interpreter) = (arena.put(&[&needed[..], &tables].concat()), arena.put(linker.to_bytes_with_nul()));
    let segment = |p_type, start: u64, length| Elf64_Phdr {
        p_type,
        p_flags: PF_R | PF_W,
        p_offset: start - base,
        p_vaddr: start - base,
        p_paddr: start - base,
        p_filesz: length,
        p_memsz: length,
        p_align: if p_type == PT_LOAD { PAGE } else { 8 },
    };
    Arena(base).put::<Elf64_Phdr>(&[
        segment(PT_PHDR, base, (SEGMENTS * size_of::<Elf64_Phdr>()) as u64),
        segment(PT_INTERP, interpreter, linker.count_bytes() as u64 + 1),
        segment(PT_LOAD, base, 2 * PAGE),
        segment(PT_DYNAMIC, dynamic, interpreter - dynamic),
        segment(PT_GNU_STACK, base, 0),
    ]);
    Ok(((base, SEGMENTS as u64), Imports(slots.into())))
}
