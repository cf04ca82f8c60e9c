//! The host names that a replica knows. Each stands for an address that exists nowhere, and the kernel
//! turns a connection to that into one to the local proxy, or to a peer.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::Slot;
use crate::spec::route::Host;

/// It is reserved, so no real host has such an address.
pub const NETWORK: &str = "240.0.0.0/8";
const FIRST_BYTE: u8 = 240;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NamedAddress {
    pub names: Vec<Host>,
    pub address: Ipv4Addr,
    /// The first that matches counts. Any other connection is refused.
    pub forwards: Vec<Forward>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Forward {
    pub from: Dialled,
    pub to: SocketAddrV4,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Dialled {
    Tcp(u16),
    /// For a service whose port has no number.
    AnyTcp,
    Udp(u16),
}

impl Forward {
    /// `None` for IPv6, to which the kernel cannot turn a connection of IPv4.
    pub fn new(from: Dialled, to: SocketAddr) -> Option<Self> {
        let SocketAddr::V4(to) = to else { return None };
        Some(Self { from, to })
    }
}

/// Made from a port that the node has given out, so it is unique there for as long as it is needed.
pub fn address_of_service(local_port: u16) -> Ipv4Addr {
    address_of_peer(Slot(0), local_port)
}

/// As the replica that has `own_port` knows it.
pub fn address_of_peer(slot: Slot, own_port: u16) -> Ipv4Addr {
    let [high, low] = own_port.to_be_bytes();
    Ipv4Addr::new(FIRST_BYTE, slot.0 as u8, high, low)
}
