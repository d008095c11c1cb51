//! Takes over the functions of the library that the program has loaded.
//!
//! Their first instructions are replaced, so the shim is reached however the program finds them: by the linker, by
//! `dlsym`, or through a profiling tool or a language binding.

use crate::arch::{self, numbered_jump};
use crate::dialect::{Dialect, dialect};
use crate::errors::{self, Fault, Outcome};
use crate::real::Constants;
use crate::table::{self, Form, Function};
use crate::words::{Args, Word};
use crate::{fortran, gate, helper, lifecycle};
use ckpt_abi::arch::far_jump;
use goblin::elf::{Elf, sym};
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE, c_void};
use rustc_hash::FxHashMap;
use std::ffi::{CStr, CString, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

const PAGE: u64 = 4096;
const MAX_FUNCTIONS: usize = 4096;
/// A library's own bindings import whatever it has, as does mpi4py, whether or not the program calls it.
const BINDINGS: [&str; 4] = ["/libmpi", "/libfmpi", "/mpi4py/", "/openmpi/"];

/// By the number that each one's jump carries.
static FUNCTIONS: [AtomicPtr<Function>; MAX_FUNCTIONS] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
/// The bases of the objects that have been taken over.
static ADOPTED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub fn functions() -> impl Iterator<Item = &'static Function> {
    // SAFETY: functions are never freed.
    FUNCTIONS.iter().map_while(|function| unsafe { function.load(Acquire).as_ref() })
}

pub extern "C" fn dispatch(number: u32, args: &Args) -> Word {
    // SAFETY: the number is that of a function.
    let function = unsafe { &*FUNCTIONS[number as usize % MAX_FUNCTIONS].load(Relaxed) };
    if function.is_fortran { fortran::call(function, args) } else { serve(function, args) }
}

#[inline(always)]
pub fn serve(function: &'static Function, args: &Args) -> Word {
    let is_unusual = function.takes_info || lifecycle::has_finished();
    let outcome = if is_unusual {
        serve_with_care(function, args)
    } else {
        function.handler.unwrap_or(unsupported)(function, args)
    };
    outcome.unwrap_or_else(|fault| errors::raise(function, args, fault).into())
}

/// A few calls may follow `MPI_Finalize`, but after a restart there is no guest for them.
#[cold]
fn serve_with_care(function: &'static Function, args: &Args) -> Outcome {
    let may_follow =
        || ["MPI_Info_", "MPI_Error_"].iter().any(|start| function.name.starts_with(start)) && crate::guest::exists();
    if lifecycle::has_finished() && function.returns_code && !may_follow() {
        return Ok(dialect().errors.other.into());
    }
    let args = if function.takes_info { crate::early::adopted(function, args) } else { *args };
    function.handler.unwrap_or(unsupported)(function, &args)
}

fn unsupported(function: &'static Function, _: &Args) -> Outcome {
    eprintln!("ckpt: {} is not supported under ckpt-run", function.name);
    Err(Fault::from(dialect().errors.unsupported))
}

/// The agent calls this with an address in the MPI library when the program starts MPI at some thread level, and with
/// 0 after that whenever a library has been loaded.
#[unsafe(no_mangle)]
pub extern "C" fn ckpt_mpi_adopt(address: Word, level: i32) {
    if address.is_null() && level == 1 {
        return helper::poke();
    }
    crate::agent::find_exports();
    if address.is_null() {
        _ = functions().next().map(|_| adopt_fortran());
    } else {
        helper::begin(prepare(address), level);
    }
}

/// A loaded shared object, or the executable.
pub struct Object {
    pub path: CString,
    base: usize,
    span: Range<usize>,
}

pub fn objects() -> Vec<Object> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> i32 {
        // SAFETY: the linker describes an object, and `found` is the list below.
        unsafe {
            let (info, base) = (&*info, (*info).dlpi_addr as usize);
            let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let loads = || segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
            let start = loads().map(|segment| segment.p_vaddr as usize).min().unwrap_or(0);
            let end = loads().map(|segment| (segment.p_vaddr + segment.p_memsz) as usize).max().unwrap_or(0);
            let path = Some(Word(info.dlpi_name as usize).string()).filter(|name| !name.is_empty());
            let path = path.unwrap_or(c"/proc/self/exe").to_owned();
            (*found.cast::<Vec<Object>>()).push(Object { path, base, span: base + start..base + end });
        }
        0
    }
    let mut found = Vec::new();
    // SAFETY: the function is the one above.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    found
}

pub fn object_at(address: Word) -> Option<Object> {
    objects().into_iter().find(|object| object.span.contains(&address.0))
}

struct Symbol {
    name: String,
    address: u64,
    size: u64,
    is_function: bool,
}

impl Object {
    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        self.path.to_string_lossy()
    }

    /// Its symbols that have to do with MPI. An import has no address.
    fn symbols(&self) -> Vec<Symbol> {
        let read = || {
            let file = crate::agent::open_unheard(&self.path, libc::O_RDONLY)?;
            // SAFETY: the program runs from such a mapping too.
            let bytes = unsafe { memmap2::Mmap::map(&file) }.ok()?;
            let header = Elf::parse_header(&bytes).ok()?;
            let context = goblin::container::Ctx::default();
            let (first, count) = (header.e_shoff as usize, header.e_shnum.into());
            let sections = goblin::elf::SectionHeader::parse(&bytes, first, count, context).ok()?;
            let table = sections.iter().find(|section| section.sh_type == goblin::elf::section_header::SHT_DYNSYM)?;
            let names = bytes.get(sections.get(table.sh_link as usize)?.file_range()?)?;
            let count = (table.sh_size / table.sh_entsize.max(1)) as usize;
            let symbols = sym::Symtab::parse(&bytes, table.sh_offset as usize, count, context).ok()?;
            let wanted = symbols.iter().filter_map(|symbol| {
                let name = names.get(symbol.st_name..)?;
                ["MPI", "PMPI", "ompi_", "pmpi_"].iter().find(|prefix| name.starts_with(prefix.as_bytes()))?;
                Some(Symbol {
                    name: CStr::from_bytes_until_nul(name).ok()?.to_string_lossy().into_owned(),
                    address: if symbol.st_shndx == 0 { 0 } else { self.base as u64 + symbol.st_value },
                    size: symbol.st_size,
                    is_function: symbol.is_function(),
                })
            });
            Some(wanted.collect())
        };
        read().unwrap_or_default()
    }

    /// Finds a symbol as the object itself does: the executable's copy of a variable comes first.
    fn look_up(&self) -> impl Fn(&CStr) -> Word + use<> {
        // SAFETY: the names end with zeros, and the object is loaded already.
        let own = unsafe { libc::dlopen(self.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        // SAFETY: the same.
        let find = |scope, name: &CStr| Word(unsafe { libc::dlsym(scope, name.as_ptr()) } as usize);
        move |name| {
            Some(find(libc::RTLD_DEFAULT, name)).filter(|found| !found.is_null()).unwrap_or_else(|| find(own, name))
        }
    }
}

/// A library that can be taken over.
pub struct Adoption {
    pub path: CString,
    pub constants: Option<Constants>,
    object: Object,
    entries: Vec<(u64, Function)>,
}

/// Fails with the reason why the library must be left to run by itself.
fn prepare(address: Word) -> Result<Adoption, String> {
    let object = object_at(address).ok_or("its MPI library cannot be found")?;
    let (symbols, look_up) = (object.symbols(), object.look_up());
    Dialect::learn(&look_up)
        .ok_or_else(|| format!("{} has neither MPICH's interface nor Open MPI's", object.name()))?;
    let defined = symbols.iter().filter(|symbol| symbol.is_function && symbol.address != 0);
    let mut exports: FxHashMap<&str, u64> = defined.map(|symbol| (symbol.name.as_str(), symbol.address)).collect();
    let mut entries = Vec::new();
    for function in table::functions().into_iter().rev() {
        let [profiled, plain] =
            [&format!("P{}", function.name), &function.name].map(|name| exports.remove(name.as_str()));
        let addresses = [profiled, plain.filter(|plain| Some(*plain) != profiled)].into_iter().flatten();
        entries.extend(addresses.filter(|_| function.handler.is_some()).map(|address| (address, function.copy(false))));
    }
    // Tools and predefined callbacks need no running library.
    let is_call = |name: &str| {
        let rest = name
            .trim_start_matches('P')
            .strip_prefix("MPI")
            .and_then(|rest| rest.trim_start_matches('X').strip_prefix('_'));
        rest.is_some_and(|rest| !rest.starts_with("T_") && rest.chars().any(char::is_lowercase))
    };
    exports.retain(|name, _| is_call(name));
    let users = objects()
        .into_iter()
        .filter(|user| !exports.is_empty() && !BINDINGS.iter().any(|part| user.name().contains(part)));
    if let Some(call) =
        users.flat_map(|user| user.symbols()).find(|symbol| symbol.address == 0 && exports.contains_key(&*symbol.name))
    {
        return Err(format!("it uses {}, which ckpt does not know", call.name));
    }
    for (name, address) in exports {
        let mut unknown = Function::new(name.trim_start_matches('P').into(), "host", Form::Blocking, Vec::new());
        unknown.handler = Some(unsupported);
        entries.push((address, unknown));
    }
    fortran::learn_sentinels(&look_up);
    let data = symbols.iter().filter(|symbol| !symbol.is_function).map(|symbol| (symbol.name.as_str(), symbol.size));
    let constants = Some(Constants::new(data, object.span.clone(), look_up));
    let path = std::path::absolute(OsStr::from_bytes(object.path.as_bytes())).map_err(|error| error.to_string())?;
    Ok(Adoption { path: CString::new(path.as_os_str().as_bytes()).unwrap_or_default(), constants, object, entries })
}

impl Adoption {
    /// From here on, the program's calls come to the shim.
    pub fn complete(self) -> Result<(), String> {
        divert(&self.object, self.entries)?;
        gate::enter().bind_functions();
        adopt_fortran()
    }
}

/// Open MPI's Fortran binding reads the library's structures through handles, so the shim has its own. MPICH's goes
/// through functions.
fn adopt_fortran() -> Result<(), String> {
    let is_new = |object: &Object| !ADOPTED.lock().unwrap_or_else(PoisonError::into_inner).contains(&object.base);
    let Some(binding) = objects().into_iter().find(|object| object.name().contains("/libmpi_mpifh.") && is_new(object))
    else {
        return Ok(());
    };
    let symbols = binding.symbols();
    let exports: FxHashMap<&str, u64> = symbols.iter().map(|symbol| (symbol.name.as_str(), symbol.address)).collect();
    let entries = functions().filter(|function| fortran::is_served(function)).flat_map(|function| {
        let name = function.name.to_lowercase();
        let [own, profiled] = [format!("o{name}_f"), format!("p{name}_")].map(|name| exports.get(&*name).copied());
        let addresses = [own, profiled.filter(|profiled| Some(*profiled) != own)].into_iter().flatten();
        addresses.filter(|address| *address != 0).map(|address| (address, function.copy(true)))
    });
    divert(&binding, entries.collect())
}

/// The shim may be out of a near jump's reach, so the jumps lead to a far one in a page beside the object.
fn divert(object: &Object, entries: Vec<(u64, Function)>) -> Result<(), String> {
    let mut adopted = ADOPTED.lock().unwrap_or_else(PoisonError::into_inner);
    adopted.push(object.base);
    let (entry, addresses) = (arch::address(arch::shim_entry), || entries.iter().map(|(address, _)| *address));
    let (Some(first), Some(last)) = (addresses().min(), addresses().max()) else { return Ok(()) };
    let reaches = |target: &u64| [first, last].iter().all(|place| numbered_jump(*place, 0, *target).is_some());
    let target = match reaches(&entry) {
        true => entry,
        false => {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            let wishes =
                (1..1 << 18).flat_map(|step| [first - step * PAGE, last + step * PAGE]).map(|wish| wish / PAGE * PAGE);
            // SAFETY: the mapping is new.
            let is_free =
                |wish: &u64| unsafe { libc::mmap(*wish as _, PAGE as usize, PROT_READ, flags, -1, 0) } as u64 == *wish;
            let page = wishes.filter(reaches).find(is_free).ok_or("there is no room beside the MPI library")?;
            overwrite(page, &far_jump(entry)).map(|()| page)?
        }
    };
    while_writable(first..last + 16, || {
        for ((address, mut function), number) in entries.into_iter().zip(functions().count()..) {
            function.replaced = Some((address, Word::from(address).read()));
            FUNCTIONS[number].store(Box::leak(Box::new(function)), Release);
            _ = numbered_jump(address, number as u32, target).map(|jump| Word::from(address).write(jump));
        }
    })
    .map_err(String::from)
}

pub fn while_writable(code: Range<u64>, edit: impl FnOnce()) -> Result<(), &'static str> {
    let start = code.start / PAGE * PAGE;
    // SAFETY: the code stays executable.
    let protect =
        |rights: i32| unsafe { arch::syscall(libc::SYS_mprotect, [start, code.end - start, rights as u64, 0, 0, 0]) };
    if protect(PROT_READ | PROT_WRITE | PROT_EXEC) != 0 {
        return Err("this node does not let a program change its code");
    }
    edit();
    protect(PROT_READ | PROT_EXEC);
    Ok(())
}

pub fn overwrite(address: u64, code: &[u8]) -> Result<(), &'static str> {
    let write = || (address..).zip(code).for_each(|(place, byte)| Word::from(place).write(*byte));
    while_writable(address..address + code.len() as u64, write)
}
