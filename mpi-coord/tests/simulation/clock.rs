//! Simulated time, in microseconds, and the seeded source of every delay.

use crate::tree::Packet;
use crate::{library::Message, program::RankId};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use std::collections::BTreeMap;

pub type Time = u64;

pub const MILLISECOND: Time = 1000;
pub const SECOND: Time = 1000 * MILLISECOND;

pub enum Event {
    /// A rank's computation is over.
    Computed(RankId),
    Arrived(RankId, Message),
    /// The library has completed the request with this handle, with this result.
    Completed(RankId, u64, u64),
    Control(Box<Packet>),
}

pub struct Clock {
    pub now: Time,
    pub random: SmallRng,
    agenda: BTreeMap<Time, Vec<Event>>,
    due: std::vec::IntoIter<Event>,
}

impl Clock {
    pub fn new(seed: u64) -> Self {
        Self { now: 0, random: SmallRng::seed_from_u64(seed), agenda: BTreeMap::new(), due: Vec::new().into_iter() }
    }

    /// When something that is sent now arrives: mostly soon, and now and then a hundred times later.
    pub fn arrival(&mut self) -> Time {
        let longest = 2 << self.random.random_range(0..8);
        self.now + self.random.random_range(1..=longest)
    }

    /// Events of one time keep their order.
    pub fn at(&mut self, time: Time, event: Event) {
        self.agenda.entry(time).or_default().push(event);
    }

    pub fn soon(&mut self, event: Event) {
        let time = self.arrival();
        self.at(time, event);
    }

    pub fn next_until(&mut self, deadline: Time) -> Option<Event> {
        if self.due.len() == 0 {
            let (time, events) = self.agenda.first_entry().filter(|first| *first.key() <= deadline)?.remove_entry();
            (self.now, self.due) = (time, events.into_iter());
        }
        self.due.next()
    }

    pub fn pending(&self) -> impl Iterator<Item = &Event> {
        self.due.as_slice().iter().chain(self.agenda.values().flatten())
    }

    /// A restart keeps nothing of the library or the network.
    pub fn keep_only_computations(&mut self) {
        let is_kept = |event: &Event| matches!(event, Event::Computed(_));
        self.due = self.due.by_ref().filter(is_kept).collect::<Vec<_>>().into_iter();
        self.agenda.values_mut().for_each(|events| events.retain(is_kept));
        self.agenda.retain(|_, events| !events.is_empty());
    }
}
