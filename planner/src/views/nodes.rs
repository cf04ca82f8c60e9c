//! Nodes and their proxies, for people.

use shared::api::plan::Mode;
use shared::api::status::{NodeState, NodeStatus, ProxyStatus};
use shared::wire::node::NodeRole;
use state::records::{Admission, Duty, Lifecycle, Node, Phase, Target};

use super::status::View;
use super::upkeep::upkeep_status;

pub(super) fn node_status(view: &View, node: &Node) -> NodeStatus {
    let operation = view.fleet.operation_on(&Target::Node(node.name.clone()));
    let seen = view.observed.node(node.id);
    NodeStatus {
        name: node.name.clone(),
        id: node.id,
        state: match node.lifecycle {
            Lifecycle::Expected | Lifecycle::Joining => NodeState::Joining,
            Lifecycle::Leaving => NodeState::Draining,
            _ if seen.lost => NodeState::Lost,
            _ if node.admission == Admission::Open => NodeState::Ready,
            _ if operation.is_some_and(|operation| operation.mode == Mode::Drain) => {
                NodeState::Draining
            }
            Lifecycle::Ready => NodeState::Cordoned,
        },
        address: node.host.address,
        roles: node.grant.roles.clone(),
        group: node.grant.group.clone(),
        labels: shared::spec::placement::shown_labels(&node.grant.labels),
        capacity: node.host.capacity,
        reserved: view
            .fleet
            .contents(node.id)
            .map(|contents| contents.reserved)
            .unwrap_or_default(),
        replica_count: view.fleet.replicas_on(node.id).filter(|r| r.phase != Phase::Gone).count(),
        agent_version: seen.report().map(|report| report.agent_version.clone()),
        package: seen.report().and_then(|it| it.host.installation.as_ref()?.build().cloned()),
        architecture: seen.report().and_then(|report| report.host.architecture.clone()),
        features: node.features.clone(),
        problem: super::mesh::problem(view.fleet, view.observed, node)
            .or(seen.silence.clone())
            .or(seen.refusal.clone()),
        mesh: super::mesh::status(view.fleet, view.observed, node),
        manual: seen.manual().cloned(),
        upkeep: upkeep_status(view, node),
    }
}

pub(super) fn proxy_status(view: &View, node: &Node) -> ProxyStatus {
    let seen = view.observed.node(node.id);
    let report = seen.proxy().cloned().unwrap_or_default();
    let problem =
        seen.silence.clone().or(report.rejection.map(|r| r.message)).or(report.problem).or(report
            .is_full
            .then(|| "HAProxy is at its limit of connections, so new clients wait".into()));
    ProxyStatus {
        name: node.name.clone(),
        edge: node.has_role(NodeRole::Edge),
        calls: view.fleet.local_ports_on(node.id).map(|port| port.service.clone()).collect(),
        in_sync: seen.has_loaded(view.rollout.routing.fence_of(node)) && problem.is_none(),
        in_service: node.duty == Duty::InService,
        reloads: report.reload_count,
        verdict: report.last_reload_decision.as_ref().map(|it| it.verdict),
        reasons: report.last_reload_decision.map(|it| it.reasons).unwrap_or_default(),
        listeners: report.listeners,
        haproxy_version: report.haproxy_version,
        master_pid: report.master_pid,
        worker_pid: report.basis.worker.map(|worker| worker.pid),
        old_worker_pids: report.old_worker_pids,
        render: report.basis.applied,
        running_render: report.running,
        worker_render: report.basis.worker_ops,
        reload_pending: report.reload_pending,
        drift_count: report.drift_count,
        last_drift: report.last_drift,
        problem,
    }
}
