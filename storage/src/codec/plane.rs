//! One plane in its stored form: a mode, then what the mode needs.

use zstd::zstd_safe::{CCtx, DCtx};

use super::bitpack::{self, BLOCK_BYTES, Block, Range};
use super::isa::{ROW_BYTES, Row};
use super::{Width, ZSTD_LEVEL};
use crate::CHUNK_BYTES;

const RAW: u8 = 0;
const SPARSE: u8 = 1;
const PACKED: u8 = 2;
const ZSTD: u8 = 3;

/// zstd is many times slower than the other modes, so it has to save one byte in so many of the plane.
const ZSTD_GAIN_ONE_IN: usize = 4;

/// A plane is sparse if all but one byte in so many are the same.
const SPARSE_ONE_IN: usize = 128;

/// A block's number, a position in it, and the byte there.
type Exception = [u8; 3];
const _: () = assert!(CHUNK_BYTES / Width::Four as usize / BLOCK_BYTES <= 256 && BLOCK_BYTES <= 256);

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
    if let Some(len) = encode_sparse(blocks, ranges, out) {
        *mode = SPARSE;
        return (1 + len, false);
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

/// The upper planes of smooth doubles are like this: zero, but for where the exponent changes.
fn encode_sparse(blocks: &[Block], ranges: &[Range], out: &mut [u8]) -> Option<usize> {
    let &[usual, _] = ranges.iter().find(|&&[_, bits]| bits == 0)?;
    let (header, exceptions) = out.split_first_chunk_mut::<3>()?;
    let exceptions: &mut [Exception] = &mut exceptions.as_chunks_mut().0[..blocks.len() * BLOCK_BYTES / SPARSE_ONE_IN];
    let mut count = 0;
    for (number, block) in blocks.iter().enumerate().filter(|&(number, _)| ranges[number] != [usual, 0]) {
        let rows = block.as_chunks::<ROW_BYTES>().0.iter().zip((0..).step_by(ROW_BYTES));
        let unusual = rows.filter(|(row, _)| **row != [usual; ROW_BYTES]).flat_map(|(row, start)| (start..).zip(row));
        for (at, &byte) in unusual.filter(|&(_, &byte)| byte != usual) {
            *exceptions.get_mut(count)? = [number as u8, at as u8, byte];
            count += 1;
        }
    }
    let [low, high] = (count as u16).to_le_bytes();
    *header = [usual, low, high];
    Some(header.len() + count * size_of::<Exception>())
}

/// Yields the blocks of a stored plane in order.
pub(super) enum Source<'a> {
    Bytes(&'a [Block]),
    Sparse { usual: u8, exceptions: &'a [Exception], block: u8 },
    Packed(&'a [Range], &'a [Row]),
}

impl<'a> Source<'a> {
    /// Takes a plane of as many blocks as `scratch` has off the front of `stored`; `None` if it is malformed.
    pub fn parse(stored: &mut &'a [u8], zstd: &mut DCtx, scratch: &'a mut [Block]) -> Option<Self> {
        let blocks = scratch.len();
        match *stored.split_off_first()? {
            RAW => Some(Self::Bytes(stored.split_off(..blocks * BLOCK_BYTES)?.as_chunks().0)),
            SPARSE => {
                let [usual, low, high] = stored.split_off(..3)?.try_into().ok()?;
                let len = usize::from(u16::from_le_bytes([low, high])) * size_of::<Exception>();
                Some(Self::Sparse { usual, exceptions: stored.split_off(..len)?.as_chunks().0, block: 0 })
            }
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
            Self::Sparse { usual, exceptions, block } => {
                spare.fill(*usual);
                while let [[number, at, byte], rest @ ..] = *exceptions
                    && number == block
                {
                    spare[usize::from(*at)] = *byte;
                    *exceptions = rest;
                }
                *block = block.wrapping_add(1);
            }
            Self::Packed(ranges, rows) => {
                let &[least, bits] = ranges.split_off_first().expect(PARSED);
                bitpack::unpack(rows.split_off(..usize::from(bits)).expect(PARSED), least, spare);
            }
        }
        spare
    }
}
