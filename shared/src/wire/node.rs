//! Joining a fleet, and what a node reports about itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Fence;
use super::proxy::ProxyReport;
use super::replica::ReplicaReport;
use super::workload::{Gauge, Pulled};
use crate::base::digest::Digest;
use crate::base::ids::{BootId, FleetId, GroupName, NodeId, NodeName, RebootId, StandbyId};
use crate::base::units::{Period, PortRange, Resources};
use crate::spec::placement::Label;
use crate::spec::service::LimitKind;
use crate::spec::settings::ListenOverride;
use crate::spec::volume::VolumeId;

/// Each new artifact goes to all of them, and agents keep the list.
pub const MAX_COORDINATORS: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeRole {
    Worker,
    Edge,
}

/// What a join token fixes about the nodes that use it. A node cannot change these itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub roles: Vec<NodeRole>,
    pub group: GroupName,
    pub labels: BTreeMap<Label, Label>,
}

/// What a node says about its host, at joining and at each start.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HostFacts {
    /// Where the agent listens. Replicas listen on the same IP address.
    pub address: SocketAddr,
    pub capacity: Resources,
    pub port_range: PortRange,
    pub listen: ListenOverride,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct JoinRequest {
    pub secret: String,
    pub name: NodeName,
    /// A certificate signing request in PEM. Only its public key is used.
    pub csr: String,
    /// Why it could not be an edge. Only the coordinator knows whether the token makes it one.
    #[serde(default)]
    pub haproxy_problem: Option<String>,
    pub host: HostFacts,
    /// From a node that has joined before, and needs only a new certificate.
    #[serde(default)]
    pub rejoins: Option<Rejoining>,
    #[serde(default)]
    pub features: BTreeSet<Feature>,
    #[serde(default)]
    pub mesh: super::mesh::MeshFitness,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Rejoining {
    pub node: NodeId,
    pub roles: Vec<NodeRole>,
    /// From a node whose CA is not the token's, so that no other fleet takes it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Joined {
    pub fleet: FleetId,
    pub node: NodeId,
    pub roles: Vec<NodeRole>,
    pub certificate: String,
    pub ca: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReportVersion {
    pub boot: BootId,
    pub sequence: u64,
}

/// `GET /v1/state` waits up to `wait` for a report other than the one named, then answers 304.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct StateQuery {
    pub boot: Option<BootId>,
    pub sequence: Option<u64>,
    pub wait: Option<Period>,
    /// Where the coordinator that asks can itself be reached.
    pub coordinator: Option<SocketAddr>,
    /// Where the fleet's other coordinators can, with commas between them.
    pub standbys: Option<String>,
}

impl StateQuery {
    /// The one that asks comes first.
    pub fn coordinators(&self) -> Vec<SocketAddr> {
        let standbys = self.standbys.iter().flat_map(|list| list.split(','));
        let standbys = standbys.filter_map(|address| address.parse().ok());
        let all = self.coordinator.into_iter().chain(standbys);
        all.take(MAX_COORDINATORS).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeReport {
    pub version: ReportVersion,
    pub agent_version: String,
    #[serde(flatten)]
    pub workloads: Workloads,
    pub proxy: Option<ProxyReport>,
    #[serde(default)]
    pub host: HostReport,
    /// In order of replica, for the services that the wanted set has it measure.
    #[serde(default)]
    pub gauges: Vec<Gauge>,
}

/// Something that an agent can do, and those of an earlier release cannot.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    /// It runs renders of format 2.
    Forwarding,
    RestartAfter,
    StopSignal,
    Http2Checks,
    UrlFilter,
    RenamedVolumes,
    KeptLogs,
    /// It keeps what containers have in their images' volumes.
    ImageVolumes,
    Firewall,
    /// It counts requests, for queues and for operations.
    Queue,
    /// It copies volumes: for moves, standbys and backups.
    Copies,
    /// It passes on the keys of a container's `Sandbox`, and runs an image's own health check.
    ContainerOptions,
    HostMounts,
    /// It loads a shipped image from its layers.
    ImageLayers,
    ShippedFiles,
    /// It takes the full names of services and secrets.
    Projects,
    /// It gives replicas host names, and several ports.
    Names,
    SharedVolumes,
    Mesh,
    /// It keeps each replica from the services that it does not use.
    Isolation,
    /// It goes over to a new CA.
    CaRotation,
    /// It passes orders to its host's installer.
    Installer,
    /// From a newer version.
    #[serde(other)]
    Other,
}

// One that is left out would block every plan that needs it.
const _: () = assert!(Feature::ALL.len() == Feature::Other as usize);

impl Feature {
    /// Those of this version.
    pub const ALL: [Self; 22] = [
        Self::Forwarding,
        Self::RestartAfter,
        Self::StopSignal,
        Self::Http2Checks,
        Self::UrlFilter,
        Self::RenamedVolumes,
        Self::KeptLogs,
        Self::ImageVolumes,
        Self::Firewall,
        Self::Queue,
        Self::Copies,
        Self::ContainerOptions,
        Self::HostMounts,
        Self::ImageLayers,
        Self::ShippedFiles,
        Self::Projects,
        Self::Names,
        Self::SharedVolumes,
        Self::Mesh,
        Self::Isolation,
        Self::CaRotation,
        Self::Installer,
    ];
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HostReport {
    pub features: BTreeSet<Feature>,
    pub has_ipv6: bool,
    /// The folder that holds its volumes.
    pub volumes_dir: Option<String>,
    /// Of the volumes that the wanted set in force purges, those that are gone.
    pub purged: BTreeSet<VolumeId>,
    /// Why one of the others is not.
    pub purge_problem: Option<String>,
    /// The limits that it cannot enforce, and why.
    pub unenforced: BTreeMap<LimitKind, String>,
    /// Parts of a control plane that run on the host, such as `etcd`.
    pub vital_programs: BTreeSet<String>,
    pub can_reboot: bool,
    pub reboot_required: bool,
    /// The last order to reboot that it has obeyed.
    pub reboot: Option<(RebootId, RebootProgress)>,
    pub manual: Option<super::manual::Manual>,
    /// Why it cannot run containers.
    pub docker_problem: Option<String>,
    /// Why it cannot run a local proxy.
    pub haproxy_problem: Option<String>,
    /// Where its containers reach it, if its own address is loopback.
    pub container_gateway: Option<std::net::IpAddr>,
    pub pulled: Vec<Pulled>,
    /// As images name it, such as `amd64`.
    pub architecture: Option<String>,
    /// Why it cannot copy volumes.
    pub rsync_problem: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub standbys: BTreeMap<StandbyId, super::standby::StandbyReport>,
    /// Of the standbys that the wanted set in force drops, those that are gone.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub dropped_standbys: BTreeSet<StandbyId>,
    pub image_volumes: Vec<super::workload::ImageVolume>,
    /// On an installed host, which has a firewall: the addresses that its calls may come from.
    pub firewall_sources: BTreeSet<std::net::IpAddr>,
    /// Why its firewall is not in force.
    pub firewall_problem: Option<String>,
    /// Why its processes get no host names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_names_problem: Option<String>,
    /// The same for its containers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_names_problem: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mesh: Option<super::mesh::MeshReport>,
    /// Why it is not in the mesh, or could not be in one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mesh_problem: Option<String>,
    /// As it has stored them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_trust: Option<super::credentials::CaTrust>,
    /// Whether each of its replicas reaches only what it may.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub isolates_replicas: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub installation: Option<super::package::Installation>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum RebootProgress {
    Begun,
    Done,
    Failed { message: String },
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Workloads {
    /// That of the wanted set in force.
    pub fence: Option<Fence>,
    /// In order of id. One is listed until its last process is gone.
    pub replicas: Vec<ReplicaReport>,
    pub blobs: Vec<Digest>,
    pub missing_blobs: Vec<Digest>,
    /// The latest of those that had to be killed, because they outlasted their `stop_grace`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub killed: Vec<crate::base::ids::ReplicaId>,
}

impl Workloads {
    /// Whether the node has taken the order that first left it out, and has no process of it left.
    pub fn has_dropped(&self, id: crate::base::ids::ReplicaId, since: Fence) -> bool {
        self.fence.is_some_and(|fence| fence.covers(since)) && self.replica(id).is_none()
    }

    pub fn replica(&self, id: crate::base::ids::ReplicaId) -> Option<&ReplicaReport> {
        let index = self.replicas.binary_search_by_key(&id, |replica| replica.id).ok()?;
        self.replicas.get(index)
    }
}

/// How `vital_programs` names a coordinator. Nodes' records have it too.
pub const COORDINATOR_PROGRAM: &str = "a coordinator";

/// Why a node cannot rejoin.
pub const ANOTHER_FLEET: &str = "its join token is for another fleet";
