//! Sessions. The guest always has a world, so what they make is rebuilt from that like anything else.

use crate::dialect::{Kind, dialect};
use crate::errors::{Outcome, SUCCESS};
use crate::gate::enter;
use crate::objects::Recipe;
use crate::table::Function;
use crate::words::Args;
use crate::{calls, lifecycle};
use std::sync::OnceLock;

/// The process that has begun a session. A child of `fork` has its exit handlers too.
static OWNER: OnceLock<u32> = OnceLock::new();

/// A session may follow the end of any other, so with sessions the guest is finalized only at exit.
pub fn are_used() -> bool {
    OWNER.get().is_some()
}

extern "C" fn at_exit() {
    if OWNER.get() == Some(&std::process::id()) && !lifecycle::has_open_world() {
        let mpi = &mut enter();
        if mpi.objects.iter().all(|(_, object)| object.kind != Kind::Session) {
            _ = lifecycle::end_guest(mpi);
        }
    }
}

pub fn open_session(function: &'static Function, args: &Args) -> Outcome {
    if OWNER.set(std::process::id()).is_ok() {
        // SAFETY: the shim is never unloaded.
        unsafe { libc::atexit(at_exit) };
    }
    let (mpi, errhandler, mut returning) = (&mut enter(), function.handle(args, 1).1, *args);
    returning[1] = dialect().returning.into();
    calls::call_local(mpi, function, &returning)?;
    let (session, recorded) = (function.handle(args, 2).1, mpi.record(function, &returning, None));
    _ = mpi.object(session).map(|object| object.recipe = Recipe::Call(recorded));
    if errhandler != dialect().null(Kind::Errhandler) {
        mpi.assign_errhandler(session, errhandler);
    }
    SUCCESS
}
