//! One plane in its stored form: a mode, then what the mode needs.

use zstd::zstd_safe::{CCtx, DCtx};

use super::ZSTD_LEVEL;
use super::bitpack::{self, BLOCK_BYTES, Block, Range};
use super::isa::{ROW_BYTES, Row};

const RAW: u8 = 0;
const CONSTANT: u8 = 1;
const PACKED: u8 = 2;
const ZSTD: u8 = 3;

/// zstd is many times slower than the other modes, so it has to save one byte in so many of the plane.
const ZSTD_GAIN_ONE_IN: usize = 16;

/// Writes a plane at the start of `out`, which has room for it raw, and returns the length and whether zstd paid.
#[inline(always)]
pub(super) fn encode(
    blocks: &[Block],
    zstd: Option<&mut CCtx>,
    ranges: &mut Vec<Range>,
    out: &mut [u8],
) -> (usize, bool) {
    let plane = blocks.as_flattened();
    let (mode, out) = out.split_first_mut().expect("there is room for the plane");
    ranges.clear();
    for block in blocks {
        ranges.push(bitpack::range(block));
    }
    if ranges.iter().all(|&range| range == [plane[0], 0]) {
        (*mode, out[0]) = (CONSTANT, plane[0]);
        return (2, false);
    }
    let packed_len = ranges.as_flattened().len() + bitpack::packed_len(ranges);
    let worthwhile = packed_len.min(plane.len()).saturating_sub(plane.len() / ZSTD_GAIN_ONE_IN);
    if let Some(zstd) = zstd.filter(|_| worthwhile > 0) {
        let (header, frame) = out.split_at_mut(size_of::<u32>());
        if let Some(len) = zstd.compress(frame, plane, ZSTD_LEVEL).ok().filter(|len| header.len() + len < worthwhile) {
            *mode = ZSTD;
            header.copy_from_slice(&(len as u32).to_le_bytes());
            return (1 + header.len() + len, true);
        }
    }
    if packed_len >= plane.len() {
        *mode = RAW;
        out[..plane.len()].copy_from_slice(plane);
        return (1 + plane.len(), false);
    }
    *mode = PACKED;
    let (header, rows) = out.split_at_mut(ranges.as_flattened().len());
    header.copy_from_slice(ranges.as_flattened());
    let mut rows = rows.as_chunks_mut().0;
    for (block, &[least, bits]) in blocks.iter().zip(&*ranges) {
        bitpack::pack(block, least, rows.split_off_mut(..usize::from(bits)).expect("packing shrinks the plane"));
    }
    (1 + packed_len, false)
}

/// Yields the blocks of a stored plane in order.
pub(super) enum Source<'a> {
    Bytes(&'a [Block]),
    Constant(u8),
    Packed(&'a [Range], &'a [Row]),
}

impl<'a> Source<'a> {
    /// Takes a plane of as many blocks as `scratch` has off the front of `stored`; `None` if it is malformed.
    pub fn parse(stored: &mut &'a [u8], zstd: &mut DCtx, scratch: &'a mut [Block]) -> Option<Self> {
        let blocks = scratch.len();
        match *stored.split_off_first()? {
            RAW => Some(Self::Bytes(stored.split_off(..blocks * BLOCK_BYTES)?.as_chunks().0)),
            CONSTANT => Some(Self::Constant(*stored.split_off_first()?)),
            PACKED => {
                let ranges: &[Range] = stored.split_off(..blocks * size_of::<Range>())?.as_chunks().0;
                let rows = stored.split_off(..bitpack::packed_len(ranges))?.as_chunks::<ROW_BYTES>().0;
                ranges.iter().all(|&[_, bits]| bits <= 8).then_some(Self::Packed(ranges, rows))
            }
            ZSTD => {
                let len = u32::from_le_bytes(stored.split_off(..size_of::<u32>())?.try_into().ok()?);
                super::unzstd(zstd, stored.split_off(..len as usize)?, scratch.as_flattened_mut())?;
                Some(Self::Bytes(scratch))
            }
            _ => None,
        }
    }

    /// The next block, unpacked into `spare` if it is not stored as it is.
    #[inline(always)]
    pub fn next<'s>(&mut self, spare: &'s mut Block) -> &'s Block
    where
        'a: 's,
    {
        const PARSED: &str = "parsing has checked the plane's length";
        match self {
            Self::Bytes(blocks) => return blocks.split_off_first().expect(PARSED),
            Self::Constant(byte) => spare.fill(*byte),
            Self::Packed(ranges, rows) => {
                let &[least, bits] = ranges.split_off_first().expect(PARSED);
                bitpack::unpack(rows.split_off(..usize::from(bits)).expect(PARSED), least, spare);
            }
        }
        spare
    }
}
