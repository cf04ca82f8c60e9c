//! What the leader asks of others: agents, providers, ACME CAs, image registries and restic.

pub mod acme;
pub mod agent;
pub mod backups;
pub mod installers;
pub mod providers;
pub mod registry;
pub mod repositories;
pub mod transfers;
pub mod underway;
