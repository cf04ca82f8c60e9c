//! What the daemons and the CLI need to reach and trust each other, and to keep what they receive.

pub mod address;
pub mod address_list;
pub mod ballast;
pub mod blobs;
pub mod ca;
pub mod certificate;
pub mod client;
pub mod disk;
pub mod envelope;
pub mod identity;
pub mod in_flight;
pub mod limits;
pub mod live;
pub mod metrics;
mod openapi;
pub mod registry_login;
pub mod routes;
pub mod server;
pub mod site_certificate;
pub mod systemd;
pub mod tls;
pub mod token;

/// Bytes from the operating system's generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always has a random number generator");
    bytes
}

pub fn random_bits() -> u64 {
    u64::from_le_bytes(random_bytes())
}
