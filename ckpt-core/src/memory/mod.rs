//! A process's address space.

mod capture;
mod pages;
mod pool;
mod restore;
mod tracking;
mod vdso;

pub(crate) use pages::{PageMap, extend};
pub use pool::Pool;
pub use restore::Landing;
pub use tracking::Tracker;
pub use vdso::Vdso;

use crate::contents::ContentId;
use crate::files::FileId;
use crate::types::{BytePath, Bytes, Span};
use minicbor::{Decode, Encode};

#[derive(Debug, Encode, Decode)]
pub struct AddressSpace {
    /// In the order of their addresses.
    #[n(0)]
    pub mappings: Vec<Mapping>,
    #[n(1)]
    pub vdso: Vdso,
    /// Where the kernel believes the code, data, heap, stack, arguments and environment are, as `PR_SET_MM_MAP` takes it.
    #[n(2)]
    bounds: [u64; 11],
    #[n(3)]
    auxiliary_vector: Bytes,
    #[n(4)]
    pub executable: BytePath,
    #[n(5)]
    executable_file: Option<FileId>,
    /// The protection keys that are allocated, a bit each.
    #[n(6)]
    keys: u16,
    /// The flags of `mlockall` that apply to new mappings.
    #[n(7)]
    lock_future: i32,
    /// The address of its agent's layout table.
    #[n(8)]
    pub agent: u64,
}

#[derive(Debug, Encode, Decode)]
pub struct Mapping {
    #[n(0)]
    pub span: Span,
    #[n(1)]
    pub protection: i32,
    #[n(2)]
    pub shared: bool,
    /// A bit for each of [`TRAITS`].
    #[n(3)]
    traits: u32,
    #[n(4)]
    key: u8,
    #[n(5)]
    pub backing: Backing,
    /// Its private pages.
    #[n(6)]
    pub content: Option<ContentId>,
    /// The bytes of private pages that it held, zero pages too.
    #[n(7)]
    pub resident: u64,
    /// Pages that fault by `MADV_GUARD_INSTALL`.
    #[n(8)]
    guards: Vec<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub enum Backing {
    #[n(0)]
    Anonymous,
    #[n(1)]
    File {
        #[n(0)]
        file: FileId,
        #[n(1)]
        offset: u64,
    },
    /// System V shared memory, by the id that the job knows.
    #[n(2)]
    Segment {
        #[n(0)]
        id: i32,
        #[n(1)]
        offset: u64,
    },
    /// Part of an io_uring, which maps it again itself.
    #[n(3)]
    Ring,
}

/// How a trait of a mapping is brought about.
#[derive(Clone, Copy, PartialEq)]
enum By {
    MapFlag(i32),
    Advice(i32),
    Other,
}

const MAP_DROPPABLE: i32 = 8;

/// The names that `smaps` gives to the traits that are kept. Their order is part of the stored format.
const TRAITS: [(&str, By); 16] = [
    ("gd", By::MapFlag(libc::MAP_GROWSDOWN)),
    ("nr", By::MapFlag(libc::MAP_NORESERVE)),
    ("dc", By::Advice(libc::MADV_DONTFORK)),
    ("wf", By::Advice(libc::MADV_WIPEONFORK)),
    ("dd", By::Advice(libc::MADV_DONTDUMP)),
    ("hg", By::Advice(libc::MADV_HUGEPAGE)),
    ("nh", By::Advice(libc::MADV_NOHUGEPAGE)),
    ("mg", By::Advice(libc::MADV_MERGEABLE)),
    ("sr", By::Advice(libc::MADV_SEQUENTIAL)),
    ("rr", By::Advice(libc::MADV_RANDOM)),
    // Huge pages from the reserved pool come back as transparent ones, which every node has.
    ("ht", By::Advice(libc::MADV_HUGEPAGE)),
    ("lo", By::Other),
    ("lf", By::Other),
    ("sl", By::Other),
    ("dp", By::Other),
    ("mw", By::Other),
];

impl Mapping {
    fn traits(&self) -> impl Iterator<Item = (&'static str, By)> {
        TRAITS.into_iter().enumerate().filter(|(bit, _)| self.traits >> bit & 1 != 0).map(|(_, named)| named)
    }

    fn has(&self, name: &str) -> bool {
        self.traits().any(|(own, _)| own == name)
    }

    fn map_flags(&self) -> i32 {
        let kind = match self.shared {
            true => libc::MAP_SHARED,
            false if self.has("dp") => MAP_DROPPABLE,
            false => libc::MAP_PRIVATE,
        };
        self.traits().fold(kind, |flags, (_, by)| if let By::MapFlag(flag) = by { flags | flag } else { flags })
    }
}
