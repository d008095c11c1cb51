//! The earlier contents of files, as a segment holds them: plain, or with a key in sealed blocks.

use crate::files::open_own;
use crate::types::Bytes;
use anyhow::{Context, Result};
use ckpt_storage::{CHUNK_BYTES, Key};
use std::io::{Read, Write};
use std::path::Path;

/// Passes `source` in blocks to `each`, with their numbers.
fn in_blocks(mut source: impl Read, bytes: usize, mut each: impl FnMut(&[u8], &mut [u8]) -> Result<()>) -> Result<()> {
    let mut block = Vec::with_capacity(bytes);
    for number in 0u64.. {
        block.clear();
        if source.by_ref().take(bytes as u64).read_to_end(&mut block)? == 0 {
            break;
        }
        each(&number.to_le_bytes(), &mut block)?;
    }
    Ok(())
}

pub fn write(original: &Path, mut copy: &std::fs::File, key: Option<&Key>) -> Result<()> {
    let (mut source, mut sealed) = (open_own(original, libc::O_RDONLY)?, Vec::new());
    match key {
        None => _ = std::io::copy(&mut source, &mut copy)?,
        Some(key) => in_blocks(source, CHUNK_BYTES, |number, block| {
            Ok(copy.write_all(key.seal_into(number, block, &mut sealed))?)
        })?,
    }
    Ok(copy.sync_all()?)
}

/// Only its [`digest`] tells whether a copy is whole, and the right one.
pub fn read(copy: &Path, sink: &mut impl Write, key: Option<&Key>) -> Result<()> {
    let mut source = open_own(copy, libc::O_RDONLY)?;
    match key {
        None => Ok(std::io::copy(&mut source, sink).map(drop)?),
        Some(key) => in_blocks(source, CHUNK_BYTES + Key::OVERHEAD, |number, block| {
            Ok(sink.write_all(key.open(number, block).context("it is not authentic")?)?)
        }),
    }
}

/// Of the plain contents.
pub fn digest(copy: &Path, key: Option<&Key>) -> Result<Bytes> {
    let mut hasher = std::io::BufWriter::with_capacity(CHUNK_BYTES, blake3::Hasher::new());
    read(copy, &mut hasher, key)?;
    hasher.flush()?;
    Ok(hasher.get_ref().finalize().as_bytes().to_vec().into())
}
