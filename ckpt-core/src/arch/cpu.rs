//! The instruction sets that a job may have chosen to use.

use minicbor::{Decode, Encode};
use std::arch::is_x86_feature_detected;
use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeSet;
use std::str::FromStr;

const MASK: &str = "glibc.cpu.hwcaps=";
const MASK_BEFORE_2_29: &str = "glibc.tune.hwcaps=";

macro_rules! detected {
    ($($feature:tt)*) => {
        [$(($feature, is_x86_feature_detected!($feature))),*]
    };
}

/// This processor's features, by the names that compilers use. Libraries pick their code once, at start-up, so a job
/// may use any of these at any later time.
pub fn features() -> BTreeSet<String> {
    let common = detected!(
        "sse3" "ssse3" "sse4.1" "sse4.2" "popcnt" "cmpxchg16b" "aes" "pclmulqdq" "rdrand" "rdseed" "sha" "movbe" "adx"
        "lzcnt" "bmi1" "bmi2" "f16c" "fma" "xsavec" "avx" "avx2" "avxvnni" "avxifma" "gfni" "vaes" "vpclmulqdq" "rtm"
        "avx512f" "avx512cd" "avx512bw" "avx512dq" "avx512vl" "avx512ifma" "avx512vbmi" "avx512vbmi2" "avx512vnni"
        "avx512bitalg" "avx512vpopcntdq" "avx512bf16" "avx512fp16"
    );
    let tiles = ("amx-tile", __cpuid_count(7, 0).edx >> 24 & 1 != 0);
    common.into_iter().chain([tiles]).filter(|(_, present)| *present).map(|(name, _)| name.to_owned()).collect()
}

/// An x86-64 level that a job is kept to, so that it can move to older processors.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Encode, Decode)]
#[cbor(index_only)]
pub enum Level {
    #[n(2)]
    V2,
    #[n(3)]
    V3,
    #[n(4)]
    V4,
}

impl Level {
    pub fn features(self) -> BTreeSet<String> {
        let added = [
            (Self::V2, "sse3 ssse3 sse4.1 sse4.2 popcnt cmpxchg16b"),
            (Self::V3, "avx avx2 bmi1 bmi2 f16c fma lzcnt movbe"),
            (Self::V4, "avx512f avx512bw avx512cd avx512dq avx512vl"),
        ];
        added
            .into_iter()
            .filter(|(level, _)| *level <= self)
            .flat_map(|(_, names)| names.split(' '))
            .map(str::to_owned)
            .collect()
    }

    /// The variables that keep glibc, OpenBLAS, MKL and oneDNN to this level.
    pub fn environment(self) -> Vec<(&'static str, String)> {
        // The dynamic linker then saves registers in the one layout that all processors share.
        let masked = [
            (Self::V4, "-RTM,-XSAVE,-XSAVEC"),
            (Self::V3, "-AVX512F,-AVX512BW,-AVX512CD,-AVX512DQ,-AVX512VL"),
            (Self::V2, "-AVX,-AVX2,-BMI1,-BMI2,-FMA,-FMA4,-LZCNT,-MOVBE,-AVX_Fast_Unaligned_Load"),
            // The names that glibc heeds before 2.33.
            (Self::V3, "-AVX512F_Usable,-AVX512DQ_Usable"),
            (Self::V2, "-AVX_Usable,-AVX2_Usable,-FMA_Usable,-FMA4_Usable"),
        ];
        let masked: Vec<&str> =
            masked.into_iter().filter(|(level, _)| self <= *level).map(|(_, names)| names).collect();
        let earlier = std::env::var("GLIBC_TUNABLES").map(|earlier| earlier + ":").unwrap_or_default();
        let [openblas, mkl, onednn] = match self {
            Self::V2 => ["Nehalem", "SSE4_2", "SSE41"],
            Self::V3 => ["Haswell", "AVX2", "AVX2"],
            Self::V4 => ["SkylakeX", "AVX512", "AVX512_CORE"],
        };
        let mut variables = vec![
            ("GLIBC_TUNABLES", format!("{earlier}{MASK}{0}:{MASK_BEFORE_2_29}{0}", masked.join(","))),
            ("OPENBLAS_CORETYPE", openblas.into()),
            ("MKL_ENABLE_INSTRUCTIONS", mkl.into()),
            ("ONEDNN_MAX_CPU_ISA", onednn.into()),
        ];
        // Before 2.33 the linker cannot be kept to that layout, but it saves no registers if it binds everything at once.
        // SAFETY: it gives a constant string.
        let version = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
        variables.extend((version < c"2.33").then(|| ("LD_BIND_NOW", "1".into())));
        variables
    }

    /// Whether a program that started with this environment has been kept to a level.
    pub fn is_set_in(entries: &[u8]) -> bool {
        memchr::memmem::find(entries, MASK.as_bytes()).is_some()
    }
}

impl FromStr for Level {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let levels = [("x86-64-v2", Self::V2), ("x86-64-v3", Self::V3), ("x86-64-v4", Self::V4)];
        let found = levels.into_iter().find(|(own, _)| name.trim().eq_ignore_ascii_case(own));
        let (_, level) = found.ok_or("write x86-64-v2, x86-64-v3 or x86-64-v4")?;
        missing(&level.features()).map_or(Ok(level), |missing| Err(format!("this processor lacks {missing}")))
    }
}

/// Those of `wanted` that this processor lacks, if there are any.
pub fn missing(wanted: &BTreeSet<String>) -> Option<String> {
    let missing: Vec<String> = wanted.difference(&features()).cloned().collect();
    (!missing.is_empty()).then(|| missing.join(", "))
}

/// Whether a dynamic linker that started on a processor with `earlier` would overrun its stack on this one. Without
/// `xsavec` it saves every register that there is, in the space that the earlier ones took.
pub fn has_more_registers(earlier: &BTreeSet<String>) -> bool {
    !earlier.contains("xsavec") && !earlier.contains("avx512f") && features().contains("avx512f")
}
