//! What the coordinator stores. The JSON form of these types is the store's format.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::digest::Digest;
use shared::edge::{Certificate, Keyring, ProxySpec};
use shared::ids::{
    Epoch, EventId, FleetId, NodeId, NodeName, OperationId, ProjectName, ReplicaId, RequestId,
    Revision, ServiceName, Slot,
};
use shared::plan::{Mode, Plan};
use shared::route::Route;
use shared::service::{Count, RunSpec, ServiceSpec};
use shared::settings::FleetSpec;
use shared::status::{Event, Failure, OperationState};
use shared::units::{Resources, Timestamp};
use shared::wire::node::{Grant, HostFacts, NodeRole};
use shared::wire::replica::Origin;

use crate::placement::Assignment;
use crate::render::Member;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub fleet: FleetId,
    pub epoch: Epoch,
    pub revision: Revision,
    pub operation: OperationId,
    pub event: EventId,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub fleet: FleetSpec,
    pub fleet_revision: Revision,
    pub proxy: Arc<ProxySpec>,
    pub proxy_revision: Revision,
    /// Certificates that `proxy` no longer has. They are served until the routes have switched.
    #[serde(default)]
    pub outgoing_certificates: Vec<Certificate>,
    #[serde(default)]
    pub keyring: Keyring,
}

impl Settings {
    /// Returns the table that it had. The keys of both stay, in case of a roll-back.
    pub fn replace_proxy(&mut self, spec: Arc<ProxySpec>, revision: Revision) -> Arc<ProxySpec> {
        let old = std::mem::replace(&mut self.proxy, spec);
        self.proxy_revision = revision;
        self.outgoing_certificates.clone_from(&old.certificates);
        old
    }

    /// Forgets every key that is not served.
    pub fn prune_keyring(&mut self) {
        let served = self.proxy.certificates.iter().chain(&self.outgoing_certificates);
        let served: std::collections::BTreeSet<_> =
            served.map(|certificate| certificate.pem.digest).collect();
        self.keyring.retain(|digest, _| served.contains(digest));
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: NodeName,
    /// The digest of its public key, by which a repeated join is recognised.
    pub key: Digest,
    pub grant: Grant,
    pub host: HostFacts,
    pub lifecycle: Lifecycle,
    #[serde(default)]
    pub duty: Duty,
    pub joined_at: Timestamp,
}

/// Whether an edge asks for traffic.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Duty {
    #[default]
    InService,
    OutOfService,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifecycle {
    /// It has a certificate, but its agent has never answered.
    Joining,
    Ready,
}

impl Node {
    pub fn has_role(&self, role: NodeRole) -> bool {
        self.grant.roles.contains(&role)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub project: ProjectName,
    pub revision: Revision,
    pub spec: Arc<ServiceSpec>,
    /// The file's count, unless `scale` has set another since it last changed.
    pub count: Count,
    /// Replicas of any other revision are outdated.
    pub run_revision: Revision,
    /// What outdated replicas still run.
    pub older_runs: Vec<(Revision, Arc<RunSpec>)>,
    /// In order of slot.
    pub slots: Vec<Assignment>,
    /// The routes that proxies serve. They follow the spec once its replicas are ready for them.
    pub published: Vec<Route>,
    /// The external servers that have been serving. They follow the spec together with the routes.
    #[serde(default)]
    pub published_externals: Vec<Member>,
    /// The replicas' weight until then, if the spec's is 0.
    #[serde(default)]
    pub published_weight: u16,
    pub leaving: bool,
}

impl Service {
    pub fn name(&self) -> &ServiceName {
        &self.spec.name
    }

    pub fn run_of(&self, revision: Revision) -> &Arc<RunSpec> {
        let older = self.older_runs.iter().find(|(older, _)| *older == revision);
        older.map_or(&self.spec.run, |(_, run)| run)
    }

    pub fn has_backend(&self) -> bool {
        !(self.spec.routes.is_empty() && self.published.is_empty())
    }

    /// The service once its routes, external servers and weights have switched to its spec's.
    #[must_use]
    pub fn switched(&self) -> Self {
        let mut service = self.clone();
        if self.leaving {
            service.published.clear();
        } else {
            service.published.clone_from(&self.spec.routes);
            service.published_externals = Member::externals(&self.spec, &self.published_externals);
            service.published_weight = self.spec.traffic.weight;
        }
        service
    }

    /// Whether external servers that are to take over its traffic have yet to be proven.
    pub fn awaits_externals(&self) -> bool {
        let proven =
            |wanted: &Member| self.published_externals.iter().any(|old| old.name == wanted.name);
        !self.leaving && !Member::externals(&self.spec, &[]).iter().all(proven)
    }

    /// Takes over from `old` what belongs to the running service and not to its definition.
    #[must_use]
    pub fn succeeding(mut self, old: &Self) -> Self {
        self.published.clone_from(&old.published);
        self.published_externals.clone_from(&old.published_externals);
        self.published_weight = old.published_weight;
        self.older_runs.clone_from(&old.older_runs);
        self.older_runs.push((old.run_revision, old.spec.run.clone()));
        self.older_runs.retain(|(revision, _)| *revision != self.run_revision);
        self
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replica {
    pub id: ReplicaId,
    pub service: ServiceName,
    pub slot: Slot,
    pub node: NodeId,
    pub port: Option<u16>,
    pub revision: Revision,
    pub reserve: Resources,
    /// Fixed at its start, so that editing a route cannot fail a check that it has been passing.
    pub origin: Origin,
    pub phase: Phase,
    /// Whether any proxy may know it.
    pub exposed: bool,
    /// How often it failed before it was first ready.
    #[serde(default)]
    pub failed_starts: u32,
    /// The operation that started it, which fails if it does.
    pub operation: Option<OperationId>,
}

impl Replica {
    pub fn listen(&self, node: &Node) -> Option<SocketAddr> {
        self.port.map(|port| SocketAddr::new(node.host.address.ip(), port))
    }
}

/// Where a replica is in the handover.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Starting,
    /// In the render, but not yet confirmed by every proxy.
    Routing,
    Serving,
    /// Sick, and disabled in the render until it recovers.
    Benched,
    /// Out of the render, and running until every proxy has drained it.
    Withdrawn,
    Stopping,
    /// Its process is gone, but a proxy may still route to its port.
    Gone,
}

impl Phase {
    pub fn is_rendered(self) -> bool {
        matches!(self, Self::Routing | Self::Serving | Self::Benched)
    }

    pub fn is_wanted_on_node(self) -> bool {
        !matches!(self, Self::Stopping | Self::Gone)
    }

    pub fn is_retiring(self) -> bool {
        matches!(self, Self::Withdrawn | Self::Stopping | Self::Gone)
    }
}

/// What a plan changes, and an operation holds until it ends.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    FleetTable,
    ProxyTable,
    Service(ServiceName),
    Edge(NodeName),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FleetTable => f.write_str("[fleet]"),
            Self::ProxyTable => f.write_str("[proxy]"),
            Self::Service(name) => name.fmt(f),
            Self::Edge(name) => name.fmt(f),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    pub id: OperationId,
    pub request: RequestId,
    pub mode: Mode,
    pub plan_id: Digest,
    pub targets: Vec<Target>,
    pub stage: Stage,
    pub impact: EdgeImpact,
    /// Once set, the stages run again towards `previous`.
    pub failure: Option<Failure>,
    pub previous: Arc<Previous>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

/// What a roll-back returns to. A target that is not here did not exist.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Previous {
    pub services: BTreeMap<ServiceName, Arc<Service>>,
    pub fleet: Option<FleetSpec>,
    pub proxy: Option<Arc<ProxySpec>>,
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
    /// Until every proxy holds the final render.
    Closing,
    /// For an edge: until the operator's hook, the task with this id, has ended.
    Hook(ReplicaId),
    /// For an edge: until its traffic has ceased.
    Quieting,
    Ended,
}

impl Operation {
    pub fn services(&self) -> impl Iterator<Item = &ServiceName> {
        self.targets.iter().filter_map(|target| match target {
            Target::Service(name) => Some(name),
            Target::FleetTable | Target::ProxyTable | Target::Edge(_) => None,
        })
    }

    pub fn state(&self) -> OperationState {
        match (self.stage == Stage::Ended, self.failure.is_some()) {
            (false, false) => OperationState::Running,
            (false, true) => OperationState::RollingBack,
            (true, false) => OperationState::Succeeded,
            (true, true) => OperationState::Failed,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinToken {
    /// The digest of the secret, which is itself never stored.
    pub secret: Digest,
    pub grant: Grant,
    pub expires_at: Timestamp,
}

/// A service's definition as it once was.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastRevision {
    pub revision: Revision,
    pub operation: OperationId,
    pub spec: Arc<ServiceSpec>,
    pub count: Count,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Counters,
    Settings,
    Node(NodeId),
    Service(ServiceName),
    Replica(ReplicaId),
    Operation(OperationId),
    Event(EventId),
    JoinToken(Digest),
    Revision(ServiceName, Revision),
    Plan(OperationId),
}

impl Key {
    /// The record's kind and its name within that kind, as a store files it.
    pub fn parts(&self) -> (&'static str, String) {
        match self {
            Self::Counters => ("counters", String::new()),
            Self::Settings => ("settings", String::new()),
            Self::Node(id) => ("node", id.to_string()),
            Self::Service(name) => ("service", name.to_string()),
            Self::Replica(id) => ("replica", id.to_string()),
            Self::Operation(id) => ("operation", format!("{id:020}")),
            Self::Event(id) => ("event", format!("{id:020}")),
            Self::JoinToken(secret) => ("join_token", secret.hex()),
            Self::Revision(name, revision) => ("revision", format!("{name}/{revision:020}")),
            Self::Plan(id) => ("plan", format!("{id:020}")),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Counters(Counters),
    Settings(Settings),
    Node(Arc<Node>),
    Service(Arc<Service>),
    Replica(Replica),
    Operation(Arc<Operation>),
    Event(Event),
    JoinToken(JoinToken),
    Revision(PastRevision),
    /// Stored with its operation, and never held in memory.
    Plan(OperationId, Arc<Plan>),
}

impl Record {
    pub fn key(&self) -> Key {
        match self {
            Self::Counters(_) => Key::Counters,
            Self::Settings(_) => Key::Settings,
            Self::Node(node) => Key::Node(node.id),
            Self::Service(service) => Key::Service(service.name().clone()),
            Self::Replica(replica) => Key::Replica(replica.id),
            Self::Operation(operation) => Key::Operation(operation.id),
            Self::Event(event) => Key::Event(event.id),
            Self::JoinToken(token) => Key::JoinToken(token.secret),
            Self::Revision(past) => Key::Revision(past.spec.name.clone(), past.revision),
            Self::Plan(operation, _) => Key::Plan(*operation),
        }
    }
}
