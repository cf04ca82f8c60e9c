//! What is wanted and what was seen, put together for people. Nothing here writes.

mod certificates;
mod explain;
mod mesh;
mod nodes;
pub mod offline;
mod operations;
mod risks;
mod runs;
mod services;
pub mod sources;
pub mod status;
mod upkeep;
mod volumes;
