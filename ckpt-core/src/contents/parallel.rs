//! Shares work among threads that end with it. A pool would not survive the `fork`s of a restart.

use anyhow::Result;
use std::sync::{LazyLock, Mutex};
use std::thread;

/// The cores that this process may use. Asking reads several files.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Works on each item with one of up to `threads` threads, each of which has a state from `start`.
/// The first error ends the work.
pub fn each<T, S>(
    items: impl ExactSizeIterator<Item = T> + Send,
    threads: usize,
    start: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, T) -> Result<()> + Sync,
) -> Result<()> {
    let helpers = threads.min(items.len()).saturating_sub(1);
    let items = Mutex::new(Some(items));
    let next = || items.lock().ok()?.as_mut()?.next();
    let run = || {
        let mut state = start();
        std::iter::from_fn(next)
            .try_for_each(|item| work(&mut state, item))
            .inspect_err(|_| _ = items.lock().map(|mut items| items.take()))
    };
    thread::scope(|scope| {
        // A job at its limit of processes leaves fewer threads to be had.
        let helpers: Vec<_> =
            (0..helpers).map_while(|_| thread::Builder::new().spawn_scoped(scope, run).ok()).collect();
        let own = run();
        helpers
            .into_iter()
            .try_for_each(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .and(own)
    })
}
