//! Restarts replicas that are stuck: in place, drained first, and one of a service at a time.

use shared::base::backoff::Backoff;
use shared::base::units::Moment;
use shared::wire::proxy::DrainState;
use shared::wire::replica::RunState;
use state::fleet::disruptions::Disruption;
use state::observed::Condition;
use state::records::{Phase, Replica, Service};

use super::pass::Handover;
use super::{WaitKind, queue};

/// That of a process which is stuck, and which its node has not been told to restart.
fn stuck_pid(handover: &Handover, replica: &Replica) -> Option<u32> {
    let report = handover.step.observed.replica(replica)?;
    let is_stuck =
        report.state == RunState::Stuck && !handover.step.observed.node(replica.node).lost;
    report.pid.filter(|pid| is_stuck && replica.restart_pid != Some(*pid))
}

pub(crate) fn restart_one_stuck(handover: &mut Handover, service: &Service) {
    // Its checks may fail only because what it calls is being replaced.
    if queue::is_queued_caller(handover.step.fleet, service.name()) {
        return;
    }
    let own =
        || handover.step.fleet.replicas_of(service.name()).filter(|it| !it.phase.is_retiring());
    let Some(next) = own().filter(|it| stuck_pid(handover, it).is_some()).min_by_key(|it| it.slot)
    else {
        return;
    };
    let is_present = |it: &&Replica| !handover.step.observed.node(it.node).lost;
    // Until the proxies route to one that has recovered, the stuck one may be all that they have.
    let is_returning = |it: &Replica| {
        it.phase == Phase::Routing && handover.step.observed.condition(it) == Condition::Ready
    };
    if own().filter(is_present).any(|it| it.phase == Phase::Restarting || is_returning(it)) {
        return;
    }
    let is_the_last = !own().any(|it| it.id != next.id && it.phase != Phase::Starting);
    // An operation that is replacing the others has its own deadline, and its own budget.
    let is_leaving = |it: &Replica| matches!(it.phase, Phase::Withdrawn | Phase::Stopping);
    let is_making_way = handover.step.fleet.replicas_of(service.name()).any(is_leaving);
    let is_replacing = handover.constraints.is_replacing;
    if is_replacing && (is_making_way || (is_the_last && service.slots.len() > 1)) {
        return;
    }
    let is_awaited = |it: &&Replica| it.restart_pid.is_some() || (is_the_last && it.id != next.id);
    let unrecovered: Vec<_> = own().filter(is_present).filter(is_awaited).cloned().collect();
    let next = next.clone();
    if let Some(until) = end_of_pause(handover, service, &unrecovered, is_the_last) {
        return handover.wait(&next, WaitKind::Restart { until }, next.node);
    }
    handover.log(&next, "is stuck, so it is drained and restarted");
    handover.enter(next, Phase::Restarting);
}

/// A restart that has not helped points to a cause outside the replicas, so each one doubles
/// the wait for the next. The last replica serves whatever can still be served, so it waits longest.
fn end_of_pause(
    handover: &mut Handover,
    service: &Service,
    unrecovered: &[Replica],
    is_the_last: bool,
) -> Option<Moment> {
    let deadline = service.spec.update.deadline.duration();
    let last = unrecovered.iter().map(|replica| handover.stamp(replica).since).max()?;
    let earlier = if is_the_last { u32::MAX } else { unrecovered.len() as u32 - 1 };
    let until = last + Backoff::new(deadline, 16 * deadline).pause_after(earlier);
    (handover.step.now.moment < until).then_some(until)
}

/// A silent proxy holds it no longer than `drain`: the replica serves nobody well anyway.
pub(crate) fn drain_for_restart(handover: &mut Handover, service: &Service, replica: Replica) {
    let stamp = handover.stamp(&replica);
    let until = stamp.since + queue::restart_drain_of(handover.step.fleet, service);
    let unconfirmed = handover
        .facts()
        .proxy_not_withdrawn(&replica, stamp.fence)
        .or(handover.facts().stale_caller(&replica));
    let undrained = unconfirmed
        .map(|proxy| (proxy, DrainState::StillRouted))
        .or_else(|| handover.facts().proxy_not_drained(&replica));
    if let Some((proxy, drain_state)) = undrained.filter(|_| replica.exposed) {
        if handover.step.now.moment < until {
            return handover.wait(&replica, WaitKind::Drain { drain_state, until }, proxy);
        }
        handover.step.fleet.note_disruption(Disruption::DrainExpired(service.name().clone()));
    }
    // A new leader may not have heard from its node yet.
    let Some(restart_pid) = handover.step.observed.replica(&replica).map(|report| report.pid)
    else {
        return handover.wait(&replica, WaitKind::Recovery, replica.node);
    };
    handover.log(&replica, "restarting");
    handover.enter(Replica { restart_pid, ..replica }, Phase::Starting);
}
