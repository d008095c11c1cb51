//! Turns words into planes: differences of some order, then one plane for each byte of a word.
//!
//! The work goes by tiles, of one block from each plane, which stay in the first-level cache between the steps.

use super::bitpack::{BLOCK_BYTES, Block};
use super::isa::{Isa, ROW_BYTES, Row};
use super::plane::Source;

/// Each order takes a dozen bits off finely sampled smooth doubles, until their rounding noise is all that is left.
pub(super) const MAX_ORDER: usize = 4;
pub(super) const MAX_WIDTH: usize = 8;

type Word<const W: usize> = [u8; W];

#[inline(always)]
fn load<const W: usize>(word: Word<W>) -> u64 {
    let mut wide = [0; 8];
    wide[..W].copy_from_slice(&word);
    u64::from_le_bytes(wide)
}

#[inline(always)]
fn store<const W: usize>(value: u64) -> Word<W> {
    *value.to_le_bytes().first_chunk().expect("a word has at most eight bytes")
}

/// Maps small differences of either sign to small numbers, whose upper planes are zero.
#[inline(always)]
fn zigzag<const W: usize>(word: Word<W>) -> Word<W> {
    store(load(word) << 1 ^ (load(word) >> (8 * W - 1)).wrapping_neg())
}

#[inline(always)]
fn unzigzag<const W: usize>(word: Word<W>) -> Word<W> {
    store(load(word) >> 1 ^ (load(word) & 1).wrapping_neg())
}

/// Replaces each word but the last with the step to the next.
#[inline(always)]
fn differentiate<const W: usize>(words: &mut [Word<W>]) {
    for at in 1..words.len() {
        words[at - 1] = store(load(words[at]).wrapping_sub(load(words[at - 1])));
    }
}

/// Undoes `ORDER` rounds of differences in one pass. `sums` carries the state from tile to tile.
#[inline(always)]
fn integrate<const W: usize, const ORDER: usize>(steps: &[Word<W>], sums: &mut [u64; MAX_ORDER], out: &mut [Word<W>]) {
    for (word, &step) in out.iter_mut().zip(steps) {
        let mut value = load(step);
        for sum in &mut sums[..ORDER] {
            value = sum.wrapping_add(value);
            *sum = value;
        }
        *word = store(value);
    }
}

/// Sorts the bytes of 32 words into one row for each byte of a word.
#[inline(always)]
fn deinterleave<const W: usize>(isa: Isa, mut rows: [Row; W]) -> [Row; W] {
    for _ in 0..W.ilog2() {
        let old = rows;
        for pair in 0..W / 2 {
            [rows[pair], rows[W / 2 + pair]] = isa.unzip([old[2 * pair], old[2 * pair + 1]]);
        }
    }
    rows
}

#[inline(always)]
fn interleave<const W: usize>(isa: Isa, mut rows: [Row; W]) -> [Row; W] {
    for _ in 0..W.ilog2() {
        let old = rows;
        for pair in 0..W / 2 {
            [rows[2 * pair], rows[2 * pair + 1]] = isa.zip([old[pair], old[W / 2 + pair]]);
        }
    }
    rows
}

/// Splits whole tiles. Plane `n` starts at block `n * stride` of `planes`.
#[inline(always)]
pub(super) fn split<const W: usize>(isa: Isa, order: usize, plain: &[u8], planes: &mut [Block], stride: usize) {
    let words = plain.as_chunks::<W>().0;
    let mut window = [[0; W]; MAX_ORDER + BLOCK_BYTES];
    for (number, tile) in words.as_chunks::<BLOCK_BYTES>().0.iter().enumerate() {
        let mut tile = &tile[..];
        if order > 0 {
            // Zeros stand for the words before the first.
            if let Some(before) = words[..number * BLOCK_BYTES].last_chunk::<MAX_ORDER>() {
                window[..order].copy_from_slice(&before[MAX_ORDER - order..]);
            }
            window[order..][..BLOCK_BYTES].copy_from_slice(tile);
            for _ in 0..order {
                differentiate(&mut window);
            }
            for word in &mut window[..BLOCK_BYTES] {
                *word = zigzag(*word);
            }
            tile = &window[..BLOCK_BYTES];
        }
        let groups = tile.as_flattened().as_chunks::<ROW_BYTES>().0.as_chunks::<W>().0;
        for (group, &rows) in groups.iter().enumerate() {
            let rows = deinterleave(isa, rows);
            for plane in 0..W {
                planes[plane * stride + number].as_chunks_mut().0[group] = rows[plane];
            }
        }
    }
}

/// The inverse of `split`. Each source has a block for each whole tile of `plain`.
#[inline(always)]
pub(super) fn join<const W: usize>(isa: Isa, order: usize, sources: &mut [Source], plain: &mut [u8]) {
    let mut spare = [[0; BLOCK_BYTES]; W];
    let mut steps = [[0; W]; BLOCK_BYTES];
    let mut sums = [0; MAX_ORDER];
    for tile in plain.as_chunks_mut::<W>().0.as_chunks_mut::<BLOCK_BYTES>().0 {
        let mut blocks = [&[0; BLOCK_BYTES]; W];
        for ((block, source), spare) in blocks.iter_mut().zip(&mut *sources).zip(&mut spare) {
            *block = source.next(spare);
        }
        let target = if order == 0 { &mut *tile } else { &mut steps };
        let groups = target.as_flattened_mut().as_chunks_mut::<ROW_BYTES>().0.as_chunks_mut::<W>().0;
        for (group, out) in groups.iter_mut().enumerate() {
            let mut rows = [[0; ROW_BYTES]; W];
            for plane in 0..W {
                rows[plane] = blocks[plane].as_chunks().0[group];
            }
            *out = interleave(isa, rows);
        }
        if order > 0 {
            for step in &mut steps {
                *step = unzigzag(*step);
            }
            match order {
                1 => integrate::<W, 1>(&steps, &mut sums, tile),
                2 => integrate::<W, 2>(&steps, &mut sums, tile),
                3 => integrate::<W, 3>(&steps, &mut sums, tile),
                _ => integrate::<W, MAX_ORDER>(&steps, &mut sums, tile),
            }
        }
    }
}

/// A run of `len` items from the middle of each of `count` equal parts, which are at least that long.
pub(super) fn middles<T>(items: &[T], count: usize, len: usize) -> impl Iterator<Item = &[T]> {
    items.chunks_exact(items.len() / count).take(count).map(move |part| &part[(part.len() - len) / 2..][..len])
}

/// For each order, about which share of its bits a word needs, judged from short runs.
pub(super) fn density_by_order<const W: usize>(plain: &[u8]) -> [f32; MAX_ORDER + 1] {
    const RUNS: usize = 16;
    const RUN_WORDS: usize = 8;
    let mut bits = [0; MAX_ORDER + 1];
    let mut run = [[0; W]; RUN_WORDS + MAX_ORDER];
    for words in middles(plain.as_chunks().0, RUNS, run.len()) {
        run.copy_from_slice(words);
        // Without differences, the bits that cost something are those that vary.
        let varying = run.iter().fold(0, |seen, &word| seen | (load(word) ^ load(run[0])));
        bits[0] += RUN_WORDS as u32 * varying.count_ones();
        for total in &mut bits[1..] {
            differentiate(&mut run);
            *total += run[..RUN_WORDS].iter().map(|&step| u64::BITS - load(zigzag(step)).leading_zeros()).sum::<u32>();
        }
    }
    bits.map(|bits| bits as f32 / (RUNS * RUN_WORDS * W * 8) as f32)
}
