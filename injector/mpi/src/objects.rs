//! The objects behind the program's handles, and how each can be made again.

use crate::calls::Recorded;
use crate::comms::Shape;
use crate::dialect::{Dialect, Handle, Kind, dialect};
use crate::files::File;
use crate::mail::Letter;
use crate::partitioned::Partitions;
use crate::real::{known, real};
use crate::state::Mpi;
use crate::table::{Function, Param};
use crate::windows::Window;
use crate::words::{Args, Word, words};
use ckpt_mpi_coord::{Progress, TeamId};
use std::collections::VecDeque;
use std::ffi::CString;
use std::hash::{Hash, Hasher};
use std::hint::cold_path;
use std::rc::Rc;

/// The shim's own copies of the world and of `MPI_COMM_SELF`. The two before them are those themselves.
pub const NOTICES: Handle = Handle::of(2);
pub const DELIVERY: Handle = Handle::of(3);
pub const BUILT_IN: usize = 4;

/// In the order in which the library lists them.
pub type Hints = Vec<(CString, CString)>;

pub struct Object {
    pub kind: Kind,
    pub real: Handle,
    /// How many handles the program has for it, and how many other things need it. It goes when both are 0.
    pub users: u32,
    holds: u32,
    pub serial: u64,
    pub recipe: Recipe,
    /// The latest call of each function that has changed it.
    pub settings: Vec<Recorded>,
    /// What an info holds, or what the program has given another object in infos.
    pub hints: Hints,
    pub team: Option<Team>,
    pub errhandler: Handle,
    /// The messages that a drain has taken from a communicator, oldest first.
    pub letters: VecDeque<Letter>,
}

pub enum Recipe {
    /// It is built in, or the job cannot be saved anyway.
    Nothing,
    Call(Recorded),
    /// The ranks in the world of a group's members.
    Members(Vec<i32>),
    /// It is made from its hints.
    Info,
    Comm(Rc<Shape>),
    Op {
        slot: usize,
        commutes: Word,
    },
    Errhandler {
        function: Word,
        is_fortran: bool,
    },
    Window(Box<Window>),
    File(Box<File>),
}

pub struct Team {
    pub id: TeamId,
    pub size: u32,
    pub progress: Progress,
    /// Messages on a communicator. Those that were never received on one that is freed go with it.
    pub sent: u64,
    pub received: u64,
    /// Whether the library has yet to finish making it.
    pub is_pending: bool,
    /// For the sending end of a partitioned transfer.
    pub partitions: Partitions,
}

impl Team {
    pub fn new(id: TeamId, size: usize) -> Self {
        Self {
            id,
            size: size as u32,
            progress: Progress::default(),
            sent: 0,
            received: 0,
            is_pending: false,
            partitions: Partitions::default(),
        }
    }

    /// The id of what the latest collective call has made, which is the same on all members.
    pub fn offspring(&self, distinction: u64) -> TeamId {
        digest((self.id, self.progress.done, distinction))
    }
}

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[inline(always)]
pub fn slot(handle: Handle) -> Option<usize> {
    let Dialect { world, own, .. } = *dialect();
    if handle == world { Some(0) } else { handle.index().or((handle == own).then_some(1)) }
}

impl Mpi {
    #[inline(always)]
    pub fn object(&mut self, handle: Handle) -> Option<&mut Object> {
        self.objects.get_mut(slot(handle)?)
    }

    #[inline(always)]
    pub fn team(&mut self, handle: Handle) -> Option<&mut Team> {
        self.object(handle)?.team.as_mut()
    }

    #[inline(always)]
    pub fn count_receipt(&mut self, comm: Handle) {
        crate::gate::count(crate::gate::DONE, 1);
        _ = self.team(comm).map(|team| team.received += 1);
    }

    /// The guest's handle for one of the program's. One that has been freed gives the null handle.
    #[inline(always)]
    pub fn real(&self, kind: Kind, handle: Handle) -> Handle {
        let Some(index) = handle.index() else { return self.constants.real(handle) };
        let found = match kind {
            Kind::Request => {
                cold_path();
                self.requests.get(index).and_then(|request| self.objects.get(request.standing()?.index()?))
            }
            _ => self.objects.get(index).filter(|object| object.kind == kind),
        };
        found.map_or_else(|| self.real_null(kind), |object| object.real)
    }

    pub fn real_null(&self, kind: Kind) -> Handle {
        self.constants.real(dialect().null(kind))
    }

    pub fn add(&mut self, kind: Kind, real: Handle, recipe: Recipe) -> Handle {
        let (serial, errhandler) = (self.next_serial(), dialect().fatal);
        let (settings, hints, letters) = Default::default();
        let object =
            Object { kind, real, users: 1, holds: 0, serial, recipe, settings, hints, team: None, errhandler, letters };
        let handle = Handle::of(self.objects.insert(object));
        if kind == Kind::Type {
            known().insert(real, handle);
        }
        handle
    }

    /// Gives a team to what a collective call on `parent` has made for all its members.
    pub fn found_team(&mut self, handle: Handle, parent: Handle) {
        let team = self.team(parent).map(|parent| Team::new(parent.offspring(0), parent.size as usize));
        _ = self.object(handle).map(|object| object.team = team);
    }

    /// The id of a team that its members know only by what they have said in making it, and by its age among its like.
    pub fn assembled_id(&mut self, key: u64, side: bool) -> TeamId {
        digest((key, *self.assemblies.entry((key, side)).and_modify(|count| *count += 1).or_default()))
    }

    /// Gives the program one more handle for something.
    pub fn share(&mut self, handle: Handle) -> Handle {
        _ = handle.index().and_then(|index| self.objects.get_mut(index)).map(|object| object.users += 1);
        handle
    }

    #[inline(always)]
    pub fn hold(&mut self, handle: Handle) {
        _ = handle.index().and_then(|index| self.objects.get_mut(index)).map(|object| object.holds += 1);
    }

    #[inline(always)]
    pub fn release(&mut self, handle: Handle) {
        if let Some(object) = handle.index().and_then(|index| self.objects.get_mut(index)) {
            object.holds = object.holds.saturating_sub(1);
            if object.holds == 0 && object.users == 0 {
                self.discard(handle);
            }
        }
    }

    /// The program has freed one of its handles.
    pub fn disown(&mut self, handle: Handle) {
        _ = self.object(handle).map(|object| (object.users, object.holds) = (object.users - 1, object.holds + 1));
        self.release(handle);
    }

    /// Chains of datatypes can be too long for recursion.
    #[cold]
    fn discard(&mut self, first: Handle) {
        let mut unused = vec![first];
        while let Some(mut object) = unused.pop().and_then(|handle| self.objects.try_remove(handle.index()?)) {
            match object.kind {
                Kind::Comm => _ = real!(self, Comm_free, &mut object.real),
                Kind::Group => _ = real!(self, Group_free, &mut object.real),
                Kind::Op => _ = real!(self, Op_free, &mut object.real),
                Kind::Info => _ = real!(self, Info_free, &mut object.real),
                Kind::Session => _ = real!(self, Session_finalize, &mut object.real),
                Kind::Request => _ = real!(self, Request_free, &mut object.real),
                Kind::Type => {
                    known().remove(&object.real);
                    real!(self, Type_free, &mut object.real);
                }
                // A window or file has been closed by a collective call.
                _ => {}
            }
            _ = self.pace.as_mut().zip(object.team).map(|(pace, team)| pace.reached(team.id, u64::MAX));
            let mut needed: Vec<Handle> =
                object.settings.iter().flat_map(Recorded::held).chain([object.errhandler]).collect();
            match &object.recipe {
                Recipe::Call(call) => needed.extend(call.held()),
                Recipe::Window(window) => needed.push(window.comm),
                Recipe::File(file) => needed.push(file.comm),
                Recipe::Op { slot, .. } => crate::ops::vacate(*slot),
                _ => {}
            }
            for handle in needed {
                if let Some(other) = handle.index().and_then(|index| self.objects.get_mut(index)) {
                    other.holds -= 1;
                    unused.extend((other.holds == 0 && other.users == 0).then_some(handle));
                }
            }
        }
    }

    /// The ranks in the world of the members of a group of the guest's.
    pub fn members(&self, group: Handle) -> Vec<i32> {
        let mut size = 0;
        real!(self, Group_size, group, &mut size);
        let (ranks, mut members): (Vec<i32>, _) = ((0..size).collect(), vec![0; size as usize]);
        real!(self, Group_translate_ranks, group, size, &ranks[..], self.everyone, &mut members[..]);
        members
    }

    /// Notes the hints that a call has given for an object.
    pub fn add_hints(&mut self, handle: Handle, function: &Function, args: &Args) {
        let info = function.place(Param::In(Kind::Info)).and_then(|place| self.object(function.handle(args, place).1));
        let hints = info.map(|info| info.hints.clone()).unwrap_or_default();
        if let Some(object) = self.object(handle) {
            object.hints.retain(|(key, _)| hints.iter().all(|(newer, _)| newer != key));
            object.hints.extend(hints);
        }
    }

    /// Notes what an info holds now.
    pub fn read_info(&mut self, handle: Handle) {
        let calls = [self.real.Info_get_nkeys, self.real.Info_get_nthkey, self.real.Info_get];
        let hints = read_hints(self.real(Kind::Info, handle), |call, args| _ = crate::guest::call(calls[call], args));
        _ = self.object(handle).map(|info| info.hints = hints);
    }
}

/// `call` has a library count the keys (0), name one (1), or give its value (2).
pub fn read_hints(info: Handle, call: impl Fn(usize, &[Word])) -> Hints {
    let (mut count, mut key, mut value) = (0, [0u8; 257], [0u8; 4096]);
    call(0, &words![info, &mut count]);
    let pair = |index: i32| {
        call(1, &words![info, index, &mut key]);
        call(2, &words![info, &key, value.len() - 1, &mut value, &mut 0]);
        (Word::from(&key).string().to_owned(), Word::from(&value).string().to_owned())
    };
    (0..count).map(pair).collect()
}
