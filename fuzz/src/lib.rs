//! Seeded mutation of inputs, for the tests of every parser.
//!
//! `FUZZ_SCALE` multiplies the number of cases, and `FUZZ_SEED` chooses others.

mod heap;
mod mutate;

pub use heap::peak_of;

use nix::time::{ClockId, clock_gettime};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

/// What one case may take on its own thread.
const MOST_BYTES: usize = 64 << 20;
const MOST_CPU: Duration = Duration::from_secs(2);
/// Only there to turn a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(90);

/// A private directory where syncing costs nothing.
pub fn scratch() -> tempfile::TempDir {
    tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir_in("/dev/shm").unwrap()
}

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap().into()
}

/// Ends the process if the case that it was last told of takes too long.
fn watchdog(name: String) -> Sender<u64> {
    let (sender, cases) = channel();
    std::thread::spawn(move || {
        let mut case = 0;
        loop {
            match cases.recv_timeout(PATIENCE) {
                Ok(next) => case = next,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    _ = nix::unistd::write(std::io::stderr(), format!("{name}: case {case} hangs\n").as_bytes());
                    std::process::abort();
                }
            }
        }
    });
    sender
}

/// Gives `accepts` mutants of the samples, which must themselves be accepted.
///
/// Fails on a panic, on a case that takes too much time or memory, and if no mutant is refused.
pub fn run(name: &str, cases: u64, samples: &[Vec<u8>], mut accepts: impl FnMut(&[u8]) -> bool) {
    assert!(samples.iter().all(|sample| accepts(sample)), "{name}: an intact sample is refused");
    let (cases, mut random) = (cases * setting("FUZZ_SCALE"), SmallRng::seed_from_u64(setting("FUZZ_SEED")));
    let (watchdog, mut refused, mut most_bytes, mut most_cpu) = (watchdog(name.into()), 0, 0, Duration::ZERO);
    for case in 0..cases {
        let input = mutate::mutant(&samples[random.random_range(..samples.len())], &mut random);
        watchdog.send(case).unwrap();
        let began = cpu_time();
        let (verdict, bytes) = peak_of(|| catch_unwind(AssertUnwindSafe(|| accepts(&input))));
        (most_bytes, most_cpu) = (most_bytes.max(bytes), most_cpu.max(cpu_time() - began));
        refused += u64::from(!verdict.unwrap_or_else(|_| panic!("{name}: case {case} panics")));
        assert!(most_bytes <= MOST_BYTES, "{name}: case {case} takes {bytes} bytes for {} of input", input.len());
        assert!(most_cpu <= MOST_CPU, "{name}: case {case} takes {most_cpu:?}");
    }
    assert!(refused > 0, "{name}: no mutant is refused");
    println!("fuzzed {name}: {cases} cases, {refused} refused, at most {} KiB and {most_cpu:.1?}", most_bytes >> 10);
}

/// The same for a type that is decoded from CBOR. Whatever is accepted must survive being passed on.
pub fn decode<T: minicbor::Encode<()> + for<'a> minicbor::Decode<'a, ()>>(name: &str, cases: u64, samples: &[T]) {
    let encode = |value: &T| minicbor::to_vec(value).unwrap();
    run(name, cases, &samples.iter().map(encode).collect::<Vec<_>>(), |bytes| {
        let Ok(bytes) = minicbor::decode(bytes).map(|value| encode(&value)) else { return false };
        assert_eq!(encode(&minicbor::decode(&bytes).unwrap()), bytes);
        true
    });
}
