//! Compression of chunks.

use zstd::zstd_safe::{CCtx, DCtx};

pub(crate) struct Encoder {
    zstd: CCtx<'static>,
    out: Vec<u8>,
}

impl Encoder {
    pub fn new() -> Self {
        Self { zstd: CCtx::create(), out: Vec::with_capacity(crate::CHUNK_BYTES) }
    }

    pub fn encode<'a>(&'a mut self, plain: &'a [u8]) -> &'a [u8] {
        match self.zstd.compress(&mut self.out, plain, 1) {
            Ok(len) if len < plain.len() => &self.out,
            _ => plain,
        }
    }
}

pub(crate) struct Decoder(DCtx<'static>);

impl Decoder {
    pub fn new() -> Self {
        Self(DCtx::create())
    }

    pub fn decode(&mut self, stored: &[u8], out: &mut [u8]) -> Option<()> {
        if stored.len() == out.len() {
            out.copy_from_slice(stored);
            return Some(());
        }
        (self.0.decompress(out, stored) == Ok(out.len())).then_some(())
    }
}
