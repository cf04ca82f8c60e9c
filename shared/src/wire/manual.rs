//! Driving an agent by hand, and handing it back.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::proxy::ProxyDiff;
use crate::base::ids::{NodeName, ReplicaId, ServiceName, Slot, TokenName};
use crate::base::units::{Period, Timestamp};

/// An administrator has written to the agent, which takes no orders from a coordinator meanwhile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Manual {
    pub by: String,
    pub since: Timestamp,
}

impl fmt::Display for Manual {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "in manual mode since {} wrote to it at {}", self.by, self.since)
    }
}

/// How a node differs from what the coordinator wants of it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct HandBack {
    pub node: NodeName,
    pub manual: Option<Manual>,
    /// Replicas that the coordinator does not want. They are not drained.
    pub stops: Vec<ReplicaId>,
    pub starts: Vec<MissingReplica>,
    /// Absent if the node has no proxy, or its proxy has the right render.
    pub proxy: Option<ProxyDiff>,
    /// It has taken the coordinator's orders, and differs in nothing.
    pub in_step: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct MissingReplica {
    pub id: ReplicaId,
    pub service: ServiceName,
    pub slot: Slot,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AdminCertificateRequest {
    /// As the audit log is to name its holder.
    pub name: TokenName,
    /// A certificate signing request in PEM. Only its public key is used.
    pub csr: String,
    pub valid_for: Period,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AdminCertificate {
    pub certificate: String,
    pub ca: String,
    pub expires_at: Timestamp,
}
