//! Places an agent in a program that has not preloaded one, such as a static or Go program.

use super::PATIENCE;
use super::traced::Tracees;
use crate::agent::{Agent, Flat};
use crate::arch::registers::{RAX, RIP};
use crate::proc::{Area, Memory};
use anyhow::{Context, Result};
use ckpt_abi::AGENT_NAME;
use ckpt_abi::arch::SYSCALL;
use libc::*;
use nix::errno::Errno;
use nix::unistd::Pid;
use std::time::Instant;

/// The agent stays in the process: a restart ends in it, and later checkpoints find it by its file's name.
pub fn inject(tracees: &mut Tracees, task: Pid, memory: &Memory, areas: &[Area]) -> Result<Agent> {
    let vdso = areas.iter().find(|area| area.named("[vdso]")).context("it has no vDSO")?.span;
    let code = memory.bytes(vdso.start, vdso.length() as usize)?;
    let instruction =
        vdso.start + code.windows(2).position(|pair| pair == SYSCALL).context("the vDSO makes no call")? as u64;
    let mut call = |number: i64, args: &[u64]| -> Result<u64> {
        tracees.borrow(task, |registers| {
            registers.set_arguments(args);
            (registers[RAX], registers[RIP]) = (number as u64, instruction);
        })?;
        let result = tracees.step_over_call(task, Instant::now() + PATIENCE)?;
        u64::try_from(result).map_err(|_| Errno::from_raw(-result as i32)).context("cannot load the agent into it")
    };
    let (length, writable) = (Flat::length()?, (PROT_READ | PROT_WRITE) as u64);
    let base = call(SYS_mmap, &[0, length, writable, (MAP_PRIVATE | MAP_ANONYMOUS) as u64, u64::MAX, 0])?;
    memory.put(base, AGENT_NAME.to_bytes_with_nul())?;
    let file = call(SYS_memfd_create, &[base, MFD_CLOEXEC.into()])?;
    let mapped = call(SYS_ftruncate, &[file, length])
        .and_then(|_| call(SYS_mmap, &[base, length, writable, (MAP_PRIVATE | MAP_FIXED) as u64, file, 0]));
    call(SYS_close, &[file])?;
    mapped?;
    let flat = Flat::at(base)?;
    memory.put(base, flat.bytes.as_slice())?;
    call(SYS_mprotect, &[flat.text.start, flat.text.length(), (PROT_READ | PROT_EXEC) as u64])?;
    Agent::at(memory, flat.address)
}
