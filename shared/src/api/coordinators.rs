//! Several coordinators that share a store in etcd.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::NodeName;
use crate::spec::secret::Opaque;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CoordinatorStatus {
    pub name: NodeName,
    pub address: SocketAddr,
    pub state: CoordinatorState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CoordinatorState {
    Leader,
    Standby,
    /// It has no lease in etcd.
    #[serde(other)]
    Down,
}

/// How to reach etcd.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct EtcdAccess {
    /// Client URLs of its members.
    pub endpoints: Vec<String>,
    /// Of every key of the fleet.
    pub prefix: String,
    /// In PEM: the CA of its members' certificates.
    pub ca: Option<Opaque>,
    /// In PEM: a client certificate.
    pub certificate: Option<Opaque>,
    /// In PEM: that certificate's key.
    pub key: Option<Opaque>,
}

/// What a new coordinator needs in its state folder, by file name.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct CoordinatorFiles {
    pub files: BTreeMap<String, Opaque>,
}
