//! Work on a file system that may hang. It runs on a thread of its own, which is left behind if it gets nowhere.

use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::Context;
use crate::{Error, Result, lock};

/// Runs one piece of work at a time, so a hung file system costs one thread however often it is tried.
#[derive(Default)]
pub struct Errand {
    /// The work that has been given up on. Nothing is ever sent.
    stuck: Option<(Receiver<()>, Pulse)>,
}

/// When some work last got anywhere.
#[derive(Clone)]
pub struct Pulse(Arc<Mutex<Instant>>);

impl Default for Pulse {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }
}

impl Pulse {
    /// The work has got further.
    pub fn beat(&self) {
        *lock(&self.0) = Instant::now();
    }

    /// Whether the thread ends before it has been still for `patience`.
    fn sees_end(&self, ended: &Receiver<()>, patience: Duration) -> bool {
        loop {
            let left = patience.saturating_sub(lock(&self.0).elapsed());
            match ended.recv_timeout(left) {
                Err(RecvTimeoutError::Timeout) if left.is_zero() => return false,
                Err(RecvTimeoutError::Timeout) => {}
                _ => return true,
            }
        }
    }
}

impl Errand {
    /// Fails with [`Error::Stalled`], which names `place`, if this work or the last has been still for `patience`.
    pub fn run<T: Send + 'static>(
        &mut self,
        place: &Path,
        patience: Duration,
        work: impl FnOnce(&Pulse) -> T + Send + 'static,
    ) -> Result<T> {
        let stalled = || Error::Stalled { path: place.into(), seconds: patience.as_secs() };
        if self.stuck.as_ref().is_some_and(|(ended, pulse)| !pulse.sees_end(ended, patience)) {
            return Err(stalled());
        }
        let ((running, ended), pulse) = (channel(), Pulse::default());
        let beating = pulse.clone();
        let thread = thread::Builder::new().name("ckpt-errand".into()).spawn(move || {
            let _running = running;
            work(&beating)
        });
        let thread = thread.cannot("start a thread for", place)?;
        self.stuck = (!pulse.sees_end(&ended, patience)).then_some((ended, pulse));
        match self.stuck {
            Some(_) => Err(stalled()),
            None => Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_work_starts_beside_work_that_is_stuck() {
        let (mut errand, place, (release, released)) = (Errand::default(), Path::new("disk"), channel::<()>());
        let brief = Duration::from_millis(10);
        assert!(matches!(errand.run(place, brief, move |_| released.recv()), Err(Error::Stalled { .. })));
        assert!(errand.run(place, brief, |_| unreachable!()).is_err_and(|error| !error.is_damage()));
        drop(release);
        assert_eq!(errand.run(place, Duration::MAX, |_| 7).unwrap(), 7);
    }
}
