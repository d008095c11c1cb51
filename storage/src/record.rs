//! The frame around all metadata: a tag, a length, versioned CBOR and a checksum.

use std::io;
use std::ops::Range;
use std::path::Path;

use minicbor::{Decode, Decoder, Encode};
use twox_hash::XxHash3_128;

use crate::error::Context;
use crate::file::Input;
use crate::{CheckpointId, Error, Result};

/// The format that this code writes, and the newest that it reads.
pub(crate) const VERSION: u32 = 1;
const CURRENT: Versions = Versions { written: VERSION, oldest_reader: 1 };

const TAG_BYTES: usize = 8;
const HEAD_BYTES: usize = TAG_BYTES + size_of::<u64>();
/// Enough for the index of a pack of several terabytes.
pub(crate) const MAX_CBOR_BYTES: u64 = 2 << 30;
const FRAME_BYTES: u64 = (HEAD_BYTES + size_of::<Checksum>()) as u64;
const MAX_BYTES: u64 = MAX_CBOR_BYTES + FRAME_BYTES;

pub(crate) type Checksum = [u8; 16];

pub(crate) fn checksum(seed: u64, bytes: &[u8]) -> Checksum {
    XxHash3_128::oneshot_with_seed(seed, bytes).to_le_bytes()
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Private,
    Index,
    Summary(CheckpointId),
    Contents(CheckpointId),
}

impl Kind {
    /// The seed of the checksum ties a record to its checkpoint.
    fn tag_and_seed(self) -> (&'static [u8; TAG_BYTES], u64) {
        match self {
            Self::Private => (b"ckptfile", 0),
            Self::Index => (b"ckptindx", 0),
            Self::Summary(id) => (b"ckptsumm", id.0),
            Self::Contents(id) => (b"ckptcont", id.0),
        }
    }
}

#[derive(Encode, Decode)]
#[cbor(map)]
struct Versions {
    #[n(0)]
    written: u32,
    #[n(1)]
    oldest_reader: u32,
}

/// `path` only serves the error message.
pub(crate) fn encode(kind: Kind, content: impl Encode<()>, path: &Path) -> Result<Vec<u8>> {
    let (tag, seed) = kind.tag_and_seed();
    let mut record = [*tag, [0; 8]].concat();
    minicbor::encode(CURRENT, &mut record)
        .and_then(|()| minicbor::encode(content, &mut record))
        .map_err(io::Error::other)
        .cannot("encode", path)?;
    let len = (record.len() - HEAD_BYTES) as u64;
    if len > MAX_CBOR_BYTES {
        return Err(io::ErrorKind::FileTooLarge).cannot("encode", path);
    }
    record[TAG_BYTES..HEAD_BYTES].copy_from_slice(&len.to_le_bytes());
    record.extend(checksum(seed, &record));
    Ok(record)
}

/// The length of the record that begins with `head`, if that is at most `room`.
fn length(head: &[u8], kind: Kind, room: u64, path: &Path) -> Result<usize> {
    let short = || Error::damaged(path, "it is shorter than its metadata says");
    let [tag, len, ..] = head.as_chunks::<8>().0 else { return Err(short()) };
    if tag != kind.tag_and_seed().0 {
        return Err(Error::damaged(path, "its metadata does not begin as it should"));
    }
    let whole = u64::from_le_bytes(*len).saturating_add(FRAME_BYTES);
    if whole > room.min(MAX_BYTES) { Err(short()) } else { Ok(whole as usize) }
}

/// Returns the content of the record at the start of `bytes`, and what follows it. `path` only serves error messages.
pub(crate) fn parse<'a, T: for<'b> Decode<'b, ()>>(bytes: &'a [u8], kind: Kind, path: &Path) -> Result<(T, &'a [u8])> {
    let (record, rest) = bytes.split_at(length(bytes, kind, bytes.len() as u64, path)?);
    let (covered, sum) = record.split_at(record.len() - size_of::<Checksum>());
    // The checksum comes before the version, so that a flipped bit is never taken for a newer format.
    if checksum(kind.tag_and_seed().1, covered) != sum {
        return Err(Error::damaged(path, "its metadata does not match its checksum"));
    }
    let mut cbor = Decoder::new(&covered[HEAD_BYTES..]);
    let malformed = |error| Error::damaged(path, error);
    let versions: Versions = cbor.decode().map_err(malformed)?;
    if versions.oldest_reader > VERSION {
        return Err(Error::NewerFormat { path: path.into(), version: versions.written });
    }
    Ok((cbor.decode().map_err(malformed)?, rest))
}

/// The length of the record at the start of `span`.
pub(crate) fn measure(input: &Input, kind: Kind, span: Range<u64>) -> Result<usize> {
    let mut head = [0; HEAD_BYTES];
    input.read_at(&mut head, span.start)?;
    length(&head, kind, span.end - span.start, &input.path)
}

/// Reads the record at the start of `span`, and returns its content and the offset at which it ends.
pub(crate) fn read<T: for<'b> Decode<'b, ()>>(input: &Input, kind: Kind, span: Range<u64>) -> Result<(T, u64)> {
    let mut record = vec![0; measure(input, kind, span.clone())?];
    input.read_at(&mut record, span.start)?;
    Ok((parse(&record, kind, &input.path)?.0, span.start + record.len() as u64))
}

/// Reads a record that fills `span`.
pub(crate) fn read_last<T: for<'b> Decode<'b, ()>>(input: &Input, kind: Kind, span: Range<u64>) -> Result<T> {
    let (content, end) = read(input, kind, span.clone())?;
    ensure_end(end == span.end, &input.path).map(|()| content)
}

pub(crate) fn ensure_end(is_at_end: bool, path: &Path) -> Result<()> {
    if is_at_end { Ok(()) } else { Err(Error::damaged(path, "it is longer than its metadata says")) }
}
