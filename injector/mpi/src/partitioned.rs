//! Partitioned transfers. The two ends are a team, and each start is one of its non-blocking collective calls.

use crate::dialect::{Handle, Kind};
use crate::errors::{Outcome, SUCCESS};
use crate::gate::enter;
use crate::objects::{Team, digest};
use crate::state::Mpi;
use crate::table::{Function, Param};
use crate::words::Args;
use crate::{calls, collectives};

#[derive(Default)]
pub struct Partitions {
    pub count: i32,
    /// No drain can finish the transfer until the program has made these ready.
    pub unready: i32,
}

impl Mpi {
    pub fn partitions(&mut self, object: Handle) -> Option<&mut Partitions> {
        self.team(object).map(|team| &mut team.partitions)
    }
}

/// The ends match in the order in which they are made, and a restart makes them in the order of their teams.
pub fn partitioned(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, comm, peer, sends) =
        (&mut enter(), function.subject(args).1, args[4].int(), function.name.contains("send"));
    let object = collectives::standing(mpi, function, args)?;
    let far = mpi.shape(comm).and_then(|shape| shape.peers().get(peer as usize).copied());
    let ends = if sends { [Some(mpi.rank), far] } else { [far, Some(mpi.rank)] };
    let key = digest((mpi.team(comm).map(|team| team.id), ends, args[5].int()));
    let mut team = Team::new(mpi.assembled_id(key, sends), 1 + usize::from(far.is_some()));
    team.partitions.count = if sends { args[1].int() } else { 0 };
    _ = mpi.object(object).map(|object| object.team = Some(team));
    SUCCESS
}

pub fn ready(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    calls::call_local(mpi, function, args)?;
    let count = match function.params[1] {
        Param::In(Kind::Request) => 1,
        Param::Int => args[1].int() - args[0].int() + 1,
        _ => args[0].int(),
    };
    let request =
        function.handle(args, function.last()).1.index().and_then(|index| mpi.requests.get(index)?.standing());
    _ = request.and_then(|object| mpi.partitions(object)).map(|partitions| partitions.unready -= count);
    SUCCESS
}

/// The guest knows nothing of a transfer that was complete before a restart.
pub fn arrived(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, index) = (&mut enter(), function.handle(args, 0).1.index());
    if index.filter(|index| mpi.requests.contains(*index)).is_none_or(|index| mpi.poll(index)) {
        args[2].write(1i32);
        return SUCCESS;
    }
    calls::call_local(mpi, function, args)
}
