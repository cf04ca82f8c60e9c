//! The coordinator's logic, free of I/O.
//!
//! The owner of an [`Engine`] gives it news or one command, runs [`Engine::round`], and carries out
//! the [`Effects`]. They follow the round's commit, so no order tells of a state that is not on disk.

mod absence;
mod calls;
mod contact;
mod engine;
mod hold;
mod manual;
mod messages;
mod providers;
mod reports;

pub use engine::{Effects, Engine};
pub use messages::{News, Order};
pub use providers::{ProviderAnswer, ProviderRequest};
