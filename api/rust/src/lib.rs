//! The calls that a program may make to ckpt. Without `ckpt-run`, or if linked statically, they do nothing.

mod agent;

use agent::AGENT;
use std::ffi::{c_int, c_void};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use zerocopy::FromBytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The checkpoint has failed, or the program is not under `ckpt-run`.
    Failed = -1,
    Continuing = 0,
    Restarted = 1,
}

/// Checkpoints here. Under MPI every rank calls it. Inside a hold or a hook it would wait for itself.
pub fn checkpoint() -> Outcome {
    match AGENT.as_ref().map(|agent| (agent.checkpoint)()) {
        Some(0) => Outcome::Continuing,
        Some(1) => Outcome::Restarted,
        _ => Outcome::Failed,
    }
}

/// While one exists, no checkpoint is taken and no hook runs.
#[derive(Debug)]
#[must_use = "the hold ends when this is dropped"]
pub struct Hold(());

/// Holds nest. After two minutes a waiting checkpoint fails. Not for use in a hook, since it waits for the hooks.
pub fn hold() -> Hold {
    if let Some(agent) = &*AGENT {
        (agent.hold)();
    }
    Hold(())
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(agent) = &*AGENT {
            (agent.release)();
        }
    }
}

/// Memory whose whole pages are not saved, and read as zeros after a restart.
///
/// It owns the memory, because a guard that borrowed it could be forgotten, and leave it excluded once freed.
pub struct Scratch<T> {
    items: Vec<T>,
    is_excluded: bool,
}

/// Any bytes must make a valid `T`, since an item that straddles a page's edge may be zeroed in part.
pub fn exclude<T: FromBytes>(mut items: Vec<T>) -> Scratch<T> {
    let length = size_of_val(items.as_slice());
    let is_excluded = AGENT.as_ref().filter(|_| length > 0).is_some_and(|agent| {
        // SAFETY: the range is taken back before it is freed, and is borrowed only during holds.
        unsafe { (agent.exclude)(items.as_mut_ptr().cast(), length) == 0 }
    });
    Scratch { items, is_excluded }
}

impl<T> Scratch<T> {
    /// The hold keeps a restart from changing the items behind the reference.
    ///
    /// ```compile_fail,E0505
    /// let (mut scratch, hold) = (ckpt_api::exclude(vec![0u8; 8]), ckpt_api::hold());
    /// let items = scratch.during(&hold);
    /// drop(hold);
    /// items[0] = 1;
    /// ```
    pub fn during<'a>(&'a mut self, _hold: &'a Hold) -> &'a mut [T] {
        &mut self.items
    }

    /// For use outside a hold, by code that can bear the items turning to zeros at any moment.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.items.as_mut_ptr()
    }

    /// False without `ckpt-run`, and beyond 256 ranges: the memory is then as any other.
    pub fn is_excluded(&self) -> bool {
        self.is_excluded
    }

    /// Has the items saved again.
    pub fn into_inner(mut self) -> Vec<T> {
        self.take_back();
        std::mem::take(&mut self.items)
    }

    fn take_back(&mut self) {
        if let Some(agent) = AGENT.as_ref().filter(|_| std::mem::take(&mut self.is_excluded)) {
            // SAFETY: a length of 0 only ends the exclusion.
            unsafe { (agent.exclude)(self.items.as_mut_ptr().cast(), 0) };
        }
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        self.take_back();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Before a checkpoint.
    Checkpoint = 0,
    /// After one that was taken, or has failed.
    Continue = 1,
    Restart = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooManyHooks;

impl fmt::Display for TooManyHooks {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("cannot add the hook: a process has at most 64")
    }
}

impl std::error::Error for TooManyHooks {}

/// Runs the hook at each such event, on a thread of ckpt's. A panic that unwinds out of it stops nothing.
pub fn on<F: FnMut() + Send + 'static>(event: Event, hook: F) -> Result<(), TooManyHooks> {
    unsafe extern "C" fn run<F: FnMut()>(hook: *mut c_void) {
        // SAFETY: this is the box below, and the agent runs one hook at a time.
        let hook = unsafe { &mut *hook.cast::<F>() };
        let _ = catch_unwind(AssertUnwindSafe(hook));
    }

    // Kept without the agent too, so that what it owns lives equally long either way.
    let hook = Box::into_raw(Box::new(hook));
    // SAFETY: `run` takes the hook for what it is, and the hook is never freed once the agent has it.
    if AGENT.as_ref().is_some_and(|agent| unsafe { (agent.on)(event as c_int, run::<F>, hook.cast()) } != 0) {
        // SAFETY: the agent has refused it.
        drop(unsafe { Box::from_raw(hook) });
        return Err(TooManyHooks);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_the_agent_the_calls_do_nothing() {
        assert_eq!(on(Event::Checkpoint, || std::process::abort()), Ok(()));
        let mut scratch = exclude(vec![1.0; 4096]);
        scratch.during(&hold())[0] = 2.0;
        assert_eq!(checkpoint(), Outcome::Failed);
        assert!(!scratch.is_excluded());
        assert_eq!(scratch.into_inner().iter().sum::<f64>(), 4097.0);
    }
}
