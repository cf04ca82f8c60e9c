//! What the daemons and the CLI keep on disk, and how it gets there whole.

pub mod ballast;
pub mod blobs;
pub mod disk;
pub mod envelope;
pub mod installer;
pub mod package;
pub mod random;
pub mod restic;
