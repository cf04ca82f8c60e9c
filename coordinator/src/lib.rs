//! The coordinator: it keeps what is wanted, plans changes, and carries them out through agents.

mod actors;
mod api;
mod artifacts;
pub mod backup;
mod client_files;
mod coordinators;
mod daemon;
mod effects;
pub mod etcd;
mod ha;
mod keys;
pub mod lease;
mod settings;
mod state_dir;
pub mod store;
pub mod vault;

pub use api::openapi;
pub use client_files::{CLIENT_FILE, client_settings};
pub use daemon::run;
pub use ha::enabling::{check_vacant, take_in_files};
pub use settings::{DEFAULT_PORT, Settings};
