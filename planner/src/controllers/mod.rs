//! What changes the fleet with no operator. [`crate::round`] has the order in which they run.

pub mod acme;
pub(crate) mod autoscale;
pub mod backups;
pub(crate) mod cron;
pub(crate) mod failover;
pub mod groups;
pub mod shutdown;
pub(crate) mod standbys;
mod submit;
pub mod tasks;
