//! What the coordinator stores. The JSON form of these types is the store's format.

mod absence;
mod acme;
mod ca;
mod copies;
mod gates;
mod group;
mod hold;
mod mesh;
mod node;
mod operation;
mod queueing;
mod secret;
mod server;
mod service;
mod snapshot;
mod task;
mod upgrade;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use absence::*;
pub use acme::*;
pub use ca::*;
pub use copies::*;
pub use gates::*;
pub use group::*;
pub use hold::*;
pub use mesh::*;
pub use node::*;
pub use operation::*;
pub use queueing::*;
pub use secret::*;
use serde::{Deserialize, Serialize};
pub use server::*;
pub use service::*;
use shared::api::access::{Access, AuditEntry};
use shared::api::plan::Plan;
use shared::api::status::Event;
use shared::base::digest::Digest;
use shared::base::ids::{
    AuditId, Epoch, EventId, FleetId, FleetName, GroupName, NodeId, OperationId, ReplicaId,
    Revision, ServiceName, StandbyId, TokenName,
};
use shared::base::units::{Moment, Timestamp};
use shared::haproxy::render::RenderFormat;
use shared::spec::backup::{BackupTable, Subject};
use shared::spec::edge::{Certificate, Keyring, ProxySpec};
use shared::spec::group::GroupSpec;
use shared::spec::route::Host;
use shared::spec::secret::SecretName;
use shared::spec::service::{Count, ServiceSpec};
use shared::spec::settings::FleetSpec;
use shared::spec::volume::VolumeId;
use shared::wire::credentials::Administrator;
use shared::wire::node::Grant;
pub use snapshot::*;
pub use task::*;
pub use upgrade::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub fleet: FleetId,
    pub epoch: Epoch,
    pub revision: Revision,
    pub operation: OperationId,
    pub event: EventId,
    pub audit: AuditId,
    /// Where the coordinator's clock goes on from when it starts, so that stored timers do too.
    pub clock: Moment,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub fleet: FleetSpec,
    pub fleet_revision: Revision,
    pub proxy: Arc<ProxySpec>,
    pub proxy_revision: Revision,
    #[serde(default = "RenderFormat::unnamed")]
    pub render_format: RenderFormat,
    /// False in a fleet of the first release, until a plan enables it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_firewall: bool,
    /// Certificates that `proxy` no longer has. They are served until the routes have switched.
    pub outgoing_certificates: Vec<Certificate>,
    pub keyring: Keyring,
    /// Who has stopped all automatic change, and when.
    pub frozen: Option<(String, Timestamp)>,
    pub hold: Option<Hold>,
    pub groups: BTreeMap<GroupName, (Revision, Arc<GroupSpec>)>,
    /// Once a file has had the table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<(Revision, BackupTable)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mesh: Option<Mesh>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<FleetName>,
    /// Whether a replica reaches only what it uses. It counts only with `has_firewall`, and is false as that is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub isolates_replicas: bool,
    #[serde(default, skip_serializing_if = "CaRecord::is_untouched")]
    pub ca: Arc<CaRecord>,
}

impl Settings {
    pub fn backup_table(&self) -> &BackupTable {
        self.backup.as_ref().map_or(&BackupTable::Off, |(_, table)| table)
    }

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
pub struct JoinToken {
    /// The digest of the secret, which is itself never stored.
    pub secret: Digest,
    pub grant: Grant,
    pub expires_at: Timestamp,
    /// Empty for one of the first release.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub created_by: String,
}

impl JoinToken {
    /// By which it is listed and revoked.
    pub fn name(&self) -> String {
        format!("join-{}", self.secret.short())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessToken {
    /// The digest of the secret, which is itself never stored.
    pub secret: Digest,
    pub access: Access,
}

/// A service's definition as it once was.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastRevision {
    pub revision: Revision,
    pub operation: OperationId,
    pub spec: Arc<ServiceSpec>,
    pub count: Count,
    /// Its operation was rolled back.
    pub failed: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Counters,
    Settings,
    AcmeAccount,
    AcmeHost(Host),
    Node(NodeId),
    Departure(NodeId),
    Group(GroupName),
    NodeUpkeep(NodeId),
    Volume(VolumeId),
    Service(ServiceName),
    Replica(ReplicaId),
    Operation(OperationId),
    Event(EventId),
    JoinToken(Digest),
    AccessToken(TokenName),
    Administrator(String),
    Audit(AuditId),
    Revision(ServiceName, Revision),
    Plan(OperationId),
    Secret(SecretName),
    Task(ReplicaId),
    NextRun(ServiceName),
    LocalPort(NodeId, ServiceName),
    Queueing(ServiceName),
    Standby(StandbyId),
    Backups(Subject),
}

impl Key {
    /// The record's kind and its name within that kind, as a store files it.
    pub fn parts(&self) -> (&'static str, String) {
        match self {
            Self::Counters => ("counters", String::new()),
            Self::Settings => ("settings", String::new()),
            Self::AcmeAccount => ("acme_account", String::new()),
            Self::AcmeHost(host) => ("acme_host", host.to_string()),
            Self::Node(id) => ("node", id.to_string()),
            Self::Departure(id) => ("departure", id.to_string()),
            Self::Group(name) => ("group", name.to_string()),
            Self::NodeUpkeep(id) => ("tenure", id.to_string()),
            Self::Volume(id) => ("volume", id.to_string()),
            Self::Service(name) => ("service", name.to_string()),
            Self::Replica(id) => ("replica", id.to_string()),
            Self::Operation(id) => ("operation", format!("{id:020}")),
            Self::Event(id) => ("event", format!("{id:020}")),
            Self::AccessToken(name) => ("access_token", name.to_string()),
            Self::Administrator(name) => ("administrator", name.clone()),
            Self::Audit(id) => ("audit", format!("{id:020}")),
            Self::JoinToken(secret) => ("join_token", secret.hex()),
            Self::Revision(name, revision) => ("revision", format!("{name}/{revision:020}")),
            Self::Secret(name) => ("secret", name.to_string()),
            Self::Task(id) => ("task", id.to_string()),
            Self::NextRun(job) => ("appointment", job.to_string()),
            Self::LocalPort(node, service) => ("local_port", format!("{node}/{service}")),
            Self::Queueing(service) => ("queueing", service.to_string()),
            Self::Standby(id) => ("standby", id.to_string()),
            Self::Backups(subject) => ("backups", subject.to_string()),
            Self::Plan(id) => ("plan", format!("{id:020}")),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Counters(Counters),
    Settings(Settings),
    AcmeAccount(AcmeAccount),
    AcmeHost(Arc<AcmeHost>),
    Node(Arc<Node>),
    Departure(Departure),
    Group(Arc<Group>),
    #[serde(rename = "tenure")]
    NodeUpkeep(Arc<NodeUpkeep>),
    Volume(Volume),
    Service(Arc<Service>),
    Replica(Replica),
    Operation(Arc<Operation>),
    Event(Event),
    JoinToken(JoinToken),
    AccessToken(AccessToken),
    Administrator(Administrator),
    Audit(AuditEntry),
    Revision(PastRevision),
    Secret(Arc<Secret>),
    Task(Arc<Task>),
    #[serde(rename = "appointment")]
    NextRun(NextRun),
    LocalPort(LocalPort),
    Queueing(Queueing),
    Standby(Standby),
    Backups(Arc<Backups>),
    /// Stored with its operation, and never held in memory.
    Plan(OperationId, Arc<Plan>),
}

impl Record {
    pub fn key(&self) -> Key {
        match self {
            Self::Counters(_) => Key::Counters,
            Self::Settings(_) => Key::Settings,
            Self::AcmeAccount(_) => Key::AcmeAccount,
            Self::AcmeHost(record) => Key::AcmeHost(record.host.clone()),
            Self::Node(node) => Key::Node(node.id),
            Self::Departure(departure) => Key::Departure(departure.id),
            Self::Group(group) => Key::Group(group.name.clone()),
            Self::NodeUpkeep(upkeep) => Key::NodeUpkeep(upkeep.node),
            Self::Volume(volume) => Key::Volume(volume.id.clone()),
            Self::Service(service) => Key::Service(service.name().clone()),
            Self::Replica(replica) => Key::Replica(replica.id),
            Self::Operation(operation) => Key::Operation(operation.id),
            Self::Event(event) => Key::Event(event.id),
            Self::AccessToken(token) => Key::AccessToken(token.access.name.clone()),
            Self::Administrator(it) => Key::Administrator(it.name.clone()),
            Self::Audit(entry) => Key::Audit(entry.id),
            Self::JoinToken(token) => Key::JoinToken(token.secret),
            Self::Revision(past) => Key::Revision(past.spec.name.clone(), past.revision),
            Self::Secret(secret) => Key::Secret(secret.name.clone()),
            Self::Task(task) => Key::Task(task.id),
            Self::NextRun(next) => Key::NextRun(next.job.clone()),
            Self::LocalPort(port) => Key::LocalPort(port.node, port.service.clone()),
            Self::Queueing(it) => Key::Queueing(it.service.clone()),
            Self::Standby(it) => Key::Standby(it.id),
            Self::Backups(it) => Key::Backups(it.subject.clone()),
            Self::Plan(operation, _) => Key::Plan(*operation),
        }
    }
}
