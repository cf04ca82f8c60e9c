//! The words that every part of Tidewall shares. Nothing here does I/O or reads a clock.

pub mod api;
pub mod base;
pub mod fleet_file;
pub mod haproxy;
pub mod spec;
pub mod wire;

#[doc(hidden)]
pub use schemars;
