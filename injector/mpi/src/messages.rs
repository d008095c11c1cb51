//! Point-to-point calls. A blocking one is a non-blocking one that polls, so that a checkpoint can come between polls.

use crate::dialect::{Handle, Kind, Status, dialect};
use crate::errors::{Fault, Outcome, SUCCESS, check};
use crate::gate::{Gate, enter};
use crate::guest;
use crate::real::real;
use crate::requests::{Mode, Other, Phase, Request, Tests, Transfer, Work};
use crate::state::Mpi;
use crate::table::{Form, Function, Param};
use crate::words::{Args, Word, words};
use std::mem::ManuallyDrop;

/// `first` is the place of a buffer, its count and its type, and `peer` that of a rank and its tag.
#[inline(always)]
fn transfer(function: &Function, args: &Args, first: usize, peer: usize, comm: usize) -> Transfer {
    Transfer {
        buffer: args[first],
        count: function.count(args[first + 1]),
        datatype: dialect().handle(Kind::Type, args[first + 2]),
        peer: args[peer].int(),
        tag: args[peer + 1].int(),
        comm: dialect().handle(Kind::Comm, args[comm]),
    }
}

#[inline(always)]
fn sized(count: i64, [small, large]: [Word; 2]) -> Word {
    if i32::try_from(count).is_ok() { small } else { large }
}

impl Mpi {
    #[inline(always)]
    pub fn post_real(&self, functions: [Word; 2], transfer: &Transfer, request: &mut Request, tests: Tests) -> i32 {
        let Transfer { buffer, count, datatype, peer, tag, comm } = *transfer;
        let (datatype, comm, test) = (self.real(Kind::Type, datatype), self.real(Kind::Comm, comm), self.real.Test);
        // If the guest had an address within the request, all of that would have to be kept in memory.
        let (mut real, mut status) = (Handle(0), Status::default());
        let (code, error) = guest::inside(
            #[inline(always)]
            || match sized(count, functions).call(&words![buffer, count, datatype, peer, tag, comm, &mut real]).int() {
                0 => (0, tests.run(test, &mut real, &mut status)),
                code => (code, None),
            },
        );
        (request.real, request.phase) = (dialect().fresh_request(&real), Phase::Running);
        _ = error.map(|error| (request.phase, request.status, request.error) = (Phase::Arrived, status.fresh(), error));
        code
    }

    /// Starts a send or a receive.
    #[inline(always)]
    pub fn post(&mut self, request: &mut Request, tests: Tests) -> Outcome {
        match request.work {
            Work::Send(transfer, Mode::Buffered) => {
                let copy = self.post_copy(transfer)?;
                self.abandon(copy);
                request.finish(Status::empty(), 0);
            }
            Work::Send(transfer, mode) => {
                let (is_synchronous, real) = (mode == Mode::Synchronous, &self.real);
                let functions = if is_synchronous { [real.Issend, real.Issend_c] } else { [real.Isend, real.Isend_c] };
                check(self.post_real(functions, &transfer, request, tests))?;
                _ = self
                    .team(transfer.comm)
                    .map(|team| team.sent += u64::from(transfer.peer != dialect().null_process));
                request.serial = self.mail.sending(&transfer, is_synchronous && request.phase == Phase::Running);
            }
            Work::Receive(transfer) if transfer.peer == dialect().null_process => {
                request.finish(Status::from_nobody(), 0)
            }
            Work::Receive(transfer) if self.peek_letter(transfer.comm, transfer.peer, transfer.tag).is_some() => {
                let letter = self.take_letter(transfer.comm, transfer.peer, transfer.tag);
                _ = letter
                    .map(|letter| self.deliver(&letter, &transfer))
                    .map(|(status, error)| request.finish(status, error));
            }
            Work::Receive(transfer) => {
                request.serial = self.next_serial();
                let code = self.post_real([self.real.Irecv, self.real.Irecv_c], &transfer, request, tests);
                // MPICH 3 fails at once if the message has come and is too long. The low bits of a code are its class.
                if request.phase == Phase::Arrived || code & 0x7f == dialect().errors.truncated {
                    self.count_receipt(transfer.comm);
                }
                check(code)?;
            }
            _ => {}
        }
        if request.phase == Phase::Arrived {
            request.phase = Phase::Done;
        }
        SUCCESS
    }

    /// Starts a persistent send or receive.
    #[inline(always)]
    pub fn post_again(&mut self, index: usize) -> Outcome {
        let mut posted = ManuallyDrop::new(Request::new(match self.requests[index].work {
            Work::Send(transfer, mode) => Work::Send(transfer, mode),
            Work::Receive(transfer) => Work::Receive(transfer),
            _ => return Err(dialect().errors.request.into()),
        }));
        self.post(&mut posted, Tests::None)?;
        let request = &mut self.requests[index];
        (request.phase, request.real, request.serial) = (posted.phase, posted.real, posted.serial);
        if posted.phase == Phase::Done {
            request.finish(posted.status, posted.error);
        }
        SUCCESS
    }

    /// Sends what the buffer holds now.
    pub fn post_copy(&mut self, transfer: Transfer) -> Result<usize, Fault> {
        let mut size = 0i64;
        check(real!(self, Type_size_x, self.real(Kind::Type, transfer.datatype), &mut size))?;
        let length = size.checked_mul(transfer.count).and_then(|length| usize::try_from(length).ok());
        let mut copy = vec![0u8; length.ok_or(dialect().errors.buffer)?].into_boxed_slice();
        if !copy.is_empty() {
            check(self.pack(&transfer, &mut copy))?;
        }
        // A handle of the guest's is taken as it is, and a send needs its type only to be posted.
        self.as_packed(copy.len(), |mpi, count, datatype| {
            let packed = Transfer { buffer: (&*copy).into(), count: count as i64, datatype, ..transfer };
            let mut request = Request::new(Work::Send(packed, Mode::Standard));
            request.copy = Some(copy);
            mpi.post_new(request)
        })
    }

    pub fn post_new(&mut self, mut request: Request) -> Result<usize, Fault> {
        self.post(&mut request, Tests::One).map(|_| self.add_request(request))
    }
}

#[inline(always)]
fn give(function: &Function, args: &Args, request: usize) -> Outcome {
    dialect().write(Kind::Request, args[function.last()], 0, Handle::of(request));
    SUCCESS
}

#[inline(always)]
fn report((status, error): (Status, i32), place: Word) -> Outcome {
    status.write(dialect().status_at(place, 0), None);
    check(error)
}

#[inline(always)]
fn begin(function: &Function, args: &Args, work: Work, status: Word) -> Outcome {
    let mpi = &mut enter();
    if function.form == Form::Blocking {
        return report(transfer_now(mpi, work)?, status);
    }
    let mut request = ManuallyDrop::new(Request::new(work));
    match function.form {
        Form::Persistent => request.is_persistent = true,
        _ => _ = mpi.post(&mut request, Tests::None)?,
    }
    give(function, args, mpi.add_request(ManuallyDrop::into_inner(request)))
}

#[inline(always)]
fn transfer_now(mpi: &mut Gate, work: Work) -> Result<(Status, i32), Fault> {
    // It owns nothing, and dropping it would keep it out of registers.
    let mut request = ManuallyDrop::new(Request::new(work));
    mpi.post(&mut request, Tests::Many)?;
    Ok(mpi.conclude(ManuallyDrop::into_inner(request)))
}

pub fn send(function: &'static Function, args: &Args) -> Outcome {
    begin(function, args, Work::Send(transfer(function, args, 0, 3, 5), Mode::Standard), Word(0))
}

pub fn buffered_send(function: &'static Function, args: &Args) -> Outcome {
    begin(function, args, Work::Send(transfer(function, args, 0, 3, 5), Mode::Buffered), Word(0))
}

pub fn synchronous_send(function: &'static Function, args: &Args) -> Outcome {
    begin(function, args, Work::Send(transfer(function, args, 0, 3, 5), Mode::Synchronous), Word(0))
}

pub fn receive(function: &'static Function, args: &Args) -> Outcome {
    begin(function, args, Work::Receive(transfer(function, args, 0, 3, 5)), args[6])
}

pub fn sendrecv(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, outgoing) = (&mut enter(), transfer(function, args, 0, 3, 10));
    let mut send = ManuallyDrop::new(Request::new(Work::Send(outgoing, Mode::Standard)));
    mpi.post(&mut send, Tests::One)?;
    let incoming = transfer(function, args, 5, 8, 10);
    if function.form == Form::Blocking && send.phase == Phase::Done && send.error == 0 {
        return transfer_now(mpi, Work::Receive(incoming)).and_then(|outcome| report(outcome, args[11]));
    }
    let send = mpi.add_request(ManuallyDrop::into_inner(send));
    exchange(mpi, function, args, send, incoming)
}

pub fn sendrecv_replace(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    let send = mpi.post_copy(transfer(function, args, 0, 3, 7))?;
    exchange(mpi, function, args, send, transfer(function, args, 0, 5, 7))
}

fn exchange(mpi: &mut Gate, function: &Function, args: &Args, send: usize, incoming: Transfer) -> Outcome {
    if function.form == Form::Blocking {
        let (status, error) = transfer_now(mpi, Work::Receive(incoming)).inspect_err(|_| mpi.abandon(send))?;
        let (_, sending) = mpi.wait_and_remove(send);
        return report((status, if error == 0 { sending } else { error }), args[function.last()]);
    }
    let mut receive = Request::new(Work::Receive(incoming));
    mpi.post(&mut receive, Tests::None).inspect_err(|_| mpi.abandon(send))?;
    let mut both = Request::new(Work::Exchange(incoming.comm));
    (both.phase, both.parts) = (Phase::Waiting, [send, mpi.add_request(receive)].map(|part| Some(part as u32)));
    give(function, args, mpi.add_request(both))
}

pub fn probe(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, peer, tag, comm) = (&mut enter(), args[0].int(), args[1].int(), dialect().handle(Kind::Comm, args[2]));
    let (last, waits) = (function.last(), function.params[3] != Param::Pointer);
    let matches = matches!(function.params[last - 1], Param::Out(_));
    let (mut found, mut status, mut message) = (0, Status::default(), dialect().null(Kind::Message));
    loop {
        let real = mpi.real(Kind::Comm, comm);
        if let Some(letter) = mpi.peek_letter(comm, peer, tag) {
            (found, status) = (1, letter.status);
            if matches {
                let work = Work::Matched(comm, mpi.take_letter(comm, peer, tag).map(Box::new));
                message = Handle::of(mpi.add_request(Request::new(work)));
            }
        } else if !matches {
            check(real!(mpi, Iprobe, peer, tag, real, &mut found, &mut status))?;
        } else {
            let mut matched = Handle(0);
            check(real!(mpi, Improbe, peer, tag, real, &mut found, &mut matched, &mut status))?;
            if peer == dialect().null_process {
                message = dialect().no_process;
            } else if found != 0 {
                let mut request = Request::new(Work::Matched(comm, None));
                (request.real, request.status) = (matched, status);
                mpi.count_receipt(comm);
                message = Handle::of(mpi.add_request(request));
            }
        }
        if found != 0 || !waits {
            break;
        }
        mpi.breathe();
    }
    _ = (!waits).then(|| args[3].write(found));
    _ = matches.then(|| dialect().write(Kind::Message, args[last - 1], 0, message));
    status.fresh().write(dialect().status_at(args[last], 0).filter(|_| found != 0), None);
    SUCCESS
}

pub fn receive_matched(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, message) = (&mut enter(), function.handle(args, 3).1);
    let is_message = |index: &usize| matches!(mpi.requests.get(*index), Some(Request { work: Work::Matched(..), .. }));
    let matched = message.index().filter(is_message).map(|index| mpi.requests.remove(index));
    let comm = matched.as_ref().and_then(Request::subject).unwrap_or(dialect().world);
    let into = transfer(function, args, 0, 0, 0);
    let mut request = Request::new(Work::Other(Box::new(Other {
        subject: comm,
        held: Default::default(),
        lent: Vec::new(),
        makes: None,
    })));
    match matched {
        Some(Request { work: Work::Matched(_, Some(letter)), .. }) => {
            let (status, error) = mpi.deliver(&letter, &into);
            request.finish(status, error);
        }
        Some(Request { real: mut matched, .. }) => {
            let (receive, datatype) =
                (sized(into.count, [mpi.real.Imrecv, mpi.real.Imrecv_c]), mpi.real(Kind::Type, into.datatype));
            check(
                guest::call(receive, &words![into.buffer, into.count, datatype, &mut matched, &mut request.real]).int(),
            )?;
            request.phase = Phase::Running;
        }
        None if message == dialect().no_process => request.finish(Status::from_nobody(), 0),
        None => return Err(dialect().errors.request.into()),
    }
    dialect().write(Kind::Message, args[3], 0, dialect().null(Kind::Message));
    match function.form {
        Form::Blocking => report(mpi.conclude(request), args[4]).map_err(|fault| fault.on(Some(comm))),
        _ => give(function, args, mpi.add_request(request)),
    }
}

/// A buffered send makes a copy of its own, so the program's buffer is only remembered.
pub fn attach_buffer(function: &'static Function, args: &Args) -> Outcome {
    let (place, owner) = (function.last(), function.subject.map(|_| function.subject(args).1));
    match enter().mail.buffers.insert(owner, (args[place - 1], function.count(args[place]))) {
        Some(_) => Err(dialect().errors.buffer.into()),
        None => SUCCESS,
    }
}

pub fn detach_buffer(function: &'static Function, args: &Args) -> Outcome {
    flush_buffer(function, args)?;
    let (place, owner) = (function.last(), function.subject.map(|_| function.subject(args).1));
    let (buffer, size) = enter().mail.buffers.remove(&owner).unwrap_or_default();
    args[place - 1].write(buffer);
    function.write_count(args[place], size);
    SUCCESS
}

pub fn flush_buffer(_: &'static Function, _: &Args) -> Outcome {
    enter().flush_abandoned(|request| request.copy.is_some());
    SUCCESS
}
