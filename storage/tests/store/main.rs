//! The store, seen through its public interface and its directory.

mod basics;
mod damage;
mod fixture;
mod inflow;
mod keys;
mod model;
mod privacy;
mod removal;
mod sharing;
mod transfers;
