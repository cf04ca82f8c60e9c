//! What the node keeps for its replicas, beyond their own folders.

pub mod artifacts;
pub mod log_archive;
pub mod rsync;
pub mod volumes;
