//! What the planner must look at again: because a record has changed, or because it was told to.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use shared::base::ids::{NodeId, ServiceName};
use shared::spec::route::{Host, Route};

use super::Fleet;
use super::disruptions::Disruption;
use crate::records::{
    AcmeHost, Gates, Key, Operation, Phase, Queueing, Record, Replica, Service, Settings, Task,
};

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
    /// Something that standbys or backups depend on.
    pub(super) copies: bool,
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

    /// Those of [`Self::services_on`], and those that the node calls.
    pub fn mark_services_on(&mut self, node: NodeId) {
        let services: Vec<_> = self.services_on(node).into_iter().cloned().collect();
        self.dirty.services.extend(services);
        self.mark_calls(node);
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

    /// Has the standbys and the backups looked at again.
    pub fn mark_copies(&mut self) {
        self.dirty.copies = true;
    }

    pub fn take_dirty_copies(&mut self) -> bool {
        take(&mut self.dirty.copies)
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
        (self.dirty.upkeep, self.dirty.certificates, self.dirty.copies) = (true, true, true);
    }

    /// Marks what follows from one write.
    pub(super) fn mark_change(&mut self, key: &Key, old: Option<&Record>, new: Option<&Record>) {
        macro_rules! versions {
            ($kind:ident) => {
                [old, new].map(|it| if let Some(Record::$kind(it)) = it { Some(it) } else { None })
            };
        }
        self.mark_firewalls(old, new);
        self.mark_mesh(old, new);
        match key {
            Key::Settings => self.mark_settings(versions!(Settings)),
            Key::AcmeHost(host) => self.mark_acme_host(host, versions!(AcmeHost)),
            Key::Node(id) => {
                self.dirty.upkeep = true;
                self.dirty.nodes.insert(*id);
                self.dirty.wanted_sets.insert(*id);
                self.mark_services_on(*id);
                self.mark_standbys_from(*id);
            }
            Key::Group(_) => self.dirty.upkeep = true,
            Key::NodeUpkeep(id) => {
                let [before, after] = versions!(NodeUpkeep).map(|it| it?.phase());
                self.dirty.upkeep = true;
                self.dirty.wanted_sets.extend((before != after).then_some(*id));
            }
            Key::Service(name) => self.mark_service(name, versions!(Service)),
            Key::Replica(_) => self.mark_replica(versions!(Replica)),
            Key::Operation(_) => self.mark_operation(versions!(Operation)),
            Key::Volume(id) => {
                let [old, new] = versions!(Volume);
                if let Some(volume) = new.or(old) {
                    self.dirty.wanted_sets.insert(volume.node);
                    self.mark_room_of(&id.service);
                    self.mark_standbys_of(&id.service);
                    self.mark_borrowers_of(&id.service);
                }
            }
            Key::Task(_) => self.mark_task(versions!(Task)),
            Key::LocalPort(node, service) => {
                if new.or(old).is_some() {
                    self.dirty.wanted_sets.insert(*node);
                    self.dirty.local_ports.insert(*node);
                    self.dirty.services.insert(service.clone());
                }
            }
            Key::Queueing(_) => self.mark_queueing(versions!(Queueing)),
            Key::Standby(_) => {
                for standby in versions!(Standby).into_iter().flatten() {
                    let owner = self.owner_of(&standby.slot);
                    self.dirty.wanted_sets.extend(owner.into_iter().chain([standby.node]));
                }
                (self.dirty.upkeep, self.dirty.copies) = (true, true);
            }
            Key::Backups(_) => {
                let running = versions!(Backups).map(|it| it?.running?.node);
                self.dirty.wanted_sets.extend(running.into_iter().flatten());
                self.dirty.copies = true;
            }
            Key::Counters
            | Key::AcmeAccount
            | Key::Departure(_)
            | Key::Event(_)
            | Key::JoinToken(_)
            | Key::AccessToken(_)
            | Key::Administrator(_)
            | Key::Audit(_)
            | Key::Revision(..)
            | Key::Plan(_)
            | Key::Secret(_)
            | Key::NextRun(_) => {}
        }
    }

    fn mark_room_of(&mut self, service: &ServiceName) {
        self.claims.invalidate(service);
        self.dirty.services.insert(service.clone());
    }

    fn mark_borrowers_of(&mut self, lender: &ServiceName) {
        self.dirty
            .services
            .extend(self.index.borrowers_of.get(lender).into_iter().flatten().cloned());
    }

    /// The node's local ports, and the services behind them.
    fn mark_calls(&mut self, node: NodeId) {
        if let Some(called) = self.index.called_on.get(&node) {
            self.dirty.callers.insert(node);
            self.dirty.services.extend(called.iter().cloned());
        }
    }

    fn mark_settings(&mut self, versions: [Option<&Settings>; 2]) {
        (self.dirty.upkeep, self.dirty.certificates, self.dirty.copies) = (true, true, true);
        // These decide whether a host that waits for its certificate is served over plain HTTP.
        if let [Some(old), Some(new)] =
            versions.map(|it| it.map(|it| (&it.proxy.trusted_proxies, &it.outgoing_certificates)))
            && old != new
            && !self.acme_hosts.is_empty()
        {
            self.dirty.services.extend(self.services.keys().cloned());
        }
    }

    fn mark_acme_host(&mut self, host: &Host, versions: [Option<&Arc<AcmeHost>>; 2]) {
        let [was_waiting, is_waiting] =
            versions.map(|it| it.is_some_and(|it| it.in_use && it.issued.is_none()));
        if was_waiting != is_waiting {
            let serves = |it: &&Arc<Service>| {
                it.published.iter().filter_map(Route::http).any(|route| route.host == *host)
            };
            self.dirty
                .services
                .extend(self.services.values().filter(serves).map(|it| it.name().clone()));
        }
    }

    fn mark_service(&mut self, name: &ServiceName, [old, new]: [Option<&Arc<Service>>; 2]) {
        let is_gauged =
            |it: Option<&Arc<Service>>| it.is_some_and(|it| it.spec.autoscale.is_some());
        if is_gauged(old) != is_gauged(new) {
            self.dirty.wanted_sets.extend(self.nodes.keys());
        }
        // A registry's login changes under replicas that go on running.
        if let (Some(old), Some(new)) = (old, new)
            && old.run_revision == new.run_revision
            && old.spec.run.secret_versions != new.spec.run.secret_versions
        {
            self.dirty.wanted_sets.extend(new.slots.iter().map(|slot| slot.node));
        }
        // Where its name leads, for those that call it.
        let is_named_alike = |old: &Service, new: &Service| {
            (old.run_revision, old.older_runs.len(), &old.spec.aliases)
                == (new.run_revision, new.older_runs.len(), &new.spec.aliases)
                && (new.spec.run.ports.udp().next().is_none() || old.slots == new.slots)
        };
        let has_numbers = |it: &Service| {
            it.runs().any(|run| run.port_number().is_some() || !run.ports.is_empty())
        };
        if let (Some(old), Some(new)) = (old, new)
            && (has_numbers(old) || has_numbers(new) || old.spec.aliases != new.spec.aliases)
            && !is_named_alike(old, new)
        {
            self.dirty.wanted_sets.extend(self.callers_of(name).collect::<Vec<_>>());
        }
        self.mark_borrowers_of(name);
        // A roll-back changes which artifact comes next.
        if let Some((service, slot)) = new.zip(self.queueing(name).and_then(|it| it.slot)) {
            self.dirty.wanted_sets.extend(service.home_of(slot));
        }
        for service in old.into_iter().chain(new) {
            let called = service.spec.run.uses.iter().chain(new.is_none().then_some(name));
            let callers: Vec<_> = called.flat_map(|name| self.callers_of(name)).collect();
            self.dirty.callers.extend(callers);
        }
        self.dirty.certificates |= old.zip(new).is_none_or(|(old, new)| {
            (&old.spec.routes, &old.published) != (&new.spec.routes, &new.published)
        });
        if old.into_iter().chain(new).any(|it| !it.spec.run.volumes.is_empty()) {
            self.mark_standbys_of(name);
        }
        self.mark_room_of(name);
    }

    fn mark_replica(&mut self, [old, new]: [Option<&Replica>; 2]) {
        let Some(replica) = new.or(old) else { return };
        let [was_wanted, is_wanted] =
            [old, new].map(|it| it.is_some_and(|it| it.phase.is_wanted_on_node()));
        if !is_wanted {
            self.mark_calls(replica.node);
        }
        let order = |it: &Replica| (it.restart_pid, it.drained_stale_pid());
        let has_new_order = old.is_some_and(|old| order(old) != order(replica));
        // A queue may wait for it to have restarted.
        if old.is_some_and(|old| old.stale_pid.is_some()) {
            self.dirty.services.extend(self.index.planned_queueings.iter().cloned());
        }
        let joint = self.planned_queueing_of(&replica.service).filter(|it| !it.party.is_empty());
        self.dirty.services.extend(joint.map(|it| it.service.clone()));
        if was_wanted != is_wanted
            && self.service(&replica.service).is_some_and(|it| it.runs().any(|run| run.cluster))
        {
            let peers: Vec<_> = self.replicas_of(&replica.service).map(|it| it.node).collect();
            self.dirty.wanted_sets.extend(peers);
        }
        if was_wanted != is_wanted || replica.phase == Phase::Stopping || has_new_order {
            self.dirty.wanted_sets.insert(replica.node);
        }
        // Its room is the same in every phase but the last.
        if was_wanted && is_wanted {
            self.dirty.services.insert(replica.service.clone());
        } else {
            self.mark_room_of(&replica.service);
        }
    }

    fn mark_operation(&mut self, [old, new]: [Option<&Arc<Operation>>; 2]) {
        let Some(operation) = new.or(old) else { return };
        for name in operation.services() {
            self.claims.invalidate(name);
        }
        self.dirty.copies |= operation.is_settled();
        let none = Gates::default();
        let [before, after] = [old, new].map(|it| it.map_or(&none, |it| &it.gates));
        if before == after {
            return;
        }
        // Canaries are measured on every node.
        if before.canaries.len() != after.canaries.len() {
            self.dirty.wanted_sets.extend(self.nodes.keys());
        }
        self.dirty
            .wanted_sets
            .extend(before.migration.iter().chain(&after.migration).map(|it| it.from));
        for name in before.migrations().chain(after.migrations()).flat_map(|it| &it.party) {
            self.dirty.services.insert(name.clone());
        }
        for migration in before.migrations().chain(after.migrations()) {
            self.mark_standbys_of(&migration.service);
        }
        let pulls = [before, after]
            .map(|it| Vec::from_iter(it.services.values().flat_map(|gate| &gate.pull_on)));
        if pulls[0] != pulls[1] {
            self.dirty.wanted_sets.extend(pulls.into_iter().flatten());
        }
        self.dirty.services.extend(operation.services().cloned());
    }

    fn mark_queueing(&mut self, versions @ [old, new]: [Option<&Queueing>; 2]) {
        for queueing in versions.into_iter().flatten() {
            self.dirty.services.extend(queueing.members().chain([&queueing.service]).cloned());
            let service = self.service(&queueing.service);
            let upcoming =
                service.zip(queueing.slot).and_then(|(it, slot)| it.upcoming_artifact(slot));
            if old.is_some_and(Queueing::is_planned) != new.is_some_and(Queueing::is_planned) {
                self.dirty.wanted_sets.extend(upcoming.map(|(node, _)| node));
            }
        }
    }

    fn mark_task(&mut self, [old, new]: [Option<&Arc<Task>>; 2]) {
        let Some(task) = new.or(old) else { return };
        self.claims.invalidate(&task.service);
        if let Some(node) = task.node {
            self.dirty.wanted_sets.insert(node);
            if task.state().has_ended() {
                self.mark_calls(node);
            }
        }
    }
}
