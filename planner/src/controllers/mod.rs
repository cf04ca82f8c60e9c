//! What changes the fleet with no operator. [`crate::round`] has the order in which they run.

pub mod acme;
pub(crate) mod autoscale;
pub(crate) mod cron;
pub(crate) mod failover;
pub mod groups;
pub mod shutdown;
mod submit;
pub mod tasks;
