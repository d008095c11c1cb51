//! The guest's functions and constants, as the shim itself uses them.

use crate::dialect::{Handle, dialect};
use crate::guest::Guest;
use crate::words::Word;
use rustc_hash::FxHashMap;
use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::{LazyLock, PoisonError, RwLock, RwLockWriteGuard};

macro_rules! functions {
    ($($name:ident)*) => {
        #[allow(non_snake_case)]
        pub struct Real { $(pub $name: Word,)* }

        impl Real {
            pub fn find(guest: &Guest) -> Self {
                Self { $($name: function(guest, concat!("MPI_", stringify!($name))),)* }
            }
        }
    };
}

functions! {
    Init_thread Finalize Session_finalize Comm_rank Comm_size Comm_dup Comm_free Comm_group Comm_remote_group Comm_test_inter
    Comm_create_group Intercomm_create Comm_set_errhandler Win_set_errhandler Comm_set_info
    Comm_call_errhandler Error_string Group_incl Group_size Group_translate_ranks Group_free Topo_test Cartdim_get
    Cart_get Cart_create Graphdims_get Graph_get Graph_create Dist_graph_neighbors_count Dist_graph_neighbors
    Dist_graph_create_adjacent Isend Isend_c Issend Issend_c Irecv Irecv_c Imrecv Imrecv_c Mrecv Send Wait Iprobe Improbe
    Test Testsome Start Cancel Test_cancelled Request_free Get_elements_x Pack Recv Type_size_x
    Type_create_hindexed Type_commit Type_free Op_create Op_create_c Op_free Info_create Info_set Info_free Info_get
    Info_get_nkeys Info_get_nthkey Barrier Bcast Allgather Comm_get_attr Win_get_attr Win_create Win_create_dynamic
    Win_allocate_shared Win_shared_query Win_attach Win_fence Win_lock Win_lock_all Win_flush Win_flush_all File_open File_seek File_seek_shared
    File_get_position File_get_position_shared
}

/// Calls the guest, and gives its error code. The caller holds the gate.
macro_rules! real {
    ($mpi:expr, $name:ident $(, $arg:expr)* $(,)?) => {
        $crate::guest::call($mpi.real.$name, &$crate::words::words![$($arg),*]).int()
    };
}
pub(crate) use real;

/// A profiling tool in the program has seen the call already.
pub fn function(guest: &Guest, name: &str) -> Word {
    let symbol = |name: String| guest.symbol(&CString::new(name).unwrap_or_default());
    Some(symbol(format!("P{name}"))).filter(|found| !found.is_null()).unwrap_or_else(|| symbol(name.into()))
}

/// The program's handle for each of the guest's predefined objects and datatypes. It has a lock of its own, since a
/// reduction's function needs it while a checkpoint may be holding the gate.
static KNOWN: LazyLock<RwLock<FxHashMap<Handle, Handle>>> = LazyLock::new(RwLock::default);

pub fn known() -> RwLockWriteGuard<'static, FxHashMap<Handle, Handle>> {
    KNOWN.write().unwrap_or_else(PoisonError::into_inner)
}

pub fn known_as(real: Handle) -> Option<Handle> {
    if dialect().is_constant(real) {
        return Some(real);
    }
    KNOWN.read().unwrap_or_else(PoisonError::into_inner).get(&real).copied()
}

/// Unlike a range, it takes one comparison to look in.
#[derive(Clone, Copy, Default)]
struct Place {
    start: usize,
    length: usize,
}

/// The constants that are addresses within the library, and so differ between the program's copy and the guest.
#[derive(Default)]
pub struct Constants {
    /// Open MPI's predefined objects. The idle copy has no use for them, so each holds the address of the guest's.
    objects: Vec<(CString, Word)>,
    /// Where those lie: in the library, and in an executable that has its own copies. The standard lets a program pass
    /// anything for a handle that is not needed, and such a value must not be followed.
    places: [Place; 2],
    /// MPICH's `MPI_UNWEIGHTED` and `MPI_WEIGHTS_EMPTY`, on either side.
    weights: [[Word; 2]; 2],
}

const WEIGHTS: [&CStr; 2] = [c"MPI_UNWEIGHTED", c"MPI_WEIGHTS_EMPTY"];

fn weights(symbol: impl Fn(&CStr) -> Word) -> [Word; 2] {
    let value = |name| Some(symbol(name)).filter(|place| !place.is_null()).map(Word::read).unwrap_or_default();
    if dialect().is_open_mpi { [Word(2), Word(3)] } else { WEIGHTS.map(value) }
}

impl Constants {
    /// `data` are the names and sizes of the library's variables, and `library` is where it is mapped.
    pub fn new<'a>(
        data: impl Iterator<Item = (&'a str, u64)>,
        library: Range<usize>,
        symbol: impl Fn(&CStr) -> Word,
    ) -> Self {
        let is_predefined = |(name, size): &(&str, u64)| {
            ["ompi_mpi_", "ompi_request_null", "ompi_message_n"].iter().any(|prefix| name.starts_with(prefix))
                && *size >= 256
                && size % 256 == 0
        };
        let names = data.filter(is_predefined).filter_map(|(name, _)| CString::new(name).ok());
        let objects: Vec<_> = names.map(|name| (symbol(&name), name)).map(|(address, name)| (name, address)).collect();
        let places = [true, false].map(|inside| {
            let addresses = || objects.iter().map(|(_, at)| at.0).filter(|at| library.contains(at) == inside);
            let start = addresses().min().unwrap_or(0);
            Place { start, length: addresses().max().map_or(0, |last| last + 1 - start) }
        });
        Self { objects, places, weights: [weights(symbol), [Word(0); 2]] }
    }

    pub fn bind(&mut self, guest: &Guest) {
        let mut known = known();
        known.clear();
        for (name, address) in &self.objects {
            address.write(guest.symbol(name));
            known.insert(address.read(), Handle(address.0));
        }
        self.weights[1] = weights(|name| guest.symbol(name));
    }

    #[inline(always)]
    pub fn real(&self, handle: Handle) -> Handle {
        let [one, other] = self.places.map(|place| handle.0.wrapping_sub(place.start) < place.length);
        if one | other { Word::from(handle).read() } else { handle }
    }

    pub fn real_weights(&self, given: Word) -> Word {
        self.weights[0].iter().position(|own| *own == given).map_or(given, |index| self.weights[1][index])
    }

    pub fn real_unweighted(&self) -> Word {
        self.weights[1][0]
    }
}
