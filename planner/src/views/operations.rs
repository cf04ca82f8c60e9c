//! How far an operation has come, for people.

use shared::api::status::OperationStatus;
use shared::base::ids::EventId;
use state::records::{Operation, Stage};

use super::status::View;
use super::upkeep::request_waits;
use crate::operations::package;

/// With `after`, it also lists the operation's later events.
pub(super) fn operation_status(
    view: &View,
    operation: &Operation,
    after: Option<EventId>,
) -> OperationStatus {
    let ended = operation.stage == Stage::Ended;
    let services = || operation.services().filter_map(|name| view.fleet.service(name));
    let slot_count =
        services().filter(|service| !service.leaving).map(|s| s.slots.len()).sum::<usize>();
    let to_go = services()
        .filter_map(|s| view.rollout.handovers.progress(s.name()))
        .map(|p| p.slots_to_go)
        .sum();
    let node_waits = request_waits(view, operation);
    let (slot_count, to_go) = if operation.mode.is_upkeep() {
        (operation.targets.len(), node_waits.len())
    } else if let Some((done, all)) = operation.gates.upgrade.as_ref().map(package::progress) {
        (all, all - done)
    } else {
        (slot_count, to_go)
    };
    let events = after.into_iter().flat_map(|after| view.fleet.events_after(after));
    OperationStatus {
        id: operation.id,
        mode: operation.mode,
        plan_id: operation.plan_id,
        targets: operation.subjects(),
        approver: operation.approver.clone(),
        state: operation.state(),
        started_at: operation.started_at,
        ended_at: operation.ended_at,
        done_count: slot_count.saturating_sub(to_go),
        slot_count,
        waits: if ended {
            Vec::new()
        } else if operation.mode.is_upkeep() {
            node_waits.into_iter().take(10).collect()
        } else {
            view.rollout.operation_waits(operation, view.fleet, view.observed)
        },
        failure: operation.failure.clone(),
        cuts: operation.cuts,
        traffic: operation.traffic,
        events: events.filter(|event| event.operation == Some(operation.id)).cloned().collect(),
    }
}
