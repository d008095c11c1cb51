//! The MPI library and its network. A restart begins with a new one, so whatever a cut leaves in it is lost.

use crate::clock::{Clock, Event, Time};
use crate::program::{RankId, Role};
use ckpt_mpi_coord::TeamId;
use std::collections::HashMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tag {
    Data,
    /// Announces the synchronous send with this handle. The value is how many sends have followed it.
    Notice(u64),
    Acknowledgement(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub from: RankId,
    pub tag: Tag,
    pub value: u64,
    /// The synchronous send that completes when this is taken.
    pub completes: Option<u64>,
}

#[derive(Clone, Default)]
struct Endpoint {
    unmatched: Vec<Message>,
    posted: Vec<(RankId, Tag, u64)>,
    /// Handles and results.
    complete: Vec<(u64, u64)>,
    /// When the latest data for each rank arrives.
    arrivals: Vec<(RankId, Time)>,
    /// Collective calls are matched by nothing but their order.
    calls: Vec<(TeamId, u64)>,
}

#[derive(Default)]
struct Call {
    arrived: usize,
    sum: u64,
    source: Option<u64>,
    peers: Vec<(RankId, u64)>,
    listeners: Vec<(RankId, u64)>,
}

pub struct Library {
    endpoints: Vec<Endpoint>,
    calls: HashMap<(TeamId, u64), Call>,
}

/// A rank has few peers and teams, so lists serve as maps.
pub fn counter<K: PartialEq>(list: &mut Vec<(K, u64)>, key: K) -> &mut u64 {
    let place = list.iter().position(|(other, _)| *other == key).unwrap_or(list.len());
    list.extend((place == list.len()).then_some((key, 0)));
    &mut list[place].1
}

pub fn take_first<T>(list: &mut Vec<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    list.iter().position(wanted).map(|place| list.remove(place))
}

fn taken(clock: &mut Clock, message: Message) -> Message {
    if let Some(handle) = message.completes {
        clock.soon(Event::Completed(message.from, handle, 0));
    }
    message
}

impl Library {
    pub fn new(ranks: usize) -> Self {
        Self { endpoints: vec![Endpoint::default(); ranks], calls: HashMap::new() }
    }

    /// Data keep their order. The shim's own messages have another communicator, and may overtake them.
    pub fn send(&mut self, clock: &mut Clock, to: RankId, message: Message) {
        let mut time = clock.arrival();
        if message.tag == Tag::Data {
            let latest = counter(&mut self.endpoints[message.from].arrivals, to);
            time = time.max(*latest);
            *latest = time;
        }
        clock.at(time, Event::Arrived(to, message));
    }

    pub fn arrive(&mut self, clock: &mut Clock, rank: RankId, message: Message) {
        let own = &mut self.endpoints[rank];
        match take_first(&mut own.posted, |(from, tag, _)| (*from, *tag) == (message.from, message.tag)) {
            Some((.., handle)) => own.complete.push((handle, taken(clock, message).value)),
            None => own.unmatched.push(message),
        }
    }

    pub fn receive(&mut self, clock: &mut Clock, rank: RankId, (from, tag): (RankId, Tag), handle: u64) {
        let own = &mut self.endpoints[rank];
        match take_first(&mut own.unmatched, |message| (message.from, message.tag) == (from, tag)) {
            Some(message) => own.complete.push((handle, taken(clock, message).value)),
            None => own.posted.push((from, tag, handle)),
        }
    }

    pub fn take_unmatched(&mut self, clock: &mut Clock, rank: RankId) -> Vec<Message> {
        self.endpoints[rank].unmatched.drain(..).map(|message| taken(clock, message)).collect()
    }

    pub fn complete(&mut self, rank: RankId, handle: u64, result: u64) {
        self.endpoints[rank].complete.push((handle, result));
    }

    pub fn is_complete(&self, rank: RankId, handle: u64) -> bool {
        self.endpoints[rank].complete.iter().any(|(other, _)| *other == handle)
    }

    pub fn test(&mut self, rank: RankId, handle: u64) -> Option<u64> {
        take_first(&mut self.endpoints[rank].complete, |(other, _)| *other == handle).map(|(_, result)| result)
    }

    /// `member` is a rank and the handle by which it hears of the result.
    pub fn enter(&mut self, clock: &mut Clock, team: (TeamId, usize), member: (RankId, u64), role: Role, value: u64) {
        let ((team, size), count) = (team, counter(&mut self.endpoints[member.0].calls, team.0));
        *count += 1;
        let call = self.calls.entry((team, *count)).or_default();
        (call.arrived, call.sum) = (call.arrived + 1, call.sum.wrapping_add(value));
        let mut release = |(rank, handle), result| clock.soon(Event::Completed(rank, handle, result));
        match role {
            Role::Peer => call.peers.push(member),
            Role::Listener => call.listeners.push(member),
            Role::Source => {
                call.source = Some(value);
                release(member, 0);
            }
        }
        if let Some(source) = call.source {
            call.listeners.drain(..).for_each(|member| release(member, source));
        }
        if call.arrived == size {
            call.peers.iter().for_each(|member| release(*member, call.sum));
            self.calls.remove(&(team, *count));
        }
    }

    pub fn holds_messages(&self, clock: &Clock) -> bool {
        self.endpoints.iter().any(|endpoint| !endpoint.unmatched.is_empty())
            || clock.pending().any(|event| matches!(event, Event::Arrived(..)))
    }
}
