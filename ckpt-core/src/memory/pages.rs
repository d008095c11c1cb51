//! Finds the pages of a mapping that are the process's own: those that it has written, and that no file holds.

use crate::proc;
use crate::sys;
use crate::types::{PAGE, Span};
use anyhow::{Context, Result};
use nix::unistd::Pid;
use std::fs::File;
use std::os::unix::fs::FileExt;
use zerocopy::IntoBytes;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_FILE: u64 = 1 << 61;
const GUARD: u64 = 1 << 58;
const PROTECTED: u64 = 1 << 57;
/// A read of the page map covers this much.
const STEP: u64 = 64 << 20;

pub struct PageMap(File);

#[derive(Default)]
pub struct Pages {
    pub private: Vec<Span>,
    pub guards: Vec<Span>,
    /// Those of the private ones that a userfaultfd protects from writing.
    pub protected: Vec<Span>,
}

pub fn extend(spans: &mut Vec<Span>, page: u64) {
    match spans.last_mut() {
        Some(last) if last.end == page => last.end += PAGE,
        _ => spans.push(Span::at(page, PAGE)),
    }
}

impl PageMap {
    pub fn open(task: Pid) -> Result<Self> {
        Ok(Self(File::open(proc::path(task, "pagemap")).context("cannot open its page map")?))
    }

    pub fn pages(&self, span: Span) -> Result<Pages> {
        self.pages_without(span, OF_FILE)
    }

    /// With the pages of files that are mapped in.
    pub fn touched(&self, span: Span) -> Result<Vec<Span>> {
        Ok(self.pages_without(span, 0)?.private)
    }

    fn pages_without(&self, span: Span, unwanted: u64) -> Result<Pages> {
        let (mut pages, mut entries) = (Pages::default(), vec![0u64; (span.length().min(STEP) / PAGE) as usize]);
        let mut start = span.start;
        while start < span.end {
            if span.length() > STEP {
                start = self.next_in_use(Span { start, ..span }).unwrap_or(start);
            }
            let entries = &mut entries[..((span.end - start).min(STEP) / PAGE) as usize];
            self.0.read_exact_at(entries.as_mut_bytes(), start / PAGE * 8).context("cannot read its page map")?;
            for entry in entries {
                if *entry & GUARD != 0 {
                    extend(&mut pages.guards, start);
                } else if *entry & (PRESENT | SWAPPED) != 0 && *entry & unwanted == 0 {
                    extend(&mut pages.private, start);
                    if *entry & PROTECTED != 0 {
                        extend(&mut pages.protected, start);
                    }
                }
                start += PAGE;
            }
        }
        Ok(pages)
    }

    /// Skips to the first page in use, or to the end. From Linux 6.7 this makes a vast reservation cost nothing.
    fn next_in_use(&self, span: Span) -> Option<u64> {
        const PAGEMAP_SCAN: u64 = 0xc060_6610;
        const PRESENT_OR_SWAPPED: u64 = 8 | 16;
        let mut found = [0u64; 3];
        let request = [
            96,
            0,
            span.start,
            span.end,
            0,
            found.as_mut_ptr() as u64,
            1,
            1,
            0,
            0,
            PRESENT_OR_SWAPPED,
            PRESENT_OR_SWAPPED,
        ];
        // SAFETY: this is a `pm_scan_arg` with room for one region.
        let (count, _) = unsafe { sys::ioctl(&self.0, PAGEMAP_SCAN, request) }.ok()?;
        Some(if count == 0 { span.end } else { found[0] })
    }
}
