//! Look-ups derived from the records, so that the work for a change follows its size.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shared::base::ids::{
    GroupName, NodeId, NodeName, OperationId, ProjectName, ReplicaId, ServiceName,
};
use shared::base::units::Resources;
use shared::spec::service::Count;
use shared::spec::volume::VolumeId;
use shared::wire::node::NodeRole;

use crate::records::{Node, Phase, Record, Replica, Stage, Target};

/// What is on a node now.
#[derive(Debug, Clone, Default)]
pub struct NodeContents {
    pub replicas: BTreeSet<ReplicaId>,
    pub ports: BTreeSet<u16>,
    pub reserved: Resources,
    pub volumes: BTreeSet<VolumeId>,
    pub tasks: BTreeSet<ReplicaId>,
}

#[derive(Debug, Clone, Default)]
pub struct Index {
    /// The nodes that have a firewall.
    pub(super) filtering: BTreeSet<NodeId>,
    pub replicas_of: BTreeMap<ServiceName, BTreeSet<ReplicaId>>,
    pub contents: BTreeMap<NodeId, NodeContents>,
    pub by_name: BTreeMap<NodeName, Arc<Node>>,
    pub purging: BTreeSet<VolumeId>,
    /// By their old names.
    pub renamed: BTreeSet<VolumeId>,
    /// What their nodes know renamed volumes as, each with its name.
    pub origins: BTreeSet<(VolumeId, VolumeId)>,
    pub edges: BTreeSet<(NodeName, NodeId)>,
    /// A route that is changing hands has two services.
    pub route_claims: BTreeMap<String, BTreeSet<ServiceName>>,
    pub operation_on: BTreeMap<Target, OperationId>,
    pub running: BTreeSet<OperationId>,
    pub by_group: BTreeMap<GroupName, BTreeSet<NodeId>>,
    /// Those with a removal, or a request for one.
    pub in_upkeep: BTreeSet<NodeId>,
    pub tasks_of: BTreeMap<ServiceName, BTreeSet<(u64, ReplicaId)>>,
    /// Also those that have ended.
    pub tasks_given_to: BTreeMap<NodeId, BTreeSet<ReplicaId>>,
    pub active_tasks: BTreeSet<ReplicaId>,
    pub by_project: BTreeMap<ProjectName, BTreeSet<ServiceName>>,
    pub jobs: BTreeSet<ServiceName>,
    pub global: BTreeSet<ServiceName>,
    pub autoscaled: BTreeSet<ServiceName>,
    pub planned_queueings: BTreeSet<ServiceName>,
    /// For each member of one of those, the service that it waits for.
    pub queued_for: BTreeMap<ServiceName, BTreeSet<ServiceName>>,
    /// Who has each service in its `restart_with`.
    pub restarted_with: BTreeMap<ServiceName, BTreeSet<ServiceName>>,
    /// Who borrows a volume of each service, in any revision that runs.
    pub borrowers_of: BTreeMap<ServiceName, BTreeSet<ServiceName>>,
    /// Who has a local port for each service, and the reverse.
    pub callers_of: BTreeMap<ServiceName, BTreeSet<NodeId>>,
    pub called_on: BTreeMap<NodeId, BTreeSet<ServiceName>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Added,
    Removed,
}

impl Presence {
    fn count(self, total: Resources, own: Resources) -> Resources {
        match self {
            Self::Added => total + own,
            Self::Removed => total - own,
        }
    }

    fn mark<T: Ord>(self, set: &mut BTreeSet<T>, item: T) {
        match self {
            Self::Added => set.insert(item),
            Self::Removed => set.remove(&item),
        };
    }

    fn mark_under<K: Ord + Clone, T: Ord>(
        self,
        sets: &mut BTreeMap<K, BTreeSet<T>>,
        key: K,
        item: T,
    ) {
        let set = sets.entry(key.clone()).or_default();
        self.mark(set, item);
        if set.is_empty() {
            sets.remove(&key);
        }
    }
}

impl Index {
    pub fn replace(&mut self, old: Option<&Record>, new: Option<&Record>) {
        // Most writes only take a replica to its next phase.
        if let (Some(Record::Replica(old)), Some(Record::Replica(new))) = (old, new) {
            let place = |it: &Replica| (it.node, it.port, it.reserve, it.phase == Phase::Gone);
            if old.service == new.service && place(old) == place(new) {
                return;
            }
        }
        if let Some(old) = old {
            self.update(old, Presence::Removed);
        }
        if let Some(new) = new {
            self.update(new, Presence::Added);
        }
    }

    fn update(&mut self, record: &Record, presence: Presence) {
        match record {
            Record::NodeUpkeep(upkeep) if upkeep.removal.is_some() || upkeep.request.is_some() => {
                presence.mark(&mut self.in_upkeep, upkeep.node)
            }
            Record::Node(node) => {
                presence.mark_under(&mut self.by_group, node.grant.group.clone(), node.id);
                if node.has_role(NodeRole::Edge) {
                    presence.mark(&mut self.edges, (node.name.clone(), node.id));
                }
                match presence {
                    Presence::Added => self.by_name.insert(node.name.clone(), node.clone()),
                    Presence::Removed => self.by_name.remove(&node.name),
                };
            }
            Record::Volume(volume) => {
                presence.mark(
                    &mut self.contents.entry(volume.node).or_default().volumes,
                    volume.id.clone(),
                );
                if volume.renamed_to.is_some() {
                    presence.mark(&mut self.renamed, volume.id.clone());
                }
                if let Some(origin) = &volume.origin {
                    presence.mark(&mut self.origins, (origin.clone(), volume.id.clone()));
                }
                if volume.purging {
                    presence.mark(&mut self.purging, volume.id.clone());
                }
            }
            Record::LocalPort(port) => {
                presence.mark_under(&mut self.callers_of, port.service.clone(), port.node);
                presence.mark_under(&mut self.called_on, port.node, port.service.clone());
                for (_, number) in port.ports() {
                    presence.mark(&mut self.contents.entry(port.node).or_default().ports, number);
                }
            }
            Record::Queueing(it) if it.is_planned() => {
                presence.mark(&mut self.planned_queueings, it.service.clone());
                for member in it.members() {
                    presence.mark_under(&mut self.queued_for, member.clone(), it.service.clone());
                }
            }
            Record::Task(task) => {
                presence.mark_under(
                    &mut self.tasks_of,
                    task.service.clone(),
                    (task.number, task.id),
                );
                if !task.state().has_ended() {
                    presence.mark(&mut self.active_tasks, task.id);
                }
                if let Some(node) = task.node {
                    presence.mark_under(&mut self.tasks_given_to, node, task.id);
                }
                if let Some(node) = task.occupies() {
                    let contents = self.contents.entry(node).or_default();
                    presence.mark(&mut contents.tasks, task.id);
                    contents.reserved = presence.count(contents.reserved, task.run.reserve);
                }
            }
            Record::Service(service) => {
                let project = service.project.clone();
                presence.mark_under(&mut self.by_project, project, service.name().clone());
                if service.spec.job.is_some() {
                    presence.mark(&mut self.jobs, service.name().clone());
                }
                if service.count == Count::Global {
                    presence.mark(&mut self.global, service.name().clone());
                }
                for used in &service.spec.restart_with {
                    presence.mark_under(
                        &mut self.restarted_with,
                        used.clone(),
                        service.name().clone(),
                    );
                }
                for volume in service.runs().flat_map(|run| run.borrowed.values()) {
                    let (lender, own) = (volume.from.clone(), service.name().clone());
                    presence.mark_under(&mut self.borrowers_of, lender, own);
                }
                if service.spec.autoscale.is_some() {
                    presence.mark(&mut self.autoscaled, service.name().clone());
                }
                for route in service.spec.routes.iter().chain(&service.published) {
                    presence.mark_under(
                        &mut self.route_claims,
                        route.claim(),
                        service.name().clone(),
                    );
                }
            }
            Record::Replica(replica) => {
                presence.mark_under(&mut self.replicas_of, replica.service.clone(), replica.id);
                let contents = self.contents.entry(replica.node).or_default();
                presence.mark(&mut contents.replicas, replica.id);
                for port in replica.ports() {
                    presence.mark(&mut contents.ports, port);
                }
                if replica.phase != Phase::Gone {
                    contents.reserved = presence.count(contents.reserved, replica.reserve);
                }
            }
            Record::Operation(operation) if operation.stage != Stage::Ended => {
                presence.mark(&mut self.running, operation.id);
                for target in &operation.targets {
                    match presence {
                        Presence::Added => self.operation_on.insert(target.clone(), operation.id),
                        Presence::Removed => self.operation_on.remove(target),
                    };
                }
            }
            _ => {}
        }
    }

    /// For a node that has been removed. It stays while a volume or a run still refers to it.
    pub fn forget_if_vacant(&mut self, node: NodeId) {
        let is_vacant = |it: &NodeContents| {
            it.replicas.len() + it.ports.len() + it.volumes.len() + it.tasks.len() == 0
        };
        if self.contents.get(&node).is_some_and(is_vacant) {
            self.contents.remove(&node);
        }
    }
}
