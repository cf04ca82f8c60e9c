//! What the HTTP servers of both daemons share.

pub mod address;
pub mod handlers;
pub mod limits;
pub mod metrics;
mod openapi;
pub mod server;
