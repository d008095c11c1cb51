//! Compression of chunks.
//!
//! Arrays of numbers compress badly as they lie, and well once the first bytes of all words are put together, then the
//! second, and so on. Most such planes are nearly constant, narrow in range or noise, and need no zstd. Everything
//! else, from text to machine code, goes through zstd whole.

mod bitpack;
mod isa;
mod plan;
mod plane;
#[cfg(test)]
mod tests;
mod words;

use zstd::zstd_safe::{CCtx, DCtx};

use self::bitpack::{BLOCK_BYTES, Block, Range};
use self::isa::Isa;
use self::plan::Planner;
use self::plane::Source;
use self::words::{MAX_ORDER, MAX_WIDTH};

const ZSTD_LEVEL: i32 = 1;
/// The first byte of a chunk that is one zstd frame. Otherwise that byte holds a width and an order.
const WHOLE: u8 = 0;

/// How to encode a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Plan {
    Raw,
    Whole,
    /// Bit `n` of `zstd` says whether zstd is worth trying on plane `n`.
    Planes {
        width: Width,
        order: usize,
        zstd: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Width {
    Four = 4,
    Eight = 8,
}

/// One thread's encoder. It learns from the chunks that it has seen; decoding does not depend on that.
pub(crate) struct Encoder {
    planner: Planner,
    coder: Coder,
}

impl Encoder {
    pub fn new() -> Self {
        Self { planner: Planner::default(), coder: Coder::new(Isa::best()) }
    }

    /// Returns something shorter than `plain`, or else `plain` itself.
    pub fn encode<'a>(&'a mut self, plain: &'a [u8]) -> &'a [u8] {
        let plan = self.planner.choose(plain, &mut self.coder);
        let (stored, useful) = self.coder.encode(plan, plain);
        self.planner.learn(useful);
        stored
    }
}

/// Carries out plans. Its buffers grow with the chunks, so that a tiny checkpoint touches little memory.
struct Coder {
    isa: Isa,
    zstd: CCtx<'static>,
    planes: Vec<Block>,
    ranges: Vec<Range>,
    out: Vec<u8>,
}

impl Coder {
    fn new(isa: Isa) -> Self {
        Self { isa, zstd: CCtx::create(), planes: Vec::new(), ranges: Vec::new(), out: Vec::new() }
    }

    /// Returns the stored bytes, and the plan without the steps that did not pay.
    fn encode<'a>(&'a mut self, plan: Plan, plain: &'a [u8]) -> (&'a [u8], Plan) {
        let (len, plan) = match plan {
            Plan::Raw => (None, plan),
            Plan::Whole => {
                let out = grown(&mut self.out, plain.len(), 0);
                out[0] = WHOLE;
                (self.zstd.compress(&mut out[1..], plain, ZSTD_LEVEL).ok().map(|len| 1 + len), plan)
            }
            Plan::Planes { width, .. } if plain.len() < width as usize * BLOCK_BYTES => (None, plan),
            Plan::Planes { width, order, zstd } => {
                let (len, zstd) = self.isa.run(
                    #[inline(always)]
                    |isa| self.encode_planes(isa, width, order, zstd, plain),
                );
                (Some(len), Plan::Planes { width, order, zstd })
            }
        };
        len.filter(|&len| len < plain.len()).map_or((plain, Plan::Raw), |len| (&self.out[..len], plan))
    }

    #[inline(always)]
    fn encode_planes(&mut self, isa: Isa, width: Width, order: usize, zstd: u8, plain: &[u8]) -> (usize, u8) {
        let (blocks, rest) = tiles(width, plain.len());
        let stride = stride(blocks);
        let planes = grown(&mut self.planes, width as usize * stride, [0; BLOCK_BYTES]);
        match width {
            Width::Four => words::split::<4>(isa, order, plain, planes, stride),
            Width::Eight => words::split::<8>(isa, order, plain, planes, stride),
        }
        let out = grown(&mut self.out, 1 + MAX_WIDTH + plain.len(), 0);
        out[0] = (width as u8) << 4 | order as u8;
        let (mut len, mut paid) = (1, 0);
        for (number, plane) in planes.chunks(stride).enumerate() {
            let zstd = (zstd >> number & 1 == 1).then_some(&mut self.zstd);
            let (taken, zstd_paid) = plane::encode(&plane[..blocks], zstd, &mut self.ranges, &mut out[len..]);
            len += taken;
            paid |= u8::from(zstd_paid) << number;
        }
        out[len..][..rest].copy_from_slice(&plain[plain.len() - rest..]);
        (len + rest, paid)
    }
}

/// One thread's decoder.
pub(crate) struct Decoder {
    isa: Isa,
    zstd: DCtx<'static>,
    planes: Vec<Block>,
}

impl Decoder {
    pub fn new() -> Self {
        Self { isa: Isa::best(), zstd: DCtx::create(), planes: Vec::new() }
    }

    /// Fills `plain`, which has the chunk's length; `None` if `stored` is malformed.
    pub fn decode<'a>(&'a mut self, mut stored: &'a [u8], plain: &mut [u8]) -> Option<()> {
        if stored.len() == plain.len() {
            plain.copy_from_slice(stored);
            return Some(());
        }
        let layout = *stored.split_off_first()?;
        if layout == WHOLE {
            return unzstd(&mut self.zstd, stored, plain);
        }
        let width = [Width::Four, Width::Eight].into_iter().find(|&width| width as u8 == layout >> 4)?;
        let order = Some(usize::from(layout & 15)).filter(|&order| order <= MAX_ORDER)?;
        let (blocks, rest) = tiles(width, plain.len());
        let stride = stride(blocks);
        let mut sources = [const { Source::Bytes(&[]) }; MAX_WIDTH];
        let scratch = grown(&mut self.planes, width as usize * stride, [0; BLOCK_BYTES]);
        for (source, scratch) in sources.iter_mut().zip(scratch.chunks_mut(stride)) {
            *source = Source::parse(&mut stored, &mut self.zstd, &mut scratch[..blocks])?;
        }
        let (plain, tail) = plain.split_at_mut(plain.len() - rest);
        tail.copy_from_slice(Some(stored).filter(|stored| stored.len() == rest)?);
        self.isa.run(
            #[inline(always)]
            |isa| match width {
                Width::Four => words::join::<4>(isa, order, &mut sources, plain),
                Width::Eight => words::join::<8>(isa, order, &mut sources, plain),
            },
        );
        Some(())
    }
}

fn unzstd(zstd: &mut DCtx, frame: &[u8], out: &mut [u8]) -> Option<()> {
    (zstd.decompress(out, frame) == Ok(out.len())).then_some(())
}

/// The whole tiles in `len` bytes, and the bytes left over, which are stored as they are.
fn tiles(width: Width, len: usize) -> (usize, usize) {
    let tile = width as usize * BLOCK_BYTES;
    (len / tile, len % tile)
}

/// The distance between planes in memory. At a power of two, they would compete for the same sets of the cache.
fn stride(blocks: usize) -> usize {
    blocks | 1
}

/// The first `len` items of a buffer that never shrinks, and so is never cleared twice.
pub(crate) fn grown<T: Clone>(buffer: &mut Vec<T>, len: usize, fill: T) -> &mut [T] {
    buffer.resize(buffer.len().max(len), fill);
    &mut buffer[..len]
}
