//! What the daemons and the CLI need to reach and trust each other.

pub mod client;
pub mod http;
pub mod pki;
pub mod registry_login;
pub mod routes;
pub mod systemd;
