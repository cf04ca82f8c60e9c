//! The operations of `node recycle` and `node reboot`, which end when their nodes are done.

use std::sync::Arc;

use shared::api::status::Failure;
use shared::api::upkeep::Reason;
use shared::wire::provider::Call;
use state::observed::GroupView;
use state::records::{Admission, NodeUpkeep, Operation, RemovalPhase, Stage, Target};

use super::context::{Awaited, GroupContext};
use super::returning::{back_off_node, turn_back};
use super::waits::is_frozen_out;
use crate::operations::host::call_off;

pub(super) fn advance_requests(cx: &mut GroupContext) {
    let running =
        cx.step.fleet.running_operations().filter(|it| it.mode.is_upkeep() && !it.is_settled());
    for operation in running.cloned().collect::<Vec<_>>() {
        let is_its = |upkeep: &&Arc<NodeUpkeep>| {
            upkeep.request.is_some_and(|request| request.operation == operation.id)
        };
        let pending: Vec<_> = cx.step.fleet.active_upkeeps().filter(is_its).cloned().collect();
        match &operation.failure {
            None if pending.is_empty() => end_request(cx, &operation, None),
            None => watch_request(cx, &operation, &pending),
            Some(failure) => unwind(cx, &operation, failure, &pending),
        }
    }
}

/// It fails once nothing that has a deadline of its own has been under way for the deadline.
fn watch_request(cx: &mut GroupContext, operation: &Operation, pending: &[Arc<NodeUpkeep>]) {
    let (fleet, now) = (&*cx.step.fleet, cx.step.now);
    if let Some(gone) =
        pending.iter().find(|upkeep| upkeep.removal.is_none() && fleet.node(upkeep.node).is_none())
    {
        return call_off(
            cx.step,
            operation.id,
            Failure::because(format!("{} was removed", gone.name)),
        );
    }
    let is_under_way = |upkeep: &Arc<NodeUpkeep>| {
        upkeep.phase().is_some_and(|phase| {
            !matches!(phase, RemovalPhase::Terminating { .. } | RemovalPhase::Reattaching)
        })
    };
    let awaits_its_time = |upkeep: &Arc<NodeUpkeep>| {
        let (spec, is_reboot) =
            (fleet.group_spec(&upkeep.group), upkeep.reason() == Some(Reason::Reboot));
        let window = if is_reboot { &spec.reboot.window } else { &spec.recycle.window };
        let is_closed = upkeep.request.is_some_and(|request| !request.now)
            && window.as_ref().is_some_and(|window| !window.is_open(now.wall));
        let is_in_grace = || {
            fleet
                .nodes_in(&upkeep.group)
                .any(|node| node.is_newer_than(spec.recycle.grace, now.wall))
        };
        upkeep.removal.is_none() && (is_closed || is_in_grace())
    };
    let (subject, deadline) =
        (Awaited::Request(operation.id), fleet.group_spec(&pending[0].group).deadline);
    let is_ahead = |other: &&Arc<NodeUpkeep>| {
        pending.iter().any(|own| own.node == other.node || own.removal.is_none())
    };
    if operation.paused
        || is_frozen_out(cx.step.fleet, pending[0].request)
        || fleet.active_upkeeps().filter(is_ahead).any(is_under_way)
        || pending.iter().all(awaits_its_time)
    {
        cx.controller.waiting_since.remove(&subject);
    } else if cx.is_overdue(subject, deadline) {
        let stuck = pending.iter().find(|upkeep| upkeep.removal.is_some()).unwrap_or(&pending[0]);
        let what = cx.controller.waits.get(&stuck.node).map_or("its turn", String::as_str);
        call_off(
            cx.step,
            operation.id,
            Failure::because(format!(
                "{} gave up after {deadline} of waiting for {what}",
                stuck.name
            )),
        );
    }
}

/// What only waits for the provider goes on without the operation.
fn unwind(
    cx: &mut GroupContext,
    operation: &Operation,
    failure: &Failure,
    pending: &[Arc<NodeUpkeep>],
) {
    let (mut is_busy, mut leftovers) = (false, Vec::new());
    // A call about some other instance may fail without blocking this one.
    let hinders = |view: &GroupView| {
        view.problem.is_some() || view.failures.keys().any(|it| matches!(it, Call::Attach { .. }))
    };
    for upkeep in pending {
        match upkeep.phase() {
            None => {}
            Some(RemovalPhase::Terminating { .. }) => leftovers.push(format!(
                "{} is past the point of return, and its provider has yet to \
                 confirm that it is terminated",
                upkeep.name
            )),
            Some(RemovalPhase::Reattaching)
                if cx.step.observed.groups.get(&upkeep.group).is_none_or(hinders) =>
            {
                leftovers.push(format!(
                    "{} is in service, and its provider has yet to confirm that it \
                     is attached",
                    upkeep.name
                ))
            }
            Some(phase) => {
                is_busy = true;
                if phase.can_be_called_off() {
                    turn_back(cx, upkeep.node, "returns to service");
                    back_off_node(cx.step, upkeep, failure.reason.clone());
                }
            }
        }
    }
    if is_busy {
        return;
    }
    let fleet = &*cx.step.fleet;
    let is_as_it_was = |upkeep: &Arc<NodeUpkeep>| {
        fleet.node(upkeep.node).is_some_and(|node| node.admission != Admission::Emptied)
    };
    let count = operation.targets.iter().filter(|target| matches!(target, Target::Host(_))).count();
    let rolled_back = pending.len() == count && pending.iter().all(is_as_it_was);
    for upkeep in pending {
        cx.step
            .fleet
            .edit_upkeep(upkeep.node, |upkeep| (upkeep.request, upkeep.wanted) = (None, None));
    }
    end_request(cx, operation, Some(Failure { leftovers, rolled_back, ..failure.clone() }));
}

fn end_request(cx: &mut GroupContext, operation: &Operation, failure: Option<Failure>) {
    cx.controller.waiting_since.remove(&Awaited::Request(operation.id));
    let ended = Operation { failure, ..operation.clone() }.at(Stage::Counting, cx.step.now.wall);
    cx.step.fleet.set_operation(ended);
}
