//! Services and their replicas, for people.

use shared::api::status::{ExternalStatus, ReplicaState, ReplicaStatus, ServiceStatus};
use shared::base::ids::NodeId;
use shared::spec::service::{Count, Limits};
use shared::wire::replica::RunState;
use state::fleet::Fleet;
use state::observed::{Condition, Observed};
use state::records::{Lifecycle, Phase, ProxyServer, Replica, Service};

use super::status::View;
use crate::handover::WaitKind;

/// It is on a lost node, and the service does without it.
pub(super) fn is_written_off(fleet: &Fleet, observed: &Observed, replica: &Replica) -> bool {
    observed.node(replica.node).lost
        && fleet.service(&replica.service).is_some_and(|service| {
            let replaced =
                replica.phase == Phase::Stopping && !service.run_of(replica.revision).persistent;
            replaced || observed.is_dormant(fleet, service, replica.node)
        })
}

/// A shutdown has stopped a slot that has nowhere else to run. Nobody asked for it to be down.
fn is_down_with_host(fleet: &Fleet, service: &Service, node: NodeId) -> bool {
    let absence = fleet.upkeep(node).and_then(|upkeep| upkeep.absence);
    service.count != Count::Global && absence.is_some_and(|it| !it.admission.stops(service))
}

fn service_notes(view: &View, service: &Service) -> Vec<String> {
    const SHOWN: usize = 10;
    let (fleet, name) = (view.fleet, service.name());
    let dormant =
        service.slots.iter().filter(|slot| view.observed.is_dormant(fleet, service, slot.node));
    let dormant = dormant.map(|slot| {
        let (number, node) = (slot.slot, fleet.node_name(slot.node));
        match fleet.node(slot.node) {
            None => format!("{name}/{number} had its data on {node}, which has been removed"),
            Some(host) if host.lifecycle == Lifecycle::Expected => {
                format!("{name}/{number} starts once {node} has joined")
            }
            Some(host) if host.lifecycle == Lifecycle::Leaving => {
                format!("{name}/{number} goes with {node}, which is being deleted")
            }
            Some(_) if is_down_with_host(view.fleet, service, slot.node) => {
                format!("{name}/{number} is down until {node} is back")
            }
            Some(_) if view.observed.node(slot.node).lost => {
                format!("{name}/{number} is not counted while {node} is lost")
            }
            Some(_) => format!("{name}/{number} is stopped until {node} is uncordoned"),
        }
    });
    let shortage =
        view.rollout.handovers.progress(name).and_then(|progress| progress.shortage.as_ref());
    let shortage = shortage.map(|why| format!("a slot cannot move: {why}"));
    let limits = service.spec.run.limits;
    let limited = service.slots.iter().filter(|_| limits != Limits::default());
    let nodes: std::collections::BTreeSet<_> = limited.map(|slot| slot.node).collect();
    let unenforced = nodes.into_iter().flat_map(|node| {
        limits.kinds().filter_map(move |kind| {
            let why = view.observed.node(node).report()?.host.unenforced.get(&kind)?;
            Some(format!("limits.{kind} is not enforced on {}: {why}", fleet.node_name(node)))
        })
    });
    let run = &service.spec.run;
    let callers = service.slots.iter().filter(|_| !run.uses.is_empty() && run.container.is_some());
    let nameless = callers.filter_map(|slot| {
        let why = view.observed.node(slot.node).report()?.host.container_names_problem.as_ref()?;
        Some(format!(
            "on {}, the services that it uses have no host names: {why}",
            fleet.node_name(slot.node)
        ))
    });
    shortage
        .into_iter()
        .chain(nameless.take(1))
        .chain(dormant.take(SHOWN))
        .chain(unenforced.take(SHOWN))
        .collect()
}

pub(super) fn service_status(view: &View, service: &Service) -> ServiceStatus {
    let name = service.name();
    let mut replicas: Vec<_> = view
        .fleet
        .replicas_of(name)
        .filter(|r| !is_written_off(view.fleet, view.observed, r))
        .filter_map(|r| replica_status(view.fleet, view.observed, r))
        .collect();
    replicas.sort_by_key(|replica| (replica.slot, replica.revision));
    let waits =
        view.rollout.handovers.progress(name).into_iter().flat_map(|progress| &progress.waits);
    let waits = waits.filter(|wait| {
        !matches!(
            wait.kind,
            WaitKind::Turn | WaitKind::Gate | WaitKind::Quarantine | WaitKind::Stranded
        )
    });
    ServiceStatus {
        name: name.bare(),
        stored_name: Some(name.clone()),
        unique_name: Some(view.fleet.unique_name(name)),
        project: service.project.clone(),
        revision: service.revision,
        wanted: service
            .slots
            .iter()
            .filter(|slot| {
                !view.observed.is_dormant(view.fleet, service, slot.node)
                    || is_down_with_host(view.fleet, service, slot.node)
            })
            .count(),
        notes: service_notes(view, service),
        routes: service.published.iter().map(ToString::to_string).collect(),
        replicas,
        externals: ProxyServer::externals_in_transit(service)
            .iter()
            .map(|server| external_status(view.fleet, view.observed, server))
            .collect(),
        waits: waits.take(10).map(|wait| wait.describe(name, view.fleet, view.observed)).collect(),
    }
}

fn external_status(fleet: &Fleet, observed: &Observed, server: &ProxyServer) -> ExternalStatus {
    let problem = fleet.edges().find_map(|edge| {
        let mut unrouted = observed.node(edge.id).proxy()?.unrouted.iter();
        unrouted
            .find(|it| it.at.server == server.name)
            .map(|it| format!("on {}, {}", edge.name, it.why))
    });
    ExternalStatus { address: server.address, weight: server.weight, problem }
}

pub(super) fn replica_status(
    fleet: &Fleet,
    observed: &Observed,
    replica: &Replica,
) -> Option<ReplicaStatus> {
    let node = fleet.node(replica.node)?;
    let report = observed.replica(replica);
    let unknown = observed.condition(replica) == Condition::Unknown;
    let is_ready = report.is_some_and(|it| it.state == RunState::Ready);
    let mut proxies = is_ready.then(|| observed.proxies_of(fleet, replica)).into_iter().flatten();
    let unrouted = proxies.find_map(|proxy| {
        let why = observed.node(proxy).why_unrouted(replica.id)?;
        Some(format!("is ready, but {} does not route to it ({why})", fleet.node_name(proxy)))
    });
    let state = match (replica.phase, report.map(|report| report.state)) {
        (Phase::Gone, _) => return None,
        (Phase::Stopping, _) | (_, Some(RunState::Stopping)) => ReplicaState::Stopping,
        (Phase::Withdrawn | Phase::Restarting, _) => ReplicaState::Draining,
        _ if unknown => ReplicaState::Pending,
        (Phase::Serving, Some(RunState::Ready)) if unrouted.is_none() => ReplicaState::Serving,
        (_, Some(RunState::Ready | RunState::Starting | RunState::Launching)) => {
            ReplicaState::Starting
        }
        (_, Some(RunState::Unhealthy | RunState::Stuck)) => ReplicaState::Unhealthy,
        (_, Some(RunState::Failed | RunState::Finished)) => ReplicaState::Failed,
        (_, Some(RunState::AwaitingArtifact | RunState::Unknown) | None) => ReplicaState::Pending,
    };
    let trouble = report.and_then(|report| {
        let present = report.unready.as_ref().filter(|_| state == ReplicaState::Unhealthy);
        present.or(report.last_failure.as_ref()).or(report.unready.as_ref())
    });
    let unheard =
        unknown.then(|| format!("may be running, but there is no report from {}", node.name));
    Some(ReplicaStatus {
        id: replica.id,
        slot: replica.slot,
        node: node.name.clone(),
        revision: replica.revision,
        pid: report.and_then(|report| report.pid),
        state,
        address: replica.listen(node),
        failure_count: report.map_or(0, |report| report.failure_count),
        reason: unheard
            .or(unrouted
                .filter(|_| replica.phase == Phase::Serving && state == ReplicaState::Starting))
            .or(trouble.map(|trouble| trouble.cause.to_string())),
        output: trouble.map(|trouble| trouble.output.clone()).unwrap_or_default(),
    })
}
