use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::CHUNK_BYTES;

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

fn wave(step: f64, len: usize) -> Vec<u8> {
    (0..).flat_map(|at| (f64::from(at) * step).sin().to_le_bytes()).take(len).collect()
}

/// Noise in which each word has only the bits of `mask`, above `base`.
fn masked(seed: u64, mask: u64, base: u64, len: usize) -> Vec<u8> {
    let mut bytes = noise(seed, len);
    for word in bytes.as_chunks_mut().0 {
        *word = (u64::from_le_bytes(*word) & mask).wrapping_add(base).to_le_bytes();
    }
    bytes
}

fn stretch() -> impl Strategy<Value = Vec<u8>> {
    let len = prop_oneof![1..100usize, 1..10_000usize, 1..=CHUNK_BYTES, (1..=64usize).prop_map(|pages| pages << 12)];
    (len, 0..6, any::<u64>(), any::<[u8; 8]>()).prop_map(|(len, kind, seed, bytes)| match kind {
        0 => noise(seed, len),
        1 => vec![bytes[0]; len],
        2 => wave(1.0 / (1 + seed % 10_000) as f64, len),
        3 => masked(seed, u64::from_le_bytes(bytes.map(|byte| (0xff_u16 >> (byte % 9)) as u8)), seed, len),
        4 => (0..).flat_map(|at: u32| at.wrapping_mul(seed as u32).to_le_bytes()).take(len).collect(),
        _ => noise(seed, 1 + usize::from(bytes[0])).into_iter().cycle().take(len).collect(),
    })
}

fn chunk() -> impl Strategy<Value = Vec<u8>> {
    vec(stretch(), 1..4).prop_map(|stretches| stretches.into_iter().flatten().take(CHUNK_BYTES).collect())
}

fn plan() -> impl Strategy<Value = Plan> {
    let planes = (select(&[Width::Four, Width::Eight]), 0..=MAX_ORDER, prop_oneof![Just(0), any::<u8>()]);
    let planes = planes.prop_map(|(width, order, zstd)| Plan::Planes { width, order, zstd });
    prop_oneof![1 => Just(Plan::Whole), 9 => planes]
}

fn decode(isa: Isa, stored: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut plain = vec![0xa5; len];
    Decoder { isa, ..Decoder::new() }.decode(stored, &mut plain).map(|()| plain)
}

fn seeded() -> Config {
    Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_sequence_of_chunks_comes_back(chunks in vec(chunk(), 1..5)) {
        let (mut encoder, mut decoder) = (Encoder::new(), Decoder::new());
        for chunk in chunks {
            let stored = encoder.encode(&chunk);
            let mut plain = vec![0xa5; chunk.len()];
            prop_assert!(stored.len() <= chunk.len());
            prop_assert!(decoder.decode(stored, &mut plain).is_some() && plain == chunk);
        }
    }

    #[test]
    fn vector_and_portable_code_agree_on_any_plan(chunk in chunk(), plan in plan()) {
        let stored = Coder::new(Isa::best()).encode(plan, &chunk).0.to_vec();
        prop_assert!(Coder::new(Isa::PORTABLE).encode(plan, &chunk).0 == stored);
        for isa in [Isa::best(), Isa::PORTABLE] {
            prop_assert!(decode(isa, &stored, chunk.len()).as_ref() == Some(&chunk));
        }
    }

    #[test]
    fn mangled_chunks_never_panic(chunk in chunk(), plan in plan(), edits in vec(any::<(Index, u8)>(), 1..12)) {
        let mut stored = Coder::new(Isa::best()).encode(plan, &chunk).0.to_vec();
        for (at, byte) in edits {
            decode(Isa::best(), &stored[..at.index(stored.len())], chunk.len());
            decode(Isa::best(), &stored, at.index(CHUNK_BYTES));
            // Half of the edits hit the first headers.
            let at = at.index(if byte % 2 == 0 { stored.len() } else { stored.len().min(12) });
            stored[at] = byte >> (byte % 8);
            decode(Isa::best(), &stored, chunk.len());
        }
    }

    #[test]
    fn garbage_never_panics(
        layout in select(&[0, 0x40, 0x43, 0x80, 0x84]),
        bytes in vec(0..10u8, 0..300),
        len in 0..9000usize,
    ) {
        decode(Isa::best(), &[&[layout], &bytes[..]].concat(), len);
    }
}

#[test]
fn each_kind_of_data_shrinks_as_it_should_after_any_other() {
    let text = (0..).flat_map(|line: u32| format!("step {line}: converged\n").into_bytes()).take(CHUNK_BYTES).collect();
    let kinds_and_percentages = [
        (noise(1, CHUNK_BYTES), 100),
        (text, 10),
        (wave(1e-4, CHUNK_BYTES), 20),
        (masked(1, 0x0000_0fff_0000_0fff, 0, CHUNK_BYTES), 39),
        (masked(1, (1 << 52) - 1, 1f64.to_bits(), CHUNK_BYTES), 82),
    ];
    let mut encoder = Encoder::new();
    for (earlier, _) in &kinds_and_percentages {
        for (chunk, percentage) in &kinds_and_percentages {
            encoder.encode(earlier);
            let len = encoder.encode(chunk).len();
            assert!(len * 100 <= percentage * CHUNK_BYTES, "{len} bytes are more than {percentage}%");
        }
    }
}

/// Round trips cannot show that encoder and decoder have changed together, which would strand stored checkpoints.
#[test]
fn the_stored_form_of_planes_stays_as_it_is() {
    let mut hasher = blake3::Hasher::new();
    let mut coder = Coder::new(Isa::best());
    let mut chunk = masked(1, 0x0001_0307_0f1f_3f7f, 0x1234_5678_9abc_def0, 10_000);
    chunk.extend((0..5000u64).flat_map(|at| (at * at * at).to_le_bytes()));
    for width in [Width::Four, Width::Eight] {
        for order in 0..=MAX_ORDER {
            for part in [&chunk[..], &chunk[10_000..]] {
                hasher.update(coder.encode(Plan::Planes { width, order, zstd: 0 }, part).0);
            }
        }
    }
    assert_eq!(&hasher.finalize().to_hex()[..16], "1b155d6a84b0d470");
}
