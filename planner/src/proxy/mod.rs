//! What each proxy should serve, and how it gets there from what it has.

pub(crate) mod certificates;
pub mod diff;
pub mod render;
pub mod routing;
pub mod tallies;
