//! The words that every part of Tidewall shares. Nothing here does I/O or reads a clock.

pub mod digest;
pub mod edge;
pub mod explanation;
pub mod fleet_file;
pub mod ids;
pub mod placement;
pub mod plan;
pub mod provider;
pub mod proxy;
pub mod route;
pub mod service;
pub mod settings;
pub mod status;
pub mod template;
pub mod text;
pub mod traffic;
pub mod units;
pub mod volume;
pub mod wire;
