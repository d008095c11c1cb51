//! The vDSO: the kernel's code in every process, whose address libc has noted.

use crate::arch::near_jump;
use crate::call;
use crate::proc::{self, Area, Memory};
use crate::remote::Remote;
use crate::types::{Bytes, PAGE, Span};
use anyhow::{Context, Result};
use ckpt_abi::arch::far_jump;
use goblin::elf::Elf;
use libc::{MREMAP_FIXED, MREMAP_MAYMOVE, PROT_EXEC, PROT_READ};
use minicbor::{Decode, Encode};
use std::collections::HashMap;

#[derive(Debug, Default, Encode, Decode)]
pub struct Vdso {
    /// The code, and the data that it reads at fixed distances from it, in the order of their addresses.
    #[n(0)]
    pub parts: Vec<Span>,
    #[n(1)]
    pub code_span: Span,
    #[n(2)]
    code: Bytes,
}

impl Vdso {
    pub fn capture(areas: &[Area], memory: &Memory) -> Result<Self> {
        let Some(code_span) = areas.iter().find(|area| area.named("[vdso]")).map(|area| area.span) else {
            return Ok(Self::default());
        };
        let parts = areas.iter().filter(|area| area.is_vdso_part()).map(|area| area.span).collect();
        Ok(Self { parts, code_span, code: memory.bytes(code_span.start, code_span.length() as usize)?.into() })
    }

    /// This process's, which its forks have too.
    pub fn own() -> Result<Self> {
        let own = nix::unistd::Pid::this();
        Self::capture(&proc::areas(own, "maps")?, &Memory::open(own)?)
    }

    pub fn whole(&self) -> Span {
        Span {
            start: self.parts.first().map_or(0, |part| part.start),
            end: self.parts.last().map_or(0, |part| part.end),
        }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        let shape = |vdso: &Self| {
            vdso.parts.iter().map(|part| (part.start - vdso.whole().start, part.length())).collect::<Vec<_>>()
        };
        self.code == other.code && shape(self) == shape(other)
    }

    /// Calls that move these parts, now starting at `from`, to start at `to`.
    pub(super) fn moves(&self, from: u64, to: u64) -> impl Iterator<Item = crate::remote::Call> {
        self.parts.iter().map(move |part| {
            let (offset, length) = (part.start - self.whole().start, part.length());
            call!(SYS_mremap, from + offset, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, to + offset)
        })
    }

    /// Puts `current`, which has been moved to `parked_at`, where this one was. If this kernel's differs, it stays
    /// there, and the old code comes back with each of its functions leading to the new one.
    pub(super) fn restore(&self, remote: &Remote, current: &Self, parked_at: u64) -> Result<()> {
        if self.is_like(current) {
            return remote.run(current.moves(parked_at, self.whole().start)).map(drop);
        }
        if self.parts.is_empty() {
            return Ok(());
        }
        let (old, new) = (functions(&self.code)?, functions(&current.code)?);
        let new_base = parked_at + (current.code_span.start - current.whole().start);
        // The jumps take the place of the old data.
        let table = self.parts.iter().find(|part| **part != self.code_span).context("the vDSO has no data page")?.start;
        let (mut code, mut jumps) = (self.code.to_vec(), Vec::new());
        for (name, offset) in old {
            let jump = near_jump(self.code_span.start + offset, table + jumps.len() as u64);
            code[offset as usize..][..jump.len()].copy_from_slice(&jump);
            jumps.extend(
                new.get(&name)
                    .map_or(crate::arch::NOT_IMPLEMENTED.to_vec(), |offset| far_jump(new_base + offset).to_vec()),
            );
        }
        for (span, bytes) in [(self.code_span, code), (Span::at(table, PAGE), jumps)] {
            remote.map_at(span)?;
            remote.memory.put(span.start, bytes.as_slice())?;
            remote.one(call!(SYS_mprotect, span.start, span.length(), PROT_READ | PROT_EXEC))?;
        }
        Ok(())
    }
}

/// Each function's offset, by its full name. The short names are aliases.
fn functions(code: &[u8]) -> Result<HashMap<String, u64>> {
    let elf = Elf::parse(code).context("cannot understand the vDSO")?;
    let named = elf
        .dynsyms
        .iter()
        .filter(|symbol| symbol.is_function())
        .map(|symbol| (elf.dynstrtab[symbol.st_name].to_owned(), symbol.st_value));
    Ok(named.filter(|(name, _)| name.starts_with("__vdso_")).collect())
}
