//! Generalized requests, which the program completes itself. The guest never hears of them.

use crate::dialect::{Handle, Kind, Status, dialect};
use crate::errors::{Outcome, SUCCESS, check};
use crate::gate::{Gate, enter};
use crate::requests::{Phase, Request, Work};
use crate::table::Function;
use crate::words::{Args, Word, words};

#[derive(Clone, Copy)]
pub struct General {
    query: Word,
    free: Word,
    cancel: Word,
    extra: Word,
    is_fortran: bool,
    is_freed: bool,
}

impl General {
    /// Fortran takes one more argument, for the result.
    fn call(&self, function: Word, argument: Option<Word>) -> i32 {
        let mut code = 0;
        let args: Vec<Word> = [self.extra].into_iter().chain(argument).chain(words![&mut code]).collect();
        let result = if function.is_null() { 0 } else { function.call(&args).int() };
        if self.is_fortran { code } else { result }
    }
}

fn general(mpi: &mut Gate, index: Option<usize>) -> Option<&mut General> {
    if let Work::General(general) = &mut mpi.requests.get_mut(index?)?.work { Some(general) } else { None }
}

pub fn start_general(function: &'static Function, args: &Args) -> Outcome {
    let (query, free, cancel, extra) = (args[0], args[1], args[2], args[3]);
    let general = General { query, free, cancel, extra, is_fortran: function.is_fortran, is_freed: false };
    let mut request = Request::new(Work::General(Box::new(general)));
    request.phase = Phase::Waiting;
    dialect().write(Kind::Request, args[4], 0, Handle::of(enter().add_request(request)));
    SUCCESS
}

pub fn general_in_fortran(function: &'static Function, args: &Args) -> Outcome {
    _ = general(&mut enter(), function.handle(args, 0).1.index()).map(|general| general.is_fortran = true);
    SUCCESS
}

pub fn complete_general(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, index) = (&mut enter(), function.handle(args, 0).1.index());
    let (is_freed, index) =
        general(mpi, index).map(|general| general.is_freed).zip(index).ok_or(dialect().errors.request)?;
    mpi.requests[index].phase = Phase::Done;
    if is_freed { free(mpi, index) } else { SUCCESS }
}

/// Has the program fill in the status of a complete request, and with `frees` let go of it.
pub fn conclude(mpi: &mut Gate, index: usize, frees: bool) {
    let (Some(&mut general), mut status) = (general(mpi, Some(index)), Status::empty()) else { return };
    let codes = mpi.unlocked(|| {
        [
            general.call(general.query, Some((&mut status).into())),
            if frees { general.call(general.free, None) } else { 0 },
        ]
    });
    mpi.requests[index].finish(status, codes.into_iter().find(|code| *code != 0).unwrap_or(0));
}

pub fn cancel(mpi: &mut Gate, index: usize) -> Outcome {
    let is_complete = i32::from(mpi.requests[index].phase == Phase::Done);
    let Some(&mut general) = general(mpi, Some(index)) else { return SUCCESS };
    let argument = if general.is_fortran { (&is_complete).into() } else { is_complete.into() };
    check(mpi.unlocked(|| general.call(general.cancel, Some(argument))))
}

pub fn free(mpi: &mut Gate, index: usize) -> Outcome {
    let is_complete = mpi.requests[index].phase == Phase::Done;
    let Some(general) = general(mpi, Some(index)) else { return SUCCESS };
    general.is_freed = true;
    let general = *general;
    if !is_complete {
        return SUCCESS;
    }
    mpi.remove_request(index);
    check(mpi.unlocked(|| general.call(general.free, None)))
}
