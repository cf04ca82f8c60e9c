//! What would change on a node that an administrator drives by hand, if it were handed back.

use planner::proxy::routing::Routing;
use planner::wanted::wanted_replicas;
use shared::base::ids::NodeName;
use shared::wire::manual::{HandBack, MissingReplica};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::Observed;

use crate::calls::NodeCalls;

pub fn hand_back(
    name: &NodeName,
    fleet: &Fleet,
    observed: &Observed,
    routing: &Routing,
    calls: &NodeCalls,
) -> Result<HandBack, Problem> {
    let node = fleet.existing_node(name)?;
    let view = observed.node(node.id);
    let (Some(report), Some(wanted_fence), None) =
        (view.report(), calls.wanted_fence(node.id), &view.silence)
    else {
        let why =
            view.trouble(&node.name).unwrap_or_else(|| format!("{name} has not answered yet"));
        return Err(Problem::new(ProblemCode::Unavailable, why));
    };
    let wanted = wanted_replicas(fleet, node.id);
    let running = report.workloads.replicas.iter().map(|replica| replica.id);
    let stops: Vec<_> = running.filter(|id| wanted.iter().all(|wanted| wanted.id != *id)).collect();
    let starts: Vec<_> = (wanted.into_iter())
        .filter(|wanted| report.workloads.replica(wanted.id).is_none())
        .map(|wanted| MissingReplica { id: wanted.id, service: wanted.service, slot: wanted.slot })
        .collect();
    let proxy = view
        .proxy()
        .filter(|_| fleet.has_proxy(node))
        .map(|_| calls.proxy_diff(node, fleet, observed, routing))
        .filter(|diff| diff.applied != Some(diff.wanted));
    let in_step = view.manual().is_none()
        && report.workloads.fence.is_some_and(|taken| taken.covers(wanted_fence))
        && (!fleet.has_proxy(node) || view.has_loaded(routing.fence_of(node)))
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
