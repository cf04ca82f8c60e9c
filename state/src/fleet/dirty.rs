//! Which parts of the fleet a changed record makes the planner look at again.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use shared::base::ids::{NodeId, ServiceName};
use shared::spec::route::Route;

use super::Fleet;
use super::disruptions::Disruption;
use crate::records::{Gates, Key, Phase, Record, Service};

/// What has changed since the planner last looked.
#[derive(Debug, Clone, Default)]
pub(super) struct Dirty {
    pub(super) services: BTreeSet<ServiceName>,
    /// Nodes whose wanted set may differ.
    pub(super) wanted_sets: BTreeSet<NodeId>,
    pub(super) nodes: BTreeSet<NodeId>,
    /// Something that scale-down, recycling or a reboot depends on.
    pub(super) upkeep: bool,
    /// They count once the round has committed.
    pub(super) disruptions: Vec<Disruption>,
    /// Something that decides which hosts need automatic certificates.
    pub(super) certificates: bool,
    /// Nodes that may have a local port that nothing needs any more.
    pub(super) callers: BTreeSet<NodeId>,
    /// Nodes that have gained or lost a local port.
    pub(super) local_ports: BTreeSet<NodeId>,
}

impl Fleet {
    /// Has their handovers run again.
    pub fn mark_services(&mut self, names: impl IntoIterator<Item = ServiceName>) {
        self.dirty.services.extend(names);
    }

    pub fn dirty_services(&self) -> &BTreeSet<ServiceName> {
        &self.dirty.services
    }

    pub fn take_dirty_services(&mut self) -> BTreeSet<ServiceName> {
        take(&mut self.dirty.services)
    }

    /// Has the node sent its wanted set again.
    pub fn mark_wanted_set(&mut self, node: NodeId) {
        self.dirty.wanted_sets.insert(node);
    }

    pub fn take_dirty_wanted_sets(&mut self) -> BTreeSet<NodeId> {
        take(&mut self.dirty.wanted_sets)
    }

    /// As if its record had changed.
    pub fn mark_node(&mut self, node: NodeId) {
        self.dirty.nodes.insert(node);
    }

    pub fn dirty_nodes(&self) -> &BTreeSet<NodeId> {
        &self.dirty.nodes
    }

    pub fn take_dirty_nodes(&mut self) -> BTreeSet<NodeId> {
        take(&mut self.dirty.nodes)
    }

    /// Has the groups looked at again.
    pub fn mark_upkeep(&mut self) {
        self.dirty.upkeep = true;
    }

    pub fn take_dirty_upkeep(&mut self) -> bool {
        take(&mut self.dirty.upkeep)
    }

    pub fn take_dirty_certificates(&mut self) -> bool {
        take(&mut self.dirty.certificates)
    }

    pub fn take_dirty_callers(&mut self) -> BTreeSet<NodeId> {
        take(&mut self.dirty.callers)
    }

    pub fn take_dirty_local_ports(&mut self) -> BTreeSet<NodeId> {
        take(&mut self.dirty.local_ports)
    }

    /// It counts once the round has committed.
    pub fn note_disruption(&mut self, disruption: Disruption) {
        self.dirty.disruptions.push(disruption);
    }

    pub fn take_disruptions(&mut self) -> Vec<Disruption> {
        take(&mut self.dirty.disruptions)
    }

    /// For the end of a hold, during which nothing was planned or sent.
    pub fn mark_everything(&mut self) {
        self.dirty.services.extend(self.services.keys().cloned());
        self.dirty.wanted_sets.extend(self.nodes.keys());
        (self.dirty.upkeep, self.dirty.certificates) = (true, true);
    }
}

fn is_unissued(record: Option<&Record>) -> bool {
    matches!(record, Some(Record::AcmeHost(it)) if it.in_use && it.issued.is_none())
}

impl Fleet {
    pub(super) fn mark_change(&mut self, key: &Key, old: Option<&Record>, new: Option<&Record>) {
        self.mark_workloads(old, new);
        self.mark_firewalls(old, new);
        let wanted = |record: Option<&Record>| matches!(record, Some(Record::Replica(replica)) if replica.phase.is_wanted_on_node());
        self.dirty.upkeep |=
            matches!(key, Key::Settings | Key::Node(_) | Key::Group(_) | Key::NodeUpkeep(_));
        self.dirty.certificates |= match (old, new) {
            (Some(Record::Service(old)), Some(Record::Service(new))) => {
                (&old.spec.routes, &old.published) != (&new.spec.routes, &new.published)
            }
            _ => matches!(key, Key::Settings | Key::Service(_)),
        };
        let service = match (key, new.or(old)) {
            (Key::NodeUpkeep(id), _) => {
                let phase = |record: Option<&Record>| match record {
                    Some(Record::NodeUpkeep(upkeep)) => upkeep.phase(),
                    _ => None,
                };
                return self.dirty.wanted_sets.extend((phase(old) != phase(new)).then_some(*id));
            }
            (Key::Service(name), _) => name,
            (_, Some(Record::Replica(replica))) => {
                let has_new_order = matches!(old, Some(Record::Replica(old)) if old.restart_pid != replica.restart_pid);
                if wanted(old) != wanted(new) || replica.phase == Phase::Stopping || has_new_order {
                    self.dirty.wanted_sets.insert(replica.node);
                }
                // Its room is the same in every phase but the last.
                if wanted(old) && wanted(new) {
                    self.dirty.services.insert(replica.service.clone());
                    return;
                }
                &replica.service
            }
            (_, Some(Record::Operation(operation))) => {
                return operation.services().for_each(|name| self.claims.invalidate(name));
            }
            (Key::Node(id), _) => {
                self.dirty.nodes.insert(*id);
                self.dirty.wanted_sets.insert(*id);
                return self.mark_services_on(*id);
            }
            (_, Some(Record::Volume(volume))) => {
                self.dirty.wanted_sets.insert(volume.node);
                &volume.id.service
            }
            _ => return,
        };
        self.claims.invalidate(service);
        self.dirty.services.insert(service.clone());
    }

    /// What follows for local ports, pulls and measurements.
    fn mark_workloads(&mut self, old: Option<&Record>, new: Option<&Record>) {
        let is_gauged = |record: Option<&Record>| match record {
            Some(Record::Service(service)) => usize::from(service.spec.autoscale.is_some()),
            Some(Record::Operation(operation)) => operation.gates.canaries.len(),
            _ => 0,
        };
        if is_gauged(old) != is_gauged(new) {
            self.dirty.wanted_sets.extend(self.nodes.keys());
        }
        // A registry's login changes under replicas that go on running.
        if let (Some(Record::Service(old)), Some(Record::Service(new))) = (old, new)
            && old.run_revision == new.run_revision
            && old.spec.run.secret_versions != new.spec.run.secret_versions
        {
            self.dirty.wanted_sets.extend(new.slots.iter().map(|slot| slot.node));
        }
        match new.or(old) {
            Some(Record::Settings(new)) if matches!(old, Some(Record::Settings(old)) if (&old.proxy.trusted_proxies, &old.outgoing_certificates) != (&new.proxy.trusted_proxies, &new.outgoing_certificates)) =>
            {
                self.dirty
                    .services
                    .extend(self.services.keys().filter(|_| !self.acme_hosts.is_empty()).cloned());
            }
            Some(Record::AcmeHost(record)) if is_unissued(old) != is_unissued(new) => {
                let serves = |it: &&Arc<Service>| {
                    it.published
                        .iter()
                        .filter_map(Route::http)
                        .any(|route| route.host == record.host)
                };
                self.dirty
                    .services
                    .extend(self.services.values().filter(serves).map(|it| it.name().clone()));
            }
            Some(Record::Service(_)) => {
                for record in old.into_iter().chain(new) {
                    let Record::Service(service) = record else { continue };
                    let called =
                        service.spec.run.uses.iter().chain(new.is_none().then(|| service.name()));
                    let callers: Vec<_> = called.flat_map(|name| self.callers_of(name)).collect();
                    self.dirty.callers.extend(callers);
                }
            }
            Some(Record::Replica(replica))
                if new.is_none() || !replica.phase.is_wanted_on_node() =>
            {
                self.mark_calls(replica.node)
            }
            Some(Record::Node(node)) => self.mark_calls(node.id),
            Some(Record::Task(task)) => {
                self.claims.invalidate(&task.service);
                self.dirty.wanted_sets.extend(task.node);
                task.node
                    .filter(|_| task.state().has_ended())
                    .into_iter()
                    .for_each(|node| self.mark_calls(node));
            }
            Some(Record::LocalPort(port)) => {
                self.dirty.wanted_sets.insert(port.node);
                self.dirty.local_ports.insert(port.node);
                self.dirty.services.insert(port.service.clone());
            }
            Some(Record::Operation(operation)) => {
                let gates = |record: Option<&Record>| match record {
                    Some(Record::Operation(operation)) => operation.gates.clone(),
                    _ => Gates::default(),
                };
                let (before, after) = (gates(old), gates(new));
                if before != after {
                    self.dirty
                        .wanted_sets
                        .extend(before.migration.iter().chain(&after.migration).map(|it| it.from));
                    let pulls = |gates: &Gates| -> Vec<_> {
                        gates.services.values().flat_map(|gate| gate.pull_on.clone()).collect()
                    };
                    let pulls = [pulls(&before), pulls(&after)];
                    self.dirty
                        .wanted_sets
                        .extend(pulls.iter().flatten().filter(|_| pulls[0] != pulls[1]));
                    self.dirty.services.extend(operation.services().cloned());
                }
            }
            _ => {}
        }
    }

    /// The node's local ports, and the services behind them.
    pub(super) fn mark_calls(&mut self, node: NodeId) {
        if let Some(called) = self.index.called_on.get(&node) {
            self.dirty.callers.insert(node);
            self.dirty.services.extend(called.iter().cloned());
        }
    }
}
