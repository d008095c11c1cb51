//! Error handlers. The guest's objects all return their errors, since the shim makes other calls than the program has,
//! and on other objects. The shim then calls the program's handler, once it has let go of the gate.

use crate::dialect::{Handle, Kind, dialect};
use crate::gate::enter;
use crate::objects::{Recipe, slot};
use crate::real::real;
use crate::state::Mpi;
use crate::table::Function;
use crate::words::{Args, Word, words};
use crate::{calls, fortran, guest};

pub type Outcome = Result<Word, Fault>;

pub const SUCCESS: Outcome = Ok(Word(0));

/// An error code, and above it what it is raised on. It fits a register.
#[derive(Clone, Copy)]
pub struct Fault(u64);

impl From<i32> for Fault {
    fn from(code: i32) -> Self {
        Self(u64::from(code as u32))
    }
}

impl Fault {
    pub fn code(self) -> i32 {
        self.0 as i32
    }

    pub fn with_code(self, code: i32) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(code as u32))
    }

    /// It is raised on this, rather than on the call's own communicator, window or file.
    pub fn on(self, subject: Option<Handle>) -> Self {
        Self(subject.and_then(slot).map_or(0, |slot| slot as u64 + 1) << 32 | u64::from(self.0 as u32))
    }

    fn subject(self) -> Option<Handle> {
        let slot = ((self.0 >> 32) as usize).checked_sub(1)?;
        Some([dialect().world, dialect().own].get(slot).copied().unwrap_or(Handle::of(slot)))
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
    let own = fault.subject().and_then(|subject| Some((mpi.object(subject)?.kind, subject)));
    let (kind, subject) = match own.unwrap_or_else(|| function.subject(args)) {
        (Kind::Comm, _) if function.name.starts_with("MPI_File_") => (Kind::File, dialect.null(Kind::File)),
        (kind, subject) if kind == Kind::File || mpi.object(subject).is_some() => (kind, subject),
        _ => (Kind::Comm, dialect.world),
    };
    // An error that belongs to no object is raised on the world until MPI 3.1, and from 4.0 on `MPI_COMM_SELF`.
    let is_objectless = own.is_none() && function.subject.is_none() && kind == Kind::Comm;
    let is_selfs = is_objectless && mpi.errhandler(kind, dialect.own) != dialect.fatal;
    let subject = if is_selfs { dialect.own } else { subject };
    let errhandler = mpi.errhandler(kind, subject);
    match mpi.object(errhandler).map(|object| &object.recipe) {
        Some(&Recipe::Errhandler { function: handler, is_fortran }) => {
            drop(mpi);
            let mut subject = if is_fortran { Handle(fortran::number(kind, subject) as usize) } else { subject };
            let name = std::ffi::CString::new(function.name.as_str()).unwrap_or_default();
            handler.call(&words![&mut subject, &mut fault.code(), name.as_c_str()]);
        }
        _ if errhandler == dialect.returning => {}
        _ => mpi.abort(&function.name, fault.code()),
    }
    fault.code()
}

impl Mpi {
    fn describe(&self, code: i32) -> String {
        let (mut text, mut length) = ([0u8; 4096], 0);
        real!(self, Error_string, code, &mut text, &mut length);
        Word::from(&text).string().to_string_lossy().into_owned()
    }

    /// Ends the job as the library does for an error.
    pub fn abort(&self, call: &str, code: i32) {
        crate::helper::announce_abort(code);
        eprintln!("{call} has failed on rank {}: {}", self.rank, self.describe(code));
        let world = self.real(Kind::Comm, dialect().world);
        real!(self, Comm_set_errhandler, world, self.real(Kind::Errhandler, dialect().fatal));
        real!(self, Comm_call_errhandler, world, code);
    }

    /// For the calls that a restart makes.
    pub fn must(&self, what: &str, code: i32) -> Result<(), String> {
        if code == 0 { Ok(()) } else { Err(format!("{what} has failed: {}", self.describe(code))) }
    }

    pub fn errhandler(&mut self, kind: Kind, subject: Handle) -> Handle {
        let default = if kind == Kind::File { self.file_errhandler } else { dialect().fatal };
        self.object(subject).map_or(default, |object| object.errhandler)
    }

    pub fn assign_errhandler(&mut self, subject: Handle, errhandler: Handle) {
        self.hold(errhandler);
        let earlier = match self.object(subject) {
            Some(object) => std::mem::replace(&mut object.errhandler, errhandler),
            None => std::mem::replace(&mut self.file_errhandler, errhandler),
        };
        self.release(earlier);
    }

    /// A communicator takes after its parent in this, and a file needs no telling.
    pub fn return_errors(&self, set: Word, real: Handle) {
        guest::call(set, &words![real, self.real(Kind::Errhandler, dialect().returning)]);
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
    let is_valid =
        mpi.object(subject).is_some_and(|object| object.kind == kind) || subject == dialect().null(Kind::File);
    if !is_valid || errhandler == dialect().null(Kind::Errhandler) {
        return calls::call_local(mpi, function, args);
    }
    mpi.assign_errhandler(subject, errhandler);
    SUCCESS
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
