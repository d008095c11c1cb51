//! Where the code and the functions of a 64-bit ELF file lie. Anything else, or a damaged one, has none.

use crate::types::Span;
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
        let header: [u64; 8] = elf.get(0)?;
        let is_ours = header.as_bytes().starts_with(b"\x7fELF\x02") && (header[2] >> 16) as u16 == libc::EM_X86_64;
        let table =
            elf.bytes(Span::at(u64::from(header[4] as u32), u64::from(header[7] as u16) * 56)).filter(|_| is_ours)?;
        for entry in table.chunks(56) {
            let [kind, offset, address, _, length, ..] = <[u64; 7]>::read_from_bytes(entry).ok()?;
            let in_file = Span { start: offset, end: offset.checked_add(length)? };
            elf.segments.push(Segment { kind: kind as u32, flags: (kind >> 32) as u32, in_file, address });
        }
        Some(elf)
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

    /// The offsets of the function that has the byte at `offset`, if the unwind tables have it.
    pub fn function_at(&self, offset: u64) -> Option<Span> {
        let table = self.segments.iter().find(|segment| segment.kind == libc::PT_GNU_EH_FRAME)?;
        let code = self.loaded().find(|segment| segment.in_file.contains(offset))?;
        let [USUAL_TABLE, _, count]: [u32; 3] = self.get(table.in_file.start)? else { return None };
        let address = code.address.wrapping_add(offset - code.in_file.start);
        let entry = |index: u32| {
            let pair: [i32; 2] = self.get(table.in_file.start.checked_add(12 + 8 * u64::from(index))?)?;
            Some(pair.map(|distance| table.address.wrapping_add_signed(distance.into())))
        };
        let (mut low, mut high) = (0, count);
        while high - low > 1 {
            let middle = low + (high - low) / 2;
            if entry(middle)?[0] <= address { low = middle } else { high = middle }
        }
        let [start, description] = entry(low)?;
        let [_, _, from_here, length]: [i32; 4] = self.get(self.offset_of(description)?)?;
        // This holds only if the entry has the usual encoding.
        let is_usual = description.wrapping_add_signed(8 + i64::from(from_here)) == start;
        let span = Span::at(offset.checked_sub(address.checked_sub(start)?)?, length.try_into().ok()?);
        (is_usual && span.contains(offset) && span.end <= code.in_file.end).then_some(span)
    }
}
