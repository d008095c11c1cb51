//! Blocks of bytes that lie in a narrow range, stored with as many bits as the range needs.

use super::isa::{ROW_BYTES, Row};

/// Eight rows, so that a block of `n` bits a byte packs into exactly `n` rows.
pub(super) const BLOCK_BYTES: usize = 8 * ROW_BYTES;
pub(super) type Block = [u8; BLOCK_BYTES];

/// The least byte of a block, and the bits that the others need above it.
pub(super) type Range = [u8; 2];

/// Calls a function with a number of bits as its constant, so that its loops unroll into fixed shifts.
macro_rules! with_bits {
    ($bits:expr, $function:ident $arguments:tt) => {
        with_bits!($bits, $function $arguments, 1 2 3 4 5 6 7)
    };
    ($bits:expr, $function:ident $arguments:tt, $($n:literal)*) => {
        match $bits {
            $($n => $function::<$n> $arguments,)*
            _ => $function::<8> $arguments,
        }
    };
}

#[inline(always)]
pub(super) fn range(block: &Block) -> Range {
    let (mut least, mut most) = (u8::MAX, 0);
    for &byte in block {
        (least, most) = (least.min(byte), most.max(byte));
    }
    [least, (u8::BITS - (most - least).leading_zeros()) as u8]
}

/// The length of the packed rows of blocks with these ranges.
pub(super) fn packed_len(ranges: &[Range]) -> usize {
    ranges.iter().map(|&[_, bits]| usize::from(bits) * ROW_BYTES).sum()
}

/// Fills `rows`, which are as many as the block's range has bits.
#[inline(always)]
pub(super) fn pack(block: &Block, least: u8, rows: &mut [Row]) {
    if !rows.is_empty() {
        with_bits!(rows.len(), pack_bits(block, least, rows));
    }
}

#[inline(always)]
pub(super) fn unpack(rows: &[Row], least: u8, block: &mut Block) {
    match rows.len() {
        0 => block.fill(least),
        bits => with_bits!(bits, unpack_bits(rows, least, block)),
    }
}

/// Each column is packed on its own: its eight values make one little-endian number of `BITS` bytes.
#[inline(always)]
fn pack_bits<const BITS: usize>(block: &Block, least: u8, rows: &mut [Row]) {
    let rows = &mut rows[..BITS];
    for column in 0..ROW_BYTES {
        let mut packed = [0; BITS];
        for value in 0..8 {
            let (row, shift) = (value * BITS / 8, value * BITS % 8);
            let above = block[value * ROW_BYTES + column].wrapping_sub(least);
            packed[row] |= above << shift;
            if shift + BITS > 8 {
                packed[row + 1] |= above >> (8 - shift);
            }
        }
        for row in 0..BITS {
            rows[row][column] = packed[row];
        }
    }
}

#[inline(always)]
fn unpack_bits<const BITS: usize>(rows: &[Row], least: u8, block: &mut Block) {
    let rows = &rows[..BITS];
    for column in 0..ROW_BYTES {
        for value in 0..8 {
            let (row, shift) = (value * BITS / 8, value * BITS % 8);
            let mut above = rows[row][column] >> shift;
            if shift + BITS > 8 {
                above |= rows[row + 1][column] << (8 - shift);
            }
            block[value * ROW_BYTES + column] = (above & (u8::MAX >> (8 - BITS))).wrapping_add(least);
        }
    }
}
