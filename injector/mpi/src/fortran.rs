//! Open MPI's Fortran binding, from the table: every argument comes by address, and every handle is an integer.
//!
//! Functions that take strings keep the library's own binding, which reaches the shim through C.

use crate::adopt::serve;
use crate::dialect::{Handle, KINDS, Kind, UNDEFINED, dialect};
use crate::errors::Outcome;
use crate::gate::enter;
use crate::real::known_as;
use crate::table::{Function, Length, Param};
use crate::words::{Args, MAX_ARGS, Word, words};
use crate::{guest, lifecycle, real};
use smallvec::SmallVec;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const NAMES: [&str; KINDS] =
    ["Comm", "Type", "Group", "Op", "Info", "Win", "File", "Errhandler", "Request", "Message", "Session"];
/// The predefined objects have smaller numbers.
const PREDEFINED: usize = 128;

/// The handle of each predefined object that has been asked for, by its kind and number.
static HANDLES: [[AtomicUsize; PREDEFINED]; KINDS] = [const { [const { AtomicUsize::new(0) }; _] }; _];

/// The variables whose addresses stand for C's special values.
struct Sentinels {
    bottom: Word,
    in_place: Word,
    statuses: [Word; 2],
    weights: [Word; 2],
}

static SENTINELS: OnceLock<Sentinels> = OnceLock::new();

pub fn learn_sentinels(symbol: impl Fn(&CStr) -> Word) {
    SENTINELS.get_or_init(|| Sentinels {
        bottom: symbol(c"mpi_fortran_bottom_"),
        in_place: symbol(c"mpi_fortran_in_place_"),
        statuses: [c"mpi_fortran_status_ignore_", c"mpi_fortran_statuses_ignore_"].map(&symbol),
        weights: [c"mpi_fortran_unweighted_", c"mpi_fortran_weights_empty_"].map(&symbol),
    });
}

pub fn is_served(function: &Function) -> bool {
    function.returns_code
        && !function.is_fortran
        && !function.params.iter().any(|param| matches!(param, Param::String | Param::Own))
}

fn convert(kind: Kind, direction: &str, value: impl FnOnce(&crate::state::Mpi) -> Word) -> Word {
    let mpi = enter();
    let function = (!lifecycle::has_finished())
        .then(|| real::function(&mpi.guest, &format!("MPI_{}_{direction}", NAMES[kind as usize])));
    function.map_or(Word(0), |function| guest::call(function, &words![value(&mpi)]))
}

/// The shim's own handles are the same in both languages.
#[inline(always)]
pub fn handle(kind: Kind, number: i32) -> Handle {
    let (own, known) = (Handle(number as u32 as usize), HANDLES[kind as usize].get(number as usize));
    match known.map(|known| known.load(Relaxed)) {
        _ if own.index().is_some() || !dialect().is_open_mpi => own,
        Some(0) => {
            std::hint::cold_path();
            let found = known_as(Handle(convert(kind, "f2c", |_| number.into()).0)).unwrap_or_default();
            _ = known.map(|known| known.store(found.0, Relaxed));
            found
        }
        found => Handle(found.unwrap_or(0)),
    }
}

#[inline(always)]
pub fn number(kind: Kind, handle: Handle) -> i32 {
    if handle.index().is_some() || !dialect().is_open_mpi {
        return handle.0 as i32;
    }
    let known = HANDLES[kind as usize].iter().position(|known| known.load(Relaxed) == handle.0 && handle.0 != 0);
    known.map_or_else(
        || {
            let number = convert(kind, "c2f", |mpi| mpi.real(kind, handle).into()).int();
            _ = HANDLES[kind as usize].get(number as usize).map(|known| known.store(handle.0, Relaxed));
            number
        },
        |number| number as i32,
    )
}

pub fn to_fortran(function: &'static Function, args: &Args) -> Outcome {
    let (kind, handle) = function.handle(args, 0);
    Ok(number(kind, handle).into())
}

pub fn from_fortran(function: &'static Function, args: &Args) -> Outcome {
    Ok(handle(function.handle(args, 0).0, args[0].int()).into())
}

#[inline(never)]
pub fn call(function: &'static Function, given: &Args) -> Word {
    let Some(sentinels) = SENTINELS.get() else { return Word(0) };
    let (mut args, mut results) = (Args::default(), [Handle(0); MAX_ARGS]);
    for ((param, address), (arg, result)) in function.params.iter().zip(given).zip(args.iter_mut().zip(&mut results)) {
        let address = *address;
        *arg = match *param {
            Param::Int | Param::Count => address.read::<i32>().into(),
            Param::Wide => address.read(),
            Param::Buffer if address == sentinels.bottom => Word(0),
            Param::Buffer if address == sentinels.in_place => dialect().in_place,
            Param::Status if sentinels.statuses.contains(&address) => dialect().ignored_status,
            Param::Weights => {
                sentinels.weights.iter().position(|own| *own == address).map_or(address, |index| Word(2 + index))
            }
            Param::In(kind) => handle(kind, address.read()).into(),
            Param::Ref(kind) => (*result = handle(kind, address.read()), result.into()).1,
            Param::Out(kind) => (*result = dialect().null(kind), result.into()).1,
            _ => address,
        };
    }
    // No function has more than two arrays.
    let mut arrays = [const { SmallVec::<[Handle; 16]>::new_const() }; 2];
    for (place, array) in function.arrays.iter().copied().zip(&mut arrays) {
        let (kind, length) = match function.params[place] {
            Param::Handles(kind, length) => (kind, length),
            _ => (Kind::Request, Length::Param(0)),
        };
        let count = if let Length::Param(count) = length {
            args[count].int().max(0) as usize
        } else {
            enter().length(function, &args, place, length)
        };
        array.extend((0..count).map(|index| handle(kind, given[place].plus(4 * index).read())));
        args[place] = array.as_mut_slice().into();
    }
    let code = serve(function, &args);
    for place in function.results.iter().copied() {
        let (param, address) = (function.params[place], given[place]);
        let count_from_one = |index: Word| {
            index.write(
                Some(index.read::<i32>()).filter(|index| *index != UNDEFINED).map_or(UNDEFINED, |index| index + 1),
            )
        };
        match param {
            Param::Ref(kind) | Param::Out(kind) => {
                // A predefined handle may be a constant of the program's, which cannot be written.
                let number = number(kind, args[place].read());
                _ = (param != Param::Ref(kind) || address.read::<i32>() != number).then(|| address.write(number));
            }
            Param::Requests => {
                let requests = arrays[0].iter().enumerate();
                requests.for_each(|(index, request)| address.plus(4 * index).write(number(Kind::Request, *request)));
            }
            Param::Index => count_from_one(address),
            Param::Indices => (0..given[place - 1].read::<i32>().max(0) as usize)
                .for_each(|nth| count_from_one(address.plus(4 * nth))),
            _ => {}
        }
    }
    _ = Some(given[function.params.len()]).filter(|error| !error.is_null()).map(|error| error.write(code.int()));
    code
}
