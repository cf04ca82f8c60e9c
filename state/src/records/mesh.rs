//! The fleet's mesh, and each node's place in it.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use shared::wire::mesh::{MeshNetwork, PublicKey};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mesh {
    pub network: MeshNetwork,
    pub stage: MeshStage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MeshStage {
    /// Nodes have tunnels, and new replicas do not use them.
    Forming,
    /// New replicas do, and older ones still listen at their hosts' addresses.
    Moving,
    Complete,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshMember {
    pub address: Ipv4Addr,
    /// `None` until the node has offered one.
    pub key: Option<PublicKey>,
    /// Where others reach it, if its operator has said so.
    pub public_address: Option<IpAddr>,
    /// Where its calls to the coordinator come from, if its host does not have that address.
    pub translated_to: Option<IpAddr>,
}

/// Which of its node's addresses something listens at. That is fixed when it starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Plane {
    #[default]
    Host,
    Mesh,
}

impl Plane {
    pub fn is_host(&self) -> bool {
        *self == Self::Host
    }
}
