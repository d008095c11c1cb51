//! Calls that need nothing but their line in the table: handles are translated on the way in, and what comes out is
//! given a handle and a recipe.

use crate::dialect::{Handle, Kind, dialect};
use crate::errors::{Outcome, SUCCESS, check};
use crate::gate::{Gate, enter};
use crate::objects::Recipe;
use crate::real::known_as;
use crate::requests::{Other, Work};
use crate::state::Mpi;
use crate::table::{Function, Length, Param};
use crate::words::{Args, Word};
use crate::{attributes, guest};
use smallvec::SmallVec;

/// Arguments, and the arrays that some of them point to.
#[derive(Default)]
pub struct Prepared {
    pub args: Args,
    pub arrays: Vec<Vec<u64>>,
}

impl Prepared {
    fn point(&mut self, place: usize, mut array: Vec<u64>) {
        self.args[place] = array.as_mut_slice().into();
        self.arrays.push(array);
    }

    /// The guest writes a result here rather than in the program's memory.
    pub fn redirect(&mut self, place: usize) {
        self.point(place, vec![0]);
    }
}

/// A call that can be made again. It has its own copy of every array, and holds the objects that it names.
pub struct Recorded {
    pub function: &'static Function,
    pub call: Prepared,
    /// In the order of the parameters.
    pub named: Vec<(Kind, Handle)>,
    /// What the guest was given. A persistent collective goes on using its arrays.
    pub lent: Vec<Vec<u64>>,
}

impl Recorded {
    pub fn held(&self) -> impl Iterator<Item = Handle> + '_ {
        self.named.iter().map(|(_, handle)| *handle)
    }
}

fn copied(address: Word, bytes: usize) -> Vec<u64> {
    let words =
        address.bytes(bytes).chunks(8).map(|part| part.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte)));
    words.chain([0]).collect()
}

impl Mpi {
    /// How many elements an array has. One that goes with `MPI_IN_PLACE` is not looked at.
    pub fn length(&mut self, function: &Function, args: &Args, place: usize, length: Length) -> usize {
        match length {
            _ if args[place].is_null() => 0,
            Length::Param(count) if function.params[count] == Param::Count => {
                function.count(args[count]).max(0) as usize
            }
            Length::Param(count) => args[count].int().max(0) as usize,
            _ if args[place - 3] == dialect().in_place => 0,
            _ => self.shape(function.subject(args).1).map_or(0, |shape| shape.degree(length)),
        }
    }

    /// Visits the handles that a call is given.
    #[inline(always)]
    fn for_each_named(&mut self, function: &Function, args: &Args, mut visit: impl FnMut(Kind, Handle)) {
        for (place, param) in function.params.iter().enumerate() {
            match *param {
                Param::Handles(kind, length) => {
                    for index in 0..self.length(function, args, place, length) {
                        visit(kind, dialect().read(kind, args[place], index));
                    }
                }
                Param::In(kind) | Param::Ref(kind) => visit(kind, function.handle(args, place).1),
                _ => {}
            }
        }
    }

    #[inline(always)]
    pub fn prepare(&mut self, function: &Function, args: &Args) -> Prepared {
        let mut prepared = Prepared::default();
        self.prepare_in_place(function, args, &mut prepared);
        prepared
    }

    /// For the common calls, since moving the result takes as long as making it.
    #[inline(always)]
    pub fn prepare_in_place(&mut self, function: &Function, args: &Args, prepared: &mut Prepared) {
        prepared.args = args.each_ref().map(Word::fresh);
        for (place, kind) in &function.by_value {
            prepared.args[*place] = self.real(*kind, dialect().handle(*kind, args[*place])).into();
        }
        for place in &function.by_address {
            self.prepare_address(function, args, *place, prepared);
        }
    }

    #[cold]
    fn prepare_address(&mut self, function: &Function, args: &Args, place: usize, prepared: &mut Prepared) {
        let (kind, count) = match function.params[place] {
            Param::Weights => return prepared.args[place] = self.constants.real_weights(args[place]),
            _ if args[place].is_null() => return,
            Param::Handles(kind, length) => (kind, self.length(function, args, place, length)),
            _ => (function.handle(args, place).0, 1),
        };
        let handles = (0..count).map(|index| self.real(kind, dialect().read(kind, args[place], index)));
        prepared.point(place, dialect().array(kind, handles));
    }

    /// A setting is kept by its `owner`, and so does not hold that.
    pub fn record(&mut self, function: &'static Function, args: &Args, owner: Option<Handle>) -> Recorded {
        let mut call = Prepared { args: *args, arrays: Vec::new() };
        for (place, param) in function.params.iter().copied().enumerate() {
            let bytes = match param {
                Param::String => args[place].string().count_bytes(),
                Param::Out(_) => 0,
                Param::Ref(kind) => dialect().width(kind),
                Param::Handles(kind, length) => dialect().width(kind) * self.length(function, args, place, length),
                Param::Numbers(width, count) => {
                    width.unwrap_or(if function.is_large { 8 } else { 4 })
                        * self.length(function, args, place, Length::Param(count))
                }
                _ => continue,
            };
            call.point(place, copied(args[place], bytes));
        }
        let mut named = Vec::new();
        self.for_each_named(function, args, |kind, handle| named.push((kind, handle)));
        named.retain(|(_, handle)| Some(*handle) != owner);
        named.iter().for_each(|(_, handle)| self.hold(*handle));
        Recorded { function, call, named, lent: Vec::new() }
    }

    /// Gives the guest's handle for what the call makes, if it makes something.
    pub fn replay(&mut self, recorded: &mut Recorded) -> Result<Handle, String> {
        let (function, args) = (recorded.function, &recorded.call.args);
        let prepared = self.prepare(function, args);
        self.must(&function.name, guest::call(function.real(), &prepared.args).int())?;
        recorded.lent = prepared.arrays;
        Ok(if let Param::Out(_) = function.params[function.last()] {
            function.handle(args, function.last()).1
        } else {
            Handle(0)
        })
    }

    /// Keeps the call, in place of an earlier one of the same function, with the object that is its first argument.
    pub fn remember(&mut self, function: &'static Function, args: &Args) {
        let (_, owner) = function.handle(args, 0);
        let Some(object) = self.object(owner) else { return };
        let earlier: Vec<Recorded> =
            object.settings.extract_if(.., |call| call.function.name == function.name).collect();
        let recorded = self.record(function, args, Some(owner));
        _ = self.object(owner).map(|object| object.settings.push(recorded));
        earlier.iter().flat_map(Recorded::held).for_each(|handle| self.release(handle));
    }

    /// Replaces the guest's handle that a call has left in its last argument, or in the one before that.
    pub fn wrap_result(&mut self, function: &'static Function, args: &Args, named_before: Option<Recorded>) {
        let is_new = |param: &Param| matches!(param, Param::Out(kind) if *kind != Kind::Request);
        let Some(place) = function.params.iter().rposition(is_new) else { return };
        let (kind, real) = function.handle(args, place);
        let handle = known_as(real).filter(|known| known.index().is_none()).unwrap_or_else(|| match kind {
            Kind::Group => self.add(kind, real, Recipe::Members(self.members(real))),
            Kind::Info => self.add(kind, real, Recipe::Info),
            Kind::Comm => self.add_comm(real, function.subject(args).1, None),
            _ => self.add(kind, real, named_before.map_or(Recipe::Nothing, Recipe::Call)),
        });
        match kind {
            Kind::Info if handle.index().is_some() => self.read_info(handle),
            Kind::Comm => self.add_hints(handle, function, args),
            _ => {}
        }
        dialect().write(kind, args[place], 0, handle);
    }

    /// Gives a handle to the request that a call has left in its last argument. The library completes it alone, and
    /// reads the arrays that it was `lent` until then.
    pub fn wrap_request(&mut self, function: &Function, args: &Args, lent: Vec<Vec<u64>>, makes: Option<Handle>) {
        let (place, subject) = (function.last(), function.subject(args).1);
        let mut held = SmallVec::from_iter(makes.filter(|handle| handle.index().is_some()));
        self.for_each_named(function, args, |_, handle| _ = handle.index().map(|_| held.push(handle)));
        held.iter().for_each(|handle| self.hold(*handle));
        let work = Work::Other(Box::new(Other { subject, held, lent, makes }));
        let request = self.add_running(work, function.handle(args, place).1);
        dialect().write(Kind::Request, args[place], 0, Handle::of(request));
    }
}

impl Gate {
    /// Makes a call that may wait for other ranks, and gives a handle to any request that it starts.
    #[inline(always)]
    pub fn call_blocking(&mut self, function: &'static Function, args: &Args) -> Outcome {
        let prepared = self.prepare(function, args);
        self.call_prepared(function, args, prepared)
    }

    #[inline(always)]
    pub fn call_prepared(&mut self, function: &'static Function, args: &Args, prepared: Prepared) -> Outcome {
        let code = self.outside(Some(&function.name), || function.call(&prepared.args));
        check(code.unwrap_or_default())?;
        if function.params.last() == Some(&Param::Out(Kind::Request)) {
            self.wrap_request(function, args, prepared.arrays, None);
        }
        SUCCESS
    }
}

pub fn local(function: &'static Function, args: &Args) -> Outcome {
    call_local(&mut enter(), function, args)
}

#[inline(always)]
pub fn call_local(mpi: &mut Mpi, function: &'static Function, args: &Args) -> Outcome {
    let mut prepared = Prepared::default();
    mpi.prepare_in_place(function, args, &mut prepared);
    let Some((place, Param::Out(kind))) = function.params.iter().copied().enumerate().next_back() else {
        return check(guest::inside(|| function.call(&prepared.args)).int());
    };
    // The result may overwrite an argument that has yet to be recorded.
    if !args[place].is_null() {
        prepared.redirect(place);
    }
    check(guest::call(function.real(), &prepared.args).int())?;
    let recorded = (kind == Kind::Type).then(|| mpi.record(function, args, None));
    dialect().write(kind, args[place], 0, function.handle(&prepared.args, place).1);
    mpi.wrap_result(function, args, recorded);
    SUCCESS
}

pub fn value(function: &'static Function, args: &Args) -> Outcome {
    let _gate = enter();
    Ok(guest::call(function.real(), args))
}

pub fn blocking(function: &'static Function, args: &Args) -> Outcome {
    enter().call_blocking(function, args)
}

pub fn setting(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    call_local(mpi, function, args).inspect(|_| mpi.remember(function, args))
}

pub fn change_info(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    call_local(mpi, function, args).inspect(|_| mpi.read_info(function.handle(args, 0).1))
}

pub fn free(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, (kind, handle)) = (&mut enter(), function.handle(args, 0));
    let is_ours = handle.index().is_some();
    let object = mpi.object(handle).filter(|object| is_ours && object.kind == kind && object.users > 0);
    match object.map(|object| object.users) {
        Some(users) => {
            if users == 1 {
                attributes::delete_all(mpi, kind, handle)?;
            }
            mpi.disown(handle);
        }
        // The guest has not counted the handles that the program has got for these.
        None if matches!(kind, Kind::Errhandler | Kind::Group) && !is_ours && handle != dialect().null(kind) => {}
        None => _ = call_local(mpi, function, args)?,
    }
    dialect().write(kind, args[0], 0, dialect().null(kind));
    SUCCESS
}

pub fn unsavable(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    mpi.refuse(&function.name);
    mpi.call_blocking(function, args)?;
    mpi.wrap_result(function, args, None);
    SUCCESS
}
