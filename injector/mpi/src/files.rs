//! MPI-IO. The guest's descriptors are not saved, so the first rank of each file holds one of its own for the checkpoint
//! to find, and tells the supervisor what the guest is about to do.

use crate::dialect::{Handle, Kind, dialect};
use crate::errors::{Outcome, SUCCESS};
use crate::gate::{Gate, enter};
use crate::objects::Recipe;
use crate::real::real;
use crate::state::Mpi;
use crate::table::Function;
use crate::words::{Args, Word};
use crate::{agent, calls};
use ckpt_abi::notice;
use std::ffi::{CStr, CString, OsStr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

const CREATE: i32 = 1;
const READ_ONLY: i32 = 2;
const WRITE_ONLY: i32 = 4;
const DELETE_ON_CLOSE: i32 = 16;
const EXCLUSIVE: i32 = 64;
const APPEND: i32 = 128;
const SEQUENTIAL: i32 = 256;
const SEEK_SET: i32 = 600;
const DISPLACEMENT_CURRENT: i64 = -54_278_278;

pub struct File {
    pub comm: Handle,
    /// What the name has before its path, such as `lustre:`.
    driver: Vec<u8>,
    path: CString,
    mode: i32,
    holder: Option<OwnedFd>,
    /// Where this rank's pointer and the shared one were at the last drain. The shared one is -1 if it was not used.
    positions: [i64; 2],
    uses_shared: bool,
    /// Whether it has been used since then.
    pub is_dirty: bool,
    /// Whether a split collective has begun.
    pub is_split: bool,
}

/// The driver, and the absolute path.
fn parse(name: &CStr) -> (Vec<u8>, CString) {
    let bytes = name.to_bytes();
    let length = bytes
        .iter()
        .position(|byte| !byte.is_ascii_alphanumeric())
        .filter(|end| bytes[*end] == b':')
        .map_or(0, |end| end + 1);
    let path = std::path::absolute(OsStr::from_bytes(&bytes[length..])).unwrap_or_default();
    (bytes[..length].to_vec(), CString::new(path.as_os_str().as_bytes()).unwrap_or_default())
}

impl File {
    pub fn closing(&self) {
        if self.mode & DELETE_ON_CLOSE != 0 && self.holder.is_some() {
            agent::announce(notice::REMOVE, 0, &self.path);
        }
    }
}

impl Mpi {
    pub fn file(&mut self, handle: Handle) -> Option<&mut File> {
        if let Recipe::File(file) = &mut self.object(handle)?.recipe { Some(file) } else { None }
    }

    /// Notes where its pointers are, and sends what this node has cached of it to the file system.
    pub fn note_file(&mut self, handle: Handle) {
        let real = self.real(Kind::File, handle);
        let Some(file) = self.file(handle).filter(|file| file.is_dirty) else { return };
        let (mode, uses_shared, mut positions) = (file.mode, file.uses_shared, [0i64, -1]);
        let written = (mode & READ_ONLY == 0).then(|| agent::open_unheard(&file.path, libc::O_WRONLY)).flatten();
        let is_synced = written.is_none_or(|fd| std::fs::File::from(fd).sync_data().is_ok());
        if mode & SEQUENTIAL == 0 {
            real!(self, File_get_position, real, &mut positions[0]);
        }
        if uses_shared && real!(self, File_get_position_shared, real, &mut positions[1]) != 0 {
            self.refuse("a shared file pointer whose place the library does not tell, as with MPI_MODE_SEQUENTIAL");
        }
        _ = self.file(handle).map(|file| (file.positions, file.is_dirty) = (positions, !is_synced));
    }

    /// The first rank's descriptor tells where the file is now.
    pub fn reopen_file(&mut self, file: &mut File, info: Handle) -> Result<Handle, String> {
        let (comm, byte, mut path) =
            (self.real(Kind::Comm, file.comm), self.real(Kind::Type, dialect().byte), [0u8; 4097]);
        let link =
            file.holder.as_ref().and_then(|fd| std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())).ok());
        let known = link.as_ref().map_or(file.path.to_bytes(), |link| link.as_os_str().as_bytes());
        path.iter_mut().take(4096).zip(known).for_each(|(place, byte)| *place = *byte);
        real!(self, Bcast, &mut path, path.len(), byte, 0, comm);
        file.path = Word::from(&path).string().to_owned();
        let (name, mut real) = ([&file.driver, file.path.to_bytes_with_nul()].concat(), Handle(0));
        let code = real!(self, File_open, comm, &name[..], file.mode & !(CREATE | EXCLUSIVE | APPEND), info, &mut real);
        self.must(&format!("opening {}", file.path.to_string_lossy()), code).map(|()| real)
    }

    /// The shared pointer only grows between the calls that all ranks make, so the largest note of it is the latest.
    pub fn seek_file(&mut self, file: &File, real: Handle) -> Result<(), String> {
        let (comm, byte) = (self.real(Kind::Comm, file.comm), self.real(Kind::Type, dialect().byte));
        let mut shared = vec![0i64; self.shape(file.comm).map_or(1, |shape| shape.local.len())];
        real!(self, Allgather, &file.positions[1], 8, byte, &mut shared[..], 8, byte, comm);
        if let Some(position) = shared.into_iter().max().filter(|position| *position > 0) {
            self.must("MPI_File_seek_shared", real!(self, File_seek_shared, real, position, SEEK_SET))?;
        }
        let own = Some(file.positions[0]).filter(|position| *position > 0);
        self.must("MPI_File_seek", own.map_or(0, |position| real!(self, File_seek, real, position, SEEK_SET)))
    }
}

pub fn open_file(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, comm, (driver, path), mode) =
        (&mut enter(), function.subject(args).1, parse(args[1].string()), args[2].int());
    let is_first = mpi.shape(comm).is_some_and(|shape| shape.rank == 0);
    // What is announced must not be parted from what is done by a checkpoint.
    let opened = mpi.together(comm, false, |mpi| {
        let access = if mode & READ_ONLY != 0 {
            libc::O_RDONLY
        } else {
            libc::O_WRONLY | if mode & CREATE != 0 { libc::O_CREAT } else { 0 }
        };
        _ = is_first.then(|| agent::announce(notice::OPEN, access, &path));
        Some(mpi.call_blocking(function, args))
    });
    opened?;
    let access =
        [(READ_ONLY, libc::O_RDONLY), (WRITE_ONLY, libc::O_WRONLY)].into_iter().find(|(bit, _)| mode & bit != 0);
    let holder =
        is_first.then(|| agent::open_unheard(&path, access.map_or(libc::O_RDWR, |(_, flags)| flags))).flatten();
    if is_first && holder.is_none() {
        mpi.refuse(&format!("MPI_File_open on {}, a file that only MPI can reach", args[1].string().to_string_lossy()));
    }
    let appends = mode & APPEND != 0;
    let file = File {
        comm,
        driver,
        path,
        mode,
        holder,
        positions: [0, -1],
        uses_shared: appends,
        is_dirty: appends,
        is_split: false,
    };
    mpi.hold(comm);
    let (handle, errhandler) =
        (mpi.add(Kind::File, function.handle(args, 4).1, Recipe::File(Box::new(file))), mpi.file_errhandler);
    mpi.found_team(handle, comm);
    mpi.assign_errhandler(handle, errhandler);
    mpi.add_hints(handle, function, args);
    dialect().write(Kind::File, args[4], 0, handle);
    SUCCESS
}

pub fn delete_file(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    agent::announce(notice::REMOVE, 0, &parse(args[0].string()).1);
    mpi.call_blocking(function, args)
}

pub fn resize_file(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, handle) = (&mut enter(), function.subject(args).1);
    mpi.together(handle, false, |mpi| {
        let held = mpi.file(handle).filter(|file| file.holder.is_some());
        _ = held.map(|file| agent::announce(notice::TRUNCATE, 0, &file.path));
        Some(mpi.call_blocking(function, args))
    })
}

pub fn set_view(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    mpi.call_together(function, args, true)?;
    mpi.remember(function, args);
    if args[1].wide() == DISPLACEMENT_CURRENT {
        mpi.refuse("MPI_DISPLACEMENT_CURRENT");
    }
    _ = mpi.file(function.subject(args).1).map(|file| file.positions = [0, -1]);
    SUCCESS
}

/// The program gets the types that it made the view from, since the guest's new ones would have no recipes.
pub fn get_view(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    calls::call_local(mpi, function, args)?;
    let settings = mpi.object(function.subject(args).1).map(|file| &file.settings);
    let view = settings.and_then(|settings| settings.iter().find(|call| call.function.name == "MPI_File_set_view"));
    let types = view.map_or([dialect().byte; 2], |view| [view.named[0].1, view.named[1].1]);
    for (datatype, place) in types.into_iter().zip([2, 3]) {
        if datatype.index().is_some() {
            real!(mpi, Type_free, &mut function.handle(args, place).1);
        }
        dialect().write(Kind::Type, args[place], 0, mpi.share(datatype));
    }
    SUCCESS
}

/// A restart has opened it in another mode.
pub fn get_amode(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    calls::call_local(mpi, function, args)
        .inspect(|_| _ = mpi.file(function.subject(args).1).map(|file| args[1].write(file.mode)))
}

fn note_use(mpi: &mut Gate, function: &Function, args: &Args) {
    if let Some(file) = mpi.file(function.subject(args).1) {
        (file.is_dirty, file.is_split) =
            (true, function.name.contains("_begin") || file.is_split && !function.name.contains("_end"));
        file.uses_shared |= function.name.contains("_shared") || function.name.contains("_ordered");
    }
}

pub fn io(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    (mpi.call_blocking(function, args), note_use(mpi, function, args)).0
}

pub fn all_io(function: &'static Function, args: &Args) -> Outcome {
    let mpi = &mut enter();
    // A library may do the work of a non-blocking one at once, and wait for the other ranks.
    (
        mpi.together(function.subject(args).1, false, |mpi| Some(mpi.call_blocking(function, args))),
        note_use(mpi, function, args),
    )
        .0
}

/// The guest would call the program's functions as if they were its own.
pub fn register_datarep(function: &'static Function, args: &Args) -> Outcome {
    if !args[1].is_null() || !args[2].is_null() {
        return Err(dialect().errors.unsupported.into());
    }
    calls::unsavable(function, args)
}
