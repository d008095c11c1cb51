//! The control tree, after `hub.rs`: a hub for each rank with the rank's shim below it, and one leader a node.

use crate::clock::{Clock, Event, Time};
use crate::program::RankId;
use ckpt_mpi_coord::{Instruction, Merge, Relay, Tally, parent_of};
use std::rc::Rc;

#[derive(Default)]
pub struct Report {
    pub ranks: usize,
    pub tally: Tally,
    /// The longest chain of messages that has led to it.
    pub hops: u64,
}

impl Merge for Report {
    fn merge(&mut self, other: Self) {
        (self.ranks, self.hops) = (self.ranks + other.ranks, self.hops.max(other.hops));
        self.tally.merge(other.tally);
    }
}

pub enum Content {
    /// A wave, its instruction, and the hops so far.
    Order(u64, Rc<Instruction>, u64),
    Report(u64, Report),
    /// The link has ended.
    Gone,
}

pub struct Packet {
    from: usize,
    to: usize,
    content: Content,
}

/// What a packet has brought to an end of the tree.
pub enum Delivery {
    ToShim(RankId, u64, Rc<Instruction>, u64),
    ToRoot(u64, Report),
}

#[derive(Default)]
struct Place {
    parent: usize,
    children: Vec<usize>,
    relay: Relay<Report>,
    /// When the latest packets arrive on the link to the parent, downwards and upwards.
    arrivals: [Time; 2],
    handled: u64,
    is_lost: bool,
}

/// The hubs have the numbers of their ranks. The shims follow, and the root is last.
pub struct Tree {
    ranks: usize,
    places: Vec<Place>,
}

impl Tree {
    pub fn new(ranks: usize, per_node: usize) -> Self {
        let mut places: Vec<Place> = (0..=2 * ranks).map(|_| Place::default()).collect();
        for child in 0..2 * ranks {
            let parent = match (child.checked_sub(ranks), child % per_node) {
                (Some(hub), _) => hub,
                (None, 0) => parent_of(child / per_node).map_or(2 * ranks, |node| node * per_node),
                (None, offset) => child - offset,
            };
            places[child].parent = parent;
            places[parent].children.push(child);
        }
        Self { ranks, places }
    }

    fn root(&self) -> usize {
        2 * self.ranks
    }

    /// The most messages that one rank's hub has sent and received.
    pub fn busiest(&self) -> u64 {
        self.places[..self.ranks].iter().map(|place| place.handled).max().unwrap()
    }

    fn send(&mut self, clock: &mut Clock, from: usize, to: usize, content: Content) {
        let (link, direction) = if matches!(content, Content::Order(..)) { (to, 0) } else { (from, 1) };
        self.places[from].handled += 1;
        let latest = &mut self.places[link].arrivals[direction];
        *latest = clock.arrival().max(*latest);
        clock.at(*latest, Event::Control(Box::new(Packet { from, to, content })));
    }

    /// Nothing passes between a hub or shim and its parent until then, in one direction.
    pub fn stall(&mut self, link: usize, direction: usize, until: Time) {
        let latest = &mut self.places[link].arrivals[direction];
        *latest = until.max(*latest);
    }

    pub fn lose(&mut self, clock: &mut Clock, rank: RankId) {
        self.places[rank].is_lost = true;
        self.send(clock, rank, self.places[rank].parent, Content::Gone);
    }

    pub fn order(&mut self, clock: &mut Clock, wave: u64, instruction: Instruction) -> Option<Delivery> {
        self.pass_down(clock, self.root(), wave, Rc::new(instruction), 0)
    }

    pub fn answer(&mut self, clock: &mut Clock, rank: RankId, wave: u64, tally: Tally, hops: u64) {
        self.pass_up(clock, self.ranks + rank, Some((wave, Report { ranks: 0, tally, hops })));
    }

    fn pass_down(
        &mut self,
        clock: &mut Clock,
        at: usize,
        wave: u64,
        order: Rc<Instruction>,
        hops: u64,
    ) -> Option<Delivery> {
        let children = self.places[at].children.clone();
        children.iter().for_each(|child| self.send(clock, at, *child, Content::Order(wave, order.clone(), hops + 1)));
        order.is_answered().then_some(())?;
        let own = Report { ranks: usize::from(at != self.root()), ..Report::default() };
        let whole = self.places[at].relay.begin(wave, children.into_iter().map(|child| child as u64), own);
        self.pass_up(clock, at, whole)
    }

    fn pass_up(&mut self, clock: &mut Clock, at: usize, whole: Option<(u64, Report)>) -> Option<Delivery> {
        let (wave, report) = whole?;
        if at == self.root() {
            return Some(Delivery::ToRoot(wave, report));
        }
        self.send(clock, at, self.places[at].parent, Content::Report(wave, Report { hops: report.hops + 1, ..report }));
        None
    }

    pub fn receive(&mut self, clock: &mut Clock, Packet { from, to, content }: Packet) -> Option<Delivery> {
        let (is_shim, place) = ((self.ranks..self.root()).contains(&to), &mut self.places[to]);
        place.handled += 1;
        let whole = match content {
            _ if place.is_lost => None,
            Content::Order(wave, order, hops) if is_shim => {
                return Some(Delivery::ToShim(to - self.ranks, wave, order, hops));
            }
            Content::Order(wave, order, hops) => return self.pass_down(clock, to, wave, order, hops),
            Content::Report(wave, report) => place.relay.report(from as u64, wave, report),
            Content::Gone => {
                place.children.retain(|child| *child != from);
                place.relay.leave(from as u64, Report::default())
            }
        };
        self.pass_up(clock, to, whole)
    }
}
