//! One-sided communication. A window's memory is always the program's, so that it is saved. A checkpoint falls between
//! epochs, except that shared locks are taken again after a restart.

use crate::dialect::{Handle, Kind, dialect};
use crate::errors::{Fault, Outcome, SUCCESS, check};
use crate::gate::{Gate, enter};
use crate::objects::Recipe;
use crate::real::real;
use crate::shared_windows::{Shared, needs_carrier, share};
use crate::state::Mpi;
use crate::table::Function;
use crate::words::{Args, Word, words};
use crate::{calls, guest};
use memmap2::{MmapMut, MmapRaw};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Flavor {
    #[default]
    Created = 1,
    Allocated,
    Dynamic,
    Shared,
}

impl Flavor {
    pub fn is_allocated(self) -> bool {
        matches!(self, Self::Allocated | Self::Shared)
    }
}

#[derive(Default)]
pub struct Window {
    pub comm: Handle,
    pub flavor: Flavor,
    pub own: Segment,
    attached: Vec<(Word, Word)>,
    pub memory: Option<MmapRaw>,
    pub shared: Option<Shared>,
    /// Epochs of `MPI_Win_post` and `MPI_Win_start`.
    active: u32,
    locks: Vec<Lock>,
    /// Whether the last fence has left an epoch open.
    is_fenced: bool,
    /// Whether an access may be incomplete.
    is_dirty: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Segment {
    pub base: Word,
    pub size: i64,
    pub unit: i64,
}

#[derive(Clone, Copy)]
struct Lock {
    /// Nothing for all ranks.
    rank: Option<i32>,
    kind: i32,
    assertions: i32,
}

impl Window {
    pub fn has_open_epoch(&self) -> bool {
        let is_exclusive = |lock: &Lock| lock.kind == dialect().exclusive_lock;
        self.active > 0 || self.locks.iter().any(is_exclusive) || self.is_dirty && self.locks.is_empty()
    }

    pub fn needs_flush(&self) -> bool {
        self.is_dirty
    }

    pub fn forget_name(&mut self) {
        self.shared = None;
    }
}

impl Mpi {
    pub fn window(&mut self, handle: Handle) -> Option<&mut Window> {
        if let Recipe::Window(window) = &mut self.object(handle)?.recipe { Some(window) } else { None }
    }

    fn add_window(&mut self, real: Handle, window: Window, function: &Function, args: &Args) -> Outcome {
        let comm = window.comm;
        self.hold(comm);
        self.return_errors(self.real.Win_set_errhandler, real);
        let handle = self.add(Kind::Win, real, Recipe::Window(Box::new(window)));
        self.found_team(handle, comm);
        self.add_hints(handle, function, args);
        dialect().write(Kind::Win, args[function.last()], 0, handle);
        SUCCESS
    }

    /// Completes the accesses under shared locks.
    pub fn flush_window(&mut self, handle: Handle) {
        let real = self.real(Kind::Win, handle);
        let Some(window) = self.window(handle).filter(|window| window.is_dirty) else { return };
        window.is_dirty = false;
        window.locks.clone().iter().for_each(|lock| self.flush_lock(lock, real));
    }

    fn flush_lock(&self, lock: &Lock, real: Handle) {
        lock.rank.map_or_else(|| real!(self, Win_flush_all, real), |rank| real!(self, Win_flush, rank, real));
    }

    pub fn remake_window(&mut self, window: &mut Window, info: Handle) -> Result<Handle, String> {
        let (comm, mut real) = (self.real(Kind::Comm, window.comm), Handle(0));
        _ = window.shared.as_mut().map(Shared::forget_carrier);
        let is_together = window.shared.as_ref().is_some_and(|shared| self.are_on_one_node(shared, window.comm));
        if window.flavor == Flavor::Shared && !is_together {
            return Err("ranks that share memory by MPI_Win_allocate_shared are now on different nodes; place them together as before".into());
        }
        let Segment { base, size, unit } = window.own;
        let code = match window.flavor {
            Flavor::Dynamic => real!(self, Win_create_dynamic, info, comm, &mut real),
            _ => real!(self, Win_create, base, size, unit, info, comm, &mut real),
        };
        if let Some(shared) = window.shared.as_mut().filter(|_| is_together && needs_carrier(code)) {
            let mut base = Word(0);
            let args = self.carrier_args(window.comm, &mut base, &mut real);
            self.must("making a window", guest::call(self.real.Win_allocate_shared, &args).int())?;
            self.carry(shared, real).map_err(|error| format!("cannot map a window's memory: {error}"))?;
        } else {
            self.must("making a window", code)?;
        }
        self.return_errors(self.real.Win_set_errhandler, real);
        window.attached.iter().for_each(|(base, size)| _ = real!(self, Win_attach, real, *base, *size));
        real!(self, Barrier, comm);
        if window.is_fenced {
            real!(self, Win_fence, 0, real);
        }
        for Lock { rank, kind, assertions } in window.locks.iter().copied() {
            let all = || real!(self, Win_lock_all, assertions, real);
            _ = rank.map_or_else(all, |rank| real!(self, Win_lock, kind, rank, assertions, real));
        }
        // A library may take a lock only when it is used, and no rank may go on until the others have theirs.
        window.locks.iter().for_each(|lock| self.flush_lock(lock, real));
        real!(self, Barrier, comm);
        Ok(real)
    }
}

pub fn create_window(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, place) = (&mut enter(), function.last());
    mpi.call_together(function, args, true)?;
    let mut window = Window { comm: function.subject(args).1, ..Window::default() };
    match place {
        2 => (window.flavor, window.own.unit) = (Flavor::Dynamic, 1),
        _ => window.own = Segment { base: args[0], size: args[1].wide(), unit: function.count(args[2]) },
    }
    mpi.add_window(function.handle(args, place).1, window, function, args)
}

/// Gives the guest's handle.
fn allocate_together(
    mpi: &mut Gate,
    window: &mut Window,
    function: &'static Function,
    args: &Args,
) -> Result<Handle, Fault> {
    if window.flavor == Flavor::Shared {
        share(mpi, window, function, args)?;
    } else {
        let memory = MmapRaw::from(MmapMut::map_anon(window.own.size.max(1) as usize).map_err(no_memory)?);
        (window.own.base, window.memory) = (Word(memory.as_mut_ptr() as usize), Some(memory));
    }
    let make = |mpi: &mut Gate, maker: Word, args: [Word; 6]| {
        mpi.outside(Some(&function.name), || maker.call(&args)).unwrap_or_default()
    };
    let (info, comm) = (mpi.real(Kind::Info, function.handle(args, 2).1), mpi.real(Kind::Comm, window.comm));
    let (Segment { base, size, unit }, mut real, mut carriers_base) = (window.own, Handle(0), Word(0));
    let (create, allocate) = (mpi.real.Win_create, mpi.real.Win_allocate_shared);
    let code = make(mpi, create, words![base, size, unit, info, comm, &mut real]);
    if !needs_carrier(code) {
        return check(code).map(|_| real);
    }
    let carrier = mpi.carrier_args(window.comm, &mut carriers_base, &mut real);
    check(make(mpi, allocate, carrier))?;
    if window.shared.is_none() {
        share(mpi, window, function, args)?;
    }
    window.shared.iter_mut().try_for_each(|shared| mpi.carry(shared, real)).map_err(no_memory)?;
    Ok(real)
}

fn allocate(function: &'static Function, args: &Args, flavor: Flavor) -> Outcome {
    let (mpi, comm) = (&mut enter(), function.subject(args).1);
    let own = Segment { base: Word(0), size: args[0].wide(), unit: function.count(args[1]) };
    let mut window = Window { comm, flavor, own, ..Window::default() };
    let real = mpi.together(comm, false, |mpi| Some(allocate_together(mpi, &mut window, function, args)))?;
    args[4].write(window.own.base);
    mpi.add_window(real, window, function, args)
}

pub fn no_memory(_: std::io::Error) -> Fault {
    dialect().errors.no_memory.into()
}

pub fn allocate_window(function: &'static Function, args: &Args) -> Outcome {
    allocate(function, args, Flavor::Allocated)
}

pub fn allocate_shared(function: &'static Function, args: &Args) -> Outcome {
    allocate(function, args, Flavor::Shared)
}

pub fn shared_query(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, rank) = (&mut enter(), args[1].int());
    let segment = mpi.window(function.subject(args).1).and_then(|window| {
        let segments = &window.shared.as_ref()?.segments;
        let first = || segments.iter().find(|segment| segment.size > 0).or(segments.first());
        if rank == dialect().null_process { first() } else { segments.get(rank as usize) }.copied()
    });
    let Some(Segment { base, size, unit }) = segment else { return calls::call_local(mpi, function, args) };
    args[2].write(size);
    function.write_count(args[3], unit);
    args[4].write(base);
    SUCCESS
}

/// Makes a call that may block, and notes its effect.
#[inline(always)]
fn changing(function: &'static Function, args: &Args, change: impl FnOnce(&mut Window)) -> Outcome {
    let mpi = &mut enter();
    mpi.call_blocking(function, args).inspect(|_| _ = mpi.window(function.subject(args).1).map(change))
}

/// The same for a call that may open an epoch.
#[inline(always)]
fn opening(function: &'static Function, args: &Args, change: impl FnOnce(&mut Window)) -> Outcome {
    let (mpi, handle) = (&mut enter(), function.subject(args).1);
    if mpi.pace.is_some() && mpi.window(handle).is_some_and(|window| window.locks.is_empty()) {
        mpi.keep_pace(handle);
    }
    let mut prepared = mpi.prepare(function, args);
    let carried = mpi.window(handle).and_then(|window| window.shared.as_ref()).filter(|shared| shared.is_carried());
    let arrays = match carried.map(|shared| shared.redirect(function, &mut prepared.args)) {
        Some(_) => Vec::new(),
        None => mpi.mend_pairs(function, args, &mut prepared.args)?,
    };
    let outcome = mpi.call_prepared(function, args, prepared);
    arrays.into_iter().for_each(|mut array| _ = real!(mpi, Type_free, &mut array));
    outcome.inspect(|_| _ = mpi.window(handle).map(change))
}

pub fn attach(function: &'static Function, args: &Args) -> Outcome {
    changing(function, args, |window| window.attached.push((args[1], args[2])))
}

pub fn detach(function: &'static Function, args: &Args) -> Outcome {
    changing(function, args, |window| window.attached.retain(|(base, _)| *base != args[1]))
}

pub fn fence(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    mpi.call_together(function, args, true)?;
    let is_fenced = args[0].int() & dialect().no_succeed == 0;
    _ = mpi.window(function.subject(args).1).map(|window| (window.is_dirty, window.is_fenced) = (false, is_fenced));
    SUCCESS
}

pub fn open_epoch(function: &'static Function, args: &Args) -> Outcome {
    opening(function, args, |window| window.active += 1)
}

pub fn close_epoch(function: &'static Function, args: &Args) -> Outcome {
    changing(function, args, |window| {
        if function.params.len() == 1 || args[1].read::<i32>() != 0 {
            window.active = window.active.saturating_sub(1);
            window.is_dirty &= window.active > 0 || !window.locks.is_empty();
        }
    })
}

pub fn lock(function: &'static Function, args: &Args) -> Outcome {
    let lock = match function.params.len() {
        2 => Lock { rank: None, kind: 0, assertions: args[0].int() },
        _ => Lock { rank: Some(args[1].int()), kind: args[0].int(), assertions: args[2].int() },
    };
    opening(function, args, |window| window.locks.push(lock))
}

pub fn unlock(function: &'static Function, args: &Args) -> Outcome {
    let rank = (function.params.len() == 2).then(|| args[0].int());
    changing(function, args, |window| {
        _ = window.locks.iter().rposition(|lock| lock.rank == rank).map(|place| window.locks.swap_remove(place));
        window.is_dirty &= !window.locks.is_empty();
    })
}

/// A program may spin on memory that it expects others to reach directly, and here they may need its help.
pub fn sync(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    mpi.poke();
    calls::call_local(mpi, function, args)
}

pub fn access(function: &'static Function, args: &Args) -> Outcome {
    opening(function, args, |window| window.is_dirty = true)
}
