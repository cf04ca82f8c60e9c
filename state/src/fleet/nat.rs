//! NAT leaves some pairs of nodes without a tunnel, so what talks to each other must not be on such a pair.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shared::base::ids::{NodeId, ServiceName};
use shared::spec::service::ServiceSpec;
use shared::wire::node::NodeRole;

use super::Fleet;
use crate::records::Node;

type NodesByService = BTreeMap<ServiceName, BTreeSet<NodeId>>;

/// What is on the nodes that lack a tunnel to some other.
#[derive(Debug, Clone, Default)]
pub struct NatSites {
    nodes: BTreeMap<NodeId, Arc<Node>>,
    /// What can move will leave these, and what cannot will be back.
    lost: BTreeSet<NodeId>,
    edges: BTreeSet<NodeId>,
    homes: NodesByService,
    callers: NodesByService,
}

impl NatSites {
    /// With nothing on them.
    pub fn vacant(fleet: &Fleet, is_lost: impl Fn(NodeId) -> bool) -> Self {
        if fleet.settings().mesh.is_none() {
            return Self::default();
        }
        let mut nodes = BTreeMap::new();
        for hidden in fleet.nodes().filter(|it| it.is_behind_nat()) {
            for other in fleet.nodes().filter(|it| !hidden.can_reach(it)) {
                nodes.extend([hidden, other].map(|it| (it.id, it.clone())));
            }
        }
        let edges =
            nodes.values().filter(|it| it.has_role(NodeRole::Edge)).map(|it| it.id).collect();
        let lost = nodes.keys().copied().filter(|it| is_lost(*it)).collect();
        Self { nodes, lost, edges, ..Self::default() }
    }

    /// As the fleet is.
    pub fn of(fleet: &Fleet, is_lost: impl Fn(NodeId) -> bool) -> Self {
        let mut sites = Self::vacant(fleet, is_lost);
        sites.add_services(fleet, |_| true);
        // A proxy checks every replica of a service that it has a port for, also for a job's sake.
        for port in sites
            .nodes
            .keys()
            .filter(|it| !sites.lost.contains(it))
            .flat_map(|node| fleet.local_ports_on(*node))
        {
            sites.callers.entry(port.service.clone()).or_default().insert(port.node);
        }
        sites
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn add_services(&mut self, fleet: &Fleet, counts: impl Fn(&ServiceName) -> bool) {
        for node in Vec::from_iter(self.nodes.keys().copied()) {
            let is_lost = self.lost.contains(&node);
            let names = fleet.services_on(node).into_iter().filter(|it| counts(it));
            for service in
                names.filter_map(|it| fleet.service(it)).filter(|it| !(is_lost && it.can_move()))
            {
                self.add(&service.spec, node);
            }
        }
    }

    pub fn add(&mut self, spec: &ServiceSpec, node: NodeId) {
        if self.nodes.contains_key(&node) {
            self.homes.entry(spec.name.clone()).or_default().insert(node);
            for used in &spec.run.uses {
                self.callers.entry(used.clone()).or_default().insert(node);
            }
        }
    }

    /// A node that the service could not talk to from `node`, and would have to.
    pub fn out_of_reach(&self, spec: &ServiceSpec, node: NodeId) -> Option<NodeId> {
        let own = self.nodes.get(&node)?;
        let peers = spec.run.uses.iter().chain(spec.run.cluster.then_some(&spec.name));
        let called = peers.filter_map(|it| self.homes.get(it));
        let edges = (!spec.routes.is_empty()).then_some(&self.edges);
        let all = called.chain(self.callers.get(&spec.name)).chain(edges);
        all.flatten()
            .copied()
            .find(|other| self.nodes.get(other).is_some_and(|it| !own.can_reach(it)))
    }
}
