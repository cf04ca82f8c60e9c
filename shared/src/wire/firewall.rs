//! What an installed host filters, and how it is checked from outside.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{NodeName, ReplicaId, ServiceName};
use crate::spec::edge::Network;

/// Only the host itself, its containers and those named here may connect to `ports`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Firewall {
    /// The node's own, by which the others know it. Docker publishes at these.
    pub addresses: BTreeSet<IpAddr>,
    pub ports: BTreeSet<u16>,
    pub members: BTreeSet<IpAddr>,
    pub allow_from: Vec<Network>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub isolation: Option<Isolation>,
}

/// What of the fleet the node's replicas may reach. All that is not the fleet's is open to them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Isolation {
    /// Every address of every node, whether calls from it are admitted or not.
    pub nodes: BTreeSet<IpAddr>,
    /// Of every replica and task that may have a process, also one that is stopping.
    pub rights: BTreeMap<ReplicaId, Rights>,
    /// Where the slots of their services listen.
    pub slots: BTreeMap<ServiceName, BTreeSet<Destination>>,
    /// The node's UDP ports that are not published for all.
    pub udp: BTreeSet<SocketAddr>,
    /// The numbers of those whose program is on the host's network, where it may listen at every address.
    pub host_udp: BTreeSet<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Rights {
    /// It may reach that one's slots.
    pub service: ServiceName,
    pub uses: BTreeSet<Destination>,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Destination {
    pub transport: Transport,
    /// `None` for the node itself, at any of its addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ip: Option<IpAddr>,
    pub port: u16,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    Tcp,
    Udp,
}

impl Destination {
    /// A TCP port of the node itself.
    pub fn local(port: u16) -> Self {
        Self { transport: Transport::Tcp, ip: None, port }
    }
}

/// Asks whether a connection to a port of a node can be made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReachRequest {
    pub address: SocketAddr,
}

/// What one other node has found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Reach {
    pub from: NodeName,
    pub problem: Option<String>,
}
