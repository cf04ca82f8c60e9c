//! What an operator wants: the model that a fleet file is read into.

pub mod acme;
pub mod backup;
pub mod container;
pub mod edge;
pub mod group;
pub mod host_mount;
pub mod image;
pub mod job;
pub mod placement;
pub mod port;
pub mod release;
pub mod route;
pub mod rule;
pub mod sandbox;
pub mod secret;
pub mod service;
pub mod settings;
pub mod template;
pub mod traffic;
pub mod volume;
