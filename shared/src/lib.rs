//! The words that every part of Tidewall shares. Nothing here does I/O or reads a clock.

pub mod access;
pub mod acme;
mod canonical;
pub mod credentials;
pub mod digest;
pub mod edge;
pub mod env_file;
pub mod explanation;
pub mod flaw;
pub mod fleet_file;
pub mod group;
pub mod ids;
pub mod image;
pub mod job;
pub mod placement;
pub mod plan;
pub mod provider;
pub mod proxy;
pub mod recovery;
pub mod release;
pub mod route;
pub mod schedule;
pub mod secret;
pub mod service;
pub mod settings;
pub mod signal;
pub mod status;
pub mod template;
pub mod text;
pub mod traffic;
pub mod units;
pub mod upkeep;
pub mod url;
pub mod volume;
pub mod wire;

#[doc(hidden)]
pub use schemars;
