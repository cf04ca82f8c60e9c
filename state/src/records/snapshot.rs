//! The records that each node keeps a copy of, for a coordinator that has lost its own.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::base::ids::Revision;
use shared::haproxy::render::RenderFormat;
use shared::spec::edge::{Certificate, Keyring, Network, ProxySpec};
use shared::wire::snapshot::RecoverySnapshot;

use super::{AcmeHost, Counters, LocalPort, Node, Replica, Secret, Service, Standby, Volume};

pub(crate) const SNAPSHOT_FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeRecords {
    pub(crate) format: u32,
    pub counters: Counters,
    pub node: Arc<Node>,
    /// As they were when the wanted set was made; a later change of phase sends none.
    pub replicas: Vec<Replica>,
    /// Those of its replicas. Without their slots, which the replicas of all nodes give.
    pub services: Vec<Service>,
    pub volumes: Vec<Volume>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<Standby>,
    pub local_ports: Vec<LocalPort>,
    /// Sealed, and only the versions that its replicas have.
    pub secrets: Vec<Secret>,
    pub edge: Option<EdgeRecords>,
    /// Whom its firewall admits beside the nodes, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow_from: Option<Vec<Network>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mesh: Option<super::Mesh>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub isolates_replicas: bool,
}

/// Only an edge gets these, which has the keys anyway.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EdgeRecords {
    pub proxy: Arc<ProxySpec>,
    pub proxy_revision: Revision,
    #[serde(default = "RenderFormat::unnamed")]
    pub render_format: RenderFormat,
    pub outgoing_certificates: Vec<Certificate>,
    pub keyring: Keyring,
    /// Those that are served, without their orders.
    pub automatic_certificates: Vec<AcmeHost>,
    /// Every service that has no slot, and so no other node to keep it.
    pub idle_services: Option<Vec<Arc<Service>>>,
}

impl NodeRecords {
    pub fn read(recovery_snapshot: &RecoverySnapshot) -> Result<Self, String> {
        let records: Self =
            serde_json::from_str(&recovery_snapshot.text).map_err(|why| why.to_string())?;
        match records.format {
            SNAPSHOT_FORMAT => Ok(records),
            other => Err(format!("they have format {other}, from a newer Tidewall")),
        }
    }
}
