//! What an installed host filters, and how it is checked from outside.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::NodeName;
use crate::spec::edge::Network;

/// Only the host itself, its containers and those named here may connect to `ports`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Firewall {
    /// The node's own, at which Docker publishes.
    pub address: IpAddr,
    pub ports: BTreeSet<u16>,
    pub members: BTreeSet<IpAddr>,
    pub allow_from: Vec<Network>,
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
