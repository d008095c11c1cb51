//! What differs between the binary interfaces of MPI libraries: MPICH's, which Intel, MVAPICH and Cray share, and
//! Open MPI's.

use crate::words::Word;
use std::ffi::CStr;
use std::sync::OnceLock;

pub const ANY_TAG: i32 = -1;
pub const UNDEFINED: i32 = -32766;
pub const THREAD_MULTIPLE: i32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Comm,
    Type,
    Group,
    Op,
    Info,
    Win,
    File,
    Errhandler,
    Request,
    Message,
    Session,
}

pub const KINDS: usize = Kind::Session as usize + 1;

/// An integer in MPICH and an address in Open MPI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// MPICH gives no handle of this kind, and no predefined object lies at such an address.
    const OURS: usize = 0xc000_0000;
    const INDEX_BITS: usize = 26;

    pub const fn of(index: usize) -> Self {
        Self(Self::OURS | index)
    }

    /// Nothing for one that the library defines.
    #[inline(always)]
    pub fn index(self) -> Option<usize> {
        (self.0 >> Self::INDEX_BITS == Self::OURS >> Self::INDEX_BITS).then_some(self.0 ^ Self::OURS)
    }
}

impl From<Handle> for Word {
    fn from(handle: Handle) -> Self {
        Self(handle.0)
    }
}

/// Room for either library's.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct Status([i32; 6]);

#[derive(Clone, Copy)]
pub enum Field {
    Source,
    Tag,
    Error,
}

#[derive(Clone, Copy)]
pub struct Errors {
    pub buffer: i32,
    pub request: i32,
    pub truncated: i32,
    pub argument: i32,
    pub other: i32,
    pub in_status: i32,
    pub no_memory: i32,
    pub keyval: i32,
    pub unsupported: i32,
}

/// The predefined types that hold a value and its index.
pub struct Pairs {
    /// `MPI_SHORT_INT`, and `MPI_2INT`, which has the same extent.
    pub short: Handle,
    pub plain: Handle,
    /// Those whose padding lies at the end.
    pub padded: [Handle; 3],
    /// `MPI_REPLACE` and `MPI_NO_OP`.
    pub copies: [Handle; 2],
}

pub struct Dialect {
    pub is_open_mpi: bool,
    nulls: [Handle; KINDS],
    pub world: Handle,
    pub own: Handle,
    pub no_process: Handle,
    pub byte: Handle,
    pub packed: Handle,
    /// Only for Open MPI.
    pub pairs: Option<Pairs>,
    pub fatal: Handle,
    pub returning: Handle,
    pub any_source: i32,
    pub null_process: i32,
    pub in_place: Word,
    pub ignored_status: Word,
    pub errors: Errors,
    pub invalid_keyval: i32,
    /// `MPI_WIN_BASE`, `MPI_WIN_SIZE`, `MPI_WIN_DISP_UNIT` and `MPI_WIN_CREATE_FLAVOR`.
    pub window_keyvals: [i32; 4],
    pub exclusive_lock: i32,
    pub no_succeed: i32,
    /// `MPI_CART` and `MPI_GRAPH`.
    pub topologies: [i32; 2],
}

static DIALECT: OnceLock<Dialect> = OnceLock::new();

#[inline(always)]
pub fn dialect() -> &'static Dialect {
    // SAFETY: it is set before any function leads to the shim.
    unsafe { DIALECT.get().unwrap_unchecked() }
}

impl Dialect {
    /// `symbol` looks in the program's own copy of the library.
    pub fn learn(symbol: impl Fn(&CStr) -> Word) -> Option<()> {
        DIALECT.set(Self::recognise(symbol)?).ok()
    }

    pub fn recognise(symbol: impl Fn(&CStr) -> Word) -> Option<Self> {
        let has = |name| !symbol(name).is_null();
        match () {
            () if has(c"ompi_mpi_comm_world") => Some(Self::open_mpi(|name| Handle(symbol(name).0))),
            // MPICH's build for the standard interface has only the standard's names.
            () if has(c"MPIR_Dup_fn") && has(c"MPI_UNWEIGHTED") => Some(Self::mpich()),
            () => None,
        }
    }

    pub fn name(&self) -> &'static str {
        if self.is_open_mpi { "Open MPI" } else { "MPICH" }
    }

    fn mpich() -> Self {
        Self {
            is_open_mpi: false,
            nulls: [0x04, 0x0c, 0x08, 0x18, 0x1c, 0x20, 0, 0x14, 0x2c, 0x2c, 0x38].map(|kind| Handle(kind << 24)),
            world: Handle(0x4400_0000),
            own: Handle(0x4400_0001),
            no_process: Handle(0x6c00_0000),
            byte: Handle(0x4c00_010d),
            packed: Handle(0x4c00_010f),
            pairs: None,
            fatal: Handle(0x5400_0000),
            returning: Handle(0x5400_0001),
            any_source: -2,
            null_process: -1,
            in_place: Word(usize::MAX),
            ignored_status: Word(1),
            errors: Errors {
                buffer: 1,
                request: 19,
                truncated: 14,
                argument: 12,
                other: 15,
                in_status: 17,
                no_memory: 34,
                keyval: 48,
                unsupported: 44,
            },
            invalid_keyval: 0x2400_0000,
            window_keyvals: [0x6600_0001, 0x6600_0003, 0x6600_0005, 0x6600_0007],
            exclusive_lock: 234,
            no_succeed: 16384,
            topologies: [2, 1],
        }
    }

    fn open_mpi(object: impl Fn(&CStr) -> Handle) -> Self {
        let nulls = [
            c"ompi_mpi_comm_null",
            c"ompi_mpi_datatype_null",
            c"ompi_mpi_group_null",
            c"ompi_mpi_op_null",
            c"ompi_mpi_info_null",
            c"ompi_mpi_win_null",
            c"ompi_mpi_file_null",
            c"ompi_mpi_errhandler_null",
            c"ompi_request_null",
            c"ompi_message_null",
            c"ompi_mpi_instance_null",
        ];
        Self {
            is_open_mpi: true,
            nulls: nulls.map(&object),
            world: object(c"ompi_mpi_comm_world"),
            own: object(c"ompi_mpi_comm_self"),
            no_process: object(c"ompi_message_no_proc"),
            byte: object(c"ompi_mpi_byte"),
            packed: object(c"ompi_mpi_packed"),
            pairs: Some(Pairs {
                short: object(c"ompi_mpi_short_int"),
                plain: object(c"ompi_mpi_2int"),
                padded: [c"ompi_mpi_long_int", c"ompi_mpi_double_int", c"ompi_mpi_longdbl_int"].map(&object),
                copies: [c"ompi_mpi_op_replace", c"ompi_mpi_op_no_op"].map(&object),
            }),
            fatal: object(c"ompi_mpi_errors_are_fatal"),
            returning: object(c"ompi_mpi_errors_return"),
            any_source: -1,
            null_process: -2,
            in_place: Word(1),
            ignored_status: Word(0),
            errors: Errors {
                buffer: 1,
                request: 7,
                truncated: 15,
                argument: 13,
                other: 16,
                in_status: 18,
                no_memory: 39,
                keyval: 36,
                unsupported: 52,
            },
            invalid_keyval: -1,
            window_keyvals: [7, 8, 9, 10],
            exclusive_lock: 1,
            no_succeed: 16,
            topologies: [1, 2],
        }
    }

    pub fn null(&self, kind: Kind) -> Handle {
        self.nulls[kind as usize]
    }

    #[inline(always)]
    pub fn width(&self, kind: Kind) -> usize {
        if self.is_open_mpi || kind == Kind::File { 8 } else { 4 }
    }

    /// A handle that was passed by value.
    #[inline(always)]
    pub fn handle(&self, kind: Kind, word: Word) -> Handle {
        Handle(if self.width(kind) == 8 { word.0 } else { word.0 as u32 as usize })
    }

    #[inline(always)]
    pub fn read(&self, kind: Kind, array: Word, index: usize) -> Handle {
        match self.width(kind) {
            8 => array.plus(8 * index).read(),
            _ => Handle(array.plus(4 * index).read::<u32>() as usize),
        }
    }

    /// A request that the guest has just [written](Word::read_fresh).
    #[inline(always)]
    pub fn fresh_request(&self, place: &Handle) -> Handle {
        let place = Word::from(place);
        if self.is_open_mpi { place.read_fresh() } else { Handle(place.read_fresh::<u32>() as usize) }
    }

    #[inline(always)]
    pub fn write(&self, kind: Kind, array: Word, index: usize, handle: Handle) {
        match self.width(kind) {
            8 => array.plus(8 * index).write(handle),
            _ => array.plus(4 * index).write(handle.0 as u32),
        }
    }

    /// As the library takes an array of handles.
    pub fn array(&self, kind: Kind, handles: impl ExactSizeIterator<Item = Handle>) -> Vec<u64> {
        let mut array = vec![0; handles.len().max(1)];
        let start = Word::from(array.as_mut_slice());
        handles.enumerate().for_each(|(index, handle)| self.write(kind, start, index, handle));
        array
    }

    /// Whether MPICH has defined a handle of its own rather than made it.
    pub fn is_constant(&self, handle: Handle) -> bool {
        const PAIR_TYPES: std::ops::Range<usize> = 0x8c00_0000..0x8c00_0005;
        !self.is_open_mpi && (handle.0 < 0x8000_0000 || PAIR_TYPES.contains(&handle.0))
    }

    pub fn status_bytes(&self) -> usize {
        if self.is_open_mpi { 24 } else { 20 }
    }

    /// The place of a status in an array, unless statuses are ignored.
    #[inline(always)]
    pub fn status_at(&self, array: Word, index: usize) -> Option<Word> {
        (array != self.ignored_status && !array.is_null()).then(|| array.plus(index * self.status_bytes()))
    }
}

impl Status {
    #[inline(always)]
    fn place(field: Field) -> usize {
        field as usize + if dialect().is_open_mpi { 0 } else { 2 }
    }

    pub fn empty() -> Self {
        Self::default().with(Field::Source, dialect().any_source).with(Field::Tag, ANY_TAG)
    }

    pub fn from_nobody() -> Self {
        Self::empty().with(Field::Source, dialect().null_process)
    }

    pub fn get(&self, field: Field) -> i32 {
        self.0[Self::place(field)]
    }

    #[inline(always)]
    pub fn with(mut self, field: Field, value: i32) -> Self {
        self.0[Self::place(field)] = value;
        self
    }

    pub fn read(place: Word) -> Self {
        Self(std::array::from_fn(
            |index| if 4 * index < dialect().status_bytes() { place.plus(4 * index).read() } else { 0 },
        ))
    }

    /// A copy of one that the guest has just [written](Word::read_fresh), field by field.
    #[inline(always)]
    pub fn fresh(&self) -> Self {
        Self(self.0.each_ref().map(|field| Word::from(field).read_fresh()))
    }

    /// Only a call that completes several requests sets the error field.
    #[inline(always)]
    pub fn write(self, place: Option<Word>, error: Option<i32>) {
        let Some(place) = place else { return };
        let error_place = place.plus(4 * Self::place(Field::Error));
        let error = error.unwrap_or_else(|| error_place.read());
        match (self.0, dialect().is_open_mpi) {
            (fields, true) => place.write(fields),
            ([fields @ .., _], false) => place.write(fields),
        }
        error_place.write(error);
    }
}
