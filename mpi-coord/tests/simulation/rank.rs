//! A rank: its program, and what the shim does in `collectives.rs`, `settle.rs`, `mail.rs` and `helper.rs`.

use crate::clock::{Clock, Event};
use crate::library::{Library, Message, Tag, counter, take_first};
use crate::program::{Program, RankId, Role, Step};
use ckpt_mpi_coord::{Instruction, Pace, Progress, Standing, Tally, TeamId};
use rand::Rng;

/// All that lies outside one rank.
pub struct World<'a> {
    pub program: &'a Program,
    pub laps: usize,
    pub clock: Clock,
    pub library: Library,
    /// How many receives each rank's program has posted for each sender. No shim sees this.
    pub receives: Vec<Vec<(RankId, u64)>>,
}

pub struct Membership {
    pub team: usize,
    pub id: TeamId,
    progress: Progress,
    /// The calls that the program has gone past, counted apart from the code under test.
    pub passed: u64,
}

#[derive(Clone, Copy)]
enum Work {
    Receive(RankId, Tag),
    Send,
    Synchronous,
    Collective,
}

struct Request {
    /// The place of its step.
    place: usize,
    handle: u64,
    work: Work,
    /// For a synchronous send: its receiver, and its number among the sends to that.
    stream: Option<(RankId, u64)>,
    /// Once the shim knows it.
    result: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Doing {
    #[default]
    Nothing,
    Computing,
    Dwelling,
    Collective {
        team: usize,
        handle: u64,
        can_repeat: bool,
    },
}

#[derive(Default)]
pub struct Rank {
    id: RankId,
    /// How many steps it has taken.
    position: usize,
    /// Depends on everything that the program has been given, and on the order of that.
    pub result: u64,
    doing: Doing,
    epochs: u32,
    pub teams: Vec<Membership>,
    requests: Vec<Request>,
    handles: u64,
    streams: Vec<(RankId, u64)>,
    sent: u64,
    received: u64,
    /// What drains have taken in, and the acknowledgement that each is waiting to send.
    letters: Vec<(Message, Option<u64>)>,
    owed: Vec<(RankId, u64)>,
    pace: Option<Pace>,
    is_closed: bool,
}

impl Rank {
    pub fn new(id: RankId) -> Self {
        Self { id, result: id as u64, ..Self::default() }
    }

    /// Each lap's team has an id of its own.
    pub fn join(&mut self, team: usize, lap: usize) {
        self.teams.push(Membership { team, id: (lap << 32 | team) as u64, progress: Progress::default(), passed: 0 });
    }

    pub fn has_finished(&self, world: &World) -> bool {
        self.position / world.program.steps[self.id].len() == world.laps
    }

    pub fn computed(&mut self) {
        self.doing = Doing::Nothing;
    }

    /// Runs the program until it has to wait.
    pub fn advance(&mut self, world: &mut World) {
        let steps = &world.program.steps[self.id];
        while !matches!(self.doing, Doing::Computing | Doing::Dwelling) && !self.has_finished(world) {
            let place = self.position % steps.len();
            let is_barred = self.is_closed && !matches!(steps[place], Step::Compute(_));
            if is_barred || self.take(world, steps[place], place).is_none() {
                return;
            }
            self.position += 1;
        }
    }

    /// Nothing if the step has to wait.
    fn take(&mut self, world: &mut World, step: Step, place: usize) -> Option<()> {
        match step {
            Step::Compute(time) | Step::Dwell(time) => {
                self.doing = if matches!(step, Step::Compute(_)) { Doing::Computing } else { Doing::Dwelling };
                let end = world.clock.now + world.clock.random.random_range(time / 2..=time);
                world.clock.at(end, Event::Computed(self.id));
            }
            Step::Collective { team, role, can_repeat } => {
                if self.doing == Doing::Nothing {
                    let handle = self.enter(world, team, role, can_repeat)?;
                    self.doing = Doing::Collective { team, handle, can_repeat };
                }
                let Doing::Collective { handle, .. } = self.doing else { unreachable!() };
                self.absorb(world.library.test(self.id, handle)?);
                self.doing = Doing::Nothing;
                self.leave(team);
            }
            Step::Start(team) => {
                let handle = self.enter(world, team, Role::Peer, false)?;
                self.requests.push(Request { place, handle, work: Work::Collective, stream: None, result: None });
                self.leave(team);
            }
            Step::Join(team) => self.join(team, self.position / world.program.steps[self.id].len()),
            Step::Free(team) => {
                let id = take_first(&mut self.teams, |own| own.team == team).unwrap().id;
                _ = self.pace.as_mut().map(|pace| pace.reached(id, u64::MAX));
            }
            Step::Send { to, is_synchronous } => {
                let handle = self.new_handle();
                self.send(world, to, Tag::Data, self.result, is_synchronous.then_some(handle));
                let sends = counter(&mut self.streams, to);
                *sends += 1;
                let (work, stream, result) = match is_synchronous {
                    true => (Work::Synchronous, Some((to, *sends)), None),
                    false => (Work::Send, None, Some(0)),
                };
                self.requests.push(Request { place, handle, work, stream, result });
            }
            Step::Receive(from) => {
                *counter(&mut world.receives[self.id], from) += 1;
                let (handle, result) = self.post(world, from, Tag::Data);
                let work = Work::Receive(from, Tag::Data);
                self.requests.push(Request { place, handle, work, stream: None, result });
            }
            Step::Wait(place) => {
                let index = self.requests.iter().position(|request| request.place == place).unwrap();
                let result = self.poll(world, index)?;
                if let Some((to, number)) = self.requests.remove(index).stream {
                    let receives = *counter(&mut world.receives[to], self.id);
                    assert!(receives >= number, "a synchronous send has completed before its receive was posted");
                }
                self.absorb(result);
            }
            Step::OpenEpoch => self.epochs += 1,
            Step::CloseEpoch => self.epochs -= 1,
        }
        Some(())
    }

    fn absorb(&mut self, value: u64) {
        self.result = (self.result.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
    }

    fn new_handle(&mut self) -> u64 {
        self.handles += 1;
        self.handles
    }

    fn membership(&mut self, team: usize) -> &mut Membership {
        self.teams.iter_mut().find(|own| own.team == team).unwrap()
    }

    fn enter(&mut self, world: &mut World, team: usize, role: Role, can_repeat: bool) -> Option<u64> {
        let has_obstacle = self.has_obstacle();
        self.pace.as_mut().is_none_or(|pace| pace.may_enter(has_obstacle)).then_some(())?;
        let (handle, own) = (self.new_handle(), self.membership(team));
        own.progress.enter(can_repeat);
        let team = (own.id, world.program.teams[team].len());
        world.library.enter(&mut world.clock, team, (self.id, handle), role, self.result);
        Some(handle)
    }

    fn leave(&mut self, team: usize) {
        let own = self.membership(team);
        own.progress.leave();
        own.passed += 1;
        let (id, done) = (own.id, own.progress.done);
        _ = self.pace.as_mut().map(|pace| pace.reached(id, done));
    }

    fn send(&mut self, world: &mut World, to: RankId, tag: Tag, value: u64, completes: Option<u64>) {
        self.sent += 1;
        world.library.send(&mut world.clock, to, Message { from: self.id, tag, value, completes });
    }

    /// Gives the receive's handle, and its result if a letter has matched it.
    fn post(&mut self, world: &mut World, from: RankId, tag: Tag) -> (u64, Option<u64>) {
        let handle = self.new_handle();
        let Some((letter, owes)) =
            take_first(&mut self.letters, |(letter, _)| (letter.from, letter.tag) == (from, tag))
        else {
            world.library.receive(&mut world.clock, self.id, (from, tag), handle);
            return (handle, None);
        };
        self.owed.extend(owes.map(|answer| (from, answer)));
        self.acknowledge(world);
        (handle, Some(letter.value))
    }

    fn poll(&mut self, world: &mut World, index: usize) -> Option<u64> {
        let request = &mut self.requests[index];
        if request.result.is_none() {
            request.result = Some(world.library.test(self.id, request.handle)?);
            self.received += u64::from(matches!(request.work, Work::Receive(..)));
        }
        request.result
    }

    fn acknowledge(&mut self, world: &mut World) {
        for (to, answer) in std::mem::take(&mut self.owed) {
            self.send(world, to, Tag::Acknowledgement(answer), 0, None);
        }
    }

    fn running(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(|request| request.result.is_none())
    }

    pub fn has_obstacle(&self) -> bool {
        self.epochs > 0 || matches!(self.doing, Doing::Dwelling | Doing::Collective { can_repeat: false, .. })
    }

    /// Whether a restart would lose the result of a request.
    pub fn has_result_in(&self, library: &Library) -> bool {
        self.running().any(|request| match request.work {
            Work::Receive(..) => library.is_complete(self.id, request.handle),
            _ => true,
        })
    }

    fn is_occupied(&self, world: &World) -> bool {
        !world.program.is_concurrent
            && matches!(self.doing, Doing::Collective { handle, .. } if !world.library.is_complete(self.id, handle))
    }

    fn tally(&self, world: &World) -> Tally {
        let count = |wanted: fn(Work) -> bool| self.running().filter(|request| wanted(request.work)).count() as u64;
        let mut tally = Tally {
            sent: self.sent,
            received: self.received,
            unfinished: count(|work| matches!(work, Work::Collective)),
            synchronous: count(|work| matches!(work, Work::Synchronous)),
            occupied: self.is_occupied(world).into(),
            obstacle: self.has_obstacle().then(|| format!("rank {} has an obstacle", self.id)),
            ..Tally::default()
        };
        for own in &self.teams {
            let size = world.program.teams[own.team].len();
            tally.add_team(own.id, Standing::of(&own.progress, size as u32, self.id as u32));
        }
        tally
    }

    fn test_all(&mut self, world: &mut World) {
        (0..self.requests.len()).for_each(|index| _ = self.poll(world, index));
    }

    fn drain(&mut self, world: &mut World) {
        for index in 0..self.requests.len() {
            if let Request { work: Work::Synchronous, result: None, stream: Some((to, number)), handle, .. } =
                self.requests[index]
            {
                let (answer, later) = (Tag::Acknowledgement(handle), *counter(&mut self.streams, to) - number);
                (self.requests[index].handle, self.requests[index].result) = self.post(world, to, answer);
                self.requests[index].work = Work::Receive(to, answer);
                self.send(world, to, Tag::Notice(handle), later, None);
            }
        }
        self.test_all(world);
        let messages = world.library.take_unmatched(&mut world.clock, self.id);
        self.received += messages.len() as u64;
        self.letters.extend(messages.into_iter().map(|message| (message, None)));
    }

    fn read_notices(&mut self) {
        while let Some((notice, _)) = take_first(&mut self.letters, |(letter, _)| matches!(letter.tag, Tag::Notice(_)))
        {
            let Tag::Notice(answer) = notice.tag else { unreachable!() };
            let letters = self.letters.iter_mut().rev();
            let mut stream = letters.filter(|(letter, _)| (letter.from, letter.tag) == (notice.from, Tag::Data));
            match stream.nth(notice.value as usize) {
                Some((_, owes)) => *owes = Some(answer),
                None => self.owed.push((notice.from, answer)),
            }
        }
    }

    /// Gives the report, if the instruction has one.
    pub fn follow(&mut self, world: &mut World, instruction: &Instruction) -> Option<Tally> {
        self.is_closed = instruction.is_answered();
        if self.doing == Doing::Dwelling && *instruction != Instruction::Resume {
            let obstacle = Some("a rank is in an MPI call that has yet to return".into());
            return self.is_closed.then(|| Tally { obstacle, ..Tally::default() });
        }
        let is_free = !self.is_occupied(world);
        self.pace = None;
        match instruction {
            Instruction::Hold if is_free => self.test_all(world),
            Instruction::Drain if is_free => self.drain(world),
            Instruction::Still => self.read_notices(),
            Instruction::Run(targets, is_lenient) => {
                self.pace = Some(Pace::new(targets, *is_lenient, self.teams.iter().map(|own| (own.id, own.progress))));
            }
            Instruction::Resume if is_free => self.acknowledge(world),
            _ => {}
        }
        self.is_closed.then(|| self.tally(world))
    }

    /// The world has a new library.
    pub fn restart(&mut self, world: &mut World) {
        if let Doing::Collective { team, .. } = self.doing {
            self.membership(team).progress.take_back();
            self.doing = Doing::Nothing;
        }
        for request in self.requests.iter_mut().filter(|request| request.result.is_none()) {
            match request.work {
                Work::Receive(from, tag) => {
                    world.library.receive(&mut world.clock, self.id, (from, tag), request.handle)
                }
                _ => request.result = Some(0),
            }
        }
        self.acknowledge(world);
        self.is_closed = false;
    }
}
