//! Sets aside what belongs to a process's MPI guest, which a restart replaces.

use super::Parked;
use crate::agent::MPI;
use crate::arch::interrupted::Position;
use crate::arch::registers::{RIP, RSP};
use crate::remote::room;
use crate::types::{Span, busy};
use crate::{call, proc};
use anyhow::Result;
use ckpt_abi::arch::Base;
use ckpt_abi::mpi::{Door, GUEST, GUEST_MARKER, Header, MAX_DOORS, SHIMMED, UNUSED, mark};
use nix::unistd::Pid;
use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;

/// Whether a guest has started this process, as Open MPI starts a daemon for a world of one.
pub fn is_guests(process: Pid) -> bool {
    let environment = proc::read(process, "environ").unwrap_or_default();
    environment.split(|byte| *byte == 0).any(|entry| entry == GUEST_MARKER.to_bytes())
}

pub fn set_aside(parked: &mut Parked) -> Result<()> {
    let (remote, field) = (&parked.remote, |offset: usize| GUEST.start + offset as u64);
    match remote.memory.get(remote.agent.variable(MPI))? {
        UNUSED => return Ok(()),
        SHIMMED => {}
        _ => busy!("its MPI library has been started without ckpt's shim, which could not be loaded"),
    }
    // There is none before MPI has started, or after a restart of a program that has finalized it.
    let Ok(end) = remote.memory.get::<u64>(field(offset_of!(Header, end))) else { return Ok(()) };
    let strays: [[u64; 2]; 63] = remote.memory.get(field(offset_of!(Header, strays)))?;
    let spans = strays.into_iter().chain([[GUEST.start, end]]).map(|[start, end]| Span { start, end });
    parked.guest_memory = spans.filter(|span| span.start < span.end).collect();

    for number in proc::numbers(remote.pid, "fd")? {
        let inode = proc::path(remote.pid, &format!("fd/{number}")).metadata().map(|file| mark(file.ino()));
        let marked = remote.memory.get::<u32>(field(offset_of!(Header, descriptors) + 4 * number as usize));
        parked.own_descriptors.extend((inode.ok() == Some(marked?)).then_some(number));
    }
    parked.guest_threads =
        parked.threads.extract_if(.., |thread| GUEST.contains(&thread.position.registers[RSP])).collect();
    // A child of `fork` has the guest's memory, and none of the threads that it tells of.
    if parked.guest_threads.is_empty() { Ok(()) } else { take_out_visitors(parked) }
}

/// A thread that waits in a collective call is saved as if the call had done nothing, and makes it again.
fn take_out_visitors(parked: &mut Parked) -> Result<()> {
    let remote = &parked.remote;
    let doors: [[u64; size_of::<Door>() / 8]; MAX_DOORS] =
        remote.memory.get(GUEST.start + offset_of!(Header, doors) as u64)?;
    let ask = |thread: &super::Thread| call!(SYS_arch_prctl, Base::Fs.getter(), room(8)).on(thread.seat);
    let pointers = Vec::from_iter(remote.run(parked.threads.iter().map(ask))?.iter().map(|reply| reply.get::<u64>()));
    for [guest, host, displaced, stack, way_out, ..] in doors {
        if host == 0 && stack == 0 {
            continue;
        }
        if stack == 0 {
            busy!("a thread is inside the MPI library");
        }
        let is_inside = |(thread, pointer): &(&mut super::Thread, &u64)| {
            host != 0 && [guest, host].contains(pointer) && !remote.agent.has_code_at(thread.position.registers[RIP])
        };
        let Some((thread, _)) = parked.threads.iter_mut().zip(&pointers).find(is_inside) else {
            busy!("a thread is running code for an MPI call")
        };
        let mut registers = thread.position.registers;
        (registers[RSP], registers[RIP]) = (stack, way_out);
        (thread.position, thread.bases) = (Position { registers, call: None }, Some([host, displaced]));
    }
    Ok(())
}
