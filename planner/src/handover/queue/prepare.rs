//! The steps before a planned stop that would leave requests with no replica.

use std::sync::Arc;
use std::time::Duration;

use shared::base::ids::NodeId;
use shared::base::text::joined;
use shared::haproxy::queue::{Scope, Watch, WatchKind};
use state::records::{QueueStep, Queued, Queueing, Replica, Service};

use super::{is_expected, is_usable, layers, limits, proxies_of};
use crate::handover::JointStop;
use crate::handover::pass::Handover;
use crate::handover::{Wait, WaitKind};

/// For the requests that a released queue has let go, even once `drain` has passed.
const BACKLOG_TIME: Duration = Duration::from_secs(5);
/// A shorter `queue` would leave the proxies no time to answer, so it may run out instead.
const LEAST_LIMIT: Duration = Duration::from_secs(4);

/// Whether the replica can be withdrawn now. If not, this takes the next step towards that.
pub(in crate::handover) fn may_stop(
    handover: &mut Handover,
    service: &Service,
    replica: &Replica,
) -> bool {
    if !needs_queue(handover, service, replica) {
        return true;
    }
    let known = handover.step.fleet.queueing(handover.name).cloned();
    let is_own = |it: &Queueing| it.slot == Some(replica.slot) || !it.party.is_empty();
    let queueing = match known {
        // In a party, the first replica of a pass takes the step for all.
        Some(it) if it.is_preparing() && !it.party.is_empty() && handover.is_stop_prepared => {
            return false;
        }
        Some(it) if is_own(&it) && it.is_preparing() => it,
        Some(it) if is_own(&it) && it.step != QueueStep::Releasing => {
            return true;
        }
        Some(it) if it.step != QueueStep::RunOut => {
            handover.wait(replica, WaitKind::OtherQueue, replica.node);
            return false;
        }
        _ => return !begin(handover, service, replica),
    };
    handover.is_stop_prepared = true;
    let next = match queueing.step {
        // A new leader cannot know how long the proxies have been queueing.
        _ if !handover.queue_clocks.contains_key(handover.name) => Some(QueueStep::Watching),
        QueueStep::Shutting { layer } => await_layer(handover, service, replica, &queueing, layer),
        _ => await_quiet_moment(handover, service, replica, &queueing),
    };
    let Some(step) = next else { return false };
    let mut id = queueing.id;
    if step == QueueStep::Watching {
        handover.queue_clock().since = handover.step.now.moment;
        id = handover.new_queue_id();
    }
    handover.step.fleet.set_queueing(Queueing { id, step, ..queueing });
    step == QueueStep::Down
}

/// The last replica that serves does. So does any whose callers keep connections to its own data.
fn needs_queue(handover: &Handover, service: &Service, replica: &Replica) -> bool {
    let fleet = &*handover.step.fleet;
    let is_last = || {
        service.published_externals.is_empty()
            && !fleet.replicas_of(handover.name).any(|it| it.id != replica.id && is_usable(it))
    };
    let is_pooled = service.run_of(replica.revision).persistent
        && fleet.is_called(handover.name)
        && service.spec.has_plain_tcp();
    is_usable(replica)
        && !handover.step.observed.node(replica.node).lost
        && match handover.constraints.joint_stop {
            Some(JointStop::Leads(_)) => true,
            Some(JointStop::Follows) => false,
            None => is_pooled || is_last(),
        }
}

/// Returns whether the stop has to wait.
fn begin(handover: &mut Handover, service: &Service, replica: &Replica) -> bool {
    let party = match &handover.constraints.joint_stop {
        Some(JointStop::Leads(party)) => party.clone(),
        Some(JointStop::Follows) | None => Default::default(),
    };
    let stopping: Vec<_> = party.iter().chain(party.is_empty().then_some(handover.name)).collect();
    let layers = layers(handover.step.fleet, handover.step.observed, &stopping);
    let queueing = Queueing {
        service: handover.name.clone(),
        id: handover.new_queue_id(),
        slot: Some(replica.slot),
        layers: layers.unwrap_or_default(),
        step: QueueStep::Watching,
        party,
    };
    let fleet = &*handover.step.fleet;
    let is_of_use =
        !queueing.layers.is_empty() || fleet.restarted_with(handover.name).next().is_some();
    if !is_of_use || !is_expected(handover, service, &queueing) {
        return false;
    }
    // Each would wait for requests that the other keeps waiting.
    if queueing.members().any(|name| fleet.planned_queueing_of(name).is_some()) {
        handover.wait(replica, WaitKind::OtherQueue, replica.node);
        return true;
    }
    if let Some(mut operation) = fleet.operation_on_service(handover.name).cloned() {
        Arc::make_mut(&mut operation).queued_services.extend(queueing.members().cloned());
        handover.step.fleet.set_operation(operation);
    }
    handover.queue_clocks.remove(handover.name);
    handover.queue_clock();
    handover.is_stop_prepared = true;
    handover.step.fleet.set_queueing(queueing);
    true
}

enum Holdup {
    Artifact(NodeId),
    /// It has yet to take the order.
    Proxy(NodeId),
    Requests(NodeId, u32),
}

/// A proxy that has not answered comes first.
fn holdup<'a>(
    handover: &Handover,
    members: impl Iterator<Item = &'a Queued>,
    watch: Watch,
) -> Option<Holdup> {
    let (fleet, observed) = (&*handover.step.fleet, handover.step.observed);
    let mut busy = None;
    for Queued { service, scope } in members {
        let calls_wait = *scope == Scope::All && watch.kind == WatchKind::Later;
        for proxy in proxies_of(fleet, observed, service) {
            let activity = observed.node(proxy).activity_of(service, watch);
            let counts = activity.filter(|it| it.calls_wait || !calls_wait).map(|it| it.in_flight);
            match counts.reduce(u32::saturating_add) {
                None => return Some(Holdup::Proxy(proxy)),
                Some(0) => {}
                Some(count) => busy = Some(Holdup::Requests(proxy, count)),
            }
        }
    }
    busy
}

fn wait_for(handover: &mut Handover, replica: &Replica, holdup: Holdup) -> Option<QueueStep> {
    let (kind, on) = match holdup {
        Holdup::Artifact(node) => (WaitKind::Artifact, node),
        Holdup::Proxy(proxy) => (WaitKind::Queueing, proxy),
        Holdup::Requests(proxy, count) => (WaitKind::Quiet { count }, proxy),
    };
    let (slot, home, since) = (replica.slot, replica.node, handover.queue_clock().began);
    handover.progress.waits.push(Wait { slot, replica: Some(replica.id), home, on, kind, since });
    None
}

/// The requests to all of a party get their time here, and no more once they are withdrawn.
fn longest_drain(handover: &Handover, service: &Service, queueing: &Queueing) -> Duration {
    let party = queueing.party.iter().filter_map(|it| handover.step.fleet.service(it));
    party.map(|it| it.spec.drain).fold(service.spec.drain, Ord::max).duration()
}

/// Nothing waits meanwhile. A request that outlasts `drain` is not waited for again.
fn await_quiet_moment(
    handover: &mut Handover,
    service: &Service,
    replica: &Replica,
    queueing: &Queueing,
) -> Option<QueueStep> {
    if let Some(node) = node_without_artifact(handover, service, replica) {
        return wait_for(handover, replica, Holdup::Artifact(node));
    }
    let watch = Watch { id: queueing.id, kind: WatchKind::Earlier };
    let drain = longest_drain(handover, service, queueing);
    let clock = *handover.queue_clock();
    let drain_ends = (clock.began + drain).max(clock.since + drain.min(BACKLOG_TIME));
    match holdup(handover, queueing.layers.iter().flatten(), watch) {
        Some(Holdup::Requests(..)) if handover.has_reached(drain_ends) => {}
        Some(holdup) => return wait_for(handover, replica, holdup),
        None => {}
    }
    handover.queue_clock().since = handover.step.now.moment;
    Some(shut(handover, queueing, 0))
}

fn node_without_artifact(handover: &Handover, service: &Service, old: &Replica) -> Option<NodeId> {
    let (node, digest) = service.upcoming_artifact(old.slot)?;
    let report = handover.step.observed.node(node).report();
    report.is_none_or(|it| !it.workloads.blobs.contains(&digest)).then_some(node)
}

fn shut(handover: &mut Handover, queueing: &Queueing, layer: usize) -> QueueStep {
    let Some(members) = queueing.layers.get(layer) else { return QueueStep::Down };
    let names = joined(members.iter().take(10).map(|it| &it.service), ", ");
    let more = if members.len() > 10 { ", …" } else { "" };
    handover.log_queue(format_args!("queueing the requests to {names}{more}"));
    QueueStep::Shutting { layer }
}

/// Requests in flight get half of the shortest `queue`. The rest is for the stop and the start.
fn await_layer(
    handover: &mut Handover,
    service: &Service,
    replica: &Replica,
    queueing: &Queueing,
    layer: usize,
) -> Option<QueueStep> {
    let limit = limits(handover.step.fleet, queueing).min().unwrap_or_default().max(LEAST_LIMIT);
    let (drain, clock) = (longest_drain(handover, service, queueing), *handover.queue_clock());
    let watch = Watch { id: queueing.id, kind: WatchKind::Later };
    let holdup = holdup(handover, queueing.layers.get(layer).into_iter().flatten(), watch);
    let is_too_late = clock.since + limit * 3 / 4 <= handover.step.now.moment;
    match holdup {
        _ if is_too_late => {}
        None => return Some(shut(handover, queueing, layer + 1)),
        Some(holdup) if !handover.has_reached(clock.since + limit / 2) => {
            return wait_for(handover, replica, holdup);
        }
        Some(Holdup::Requests(..)) if handover.has_reached(clock.began + drain) => {
            return Some(shut(handover, queueing, layer + 1));
        }
        // A proxy that is only a round trip behind gets a little longer.
        Some(holdup @ Holdup::Proxy(_)) if !handover.has_reached(clock.since + limit * 3 / 4) => {
            return wait_for(handover, replica, holdup);
        }
        Some(_) => {}
    }
    handover.log_queue("releasing the queue before it runs out, to try at a quieter moment");
    Some(QueueStep::Watching)
}
