//! Small types that the whole image uses.

use minicbor::{Decode, Encode};
use std::ffi::OsStr;
use std::fmt;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const PAGE: u64 = 4096;
pub const HUGE_PAGE: u64 = 2 << 20;

/// Stored as one byte string rather than as a list of numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Bytes(#[cbor(n(0), with = "minicbor::bytes")] pub Vec<u8>);

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl Deref for Bytes {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

/// A process or thread id as the job knows it. The host's ids are [`nix::unistd::Pid`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct TaskId(#[n(0)] pub i32);

impl fmt::Display for TaskId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// A range of addresses, or of offsets in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct Span {
    #[n(0)]
    pub start: u64,
    #[n(1)]
    pub end: u64,
}

impl Span {
    pub fn at(start: u64, length: u64) -> Self {
        Self { start, end: start + length }
    }

    pub fn length(self) -> u64 {
        self.end - self.start
    }

    pub fn contains(self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }

    /// Sorts spans, and joins those that touch.
    pub fn merged(mut spans: Vec<Self>) -> Vec<Self> {
        spans.sort();
        spans.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            kept.end = if joins { kept.end.max(next.end) } else { kept.end };
            joins
        });
        spans
    }

    /// The parts of this span that lie outside all of `taken`.
    pub fn without(self, taken: Vec<Self>) -> Vec<Self> {
        let mut start = self.start;
        let walls = Self::merged(taken).into_iter().chain([Self { start: self.end, end: self.end }]);
        let gaps = walls.map(|wall| {
            let gap = Self { start, end: wall.start.min(self.end) };
            start = start.max(wall.end);
            gap
        });
        gaps.filter(|gap| gap.start < gap.end).collect()
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:x}-{:x}", self.start, self.end)
    }
}

/// A path, stored as the bytes that it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BytePath(pub PathBuf);

impl<T: AsRef<OsStr> + ?Sized> From<&T> for BytePath {
    fn from(path: &T) -> Self {
        Self(path.into())
    }
}

impl Deref for BytePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl<C> Encode<C> for BytePath {
    fn encode<W: minicbor::encode::Write>(
        &self,
        out: &mut minicbor::Encoder<W>,
        _: &mut C,
    ) -> Result<(), minicbor::encode::Error<W::Error>> {
        out.bytes(self.0.as_os_str().as_bytes())?.ok()
    }
}

impl<'b, C> Decode<'b, C> for BytePath {
    fn decode(input: &mut minicbor::Decoder<'b>, _: &mut C) -> Result<Self, minicbor::decode::Error> {
        Ok(OsStr::from_bytes(input.bytes()?).into())
    }
}

/// Directories that have moved: each pair is an old path and its new one. Later pairs apply to what earlier ones give.
#[derive(Clone, Debug, Default)]
pub struct PathMap(pub Vec<(PathBuf, PathBuf)>);

impl From<&[(BytePath, BytePath)]> for PathMap {
    fn from(pairs: &[(BytePath, BytePath)]) -> Self {
        Self(pairs.iter().map(|(old, new)| (old.0.clone(), new.0.clone())).collect())
    }
}

impl PathMap {
    /// As they are stored.
    pub fn pairs(&self) -> Vec<(BytePath, BytePath)> {
        self.0.iter().map(|(old, new)| (old.into(), new.into())).collect()
    }

    pub fn apply(&self, path: &Path) -> PathBuf {
        self.0.iter().fold(path.to_owned(), |path, (old, new)| match path.strip_prefix(old) {
            Ok(rest) => new.components().chain(rest.components()).collect(),
            Err(_) => path,
        })
    }
}

/// The job is in a state that cannot be saved but should pass, so the checkpoint is tried again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(pub String);

/// Fails with [`Busy`].
macro_rules! busy {
    ($($message:tt)*) => {
        return Err($crate::types::Busy(format!($($message)*)).into())
    };
}
pub(crate) use busy;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_what_no_span_covers() {
        let span = |start, end| Span { start, end };
        let taken = vec![span(40, 200), span(0, 15), span(20, 30), span(25, 28), span(300, 400)];
        assert_eq!(span(10, 100).without(taken), [span(15, 20), span(30, 40)]);
        assert_eq!(span(10, 100).without(vec![]), [span(10, 100)]);
    }

    #[test]
    fn a_map_moves_whole_components_only() {
        let map = PathMap(vec![("/a/b".into(), "/x".into()), ("/x/c".into(), "/y".into())]);
        let moved = ["/a/b", "/a/bc", "/a/b/c/d"].map(|path| map.apply(Path::new(path)).into_os_string());
        assert_eq!(moved, ["/x", "/a/bc", "/y/d"]);
    }
}
