//! Where a process has crashed, in terms that hold from one run and one node to the next.

use crate::arch::registers::{Context, RIP, RSP};
use crate::proc::{self, Area, Memory};
use ckpt_abi::notice::Crash;
use goblin::elf::{Elf, program_header};
use nix::unistd::Pid;
use std::path::PathBuf;

/// How much of the stack is searched.
const STACK_BYTES: u64 = 64 << 10;
/// `mov rax, 15; syscall` and `mov eax, 15; syscall`, to which a signal handler returns.
const RESTORERS: [&[u8]; 2] = [&[0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05], &[0xb8, 15, 0, 0, 0, 0x0f, 0x05]];
/// How the names of the C library begin. After a restart the agent may make its system calls for it.
const LIBC: [&str; 3] = ["libc.so", "libc-2.", "memfd:ckpt"];
/// A crash in one of these, or in the C library, is put down to its caller.
const RUNTIMES: [&str; 6] = ["libpthread", "libstdc++", "libgcc_s", "libgfortran", "ld-linux", "memfd:"];

/// An instruction in a file.
pub struct Spot {
    file: PathBuf,
    offset: u64,
}

pub struct Fault {
    pub signal: i32,
    pub crash: Crash,
    pub program: String,
    spot: Option<Spot>,
    /// The first call outside the language's runtime that the stack seems to hold, if the crash is within that.
    caller: Option<Spot>,
}

impl Spot {
    fn at(areas: &[Area], address: u64) -> Option<Self> {
        let area = areas
            .iter()
            .find(|area| area.span.contains(address) && area.protection & libc::PROT_EXEC != 0 && area.named("/"))?;
        Some(Self { file: area.name.clone(), offset: address - area.span.start + area.offset })
    }

    fn file_name(&self) -> String {
        self.file.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn is_in(&self, libraries: &[&str]) -> bool {
        let name = self.file_name();
        libraries.iter().any(|library| name.starts_with(library))
    }

    fn is_runtime(&self) -> bool {
        self.is_in(&LIBC) || self.is_in(&RUNTIMES)
    }

    /// The address that the file's own tables give it, and the function that has it.
    fn look_up(&self) -> Option<(u64, Option<String>)> {
        // SAFETY: a process has just run from such a mapping too.
        let bytes = unsafe { memmap2::Mmap::map(&std::fs::File::open(&self.file).ok()?) }.ok()?;
        let elf = Elf::parse(&bytes).ok()?;
        let mut segments = elf.program_headers.iter().filter(|segment| segment.p_type == program_header::PT_LOAD);
        let segment = segments.find(|segment| segment.file_range().contains(&(self.offset as usize)))?;
        let address = self.offset - segment.p_offset + segment.p_vaddr;
        let function =
            [(&elf.syms, &elf.strtab), (&elf.dynsyms, &elf.dynstrtab)].into_iter().find_map(|(symbols, names)| {
                let symbol = symbols
                    .iter()
                    .find(|symbol| symbol.is_function() && address.wrapping_sub(symbol.st_value) < symbol.st_size)?;
                Some(format!("{:.200}+{:#x}", names.get_at(symbol.st_name)?, address - symbol.st_value))
            });
        Some((address, function))
    }

    fn describe(&self) -> String {
        let (address, function) = self.look_up().unwrap_or((self.offset, None));
        let place = format!("{}+{address:#x}", self.file_name());
        function.map_or(place.clone(), |function| format!("{function} ({place})"))
    }
}

impl Fault {
    /// The process waits in the agent's handler.
    pub fn examine(process: Pid, signal: i32, crash: Crash) -> Self {
        let program = proc::stat(process).map(|stat| stat.comm).unwrap_or_default();
        let (spot, caller) = Self::locate(process, signal, crash).unwrap_or_default();
        Self { signal, crash, program, spot, caller }
    }

    fn locate(process: Pid, signal: i32, crash: Crash) -> Option<(Option<Spot>, Option<Spot>)> {
        let (areas, memory) = (proc::areas(process, "maps").ok()?, Memory::open(process).ok()?);
        let words = |top: u64| {
            let end = areas
                .iter()
                .find(|area| area.span.contains(top))
                .map_or(top, |area| area.span.end.min(top + STACK_BYTES));
            let bytes = memory.bytes(top, (end - top) as usize).unwrap_or_default();
            let words: Vec<u64> = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
            words
                .into_iter()
                .zip((top..).step_by(8))
                .filter_map(|(word, place)| Some((word, place, Spot::at(&areas, word)?)))
        };
        // A handler that has printed a backtrace raises the signal again. The frame of the first is further up.
        let is_restorer =
            |word| memory.bytes(word, 9).is_ok_and(|code| RESTORERS.iter().any(|restorer| code.starts_with(restorer)));
        let is_raised_again = crash.code <= 0 && signal != libc::SIGABRT;
        let frame = is_raised_again.then(|| words(crash.stack).find(|(word, ..)| is_restorer(*word))).flatten();
        let first = frame
            .and_then(|(_, place, _)| memory.get::<Context>(place + 8).ok())
            .map(|first| [RIP, RSP].map(|name| first.registers[name]));
        let [instruction, stack] = first.unwrap_or([crash.instruction, crash.stack]);
        let spot = Spot::at(&areas, instruction);
        // `call` with a distance, through a register, or through memory.
        let follows_call = |word: u64| {
            memory
                .get::<[u8; 6]>(word - 6)
                .is_ok_and(|code| code[1] == 0xe8 || code[0] == 0xff || code[4] == 0xff || code[3] == 0xff)
        };
        let callers =
            || words(stack).find(|(word, _, spot)| !spot.is_runtime() && follows_call(*word)).map(|(.., spot)| spot);
        let caller = spot.as_ref().is_none_or(Spot::is_runtime).then(callers).flatten();
        Some((spot, caller))
    }

    /// Reads the files' symbols. Which variant of a runtime's function runs depends on the processor, so that is left out.
    pub fn place(&self) -> Option<String> {
        let within = match &self.spot {
            Some(spot) if spot.is_in(&LIBC) => "libc".into(),
            Some(spot) => spot.file_name(),
            None => "no known code".into(),
        };
        let place = match &self.caller {
            Some(caller) => format!("in {within}, called from {}", caller.describe()),
            None => format!("in {}", self.spot.as_ref()?.describe()),
        };
        Some(if place.contains(&self.program) { place } else { format!("{place}, of {}", self.program) })
    }
}
