//! Which parts of the fleet a changed record makes the planner look at again.

use super::Service;
use shared::ids::NodeId;
use shared::route::Route;
use std::sync::Arc;

use super::{Fleet, Holds, Key, Phase, Record};

fn is_unissued(record: Option<&Record>) -> bool {
    matches!(record, Some(Record::AcmeHost(it)) if it.in_use && it.issued.is_none())
}

impl Fleet {
    pub(super) fn touch(&mut self, key: &Key, old: Option<&Record>, new: Option<&Record>) {
        self.touch_workloads(old, new);
        self.touch_firewalls(old, new);
        let wanted = |record: Option<&Record>| matches!(record, Some(Record::Replica(replica)) if replica.phase.is_wanted_on_node());
        self.touched.upkeep |=
            matches!(key, Key::Settings | Key::Node(_) | Key::Group(_) | Key::Tenure(_));
        self.touched.certificates |= match (old, new) {
            (Some(Record::Service(old)), Some(Record::Service(new))) => {
                (&old.spec.routes, &old.published) != (&new.spec.routes, &new.published)
            }
            _ => matches!(key, Key::Settings | Key::Service(_)),
        };
        let service = match (key, new.or(old)) {
            (Key::Tenure(id), _) => {
                let phase = |record: Option<&Record>| match record {
                    Some(Record::Tenure(tenure)) => tenure.phase(),
                    _ => None,
                };
                return self.touched.wanted_sets.extend((phase(old) != phase(new)).then_some(*id));
            }
            (Key::Service(name), _) => name,
            (_, Some(Record::Replica(replica))) => {
                let has_new_order = matches!(old, Some(Record::Replica(old)) if old.restart_pid != replica.restart_pid);
                if wanted(old) != wanted(new) || replica.phase == Phase::Stopping || has_new_order {
                    self.touched.wanted_sets.insert(replica.node);
                }
                // Its room is the same in every phase but the last.
                if wanted(old) && wanted(new) {
                    self.touched.services.insert(replica.service.clone());
                    return;
                }
                &replica.service
            }
            (_, Some(Record::Operation(operation))) => {
                return operation.services().for_each(|name| self.claims.invalidate(name));
            }
            (Key::Node(id), _) => {
                self.touched.nodes.insert(*id);
                self.touched.wanted_sets.insert(*id);
                return self.touch_tenants(*id);
            }
            (_, Some(Record::Volume(volume))) => {
                self.touched.wanted_sets.insert(volume.node);
                &volume.id.service
            }
            _ => return,
        };
        self.claims.invalidate(service);
        self.touched.services.insert(service.clone());
    }

    /// What follows for local ports, pulls and measurements.
    fn touch_workloads(&mut self, old: Option<&Record>, new: Option<&Record>) {
        let is_gauged = |record: Option<&Record>| match record {
            Some(Record::Service(service)) => usize::from(service.spec.autoscale.is_some()),
            Some(Record::Operation(operation)) => operation.holds.trials.len(),
            _ => 0,
        };
        if is_gauged(old) != is_gauged(new) {
            self.touched.wanted_sets.extend(self.nodes.keys());
        }
        // A registry's login changes under replicas that go on running.
        if let (Some(Record::Service(old)), Some(Record::Service(new))) = (old, new)
            && old.run_revision == new.run_revision
            && old.spec.run.secret_versions != new.spec.run.secret_versions
        {
            self.touched.wanted_sets.extend(new.slots.iter().map(|slot| slot.node));
        }
        match new.or(old) {
            Some(Record::Settings(new)) if matches!(old, Some(Record::Settings(old)) if (&old.proxy.trusted_proxies, &old.outgoing_certificates) != (&new.proxy.trusted_proxies, &new.outgoing_certificates)) =>
            {
                self.touched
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
                self.touched
                    .services
                    .extend(self.services.values().filter(serves).map(|it| it.name().clone()));
            }
            Some(Record::Service(_)) => {
                for record in old.into_iter().chain(new) {
                    let Record::Service(service) = record else { continue };
                    let called =
                        service.spec.run.uses.iter().chain(new.is_none().then(|| service.name()));
                    let callers: Vec<_> = called.flat_map(|name| self.callers_of(name)).collect();
                    self.touched.callers.extend(callers);
                }
            }
            Some(Record::Replica(replica))
                if new.is_none() || !replica.phase.is_wanted_on_node() =>
            {
                self.touch_calls(replica.node)
            }
            Some(Record::Node(node)) => self.touch_calls(node.id),
            Some(Record::Task(task)) => {
                self.claims.invalidate(&task.service);
                self.touched.wanted_sets.extend(task.node);
                task.node
                    .filter(|_| task.state().has_ended())
                    .into_iter()
                    .for_each(|node| self.touch_calls(node));
            }
            Some(Record::LocalPort(port)) => {
                self.touched.wanted_sets.insert(port.node);
                self.touched.local_ports.insert(port.node);
                self.touched.services.insert(port.service.clone());
            }
            Some(Record::Operation(operation)) => {
                let holds = |record: Option<&Record>| match record {
                    Some(Record::Operation(operation)) => operation.holds.clone(),
                    _ => Holds::default(),
                };
                let (before, after) = (holds(old), holds(new));
                if before != after {
                    self.touched
                        .wanted_sets
                        .extend(before.migration.iter().chain(&after.migration).map(|it| it.from));
                    let pulls = |holds: &Holds| -> Vec<_> {
                        holds.gates.values().flat_map(|gate| gate.pull_on.clone()).collect()
                    };
                    let pulls = [pulls(&before), pulls(&after)];
                    self.touched
                        .wanted_sets
                        .extend(pulls.iter().flatten().filter(|_| pulls[0] != pulls[1]));
                    self.touched.services.extend(operation.services().cloned());
                }
            }
            _ => {}
        }
    }

    /// The node's local ports, and the services behind them.
    pub(super) fn touch_calls(&mut self, node: NodeId) {
        if let Some(called) = self.index.called_on.get(&node) {
            self.touched.callers.insert(node);
            self.touched.services.extend(called.iter().cloned());
        }
    }
}
