//! Collective calls stay the library's own. They are counted, so that a checkpoint can fall between two.

use crate::dialect::{Handle, Kind, dialect};
use crate::errors::{Fault, Outcome, SUCCESS, check};
use crate::gate::{Gate, enter};
use crate::objects::Recipe;
use crate::requests::{Named, Request, Work};
use crate::table::{BRIEF, Form, Function};
use crate::words::{Args, Word};
use crate::{attributes, guest};
use std::hint::cold_path;

impl Gate {
    /// Makes one collective call of a team. `call` gives nothing if a restart has undone it, and is then run again.
    #[inline(always)]
    pub fn together<T>(&mut self, team: Handle, can_repeat: bool, mut call: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            self.keep_pace(team);
            _ = self.team(team).map(|team| team.progress.enter(can_repeat));
            let Some(result) = call(self) else {
                cold_path();
                _ = self.team(team).map(|team| team.progress.take_back());
                continue;
            };
            _ = self.team(team).map(|team| team.progress.leave());
            if self.pace.is_some() {
                self.report_pace(team);
            }
            return result;
        }
    }

    #[cold]
    fn report_pace(&mut self, team: Handle) {
        let left = self.team(team).map(|team| (team.id, team.progress.done));
        _ = self.pace.as_mut().zip(left).map(|(pace, (id, done))| pace.reached(id, done));
    }

    /// Comes before whatever would take the rank further from a state that can be saved.
    #[inline(always)]
    pub fn keep_pace(&mut self, team: Handle) {
        if self.pace.is_some() {
            self.await_turn(team);
        }
    }

    #[cold]
    fn await_turn(&mut self, team: Handle) {
        while self.team(team).is_some_and(|team| team.size > 1) {
            let has_obstacle = self.obstacle().is_some();
            if self.pace.as_mut().is_none_or(|pace| pace.may_enter(has_obstacle)) {
                break;
            }
            self.poke();
            self.unlocked(std::thread::yield_now);
        }
    }

    /// A blocking call that leaves the program's memory fit to make it again, unless it is `is_final`.
    pub fn call_together(&mut self, function: &'static Function, args: &Args, is_final: bool) -> Outcome {
        check(self.together(function.subject(args).1, !is_final, |mpi| {
            let prepared = mpi.prepare(function, args);
            mpi.outside(is_final.then_some(&function.name), || function.call(&prepared.args))
        }))
    }

    /// A call that starts a request.
    pub fn start_together(&mut self, function: &'static Function, args: &Args) -> Outcome {
        self.together(function.subject(args).1, false, |mpi| {
            let prepared = mpi.prepare(function, args);
            let started = check(guest::inside(|| function.call(&prepared.args)).int());
            Some(started.inspect(|_| mpi.wrap_request(function, args, prepared.arrays, None)))
        })
    }
}

#[inline(always)]
fn overwrites_input(function: &Function, args: &Args) -> bool {
    function.buffers.is_some_and(|places| {
        let [one, other] = places.map(|place| args[place]);
        one == other || one == dialect().in_place || other == dialect().in_place
    })
}

/// The collectives whose latency matters are [brief](Function::is_brief).
pub fn collective(function: &'static Function, args: &Args) -> Outcome {
    match function.form {
        Form::Blocking if function.is_brief => call_brief(function, args),
        Form::Immediate if function.is_brief => start_brief(function, args),
        _ => any_collective(function, args),
    }
}

impl Gate {
    /// Fills in the guest's arguments for a brief call, and gives the handles in the program's.
    #[inline(always)]
    fn translate_brief(&self, function: &Function, args: &Args, real: &mut [Word; BRIEF]) -> Named {
        let mut named = Named::default();
        *real = std::array::from_fn(|place| args[place].fresh());
        for (handle, (place, kind)) in named.iter_mut().zip(function.by_value.iter().rev()) {
            *handle = dialect().handle(*kind, args[place % BRIEF]);
            real[place % BRIEF] = self.real(*kind, *handle).into();
        }
        named
    }
}

#[inline(never)]
fn start_brief(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, [comm, place]) = (&mut enter(), [1, 0].map(|back| args[function.last() - back]));
    let (code, named) = mpi.together(
        dialect().handle(Kind::Comm, comm),
        false,
        #[inline(always)]
        |mpi| {
            let mut real = [Word(0); BRIEF];
            let named = mpi.translate_brief(function, args, &mut real);
            Some((guest::inside(|| function.call(&real)).int(), named))
        },
    );
    check(code)?;
    let request = mpi.add_running(Work::Collective(named), dialect().read(Kind::Request, place, 0));
    dialect().write(Kind::Request, place, 0, Handle::of(request));
    SUCCESS
}

#[inline(never)]
fn call_brief(function: &'static Function, args: &Args) -> Outcome {
    let (is_final, comm) = (overwrites_input(function, args), dialect().handle(Kind::Comm, args[function.last()]));
    check(enter().together(
        comm,
        !is_final,
        #[inline(always)]
        |mpi| {
            let mut real = [Word(0); BRIEF];
            mpi.translate_brief(function, args, &mut real);
            mpi.outside(is_final.then_some(&function.name), || function.call(&real))
        },
    ))
}

#[inline(never)]
fn any_collective(function: &'static Function, args: &Args) -> Outcome {
    match function.form {
        Form::Blocking => enter().call_together(function, args, overwrites_input(function, args)),
        Form::Immediate => enter().start_together(function, args),
        Form::Persistent => {
            let (mpi, comm) = (&mut enter(), function.subject(args).1);
            let object = mpi.together(comm, false, |mpi| Some(standing(mpi, function, args)))?;
            mpi.found_team(object, comm);
            SUCCESS
        }
    }
}

/// Makes a persistent request of the guest's. Ranks may start these in different orders, so each is a team of its own.
pub fn standing(mpi: &mut Gate, function: &'static Function, args: &Args) -> Result<Handle, Fault> {
    let (comm, place, prepared) = (function.subject(args).1, function.last(), mpi.prepare(function, args));
    check(mpi.outside(Some(&function.name), || function.call(&prepared.args)).unwrap_or_default())?;
    let (real, mut recorded) = (function.handle(args, place).1, mpi.record(function, args, None));
    recorded.lent = prepared.arrays;
    let object = mpi.add(Kind::Request, real, Recipe::Call(recorded));
    let request = mpi.requests.insert(Request::persistent(Work::Standing(object, comm)));
    dialect().write(Kind::Request, args[place], 0, Handle::of(request));
    Ok(object)
}

pub fn shared_setting(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    mpi.call_together(function, args, true).inspect(|_| mpi.remember(function, args))
}

pub fn set_hints(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    mpi.call_together(function, args, true).inspect(|_| mpi.add_hints(function.subject(args).1, function, args))
}

/// Frees a window, or closes a file.
pub fn close(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, (kind, handle)) = (&mut enter(), function.subject(args));
    attributes::delete_all(mpi, kind, handle)?;
    mpi.together(handle, false, |mpi| {
        _ = mpi.file(handle).map(|file| file.closing());
        Some(mpi.call_blocking(function, args))
    })?;
    mpi.disown(handle);
    dialect().write(kind, args[0], 0, dialect().null(kind));
    SUCCESS
}
