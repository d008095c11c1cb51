//! Error handlers. The guest's objects have the predefined ones; for the program's own they return the error, and the
//! shim calls the handler once it has let go of the gate.

use crate::dialect::{Handle, Kind, dialect};
use crate::gate::enter;
use crate::objects::Recipe;
use crate::real::real;
use crate::state::Mpi;
use crate::table::Function;
use crate::words::{Args, Word, words};
use crate::{calls, fortran, guest};

pub type Outcome = Result<Word, Fault>;

pub const SUCCESS: Outcome = Ok(Word(0));

#[derive(Clone, Copy)]
pub struct Fault {
    pub code: i32,
    /// What it is raised on, if not the call's own communicator, window or file.
    pub subject: Option<(Kind, Handle)>,
}

impl From<i32> for Fault {
    fn from(code: i32) -> Self {
        Self { code, subject: None }
    }
}

#[inline(always)]
pub fn check(code: i32) -> Outcome {
    if code == 0 { SUCCESS } else { Err(code.into()) }
}

/// Gives the code that the call returns.
#[cold]
pub fn raise(function: &Function, args: &Args, fault: Fault) -> i32 {
    let (mut mpi, dialect) = (enter(), dialect());
    let (kind, subject) = match fault.subject.unwrap_or_else(|| function.subject(args)) {
        (Kind::Comm, _) if function.name.starts_with("MPI_File_") => (Kind::File, dialect.null(Kind::File)),
        (kind, subject) if kind == Kind::File || mpi.object(subject).is_some() => (kind, subject),
        _ => (Kind::Comm, dialect.world),
    };
    let errhandler = mpi.errhandler(kind, subject);
    match mpi.object(errhandler).map(|object| &object.recipe) {
        Some(&Recipe::Errhandler { function: handler, is_fortran }) => {
            drop(mpi);
            let mut subject = if is_fortran { Handle(fortran::number(kind, subject) as usize) } else { subject };
            let name = std::ffi::CString::new(function.name.as_str()).unwrap_or_default();
            handler.call(&words![&mut subject, &mut { fault.code }, name.as_c_str()]);
        }
        _ if errhandler == dialect.returning => {}
        // The shim has found the error itself, or the guest would not have returned.
        _ => {
            eprintln!("{} has failed on rank {}: {}", function.name, mpi.rank, mpi.describe(fault.code));
            let world = mpi.real(Kind::Comm, dialect.world);
            real!(mpi, Comm_set_errhandler, world, mpi.real(Kind::Errhandler, dialect.fatal));
            real!(mpi, Comm_call_errhandler, world, fault.code);
        }
    }
    fault.code
}

impl Mpi {
    fn describe(&self, code: i32) -> String {
        let (mut text, mut length) = ([0u8; 4096], 0);
        real!(self, Error_string, code, &mut text, &mut length);
        Word::from(&text).string().to_string_lossy().into_owned()
    }

    /// For the calls that a restart makes.
    pub fn must(&self, what: &str, code: i32) -> Result<(), String> {
        if code == 0 { Ok(()) } else { Err(format!("{what} has failed: {}", self.describe(code))) }
    }

    pub fn errhandler(&mut self, kind: Kind, subject: Handle) -> Handle {
        let default = if kind == Kind::File { self.file_errhandler } else { dialect().fatal };
        self.object(subject).map_or(default, |object| object.errhandler)
    }

    /// Leaves the guest's object as it is.
    pub fn assign_errhandler(&mut self, subject: Handle, errhandler: Handle) {
        self.hold(errhandler);
        let earlier = match self.object(subject) {
            Some(object) => std::mem::replace(&mut object.errhandler, errhandler),
            None => std::mem::replace(&mut self.file_errhandler, errhandler),
        };
        self.release(earlier);
    }

    pub fn set_real_errhandler(&self, kind: Kind, subject: Handle, errhandler: Handle) -> i32 {
        let set = match kind {
            Kind::Win => self.real.Win_set_errhandler,
            Kind::File => self.real.File_set_errhandler,
            Kind::Session => self.real.Session_set_errhandler,
            _ => self.real.Comm_set_errhandler,
        };
        let errhandler = if errhandler.index().is_some() { dialect().returning } else { errhandler };
        guest::call(set, &words![self.real(kind, subject), self.real(Kind::Errhandler, errhandler)]).int()
    }
}

pub fn create_errhandler(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, recipe) = (&mut enter(), Recipe::Errhandler { function: args[0], is_fortran: function.is_fortran });
    let real = mpi.real(Kind::Errhandler, dialect().returning);
    dialect().write(Kind::Errhandler, args[1], 0, mpi.add(Kind::Errhandler, real, recipe));
    SUCCESS
}

pub fn set_errhandler(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, (kind, subject), (_, errhandler)) = (&mut enter(), function.handle(args, 0), function.handle(args, 1));
    check(mpi.set_real_errhandler(kind, subject, errhandler)).inspect(|_| mpi.assign_errhandler(subject, errhandler))
}

pub fn get_errhandler(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, (kind, subject)) = (&mut enter(), function.handle(args, 0));
    if kind != Kind::File && mpi.object(subject).is_none() {
        return calls::call_local(mpi, function, args);
    }
    let errhandler = mpi.errhandler(kind, subject);
    dialect().write(Kind::Errhandler, args[1], 0, mpi.share(errhandler));
    SUCCESS
}

pub fn call_errhandler(function: &'static Function, args: &Args) -> Outcome {
    raise(function, args, args[1].int().into());
    SUCCESS
}

/// A library numbers its added classes and codes in order, so the same calls give the same numbers again.
pub fn add_error(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    calls::call_local(mpi, function, args)?;
    let mut recorded = mpi.record(function, args, None);
    _ = function.place(crate::table::Param::Pointer).map(|result| recorded.call.redirect(result));
    mpi.error_codes.push(recorded);
    SUCCESS
}
