//! What the coordinator's API takes from people, and shows them.

pub mod absence;
pub mod access;
pub mod backups;
pub mod certificates;
pub mod coordinators;
pub mod explanation;
pub mod plan;
pub mod recovery;
pub mod requests;
pub mod runs;
pub mod secrets;
pub mod status;
pub mod upkeep;
