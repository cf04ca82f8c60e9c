//! What the leader asks of others: agents, providers, ACME CAs and image registries.

pub mod acme;
pub mod agent;
pub mod providers;
pub mod registry;
pub mod transfers;
