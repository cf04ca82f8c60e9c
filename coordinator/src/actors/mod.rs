//! The leader's actors: one Fleet actor, which alone owns the engine, and a Link for each node.

mod commands;
mod fleet;
mod handle;
mod heap;
mod keys;
mod link;
mod published;
mod resources;

pub use commands::Steering;
pub use handle::FleetHandle;
pub use resources::{ActorResources, Threads};
