//! The fleet's durable state, with a journal of the changes that are not committed yet.

mod access;
mod administrators;
mod ca;
mod calls;
mod claims;
mod copies;
mod dirty;
pub mod disruptions;
mod firewall;
mod groups;
mod history;
mod hold;
mod image_volumes;
mod index;
mod isolation;
mod lookup;
mod membership;
mod mesh;
mod names;
pub mod nat;
mod queues;
mod secrets;
mod sharing;
pub mod snapshots;
mod tasks;
mod upgrade;
mod volumes;
mod writes;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

pub use ca::Resealer;
pub use claims::{Claim, Claims};
use dirty::Dirty;
use index::Index;
pub use index::NodeContents;
pub use lookup::bad_request;
pub use membership::Applicant;
use shared::api::access::AuditEntry;
use shared::api::status::Event;
use shared::base::digest::Digest;
use shared::base::ids::{
    AuditId, EventId, FleetId, GroupName, NodeId, NodeName, OperationId, ProjectName, ReplicaId,
    Revision, ServiceName, StandbyId, TokenName,
};
use shared::haproxy::render::RenderFormat;
use shared::spec::backup::Subject;
use shared::spec::secret::SecretName;
use shared::spec::volume::VolumeId;
use shared::wire::credentials::Administrator;

use crate::records::AcmeHosts;
use crate::records::*;

/// A record to write, or with `None` to delete.
pub type Write = (Key, Option<Record>);

#[derive(Debug, Clone)]
struct Journalled {
    before: Option<Record>,
    after: Option<Record>,
}

#[derive(Debug, Clone)]
pub struct Fleet {
    counters: Counters,
    settings: Settings,
    acme_account: Option<AcmeAccount>,
    acme_hosts: AcmeHosts,
    nodes: BTreeMap<NodeId, Arc<Node>>,
    departures: BTreeMap<NodeId, Departure>,
    groups: BTreeMap<GroupName, Arc<Group>>,
    upkeeps: BTreeMap<NodeId, Arc<NodeUpkeep>>,
    volumes: BTreeMap<VolumeId, Volume>,
    services: BTreeMap<ServiceName, Arc<Service>>,
    /// Only ever looked up, so its order decides nothing.
    replicas: HashMap<ReplicaId, Replica>,
    operations: BTreeMap<OperationId, Arc<Operation>>,
    events: BTreeMap<EventId, Event>,
    tokens: BTreeMap<Digest, JoinToken>,
    access_tokens: BTreeMap<TokenName, AccessToken>,
    administrators: BTreeMap<String, Administrator>,
    audit: BTreeMap<AuditId, AuditEntry>,
    revisions: BTreeMap<(ServiceName, Revision), PastRevision>,
    secrets: BTreeMap<SecretName, Arc<Secret>>,
    tasks: BTreeMap<ReplicaId, Arc<Task>>,
    next_runs: BTreeMap<ServiceName, NextRun>,
    local_ports: BTreeMap<(NodeId, ServiceName), LocalPort>,
    queueings: BTreeMap<ServiceName, Queueing>,
    standbys: BTreeMap<StandbyId, Standby>,
    backups: BTreeMap<Subject, Arc<Backups>>,
    index: Index,
    claims: Claims,
    journal: BTreeMap<Key, Journalled>,
    write_count: u64,
    dirty: Dirty,
}

impl Fleet {
    /// Takes charge of the stored records under a new epoch, which the caller must commit.
    /// `id` is used only when there are none.
    pub fn open(id: FleetId, records: impl IntoIterator<Item = Record>) -> Self {
        let mut fleet = Self {
            counters: Counters {
                fleet: id,
                epoch: Default::default(),
                revision: Default::default(),
                operation: Default::default(),
                event: Default::default(),
                clock: Default::default(),
                audit: Default::default(),
            },
            settings: Default::default(),
            acme_account: None,
            acme_hosts: Default::default(),
            nodes: Default::default(),
            departures: Default::default(),
            groups: Default::default(),
            upkeeps: Default::default(),
            write_count: 0,
            volumes: Default::default(),
            services: Default::default(),
            replicas: Default::default(),
            operations: Default::default(),
            events: Default::default(),
            tokens: Default::default(),
            access_tokens: Default::default(),
            administrators: Default::default(),
            audit: Default::default(),
            revisions: Default::default(),
            secrets: Default::default(),
            tasks: Default::default(),
            next_runs: Default::default(),
            local_ports: Default::default(),
            queueings: Default::default(),
            standbys: Default::default(),
            backups: Default::default(),
            index: Default::default(),
            claims: Default::default(),
            journal: Default::default(),
            dirty: Default::default(),
        };
        // A fleet of the first release may never have stored its settings.
        fleet.settings.render_format = RenderFormat::unnamed();
        let mut is_new = true;
        for record in records {
            is_new = false;
            fleet.swap(&record.key(), Some(record));
        }
        if is_new {
            let settings =
                Settings { has_firewall: true, isolates_replicas: true, ..Settings::default() };
            fleet.put(Record::Settings(settings));
        }
        fleet.begin_epoch(fleet.counters);
        fleet.refresh_claims();
        fleet
    }

    /// Goes on from these counters, in the epoch after theirs.
    pub fn begin_epoch(&mut self, from: Counters) {
        self.put(Record::Counters(Counters { epoch: from.epoch.next(), ..from }));
    }

    fn put(&mut self, record: Record) {
        self.write(record.key(), Some(record));
    }

    fn delete(&mut self, key: Key) {
        self.write(key, None);
    }

    fn write(&mut self, key: Key, after: Option<Record>) {
        self.write_count += 1;
        let before = self.swap(&key, after.clone());
        match self.journal.entry(key) {
            // Such as an event that later ones of the same round have pushed out.
            Entry::Occupied(entry) if entry.get().before.is_none() && after.is_none() => {
                entry.remove();
            }
            entry => entry.or_insert(Journalled { before, after: None }).after = after,
        }
    }

    /// It differs whenever anything has been written since.
    pub fn write_count(&self) -> u64 {
        self.write_count
    }

    pub fn uncommitted(&self) -> Vec<Write> {
        self.journal.iter().map(|(key, entry)| (key.clone(), entry.after.clone())).collect()
    }

    pub fn confirm(&mut self) {
        self.journal.clear();
        self.refresh_claims();
    }

    /// Returns to the last committed state.
    pub fn undo(&mut self) {
        for (key, entry) in std::mem::take(&mut self.journal) {
            self.swap(&key, entry.before);
        }
        self.refresh_claims();
    }

    pub fn refresh_claims(&mut self) {
        let mut claims = std::mem::take(&mut self.claims);
        claims.refresh(self);
        self.claims = claims;
    }

    fn swap(&mut self, key: &Key, new: Option<Record>) -> Option<Record> {
        let old = self.take(key);
        self.index.replace(old.as_ref(), new.as_ref());
        self.mark_change(key, old.as_ref(), new.as_ref());
        let nodes = snapshots::outdated_snapshots(self, old.as_ref(), new.as_ref());
        self.dirty.wanted_sets.extend(nodes);
        match new {
            Some(Record::Counters(counters)) => self.counters = counters,
            Some(Record::Settings(settings)) => self.settings = settings,
            Some(Record::AcmeAccount(account)) => self.acme_account = Some(account),
            Some(Record::AcmeHost(record)) => {
                Arc::make_mut(&mut self.acme_hosts).insert(record.host.clone(), record);
            }
            Some(Record::Node(node)) => drop(self.nodes.insert(node.id, node)),
            Some(Record::Departure(departure)) => {
                drop(self.departures.insert(departure.id, departure))
            }
            Some(Record::Group(group)) => drop(self.groups.insert(group.name.clone(), group)),
            Some(Record::NodeUpkeep(upkeep)) => drop(self.upkeeps.insert(upkeep.node, upkeep)),
            Some(Record::Volume(volume)) => drop(self.volumes.insert(volume.id.clone(), volume)),
            Some(Record::Service(service)) => {
                drop(self.services.insert(service.name().clone(), service))
            }
            Some(Record::Replica(replica)) => drop(self.replicas.insert(replica.id, replica)),
            Some(Record::Operation(operation)) => {
                drop(self.operations.insert(operation.id, operation))
            }
            Some(Record::Event(event)) => drop(self.events.insert(event.id, event)),
            Some(Record::AccessToken(token)) => {
                drop(self.access_tokens.insert(token.access.name.clone(), token))
            }
            Some(Record::Administrator(it)) => {
                drop(self.administrators.insert(it.name.clone(), it))
            }
            Some(Record::Audit(entry)) => drop(self.audit.insert(entry.id, entry)),
            Some(Record::JoinToken(token)) => drop(self.tokens.insert(token.secret, token)),
            Some(Record::Revision(past)) => {
                self.revisions.insert((past.spec.name.clone(), past.revision), past);
            }
            Some(Record::Secret(secret)) => drop(self.secrets.insert(secret.name.clone(), secret)),
            Some(Record::Task(task)) => drop(self.tasks.insert(task.id, task)),
            Some(Record::NextRun(next)) => drop(self.next_runs.insert(next.job.clone(), next)),
            Some(Record::LocalPort(port)) => {
                drop(self.local_ports.insert((port.node, port.service.clone()), port))
            }
            Some(Record::Queueing(it)) => drop(self.queueings.insert(it.service.clone(), it)),
            Some(Record::Standby(it)) => drop(self.standbys.insert(it.id, it)),
            Some(Record::Backups(it)) => drop(self.backups.insert(it.subject.clone(), it)),
            Some(Record::Plan(..)) | None => {}
        }
        old
    }

    fn take(&mut self, key: &Key) -> Option<Record> {
        match key {
            Key::Counters => Some(Record::Counters(self.counters)),
            Key::Settings => Some(Record::Settings(self.settings.clone())),
            Key::AcmeAccount => self.acme_account.take().map(Record::AcmeAccount),
            Key::AcmeHost(host) => {
                Arc::make_mut(&mut self.acme_hosts).remove(host).map(Record::AcmeHost)
            }
            Key::Node(id) => self.nodes.remove(id).map(Record::Node),
            Key::Departure(id) => self.departures.remove(id).map(Record::Departure),
            Key::Group(name) => self.groups.remove(name).map(Record::Group),
            Key::NodeUpkeep(id) => self.upkeeps.remove(id).map(Record::NodeUpkeep),
            Key::Volume(id) => self.volumes.remove(id).map(Record::Volume),
            Key::Service(name) => self.services.remove(name).map(Record::Service),
            Key::Replica(id) => self.replicas.remove(id).map(Record::Replica),
            Key::Operation(id) => self.operations.remove(id).map(Record::Operation),
            Key::Event(id) => self.events.remove(id).map(Record::Event),
            Key::AccessToken(name) => self.access_tokens.remove(name).map(Record::AccessToken),
            Key::Administrator(name) => self.administrators.remove(name).map(Record::Administrator),
            Key::Audit(id) => self.audit.remove(id).map(Record::Audit),
            Key::JoinToken(secret) => self.tokens.remove(secret).map(Record::JoinToken),
            Key::Revision(name, revision) => {
                self.revisions.remove(&(name.clone(), *revision)).map(Record::Revision)
            }
            Key::Secret(name) => self.secrets.remove(name).map(Record::Secret),
            Key::Task(id) => self.tasks.remove(id).map(Record::Task),
            Key::NextRun(job) => self.next_runs.remove(job).map(Record::NextRun),
            Key::LocalPort(node, service) => {
                self.local_ports.remove(&(*node, service.clone())).map(Record::LocalPort)
            }
            Key::Queueing(service) => self.queueings.remove(service).map(Record::Queueing),
            Key::Standby(id) => self.standbys.remove(id).map(Record::Standby),
            Key::Backups(subject) => self.backups.remove(subject).map(Record::Backups),
            Key::Plan(_) => None,
        }
    }

    /// The services with a slot or a replica on the node, or a slot that a roll-back would bring back.
    pub fn services_on(&self, node: NodeId) -> BTreeSet<&ServiceName> {
        let running = self.replicas_on(node).map(|replica| &replica.service);
        running.chain(self.claims.services_on(node)).collect()
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn acme_account(&self) -> Option<&AcmeAccount> {
        self.acme_account.as_ref()
    }

    pub fn acme_hosts(&self) -> &AcmeHosts {
        &self.acme_hosts
    }

    pub fn is_frozen(&self) -> bool {
        self.settings.frozen.is_some()
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.values()
    }

    pub fn node(&self, id: NodeId) -> Option<&Arc<Node>> {
        self.nodes.get(&id)
    }

    /// Whether a drain has stopped the service's slots on that node.
    pub fn is_stopped_on(&self, service: &Service, node: NodeId) -> bool {
        self.node(node).is_some_and(|node| node.admission.stops(service))
    }

    /// Those whose agent has ever answered.
    pub fn members(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes().filter(|node| node.lifecycle == Lifecycle::Ready)
    }

    pub fn nodes_by_name(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.index.by_name.values()
    }

    pub fn node_named(&self, name: &str) -> Option<&Arc<Node>> {
        self.index.by_name.get(name)
    }

    pub fn departure(&self, id: NodeId) -> Option<&Departure> {
        self.departures.get(&id)
    }

    pub fn last_departure_of(&self, name: &str) -> Option<&Departure> {
        self.departures.values().filter(|it| it.name.as_str() == name).max_by_key(|it| it.at)
    }

    /// Whether a slot can be bound to it. One stays bound to a removed node until it can move.
    pub fn knows_node(&self, id: NodeId) -> bool {
        self.nodes.contains_key(&id) || self.departures.contains_key(&id)
    }

    /// Also for a node that has been removed; the id, for one that is not known.
    pub fn node_name(&self, id: NodeId) -> NodeName {
        let known =
            self.node(id).map(|node| &node.name).or_else(|| Some(&self.departure(id)?.name));
        known.cloned().unwrap_or_else(|| id.into())
    }

    /// The proxies that take part in handovers, by name. One that has never answered has no render.
    pub fn edges(&self) -> impl Iterator<Item = &Arc<Node>> {
        let edges = self.index.edges.iter().filter_map(|(_, id)| self.nodes.get(id));
        edges.filter(|node| node.lifecycle != Lifecycle::Joining)
    }

    pub fn services(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.services.values()
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Arc<Service>> {
        self.services.get(name)
    }

    pub fn services_of_project(&self, project: &ProjectName) -> &BTreeSet<ServiceName> {
        static NONE: BTreeSet<ServiceName> = BTreeSet::new();
        self.index.by_project.get(project).unwrap_or(&NONE)
    }

    pub fn global_services(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.index.global.iter().filter_map(|name| self.service(name))
    }

    pub fn autoscaled(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.index.autoscaled.iter().filter_map(|name| self.service(name))
    }

    pub fn replica(&self, id: ReplicaId) -> Option<&Replica> {
        self.replicas.get(&id)
    }

    pub fn replicas_of(&self, service: &ServiceName) -> impl Iterator<Item = &Replica> {
        let ids = self.index.replicas_of.get(service).into_iter().flatten();
        ids.filter_map(|id| self.replicas.get(id))
    }

    pub fn replicas_on(&self, node: NodeId) -> impl Iterator<Item = &Replica> {
        let ids = self.contents(node).into_iter().flat_map(|contents| &contents.replicas);
        ids.filter_map(|id| self.replicas.get(id))
    }

    pub fn contents(&self, node: NodeId) -> Option<&NodeContents> {
        self.index.contents.get(&node)
    }

    /// The services that have the route, or are getting or giving it up.
    pub fn claimants(&self, claim: &str) -> impl Iterator<Item = &ServiceName> {
        self.index.route_claims.get(claim).into_iter().flatten()
    }

    pub fn operation(&self, id: OperationId) -> Option<&Arc<Operation>> {
        self.operations.get(&id)
    }

    pub fn operations(&self) -> impl DoubleEndedIterator<Item = &Arc<Operation>> {
        self.operations.values()
    }

    pub fn running_operations(&self) -> impl Iterator<Item = &Arc<Operation>> {
        self.index.running.iter().filter_map(|id| self.operations.get(id))
    }

    pub fn operation_on_service(&self, name: &ServiceName) -> Option<&Arc<Operation>> {
        self.operation_on(&Target::Service(name.clone()))
    }

    pub fn operation_on(&self, target: &Target) -> Option<&Arc<Operation>> {
        self.operations.get(self.index.operation_on.get(target)?)
    }
}
