//! The writes that others may make. Counters, events, tokens, tasks and history are not among them:
//! each of those has methods that keep its rules and its bound.

use std::sync::Arc;

use shared::api::plan::Plan;
use shared::base::ids::{NodeId, OperationId, ReplicaId, ServiceName};
use shared::spec::route::Host;
use shared::spec::secret::SecretName;
use shared::spec::volume::VolumeId;

use super::Fleet;
use crate::records::{
    AcmeAccount, AcmeHost, Key, LocalPort, NextRun, Node, NodeUpkeep, Operation, Record, Replica,
    Secret, Service, Settings, Volume,
};

impl Fleet {
    pub fn set_settings(&mut self, settings: Settings) {
        self.put(Record::Settings(settings));
    }

    pub fn set_operation(&mut self, operation: impl Into<Arc<Operation>>) {
        self.put(Record::Operation(operation.into()));
    }

    pub fn set_service(&mut self, service: impl Into<Arc<Service>>) {
        self.put(Record::Service(service.into()));
    }

    pub fn set_node(&mut self, node: impl Into<Arc<Node>>) {
        self.put(Record::Node(node.into()));
    }

    pub fn set_replica(&mut self, replica: Replica) {
        self.put(Record::Replica(replica));
    }

    pub fn forget_replica(&mut self, id: ReplicaId) {
        self.delete(Key::Replica(id));
    }

    pub fn set_volume(&mut self, volume: Volume) {
        self.put(Record::Volume(volume));
    }

    pub fn forget_volume(&mut self, id: VolumeId) {
        self.delete(Key::Volume(id));
    }

    pub fn set_secret(&mut self, secret: impl Into<Arc<Secret>>) {
        self.put(Record::Secret(secret.into()));
    }

    pub fn forget_secret(&mut self, name: SecretName) {
        self.delete(Key::Secret(name));
    }

    pub fn set_upkeep(&mut self, upkeep: impl Into<Arc<NodeUpkeep>>) {
        self.put(Record::NodeUpkeep(upkeep.into()));
    }

    pub fn forget_upkeep(&mut self, node: NodeId) {
        self.delete(Key::NodeUpkeep(node));
    }

    pub fn set_next_run(&mut self, next_run: NextRun) {
        self.put(Record::NextRun(next_run));
    }

    pub fn forget_next_run(&mut self, job: ServiceName) {
        self.delete(Key::NextRun(job));
    }

    pub fn set_local_port(&mut self, local_port: LocalPort) {
        self.put(Record::LocalPort(local_port));
    }

    pub fn forget_local_port(&mut self, node: NodeId, service: ServiceName) {
        self.delete(Key::LocalPort(node, service));
    }

    pub fn set_acme_account(&mut self, acme_account: AcmeAccount) {
        self.put(Record::AcmeAccount(acme_account));
    }

    pub fn forget_acme_account(&mut self) {
        self.delete(Key::AcmeAccount);
    }

    pub fn set_acme_host(&mut self, acme_host: impl Into<Arc<AcmeHost>>) {
        self.put(Record::AcmeHost(acme_host.into()));
    }

    pub fn forget_acme_host(&mut self, host: Host) {
        self.delete(Key::AcmeHost(host));
    }

    /// It is stored, and not kept in memory.
    pub fn keep_plan(&mut self, operation: OperationId, plan: Arc<Plan>) {
        self.put(Record::Plan(operation, plan));
    }
}
