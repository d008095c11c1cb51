//! Requests. Each knows enough to be posted again after a restart, or is completed by a drain before it.

use crate::dialect::{Field, Handle, Kind, Status, dialect};
use crate::gate::{self, Gate};
use crate::general::General;
use crate::guest;
use crate::mail::Letter;
use crate::real::real;
use crate::state::Mpi;
use crate::table::MAX_NAMED;
use crate::words::{Word, words};
use smallvec::SmallVec;

#[derive(Clone, Copy)]
pub struct Transfer {
    pub buffer: Word,
    pub count: i64,
    pub datatype: Handle,
    pub peer: i32,
    pub tag: i32,
    pub comm: Handle,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Standard,
    Buffered,
    Synchronous,
}

/// The handles that a transfer or a brief collective is given. The communicator is the first.
pub type Named = [Handle; MAX_NAMED];

pub enum Work {
    Send(Transfer, Mode),
    Receive(Transfer),
    /// A [brief](crate::table::Function::is_brief) collective call.
    Collective(Named),
    Other(Box<Other>),
    /// A persistent request of the guest's, as an object, and its communicator.
    Standing(Handle, Handle),
    /// A send and a receive on this communicator.
    Exchange(Handle),
    General(Box<General>),
    /// A message on this communicator that a probe has matched. It is the guest's until a drain takes it.
    Matched(Handle, Option<Box<Letter>>),
}

impl Work {
    /// What a transfer or a brief collective needs until it is complete.
    #[inline(always)]
    fn named(&self) -> Option<Named> {
        match *self {
            Self::Send(transfer, _) | Self::Receive(transfer) => Some([transfer.comm, transfer.datatype, Handle(0)]),
            Self::Collective(named) => Some(named),
            _ => None,
        }
    }
}

/// Something that the library finishes with no more help from any program.
pub struct Other {
    pub subject: Handle,
    pub held: SmallVec<[Handle; 4]>,
    /// Arrays that the guest reads until then.
    #[expect(dead_code, reason = "they are only kept")]
    pub lent: Vec<Vec<u64>>,
    /// The communicator that it makes.
    pub makes: Option<Handle>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Idle,
    /// The guest has it.
    Running,
    /// The guest has completed it, and that has yet to be counted.
    Arrived,
    /// It is complete when its parts are, or when the program says so.
    Waiting,
    Done,
}

/// How often a request is tested in one visit to the guest.
#[derive(Clone, Copy, PartialEq)]
pub enum Tests {
    None,
    One,
    /// Until it is complete, or another thread wants the gate.
    Many,
}

impl Tests {
    /// Gives the error code of a request that is complete.
    #[inline(always)]
    pub fn run(self, test: Word, real: &mut Handle, status: &mut Status) -> Option<i32> {
        let mut is_complete = 0;
        if self == Self::None {
            return None;
        }
        loop {
            let error = test.call(&words![&mut *real, &mut is_complete, &mut *status]).int();
            if is_complete != 0 || error != 0 {
                return Some(error);
            }
            if self == Self::One || gate::is_wanted() {
                return None;
            }
        }
    }
}

/// Room for testing many requests at once, which is kept because programs do so in a loop.
#[derive(Default)]
pub struct Batch {
    running: Vec<usize>,
    reals: Vec<Handle>,
    places: Vec<i32>,
    statuses: Vec<Status>,
}

pub struct Request {
    pub work: Work,
    pub phase: Phase,
    pub real: Handle,
    pub status: Status,
    pub error: i32,
    /// For a receive, its place in the order of posting. For a synchronous send, its place in its stream.
    pub serial: u64,
    pub is_persistent: bool,
    /// Whether it holds the objects that its work names.
    holds: bool,
    pub is_cancelled: bool,
    /// The last one gives the status.
    pub parts: [Option<u32>; 2],
    /// What a send reads, if not the program's memory.
    pub copy: Option<Box<[u8]>>,
}

impl Request {
    #[inline(always)]
    pub fn new(work: Work) -> Self {
        let (phase, real, status) = (Phase::Idle, Handle(0), Status::default());
        let (is_persistent, holds, is_cancelled, parts, copy) = (false, false, false, [None; 2], None);
        Self { work, phase, real, status, error: 0, serial: 0, is_persistent, holds, is_cancelled, parts, copy }
    }

    pub fn persistent(work: Work) -> Self {
        Self { is_persistent: true, ..Self::new(work) }
    }

    pub fn standing(&self) -> Option<Handle> {
        if let Work::Standing(object, _) = self.work { Some(object) } else { None }
    }

    /// What its errors are raised on.
    pub fn subject(&self) -> Option<Handle> {
        match &self.work {
            Work::Send(Transfer { comm, .. }, _) | Work::Receive(Transfer { comm, .. }) => Some(*comm),
            Work::Standing(_, comm) | Work::Exchange(comm) | Work::Matched(comm, _) => Some(*comm),
            Work::Collective([comm, ..]) => Some(*comm),
            Work::Other(other) => Some(other.subject),
            Work::General(_) => None,
        }
    }

    /// Asks the guest whether it is complete, from [inside](guest::inside). If so, its phase is [`Phase::Arrived`].
    #[inline(always)]
    pub fn test(&mut self, test: Word, tests: Tests) -> bool {
        let error = tests.run(test, &mut self.real, &mut self.status);
        _ = error.map(|error| (self.phase, self.error) = (Phase::Arrived, error));
        error.is_some()
    }

    /// Whether it is a running send, receive or collective whose completion only needs to be counted.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        matches!(self.work, Work::Send(_, Mode::Standard) | Work::Receive(_) | Work::Collective(_))
            && self.holds
            && self.phase == Phase::Running
            && !self.is_cancelled
            && self.copy.is_none()
    }

    #[inline(always)]
    pub fn finish(&mut self, status: Status, error: i32) {
        (self.phase, self.status, self.error) = (Phase::Done, status, error);
    }
}

impl Mpi {
    /// Keeps what a transfer names for as long as it may have to be posted.
    #[inline(always)]
    pub fn add_request(&mut self, mut request: Request) -> usize {
        if let Some(named) = request.work.named()
            && (request.phase != Phase::Done || request.is_persistent)
        {
            request.holds = true;
            named.into_iter().for_each(|handle| self.hold(handle));
        }
        self.requests.insert(request)
    }

    #[inline(always)]
    pub fn add_running(&mut self, work: Work, real: Handle) -> usize {
        self.add_request(Request { phase: Phase::Running, real, ..Request::new(work) })
    }

    #[inline(always)]
    fn release_named(&mut self, [first, second, third]: Named) {
        self.release(first);
        self.release(second);
        self.release(third);
    }

    #[inline(always)]
    fn let_go(&mut self, index: usize) {
        let request = &mut self.requests[index];
        if let Some(named) = request.work.named().filter(|_| request.holds) {
            request.holds = false;
            self.release_named(named);
        } else if let Work::Other(other) = &mut request.work {
            let (held, made) = (std::mem::take(&mut other.held), other.makes.take());
            _ = made.and_then(|comm| self.team(comm)).map(|team| team.is_pending = false);
            held.into_iter().for_each(|handle| self.release(handle));
        }
    }

    #[inline(always)]
    pub fn remove_request(&mut self, index: usize) {
        self.let_go(index);
        let standing = self.requests[index].standing();
        // Dropping it where it lies saves copying it out.
        (self.requests[index].work, self.requests[index].copy) = (Work::Exchange(Handle(0)), None);
        std::mem::forget(self.requests.remove(index));
        _ = standing.map(|object| self.disown(object));
    }

    /// The guest has completed a request, and left its status there.
    #[inline(always)]
    pub fn completed(&mut self, index: usize, error: i32) {
        let request = &mut self.requests[index];
        (request.phase, request.error) = (Phase::Done, error);
        let (is_persistent, mut was_cancelled) = (request.is_persistent, 0);
        match request.work {
            Work::Receive(transfer) => {
                if std::mem::take(&mut request.is_cancelled) {
                    real!(self, Test_cancelled, &self.requests[index].status, &mut was_cancelled);
                }
                _ = (was_cancelled == 0).then(|| self.count_receipt(transfer.comm));
            }
            Work::Send(transfer, Mode::Synchronous) => self.mail.matched(&transfer),
            _ => {}
        }
        crate::gate::count(crate::gate::DONE, 1);
        if !is_persistent {
            self.let_go(index);
        }
    }

    /// Says whether a request is complete, or was never started.
    #[inline(always)]
    pub fn poll(&mut self, index: usize) -> bool {
        let test = self.real.Test;
        let request = &mut self.requests[index];
        if request.phase == Phase::Running {
            guest::inside(
                #[inline(always)]
                || request.test(test, Tests::One),
            );
        }
        match (request.phase, request.error) {
            (Phase::Idle | Phase::Done, _) => true,
            (Phase::Running, _) => false,
            (Phase::Waiting, _) => self.poll_parts(index),
            (Phase::Arrived, error) => (self.completed(index, error), true).1,
        }
    }

    fn poll_parts(&mut self, index: usize) -> bool {
        let parts = self.requests[index].parts;
        let mut present = parts.into_iter().flatten().map(|part| part as usize);
        if parts == [None; 2] {
            self.poke();
            return false;
        }
        if !present.clone().all(|part| self.poll(part)) {
            return false;
        }
        let error = present.clone().map(|part| self.requests[part].error).find(|error| *error != 0).unwrap_or(0);
        let status = present.clone().next_back().map(|last| self.requests[last].status).unwrap_or_default();
        present.by_ref().for_each(|part| self.remove_request(part));
        self.requests[index].parts = [None; 2];
        self.requests[index].finish(status, error);
        if !self.requests[index].is_persistent {
            self.let_go(index);
        }
        true
    }

    /// Like [`poll`](Self::poll) for each, but the library works only once.
    #[inline(always)]
    pub fn poll_many(&mut self, indices: impl Iterator<Item = usize> + Clone) {
        let mut batch = self.batch.take().unwrap_or_default();
        batch.running.clear();
        let phase = |mpi: &Self, index| mpi.requests.get(index).map(|request: &Request| request.phase);
        // These come first, since they may complete and remove others.
        for index in indices.clone() {
            _ = phase(self, index) == Some(Phase::Waiting) && self.poll_parts(index);
        }
        batch.running.extend(indices.filter(|index| phase(self, *index) == Some(Phase::Running)));
        match batch.running[..] {
            [] => {}
            [index] => _ = self.poll(index),
            _ => self.test_some(&mut batch),
        }
        self.batch = Some(batch);
    }

    fn test_some(&mut self, batch: &mut Batch) {
        fn room<T>(array: &mut Vec<T>, count: usize) -> Word {
            array.reserve(count);
            array.spare_capacity_mut().into()
        }
        let (length, mut count) = (batch.running.len(), 0i32);
        let (reals, places) = (room(&mut batch.reals, length), room(&mut batch.places, length));
        let statuses = room(&mut batch.statuses, length);
        for (place, index) in batch.running.iter().enumerate() {
            dialect().write(Kind::Request, reals, place, self.requests[*index].real);
        }
        let code = real!(self, Testsome, length, reals, &mut count, places, statuses);
        for nth in 0..count.max(0) as usize {
            let index = batch.running[places.plus(4 * nth).read::<i32>() as usize];
            let status = dialect().status_at(statuses, nth).map(Status::read).unwrap_or_default();
            self.requests[index].status = status;
            self.completed(index, if code == 0 { 0 } else { status.get(Field::Error) });
        }
    }

    /// The request is removed when it is complete.
    pub fn abandon(&mut self, index: usize) {
        self.abandoned.push_back(index);
        // Looking at two for each that is added keeps the queue no longer than it need be.
        for _ in 0..2 {
            let Some(oldest) = self.abandoned.pop_front() else { break };
            if self.poll(oldest) { self.remove_request(oldest) } else { self.abandoned.push_back(oldest) }
        }
    }
}

impl Gate {
    /// The usual wait, for plain requests that all succeed while no other thread wants the gate. It gives each one's
    /// status to `reap`, with whether the request stays, or else says that [`wait_all`](Self::wait_all) is needed, before
    /// the gate is let go. It has loops rather than iterators, which the compiler would not inline.
    #[inline(always)]
    pub fn wait_plainly(
        &mut self,
        count: usize,
        index: impl Fn(usize) -> usize,
        mut reap: impl FnMut(usize, &Status, bool),
    ) -> bool {
        let (test, requests, mut has_send) = (self.real.Test, &mut self.requests, false);
        for place in 0..count {
            let Some(request) = requests.get(index(place)).filter(|request| request.is_plain()) else { return false };
            has_send |= matches!(request.work, Work::Send(..));
        }
        let have_arrived = guest::inside(
            #[inline(always)]
            || {
                // Sends are mostly complete first, and testing them then delays nothing.
                for round in usize::from(!has_send)..2 {
                    for place in 0..count {
                        let request = &mut requests[index(place)];
                        let is_due = matches!(request.work, Work::Send(..)) == (round == 0);
                        if is_due
                            && !(request.phase == Phase::Running
                                && request.test(test, Tests::Many)
                                && request.error == 0)
                        {
                            return false;
                        }
                    }
                }
                true
            },
        );
        if !have_arrived {
            return false;
        }
        for place in 0..count {
            let index = index(place);
            let request = &mut self.requests[index];
            let (Some(named), stays) = (request.work.named(), request.is_persistent) else { continue };
            reap(place, &request.status, stays);
            request.phase = Phase::Idle;
            match request.work {
                Work::Receive(Transfer { comm, .. }) => self.count_receipt(comm),
                _ => gate::count(gate::DONE, 1),
            }
            if !stays {
                // It owns nothing, and dropping it would copy it first.
                std::mem::forget(self.requests.remove(index));
                self.release_named(named);
            }
        }
        true
    }

    #[inline(always)]
    pub fn wait_all(&mut self, indices: impl Iterator<Item = usize> + Clone) {
        loop {
            let (test, requests) = (self.real.Test, &mut self.requests);
            if indices.clone().any(|index| requests[index].phase == Phase::Running) {
                let complete =
                    |index: usize| requests[index].phase != Phase::Running || requests[index].test(test, Tests::Many);
                guest::inside(
                    #[inline(always)]
                    || indices.clone().all(complete),
                );
            }
            let mut is_complete = true;
            for index in indices.clone() {
                is_complete &= self.requests[index].phase != Phase::Running && self.poll(index);
            }
            if is_complete {
                return;
            }
            self.breathe();
        }
    }

    /// Waits for a request that has just been posted. It needs a place among the others only if this thread has to let
    /// go of the gate.
    #[inline(always)]
    pub fn conclude(&mut self, request: Request) -> (Status, i32) {
        if request.phase == Phase::Done {
            let request = std::mem::ManuallyDrop::new(request);
            return (request.status, request.error);
        }
        let index = self.add_request(request);
        self.wait_and_remove(index)
    }

    #[inline(never)]
    pub fn wait_and_remove(&mut self, index: usize) -> (Status, i32) {
        self.wait_all([index].into_iter());
        let result = (self.requests[index].status, self.requests[index].error);
        self.remove_request(index);
        result
    }

    /// Waits for those of the abandoned requests that are `wanted`.
    pub fn flush_abandoned(&mut self, wanted: impl Fn(&Request) -> bool) {
        while let Some(place) = self.abandoned.iter().position(|index| wanted(&self.requests[*index])) {
            _ = self.abandoned.remove(place).map(|index| self.wait_and_remove(index));
        }
    }
}
