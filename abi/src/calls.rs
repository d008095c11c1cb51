//! What passes between the supervisor and a program that makes calls of its own: one byte at a time.

/// The events of `ckpt_on`.
pub const BEFORE: u64 = 0;
pub const CONTINUING: u64 = 1;
pub const RESTARTED: u64 = 2;

/// To a [liaison](crate::notice::LIAISON), which sends each of the others back when it has done that.
pub const GREETING: u8 = b'g';
/// Waits until the process has no hold, and lets none begin.
pub const CLOSE: u8 = b'c';
pub const ANNOUNCE: u8 = b'a';
pub const OPEN: u8 = b'o';

/// To a [caller](crate::notice::CALL): the next checkpoint is its own. It sends this back.
pub const ACCEPTED: u8 = b'A';
pub const SAVED: u8 = b'S';
pub const FAILED: u8 = b'F';

/// How many ranges a process may exclude.
pub const EXCLUSIONS: usize = 256;
