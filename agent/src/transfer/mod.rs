//! Copies a volume with rsync, from agent to agent.
//!
//! the target's rsync → its shim → TLS → the source's agent, if it has a grant → the source's rsync
//!
//! Each agent writes its own rsync's command line, so neither can ask the other for another folder.

pub mod rsync_shim;
pub mod source;
pub mod target;
