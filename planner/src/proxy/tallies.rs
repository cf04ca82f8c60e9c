//! Which proxies count requests for each running operation, and whose.

use std::collections::{BTreeMap, BTreeSet};

use shared::base::ids::{NodeId, OperationId, ServiceName};
use shared::base::proxy_text::Token;
use shared::wire::node::NodeRole;
use shared::wire::proxy::ProxyReport;
use shared::wire::tally::{Counted, TallyOrder};
use state::fleet::Fleet;
use state::records::{Node, Operation, Stage, Target};

#[derive(Default)]
struct Tally {
    /// What it was worked out from: the count of queued services, and whether the operation is ending.
    basis: Option<(usize, bool)>,
    /// It concerns whatever the edges serve.
    is_for_edges: bool,
    services: BTreeSet<ServiceName>,
    further_backends: BTreeSet<Token>,
    /// Also those that have stopped since.
    proxies: BTreeSet<NodeId>,
}

/// Losing it only loses the counts of a local proxy that has stopped in mid-operation.
#[derive(Default)]
pub struct Tallies(BTreeMap<OperationId, Tally>);

impl Tallies {
    /// Returns the proxies that have a new order.
    pub(super) fn follow(&mut self, fleet: &Fleet) -> BTreeSet<NodeId> {
        self.0.retain(|id, _| fleet.operation(*id).is_some_and(|it| it.stage != Stage::Ended));
        let mut told = BTreeSet::new();
        for operation in fleet.running_operations() {
            let tally = self.0.entry(operation.id).or_default();
            let basis = (operation.queued_services.len(), operation.stage == Stage::Counting);
            if tally.basis.replace(basis) != Some(basis) {
                tally.cover(fleet, operation);
                told.extend(&tally.proxies);
            }
        }
        told
    }

    pub fn proxies_of(&self, operation: OperationId) -> impl Iterator<Item = NodeId> {
        self.0.get(&operation).into_iter().flat_map(|it| &it.proxies).copied()
    }

    /// For an apply. Services that the proxy is counting already are not listed again.
    pub fn orders(&self, fleet: &Fleet, node: &Node, report: &ProxyReport) -> Vec<TallyOrder> {
        let is_edge = node.has_role(NodeRole::Edge);
        let order = |(id, tally): (&OperationId, &Tally)| {
            let known = report.tallies.iter().find(|it| it.operation == *id);
            let add = if is_edge && tally.is_for_edges {
                known.is_none().then_some(Counted::Everything)
            } else if is_edge && known.is_some_and(|it| it.service_count >= tally.services.len()) {
                None
            } else if is_edge {
                Some(Counted::Services(tally.services.iter().cloned().collect()))
            } else {
                let called = fleet.local_ports_on(node.id).map(|port| &port.service);
                let counted = called.filter(|name| tally.services.contains(*name));
                Some(Counted::Services(counted.cloned().collect()))
            };
            let is_concerned = known.is_some()
                || tally.proxies.contains(&node.id)
                || (!is_edge && add != Some(Counted::Services(Vec::new())));
            let is_final = tally.basis.is_some_and(|(_, is_ending)| is_ending);
            let further_backends = tally.further_backends.iter().cloned().collect();
            is_concerned.then_some(TallyOrder { operation: *id, add, is_final, further_backends })
        };
        self.0.iter().filter_map(order).collect()
    }
}

impl Tally {
    fn cover(&mut self, fleet: &Fleet, operation: &Operation) {
        let is_for_edges = |it: &Target| {
            matches!(
                it,
                Target::ProxyTable | Target::Edge(_) | Target::Host(_) | Target::Package(_)
            )
        };
        self.is_for_edges = operation.targets.iter().any(is_for_edges);
        let nodes = operation.targets.iter().filter_map(|target| match target {
            Target::Node(name) => fleet.node_named(name.as_str()),
            _ => None,
        });
        let nodes = nodes.flat_map(|node| fleet.services_on(node.id));
        let names = operation.services().chain(&operation.queued_services).chain(nodes);
        let mut is_routed = self.is_for_edges;
        for service in names.filter_map(|name| fleet.service(name)) {
            is_routed |= service.has_backend();
            self.proxies.extend(fleet.callers_of(service.name()));
            self.further_backends.extend(service.further_backends());
            self.services.insert(service.name().clone());
        }
        self.proxies.extend(fleet.edges().filter(|_| is_routed).map(|edge| edge.id));
    }
}
