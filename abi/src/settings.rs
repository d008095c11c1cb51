//! What the supervisor tells every agent of a job. It writes this into the file that new programs preload, and into
//! each process that it restores.

use crate::arch::OwnSite;
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Settings {
    /// The token of the socket that takes [`Notice`](crate::notice::Notice)s; 0 if there is none.
    pub supervisor: u64,
    /// Nonzero once there may be a checkpoint to go back to.
    pub journals: u64,
    pub examined: Examined,
    /// Nonzero if process and thread ids differ from those that the job knows.
    pub translate_ids: u64,
    /// Nonzero if the ids of System V objects do.
    pub translate_ipc: u64,
    /// Nanoseconds to add to the monotonic clocks, where no time namespace does it.
    pub monotonic_offset: i64,
    pub boottime_offset: i64,
    /// Offset and count of the [`Alias`] table in the preloaded file.
    pub aliases: [u64; 2],
    /// The path that preloads the agent, ended by a zero.
    pub preload: [u8; 48],
    /// The working directory's two names: reading a file under it makes that an input of the job. Each is ended by a
    /// zero, and cut short if it is long.
    pub directory: [[u8; 256]; 2],
    /// The old and the new path of each directory that has moved, each ended by a zero. The first that fits is used.
    pub moves: [u8; 2048],
    /// Words, each ended by a zero. The first is the program that stands in for launchers. Any more make this the
    /// agent of a launcher, and that the program which supervises ranks: a ticket, and the variables that mark a rank.
    pub takeover: [u8; 2048],
    /// The signal by which the scheduler warns of the job's end, besides `SIGTERM`; 0 if there is none.
    pub warning: u64,
    pub renewals: Renewals,
}

/// The environment entries of earlier allocations, and what new programs get for them.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Renewals {
    /// The hash of an old entry, and where the new one starts in `text`. A hash of 0 ends the list.
    pairs: [[u32; 2]; 256],
    text: [u8; 4096],
}

impl Renewals {
    fn hash(entry: &[u8]) -> u32 {
        entry.iter().fold(0x811c_9dc5u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193)) | 1
    }

    /// Those that do not fit are left out.
    pub fn add<'a>(&mut self, old: impl Iterator<Item = &'a [u8]>, new: &[u8]) {
        let start = self.text.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 2);
        let Some([room @ .., _]) = self.text.get_mut(start..=start + new.len()) else { return };
        room.copy_from_slice(new);
        let free = self.pairs.iter_mut().skip_while(|[hash, _]| *hash != 0);
        free.zip(old).for_each(|(pair, old)| *pair = [Self::hash(old), start as u32]);
    }

    /// What replaces an entry. It is ended by a zero.
    pub fn of(&self, entry: &[u8]) -> Option<&[u8]> {
        let (name, hash) = (entry.split_inclusive(|byte| *byte == b'=').next()?, Self::hash(entry));
        let pairs = self.pairs.iter().take_while(|[hash, _]| *hash != 0).filter(|[old, _]| *old == hash);
        pairs.filter_map(|[_, start]| self.text.get(*start as usize..)).find(|new| new.starts_with(name))
    }

    pub fn is_empty(&self) -> bool {
        self.pairs[0][0] == 0
    }
}

/// What the supervisor has found in files of code. A program that has only these need not ask it when it starts.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Examined {
    /// The [`identity`](Self::identity) of each file that has nothing to hook, at its [`slot`](Self::slot).
    pub clean: [u64; Self::SLOTS],
    /// That of a dynamic linker, which is written after its sites.
    pub linker: u64,
    /// Their addresses count from the first page of its code. Those that are not used have no length.
    pub linker_sites: [OwnSite; 4],
}

impl Examined {
    const SLOTS: usize = 256;

    /// Of a file's device, inode, size and time of change in nanoseconds.
    pub fn identity(status: [u64; 4]) -> u64 {
        status.into_iter().fold(1, |hash, word| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    pub fn slot(identity: u64) -> usize {
        (identity >> 40) as usize % Self::SLOTS
    }
}

/// The second of the two environment entries that carry the agent into a new program; the first is `LD_PRELOAD`.
/// The agent hides both, and a pair leaves a gap that can be filled without moving the auxiliary vector.
pub const MARKER: &core::ffi::CStr = c"CKPT_AGENT=1";

/// A task or System V object that was restored: the id that the job knows, and the one that the kernel knows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct Alias {
    pub kind: u64,
    pub known: i32,
    pub real: i32,
    /// Nanoseconds that the thread ran before the restart.
    pub thread_cpu: u64,
    /// For a process, the user and system nanoseconds that it used before the restart.
    pub process_cpu: [u64; 2],
    /// The same for the children that it had waited for.
    pub children_cpu: [u64; 2],
}

pub const TASK: u64 = 0;
pub const SHARED_MEMORY: u64 = 1;
pub const SEMAPHORES: u64 = 2;
pub const MESSAGE_QUEUE: u64 = 3;

/// No kernel hands out a task id this large.
const TASK_LIMIT: i32 = 1 << 22;

/// Translates ids of one kind in both directions.
#[derive(Clone, Copy)]
pub struct Aliases<'a> {
    pub table: &'a [Alias],
    pub kind: u64,
}

impl<'a> Aliases<'a> {
    pub fn by_known(self, id: i32) -> Option<&'a Alias> {
        self.table.iter().find(|alias| alias.known == id && alias.kind == self.kind)
    }

    pub fn by_real(self, id: i32) -> Option<&'a Alias> {
        self.table.iter().find(|alias| alias.real == id && alias.kind == self.kind)
    }

    /// The id by which the job knows something. A newcomer keeps its real id unless a restored one is known by it.
    pub fn known(self, real: i32) -> i32 {
        if let Some(alias) = self.by_real(real) {
            return alias.known;
        }
        let mut id = real;
        while let Some(taken) = self.by_known(id) {
            // System V ids have no unused range, so a newcomer takes the real id of the object that displaced it.
            id = if self.kind == TASK { id + TASK_LIMIT } else { taken.real };
        }
        id
    }

    pub fn real(self, known: i32) -> i32 {
        if let Some(alias) = self.by_known(known) {
            return alias.real;
        }
        if self.kind == TASK {
            return known % TASK_LIMIT;
        }
        let mut id = known;
        while let Some(taken) = self.by_real(id) {
            id = taken.known;
        }
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn newcomers_never_share_an_id_with_restored_things() {
        for kind in [TASK, SEMAPHORES] {
            let pairs = [(5, 6), (6, 7), (2, 9), (5 + TASK_LIMIT, 3)];
            let table = pairs.map(|(known, real)| Alias { kind, known, real, ..Alias::default() });
            let aliases = Aliases { table: &table, kind };
            for real in 1..12 {
                assert_eq!(aliases.real(aliases.known(real)), real);
            }
            assert_eq!((aliases.known(6), aliases.real(2), aliases.known(11)), (5, 9, 11));
        }
    }
}
