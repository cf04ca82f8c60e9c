//! What changes the fleet with no operator.

pub mod acme;
pub mod groups;
pub mod leadership;
pub mod shutdown;
