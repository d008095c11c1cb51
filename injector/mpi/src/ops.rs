//! Reduction operations whose functions are the program's.

use crate::arch::{self, MAX_OPS};
use crate::dialect::{Handle, Kind, dialect};
use crate::errors::{Fault, Outcome, SUCCESS, check};
use crate::gate::enter;
use crate::objects::Recipe;
use crate::real::known_as;
use crate::state::Mpi;
use crate::table::Function;
use crate::words::{Args, Word, words};
use crate::{fortran, guest};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The guest calls these without the gate.
#[derive(Default)]
struct Slot {
    function: AtomicUsize,
    is_fortran: AtomicBool,
    is_large: AtomicBool,
}

static SLOTS: [Slot; MAX_OPS] = [const {
    Slot { function: AtomicUsize::new(0), is_fortran: AtomicBool::new(false), is_large: AtomicBool::new(false) }
}; _];

pub extern "C" fn apply(input: Word, output: Word, length: Word, datatype: Word, slot: u32) {
    guest::call_back(|| {
        let (slot, real) = (&SLOTS[slot as usize], dialect().read(Kind::Type, datatype, 0));
        let mut datatype = known_as(real).unwrap_or(real);
        if slot.is_fortran.load(Relaxed) {
            datatype = Handle(fortran::number(Kind::Type, datatype) as usize);
        }
        Word(slot.function.load(Relaxed)).call(&words![input, output, length, &mut datatype]);
    });
}

pub fn vacate(slot: usize) {
    SLOTS[slot].function.store(0, Relaxed);
}

impl Mpi {
    pub fn make_op(&self, slot: usize, commutes: Word) -> (i32, Handle) {
        let create = if SLOTS[slot].is_large.load(Relaxed) { self.real.Op_create_c } else { self.real.Op_create };
        let mut real = Handle(0);
        (guest::call(create, &words![arch::op_entry(slot), commutes, &mut real]).int(), real)
    }
}

pub fn create_op(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    let Some(slot) = SLOTS.iter().position(|slot| slot.function.load(Relaxed) == 0) else {
        eprintln!("ckpt: a program can have at most {MAX_OPS} reduction operations at once");
        return Err(Fault::from(dialect().errors.no_memory));
    };
    SLOTS[slot].function.store(args[0].0, Relaxed);
    SLOTS[slot].is_fortran.store(function.is_fortran, Relaxed);
    SLOTS[slot].is_large.store(function.is_large, Relaxed);
    let (code, real) = mpi.make_op(slot, args[1]);
    check(code).inspect_err(|_| vacate(slot))?;
    dialect().write(Kind::Op, args[2], 0, mpi.add(Kind::Op, real, Recipe::Op { slot, commutes: args[1] }));
    SUCCESS
}
