//! The facts that a handover waits for. Each is true only once every proxy concerned has said so.

use shared::base::ids::{NodeId, ServiceName};
use shared::haproxy::names::is_external;
use shared::wire::Fence;
use shared::wire::proxy::DrainState;
use shared::wire::replica::RunState;
use state::fleet::Fleet;
use state::observed::{Condition, NodeView, Observed};
use state::records::{Phase, ProxyServer, Replica, Service};

use crate::proxy::render::backend_name;
use crate::step::Step;

#[derive(Clone, Copy)]
pub struct Facts<'a> {
    fleet: &'a Fleet,
    observed: &'a Observed,
}

impl<'a> Facts<'a> {
    pub fn of(step: &'a Step) -> Self {
        Self { fleet: step.fleet, observed: step.observed }
    }

    fn find_proxy(&self, replica: &Replica, found: impl Fn(&NodeView) -> bool) -> Option<NodeId> {
        self.observed
            .proxies_of(self.fleet, replica)
            .find(|proxy| found(self.observed.node(*proxy)))
    }

    /// A proxy whose live worker does not yet send traffic to the replica.
    pub(crate) fn proxy_not_routing(&self, replica: &Replica, since: Fence) -> Option<NodeId> {
        self.find_proxy(replica, |edge| {
            !edge.has_acknowledged(since) || edge.why_unrouted(replica.id).is_some()
        })
    }

    /// A proxy whose live worker may still send it new requests. A silent one always may.
    pub(crate) fn proxy_not_withdrawn(&self, replica: &Replica, since: Fence) -> Option<NodeId> {
        self.find_proxy(replica, |edge| {
            !edge.has_acknowledged(since)
                || edge.drain_state_of(replica.id) == Some(DrainState::StillRouted)
        })
    }

    /// A proxy that can still reach a replica that it has withdrawn.
    pub(crate) fn proxy_not_drained(&self, replica: &Replica) -> Option<(NodeId, DrainState)> {
        let undrained =
            |edge: NodeId| Some((edge, self.observed.node(edge).drain_state_of(replica.id)?));
        self.observed.proxies_of(self.fleet, replica).find_map(undrained)
    }

    /// A lost node that may only be cut off, and whose callers of the replica still get requests. Its
    /// proxy hears of no withdrawal. Callers that cannot be replaced elsewhere are not worth a wait.
    pub(crate) fn lost_node_calling(&self, replica: &Replica) -> Option<NodeId> {
        let is_lost = |node: &NodeId| self.observed.node(*node).lost;
        let calls = |caller: &Replica| {
            caller.exposed
                && caller.phase.is_wanted_on_node()
                && self.fleet.service(&caller.service).is_some_and(|service| {
                    service.can_move()
                        && service.run_of(caller.revision).uses.contains(&replica.service)
                })
        };
        // One that is itself on a lost node cannot be told to stop.
        let nodes = self.fleet.callers_of(&replica.service).filter(|_| !is_lost(&replica.node));
        nodes.filter(is_lost).find(|node| self.fleet.replicas_on(*node).any(calls))
    }

    /// A node that may still send its calls to the replica's port, whatever has that by then.
    pub(crate) fn stale_caller(&self, replica: &Replica) -> Option<NodeId> {
        let is_out_of_touch = |id: &NodeId| {
            let view = self.observed.node(*id);
            self.fleet.node(*id).is_some() && (!view.answers() || view.report().is_none())
        };
        replica.lost_callers.iter().copied().find(is_out_of_touch)
    }

    fn proxies_of_externals(&self, service: &ServiceName) -> impl Iterator<Item = NodeId> {
        self.fleet.edges().map(|edge| edge.id).chain(self.observed.callers_of(self.fleet, service))
    }

    /// A proxy whose check of a new external server has not passed, and what it has yet to do.
    pub(crate) fn external_not_routed(&self, service: &Service) -> Option<(NodeId, String)> {
        let mut new = ProxyServer::externals(&service.spec, &[]);
        new.retain(|server| service.published_externals.iter().all(|old| old.name != server.name));
        self.proxies_of_externals(service.name()).find_map(|proxy| {
            self.observed.node(proxy).proxy()?.unrouted.iter().find_map(|unrouted| {
                let server = new.iter().find(|server| server.name == unrouted.at.server)?;
                Some((
                    proxy,
                    format!("route {} to {} ({})", service.name(), server.address, unrouted.why),
                ))
            })
        })
    }

    pub(crate) fn external_not_drained(&self, service: &ServiceName) -> Option<NodeId> {
        let backend = backend_name(service);
        self.proxies_of_externals(service).find(|node| {
            let mut lingering =
                self.observed.node(*node).proxy().into_iter().flat_map(|proxy| &proxy.lingering);
            lingering.any(|server| server.at.backend == backend && is_external(&server.at.server))
        })
    }

    pub(crate) fn edge_without(&self, render: Fence) -> Option<NodeId> {
        self.fleet
            .edges()
            .map(|edge| edge.id)
            .find(|edge| !self.observed.node(*edge).has_loaded(render))
    }

    /// Whether its node has taken the order to stop it, and has no process of it left.
    pub(crate) fn has_stopped(&self, replica: &Replica, since: Fence) -> bool {
        self.observed.node(replica.node).report().is_some_and(|report| {
            // Until its data is a volume, nothing would keep the node from being deleted.
            let mut reported =
                report.host.image_volumes.iter().filter(|it| it.replica == replica.id);
            report.workloads.has_dropped(replica.id, since)
                && reported.all(|it| it.is_left || it.problem.is_some())
        })
    }

    /// Whether nothing is lost by stopping it: it is not ready, or its node is lost.
    pub(crate) fn is_out_of_action(&self, replica: &Replica) -> bool {
        self.observed.condition(replica) == Condition::Unready
            || self.observed.node(replica.node).lost
    }

    /// It has been told to stop, and its node is lost. Only a persistent one is worth waiting for.
    pub(crate) fn is_stranded(&self, replica: &Replica) -> bool {
        let service = || self.fleet.service(&replica.service);
        replica.phase == Phase::Stopping
            && self.observed.node(replica.node).lost
            && service().is_none_or(|service| !service.run_of(replica.revision).persistent)
    }

    /// Whether the process that was last ready is gone, if that is known.
    pub(crate) fn has_exited(&self, replica: &Replica) -> Option<bool> {
        if self.observed.node(replica.node).lost {
            return None;
        }
        match self.observed.replica(replica)?.state {
            RunState::Ready | RunState::Unhealthy | RunState::Stuck => Some(false),
            _ => Some(true),
        }
    }

    pub(crate) fn was_killed(&self, replica: &Replica) -> bool {
        self.observed
            .node(replica.node)
            .report()
            .is_some_and(|it| it.workloads.killed.contains(&replica.id))
    }

    /// Over all proxies, once they have withdrawn it.
    pub(crate) fn in_flight_to(&self, replica: &Replica) -> u32 {
        let count = |proxy| match self.observed.node(proxy).drain_state_of(replica.id) {
            Some(DrainState::InFlight { count }) => count,
            Some(DrainState::OldWorker { .. } | DrainState::StillRouted) | None => 0,
        };
        self.observed.proxies_of(self.fleet, replica).map(count).fold(0, u32::saturating_add)
    }

    pub(crate) fn is_healthy(&self, replica: &Replica) -> bool {
        replica.phase == Phase::Serving && self.observed.condition(replica) == Condition::Ready
    }

    /// Whether it can be counted on to take the traffic of a replica that leaves.
    pub(crate) fn is_available(&self, replica: &Replica) -> bool {
        self.is_healthy(replica)
            && self.find_proxy(replica, |edge| edge.why_unrouted(replica.id).is_some()).is_none()
    }
}
