//! What the coordinator knows: the stored records, and what nodes and providers have reported.
//! Nothing here does I/O or reads a clock.

pub mod fleet;
pub mod observed;
pub mod records;
