//! The WireGuard mesh: what a node is told of it, and what it says of its own end.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::NodeId;
use crate::base::text::checked_text;
use crate::base::text::{Invalid, quoted};
use crate::{invalid, serde_as_text};

pub const INTERFACE: &str = "tidewall0";
/// Each keeps a tunnel to every other.
pub const MAX_MESH_NODES: usize = 1000;

/// The private range from which nodes get their addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MeshNetwork {
    first: Ipv4Addr,
    prefix: u8,
}

impl Default for MeshNetwork {
    /// Many programs believe `X-Forwarded-For` only from a private address.
    fn default() -> Self {
        Self { first: Ipv4Addr::new(10, 213, 0, 0), prefix: 16 }
    }
}

impl MeshNetwork {
    pub fn prefix(self) -> u8 {
        self.prefix
    }

    fn size(self) -> u32 {
        1 << (32 - self.prefix)
    }

    pub fn contains(self, address: IpAddr) -> bool {
        let offset = |it: Ipv4Addr| it.to_bits().wrapping_sub(self.first.to_bits());
        matches!(address, IpAddr::V4(it) if offset(it) < self.size())
    }

    /// Every address that a node can have, beginning with one that depends only on its id. So a
    /// coordinator that was restored from a backup does not give a new node one that is in use.
    pub fn addresses_for(self, node: NodeId) -> impl Iterator<Item = Ipv4Addr> {
        let count = self.size() - 2;
        let start = (node.bits() % u64::from(count)) as u32;
        (0..count).map(move |step| (self.first.to_bits() + 1 + (start + step) % count).into())
    }
}

impl FromStr for MeshNetwork {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parts = text.trim().split_once('/');
        let parsed =
            parts.and_then(|(a, b)| Some(Self { first: a.parse().ok()?, prefix: b.parse().ok()? }));
        let is_usable = |it: &Self| {
            (16..=22).contains(&it.prefix)
                && it.first.is_private()
                && it.first.to_bits().is_multiple_of(it.size())
        };
        parsed.filter(is_usable).ok_or_else(|| {
            invalid!(
                "{} is not a private IPv4 network from /16 to /22, such as \"{}\"",
                quoted(text),
                Self::default()
            )
        })
    }
}

impl fmt::Display for MeshNetwork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.first, self.prefix)
    }
}

serde_as_text!(MeshNetwork);

checked_text!(
    /// A WireGuard public key, as `wg` writes it: 32 bytes in Base64.
    PublicKey,
    |text| {
        let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
        match text.as_bytes() {
            // `wg` refuses a last digit with bits to spare, and with it all other peers.
            [digits @ .., last, b'=']
                if digits.len() == 42 && digits.iter().all(is_digit) && b"AEIMQUYcgkosw048".contains(last) =>
            {
                Ok(text.to_owned())
            }
            _ => Err(invalid!("{} is not a WireGuard public key", quoted(text))),
        }
    }
);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WantedMesh {
    pub network: MeshNetwork,
    pub address: Ipv4Addr,
    /// The one that the other nodes know it by. If that is not its own, the node offers its own.
    pub key: Option<PublicKey>,
    /// No other gets through.
    pub peers: Vec<MeshPeer>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MeshPeer {
    pub node: NodeId,
    pub key: PublicKey,
    pub address: Ipv4Addr,
    /// `None` for one behind NAT, which must call first.
    pub endpoint: Option<SocketAddr>,
}

/// A node behind NAT gets no wanted set until it has a tunnel, so a node asks for its peers itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MeshOffer {
    pub key: PublicKey,
    pub public_address: Option<IpAddr>,
    /// If the request arrives from none of these, it has passed through NAT.
    pub own_addresses: BTreeSet<IpAddr>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MeshAnswer {
    pub mesh: Option<WantedMesh>,
    /// The leader first.
    pub coordinators: Vec<SocketAddr>,
}

/// What a joining host says of itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MeshFitness {
    #[default]
    Able,
    Unable(String),
    /// Its address is public, and nobody has insisted on it.
    Needed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Implementation {
    Kernel,
    WireguardGo,
}

impl fmt::Display for Implementation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kernel => "kernel",
            Self::WireguardGo => "wireguard-go",
        })
    }
}

/// From a node whose interface is up.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MeshReport {
    pub address: Ipv4Addr,
    pub wireguard: Implementation,
    pub peer_count: usize,
    /// Those of its peers that it has not heard lately.
    pub unreached: BTreeSet<NodeId>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_is_private_aligned_and_of_a_usable_size() {
        for good in ["10.213.0.0/16", "172.30.4.0/22", " 192.168.0.0/16"] {
            assert_eq!(good.parse::<MeshNetwork>().unwrap().to_string(), good.trim());
        }
        for bad in [
            "8.8.0.0/16",
            "10.0.0.0/8",
            "10.1.2.0/24",
            "10.1.0.1/16",
            "10.1.0.0",
            "fd00::/64",
            "10.1.0.0/99",
        ] {
            assert!(bad.parse::<MeshNetwork>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_node_can_have_every_address_but_the_first_and_the_last() {
        let network: MeshNetwork = "10.9.4.0/22".parse().unwrap();
        let all: BTreeSet<_> = network.addresses_for(NodeId::from_bits(u64::MAX)).collect();
        assert_eq!(all.len(), 1022);
        assert!(all.len() >= MAX_MESH_NODES);
        assert_eq!(
            (all.first(), all.last()),
            (Some(&[10, 9, 4, 1].into()), Some(&[10, 9, 7, 254].into()))
        );
        assert!(
            !network.contains([10, 9, 8, 0].into()) && !network.contains([10, 9, 3, 255].into())
        );
    }

    #[test]
    fn a_key_cannot_carry_a_line_of_configuration() {
        let key = format!("{}=", "A".repeat(43));
        assert!(key.parse::<PublicKey>().is_ok());
        for bad in
            [key.replacen('A', "\n", 1), key.replace("A=", "B="), format!("{key}\n"), String::new()]
        {
            assert!(bad.parse::<PublicKey>().is_err(), "{bad:?}");
        }
    }
}
