//! The one address on which a daemon listens.

use std::net::{IpAddr, SocketAddr, TcpListener};

use anyhow::{Context, ensure};
pub use shared::base::address::is_private;

pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    ensure!(
        !address.ip().is_unspecified(),
        "{} is every interface; give this host's one fleet address",
        address.ip()
    );
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

/// Whether this host has the address.
pub fn is_own(address: IpAddr) -> bool {
    std::net::UdpSocket::bind((address, 0)).is_ok()
}

/// Each address of an interface that is up, with its name.
pub fn of_interfaces() -> anyhow::Result<Vec<(String, IpAddr)>> {
    let all = nix::ifaddrs::getifaddrs().context("cannot list this host's addresses")?;
    let up = all.filter(|it| it.flags.contains(nix::net::if_::InterfaceFlags::IFF_UP));
    let addresses = up.filter_map(|it| {
        let v4 = it.address?.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        let address = v4.or(it.address?.as_sockaddr_in6().map(|v6| v6.ip().into()))?;
        Some((it.interface_name, address))
    });
    Ok(addresses.collect())
}
