//! Brings in the shim when a program starts MPI.
//!
//! The first instructions of the library's `MPI_Init` are replaced, rather than its symbol interposed. That catches
//! every way of reaching it, and shows no MPI to a program that has none.

use crate::hooks::{signals, tell};
use crate::library::{self, Library, libraries};
use crate::patch::overwrite;
use crate::sys::sys;
use crate::{STATE, arch};
use ckpt_abi::arch::far_jump;
use ckpt_abi::mpi::{Door, GUEST, Header, SHIM_ENTRY, SHIM_NAME, SHIMMED, UNSHIMMED, UNUSED};
use ckpt_abi::notice::{Notice, SHIM};
use core::mem::transmute;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

type Start = extern "C" fn(u64, u64, u64, u64) -> i32;
/// Takes an address in the MPI library and a thread level; or 0 and then 0 when another library has been loaded, or 1 to
/// have the library make progress.
type Adopt = extern "C" fn(u64, i32);

const THREAD_SINGLE: i32 = 0;
const THREAD_MULTIPLE: i32 = 3;
const STARTS: [(&[u8], Start); 3] =
    [(b"PMPI_Init", start::<0>), (b"PMPI_Init_thread", start::<1>), (b"PMPI_Session_init", start::<2>)];

/// The address of each of [`STARTS`], and the bytes that were there.
static REPLACED: [[AtomicU64; 3]; 3] = [const { [const { AtomicU64::new(0) }; 3] }; 3];
static ADOPT: AtomicU64 = AtomicU64::new(0);

pub fn at_start() {
    if !watch_library() {
        library::on_load(loaded);
    }
}

extern "C" fn loaded() {
    match (library::is_consistent(), STATE.mpi.load(Relaxed)) {
        (true, UNUSED) => _ = watch_library(),
        // SAFETY: the shim has been loaded, and this is its entry.
        (true, SHIMMED) => unsafe { transmute::<u64, Adopt>(ADOPT.load(Relaxed))(0, 0) },
        _ => {}
    }
}

/// Says whether the program uses MPI.
pub fn poke() -> bool {
    let is_shimmed = STATE.mpi.load(Relaxed) == SHIMMED;
    // SAFETY: the shim has been loaded, and this is its entry.
    is_shimmed.then(|| unsafe { transmute::<u64, Adopt>(ADOPT.load(Relaxed))(0, 1) }).is_some()
}

fn watch_library() -> bool {
    let is_mpi = |library: &Library| library.address(STARTS[0].0).is_some();
    let Some(library) = libraries(&[b"libmpi"]).find(is_mpi) else { return false };
    for ((name, hook), replaced) in STARTS.iter().zip(&REPLACED) {
        let (address, jump) = (library.address(name).unwrap_or(0), far_jump(*hook as usize as u64));
        replaced[0].store(address, Relaxed);
        // SAFETY: each of these functions is longer than 16 bytes, and none has been called yet.
        unsafe {
            if address != 0 && *(address as *const [u8; 14]) != jump {
                let words = (address as *const [u64; 2]).read_unaligned();
                replaced[1..].iter().zip(words).for_each(|(kept, word)| kept.store(word, Relaxed));
                overwrite(address, &jump);
            }
        }
    }
    true
}

extern "C" fn start<const WHICH: usize>(first: u64, second: u64, third: u64, fourth: u64) -> i32 {
    STATE.mpi.store(UNSHIMMED, Relaxed);
    for [address, low, high] in REPLACED.each_ref().map(|words| words.each_ref().map(|word| word.load(Relaxed))) {
        if address != 0 {
            // SAFETY: these bytes were there before.
            unsafe { overwrite(address, &(u128::from(high) << 64 | u128::from(low)).to_le_bytes()) };
        }
    }
    let function = REPLACED[WHICH][0].load(Relaxed);
    if let Some(adopt) = load_shim() {
        ADOPT.store(adopt as usize as u64, Relaxed);
        STATE.mpi.store(SHIMMED, Relaxed);
        signals::wrap_all();
        library::on_load(loaded);
        adopt(function, [THREAD_SINGLE, third as i32, THREAD_MULTIPLE][WHICH]);
    }
    // SAFETY: the program has called this function with these arguments.
    unsafe { transmute::<u64, Start>(function)(first, second, third, fourth) }
}

/// The supervisor writes it into a file of ours.
fn load_shim() -> Option<Adopt> {
    let find = |name| libraries(&[b"libc.so.6", b"libc-2.", b"libdl"]).find_map(|library| library.address(name));
    // Before glibc 2.34, a program that has not loaded libdl has only libc's own versions.
    let find = |name, private| find(name).or_else(|| find(private));
    // The linker knows a library by its path, and the program may load one of its own through the same number.
    let mut path = *b"/proc/self/fd/././.\0\0\0\0\0\0\0\0\0\0\0\0";
    // SAFETY: the functions are libc's, and each string ends with a zero.
    unsafe {
        let open = transmute::<u64, extern "C" fn(*const u8, i32) -> u64>(find(b"dlopen", b"__libc_dlopen_mode")?);
        let look_up =
            transmute::<u64, extern "C" fn(u64, *const u8) -> Option<Adopt>>(find(b"dlsym", b"__libc_dlsym")?);
        let file = u32::try_from(sys!(SYS_memfd_create, SHIM_NAME.as_ptr(), libc::MFD_CLOEXEC)).ok()?;
        let digits = file.checked_ilog10().unwrap_or(0);
        path[19] = b'/';
        for (place, power) in path[20..].iter_mut().zip((0..=digits).rev()) {
            *place = b'0' + (file / 10u32.pow(power) % 10) as u8;
        }
        let mut shim = 0;
        // A supervisor that has restarted the process since may have lost the first notice.
        for _ in 0..2 {
            if shim == 0 {
                tell(Notice { kind: SHIM, detail: file as i32, directories: [0; 2] }, [&[], &[]]);
                shim = open(path.as_ptr(), libc::RTLD_NOW);
            }
        }
        sys!(SYS_close, file);
        if shim == 0 { None } else { look_up(shim, SHIM_ENTRY.as_ptr().cast()) }
    }
}

/// Where a signal has found a thread.
pub enum Whereabouts {
    Program,
    /// It is the program's, and inside the guest.
    Visiting(&'static Door),
    /// It is one of the guest's own.
    Guest,
}

pub fn whereabouts(stack: u64) -> Whereabouts {
    // SAFETY: it only asks whether the page is mapped.
    if STATE.mpi.load(Relaxed) != SHIMMED || unsafe { sys!(SYS_msync, GUEST.start, 1, libc::MS_ASYNC) } != 0 {
        return Whereabouts::Program;
    }
    if GUEST.contains(&stack) {
        return Whereabouts::Guest;
    }
    // SAFETY: the guest is there, and all the header's fields are atomic.
    let door = unsafe { &*(GUEST.start as *const Header) }.visited_by(arch::thread_pointer());
    door.map_or(Whereabouts::Program, Whereabouts::Visiting)
}
