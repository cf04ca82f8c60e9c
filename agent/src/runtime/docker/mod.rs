//! Containers, through the Docker Engine API.
//!
//! A container's keeper runs a small shim as its program, so logs, adoption and stopping work
//! as they do for a process.

pub mod archive;
pub mod attachment;
pub mod container;
pub mod container_shim;
mod create;
mod deaf;
mod engine;
pub(crate) mod exec;
mod image_check;
pub(crate) mod image_volumes;
mod images;
mod network;
mod sandbox;
pub(super) mod shipped_files;

use std::net::IpAddr;

pub(super) use create::Creation;
pub use engine::{DEFAULT_SOCKET, Docker};
pub use images::{Images, Receipt};
pub use network::Holders;

/// The host's address on Docker's default bridge.
pub fn bridge_address() -> Option<IpAddr> {
    let bridge = nix::ifaddrs::getifaddrs().ok()?.filter(|it| it.interface_name == "docker0");
    bridge.filter_map(|it| Some(it.address?.as_sockaddr_in()?.ip().into())).next()
}

/// This host's, as images name it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

/// Of a container's `user`, the parts that are numbers. Only its image knows what a name means.
fn numeric_ids(user: &str) -> (Option<u32>, Option<u32>) {
    let mut ids = user.split(':').map(|id| id.parse().ok());
    (ids.next().flatten(), ids.next().flatten())
}
