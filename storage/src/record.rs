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
const MAX_CBOR_BYTES: u64 = 2 << 30;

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

/// Reads the record at the start of `span`, and returns its content and the offset at which it ends.
pub(crate) fn read<T: for<'b> Decode<'b, ()>>(input: &Input, kind: Kind, span: Range<u64>) -> Result<(T, u64)> {
    let damaged = |cause: &str| Error::damaged(&input.path, cause);
    let (tag, seed) = kind.tag_and_seed();
    let mut head = [[0; 8]; 2];
    input.read_at(head.as_flattened_mut(), span.start)?;
    if head[0] != *tag {
        return Err(damaged("its metadata does not begin as it should"));
    }
    let len = u64::from_le_bytes(head[1]);
    let whole = len.saturating_add((HEAD_BYTES + size_of::<Checksum>()) as u64);
    if len > MAX_CBOR_BYTES || span.start + whole > span.end {
        return Err(damaged("it is shorter than its metadata says"));
    }
    let mut record = vec![0; whole as usize];
    input.read_at(&mut record, span.start)?;
    let (covered, sum) = record.split_at(HEAD_BYTES + len as usize);
    // The checksum comes before the version, so that a flipped bit is never taken for a newer format.
    if checksum(seed, covered) != sum {
        return Err(damaged("its metadata does not match its checksum"));
    }
    let mut cbor = Decoder::new(&covered[HEAD_BYTES..]);
    let malformed = |error| Error::damaged(&input.path, error);
    let versions: Versions = cbor.decode().map_err(malformed)?;
    if versions.oldest_reader > VERSION {
        return Err(Error::NewerFormat { path: input.path.clone(), version: versions.written });
    }
    Ok((cbor.decode().map_err(malformed)?, span.start + whole))
}

/// Reads a record that fills `span`.
pub(crate) fn read_last<T: for<'b> Decode<'b, ()>>(input: &Input, kind: Kind, span: Range<u64>) -> Result<T> {
    let (content, end) = read(input, kind, span.clone())?;
    if end != span.end {
        return Err(Error::damaged(&input.path, "it is longer than its metadata says"));
    }
    Ok(content)
}
