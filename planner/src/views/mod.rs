//! What is wanted and what was seen, put together for people. Nothing here writes.

mod certificates;
pub mod explain;
pub mod offline;
mod risks;
mod runs;
pub mod sources;
pub mod status;
mod upkeep;
