//! Takes the messages that are under way out of the library, and delivers them afterwards.
//!
//! Taking a message completes its send. A synchronous send must stay incomplete until the program receives it, so its
//! sender first tells the receiver which message it is, and from then on waits for the receiver's acknowledgement.

use crate::dialect::{ANY_TAG, Field, Handle, Kind, Status, dialect};
use crate::objects::{DELIVERY, NOTICES};
use crate::real::real;
use crate::requests::{Mode, Phase, Request, Tests, Transfer, Work};
use crate::state::Mpi;
use crate::words::Word;
use rustc_hash::FxHashMap;

/// The tags of acknowledgements follow, and then one that no message has: the highest that every library allows.
const NOTICE_TAG: i32 = 0;
const TAGS: u64 = 32766;
const UNUSED_TAG: i32 = 32767;

pub struct Letter {
    pub status: Status,
    bytes: Vec<u8>,
    /// For a synchronous send: the rank in the world that waits, and the tag that it waits for.
    owes: Option<(i32, i32)>,
}

#[derive(Default)]
pub struct Mail {
    /// By communicator, rank and tag, while a synchronous send is unmatched: how many sends there have been, and how
    /// many such sends are left. Within a stream, messages are matched in order.
    streams: FxHashMap<(Handle, i32, i32), (u64, u64)>,
    owed: Vec<(i32, i32)>,
    /// What the program has attached for buffered sends, to a communicator or to the process.
    pub buffers: FxHashMap<Option<Handle>, (Word, i64)>,
}

/// The team, the sender's rank in it, the tag, how many sends have followed in the stream, and the tag to answer with.
type Notice = [u64; 5];

impl Mail {
    /// Gives the send's place in its stream.
    #[inline(always)]
    pub fn sending(&mut self, transfer: &Transfer, is_synchronous: bool) -> u64 {
        if is_synchronous || !self.streams.is_empty() { self.count_in_stream(transfer, is_synchronous) } else { 0 }
    }

    fn count_in_stream(&mut self, transfer: &Transfer, is_synchronous: bool) -> u64 {
        let key = (transfer.comm, transfer.peer, transfer.tag);
        let stream =
            if is_synchronous { Some(self.streams.entry(key).or_default()) } else { self.streams.get_mut(&key) };
        stream.map_or(0, |(sends, unmatched)| {
            (*sends, *unmatched) = (*sends + 1, *unmatched + u64::from(is_synchronous));
            *sends
        })
    }

    pub fn matched(&mut self, transfer: &Transfer) {
        let key = (transfer.comm, transfer.peer, transfer.tag);
        if self.streams.get_mut(&key).is_some_and(|(_, unmatched)| (*unmatched -= 1, *unmatched == 0).1) {
            self.streams.remove(&key);
        }
    }

    pub fn unmatched(&self) -> u64 {
        self.streams.values().map(|(_, unmatched)| unmatched).sum()
    }
}

impl Letter {
    fn is_from(&self, peer: i32, tag: i32) -> bool {
        (peer == dialect().any_source || peer == self.status.get(Field::Source))
            && (tag == ANY_TAG || tag == self.status.get(Field::Tag))
    }
}

fn notice_transfer(buffer: Word, count: usize, peer: i32, tag: i32) -> Transfer {
    Transfer { buffer, count: count as i64, datatype: dialect().byte, peer, tag, comm: NOTICES }
}

impl Mpi {
    /// Lets the library work, for the sake of other ranks. A probe that fails does so, unless it is on `MPI_COMM_SELF`.
    pub fn poke(&mut self) {
        let (comm, dialect) = (self.real(Kind::Comm, NOTICES), dialect());
        real!(self, Iprobe, dialect.any_source, UNUSED_TAG, comm, &mut 0, dialect.ignored_status);
    }

    #[inline(always)]
    pub fn peek_letter(&mut self, comm: Handle, peer: i32, tag: i32) -> Option<&Letter> {
        Some(&self.object(comm)?.letters)
            .filter(|letters| !letters.is_empty())?
            .iter()
            .find(|letter| letter.is_from(peer, tag))
    }

    /// A receive or a probe matches it.
    #[cold]
    pub fn take_letter(&mut self, comm: Handle, peer: i32, tag: i32) -> Option<Letter> {
        let letters = &mut self.object(comm)?.letters;
        let letter = letters.remove(letters.iter().position(|letter| letter.is_from(peer, tag))?)?;
        self.mail.owed.extend(letter.owes);
        self.acknowledge();
        Some(letter)
    }

    #[cold]
    pub fn acknowledge(&mut self) {
        for (rank, tag) in std::mem::take(&mut self.mail.owed) {
            _ = self.post_copy(notice_transfer(Word(0), 0, rank, tag)).map(|request| self.abandon(request));
        }
    }

    /// Calls `body` with a count and the guest's type for so many packed bytes, which may be more than an `int` holds.
    pub fn as_packed<T>(&mut self, length: usize, body: impl FnOnce(&mut Self, usize, Handle) -> T) -> T {
        const BLOCK: usize = 1 << 30;
        let (packed, mut blocks) = (self.real(Kind::Type, dialect().packed), Handle(0));
        if length <= BLOCK {
            return body(self, length, packed);
        }
        let starts: Vec<usize> = (0..length).step_by(BLOCK).collect();
        let lengths: Vec<i32> = starts.iter().map(|start| BLOCK.min(length - start) as i32).collect();
        real!(self, Type_create_hindexed, starts.len(), &lengths[..], &starts[..], packed, &mut blocks);
        real!(self, Type_commit, &mut blocks);
        (body(self, 1, blocks), real!(self, Type_free, &mut blocks)).0
    }

    /// Fills `copy` exactly. What is too long for `MPI_Pack` goes as a message from this rank to itself.
    pub fn pack(&mut self, from: &Transfer, copy: &mut [u8]) -> i32 {
        let (comm, length) = (self.real(Kind::Comm, DELIVERY), copy.len());
        if i32::try_from(length).is_ok() {
            let datatype = self.real(Kind::Type, from.datatype);
            return real!(self, Pack, from.buffer, from.count, datatype, copy, length, &mut 0i32, comm);
        }
        let (mut send, mut status) = (Request::new(Work::Exchange(DELIVERY)), Status::default());
        let to_self = Transfer { peer: 0, tag: 0, comm: DELIVERY, ..*from };
        let code = self.post_real([self.real.Isend, self.real.Isend_c], &to_self, &mut send, Tests::None);
        if code != 0 {
            return code;
        }
        self.as_packed(length, |mpi, count, packed| real!(mpi, Recv, copy, count, packed, 0, 0, comm, &mut status));
        real!(self, Wait, &mut send.real, &mut status)
    }

    /// The library unpacks it, as a message from this rank to itself, so every datatype gets its due.
    #[cold]
    pub fn deliver(&mut self, letter: &Letter, into: &Transfer) -> (Status, i32) {
        let (mut status, mut receive) = (Status::default(), Request::new(Work::Exchange(DELIVERY)));
        let from_self = Transfer { peer: 0, tag: 0, comm: DELIVERY, ..*into };
        let mut error = self.post_real([self.real.Irecv, self.real.Irecv_c], &from_self, &mut receive, Tests::None);
        if error == 0 {
            let (comm, mut size) = (self.real(Kind::Comm, DELIVERY), 0usize);
            real!(self, Type_size_x, self.real(Kind::Type, into.datatype), &mut size);
            // Not every library notices that a message to itself is too long.
            let length = letter.bytes.len().min(size.saturating_mul(into.count as usize));
            self.as_packed(length, |mpi, count, packed| real!(mpi, Send, &letter.bytes[..], count, packed, 0, 0, comm));
            error = real!(self, Wait, &mut receive.real, &mut status);
            error = if length < letter.bytes.len() { dialect().errors.truncated } else { error };
        }
        (
            [Field::Source, Field::Tag]
                .into_iter()
                .fold(status, |status, field| status.with(field, letter.status.get(field))),
            error,
        )
    }

    fn catch(&mut self, mut message: Handle, status: Status) -> Letter {
        let mut length = 0usize;
        real!(self, Get_elements_x, &status, self.real(Kind::Type, dialect().byte), &mut length);
        let mut bytes = vec![0; length];
        let receive = |mpi: &mut Self, count, packed| {
            real!(mpi, Mrecv, &mut bytes[..], count, packed, &mut message, dialect().ignored_status)
        };
        // The message is lost, and the program would have failed to receive it too.
        if let code @ 1.. = self.as_packed(length, receive) {
            self.abort("MPI_Mrecv", code);
        }
        Letter { status, bytes, owes: None }
    }

    /// Takes in all that has arrived.
    pub fn collect(&mut self) {
        let is_usable = |object: &crate::objects::Object| object.team.as_ref().is_none_or(|team| !team.is_pending);
        let comms = self.objects.iter().filter(|(_, object)| object.kind == Kind::Comm && is_usable(object));
        for (index, real) in comms.map(|(index, object)| (index, object.real)).collect::<Vec<_>>() {
            let (mut found, mut message, mut status) = (0, Handle(0), Status::default());
            while real!(self, Improbe, dialect().any_source, ANY_TAG, real, &mut found, &mut message, &mut status) == 0
                && found != 0
            {
                let letter = self.catch(message, status);
                self.objects[index].letters.push_back(letter);
                self.count_receipt(Handle::of(index));
            }
        }
        for index in self.select(|request| matches!(request.work, Work::Matched(_, None))) {
            let letter = self.catch(self.requests[index].real, self.requests[index].status);
            if let Work::Matched(_, caught) = &mut self.requests[index].work {
                *caught = Some(Box::new(letter));
            }
        }
    }

    pub fn select(&self, wanted: impl Fn(&Request) -> bool) -> Vec<usize> {
        self.requests.iter().filter(|(_, request)| wanted(request)).map(|(index, _)| index).collect()
    }

    /// Makes each unmatched synchronous send wait for an acknowledgement instead. None may have been tested since any
    /// rank began to drain.
    pub fn announce_synchronous(&mut self) {
        let is_unmatched = |request: &Request| {
            request.phase == Phase::Running && matches!(request.work, Work::Send(_, Mode::Synchronous))
        };
        let mut notices = Vec::new();
        for index in self.select(is_unmatched) {
            let Request { work: Work::Send(transfer, _), serial, real, .. } = self.requests[index] else { continue };
            let later = self.mail.streams[&(transfer.comm, transfer.peer, transfer.tag)].0 - serial;
            let (team, tag) = (self.team(transfer.comm).map_or(0, |team| team.id), self.next_serial() % TAGS + 1);
            let ends = self
                .shape(transfer.comm)
                .and_then(|shape| Some((shape.rank, *shape.peers().get(transfer.peer as usize)?)));
            let Some((own, receiver)) = ends else { continue };
            notices.push((index, real, transfer, receiver, [team, own as u64, transfer.tag as u64, later, tag]));
        }
        for (index, real, transfer, receiver, notice) in notices {
            self.mail.matched(&transfer);
            let sending = self.add_running(Work::Send(transfer, Mode::Standard), real);
            let answer =
                self.post_new(Request::new(Work::Receive(notice_transfer(Word(0), 0, receiver, notice[4] as i32))));
            (self.requests[index].phase, self.requests[index].parts) =
                (Phase::Waiting, [answer.ok(), Some(sending)].map(|part| part.map(|part| part as u32)));
            let sent = self.post_copy(notice_transfer((&notice).into(), size_of::<Notice>(), receiver, NOTICE_TAG));
            _ = sent.map(|request| self.abandon(request));
        }
    }

    /// Once every message has arrived, marks those whose senders wait. One that is not here has been matched already.
    pub fn read_notices(&mut self) {
        let notices = self.object(NOTICES).map(|object| std::mem::take(&mut object.letters)).unwrap_or_default();
        for notice in notices {
            let [team, sender, tag, later, answer]: Notice = Word::from(&notice.bytes[..]).read();
            let owes = (notice.status.get(Field::Source), answer as i32);
            let comm =
                self.objects.iter_mut().find(|(_, object)| object.team.as_ref().is_some_and(|own| own.id == team));
            let letters = comm.into_iter().flat_map(|(_, comm)| comm.letters.iter_mut().rev());
            match letters.filter(|letter| letter.is_from(sender as i32, tag as i32)).nth(later as usize) {
                Some(letter) => letter.owes = Some(owes),
                None => self.mail.owed.push(owes),
            }
        }
    }
}
