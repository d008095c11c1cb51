//! The instruction sets that a job may have chosen to use.

use std::arch::is_x86_feature_detected;
use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeSet;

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
