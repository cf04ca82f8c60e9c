//! Every decision that Tidewall makes. Equal inputs give equal results: there is no I/O, no clock
//! and no unseeded randomness here.

pub mod authority;
pub mod controllers;
pub mod global_slots;
pub mod handover;
mod host_names;
pub mod leadership;
pub mod names;
pub mod operations;
pub mod placement;
mod ports;
pub mod proposal;
pub mod proxy;
pub mod recovery;
pub mod rollout;
pub mod round;
pub mod step;
mod variables;
pub mod views;
pub mod wanted;
