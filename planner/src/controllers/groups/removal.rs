//! The one path out of service:
//!
//! (detached →) cordoned → pre-drain call → proxy out of service → drained → terminated, or rebooted

use std::sync::Arc;

use shared::api::plan::Intent;
use shared::api::status::{Failure, OperationState};
use shared::api::upkeep::Reason;
use shared::base::ids::{NodeId, OperationId};
use state::records::{
    Admission, Duty, Lifecycle, Node, NodeUpkeep, Phase, Removal, RemovalPhase, Replica, Service,
    Standby, Target,
};

use super::context::{Awaited, GroupContext, PlanRefusal};
use super::instance_counts::InstanceCounts;
use super::reboots::{await_maintenance, await_reboot, begin_maintenance, end_reboot, rejoin_edge};
use super::returning::{await_attachment, fail, restore, turn_back};
use super::waits::{ANOTHER_EDGE, FREEZE_TO_END, is_frozen_out, provider_wait};
use crate::controllers::submit::Growth;
use crate::placement::exemption::{Exemption, exemption, minimum};

pub(super) fn advance_removals(cx: &mut GroupContext) {
    let ids: Vec<_> = cx.step.fleet.active_upkeeps().map(|upkeep| upkeep.node).collect();
    for id in ids {
        let Some(upkeep) = cx.step.fleet.upkeep(id).cloned() else { continue };
        let Some(removal) = &upkeep.removal else { continue };
        match cx.step.fleet.node(id).cloned() {
            Some(node) => advance_removal(cx, &node, &upkeep, removal),
            None => advance_without_node(cx, &upkeep, removal),
        }
    }
}

fn advance_removal(cx: &mut GroupContext, node: &Node, upkeep: &NodeUpkeep, removal: &Removal) {
    let id = node.id;
    if removal.phase.can_be_called_off() && !may_go_on(cx, node, removal) {
        return;
    }
    match removal.phase {
        // Recycling moves it on.
        RemovalPhase::Detached => {}
        RemovalPhase::Ready => drain_when_ready(cx, node, upkeep, removal),
        RemovalPhase::LeavingEdge(operation) => {
            after(cx, id, operation, |cx| cx.enter(id, RemovalPhase::Ready))
        }
        RemovalPhase::Draining(operation) => {
            after(cx, id, operation, |cx| finish(cx, node, upkeep))
        }
        RemovalPhase::WritingOff => finish(cx, node, upkeep),
        RemovalPhase::Terminating { .. } => {
            await_provider(cx, upkeep, "to confirm that it is terminated")
        }
        RemovalPhase::Maintaining(task) => await_maintenance(cx, node, task),
        RemovalPhase::Rebooting(order) => await_reboot(cx, node, removal, order),
        RemovalPhase::Reopening(operation) => {
            after(cx, id, operation, |cx| rejoin_edge(cx, node, removal))
        }
        RemovalPhase::RejoiningEdge(operation) => after(cx, id, operation, |cx| end_reboot(cx, id)),
        RemovalPhase::Returning => restore(cx, node, removal),
        RemovalPhase::Reattaching => await_attachment(cx, upkeep),
    }
}

/// Otherwise it has been turned back, or told what to wait for.
fn may_go_on(cx: &mut GroupContext, node: &Node, removal: &Removal) -> bool {
    let (fleet, observed, id) = (&*cx.step.fleet, cx.step.observed, node.id);
    let (view, is_reboot) = (observed.node(id), removal.reason == Reason::Reboot);
    let objection = if is_reboot {
        (removal.duty == Duty::InService && Exemption::is_last_edge(fleet, observed, node))
            .then_some(Exemption::LastEdge)
            .or(view.manual().map(|_| Exemption::Manual))
    } else {
        exemption(fleet, observed, node)
    };
    let request = fleet.upkeep(id).and_then(|upkeep| upkeep.request);
    if objection == Some(Exemption::LastEdge) && node.duty == Duty::InService {
        if removal.phase != RemovalPhase::Detached {
            wait(cx, node, ANOTHER_EDGE.into());
        }
    } else if let Some(why) = objection {
        let verb = if is_reboot { "rebooted" } else { "deleted" };
        fail(cx, id, Failure::because(format!("{} is not {verb} after all: {why}", node.name)));
    } else if removal.reason == Reason::Lost && view.report().is_some() && view.answers() {
        turn_back(cx, id, "answers again, and is kept");
    } else if let Some(cause) = observed.brake.cause() {
        cx.queue(id, format!("the brake to lift ({cause})"));
    } else if is_frozen_out(cx.step.fleet, request) {
        cx.queue(id, FREEZE_TO_END.into());
    } else {
        return true;
    }
    false
}

/// An operator has removed the node. Its instance must not be left behind, half taken out.
fn advance_without_node(cx: &mut GroupContext, upkeep: &NodeUpkeep, removal: &Removal) {
    match removal.phase {
        _ if removal.reason == Reason::Reboot => {
            cx.controller.results.record(
                cx.step.now.moment,
                upkeep.node,
                Err(Failure::because(format!("{} was removed", upkeep.name))),
            );
            cx.end(upkeep.node);
        }
        RemovalPhase::Terminating { .. } => {
            await_provider(cx, upkeep, "to confirm that it is terminated")
        }
        RemovalPhase::Returning | RemovalPhase::Reattaching => {
            cx.enter(upkeep.node, RemovalPhase::Reattaching);
            await_attachment(cx, upkeep);
        }
        RemovalPhase::Detached
        | RemovalPhase::Ready
        | RemovalPhase::LeavingEdge(_)
        | RemovalPhase::Draining(_)
        | RemovalPhase::WritingOff
        | RemovalPhase::Maintaining(_)
        | RemovalPhase::Rebooting(_)
        | RemovalPhase::Reopening(_)
        | RemovalPhase::RejoiningEdge(_) => {
            commit_to_terminate(cx, upkeep.node, upkeep.shrinks_its_group())
        }
    }
}

/// Waits up to the group's deadline, and then fails.
pub(super) fn wait(cx: &mut GroupContext, node: &Node, what: String) {
    let deadline = cx.step.fleet.group_spec(&node.grant.group).deadline;
    if cx.is_overdue(Awaited::Node(node.id), deadline) {
        return fail(
            cx,
            node.id,
            Failure::because(format!(
                "{} gave up after {deadline} of waiting for {what}",
                node.name
            )),
        );
    }
    cx.controller.waits.insert(node.id, what);
}

/// The call is made again until it is confirmed. Only an operation that waits for it gives up.
pub(super) fn await_provider(cx: &mut GroupContext, upkeep: &NodeUpkeep, what: &str) {
    cx.queue(upkeep.node, provider_wait(cx.step.observed, upkeep, what));
}

fn after(
    cx: &mut GroupContext,
    id: NodeId,
    operation: OperationId,
    next: impl FnOnce(&mut GroupContext),
) {
    let (fleet, observed) = (&*cx.step.fleet, cx.step.observed);
    let Some(operation) = fleet.operation(operation) else {
        return fail(cx, id, Failure::because(format!("operation {operation} is no longer known")));
    };
    let (number, mode) = (operation.id, operation.mode);
    match &operation.failure {
        Some(failure) => fail(
            cx,
            id,
            Failure {
                output: failure.output.clone(),
                ..Failure::because(format!(
                    "operation {number} ({mode} {}) failed: {}",
                    fleet.node_name(id),
                    failure.reason
                ))
            },
        ),
        None if operation.state() == OperationState::Succeeded => next(cx),
        None => {
            let detail = cx.rollout.operation_waits(operation, fleet, observed).into_iter().next();
            cx.queue(
                id,
                format!(
                    "operation {number} ({mode}){}",
                    detail.map(|what| format!(", which waits for {what}")).unwrap_or_default()
                ),
            );
        }
    }
}

fn drain_when_ready(cx: &mut GroupContext, node: &Node, upkeep: &NodeUpkeep, removal: &Removal) {
    let (fleet, observed, id) = (&*cx.step.fleet, cx.step.observed, node.id);
    let view = observed.node(id);
    let is_prepared = observed
        .groups
        .get(&upkeep.group)
        .zip(upkeep.instance.as_ref())
        .is_some_and(|(group, instance)| group.prepared.contains(instance));
    let is_draining = |other: &&Arc<NodeUpkeep>| {
        other
            .removal
            .as_ref()
            .is_some_and(|it| !it.is_empty && matches!(it.phase, RemovalPhase::Draining(_)))
    };
    let draining = fleet.active_upkeeps().filter(is_draining).count();
    if removal.reason == Reason::Reboot && super::health_checks::may_replace(observed, upkeep) {
        return wait(
            cx,
            node,
            provider_wait(cx.step.observed, upkeep, "to suspend its health checks"),
        );
    } else if removal.reason != Reason::Reboot && !is_prepared {
        return wait(
            cx,
            node,
            provider_wait(cx.step.observed, upkeep, "to prepare it for its drain"),
        );
    } else if view.lost && removal.reason != Reason::Reboot {
        cx.step.fleet.set_admission(id, Admission::Emptied);
        return cx.enter(id, RemovalPhase::WritingOff);
    } else if view.report().is_none() || !view.answers() {
        return wait(cx, node, "its agent to answer".into());
    } else if let Some(operation) = fleet.operation_on(&Target::Edge(node.name.clone())) {
        // Its duty has turned already, and its traffic may not have ceased.
        return cx.queue(id, format!("operation {} ({}) to end", operation.id, operation.mode));
    } else if !removal.is_empty && draining >= fleet.settings().fleet.removals.draining as usize {
        return cx.queue(id, "its turn to drain".into());
    }
    begin_drain(cx, node, upkeep, removal);
}

fn begin_drain(cx: &mut GroupContext, node: &Node, upkeep: &NodeUpkeep, removal: &Removal) {
    let (fleet, id, name) = (&*cx.step.fleet, node.id, node.name.clone());
    // Scale-down never adds a node, and moves slots only as it simulated.
    let (approver, growth) = match removal.reason {
        Reason::Unneeded | Reason::Lost => ("scale-down", Growth::Forbidden),
        Reason::Reboot => ("reboot", Growth::Allowed),
        Reason::Requested | Reason::Outdated | Reason::TooOld | Reason::TooLate => {
            ("recycle", Growth::Allowed)
        }
    };
    let is_serving = node.duty == Duty::InService && fleet.edges().any(|edge| edge.id == id);
    let stop_persistent = upkeep.request.is_some_and(|request| request.stop_persistent);
    let intent = if is_serving {
        Intent::DrainProxy { proxy: name }
    } else {
        Intent::Drain {
            nodes: vec![name],
            stop_persistent,
            move_volumes: false,
            destinations: removal.moves.clone(),
        }
    };
    match cx.carry_out(intent, approver, growth) {
        Ok(Some(operation)) if is_serving => {
            cx.log(
                id,
                format_args!("is taking its proxy out of service, in operation {operation}"),
            );
            cx.enter(id, RemovalPhase::LeavingEdge(operation));
        }
        Ok(Some(operation)) => {
            cx.log(id, format_args!("is draining, in operation {operation}"));
            let moves = cx.step.fleet.moves_of(operation);
            if removal.reason == Reason::Reboot {
                cx.step.fleet.note_displaced(id, moves.clone());
            }
            cx.step.fleet.edit_upkeep(id, |upkeep| {
                upkeep.removal = upkeep.removal.take().map(|it| Removal { moves, ..it })
            });
            cx.enter(id, RemovalPhase::Draining(operation));
        }
        Ok(None) => finish(cx, node, upkeep),
        Err(PlanRefusal { why, is_passing: true }) => {
            wait(cx, node, format!("another operation to end ({why})"))
        }
        Err(PlanRefusal { why, .. }) => {
            fail(cx, id, Failure::because(format!("{} cannot be drained: {why}", node.name)))
        }
    }
}

/// The last look before a step that cannot be taken back.
fn finish(cx: &mut GroupContext, node: &Node, upkeep: &NodeUpkeep) {
    let (fleet, observed, id) = (&*cx.step.fleet, cx.step.observed, node.id);
    let view = observed.node(id);
    let is_unrouted = |replica: &Replica| {
        !replica.exposed
            || observed
                .proxies_of(fleet, replica)
                .all(|proxy| observed.node(proxy).why_unrouted(replica.id).is_some())
    };
    let is_over = |replica: &Replica| {
        replica.phase == Phase::Gone
            || (view.lost && (replica.phase == Phase::Stopping || is_unrouted(replica)))
    };
    let is_reboot = upkeep.reason() == Some(Reason::Reboot);
    // A slot that a roll-back could bring back counts too.
    let services = fleet.services_on(id).into_iter().filter_map(|name| fleet.service(name));
    let is_here = |service: &Arc<Service>| service.slots.iter().any(|slot| slot.node == id);
    let earlier = |service: &Service| {
        fleet.operation_on_service(service.name())?.previous.services.get(service.name())
    };
    let left = services
        .filter(|service| service.can_move() || (service.has_standby() && !is_reboot))
        .find(|service| is_here(service) || earlier(service).is_some_and(is_here));
    // Slots that fit nowhere can leave a lost node only once a new host has replaced it.
    let has_slots = left.is_some();
    let left = left
        .filter(|_| !view.lost)
        .map(|service| service.name())
        .or_else(|| Some(&fleet.replicas_on(id).find(|replica| !is_over(replica))?.service));
    let is_copying = |it: &Standby| {
        let report =
            observed.standby(it).filter(|_| it.node != id && observed.node(it.node).answers());
        report.is_some_and(|it| it.copy.is_none() && it.problem.is_none())
    };
    let standby = fleet.standbys_on(id).next().filter(|_| !view.lost);
    let standby = standby.map(|it| (it.slot.clone(), fleet.standbys_of(&it.slot).any(is_copying)));
    let volume = fleet.volumes_on(id).next().map(|it| it.id.clone());
    if node.duty == Duty::InService && fleet.edges().any(|edge| edge.id == id) {
        cx.enter(id, RemovalPhase::Ready);
    } else if let Some(service) = left {
        wait(cx, node, format!("{service} to leave it"));
    } else if !view.lost && view.report().is_none_or(|report| !report.workloads.replicas.is_empty())
    {
        wait(cx, node, "its agent to report that no process is left".into());
    } else if is_reboot {
        begin_maintenance(cx, node);
    } else if let Some((slot, is_copying)) = standby {
        let what = format!("another node to have a standby of {slot}");
        // A copy that is under way has no deadline.
        if is_copying { cx.queue(id, what) } else { wait(cx, node, what) }
    } else if let Some(volume) = volume {
        wait(cx, node, format!("its agent to delete {volume}"));
    } else {
        let group = &upkeep.group;
        let Some(inventory) = observed.groups.get(group).and_then(|view| view.inventory.as_ref())
        else {
            return wait(
                cx,
                node,
                provider_wait(cx.step.observed, upkeep, "to list its instances"),
            );
        };
        let size = inventory
            .desired
            .saturating_sub(InstanceCounts::of(fleet, observed, group, inventory).to_shrink);
        commit_to_terminate(
            cx,
            id,
            upkeep.shrinks_its_group() && !has_slots && size > minimum(fleet, observed, group),
        );
    }
}

pub(super) fn commit_to_terminate(cx: &mut GroupContext, id: NodeId, shrink: bool) {
    let fleet = &mut *cx.step.fleet;
    if let Some(node) = fleet.node(id) {
        fleet.set_node(Node {
            lifecycle: Lifecycle::Leaving,
            admission: Admission::Emptied,
            ..Node::clone(node)
        });
    }
    if let Some(group) = fleet
        .upkeep(id)
        .map(|it| it.group.clone())
        .filter(|it| shrink && cx.step.observed.is_balanced(it))
    {
        // The hosts that it is to add are counted from this.
        fleet.edit_group(&group, |group| {
            if let Some(launch) = &mut group.launch {
                launch.size = launch.size.saturating_sub(1);
            }
        });
    }
    // The spare host that an abandoned recycle left may be the very one that goes.
    if let Some(upkeep) = fleet.upkeep(id).filter(|upkeep| shrink && !upkeep.is_replaced) {
        let spared = fleet
            .upkeeps()
            .find(|other| other.group == upkeep.group && other.is_replaced)
            .map(|other| other.node);
        if let Some(other) = spared {
            fleet.edit_upkeep(other, |other| other.is_replaced = false);
        }
    }
    cx.log(id, "runs nothing, and is to be terminated");
    cx.enter(id, RemovalPhase::Terminating { shrink });
    cx.controller.scale_down_at = cx.step.now.moment;
}
