//! Two nodes behind NAT cannot reach each other, so what talks to each other must not be on two of them.

use std::collections::{BTreeMap, BTreeSet};

use shared::base::ids::{NodeId, ServiceName};
use shared::spec::service::ServiceSpec;
use shared::wire::node::NodeRole;

use super::Fleet;

type NodesByService = BTreeMap<ServiceName, BTreeSet<NodeId>>;

/// What is on the nodes behind NAT.
#[derive(Debug, Clone, Default)]
pub struct NatSites {
    /// Empty unless there are two or more.
    nodes: BTreeSet<NodeId>,
    edges: BTreeSet<NodeId>,
    homes: NodesByService,
    callers: NodesByService,
}

impl NatSites {
    /// With nothing on them, and only those that count.
    pub fn vacant(fleet: &Fleet, counts: impl Fn(NodeId) -> bool) -> Self {
        let all = || fleet.nodes().filter(|it| it.is_behind_nat() && counts(it.id));
        if fleet.settings().mesh.is_none() || all().nth(1).is_none() {
            return Self::default();
        }
        let edges = all().filter(|it| it.has_role(NodeRole::Edge)).map(|it| it.id).collect();
        Self { nodes: all().map(|it| it.id).collect(), edges, ..Self::default() }
    }

    /// As the fleet is.
    pub fn of(fleet: &Fleet, counts: impl Fn(NodeId) -> bool) -> Self {
        let mut sites = Self::vacant(fleet, counts);
        sites.add_services(fleet, |_| true);
        // A proxy checks every replica of a service that it has a port for, also for a job's sake.
        for port in sites.nodes.iter().flat_map(|node| fleet.local_ports_on(*node)) {
            sites.callers.entry(port.service.clone()).or_default().insert(port.node);
        }
        sites
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn add_services(&mut self, fleet: &Fleet, counts: impl Fn(&ServiceName) -> bool) {
        for node in self.nodes.clone() {
            let names = fleet.services_on(node).into_iter().filter(|it| counts(it));
            for service in names.filter_map(|it| fleet.service(it)) {
                self.add(&service.spec, node);
            }
        }
    }

    pub fn add(&mut self, spec: &ServiceSpec, node: NodeId) {
        if self.nodes.contains(&node) {
            self.homes.entry(spec.name.clone()).or_default().insert(node);
            for used in &spec.run.uses {
                self.callers.entry(used.clone()).or_default().insert(node);
            }
        }
    }

    /// A node that the service could not talk to from `node`, and would have to.
    pub fn out_of_reach(&self, spec: &ServiceSpec, node: NodeId) -> Option<NodeId> {
        self.nodes.get(&node)?;
        let peers = spec.run.uses.iter().chain(spec.run.cluster.then_some(&spec.name));
        let called = peers.filter_map(|it| self.homes.get(it));
        let edges = (!spec.routes.is_empty()).then_some(&self.edges);
        let all = called.chain(self.callers.get(&spec.name)).chain(edges);
        all.flatten().copied().find(|other| *other != node)
    }
}
