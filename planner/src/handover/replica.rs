//! The steps of one replica: into the render, and out of it again.

use shared::api::status::Failure;
use shared::base::text::counted;
use shared::base::units::Period;
use state::fleet::disruptions::Disruption;
use state::observed::{Condition, taken_port};
use state::records::{Phase, Replica, Service};

use super::WaitKind;
use super::pass::{Handover, Stamp};
use super::restart::drain_for_restart;

/// How often a new replica may fail to come up before its operation gives up on the version.
const START_ATTEMPTS: u32 = 3;

pub(super) fn route(
    handover: &mut Handover,
    service: &Service,
    replica: Replica,
    any_healthy: bool,
) {
    let report = handover.step.observed.replica(&replica);
    if let Some(port) = report.and_then(taken_port) {
        handover.log(&replica, format_args!("port {port} is in use, so the slot gets another"));
        return handover.retire(replica);
    }
    let has_exited = handover.facts().has_exited(&replica).filter(|_| replica.phase.is_rendered());
    let mut replica = replica;
    if let Some(has_exited) = has_exited.filter(|it| *it != replica.has_exited) {
        replica.has_exited = has_exited;
        handover.step.fleet.set_replica(replica.clone());
    }
    let is_stale = report.is_some_and(|it| it.pid.is_some() && it.pid == replica.stale_pid);
    if is_stale && replica.phase != Phase::Restarting && replica.drained_stale_pid().is_none() {
        return handover.enter(replica, Phase::Restarting);
    } else if !is_stale && replica.phase == Phase::Serving && replica.stale_pid.take().is_some() {
        handover.step.fleet.set_replica(replica.clone());
    }
    let unlisted = replica.port.is_some()
        && if replica.exposed {
            replica.internal_only && service.has_backend()
        } else {
            handover.step.fleet.is_proxied(service)
        };
    match (replica.phase, handover.step.observed.condition(&replica)) {
        (Phase::Starting, Condition::Ready) => {
            let failed_starts = report.map_or(0, |report| report.failure_count);
            handover.offer(service, Replica { failed_starts, ..replica });
        }
        (Phase::Benched | Phase::Restarting, Condition::Ready) => handover.offer(service, replica),
        (Phase::Restarting, _) => drain_for_restart(handover, service, replica),
        (Phase::Starting, _) if replica.restart_pid.is_some() => {
            handover.wait(&replica, WaitKind::Recovery, replica.node)
        }
        (Phase::Starting, _) => handover.wait(&replica, WaitKind::Ready, replica.node),
        (Phase::Serving | Phase::Routing, _) if unlisted => handover.offer(service, replica),
        // With no healthy sibling it stays enabled, as a last resort, and so that HAProxy's own
        // check can bring it back even if the coordinator is down by then.
        (Phase::Benched, _) if !any_healthy => handover.offer(service, replica),
        (Phase::Routing | Phase::Serving, Condition::Unready) if any_healthy && replica.exposed => {
            let cause = report.and_then(|it| it.unready.as_ref().or(it.last_failure.as_ref()));
            let cause = cause.map_or("is not ready".into(), |trouble| trouble.cause.to_string());
            handover.log(&replica, format_args!("unrouted, because it {cause}"));
            handover.enter(replica, Phase::Benched);
        }
        (Phase::Routing, Condition::Unknown) if !handover.facts().is_out_of_action(&replica) => {
            handover.wait(&replica, WaitKind::Ready, replica.node)
        }
        (Phase::Routing, Condition::Ready) => {
            let since = handover.stamp(&replica).fence;
            match handover.facts().proxy_not_routing(&replica, since) {
                Some(edge) => handover.wait(&replica, WaitKind::Routing, edge),
                None => {
                    handover.log(&replica, "serving");
                    handover.enter(replica, Phase::Serving);
                }
            }
        }
        _ => {}
    }
}

pub(super) fn retire_further(handover: &mut Handover, replica: Replica, drain: Period) {
    if !replica.phase.is_retiring() {
        return handover.retire(replica);
    }
    let stamp = handover.stamp(&replica);
    if replica.phase == Phase::Stopping {
        if !handover.facts().has_stopped(&replica, stamp.fence) {
            let kind = if handover.facts().is_stranded(&replica) {
                WaitKind::Stranded
            } else {
                WaitKind::Stop
            };
            return handover.wait(&replica, kind, replica.node);
        }
        if handover.facts().was_killed(&replica) {
            handover.log(&replica, "killed, because it had not stopped within its `stop_grace`");
            handover.count_cut(&replica, |cuts| cuts.killed_replicas += 1);
        } else {
            handover.log(&replica, "stopped");
        }
        return if replica.exposed {
            handover.enter(replica, Phase::Gone)
        } else {
            handover.forget(&replica)
        };
    }
    let unconfirmed = handover.facts().proxy_not_withdrawn(&replica, stamp.fence);
    let undrained = handover.facts().proxy_not_drained(&replica);
    if replica.phase == Phase::Gone {
        return match unconfirmed
            .or(undrained.map(|(edge, _)| edge))
            .or(handover.facts().stale_caller(&replica))
        {
            Some(edge) => handover.wait(&replica, WaitKind::Quarantine, edge),
            None => handover.forget(&replica),
        };
    }
    if let Some(edge) = unconfirmed {
        return handover.wait(&replica, WaitKind::Withdrawal, edge);
    }
    let withdrawn_at = stamp.withdrawn_at.unwrap_or(handover.step.now.moment);
    let until = withdrawn_at + drain;
    let undrained =
        undrained.map(|(edge, drain_state)| (edge, WaitKind::Drain { drain_state, until }));
    let lost =
        || Some((handover.facts().lost_node_calling(&replica)?, WaitKind::LostCallers { until }));
    let Some((edge, kind)) = undrained.or_else(lost) else {
        let exposed = handover.facts().stale_caller(&replica).is_some();
        return handover.enter(Replica { exposed, ..replica }, Phase::Stopping);
    };
    handover.stamps.insert(replica.id, Stamp { withdrawn_at: Some(withdrawn_at), ..stamp });
    if handover.step.now.moment < until {
        return handover.wait(&replica, kind, edge);
    }
    handover.step.fleet.note_disruption(Disruption::DrainExpired(handover.name.clone()));
    let (edge, count) =
        (handover.step.fleet.node_name(edge), handover.facts().in_flight_to(&replica));
    let loss = match count {
        0 => format!("though {edge} still holds it"),
        count => format!("which cuts {}", counted(count as usize, "connection")),
    };
    handover.log(&replica, format_args!("stopping after {drain} of drain, {loss}"));
    handover.count_cut(&replica, |cuts| cuts.connections = cuts.connections.saturating_add(count));
    handover.enter(replica, Phase::Stopping);
}

pub(super) fn watch_for_failure(handover: &mut Handover, replica: &Replica) {
    let ours = replica.operation.is_some() && replica.operation == handover.constraints.operation;
    let Some(report) = handover.step.observed.replica(replica).filter(|_| ours) else { return };
    let allowed = if replica.phase == Phase::Starting {
        START_ATTEMPTS
    } else {
        replica.failed_starts.saturating_add(1)
    };
    if let Some(trouble) = &report.last_failure
        && report.failure_count >= allowed
        && !replica.phase.is_retiring()
        && taken_port(report).is_none()
    {
        let node = handover.step.fleet.node_name(replica.node);
        let reason = format!("{}/{} on {node} {}", replica.service, replica.slot, trouble.cause);
        handover
            .progress
            .casualty
            .get_or_insert(Failure { output: trouble.output.clone(), ..Failure::because(reason) });
    }
}
