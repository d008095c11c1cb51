//! The calls on datatypes that do more than make one from others.

use crate::dialect::{Kind, dialect};
use crate::errors::{Outcome, SUCCESS, check};
use crate::gate::enter;
use crate::objects::Recipe;
use crate::real::{known_as, real};
use crate::table::Function;
use crate::words::Args;
use crate::{attributes, calls, guest};

/// The library makes such a type once, and the program never frees it.
pub fn named_type(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, place) = (&mut enter(), function.last());
    let prepared = mpi.prepare(function, args);
    check(guest::call(function.real(), &prepared.args).int())?;
    let real = function.handle(args, place).1;
    let handle = known_as(real).unwrap_or_else(|| {
        let recorded = mpi.record(function, args, None);
        mpi.add(Kind::Type, real, Recipe::Call(recorded))
    });
    dialect().write(Kind::Type, args[place], 0, handle);
    SUCCESS
}

pub fn duplicate_type(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    calls::call_local(mpi, function, args)?;
    attributes::copy_all(mpi, Kind::Type, function.handle(args, 0).1, function.handle(args, 1).1, args[1])
}

/// The program gets the handles that it made the type from, since the guest's new ones would have no recipes.
pub fn get_contents(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, array) = (&mut enter(), args[function.last()]);
    calls::call_local(mpi, function, args)?;
    let recipe = mpi.object(function.handle(args, 0).1).map(|object| &object.recipe);
    let parts = if let Some(Recipe::Call(call)) = recipe { call.held().collect() } else { Vec::new() };
    for (index, part) in parts.into_iter().enumerate() {
        let recipe = mpi.object(part).map(|object| &object.recipe);
        if matches!(recipe, Some(Recipe::Call(call)) if !call.function.name.contains("_f90_")) {
            real!(mpi, Type_free, &mut dialect().read(Kind::Type, array, index));
        }
        dialect().write(Kind::Type, array, index, mpi.share(part));
    }
    SUCCESS
}
