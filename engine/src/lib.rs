//! The coordinator's logic, free of I/O. A round goes:
//!
//! 1. any number of [`Engine::handle`] calls, or one command;
//! 2. [`Engine::plan`], whose writes the caller commits;
//! 3. [`Engine::act`] with the outcome, whose orders the caller sends.
//!
//! So no order ever tells of a state that is not on disk.

mod absence;
mod calls;
mod contact;
mod engine;
mod hold;
mod manual;
mod messages;
mod providers;
mod reports;

pub use engine::Engine;
pub use messages::{News, Order};
pub use providers::{Findings, ProviderRequest};
