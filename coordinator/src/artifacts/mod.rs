//! The artifacts on the coordinator's disk: copying them to its peers, and deleting them.

pub mod replication;
pub mod retention;

use shared::base::units::Size;

/// What artifacts must leave free on the disk.
pub const RESERVE: Size = Size(64 << 20);
