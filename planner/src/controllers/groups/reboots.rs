//! Reboots, one node in the fleet at a time:
//!
//! drained → the group's maintenance command → reboot → healthy → back in service

use rand::Rng;
use shared::api::plan::Intent;
use shared::api::status::Failure;
use shared::api::upkeep::Reason;
use shared::base::ids::{NodeId, OperationId, RebootId, ReplicaId};
use shared::wire::node::RebootProgress;
use state::records::{Admission, Node, Removal, RemovalPhase};

use super::context::{GroupContext, PlanRefusal};
use super::deletions::begin_removal;
use super::removal::wait;
use super::returning::fail;
use super::waits::{FREEZE_TO_END, WHEN_REQUIRED, is_frozen_out, pause_of, window_wait};
use crate::controllers::submit::Growth;
use crate::global_slots::cover_node;
use crate::placement::exemption::fleet_trouble;

pub(super) fn begin_reboot(cx: &mut GroupContext) {
    request_required_reboot(cx);
    let (fleet, observed) = (&*cx.step.fleet, cx.step.observed);
    let mut queue: Vec<_> = fleet
        .active_upkeeps()
        .filter(|upkeep| upkeep.reason() == Some(Reason::Reboot))
        .cloned()
        .collect();
    queue.sort_by_key(|upkeep| {
        (upkeep.request.map(|request| request.operation), upkeep.name.clone())
    });
    let mut current =
        queue.iter().find(|upkeep| upkeep.removal.is_some()).map(|upkeep| upkeep.name.clone());
    let trouble = queue.first().and_then(|_| fleet_trouble(fleet, observed));
    for upkeep in queue.iter().filter(|upkeep| upkeep.removal.is_none()) {
        let Some(request) = upkeep.request else { continue };
        let window = cx.step.fleet.group_spec(&upkeep.group).reboot.window.as_ref();
        let delay = (current.as_ref().map(|name| format!("the reboot of {name}")))
            .or_else(|| pause_of(cx.step.fleet, request))
            .or_else(|| is_frozen_out(cx.step.fleet, Some(request)).then(|| FREEZE_TO_END.into()))
            .or_else(|| window_wait(cx.step.now, window.filter(|_| !request.now)))
            .or_else(|| trouble.as_ref().map(|why| format!("the fleet to recover ({why})")));
        if let Some(delay) = delay {
            cx.queue(upkeep.node, delay);
        } else {
            cx.log(upkeep.node, "is cordoned, to be rebooted");
            begin_removal(
                cx.step.fleet,
                upkeep.node,
                Reason::Reboot,
                RemovalPhase::Ready,
                Vec::new(),
            );
            current = Some(upkeep.name.clone());
        }
    }
}

fn request_required_reboot(cx: &mut GroupContext) {
    let (fleet, observed, now) = (&*cx.step.fleet, cx.step.observed, cx.step.now);
    let groups = fleet.settings().groups.iter().filter(|(name, (_, spec))| {
        spec.reboot.when_required && fleet.group(name).reboots_halted.is_none()
    });
    let nodes = groups.flat_map(|(name, _)| fleet.nodes_in(name));
    let mut due: Vec<_> = nodes
        .filter(|node| {
            observed.node(node.id).report().is_some_and(|report| report.host.reboot_required)
        })
        .cloned()
        .collect();
    due.sort_by(|a, b| a.name.cmp(&b.name));
    for node in due {
        let fleet = &*cx.step.fleet;
        let upkeep = fleet.upkeep_of(&node);
        let is_to_go =
            upkeep.wanted.is_some() && !fleet.group_spec(&upkeep.group).recycle.recommend;
        if upkeep.request.is_some() || upkeep.removal.is_some() || is_to_go {
            continue;
        }
        let is_busy = fleet.active_upkeeps().any(|other| other.reason() == Some(Reason::Reboot));
        let delay = (fleet.is_frozen().then(|| FREEZE_TO_END.into()))
            .or_else(|| is_busy.then(|| "the reboot of another node".into()))
            .or_else(|| {
                upkeep
                    .last_failure
                    .as_ref()
                    .filter(|it| it.applies_at(now.moment))
                    .map(|_| "its back-off to end".into())
            })
            .or_else(|| {
                window_wait(cx.step.now, fleet.group_spec(&upkeep.group).reboot.window.as_ref())
            });
        let intent =
            Intent::Reboot { nodes: vec![node.name.clone()], now: false, stop_persistent: false };
        let delay = delay.or_else(|| {
            cx.carry_out(intent, WHEN_REQUIRED, Growth::Forbidden)
                .err()
                .map(|refusal| format!("a reboot to be possible ({})", refusal.why))
        });
        cx.controller.waits.extend(delay.map(|delay| (node.id, delay)));
    }
}

pub(super) fn begin_maintenance(cx: &mut GroupContext, node: &Node) {
    if cx.step.fleet.group_spec(&node.grant.group).reboot.command.is_empty() {
        return order_reboot(cx, node.id);
    }
    let task = ReplicaId::from_bits(cx.controller.rng.random());
    cx.log(node.id, "is running its maintenance command");
    cx.enter(node.id, RemovalPhase::Maintaining(task));
}

fn order_reboot(cx: &mut GroupContext, id: NodeId) {
    let order = RebootId::from_bits(cx.controller.rng.random());
    cx.log(id, "is rebooting");
    cx.enter(id, RemovalPhase::Rebooting(order));
}

/// What state it is in is not known, so it gets no replica until someone has looked.
fn leave_drained(cx: &mut GroupContext, node: &Node, failure: Failure) {
    let reason = format!(
        "{}; it stays drained until `tidewall node uncordon {}`",
        failure.reason, node.name
    );
    fail(cx, node.id, Failure { reason, ..failure });
}

pub(super) fn await_maintenance(cx: &mut GroupContext, node: &Node, task: ReplicaId) {
    match cx.step.observed.node(node.id).task_outcome(task) {
        None => wait(cx, node, "its maintenance command to finish".into()),
        Some(Ok(())) => order_reboot(cx, node.id),
        Some(Err(end)) => leave_drained(
            cx,
            node,
            Failure {
                reason: format!("the maintenance command on {} {}", node.name, end.reason),
                ..end
            },
        ),
    }
}

pub(super) fn await_reboot(cx: &mut GroupContext, node: &Node, removal: &Removal, order: RebootId) {
    let (view, name) = (cx.step.observed.node(node.id), &node.name);
    let host = view.report().filter(|_| view.answers()).map(|report| &report.host);
    let progress = host.and_then(|host| host.reboot.as_ref()).filter(|(id, _)| *id == order);
    match progress.map(|(_, progress)| progress) {
        None | Some(RebootProgress::Begun) => {
            wait(cx, node, "its host to reboot, and its agent to answer".into())
        }
        Some(RebootProgress::Failed { message }) => {
            leave_drained(cx, node, Failure::because(format!("{name} could not reboot: {message}")))
        }
        Some(RebootProgress::Done)
            if cx.step.fleet.has_proxy(node)
                && !view.has_loaded(cx.rollout.routing.fence_of(node)) =>
        {
            wait(cx, node, "its proxy to be in sync".into())
        }
        Some(RebootProgress::Done) => {
            cx.log(node.id, "has rebooted");
            if removal.admission != Admission::Open {
                cx.step.fleet.set_admission(node.id, removal.admission);
                cover_node(cx.step.fleet, cx.step.observed, node.id, cx.step.now);
                return rejoin_edge(cx, node, removal);
            }
            reopen(
                cx,
                node,
                Intent::Uncordon { nodes: vec![name.clone()] },
                RemovalPhase::Reopening,
            );
        }
    }
}

pub(super) fn rejoin_edge(cx: &mut GroupContext, node: &Node, removal: &Removal) {
    if node.duty == removal.duty {
        end_reboot(cx, node.id)
    } else {
        reopen(
            cx,
            node,
            Intent::ReturnProxy { proxy: node.name.clone() },
            RemovalPhase::RejoiningEdge,
        )
    }
}

fn reopen(
    cx: &mut GroupContext,
    node: &Node,
    intent: Intent,
    phase: fn(OperationId) -> RemovalPhase,
) {
    match cx.carry_out(intent, "reboot", Growth::Forbidden) {
        Ok(Some(operation)) => cx.enter(node.id, phase(operation)),
        Ok(None) => end_reboot(cx, node.id),
        Err(PlanRefusal { why, .. }) => {
            wait(cx, node, format!("its return to be possible ({why})"))
        }
    }
}

pub(super) fn end_reboot(cx: &mut GroupContext, id: NodeId) {
    let Some(upkeep) = cx.step.fleet.upkeep(id).cloned() else { return };
    // It would otherwise be rebooted for ever.
    let is_automatic = cx.step.fleet.group_spec(&upkeep.group).reboot.when_required;
    if is_automatic
        && cx.step.observed.node(id).report().is_some_and(|report| report.host.reboot_required)
    {
        return fail(
            cx,
            id,
            Failure::because(format!(
                "{} is back in service, but still has its reboot-required file",
                upkeep.name
            )),
        );
    }
    cx.log(id, "is back in service");
    cx.end(id);
    cx.step.fleet.edit_upkeep(id, |upkeep| (upkeep.request, upkeep.last_failure) = (None, None));
    cx.step.fleet.edit_group(&upkeep.group, |group| group.reboots_halted = None);
    cx.controller.results.record(cx.step.now.moment, id, Ok(()));
}
