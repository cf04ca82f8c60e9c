//! Damaged and arbitrary input for the parsers of what people write: an error, never a panic.
//!
//! Plans, wire messages and backups are in `tests/simulation/messages.rs`, which has real ones to
//! damage. HAProxy's replies and the frames of a volume's copy are in the agent's own tests.

mod fleet_files;
mod values;
