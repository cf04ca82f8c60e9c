//! The fleet and its operations, as the coordinator shows them.

use std::net::SocketAddr;

use crate::base::text::shown_as_json_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::backups::{BackupStatus, StandbyStatus};
use super::plan::{Edit, Mode};
use super::upkeep::{GroupStatus, UpkeepStatus};
use crate::base::digest::Digest;
use crate::base::ids::{
    EventId, FleetId, FleetName, GroupName, NodeId, NodeName, OperationId, ProjectName, ReplicaId,
    Revision, ServiceName, Slot,
};
use crate::base::text::{counted, joined};
use crate::base::units::{Resources, Timestamp};
use crate::haproxy::decision::{Reason, Verdict};
use crate::spec::volume::{HostPath, VolumeId};
use crate::wire::node::NodeRole;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub fleet: FleetId,
    /// The coordinator that gave this status.
    #[serde(default)]
    pub leader: Option<NodeName>,
    #[serde(default)]
    pub coordinators: Vec<crate::api::coordinators::CoordinatorStatus>,
    /// No operation runs, every slot has one serving replica, and every proxy is in sync.
    pub converged: bool,
    pub services: Vec<ServiceStatus>,
    #[serde(default)]
    pub jobs: Vec<crate::api::runs::JobStatus>,
    pub nodes: Vec<NodeStatus>,
    pub proxies: Vec<ProxyStatus>,
    #[serde(default)]
    pub certificates: Vec<crate::api::certificates::CertificateStatus>,
    /// Those still running.
    pub operations: Vec<OperationStatus>,
    pub warnings: Vec<String>,
    /// Why no slot is moved off a lost node now.
    pub brake: Option<String>,
    pub frozen: bool,
    /// Why the coordinator gives no orders until `resume --adopt` or `--enforce`.
    #[serde(default)]
    pub hold: Option<String>,
    pub volumes: Vec<VolumeStatus>,
    #[serde(default)]
    pub backups: Vec<BackupStatus>,
    pub groups: Vec<GroupStatus>,
    /// The network of the fleet's mesh, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mesh: Option<crate::wire::mesh::MeshNetwork>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet_name: Option<FleetName>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct VolumeStatus {
    pub name: VolumeId,
    pub node: NodeName,
    pub state: VolumeState,
    /// Where its data is on its node, once that has reported.
    pub folder: Option<String>,
    pub host_path: Option<HostPath>,
    /// False for one that no slot uses, or whose service has `backup = false`.
    #[serde(default)]
    pub needs_backup: bool,
    #[serde(default)]
    pub last_backup_at: Option<Timestamp>,
    #[serde(default)]
    pub standbys: Vec<StandbyStatus>,
    /// How many more complete copies its `standby` asks for.
    #[serde(default)]
    pub missing_standby_count: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum VolumeState {
    InUse,
    /// No slot uses it. Its data is kept until it is purged.
    Unused,
    /// Its node has been removed.
    Lost,
    Purging,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ServiceStatus {
    pub name: ServiceName,
    /// What commands take: `name`, or `NAME.PROJECT` if another project has that too.
    /// A coordinator that has yet to be upgraded gives neither this nor `stored_name`.
    pub unique_name: Option<ServiceName>,
    /// What its backend, its user, its folders and its metrics go by. It never changes.
    pub stored_name: Option<ServiceName>,
    pub project: ProjectName,
    pub revision: Revision,
    pub wanted: usize,
    pub routes: Vec<String>,
    pub replicas: Vec<ReplicaStatus>,
    pub externals: Vec<ExternalStatus>,
    pub waits: Vec<String>,
    /// What is not as the fleet file says and is no fault, such as a slot that a drain has stopped.
    pub notes: Vec<String>,
}

impl ServiceStatus {
    pub fn stored_name(&self) -> &ServiceName {
        self.stored_name.as_ref().unwrap_or(&self.name)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ExternalStatus {
    pub address: SocketAddr,
    pub weight: u16,
    /// Why some proxy sends it no traffic.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ReplicaStatus {
    pub id: ReplicaId,
    pub slot: Slot,
    pub node: NodeName,
    /// The revision that last changed what it runs.
    pub revision: Revision,
    pub pid: Option<u32>,
    pub state: ReplicaState,
    pub address: Option<SocketAddr>,
    pub failure_count: u32,
    /// Why it last failed, or is not ready.
    pub reason: Option<String>,
    pub output: Vec<String>,
}

shown_as_json_name!(
    ReplicaState,
    NodeState,
    OperationState,
    NodeRole,
    VolumeState,
    crate::spec::service::LimitKind
);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaState {
    Pending,
    Starting,
    Serving,
    /// It has been ready, and runs on, but fails its checks.
    Unhealthy,
    Draining,
    Stopping,
    Failed,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeStatus {
    pub name: NodeName,
    pub id: NodeId,
    pub state: NodeState,
    pub address: SocketAddr,
    pub roles: Vec<NodeRole>,
    pub group: GroupName,
    /// Each as `key=value`.
    pub labels: Vec<String>,
    pub capacity: Resources,
    pub reserved: Resources,
    pub replica_count: usize,
    pub agent_version: Option<String>,
    /// The package that its agent runs from, on an installed host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub package: Option<crate::wire::package::PackageBuild>,
    /// As images name it, such as `amd64`.
    #[serde(default)]
    pub architecture: Option<String>,
    /// What its agent can do that those of the first release cannot.
    #[serde(default)]
    pub features: std::collections::BTreeSet<crate::wire::node::Feature>,
    /// Why the last call to its agent failed.
    pub problem: Option<String>,
    /// Set while an administrator drives its agent.
    pub manual: Option<crate::wire::manual::Manual>,
    #[serde(flatten)]
    pub upkeep: UpkeepStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mesh: Option<NodeMeshStatus>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeMeshStatus {
    pub address: std::net::Ipv4Addr,
    /// Where other nodes call it. `None` behind NAT.
    pub endpoint: Option<SocketAddr>,
    /// `None` while its interface is not known to be up.
    pub wireguard: Option<crate::wire::mesh::Implementation>,
    pub peer_count: usize,
    /// Those of its peers to which it has no tunnel now.
    pub unreached: Vec<NodeName>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Joining,
    Ready,
    Cordoned,
    Draining,
    Lost,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ProxyStatus {
    pub name: NodeName,
    /// False for one that serves only its own node's calls to other services.
    pub edge: bool,
    /// The services that its node calls through it.
    pub calls: Vec<ServiceName>,
    pub in_sync: bool,
    /// False once `proxy drain` has taken it out.
    pub in_service: bool,
    /// A count since it joined.
    pub reloads: u64,
    /// Of its last apply.
    pub verdict: Option<Verdict>,
    pub reasons: Vec<Reason>,
    pub listeners: Vec<SocketAddr>,
    pub haproxy_version: Option<String>,
    pub master_pid: Option<u32>,
    pub worker_pid: Option<u32>,
    pub old_worker_pids: Vec<u32>,
    /// The one on its disk.
    pub render: Option<Digest>,
    /// The one that its worker was started from.
    #[serde(default)]
    pub running_render: Option<Digest>,
    /// The one that its worker holds now, after runtime ops.
    #[serde(default)]
    pub worker_render: Option<Digest>,
    pub reload_pending: bool,
    pub drift_count: u64,
    pub last_drift: Vec<String>,
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct OperationStatus {
    pub id: OperationId,
    pub mode: Mode,
    pub plan_id: Digest,
    /// Who approved the plan.
    pub approver: String,
    pub targets: Vec<String>,
    pub state: OperationState,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// Slots that are as the operation wants them, out of `slot_count`. A recycle or a reboot counts nodes, and an upgrade hosts.
    pub done_count: usize,
    pub slot_count: usize,
    pub waits: Vec<String>,
    pub failure: Option<Failure>,
    #[serde(default)]
    pub cuts: Cuts,
    /// What the proxies counted while it ran, once it has ended.
    #[serde(default)]
    pub traffic: Option<crate::wire::tally::RequestCounts>,
    pub events: Vec<Event>,
}

/// What an operation ended by force, because its time had run out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cuts {
    /// Requests and connections that outlasted `drain`.
    pub connections: u32,
    /// Replicas that outlasted `stop_grace`, and got SIGKILL.
    pub killed_replicas: u32,
}

impl Cuts {
    /// `None` if there were none.
    pub fn describe(self) -> Option<String> {
        let part = |count: u32, noun, what| {
            let verb = if count == 1 { "was" } else { "were" };
            (count > 0).then(|| format!("{} {verb} {what}", counted(count as usize, noun)))
        };
        let parts = [
            part(self.connections, "connection", "cut after `drain`"),
            part(self.killed_replicas, "replica", "killed after `stop_grace`"),
        ];
        Some(joined(parts.into_iter().flatten(), ", and ")).filter(|text| !text.is_empty())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OperationState {
    Running,
    Paused,
    RollingBack,
    Succeeded,
    Failed,
}

impl OperationState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub reason: String,
    /// The failing program's last lines.
    pub output: Vec<String>,
    /// What the roll-back still waited for when the operation ended. It goes on by itself.
    pub leftovers: Vec<String>,
    /// False if the operation had nothing to take back, or could not.
    pub rolled_back: bool,
}

impl Failure {
    pub fn because(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), output: Vec::new(), leftovers: Vec::new(), rolled_back: true }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub id: EventId,
    pub at: Timestamp,
    pub operation: Option<OperationId>,
    pub message: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RevisionStatus {
    pub revision: Revision,
    pub operation: OperationId,
    /// These two are absent once the audit log has dropped the operation.
    pub at: Option<Timestamp>,
    pub approver: Option<String>,
    pub current: bool,
    pub failed: bool,
    /// Against the last revision before it that did not fail.
    pub edits: Vec<Edit>,
}
