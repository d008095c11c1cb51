//! What users type, and what they get.

mod crashes;
mod damage;
mod directory;
mod exit_status;
mod formats;
mod intervals;
mod manual;
mod privacy;
mod progress;
mod refusals;
mod reports;
mod resuming;
mod retention;
mod signals;
mod streams;
mod variables;
