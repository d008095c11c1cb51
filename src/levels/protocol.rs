//! What depots, their ranks and the first supervisor tell each other.

use super::directions::{Circle, Directions};
use super::peers::Address;
use crate::job::{Retention, Shard, StepId};
use crate::ranks::protocol::{Failure, Plan};
use ckpt_storage::Part;
use minicbor::{Decode, Encode};
use std::collections::BTreeSet;

/// From a rank to its depot.
#[derive(Encode, Decode)]
pub enum Call {
    /// The answer is where the rank's part is, if it is to be restored.
    #[n(0)]
    Attend(#[n(0)] u32),
    /// The answer is a byte with descriptors, and then an invitation or a failure.
    #[n(1)]
    Write(#[n(0)] Plan),
    /// For the checkpoint with this nonce: the part, or why it could not be written. The answer is a failure, or none.
    #[n(2)]
    HandIn(#[n(0)] u64, #[n(1)] Result<Part, String>),
    /// The answer comes when the node has nothing left to drain, or at once if other ranks are still there.
    #[n(3)]
    Leave,
}

/// From the first supervisor to a depot.
#[derive(Encode, Decode)]
pub enum Down {
    #[n(0)]
    Welcome(#[n(0)] u32, #[n(1)] Option<Directions>),
    /// Tasks run side by side, and each is answered with its number.
    #[n(1)]
    Task(#[n(0)] u64, #[n(1)] Task),
    /// The checkpoint with this nonce is off.
    #[n(2)]
    Abandon(#[n(0)] u64),
    #[n(3)]
    CallOffDrain,
    /// With whether its step's local stores are of no more use, and whether the same goes for the top store there.
    #[n(4)]
    Dismiss(#[n(0)] (bool, bool)),
}

#[derive(Encode, Decode)]
pub enum Task {
    #[n(0)]
    Commit(#[n(0)] u64),
    #[n(1)]
    Mirror(#[n(0)] Directions),
    #[n(2)]
    KeepParity(#[n(0)] Circle),
    /// With whether to heal a local copy too.
    #[n(3)]
    Drain(#[n(0)] Directions, #[n(1)] bool),
    /// With whether the top store on its node is its to tend.
    #[n(4)]
    SweepLocal(#[n(0)] Retention, #[n(1)] bool),
    #[n(5)]
    SweepShared(#[n(0)] Retention),
}

#[derive(Encode, Decode)]
pub enum Done {
    #[n(0)]
    Nothing,
    /// With the bytes added.
    #[n(1)]
    Committed(#[n(0)] Shard, #[n(1)] u64),
    #[n(2)]
    Freed(#[n(0)] u64),
}

pub type Outcome = Result<Done, Failure>;

/// From a depot to the first supervisor.
#[derive(Encode, Decode)]
pub enum Up {
    /// The first message. With a local level: where the node's stores are served, and their names.
    #[n(0)]
    Hello(#[n(0)] StepId, #[n(1)] String, #[n(2)] Option<(Address, BTreeSet<String>)>),
    #[n(1)]
    Attends(#[n(0)] u32),
    #[n(2)]
    Done(#[n(0)] u64, #[n(1)] Outcome),
    /// It is at work on a task.
    #[n(3)]
    Alive,
    #[n(4)]
    Say(#[n(0)] String),
    /// Its ranks have gone; with whether the last of them ended well.
    #[n(5)]
    Idle(#[n(0)] bool),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Ledger;
    use ckpt_storage::{Access, CheckpointId, Store};

    #[test]
    fn the_messages_of_depots_survive_any_bytes() {
        let (dir, id, text) = (ckpt_fuzz::scratch(), CheckpointId(1), || String::from("text"));
        let batch = Store::at(dir.path(), "", &Access::default()).begin(id).unwrap();
        let part = batch.writer(std::time::Duration::MAX).unwrap().finish(0, b"body").unwrap();
        let calls = [Call::Attend(1), Call::Write(crate::ranks::protocol::tests::plan()), Call::HandIn(1, Ok(part))];
        ckpt_fuzz::decode("call to a depot", 4000, &calls);

        let address = Address { hosts: vec![text()], port: 1, secret: [7; 32] };
        let trail = (text(), super::super::directions::label(id, 1, "top"), [&address]);
        let directions = || minicbor::decode(&minicbor::to_vec((&trail, ([&trail], [&trail], 0))).unwrap()).unwrap();
        let retention = Retention::shared(&Ledger { entries: Default::default(), next: id }, [1].into());
        let tasks = [Task::Commit(1), Task::Drain(directions(), true), Task::SweepLocal(retention, true)];
        let downs = tasks.into_iter().map(|task| Down::Task(1, task)).chain([Down::Welcome(1, Some(directions()))]);
        ckpt_fuzz::decode("order to a depot", 4000, &downs.collect::<Vec<_>>());

        let shard = Shard { step: 1, ranks: vec![0, 1], host: text(), is_local: true, name: text() };
        let ups = [
            Up::Hello(1, text(), Some((address.clone(), [text()].into()))),
            Up::Done(1, Ok(Done::Committed(shard, 2))),
            Up::Done(1, Err(Failure::plain(text()))),
        ];
        ckpt_fuzz::decode("report from a depot", 4000, &ups);
    }
}
