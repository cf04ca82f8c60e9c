//! Nodes that an administrator drives by hand.

use planner::wanted::wanted_replicas;
use shared::base::ids::{NodeId, NodeName};
use shared::base::units::Now;
use shared::wire::manual::{HandBack, MissingReplica};
use shared::wire::{Problem, ProblemCode};

use crate::Engine;
use crate::lane::Lane;

impl Engine {
    /// The node's last report has begun or ended its manual mode.
    pub(super) fn note_change_of_hands(&mut self, node: NodeId, now: Now) {
        let name = self.fleet.node_name(node);
        let message = match self.observed.node(node).manual() {
            Some(manual) => format!("{name} is {manual}"),
            None => format!("{name} is out of manual mode"),
        };
        self.fleet.log(now, None, message);
        self.fleet.mark_services_on(node);
        self.arrived.insert(node);
        if let Some(peer) = self.peers.get_mut(&node) {
            [&mut peer.replicas, &mut peer.blobs, &mut peer.proxy]
                .into_iter()
                .for_each(Lane::hurry);
        }
    }

    pub fn hand_back(&self, name: &NodeName) -> Result<HandBack, Problem> {
        let node = self.fleet.existing_node(name)?;
        let view = self.observed.node(node.id);
        let (Some(report), Some(peer), None) =
            (view.report(), self.peers.get(&node.id), &view.silence)
        else {
            let why =
                view.trouble(&node.name).unwrap_or_else(|| format!("{name} has not answered yet"));
            return Err(Problem::new(ProblemCode::Unavailable, why));
        };
        let wanted = wanted_replicas(&self.fleet, node.id);
        let running = report.workloads.replicas.iter().map(|replica| replica.id);
        let stops: Vec<_> =
            running.filter(|id| wanted.iter().all(|wanted| wanted.id != *id)).collect();
        let starts: Vec<_> = (wanted.into_iter())
            .filter(|wanted| report.workloads.replica(wanted.id).is_none())
            .map(|wanted| MissingReplica {
                id: wanted.id,
                service: wanted.service,
                slot: wanted.slot,
            })
            .collect();
        let proxy = view
            .proxy()
            .filter(|_| self.fleet.has_proxy(node))
            .map(|_| self.proxy_diff(node))
            .filter(|diff| diff.applied != Some(diff.wanted));
        let in_step = view.manual().is_none()
            && report.workloads.fence.is_some_and(|taken| taken.covers(peer.wanted))
            && (!self.fleet.has_proxy(node)
                || view.has_loaded(self.planner.rollout.routing.fence_of(node)))
            && stops.is_empty()
            && starts.is_empty();
        Ok(HandBack {
            node: node.name.clone(),
            manual: view.manual().cloned(),
            stops,
            starts,
            proxy,
            in_step,
        })
    }
}
