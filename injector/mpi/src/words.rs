//! Arguments as the machine passes them. Every parameter of every MPI function fits one word.

use std::ffi::CStr;

/// A Fortran binding has the most: 13, and its error code.
pub const MAX_ARGS: usize = 14;

pub type Args = [Word; MAX_ARGS];

/// An integer, a handle or an address. One that holds an `int` may have anything in its upper half.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Word(pub usize);

impl Word {
    pub fn int(self) -> i32 {
        self.0 as i32
    }

    pub fn wide(self) -> i64 {
        self.0 as i64
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// Here and below, the MPI standard says what the program has put at the address.
    pub fn read<T: Copy>(self) -> T {
        // SAFETY: the library would read the same.
        unsafe { (self.0 as *const T).read_unaligned() }
    }

    /// Reads exactly this much. A load that spans more than one recent store waits until all earlier stores are seen by
    /// other cores, which after a send takes as long as the message does.
    #[inline(always)]
    pub fn read_fresh<T: Copy>(self) -> T {
        // SAFETY: the caller has just had this written, at an address that suits it.
        unsafe { (self.0 as *const T).read_volatile() }
    }

    /// The word itself, [read exactly](Self::read_fresh).
    #[inline(always)]
    pub fn fresh(&self) -> Self {
        Self::from(self).read_fresh()
    }

    pub fn write<T: Copy>(self, value: T) {
        // SAFETY: the library would write the same.
        unsafe { (self.0 as *mut T).write_unaligned(value) }
    }

    pub fn bytes<'a>(self, length: usize) -> &'a [u8] {
        // SAFETY: the library would read the same.
        if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.0 as *const u8, length) } }
    }

    pub fn string<'a>(self) -> &'a CStr {
        // SAFETY: the library would read the same.
        if self.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0 as *const _) } }
    }

    /// Calls the function at this address. One that has fewer parameters ignores the rest.
    #[inline(always)]
    pub fn call(self, args: &[Word]) -> Word {
        type Few = extern "C" fn(Word, Word, Word, Word, Word, Word) -> Word;
        type Some = extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word) -> Word;
        #[rustfmt::skip]
        type Many =
            extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) -> Word;
        let at = |index: usize| args.get(index).copied().unwrap_or_default();
        // SAFETY: the address is that of a function of the library's, or of one that the program has given it.
        unsafe {
            match args.len() {
                ..=6 => std::mem::transmute::<usize, Few>(self.0)(at(0), at(1), at(2), at(3), at(4), at(5)),
                7 | 8 => {
                    std::mem::transmute::<usize, Some>(self.0)(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7))
                }
                #[rustfmt::skip]
                _ => std::mem::transmute::<usize, Many>(self.0)(
                    at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9), at(10), at(11), at(12),
                ),
            }
        }
    }
}

macro_rules! from_integers {
    ($($kind:ty),*) => {$(
        impl From<$kind> for Word {
            fn from(value: $kind) -> Self {
                Self(value as usize)
            }
        }
    )*};
}
from_integers!(i32, u32, i64, u64, usize, bool);

impl<T: ?Sized> From<&T> for Word {
    fn from(value: &T) -> Self {
        Self(std::ptr::from_ref(value).cast::<u8>().expose_provenance())
    }
}

impl<T: ?Sized> From<&mut T> for Word {
    fn from(value: &mut T) -> Self {
        Self(std::ptr::from_mut(value).cast::<u8>().expose_provenance())
    }
}

macro_rules! words {
    ($($arg:expr),* $(,)?) => { [$($crate::words::Word::from($arg)),*] };
}
pub(crate) use words;
