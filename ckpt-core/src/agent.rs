//! The agent's file, and a copy of the agent in some process.

use crate::proc::{self, Area, Memory};
use crate::types::{PAGE, PathMap, Span};
use anyhow::{Context, Result, ensure};
use ckpt_abi::arch::THUNK_BYTES;
use ckpt_abi::settings::{Alias, Settings};
use ckpt_abi::{AGENT_NAME, Layout, Site, State, VERSION};
use goblin::elf::{Elf, program_header, reloc};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

static LIBRARY: &[u8] = include_bytes!(env!("AGENT"));

pub const READY: usize = offset_of!(State, ready);
pub const SEATS: usize = offset_of!(State, seats);
pub const LEFTOVER: usize = offset_of!(State, leftover);
pub const ALIASES: usize = offset_of!(State, aliases);
pub const RSEQ_OFFSET: usize = offset_of!(State, rseq_offset);
pub const INHERITS_PRIORITY: usize = offset_of!(State, inherits_priority);
pub const MPI: usize = offset_of!(State, mpi);
pub const EXCLUDED: usize = offset_of!(State, excluded);
pub const EXAMINED: usize = offset_of!(State, examined);
pub const EXECUTABLE: usize = offset_of!(State, executable);

/// A copy of the agent in a process. The places in `layout` are addresses.
#[derive(Clone, Debug)]
pub struct Agent {
    pub address: u64,
    pub layout: Layout,
    pub sites: Vec<Site>,
    /// The address of libc's `clock_gettime`; 0 if no shared libc has been hooked.
    pub clock_gettime: u64,
}

impl Agent {
    /// Reads the agent whose layout table is at `address`.
    pub fn at(memory: &Memory, address: u64) -> Result<Self> {
        let layout = placed(memory.get(address)?, address);
        ensure!(layout.version == VERSION, "it holds an agent of version {}; use a newer ckpt", layout.version);
        let [clock_gettime, _, _, count]: [u64; 4] =
            memory.get(layout.state + offset_of!(State, clock_gettime) as u64)?;
        let sites = memory.bytes(layout.state + offset_of!(State, sites) as u64, count as usize * size_of::<Site>())?;
        let sites = sites.chunks(size_of::<Site>()).filter_map(|site| Site::read_from_bytes(site).ok());
        let sites = sites.filter(|site| crate::own_calls::is_in_place(site, memory)).collect();
        Ok(Self { address, layout, sites, clock_gettime })
    }

    /// The agent among a process's mappings, if it has one that is ready.
    pub fn find(memory: &Memory, areas: &[Area]) -> Option<Self> {
        areas.iter().filter(|area| Self::maps(area) && area.offset == 0).find_map(|area| {
            let entry: u64 = memory.get(area.span.start + offset_of!(libc::Elf64_Ehdr, e_entry) as u64).ok()?;
            let agent = Self::at(memory, area.span.start.checked_add(entry)?).ok()?;
            (memory.get::<u64>(agent.variable(READY)).ok()? != 0).then_some(agent)
        })
    }

    pub fn maps(area: &Area) -> bool {
        area.name
            .as_os_str()
            .as_bytes()
            .strip_prefix(b"/memfd:")
            .is_some_and(|name| name.starts_with(AGENT_NAME.to_bytes()))
    }

    /// The address of a field of the agent's [`State`].
    pub fn variable(&self, field: usize) -> u64 {
        self.layout.state + field as u64
    }

    /// Has hooks end with a wait for as many times as there are `stragglers`, or with none stops that.
    pub fn linger(&self, memory: &Memory, stragglers: usize) -> Result<()> {
        memory.put(self.variable(offset_of!(State, linger)), &(4 * stragglers as u64))
    }

    /// Whether an instruction is the agent's, or in one of its copies of hooked sites.
    pub fn has_code_at(&self, address: u64) -> bool {
        let in_copy = |site: &Site| Span::at(site.copy, THUNK_BYTES as u64).contains(address);
        (self.layout.text_start..self.layout.text_end).contains(&address) || self.sites.iter().any(in_copy)
    }

    /// Where a thread that has come into a hooked site, but has not made its call, is in the copy that leads to the hook.
    pub fn hooked_place(&self, address: u64) -> Option<u64> {
        let site = self.sites.iter().find(|site| (site.start + 1..=site.address).contains(&address))?;
        Some(site.copy + (address - site.start))
    }

    pub fn site(&self, address: u64) -> Option<&Site> {
        self.sites.iter().find(|site| site.address == address)
    }
}

fn placed(mut layout: Layout, address: u64) -> Layout {
    for word in layout.as_mut_bytes().as_chunks_mut().0.iter_mut().skip(1) {
        *word = u64::from_ne_bytes(*word).wrapping_add(address).to_ne_bytes();
    }
    layout
}

/// The agent as it lies in memory, for placing where no dynamic linker will: in a static program, or as the restorer.
pub struct Flat {
    pub bytes: Vec<u8>,
    /// The pages that hold code. The others are writable.
    pub text: Span,
    pub address: u64,
    pub layout: Layout,
}

impl Flat {
    /// The same at every base.
    pub fn length() -> Result<u64> {
        Ok(Self::at(0)?.bytes.len() as u64)
    }

    pub fn at(base: u64) -> Result<Self> {
        let elf = Elf::parse(LIBRARY)?;
        let segments = || elf.program_headers.iter().filter(|segment| segment.p_type == program_header::PT_LOAD);
        let length = segments().map(|segment| segment.vm_range().end).max().unwrap_or(0);
        let mut bytes = vec![0; length.next_multiple_of(PAGE as usize)];
        for segment in segments() {
            bytes[segment.vm_range()][..segment.p_filesz as usize].copy_from_slice(&LIBRARY[segment.file_range()]);
        }
        for relocation in elf.dynrelas.iter().filter(|relocation| relocation.r_type == reloc::R_X86_64_RELATIVE) {
            let value = base.wrapping_add_signed(relocation.r_addend.unwrap_or(0));
            bytes[relocation.r_offset as usize..][..8].copy_from_slice(&value.to_ne_bytes());
        }
        let table = Layout::read_from_prefix(&bytes[elf.entry as usize..]).ok().context("the agent has no layout")?.0;
        let layout = placed(table, base + elf.entry);
        bytes[(layout.state - base) as usize + READY] = 1;
        let text = Span { start: base, end: layout.text_end.next_multiple_of(PAGE) };
        Ok(Self { bytes, text, address: base + elf.entry, layout })
    }
}

/// The in-memory file that the job's programs preload, through the keeper's descriptor for it. Needing no place on
/// disk, it works where `/tmp` is full, `noexec` or cleaned, and it carries this job's settings.
pub struct Preload {
    file: File,
    pub settings: Settings,
    pub aliases: Vec<Alias>,
    /// Whether a launcher that the job starts is replaced by a stand-in.
    pub diverts_launchers: bool,
}

impl Preload {
    pub fn new(supervisor: u64, directory: &Path) -> Result<Self> {
        let file = File::from(memfd_create(AGENT_NAME, MFdFlags::MFD_CLOEXEC).context("cannot make the agent's file")?);
        let mut settings = Settings { supervisor, ..Settings::new_zeroed() };
        for (room, name) in
            settings.directory.iter_mut().zip([directory.join(""), crate::witness::logical_name(directory).join("")])
        {
            room.iter_mut()
                .rev()
                .skip(1)
                .rev()
                .zip(name.as_os_str().as_bytes())
                .for_each(|(place, byte)| *place = *byte);
        }
        Ok(Self { file, settings, aliases: Vec::new(), diverts_launchers: true })
    }

    /// Has the agents follow the directories that have moved since the job started.
    pub fn follow(&mut self, moved: &PathMap) -> Result<()> {
        let mut pairs: Vec<_> =
            moved.0.iter().map(|(old, _)| (old, moved.apply(old))).filter(|(old, new)| *old != new).collect();
        pairs.sort_by_key(|(old, _)| std::cmp::Reverse((old.as_os_str().len(), *old)));
        pairs.dedup();
        let names = pairs.iter().flat_map(|(old, new)| [old.components().collect(), new.clone()]);
        let bytes: Vec<u8> =
            names.flat_map(|name: std::path::PathBuf| [name.as_os_str().as_bytes(), b"\0"].concat()).collect();
        let room = self.settings.moves.len();
        ensure!(bytes.len() < room, "the paths that have moved take more than {room} bytes together");
        self.settings.moves[..bytes.len()].copy_from_slice(&bytes);
        Ok(())
    }

    /// The descriptor that the keeper must hold, at this number.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The path that preloads the agent, given the keeper's id in the job's PID namespace.
    pub fn path(&self, keeper: Pid) -> std::path::PathBuf {
        proc::path(keeper, &format!("fd/{}", self.file.as_raw_fd()))
    }

    /// Where the settings lie in the file.
    fn settings_place() -> Result<u64> {
        let address = Flat::at(0)?.layout.settings;
        let segments = Elf::parse(LIBRARY)?.program_headers;
        let data = segments.iter().find(|segment| segment.vm_range().contains(&(address as usize)));
        data.map(|data| address - data.p_vaddr + data.p_offset).context("the agent has no settings")
    }

    /// Changes a part of the settings, at this offset within them, for the programs that start from now on.
    pub(crate) fn amend(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, Self::settings_place()? + offset as u64).context("cannot write the agent's file")
    }

    /// Has those programs find out which of their own system calls to hook.
    pub fn begin_journalling(&self) -> Result<()> {
        self.amend(offset_of!(Settings, journals), 1u64.as_bytes())
    }

    /// Writes the agent with its settings and aliases.
    pub fn publish(&mut self, keeper: Pid) -> Result<()> {
        let path = self.path(keeper);
        let path = path.as_os_str().as_bytes();
        self.settings.preload[..path.len()].copy_from_slice(path);
        if self.diverts_launchers {
            let program = proc::path(keeper, "exe");
            self.settings.takeover[..program.as_os_str().len()].copy_from_slice(program.as_os_str().as_bytes());
        }
        let table = (LIBRARY.len() as u64).next_multiple_of(PAGE);
        self.settings.aliases = [table, self.aliases.len() as u64];
        let place = Self::settings_place()?;
        for (bytes, offset) in [(LIBRARY, 0), (self.settings.as_bytes(), place), (self.aliases.as_bytes(), table)] {
            self.file.write_all_at(bytes, offset).context("cannot write the agent's file")?;
        }
        Ok(())
    }
}

/// The agent for a launcher and all that it starts. `words` are those of [`Settings::takeover`].
pub fn for_launcher(words: &[&[u8]], of_job: &Settings) -> Result<Vec<u8>> {
    let mut settings = Settings { supervisor: of_job.supervisor, warning: of_job.warning, ..Settings::new_zeroed() };
    let (mut library, words) = (LIBRARY.to_vec(), words.join(&0));
    ensure!(words.len() + 2 <= settings.takeover.len(), "the paths of ckpt and of the job's directory are too long");
    settings.takeover[..words.len()].copy_from_slice(&words);
    library[Preload::settings_place()? as usize..][..size_of::<Settings>()].copy_from_slice(settings.as_bytes());
    Ok(library)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_needs_no_library() {
        let elf = Elf::parse(LIBRARY).unwrap();
        let names = elf
            .dynsyms
            .iter()
            .filter(|symbol| symbol.st_name != 0 && symbol.st_shndx == 0)
            .map(|symbol| &elf.dynstrtab[symbol.st_name]);
        assert_eq!(names.collect::<Vec<_>>(), ["_r_debug"]);
        assert!(elf.libraries.is_empty());
    }
}
