//! The address at which other hosts reach this one.

use std::collections::BTreeSet;
use std::net::IpAddr;

use shared::base::text::joined;
use shared::wire::mesh::{self, MeshNetwork};
use transport::http::address;

use crate::failure::Failure;

/// The mesh, and the networks of this host's own containers and virtual machines.
const INNER_INTERFACES: [&str; 8] =
    [mesh::INTERFACE, "docker", "br-", "veth", "virbr", "lxcbr", "lxdbr", "podman"];

pub fn is_inner(interface: &str) -> bool {
    INNER_INTERFACES.iter().any(|prefix| interface.starts_with(prefix))
}

pub fn check_own(address: IpAddr) -> Result<(), Failure> {
    if address.is_unspecified() || !address::is_own(address) {
        return Err(Failure::bad_input(format_args!("{address} is not an address of this host")));
    }
    Ok(())
}

pub fn check_outside(network: MeshNetwork) -> Result<(), Failure> {
    let mut all = address::of_interfaces()?.into_iter();
    match all.find(|(name, it)| name != mesh::INTERFACE && network.contains(*it)) {
        Some((name, address)) => Err(Failure::bad_input(format_args!(
            "{name} has the address {address}, which is within the mesh's {network}; choose another with --mesh-network"
        ))),
        None => Ok(()),
    }
}

pub fn private() -> Result<IpAddr, Failure> {
    choose(address::of_interfaces()?.into_iter(), false).map_err(Failure::bad_input)
}

/// For a host whose traffic is encrypted.
pub fn any() -> Result<IpAddr, Failure> {
    choose(address::of_interfaces()?.into_iter(), true).map_err(Failure::bad_input)
}

pub fn is_in_mesh() -> bool {
    nix::net::if_::if_nametoindex(mesh::INTERFACE).is_ok()
}

/// The one private address, or else the one public one, with IPv4 before IPv6.
fn choose(
    addresses: impl Iterator<Item = (String, IpAddr)>,
    may_be_public: bool,
) -> Result<IpAddr, String> {
    let usable = addresses.filter(|(interface, address)| {
        !address.is_loopback()
            && !matches!(address, IpAddr::V4(v4) if v4.is_link_local())
            && !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
            && !is_inner(interface)
    });
    let (private, public): (Vec<_>, _) =
        usable.map(|(_, it)| it).partition(|it| address::is_private(*it));
    let best = if private.is_empty() && may_be_public { public } else { private };
    let (v4, v6): (BTreeSet<_>, _) = best.into_iter().partition(IpAddr::is_ipv4);
    match &Vec::from_iter(if v4.is_empty() { v6 } else { v4 })[..] {
        [only] => Ok(*only),
        [] => Err(
            "this host has no private address, and traffic to replicas is not encrypted. Use a \
                   private network, or insist with --address; 127.0.0.1 will do for a fleet of one"
                .into(),
        ),
        several => Err(format!(
            "this host has the addresses {}; choose one with --address",
            joined(several, ", ")
        )),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_single_private_address_is_chosen() {
        let choose = |list: &str| {
            let pairs = list.split(' ').filter_map(|pair| pair.split_once('='));
            super::choose(
                pairs.map(|(name, address)| (name.into(), address.parse().unwrap())),
                list.starts_with("mesh"),
            )
            .map(|address| address.to_string())
        };
        let usual = "lo=127.0.0.1 eth0=203.0.113.9 eth0=169.254.3.3 docker0=172.17.0.1";
        assert!(choose(usual).unwrap_err().contains("no private address"));
        assert_eq!(
            choose(&format!("mesh {usual} eth0=fe80::1 tidewall0=10.213.0.1")).unwrap(),
            "203.0.113.9"
        );
        assert_eq!(choose(&format!("mesh {usual} eth1=10.0.0.1")).unwrap(), "10.0.0.1");
        assert_eq!(choose(&format!("{usual} eth1=fd00::1")).unwrap(), "fd00::1");
        assert_eq!(choose(&format!("{usual} eth1=fd00::1 eth1=10.0.0.1")).unwrap(), "10.0.0.1");
        assert!(choose("eth0=10.0.0.1 wg0=10.9.0.1").unwrap_err().contains("10.0.0.1, 10.9.0.1"));
    }
}
