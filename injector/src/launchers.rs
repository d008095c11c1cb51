//! Hands launchers and ranks over to ckpt before their own code runs.
//!
//! A launcher cannot be saved, so a stand-in takes its place in the job. The real one runs outside, with a copy of the
//! agent that does nothing but put each rank under a supervisor of its own.

use crate::sys::{string, sys, until_zero};
use crate::{arch, settings};
use ckpt_abi::mpi::{RANK, STAND_IN, is_launcher};
use core::slice;

/// A rank's supervisor, and the launchers' own helpers, which a scheduler may start as if they were ranks.
const DAEMONS: [&[u8]; 6] =
    [RANK.to_bytes(), b"orted", b"prted", b"hydra_pmi_proxy", b"hydra_bstrap_proxy", b"pmi_proxy"];
/// A process with one of these is a task's prolog, or was spawned by a rank.
const OUTSIDERS: [&[u8]; 3] = [b"SLURM_SCRIPT_CONTEXT=prolog_task", b"PMI_SPAWNED=1", b"OMPI_PARENT_PORT="];

struct Handover<'a> {
    program: &'a [u8],
    /// What goes before the program's own arguments.
    first: &'a [u64],
    arguments: &'a [u64],
    environment: *const u64,
}

/// # Safety
/// The list ends with a null pointer.
unsafe fn listed<'a>(list: *const u64) -> &'a [u64] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(list, (0..).take_while(|index| *list.add(*index) != 0).count()) }
}

#[derive(PartialEq)]
pub enum Role {
    InJob,
    /// A launcher, or something that it has started on the way to its ranks.
    Launching,
    Bystander,
}

/// Returns only if this is neither a launcher in a job nor a rank.
///
/// # Safety
/// These are the lists that the kernel has given the program.
pub unsafe fn hand_over(arguments: *const u64, environment: *const u64) -> Role {
    // SAFETY: the caller's promise. The auxiliary vector follows the environment.
    unsafe {
        let (arguments, entries) = (listed(arguments), listed(environment));
        let name = string(arguments.first().copied().unwrap_or(0));
        let vector = (0..).map(|index| *environment.add(entries.len() + 1).cast::<[u64; 2]>().add(index));
        let path = vector.take_while(|[kind, _]| *kind != 0).find(|[kind, _]| *kind == libc::AT_EXECFN);
        let path = path.map_or(0, |[_, path]| path);

        let mut words = settings().takeover.split_inclusive(|byte| *byte == 0).take_while(|word| word.len() > 1);
        let (Some(program), ticket) = (words.next(), words.next()) else { return Role::InJob };
        let has = |prefix: &[u8]| entries.iter().any(|entry| string(*entry).starts_with(until_zero(prefix)));
        let is_daemon = DAEMONS.contains(&name.rsplit(|byte| *byte == b'/').next().unwrap_or_default());
        let is_outsider = OUTSIDERS.into_iter().any(has);
        let role = match ticket {
            None => Role::InJob,
            Some(_) if is_outsider || name == RANK.to_bytes() => Role::Bystander,
            Some(_) => Role::Launching,
        };
        let first: &[u64] = match ticket {
            None if is_launcher(name) => &[STAND_IN.as_ptr() as u64, path],
            Some(ticket) if words.any(has) && !is_daemon && !is_outsider => {
                &[RANK.as_ptr() as u64, ticket.as_ptr() as u64, path]
            }
            _ => return role,
        };
        let mut handover = Handover { program, first, arguments, environment };
        arch::with_stack((&raw mut handover).cast(), exec, (first.len() + arguments.len() + 1) * 8);
        role
    }
}

extern "C" fn exec(handover: *mut (), room: *mut u8) -> i64 {
    // SAFETY: `hand_over` passes its own structure, and room for the longer list.
    unsafe {
        let Handover { program, first, arguments, environment } = &*handover.cast::<Handover>();
        first.iter().chain(*arguments).chain(&[0]).enumerate().for_each(|(index, word)| {
            *room.cast::<u64>().add(index) = *word;
        });
        sys!(SYS_execve, program.as_ptr(), room, *environment)
    }
}
