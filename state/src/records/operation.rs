//! Operations, and their targets.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::api::plan::Mode;
use shared::api::status::{Cuts, Failure, OperationState};
use shared::base::digest::Digest;
use shared::base::ids::{
    GroupName, NodeId, NodeName, OperationId, ReplicaId, RequestId, ServiceName,
};
use shared::base::units::Timestamp;
use shared::haproxy::render::RenderFormat;
use shared::spec::backup::BackupTable;
use shared::spec::edge::ProxySpec;
use shared::spec::group::GroupSpec;
use shared::spec::secret::SecretName;
use shared::spec::settings::FleetSpec;
use shared::spec::volume::VolumeId;
use shared::wire::package::PackageVersion;
use shared::wire::tally::RequestCounts;

use super::{Admission, Gates, RotationStep, Secret, Service};

/// What a plan changes, and nothing else may change until its operation ends.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    FleetTable,
    ProxyTable,
    BackupTable,
    Service(ServiceName),
    Edge(NodeName),
    Node(NodeName),
    Volume(VolumeId),
    Group(GroupName),
    /// To be recycled or rebooted, by operations on the node itself.
    Host(NodeName),
    Protection(NodeName),
    Secret(SecretName),
    Ca,
    Package(PackageVersion),
}

impl Target {
    pub fn subjects(targets: &[Self]) -> Vec<String> {
        let is_node = |target: &&Self| matches!(target, Self::Node(_));
        let only_nodes = targets.iter().any(|target| is_node(&target));
        targets
            .iter()
            .filter(|target| !only_nodes || is_node(target))
            .map(Self::to_string)
            .collect()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FleetTable => f.write_str("[fleet]"),
            Self::ProxyTable => f.write_str("[proxy]"),
            Self::BackupTable => f.write_str("[backup]"),
            Self::Service(name) => name.fmt(f),
            Self::Group(name) => write!(f, "[group.{name}]"),
            Self::Edge(name) | Self::Node(name) | Self::Host(name) | Self::Protection(name) => {
                name.fmt(f)
            }
            Self::Volume(id) => id.fmt(f),
            Self::Package(version) => write!(f, "tidewall {version}"),
            Self::Secret(name) => write!(f, "secret {name}"),
            Self::Ca => f.write_str("the fleet's keys"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    pub id: OperationId,
    pub request: RequestId,
    pub mode: Mode,
    pub plan_id: Digest,
    pub approver: String,
    pub targets: Vec<Target>,
    pub stage: Stage,
    /// No further handover begins, and no deadline runs.
    pub paused: bool,
    pub impact: EdgeImpact,
    #[serde(rename = "holds")]
    pub gates: Gates,
    /// Once set, the stages run again towards `previous`.
    pub failure: Option<Failure>,
    pub previous: Arc<Previous>,
    #[serde(default)]
    pub cuts: Cuts,
    /// Those whose requests it has queued. They are counted with its own.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub queued_services: BTreeSet<ServiceName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<RequestCounts>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

/// What a roll-back returns to. A target that is not here did not exist.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Previous {
    pub services: BTreeMap<ServiceName, Arc<Service>>,
    pub fleet: Option<FleetSpec>,
    pub proxy: Option<Arc<ProxySpec>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupTable>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub render_format: Option<RenderFormat>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacked_firewall: bool,
    pub nodes: BTreeMap<NodeId, Admission>,
    pub groups: BTreeMap<GroupName, Option<Arc<GroupSpec>>>,
    pub secret: Option<Arc<Secret>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacked_isolation: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EdgeImpact {
    None,
    Runtime,
    /// It brings configuration or certificates that HAProxy may refuse.
    Refusable,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Until every slot has a serving replica of the wanted revision. Then the routes switch.
    Rolling,
    /// Until no proxy routes to a service that is leaving.
    Switching,
    /// Until every replica that is not wanted is gone.
    Retiring,
    /// For a drain: until its nodes run nothing that this stops.
    Vacating(Admission),
    /// Until every proxy has loaded the final render.
    Closing,
    /// For an edge: until the operator's hook, the task with this id, has ended.
    Hook(ReplicaId),
    /// For an edge: until its traffic has ceased.
    Quieting,
    /// For a new CA: until every daemon has taken this step.
    Rotating(RotationStep),
    /// Its outcome is settled. Until the proxies have given their counts of its requests.
    Counting,
    Ended,
}

impl Operation {
    /// One that has ended keeps nothing that only running it needs.
    #[must_use]
    pub fn at(self, stage: Stage, now: Timestamp) -> Self {
        let (previous, gates, queued_services) = Default::default();
        match stage {
            Stage::Counting => Self { stage, paused: false, previous, gates, ..self },
            Stage::Ended => {
                let ended_at = Some(now);
                Self { stage, ended_at, paused: false, previous, gates, queued_services, ..self }
            }
            _ => Self { stage, ..self },
        }
    }

    /// Whether nothing can change its outcome any more.
    pub fn is_settled(&self) -> bool {
        matches!(self.stage, Stage::Counting | Stage::Ended)
    }

    /// Whether it is an upgrade whose hosts are giving up their way back.
    pub fn is_past_return(&self) -> bool {
        self.gates.upgrade.is_some() && self.stage == Stage::Closing
    }

    /// Once it is settled, which is a moment before it ends.
    pub fn outcome(&self) -> Option<OperationState> {
        let failed = self.failure.as_ref().map(|_| OperationState::Failed);
        self.is_settled().then_some(failed.unwrap_or(OperationState::Succeeded))
    }

    pub fn services(&self) -> impl Iterator<Item = &ServiceName> {
        self.targets.iter().filter_map(|target| match target {
            Target::Service(name) => Some(name),
            _ => None,
        })
    }

    /// What its plan named: for a change to nodes, not the services that it changes because of them.
    pub fn subjects(&self) -> Vec<String> {
        Target::subjects(&self.targets)
    }

    pub fn state(&self) -> OperationState {
        match (self.stage == Stage::Ended, self.failure.is_some()) {
            (false, false) if self.paused => OperationState::Paused,
            (false, false) => OperationState::Running,
            (false, true) => OperationState::RollingBack,
            (true, false) => OperationState::Succeeded,
            (true, true) => OperationState::Failed,
        }
    }
}
