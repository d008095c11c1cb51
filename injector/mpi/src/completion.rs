//! The calls that start, test, wait for, cancel and free requests.

use crate::dialect::{Kind, Status, UNDEFINED, dialect};
use crate::errors::{Fault, Outcome, SUCCESS, check};
use crate::gate::{Gate, enter};
use crate::general;
use crate::real::real;
use crate::requests::{Phase, Request, Work};
use crate::table::{Function, Param};
use crate::words::{Args, Word};

/// The program's array of requests.
#[derive(Clone, Copy)]
struct Handles {
    array: Word,
    count: usize,
}

impl Handles {
    #[inline(always)]
    fn of(function: &Function, args: &Args) -> Self {
        match function.params[0] {
            Param::Int => Self { array: args[1], count: args[0].int().max(0) as usize },
            _ => Self { array: args[0], count: 1 },
        }
    }

    #[inline(always)]
    fn index(self, place: usize) -> Option<usize> {
        dialect().read(Kind::Request, self.array, place).index()
    }

    fn indices(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.count).filter_map(move |place| self.index(place))
    }

    #[inline(always)]
    fn check(self, mpi: &Gate) -> Result<Self, Fault> {
        let is_valid = |place| match dialect().read(Kind::Request, self.array, place) {
            null if null == dialect().null(Kind::Request) => true,
            handle => handle.index().is_some_and(|index| mpi.requests.contains(index)),
        };
        let is_sound = (self.count == 0 || !self.array.is_null()) && (0..self.count).all(is_valid);
        if is_sound { Ok(self) } else { Err(dialect().errors.request.into()) }
    }

    #[inline(always)]
    fn phase(self, mpi: &Gate, place: usize) -> Phase {
        self.index(place).and_then(|index| mpi.requests.get(index)).map_or(Phase::Idle, |request| request.phase)
    }

    /// Says whether [that](Gate::wait_plainly) has done all.
    #[inline(always)]
    fn wait_plainly(self, mpi: &mut Gate, statuses: Word, error: Option<i32>) -> bool {
        let reap = |place, status: &Status, stays: bool| {
            status.fresh().write(dialect().status_at(statuses, place), error);
            if !stays {
                dialect().write(Kind::Request, self.array, place, dialect().null(Kind::Request));
            }
        };
        !self.array.is_null() && mpi.wait_plainly(self.count, |place| self.index(place).unwrap_or(usize::MAX), reap)
    }

    /// Hands the program a request that is complete or idle.
    #[inline(always)]
    fn reap(self, mpi: &mut Gate, place: usize) -> (Status, Option<Fault>) {
        let Some(index) = self.index(place).filter(|_| self.phase(mpi, place) == Phase::Done) else {
            return (Status::empty(), None);
        };
        if let Work::General(_) = mpi.requests[index].work {
            general::conclude(mpi, index, true);
        }
        let request = &mut mpi.requests[index];
        let result = (request.status, (request.error != 0).then(|| Fault::from(request.error).on(request.subject())));
        request.phase = Phase::Idle;
        if !request.is_persistent {
            mpi.remove_request(index);
            dialect().write(Kind::Request, self.array, place, dialect().null(Kind::Request));
        }
        result
    }

    #[inline(always)]
    fn reap_one(self, mpi: &mut Gate, place: usize, status: Word) -> Outcome {
        let is_empty = self.phase(mpi, place) == Phase::Idle;
        let (result, fault) = self.reap(mpi, place);
        result.write(dialect().status_at(status, 0), is_empty.then_some(0));
        fault.map_or(SUCCESS, Err)
    }

    #[inline(always)]
    fn reap_many(self, mpi: &mut Gate, places: impl Iterator<Item = usize>, statuses: Word) -> Outcome {
        let mut first = None;
        for (nth, place) in places.enumerate() {
            let (status, fault) = self.reap(mpi, place);
            status.write(dialect().status_at(statuses, nth), Some(fault.map_or(0, |fault| fault.code())));
            first = first.or(fault);
        }
        first.map_or(SUCCESS, |fault| Err(fault.with_code(dialect().errors.in_status)))
    }

    /// Polls until some request is complete, or once if the call does not wait. Gives nothing if none is active.
    fn poll_for_any(self, mpi: &mut Gate, waits: bool) -> Option<Option<usize>> {
        for turn in 0u64.. {
            let done = (0..self.count).find(|place| self.phase(mpi, *place) == Phase::Done);
            (0..self.count).find(|place| self.phase(mpi, *place) != Phase::Idle)?;
            if done.is_some() || !waits && turn > 0 {
                return Some(done);
            }
            mpi.breathe();
            mpi.poll_many(self.indices());
        }
        None
    }
}

#[inline(always)]
fn waits(function: &Function) -> bool {
    function.name.as_bytes()[4] == b'W'
}

pub fn complete(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    if waits(function) && (Handles { array: args[0], count: 1 }).wait_plainly(mpi, args[1], None) {
        return SUCCESS;
    }
    let handles = Handles::of(function, args).check(mpi)?;
    if waits(function) {
        mpi.wait_all(handles.index(0).into_iter());
        return handles.reap_one(mpi, 0, args[1]);
    }
    let is_complete = handles.index(0).is_none_or(|index| mpi.poll(index));
    args[1].write(i32::from(is_complete));
    if is_complete { handles.reap_one(mpi, 0, args[2]) } else { SUCCESS }
}

pub fn get_status(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, handle) = (&mut enter(), function.handle(args, 0).1);
    let handles = Handles { array: (&handle).into(), count: 1 }.check(mpi)?;
    let is_complete = handles.index(0).is_none_or(|index| mpi.poll(index));
    args[1].write(i32::from(is_complete));
    let done = handles.index(0).filter(|_| handles.phase(mpi, 0) == Phase::Done);
    if let Some(index) = done.filter(|index| matches!(mpi.requests[*index].work, Work::General(_))) {
        general::conclude(mpi, index, false);
    }
    let status = done.map_or_else(Status::empty, |index| mpi.requests[index].status);
    status.write(dialect().status_at(args[2], 0).filter(|_| is_complete), done.is_none().then_some(0));
    SUCCESS
}

pub fn complete_all(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    if waits(function) && Handles::of(function, args).wait_plainly(mpi, args[2], Some(0)) {
        return SUCCESS;
    }
    let handles = Handles::of(function, args).check(mpi)?;
    if waits(function) {
        mpi.wait_all(handles.indices());
    } else {
        let is_complete = handles.indices().all(|index| mpi.poll(index));
        args[2].write(i32::from(is_complete));
        if !is_complete {
            return SUCCESS;
        }
    }
    handles.reap_many(mpi, 0..handles.count, args[function.last()])
}

pub fn complete_any(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, status) = (&mut enter(), args[function.last()]);
    let handles = Handles::of(function, args).check(mpi)?;
    let found = handles.poll_for_any(mpi, waits(function));
    args[2].write(found.flatten().map_or(UNDEFINED, |place| place as i32));
    _ = (!waits(function)).then(|| args[3].write(i32::from(found != Some(None))));
    _ = found.is_none().then(|| Status::empty().write(dialect().status_at(status, 0), Some(0)));
    found.flatten().map_or(SUCCESS, |place| handles.reap_one(mpi, place, status))
}

pub fn complete_some(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    let handles = Handles::of(function, args).check(mpi)?;
    mpi.poll_many(handles.indices());
    let is_active = (0..handles.count).any(|place| handles.phase(mpi, place) != Phase::Idle);
    _ = waits(function).then(|| handles.poll_for_any(mpi, true));
    let done: Vec<usize> = (0..handles.count).filter(|place| handles.phase(mpi, *place) == Phase::Done).collect();
    args[2].write(if is_active { done.len() as i32 } else { UNDEFINED });
    done.iter().enumerate().for_each(|(nth, place)| args[3].plus(4 * nth).write(*place as i32));
    handles.reap_many(mpi, done.into_iter(), args[4])
}

pub fn start(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    let handles = Handles::of(function, args).check(mpi)?;
    for place in 0..handles.count {
        let is_startable =
            |index: &usize| mpi.requests[*index].is_persistent && mpi.requests[*index].phase == Phase::Idle;
        let index = handles.index(place).filter(is_startable).ok_or(dialect().errors.request)?;
        let subject = mpi.requests[index].subject();
        let started = match mpi.requests[index].standing() {
            Some(object) => check(mpi.together(object, false, |mpi| {
                let mut real = mpi.object(object)?.real;
                let code = real!(mpi, Start, &mut real);
                _ = mpi.partitions(object).map(|partitions| partitions.unready = partitions.count);
                (mpi.requests[index].real, mpi.requests[index].phase) =
                    (real, if code == 0 { Phase::Running } else { Phase::Idle });
                Some(code)
            })),
            None => mpi.post_again(index),
        };
        started.map_err(|fault| fault.on(subject))?;
    }
    SUCCESS
}

/// As in the libraries themselves, only a receive can be cancelled.
pub fn cancel(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    let index = Handles::of(function, args).check(mpi)?.index(0).ok_or(dialect().errors.request)?;
    match &mut mpi.requests[index] {
        Request { work: Work::General(_), .. } => general::cancel(mpi, index),
        Request { work: Work::Receive(_), phase: Phase::Running, real, is_cancelled, .. } => {
            let mut real = *real;
            *is_cancelled = true;
            check(real!(mpi, Cancel, &mut real))
        }
        _ => SUCCESS,
    }
}

pub fn free_request(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    let index = Handles::of(function, args).check(mpi)?.index(0).ok_or(dialect().errors.request)?;
    dialect().write(Kind::Request, args[0], 0, dialect().null(Kind::Request));
    if let Work::General(_) = mpi.requests[index].work {
        return general::free(mpi, index);
    }
    mpi.abandon(index);
    SUCCESS
}
