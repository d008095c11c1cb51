//! System V shared memory, semaphores and message queues that the job has got hold of.
//!
//! A restart takes over what the job's last run left on this node, and otherwise makes new objects, whose ids the
//! agent translates.

use crate::capture::Capture;
use crate::contents::{ContentId, Kind, Origin};
use crate::proc::{self, Memory};
use crate::restore::Restore;
use crate::types::{Bytes, PAGE, Span};
use anyhow::{Context, Result, ensure};
use ckpt_abi::settings::{MESSAGE_QUEUE, SEMAPHORES, SHARED_MEMORY};
use libc::*;
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::unistd::Pid;
use std::sync::Arc;

const SHM_DEST: u32 = 0o1000;
const TYPE_BYTES: usize = size_of::<c_long>();

#[derive(Debug, Encode, Decode)]
pub struct SystemV {
    /// The id that the job knows, and the one that it really had.
    #[n(0)]
    ids: [i32; 2],
    #[n(1)]
    status: Status,
    #[n(2)]
    holds: Holds,
    /// For semaphores, whether any has been operated on. That is how programs tell that a set has been initialised.
    #[cbor(n(3), default)]
    used: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
struct Status {
    #[n(0)]
    key: i32,
    #[n(1)]
    mode: u32,
    /// Bytes of memory, the number of semaphores, or the bytes that a queue may hold.
    #[n(2)]
    size: u64,
}

#[derive(Debug, Encode, Decode)]
enum Holds {
    #[n(0)]
    Memory(#[n(0)] ContentId),
    #[n(1)]
    Values(#[n(0)] Vec<u16>),
    /// Each with its type in front.
    #[n(2)]
    Messages(#[n(0)] Vec<Bytes>),
}

impl SystemV {
    /// What tells it from every other on its node.
    pub fn name(&self) -> String {
        let kind = match self.holds {
            Holds::Memory(_) => "shared memory segment",
            Holds::Values(_) => "semaphore set",
            Holds::Messages(_) => "message queue",
        };
        format!("the System V {kind} {}", self.ids[1])
    }
}

/// A segment that is attached to this process.
pub struct Attached(u64);

impl Attached {
    fn new(id: i32, flags: i32) -> nix::Result<Self> {
        // SAFETY: the kernel picks a free address.
        Errno::result(unsafe { shmat(id, std::ptr::null(), flags) } as i64).map(|address| Self(address as u64))
    }

    /// The parts of a segment of `size` bytes that have been touched, since reading the rest would allocate it. Nothing
    /// unless they add up to what the kernel counts: pages in swap, and huge ones, look untouched too.
    fn touched(&self, id: i32, size: u64) -> Option<Vec<Span>> {
        let mut states = vec![0u8; size.div_ceil(PAGE) as usize];
        // SAFETY: there is a byte for each page of the segment.
        Errno::result(unsafe { mincore(self.0 as *mut _, size as usize, states.as_mut_ptr()) }).ok()?;
        let mut spans = Vec::new();
        let pages = (0..).step_by(PAGE as usize).zip(states).filter(|(_, state)| state & 1 != 0);
        pages.for_each(|(page, _)| crate::memory::extend(&mut spans, page));
        let resident = spans.iter().map(|span| span.length()).sum();
        let counted = std::fs::read_to_string("/proc/sysvipc/shm").ok()?.lines().any(|line| {
            let column = |index| line.split_whitespace().nth(index)?.parse::<u64>().ok();
            // The id, and the bytes in memory and in swap.
            [1, 14, 15].map(column) == [id as u64, resident, 0].map(Some)
        });
        counted.then_some(spans)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the memory.
        unsafe { shmdt(self.0 as *const _) };
    }
}

/// Nothing if the object is gone, or is another user's.
fn status(kind: u64, id: i32) -> Option<Status> {
    // SAFETY: each structure is plain integers, and is what its call fills in.
    let (result, rights, size) = unsafe {
        let (mut memory, mut semaphores, mut queue): (shmid_ds, semid_ds, msqid_ds) = std::mem::zeroed();
        match kind {
            SHARED_MEMORY => (shmctl(id, IPC_STAT, &mut memory), memory.shm_perm, memory.shm_segsz as u64),
            SEMAPHORES => (semctl(id, 0, IPC_STAT, &mut semaphores), semaphores.sem_perm, semaphores.sem_nsems),
            _ => (msgctl(id, IPC_STAT, &mut queue), queue.msg_perm, queue.msg_qbytes),
        }
    };
    // Whoever has made an object can give it to anyone, and keeps an owner's rights.
    let user = nix::unistd::geteuid().as_raw();
    (result == 0 && rights.uid == user && [0, user].contains(&rights.cuid)).then_some(Status {
        key: rights.__key,
        mode: rights.mode.into(),
        size,
    })
}

/// Nothing if the set is gone, is another user's, or may not be read.
pub(crate) fn semaphore_values(id: i32) -> Option<Vec<u16>> {
    let mut values = vec![0u16; status(SEMAPHORES, id)?.size as usize];
    // SAFETY: there is room for each semaphore.
    (unsafe { semctl(id, 0, GETALL, values.as_mut_ptr()) } == 0).then_some(values)
}

fn has_been_used(semaphores: i32) -> bool {
    // SAFETY: the structure is plain integers, and is what the call fills in.
    unsafe {
        let mut status: semid_ds = std::mem::zeroed();
        semctl(semaphores, 0, IPC_STAT, &mut status) == 0 && status.sem_otime != 0
    }
}

/// Operates on the first semaphore, which has `value`, and leaves it as it is.
fn mark_as_used(semaphores: i32, value: u16) -> nix::Result<()> {
    let amounts = if value == 0 { [1, -1] } else { [-1, 1] };
    let mut operations = amounts.map(|sem_op| sembuf { sem_num: 0, sem_op, sem_flg: IPC_NOWAIT as i16 });
    // SAFETY: there are that many operations.
    Errno::result(unsafe { semop(semaphores, operations.as_mut_ptr(), operations.len()) }).map(drop)
}

fn set_capacity(queue: i32, bytes: u64) -> nix::Result<()> {
    // SAFETY: the structure is plain integers, and is what both calls take.
    unsafe {
        let mut status: msqid_ds = std::mem::zeroed();
        Errno::result(msgctl(queue, IPC_STAT, &mut status))?;
        status.msg_qbytes = bytes;
        Errno::result(msgctl(queue, IPC_SET, &mut status)).map(drop)
    }
}

/// Takes the first message, or with `MSG_COPY` copies the one at `index`.
fn message(id: i32, index: i64, flags: i32, room: u64) -> nix::Result<Bytes> {
    let mut bytes = vec![0; TYPE_BYTES + room as usize];
    // SAFETY: there is room for the type and that many bytes.
    let length =
        Errno::result(unsafe { msgrcv(id, bytes.as_mut_ptr().cast(), room as usize, index, flags | IPC_NOWAIT) })?;
    bytes.truncate(TYPE_BYTES + length as usize);
    Ok(bytes.into())
}

/// The segments stay attached here until the saver has read them.
pub fn capture(capture: &mut Capture) -> Result<(Vec<SystemV>, Vec<Attached>)> {
    let (mut objects, mut attached) = (Vec::new(), Vec::new());
    ensure!(
        capture.witness.ipc.iter().all(|(_, id)| *id >= 0),
        "a Go program has used System V IPC, whose ids ckpt cannot follow there"
    );
    capture.witness.ipc.retain(|(kind, id)| status(*kind, *id).is_some());
    for (kind, id) in capture.witness.ipc.iter().copied() {
        let status = status(kind, id).context("a System V object has gone")?;
        let holds = match kind {
            SHARED_MEMORY => {
                let segment =
                    Attached::new(id, SHM_RDONLY).with_context(|| format!("cannot read shared memory segment {id}"))?;
                let (content, memory) = (capture.saver.content(Kind::Stored), Arc::new(Memory::open(Pid::this())?));
                let parts = segment.touched(id, status.size).unwrap_or_else(|| vec![Span::at(0, status.size)]);
                capture.saver.add(content, Origin::Mapping { memory, address: segment.0 }, &parts);
                attached.push(segment);
                Holds::Memory(content)
            }
            SEMAPHORES => {
                Holds::Values(semaphore_values(id).with_context(|| format!("cannot read semaphore set {id}"))?)
            }
            _ => {
                let longest = std::fs::read_to_string("/proc/sys/kernel/msgmax")?.trim().parse()?;
                let copies = (0..)
                    .map(|index| message(id, index, MSG_COPY, longest))
                    .take_while(|copy| *copy != Err(Errno::ENOMSG));
                Holds::Messages(
                    copies.collect::<nix::Result<_>>().with_context(|| format!("cannot read message queue {id}"))?,
                )
            }
        };
        let used = kind == SEMAPHORES && has_been_used(id);
        objects.push(SystemV { ids: [capture.job.aliases(kind).known(id), id], status, holds, used });
    }
    Ok((objects, attached))
}

impl SystemV {
    fn kind(&self) -> u64 {
        match self.holds {
            Holds::Memory(_) => SHARED_MEMORY,
            Holds::Values(_) => SEMAPHORES,
            Holds::Messages(_) => MESSAGE_QUEUE,
        }
    }

    pub fn content(&self) -> Option<ContentId> {
        if let Holds::Memory(content) = self.holds { Some(content) } else { None }
    }

    /// Gives a segment as attached here: one that the job had removed lives only while something has it attached.
    pub fn restore(&self, restore: &mut Restore) -> Result<Option<Attached>> {
        let (kind, Status { key, mode, size }) = (self.kind(), self.status);
        let left = restore.image.surroundings.boot == proc::boot_id()
            && mode & SHM_DEST == 0
            && status(kind, self.ids[1]) == Some(self.status);
        let flags = IPC_CREAT | mode as i32 & 0o777;
        // SAFETY: these take only integers.
        let id = Errno::result(unsafe {
            match kind {
                _ if left => self.ids[1],
                SHARED_MEMORY => shmget(key, size as usize, flags),
                SEMAPHORES => semget(key, size as i32, flags),
                _ => msgget(key, flags),
            }
        });
        let id = id.with_context(|| format!("cannot make the System V object with key {key:#x} again"))?;
        ensure!(
            status(kind, id).is_some_and(|found| kind == MESSAGE_QUEUE || found.size == size),
            "another System V object has the key {key:#x}"
        );
        restore.system_v.insert((kind, self.ids[0]), id);
        restore.witness.ipc.insert((kind, id));
        match &self.holds {
            Holds::Memory(content) => {
                let (segment, memory) = (Attached::new(id, 0)?, Memory::open(Pid::this())?);
                // SAFETY: the segment is this long, and only this process has it attached.
                unsafe {
                    if madvise(segment.0 as *mut _, size as usize, MADV_REMOVE) != 0 {
                        std::ptr::write_bytes(segment.0 as *mut u8, 0, size as usize);
                    }
                    if mode & SHM_DEST != 0 {
                        shmctl(id, IPC_RMID, std::ptr::null_mut());
                    }
                }
                let end = size.next_multiple_of(PAGE);
                restore.loader.read(*content, |offset, bytes| {
                    ensure!(offset + bytes.len() as u64 <= end, "the image has pages outside their segment");
                    memory.put(segment.0 + offset, bytes)
                })?;
                return Ok(Some(segment));
            }
            Holds::Values(values) => {
                ensure!(values.len() as u64 == size, "the image lacks a semaphore");
                // SAFETY: there is a value for each semaphore.
                Errno::result(unsafe { semctl(id, 0, SETALL, values.as_ptr()) })?;
                values.first().filter(|_| self.used).map(|first| mark_as_used(id, *first)).transpose()?;
            }
            Holds::Messages(messages) => {
                while message(id, 0, MSG_NOERROR, 0).is_ok() {}
                for message in messages.iter().filter(|message| message.len() >= TYPE_BYTES) {
                    // SAFETY: the message is its type and that many bytes.
                    Errno::result(unsafe {
                        msgsnd(id, message.as_ptr().cast(), message.len() - TYPE_BYTES, IPC_NOWAIT)
                    })?;
                }
                if set_capacity(id, size).is_err() {
                    restore.notes.push(format!("{} holds less than it did; kernel.msgmnb is lower here", self.name()));
                }
            }
        }
        Ok(None)
    }
}
