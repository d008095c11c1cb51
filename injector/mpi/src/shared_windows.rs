//! Windows whose memory every rank of a node can reach.
//!
//! Open MPI 4 may be unable to make a window of given memory, as with one rank or over TCP, and yet able to allocate one.
//! Then a tiny window of its own carries the accesses. It adds displacements to its base unchecked, so they can lead here.

use crate::dialect::{Handle, Kind, dialect};
use crate::errors::{Fault, check};
use crate::gate::Gate;
use crate::objects::digest;
use crate::real::real;
use crate::state::Mpi;
use crate::table::{Function, Param};
use crate::windows::{Flavor, Segment, Window, no_memory};
use crate::words::{Args, Word, words};
use crate::{arch, guest};
use memmap2::MmapRaw;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

/// Open MPI's `MPI_ERR_WIN`, which it gives when none of its components can serve a window.
const NO_COMPONENT: i32 = 53;
const PAGE: u64 = 4096;

/// The memory is a file with a name, so that a restart gives it to all the ranks of a node as one.
pub struct Shared {
    path: PathBuf,
    is_first: bool,
    pub segments: Vec<Segment>,
    /// Each segment starts at a multiple of this.
    alignment: u64,
    carrier: Option<Carrier>,
}

/// A displacement cannot be negative, so the file is mapped again, among the guest's addresses and above its window.
struct Carrier {
    mapping: [u64; 2],
    /// From the base of each rank in the guest's window to its segment in that mapping.
    distances: Vec<i64>,
}

impl Drop for Carrier {
    fn drop(&mut self) {
        // SAFETY: the guest's window has gone, so nothing leads there.
        unsafe { arch::syscall(libc::SYS_munmap, [self.mapping[0], self.mapping[1], 0, 0, 0, 0]) };
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        _ = self.is_first.then(|| std::fs::remove_file(&self.path));
    }
}

pub fn needs_carrier(code: i32) -> bool {
    dialect().is_open_mpi && code == NO_COMPONENT
}

/// What tells this node from another, even one of the same name.
fn node() -> u64 {
    let shared_memory = std::fs::metadata("/dev/shm").map(|found| std::os::unix::fs::MetadataExt::dev(&found)).ok();
    digest((std::fs::read("/proc/sys/kernel/random/boot_id").ok(), shared_memory))
}

impl Shared {
    fn open(&self) -> std::io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(&self.path)
    }

    /// Where each segment starts in the file, and then its end.
    fn offsets(&self) -> Vec<u64> {
        let room = self.segments.iter().map(|segment| (segment.size as u64).next_multiple_of(self.alignment));
        room.chain([0]).scan(0, |next, room| Some(std::mem::replace(next, *next + room))).collect()
    }

    fn length(&self) -> u64 {
        self.offsets()[self.segments.len()].max(1)
    }

    pub fn is_carried(&self) -> bool {
        self.carrier.is_some()
    }

    /// After a restart, the mapping has gone with its guest.
    pub fn forget_carrier(&mut self) {
        std::mem::forget(self.carrier.take());
    }

    /// Changes the displacement in the guest's arguments of an access. The guest refuses what makes no sense.
    pub fn redirect(&self, function: &Function, args: &mut Args) -> Option<()> {
        let (carrier, place) = (self.carrier.as_ref()?, function.place(Param::Wide)?);
        let (rank, given) = (args[place - 1].int() as usize, Some(args[place].wide()).filter(|given| *given >= 0)?);
        args[place] = given.wrapping_mul(self.segments.get(rank)?.unit).wrapping_add(carrier.distances[rank]).into();
        Some(())
    }
}

impl Mpi {
    /// The arguments with which `MPI_Win_allocate_shared` makes a window to carry accesses.
    pub fn carrier_args(&self, comm: Handle, base: &mut Word, made: &mut Handle) -> [Word; 6] {
        words![1usize, 1, self.real_null(Kind::Info), self.real(Kind::Comm, comm), base, made]
    }

    pub fn carry(&self, shared: &mut Shared, real: Handle) -> std::io::Result<()> {
        let (file, length, rights) = (shared.open()?, shared.length(), libc::PROT_READ | libc::PROT_WRITE);
        let args = [0, length, rights as u64, libc::MAP_SHARED as u64, file.as_raw_fd() as u64, 0];
        let start = guest::hooks::on_syscall(libc::SYS_mmap, &args);
        let start = u64::try_from(start).map_err(|_| std::io::Error::from_raw_os_error(-start as i32))?;
        let distances = shared.offsets().into_iter().zip(0..shared.segments.len()).map(|(offset, rank)| {
            let (mut size, mut unit, mut base) = (0i64, 0i32, 0i64);
            real!(self, Win_shared_query, real, rank, &mut size, &mut unit, &mut base);
            (start + offset) as i64 - base
        });
        shared.carrier = Some(Carrier { mapping: [start, length], distances: distances.collect() });
        Ok(())
    }

    pub fn are_on_one_node(&self, shared: &Shared, comm: Handle) -> bool {
        let (own, mut nodes) = (node(), vec![0u64; shared.segments.len()]);
        let byte = self.real(Kind::Type, dialect().byte);
        real!(self, Allgather, &own, 8, byte, &mut nodes[..], 8, byte, self.real(Kind::Comm, comm));
        nodes.iter().all(|other| *other == own)
    }
}

/// Gives a window such memory, by collective calls.
pub fn share(mpi: &mut Gate, window: &mut Window, function: &'static Function, args: &Args) -> Result<(), Fault> {
    let (count, rank) = mpi.shape(window.comm).map_or((1, 0), |shape| (shape.local.len(), shape.rank as usize));
    let name = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::time::SystemTime::now());
    let (own, mut all) = ([window.own.size.max(0), window.own.unit, name as i64], vec![[0i64; 3]; count]);
    let (byte, comm, bytes) =
        (mpi.real(Kind::Type, dialect().byte), mpi.real(Kind::Comm, window.comm), size_of_val(&own));
    let (allgather, gather) = (mpi.real.Allgather, words![&own, bytes, byte, &mut all[..], bytes, byte, comm]);
    check(mpi.outside(Some(&function.name), || allgather.call(&gather)).unwrap_or_default())?;
    let hints = mpi.object(function.handle(args, 2).1).map(|info| &info.hints[..]).unwrap_or_default();
    let is_scattered = hints.iter().any(|(key, value)| **key == *c"alloc_shared_noncontig" && **value == *c"true");
    let mut shared = Shared {
        path: format!("/dev/shm/ckpt-window-{:016x}", all[0][2]).into(),
        is_first: rank == 0,
        segments: all.iter().map(|[size, unit, _]| Segment { base: Word(0), size: *size, unit: *unit }).collect(),
        alignment: if is_scattered || window.flavor == Flavor::Allocated { PAGE } else { 1 },
        carrier: None,
    };
    let memory = shared.open().and_then(|file| file.set_len(shared.length()).and_then(|()| MmapRaw::map_raw(&file)));
    let memory = memory.map_err(no_memory)?;
    for (offset, segment) in shared.offsets().into_iter().zip(&mut shared.segments) {
        if segment.size > 0 || dialect().is_open_mpi && !is_scattered {
            segment.base = Word(memory.as_mut_ptr() as usize + offset as usize);
        }
    }
    (window.own.base, window.memory, window.shared) = (shared.segments[rank].base, Some(memory), Some(shared));
    Ok(())
}
