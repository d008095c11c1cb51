//! All that the shim knows. It lies in the program's memory, so it comes back with a restart.

use crate::attributes::Attributes;
use crate::calls::Recorded;
use crate::dialect::{Handle, dialect};
use crate::gate::{self, Gate};
use crate::guest::{self, Guest};
use crate::mail::Mail;
use crate::objects::Object;
use crate::real::{self, Constants, Real};
use crate::requests::{Batch, Request};
use crate::words::Word;
use crate::{adopt, arch};
use ckpt_mpi_coord::Pace;
use rustc_hash::FxHashMap;
use slab::Slab;
use std::collections::VecDeque;

pub struct Mpi {
    pub guest: Guest,
    pub real: Real,
    pub constants: Constants,
    /// Counts the guests. A thread that finds it changed has been restarted.
    pub generation: u64,
    pub rank: i32,
    pub size: i32,
    /// Whether the guest takes calls from several threads at once.
    pub is_concurrent: bool,
    /// The guest's group of the world.
    pub everyone: Handle,
    pub objects: Slab<Object>,
    pub requests: Slab<Request>,
    pub batch: Option<Box<Batch>>,
    /// Orders objects and requests by age.
    serial: u64,
    /// Requests that the program has freed before they were complete.
    pub abandoned: VecDeque<usize>,
    pub mail: Mail,
    pub attributes: Attributes,
    pub error_codes: Vec<Recorded>,
    pub file_errhandler: Handle,
    pub early_infos: FxHashMap<Handle, Handle>,
    /// How many teams there have been of each description that has no parent to tell them apart.
    pub assemblies: FxHashMap<(u64, bool), u64>,
    pub pace: Option<Pace>,
    /// The calls that threads are in, and that could not be made again after a restart.
    pub blocked: Vec<&'static str>,
    /// The first call that has made the job unsavable.
    pub refusal: Option<String>,
}

impl Mpi {
    pub fn new(guest: Guest, constants: Constants) -> Self {
        Self {
            real: Real::find(&guest),
            guest,
            constants,
            generation: 0,
            rank: 0,
            size: 0,
            is_concurrent: false,
            everyone: Handle(0),
            objects: Slab::new(),
            requests: Slab::new(),
            batch: None,
            serial: 0,
            abandoned: VecDeque::new(),
            mail: Mail::default(),
            attributes: Attributes::default(),
            error_codes: Vec::new(),
            file_errhandler: dialect().returning,
            early_infos: FxHashMap::default(),
            assemblies: FxHashMap::default(),
            pace: None,
            blocked: Vec::new(),
            refusal: None,
        }
    }

    pub fn bind_functions(&self) {
        for function in adopt::functions() {
            function.set_real(real::function(&self.guest, &function.name));
        }
    }

    #[inline(always)]
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn refuse(&mut self, what: &str) {
        let rank = self.rank;
        self.refusal.get_or_insert_with(|| format!("rank {rank} has used {what}, which cannot be saved"));
    }

    /// Whether the guest cannot be called, though this thread has the gate.
    pub fn is_occupied(&self) -> bool {
        !self.is_concurrent && self.guest.is_occupied()
    }
}

impl Gate {
    /// Makes a call that may block, without the gate. It gives nothing if a restart has taken the thread out of it,
    /// which can happen only if it is not `final_call`.
    #[inline(always)]
    pub fn outside(&mut self, final_call: Option<&'static str>, call: impl Fn() -> Word + Copy) -> Option<i32> {
        let is_concurrent = self.is_concurrent;
        let (door, generation, mut code) = (self.guest.take_door(is_concurrent), self.generation, 0);
        _ = final_call.map(|name| self.blocked.push(name));
        let is_nested = self.is_nested();
        gate::count(gate::OUTSIDE, 1);
        arch::escapable(
            door,
            #[inline(always)]
            || {
                gate::let_go(is_nested);
                code = guest::through(door, call).int();
            },
        );
        self.take_again();
        gate::count(gate::OUTSIDE, -1);
        gate::count(gate::DONE, 1);
        if let Some(place) =
            final_call.and_then(|name| self.blocked.iter().position(|other| std::ptr::eq(*other, name)))
        {
            self.blocked.swap_remove(place);
        }
        (self.generation == generation).then(|| {
            self.guest.return_door(door);
            code
        })
    }
}
