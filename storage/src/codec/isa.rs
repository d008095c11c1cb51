//! The choice of instructions at run time.
//!
//! Each transform is written once, as plain loops over fixed-size arrays, and [`Isa::run`] compiles it once for each
//! instruction set. Only the interleaving of bytes, which compilers do not vectorise reliably, is spelt out.

#![allow(unsafe_code)]

pub(super) const ROW_BYTES: usize = 32;
/// As many bytes as a vector register holds.
pub(super) type Row = [u8; ROW_BYTES];

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub(super) struct Isa(Kind);

#[derive(Clone, Copy)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
}

impl Isa {
    pub const PORTABLE: Self = Self(Kind::Portable);

    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self(Kind::Avx2);
        }
        Self::PORTABLE
    }

    /// Calls `work` with this set as a constant. Only code that is inlined into `work` uses the set's instructions.
    #[inline(always)]
    pub fn run<T>(self, work: impl FnOnce(Self) -> T) -> T {
        match self.0 {
            Kind::Portable => work(Self::PORTABLE),
            // SAFETY: only `best` chooses this kind, having detected the feature.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { avx2::run(work) },
        }
    }

    /// Takes bytes from the two rows in turn.
    #[inline(always)]
    pub fn zip(self, rows: [Row; 2]) -> [Row; 2] {
        match self.0 {
            Kind::Portable => {
                let mut zipped = [[0; ROW_BYTES]; 2];
                for (at, pair) in zipped.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
                    *pair = [rows[0][at], rows[1][at]];
                }
                zipped
            }
            // SAFETY: as in `run`.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { avx2::zip(rows) },
        }
    }

    /// The inverse of `zip`.
    #[inline(always)]
    pub fn unzip(self, zipped: [Row; 2]) -> [Row; 2] {
        match self.0 {
            Kind::Portable => {
                let mut rows = [[0; ROW_BYTES]; 2];
                for (at, pair) in zipped.as_flattened().as_chunks().0.iter().enumerate() {
                    [rows[0][at], rows[1][at]] = *pair;
                }
                rows
            }
            // SAFETY: as in `run`.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { avx2::unzip(zipped) },
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use zerocopy::transmute;

    use super::{Isa, Kind, Row};

    #[target_feature(enable = "avx2")]
    pub fn run<T>(work: impl FnOnce(Isa) -> T) -> T {
        work(Isa(Kind::Avx2))
    }

    /// Swaps the middle quarters of a vector, since unpacking and packing treat each half on its own.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn cross(vector: __m256i) -> __m256i {
        _mm256_permute4x64_epi64::<0b11_01_10_00>(vector)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn zip(rows: [Row; 2]) -> [Row; 2] {
        let [a, b]: [__m256i; 2] = transmute!(rows);
        let (a, b) = (cross(a), cross(b));
        transmute!([_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)])
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn unzip(zipped: [Row; 2]) -> [Row; 2] {
        let [a, b]: [__m256i; 2] = transmute!(zipped);
        let low = _mm256_set1_epi16(0xff);
        let even = _mm256_packus_epi16(_mm256_and_si256(a, low), _mm256_and_si256(b, low));
        let odd = _mm256_packus_epi16(_mm256_srli_epi16::<8>(a), _mm256_srli_epi16::<8>(b));
        transmute!([cross(even), cross(odd)])
    }
}
