//! The agent's HTTP API.

mod exec;
mod logs;
mod metrics;
mod reads;
mod routes;
mod state;
mod volumes;
mod writes;

pub use routes::{admit, openapi, table};
pub use state::ApiState;
