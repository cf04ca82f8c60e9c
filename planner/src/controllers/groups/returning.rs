//! The way back into service, for a node whose removal fails or is called off.

use shared::api::plan::Intent;
use shared::api::status::Failure;
use shared::api::upkeep::Reason;
use shared::base::backoff::Backoff;
use shared::base::ids::NodeId;
use shared::base::units::Period;
use shared::wire::provider::InstanceState;
use state::records::{Duty, LastFailure, Node, NodeUpkeep, Removal, RemovalPhase, Target};

use super::context::{Awaited, GroupContext, PlanRefusal};
use super::instance_counts::InstanceCounts;
use super::launches::{abandon_unless_needed, back_off_group};
use super::waits::provider_wait;
use crate::controllers::submit::Growth;
use crate::global_slots::cover_node;
use crate::step::Step;

const LONGEST_BACK_OFF: Period = Period::seconds(24 * 3600);

pub(super) fn fail(cx: &mut GroupContext, id: NodeId, failure: Failure) {
    let can_return = cx
        .step
        .fleet
        .upkeep(id)
        .and_then(|upkeep| upkeep.phase())
        // A host that has rebooted is sound, and its proxy must not stay out of service.
        .is_some_and(|phase| {
            phase.can_be_called_off() || matches!(phase, RemovalPhase::Reopening(_))
        });
    cx.step.fleet.log(cx.step.now, None, failure.reason.clone());
    if can_return {
        turn_back(cx, id, "returns to service");
    } else {
        cx.end(id);
    }
    cx.controller.results.record(cx.step.now.moment, id, Err(failure));
}

pub(super) fn turn_back(cx: &mut GroupContext, id: NodeId, what: &str) {
    let Some(upkeep) = cx.step.fleet.upkeep(id).cloned() else { return };
    let Some(Removal { phase, is_detached, .. }) = upkeep.removal else { return };
    cx.log(id, what);
    if let RemovalPhase::Draining(operation) | RemovalPhase::LeavingEdge(operation) = phase {
        let running = cx
            .step
            .fleet
            .operation(operation)
            .filter(|it| it.failure.is_none() && !it.state().has_ended());
        if let Some(operation) = running.cloned() {
            cx.rollout.give_up(cx.step, &operation, Failure::because("it was called off"));
        }
    }
    cx.enter(
        id,
        if phase == RemovalPhase::Detached {
            RemovalPhase::Reattaching
        } else {
            RemovalPhase::Returning
        },
    );
    if phase == RemovalPhase::Detached && cx.step.fleet.group(&upkeep.group).launch.is_some() {
        // Whether its replacement stays is known only when the launch has ended.
        cx.step.fleet.edit_group(&upkeep.group, |group| {
            if let Some(launch) = &mut group.launch {
                launch.recalled.extend([id]);
            }
        });
        abandon_unless_needed(cx.step.fleet, &upkeep.group);
    } else {
        cx.step.fleet.edit_upkeep(id, |upkeep| upkeep.is_replaced |= is_detached);
    }
}

pub(super) fn restore(cx: &mut GroupContext, node: &Node, removal: &Removal) {
    let (fleet, id) = (&*cx.step.fleet, node.id);
    let operation_on = |target: fn(_) -> Target| fleet.operation_on(&target(node.name.clone()));
    if let Some(operation) = operation_on(Target::Node).or_else(|| operation_on(Target::Edge)) {
        return cx.queue(id, format!("operation {} ({}) to end", operation.id, operation.mode));
    }
    cx.step.fleet.set_admission(id, removal.admission);
    cover_node(cx.step.fleet, cx.step.observed, id, cx.step.now);
    if node.duty == Duty::OutOfService && removal.duty == Duty::InService {
        if let Err(PlanRefusal { why, .. }) = cx.carry_out(
            Intent::ReturnProxy { proxy: node.name.clone() },
            "upkeep",
            Growth::Forbidden,
        ) {
            cx.queue(id, format!("its proxy to be put back ({why})"));
        }
    } else if removal.is_detached {
        cx.enter(id, RemovalPhase::Reattaching);
    } else {
        cx.end(id);
    }
}

pub(super) fn await_attachment(cx: &mut GroupContext, upkeep: &NodeUpkeep) {
    let view = cx.step.observed.groups.get(&upkeep.group).filter(|view| view.settled().is_some());
    let instance =
        view.zip(upkeep.instance.as_ref()).map(|(view, instance)| view.instance(instance));
    let inventory = view.and_then(|view| view.inventory.as_ref());
    let is_full = inventory.is_some_and(|it| {
        it.is_full()
            && !InstanceCounts::of(cx.step.fleet, cx.step.observed, &upkeep.group, it)
                .will_make_room(&cx.step.fleet.group(&upkeep.group))
    });
    if is_full && instance.flatten().is_some_and(|it| it.state == InstanceState::Detached) {
        cx.log(
            upkeep.node,
            "is in service, and stays detached while its provider's group is at its maximum",
        );
        cx.step.fleet.edit_upkeep(upkeep.node, |upkeep| upkeep.is_replaced = false);
    } else if instance
        .is_none_or(|instance| instance.is_some_and(|it| it.state == InstanceState::Detached))
    {
        let waiting =
            provider_wait(cx.step.observed, upkeep, "to attach it again; it is in service");
        if !cx.is_overdue(
            Awaited::Node(upkeep.node),
            cx.step.fleet.group_spec(&upkeep.group).deadline,
        ) {
            cx.controller.waits.insert(upkeep.node, waiting);
            return;
        }
        // It may never succeed, as when the instance's image is gone, and must not block its group.
        cx.log(upkeep.node, format_args!("stays detached for now, after waiting for {waiting}"));
        back_off_node(cx.step, upkeep, "it could not be attached again".into());
        // It serves on, so a retreat need not keep a host in its place.
        cx.step.fleet.edit_group(&upkeep.group, |group| {
            if let Some(launch) = &mut group.launch {
                launch.size = launch.size.saturating_sub(1);
            }
        });
        cx.step.fleet.edit_upkeep(upkeep.node, |upkeep| upkeep.is_replaced = false);
    }
    cx.step.fleet.edit_upkeep(upkeep.node, |upkeep| upkeep.was_detached = true);
    cx.end(upkeep.node);
}

/// A failure makes its group rest, and its node wait twice as long, and longer each time.
pub(super) fn take_results(cx: &mut GroupContext) {
    let now = cx.step.now.moment;
    let (results, newest) = cx.controller.results.read(now);
    cx.controller.results.clear_up_to(newest);
    for (id, result) in results {
        cx.controller.scale_down_at = now;
        cx.controller.waiting_since.remove(&Awaited::Node(id));
        let Some((upkeep, failure)) = cx.step.fleet.upkeep(id).cloned().zip(result.err()) else {
            continue;
        };
        back_off_node(cx.step, &upkeep, failure.reason.clone());
        // Neither a protected node nor a failed reboot says anything about the group's provider.
        if !upkeep.protected && upkeep.reason() != Some(Reason::Reboot) {
            back_off_group(cx.step, &upkeep.group, failure.reason.clone());
        }
        if let Some(request) = upkeep.request {
            if request.reason == Reason::Reboot {
                cx.step.fleet.edit_group(&upkeep.group, |group| {
                    group.reboots_halted = Some(failure.reason.clone())
                });
            }
            crate::operations::host::call_off(cx.step, request.operation, failure);
        }
    }
}

pub(super) fn back_off_node(step: &mut Step, upkeep: &NodeUpkeep, reason: String) {
    let count = upkeep.last_failure.as_ref().map_or(1, |it| it.count.saturating_add(1));
    let first = step.fleet.group_spec(&upkeep.group).back_off.duration();
    let until =
        step.now.moment + Backoff::new(first, LONGEST_BACK_OFF.duration()).pause_after(count);
    step.fleet.edit_upkeep(upkeep.node, |upkeep| {
        upkeep.last_failure = Some(LastFailure { reason, until, count })
    });
}
