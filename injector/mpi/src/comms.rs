//! Communicators. A restart makes each from its members and its topology, however the program came by it.

use crate::dialect::{Handle, Kind, UNDEFINED, dialect};
use crate::errors::{Outcome, SUCCESS, check};
use crate::gate::enter;
use crate::objects::{NOTICES, Recipe, Team, digest};
use crate::real::{known_as, real};
use crate::state::Mpi;
use crate::table::{Function, Length, Param};
use crate::words::{Args, Word};
use crate::{attributes, calls, guest};
use std::rc::Rc;

pub struct Shape {
    /// Ranks in the world. Only an intercommunicator has a remote group.
    pub local: Vec<i32>,
    pub remote: Vec<i32>,
    pub rank: i32,
    topology: Topology,
}

enum Topology {
    Plain,
    Grid {
        sizes: Vec<i32>,
        periodic: Vec<i32>,
    },
    Graph {
        index: Vec<i32>,
        edges: Vec<i32>,
    },
    /// Sources and their weights, then targets and theirs.
    Neighbours {
        lists: [Vec<i32>; 4],
        is_weighted: bool,
    },
}

impl Shape {
    /// Those that a message can be sent to.
    pub fn peers(&self) -> &[i32] {
        if self.remote.is_empty() { &self.local } else { &self.remote }
    }

    pub fn degree(&self, length: Length) -> usize {
        match (&self.topology, length) {
            (_, Length::Peers | Length::Param(_)) => self.peers().len(),
            (Topology::Plain, _) => 0,
            (Topology::Grid { sizes, .. }, _) => 2 * sizes.len(),
            (Topology::Graph { index, .. }, _) => {
                let rank = self.rank as usize;
                (index[rank] - rank.checked_sub(1).map_or(0, |before| index[before])) as usize
            }
            (Topology::Neighbours { lists, .. }, _) => lists[if length == Length::Sources { 0 } else { 2 }].len(),
        }
    }

    /// The same on both sides of an intercommunicator.
    fn digest(&self) -> u64 {
        [&self.local, &self.remote].map(digest).into_iter().fold(0, u64::wrapping_add)
    }
}

/// A list whose address is valid even when it is empty.
fn list(length: i32) -> Vec<i32> {
    let mut list = Vec::with_capacity(length as usize + 1);
    list.resize(length as usize, 0);
    list
}

impl Mpi {
    pub fn shape(&mut self, comm: Handle) -> Option<&Rc<Shape>> {
        if let Recipe::Comm(shape) = &self.object(comm)?.recipe { Some(shape) } else { None }
    }

    pub fn examine(&self, comm: Handle) -> Shape {
        let members = |function: Word| {
            let mut group = Handle(0);
            guest::call(function, &[comm.into(), (&mut group).into()]);
            (self.members(group), real!(self, Group_free, &mut group)).0
        };
        let (mut rank, mut is_inter, mut topology) = (0, 0, UNDEFINED);
        real!(self, Comm_rank, comm, &mut rank);
        real!(self, Comm_test_inter, comm, &mut is_inter);
        real!(self, Topo_test, comm, &mut topology);
        let remote = if is_inter != 0 { members(self.real.Comm_remote_group) } else { Vec::new() };
        Shape { local: members(self.real.Comm_group), remote, rank, topology: self.topology(comm, topology) }
    }

    fn topology(&self, comm: Handle, kind: i32) -> Topology {
        let (mut first, mut second, mut is_weighted) = (0, 0, 0);
        match dialect().topologies.iter().position(|known| *known == kind) {
            _ if kind == UNDEFINED => Topology::Plain,
            Some(0) => {
                real!(self, Cartdim_get, comm, &mut first);
                let [mut sizes, mut periodic, mut place] = [first; 3].map(list);
                real!(self, Cart_get, comm, first, &mut sizes[..], &mut periodic[..], &mut place[..]);
                Topology::Grid { sizes, periodic }
            }
            Some(_) => {
                real!(self, Graphdims_get, comm, &mut first, &mut second);
                let [mut index, mut edges] = [first, second].map(list);
                real!(self, Graph_get, comm, first, second, &mut index[..], &mut edges[..]);
                Topology::Graph { index, edges }
            }
            None => {
                real!(self, Dist_graph_neighbors_count, comm, &mut first, &mut second, &mut is_weighted);
                let mut lists = [first, first, second, second].map(list);
                let at = lists.each_mut().map(|list| Word::from(&mut list[..]));
                real!(self, Dist_graph_neighbors, comm, first, at[0], at[1], second, at[2], at[3]);
                Topology::Neighbours { lists, is_weighted: is_weighted != 0 }
            }
        }
    }

    /// Adds what a collective call on `parent` has made. A copy shares its parent's shape.
    pub fn add_comm(&mut self, real: Handle, parent: Handle, shape: Option<Rc<Shape>>) -> Handle {
        let (distinction, shape) = match shape {
            Some(shape) => (0, shape),
            None => {
                let shape = self.examine(real);
                (shape.digest(), Rc::new(shape))
            }
        };
        let id = self.team(parent).map_or(0, |parent| parent.offspring(distinction));
        let team = Team::new(id, shape.local.len() + shape.remote.len());
        let (comm, errhandler) = (self.add(Kind::Comm, real, Recipe::Comm(shape)), self.errhandler(Kind::Comm, parent));
        _ = self.object(comm).map(|object| object.team = Some(team));
        self.assign_errhandler(comm, errhandler);
        comm
    }

    /// All its members call this, and they take their communicators in the same order.
    pub fn remake_comm(&self, shape: &Shape) -> Result<Handle, String> {
        const TAG: i32 = 0;
        let (world, info) = (self.real(Kind::Comm, NOTICES), self.real_null(Kind::Info));
        let (mut group, mut plain, mut made) = (Handle(0), Handle(0), Handle(0));
        real!(self, Group_incl, self.everyone, shape.local.len(), &shape.local[..], &mut group);
        self.must("MPI_Comm_create_group", real!(self, Comm_create_group, world, group, TAG, &mut plain))?;
        real!(self, Group_free, &mut group);
        let code = match (&shape.topology, shape.remote.first()) {
            (_, Some(leader)) => real!(self, Intercomm_create, plain, 0, world, *leader, TAG, &mut made),
            (Topology::Plain, _) => return Ok(plain),
            (Topology::Grid { sizes, periodic }, _) => {
                real!(self, Cart_create, plain, sizes.len(), &sizes[..], &periodic[..], false, &mut made)
            }
            (Topology::Graph { index, edges }, _) => {
                real!(self, Graph_create, plain, index.len(), &index[..], &edges[..], false, &mut made)
            }
            (Topology::Neighbours { lists: [from, from_weights, to, to_weights], is_weighted }, _) => {
                let weights = |list: &[i32]| if *is_weighted { list.into() } else { self.constants.real_unweighted() };
                let (inward, outward) = (weights(from_weights), weights(to_weights));
                let (sources, targets) = (from.len(), to.len());
                real!(
                    self,
                    Dist_graph_create_adjacent,
                    plain,
                    sources,
                    &from[..],
                    inward,
                    targets,
                    &to[..],
                    outward,
                    info,
                    false,
                    &mut made
                )
            }
        };
        real!(self, Comm_free, &mut plain);
        self.must("making a communicator", code).map(|()| made)
    }
}

/// Programs ask these in their inner loops, and the guest is not needed.
#[inline(always)]
fn tell(function: &'static Function, args: &Args, fact: impl FnOnce(&Shape) -> i32) -> Outcome {
    let known =
        enter().shape(dialect().handle(Kind::Comm, args[0])).filter(|_| !args[1].is_null()).map(|shape| fact(shape));
    known.map_or_else(|| calls::local(function, args), |fact| (args[1].write(fact), SUCCESS).1)
}

pub fn rank(function: &'static Function, args: &Args) -> Outcome {
    tell(function, args, |shape| shape.rank)
}

pub fn size(function: &'static Function, args: &Args) -> Outcome {
    tell(function, args, |shape| shape.local.len() as i32)
}

pub fn derive_comm(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    mpi.call_together(function, args, false).inspect(|_| mpi.wrap_result(function, args, None))
}

pub fn duplicate_comm(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, parent) = (&mut enter(), function.subject(args).1);
    let place = function.place(Param::Out(Kind::Comm)).unwrap_or_default();
    let shape = mpi.shape(parent).cloned();
    let comm = if place == function.last() {
        mpi.call_together(function, args, false)?;
        mpi.add_comm(function.handle(args, place).1, parent, shape)
    } else {
        let (code, prepared) = mpi.together(parent, false, |mpi| {
            let mut prepared = mpi.prepare(function, args);
            prepared.redirect(place);
            Some((guest::call(function.real(), &prepared.args).int(), prepared))
        });
        check(code)?;
        let comm = mpi.add_comm(function.handle(&prepared.args, place).1, parent, shape);
        _ = mpi.team(comm).map(|team| team.is_pending = true);
        mpi.wrap_request(function, args, prepared.arrays, Some(comm));
        comm
    };
    mpi.add_hints(comm, function, args);
    attributes::copy_all(mpi, Kind::Comm, parent, comm, args[place])
}

/// The members of the result have no communicator in common whose calls could be counted, or need not all call.
pub fn assemble_comm(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, place) = (&mut enter(), function.last());
    mpi.call_blocking(function, args)?;
    let is_null = known_as(function.handle(args, place).1).is_some();
    mpi.wrap_result(function, args, None);
    let (comm, text) = (function.handle(args, place).1, function.place(Param::String));
    let Some(shape) = mpi.shape(comm).filter(|_| !is_null).cloned() else { return SUCCESS };
    let parent = mpi.team(function.subject(args).1).filter(|_| shape.remote.is_empty()).map(|parent| parent.id);
    let tag = text.map_or_else(|| digest(args[place - 1].int()), |text| digest(args[text].string()));
    let id = mpi.assembled_id(digest((shape.digest(), parent, tag)), false);
    _ = mpi.team(comm).map(|team| team.id = id);
    if let Some(errhandler) = function.place(Param::In(Kind::Errhandler)) {
        mpi.return_errors(mpi.real.Comm_set_errhandler, mpi.real(Kind::Comm, comm));
        mpi.assign_errhandler(comm, function.handle(args, errhandler).1);
    }
    SUCCESS
}

/// Within one world, this is a barrier and a free.
pub fn disconnect(function: &'static Function, args: &Args) -> Outcome {
    let (mut mpi, (kind, comm)) = (enter(), function.subject(args));
    mpi.flush_abandoned(|request| request.subject() == Some(comm));
    if mpi.shape(comm).is_some_and(|shape| shape.local.iter().chain(&shape.remote).any(|rank| *rank == UNDEFINED)) {
        attributes::delete_all(&mut mpi, kind, comm)?;
        mpi.call_blocking(function, args)?;
        _ = comm.index().map(|index| mpi.objects.try_remove(index));
        dialect().write(kind, args[0], 0, dialect().null(kind));
        return SUCCESS;
    }
    check(mpi.barrier(comm))?;
    drop(mpi);
    calls::free(function, args)
}
