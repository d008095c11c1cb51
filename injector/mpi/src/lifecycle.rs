//! The start and end of MPI, and the calls that the shim answers alone.

use crate::arch::thread_pointer;
use crate::dialect::{Handle, Kind, dialect};
use crate::errors::{Outcome, SUCCESS, check};
use crate::gate::{Gate, enter};
use crate::real::real;
use crate::table::Function;
use crate::words::{Args, Word, words};
use crate::{attributes, helper, sessions};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Instant;

/// The thread that has called `MPI_Init`.
static MAIN_THREAD: OnceLock<u64> = OnceLock::new();
static EPOCH: OnceLock<Instant> = OnceLock::new();
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);
/// Whether the guest is.
static HAS_FINISHED: AtomicBool = AtomicBool::new(false);
/// The thread level that the program has been promised.
pub static LEVEL: AtomicI32 = AtomicI32::new(0);

#[inline(always)]
pub fn has_finished() -> bool {
    HAS_FINISHED.load(Acquire)
}

pub fn has_open_world() -> bool {
    MAIN_THREAD.get().is_some() && !IS_FINALIZED.load(Acquire)
}

fn answer(place: Word, value: impl Into<i32>) -> Outcome {
    place.write::<i32>(value.into());
    SUCCESS
}

/// The guest has been started by now.
pub fn init(function: &'static Function, args: &Args) -> Outcome {
    MAIN_THREAD.set(thread_pointer()).map_err(|_| dialect().errors.other)?;
    EPOCH.get_or_init(Instant::now);
    if function.params.len() == 4 { answer(args[3], LEVEL.load(Relaxed)) } else { SUCCESS }
}

impl Gate {
    pub fn barrier(&mut self, comm: Handle) -> i32 {
        self.together(comm, true, |mpi| {
            let (barrier, args) = (mpi.real.Barrier, words![mpi.real(Kind::Comm, comm)]);
            mpi.outside(None, || barrier.call(&args))
        })
    }
}

/// Ranks that finish early wait in a barrier, where they can be saved, rather than in the library's own.
pub fn end_guest(mpi: &mut Gate) -> Outcome {
    mpi.flush_abandoned(|request| request.copy.is_some());
    check(mpi.barrier(dialect().world))?;
    check(real!(mpi, Finalize))?;
    mpi.guest.wind_up();
    (0..mpi.objects.capacity()).for_each(|index| _ = mpi.window(Handle::of(index)).map(|window| window.forget_name()));
    HAS_FINISHED.store(true, Release);
    helper::finish();
    SUCCESS
}

pub fn finalize(_: &'static Function, _: &Args) -> Outcome {
    let (mpi, dialect) = (&mut enter(), dialect());
    let deleted = [dialect.own, dialect.world].map(|comm| attributes::delete_all(mpi, Kind::Comm, comm));
    if !sessions::are_used() {
        end_guest(mpi)?;
    }
    IS_FINALIZED.store(true, Release);
    Ok(deleted.into_iter().find_map(Result::err).map_or(0, |fault| fault.code()).into())
}

pub fn abort(function: &'static Function, args: &Args) -> Outcome {
    helper::announce_abort(args[1].int());
    crate::calls::local(function, args)
}

pub fn initialized(_: &'static Function, args: &Args) -> Outcome {
    answer(args[0], MAIN_THREAD.get().is_some())
}

pub fn finalized(_: &'static Function, args: &Args) -> Outcome {
    answer(args[0], IS_FINALIZED.load(Acquire))
}

pub fn query_thread(_: &'static Function, args: &Args) -> Outcome {
    answer(args[0], LEVEL.load(Relaxed))
}

pub fn is_thread_main(_: &'static Function, args: &Args) -> Outcome {
    answer(args[0], MAIN_THREAD.get() == Some(&thread_pointer()))
}

/// The program's monotonic clock never runs backwards. The guest's would start again at each restart.
pub fn wtime(_: &'static Function, _: &Args) -> Outcome {
    Ok(EPOCH.get_or_init(Instant::now).elapsed().as_secs_f64().to_bits().into())
}

pub fn wtick(_: &'static Function, _: &Args) -> Outcome {
    Ok(1e-9f64.to_bits().into())
}

pub fn add_addresses(function: &'static Function, args: &Args) -> Outcome {
    Ok(args[0].plus(if function.name.ends_with("add") { args[1].0 } else { args[1].0.wrapping_neg() }))
}

/// The standard has it do nothing, unless a profiling tool replaces it.
pub fn control_profiling(_: &'static Function, _: &Args) -> Outcome {
    SUCCESS
}

pub fn alloc_mem(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    let hints = mpi.object(function.handle(args, 1).1).into_iter().flat_map(|info| &info.hints);
    let wishes = hints.filter(|(key, _)| key.as_c_str() == c"mpi_minimum_memory_alignment");
    let wish =
        wishes.filter_map(|(_, value)| value.to_str().ok()?.parse::<usize>().ok()).find(|wish| wish.is_power_of_two());
    let mut memory = std::ptr::null_mut();
    // SAFETY: it only allocates.
    if unsafe { libc::posix_memalign(&mut memory, wish.unwrap_or(0).max(64), args[0].0) } != 0 {
        return Err(if args[0].wide() < 0 { dialect().errors.argument } else { dialect().errors.no_memory }.into());
    }
    args[2].write(memory);
    SUCCESS
}

pub fn free_mem(_: &'static Function, args: &Args) -> Outcome {
    // SAFETY: the program has got it from the function above.
    unsafe { libc::free(args[0].0 as *mut _) };
    SUCCESS
}
