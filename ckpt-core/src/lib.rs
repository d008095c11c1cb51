//! The image of a job, and how each kind of resource is captured and restored.
//!
//! [`freeze`] parks the job's threads in the agent, [`capture`] describes each process through [`remote`] calls, and
//! [`contents`] moves the bytes. Restoring uses the same calls on new processes, which the `restart` crate makes.

pub mod agent;
pub mod arch;
pub mod capture;
pub mod console;
pub mod contents;
pub mod descriptors;
mod elf;
pub mod fault;
pub mod files;
pub mod freeze;
pub mod guest_code;
pub mod image;
pub mod ipc;
pub mod journal;
pub mod listener;
pub mod memory;
pub mod own_calls;
pub mod proc;
pub mod process;
pub mod remote;
pub mod restore;
pub mod sys;
pub mod types;
pub mod witness;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
