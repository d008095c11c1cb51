//! Where the code and the functions of a 64-bit ELF file lie. Anything else, or a damaged one, has none.

use crate::types::Span;
use goblin::elf::dynamic::{DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_STRSZ, DT_STRTAB};
use goblin::elf64::header::{Header, SIZEOF_EHDR};
use goblin::elf64::program_header::{ProgramHeader, SIZEOF_PHDR};
use goblin::elf64::section_header::{SHF_EXECINSTR, SIZEOF_SHDR, SectionHeader};
use zerocopy::{FromBytes, IntoBytes};

/// Fills a buffer from an offset of the file.
pub type Read<'a> = &'a dyn Fn(u64, &mut [u8]) -> Option<()>;

const CHUNK: u64 = 1 << 20;
/// The version and encodings with which linkers write the sorted table of unwind entries.
const USUAL_TABLE: u32 = u32::from_le_bytes([1, 0x1b, 0x03, 0x3b]);

struct Segment {
    kind: u32,
    flags: u32,
    in_file: Span,
    address: u64,
}

pub struct Elf<'a> {
    read: Read<'a>,
    segments: Vec<Segment>,
}

impl<'a> Elf<'a> {
    pub fn new(read: Read<'a>) -> Option<Self> {
        let mut elf = Self { read, segments: Vec::new() };
        let header = elf.header().filter(|header| header.e_machine == libc::EM_X86_64)?;
        let table = elf.table(header.e_phoff, header.e_phnum, SIZEOF_PHDR)?;
        for entry in ProgramHeader::from_bytes(&table, header.e_phnum.into()) {
            let in_file = Span { start: entry.p_offset, end: entry.p_offset.checked_add(entry.p_filesz)? };
            elf.segments.push(Segment { kind: entry.p_type, flags: entry.p_flags, in_file, address: entry.p_vaddr });
        }
        Some(elf)
    }

    fn header(&self) -> Option<Header> {
        let bytes = self.bytes(Span::at(0, SIZEOF_EHDR as u64)).filter(|bytes| bytes.starts_with(b"\x7fELF\x02"))?;
        Header::parse(&bytes).ok()
    }

    fn table(&self, start: u64, count: u16, entry_bytes: usize) -> Option<Vec<u8>> {
        self.bytes(Span { start, end: start.checked_add(u64::from(count) * entry_bytes as u64)? })
    }

    fn get<T: FromBytes + IntoBytes>(&self, offset: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.read)(offset, value.as_mut_bytes()).map(|()| value)
    }

    pub fn bytes(&self, span: Span) -> Option<Vec<u8>> {
        let mut bytes = vec![0; span.length() as usize];
        (self.read)(span.start, &mut bytes).map(|()| bytes)
    }

    fn loaded(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.kind == libc::PT_LOAD)
    }

    /// Shows all the code in pieces, each with its offset, that overlap by `overlap` bytes.
    pub fn for_each_piece(&self, overlap: u64, mut look: impl FnMut(u64, &[u8])) {
        let mut buffer = Vec::new();
        for Segment { in_file, .. } in self.loaded().filter(|segment| segment.flags & libc::PF_X != 0) {
            for start in (in_file.start..in_file.end).step_by(CHUNK as usize) {
                buffer.resize((in_file.end - start).min(CHUNK + overlap) as usize, 0);
                let Some(()) = (self.read)(start, &mut buffer) else { break };
                look(start, &buffer);
            }
        }
    }

    /// The offsets of the segment that has the byte at `offset`.
    pub fn code_at(&self, offset: u64) -> Option<Span> {
        self.loaded().map(|segment| segment.in_file).find(|span| span.contains(offset))
    }

    /// Whether the code at the offset `user` finds `text` at `place`: an address, or one reckoned from its own offset.
    pub fn has_text(&self, user: u64, place: u64, text: &[u8]) -> bool {
        let code = self.loaded().find(|segment| segment.in_file.contains(user));
        let shifted = code.map(|code| place.wrapping_add(code.address).wrapping_sub(code.in_file.start));
        let found = |address| self.bytes(Span::at(self.offset_of(address)?, text.len() as u64));
        [place].into_iter().chain(shifted).filter_map(found).any(|found| found == text)
    }

    fn offset_of(&self, address: u64) -> Option<u64> {
        self.loaded().find_map(|segment| {
            let within = address.checked_sub(segment.address).filter(|within| *within < segment.in_file.length())?;
            Some(segment.in_file.start + within)
        })
    }

    /// The offsets of the sections that hold instructions. A segment may hold constants too.
    pub fn code_sections(&self) -> Option<Vec<Span>> {
        let header = self.header().filter(|header| header.e_shnum > 0)?;
        let table = self.table(header.e_shoff, header.e_shnum, SIZEOF_SHDR)?;
        let sections = SectionHeader::from_bytes(&table, header.e_shnum.into());
        let code = sections.iter().filter(|section| section.sh_flags & u64::from(SHF_EXECINSTR) != 0);
        code.map(|section| self.loaded_part(section.sh_offset, section.sh_size)).collect()
    }

    /// Nothing unless one segment has all these offsets.
    fn loaded_part(&self, start: u64, length: u64) -> Option<Span> {
        let end = start.checked_add(length)?;
        let has_it = |segment: &Segment| segment.in_file.start <= start && end <= segment.in_file.end;
        self.loaded().any(has_it).then_some(Span { start, end })
    }

    /// The table whose address and length these two tags of the dynamic section give. Without them it is empty.
    fn dynamic_table(&self, tags: [u64; 2]) -> Option<Vec<u8>> {
        let section = self.segments.iter().find(|segment| segment.kind == libc::PT_DYNAMIC)?.in_file;
        let entries = self.bytes(self.loaded_part(section.start, section.length())?)?;
        let entries = || entries.chunks(16).filter_map(|entry| <[u64; 2]>::read_from_bytes(entry).ok());
        match tags.map(|wanted| entries().find(|[tag, _]| *tag == wanted)) {
            [Some([_, address]), Some([_, length])] if length > 0 => {
                self.bytes(self.loaded_part(self.offset_of(address)?, length)?)
            }
            _ => Some(Vec::new()),
        }
    }

    pub fn relocation_kinds(&self) -> Option<Vec<u32>> {
        let tables = [self.dynamic_table([DT_RELA, DT_RELASZ])?, self.dynamic_table([DT_JMPREL, DT_PLTRELSZ])?];
        let entries = tables.iter().flat_map(|table| table.chunks(24));
        entries.map(|entry| Some(<[u64; 3]>::read_from_bytes(entry).ok()?[1] as u32)).collect()
    }

    /// Whether a symbol, version or library that it defines or needs has a name with these bytes.
    pub fn has_dynamic_name(&self, name: &[u8]) -> Option<bool> {
        Some(memchr::memmem::find(&self.dynamic_table([DT_STRTAB, DT_STRSZ])?, name).is_some())
    }

    /// The sorted table of unwind entries, and how many it has.
    fn unwind_table(&self) -> Option<(&Segment, u32)> {
        let table = self.segments.iter().find(|segment| segment.kind == libc::PT_GNU_EH_FRAME)?;
        let [USUAL_TABLE, _, count]: [u32; 3] = self.get(table.in_file.start)? else { return None };
        Some((table, count))
    }

    /// The addresses of a function and of its description.
    fn unwind_entry(&self, table: &Segment, index: u32) -> Option<[u64; 2]> {
        let pair: [i32; 2] = self.get(table.in_file.start.checked_add(12 + 8 * u64::from(index))?)?;
        Some(pair.map(|distance| table.address.wrapping_add_signed(distance.into())))
    }

    fn described(&self, [start, description]: [u64; 2]) -> Option<Span> {
        let [_, _, from_here, length]: [i32; 4] = self.get(self.offset_of(description)?)?;
        // This holds only if the entry has the usual encoding.
        let is_usual = description.wrapping_add_signed(8 + i64::from(from_here)) == start;
        self.loaded_part(self.offset_of(start)?, length.try_into().ok()?).filter(|_| is_usual)
    }

    /// The offsets of every function that the unwind tables have.
    pub fn functions(&self) -> Option<Vec<Span>> {
        let (table, count) = self.unwind_table()?;
        (0..count).map(|index| self.described(self.unwind_entry(table, index)?)).collect()
    }

    /// Those of the one that has the byte at `offset`.
    pub fn function_at(&self, offset: u64) -> Option<Span> {
        let (table, count) = self.unwind_table()?;
        let code = self.loaded().find(|segment| segment.in_file.contains(offset))?;
        let address = code.address.wrapping_add(offset - code.in_file.start);
        let (mut low, mut high) = (0, count);
        while high - low > 1 {
            let middle = low + (high - low) / 2;
            if self.unwind_entry(table, middle)?[0] <= address { low = middle } else { high = middle }
        }
        self.described(self.unwind_entry(table, low)?).filter(|span| span.contains(offset))
    }
}
