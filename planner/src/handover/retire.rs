//! Which replicas leave the slots that a service no longer has.

use shared::base::ids::Slot;
use state::observed::Condition;
use state::records::{Assignment, Phase, Replica, Service};

use super::WaitKind;
use super::budget::{UpdateBudget, is_last_resort, may_take};
use super::pass::Handover;
use super::queue::may_stop;
use super::slots::{Occupants, Slots};
use crate::ports::node_of_live_user;

/// They go before any other slot is looked at, highest first, since they free room.
pub(super) fn retire_dropped(
    handover: &mut Handover,
    service: &Service,
    slots: &mut Slots,
    budget: &mut UpdateBudget,
) {
    let Slots { homes, occupants } = slots;
    let constraints = handover.constraints.clone();
    // External servers, or another service, that take over its traffic must be there first.
    let hands_on_routes = homes.is_empty()
        && constraints.operation.is_some()
        && !service.leaving
        && service.published != service.spec.routes;
    let user = service.leaving.then(|| node_of_live_user(handover.step, service.name())).flatten();
    let is_relieved = !(service.awaits_externals() || hands_on_routes || user.is_some());
    // Even with no replica left it keeps its local ports, or they could go to another service.
    if let Some(node) = user.filter(|_| homes.is_empty() && occupants.is_empty()) {
        handover.progress.replicas_to_retire += 1;
        handover.wait_in_slot(Assignment { slot: Slot(1), node }, WaitKind::Callers);
    }
    // Global slots are dormant on lost nodes, but what they replace may be all that serves.
    let awaits_nodes = homes.is_empty()
        && service.slots.iter().any(|slot| {
            handover.step.observed.node(slot.node).lost
                && !handover.step.fleet.is_stopped_on(service, slot.node)
        });
    let dropped: Vec<_> = occupants.extract_if(.., |slot, _| !homes.contains_key(slot)).collect();
    for replica in dropped.into_iter().rev().flat_map(|(_, slot)| slot.outdated) {
        let (fleet, place) =
            (&*handover.step.fleet, Assignment { slot: replica.slot, node: replica.node });
        let is_last_resort =
            awaits_nodes && replica.exposed && !fleet.is_stopped_on(service, replica.node);
        if fleet.must_yield_data(service, replica.slot) && !constraints.is_paused {
            handover.retire(replica);
        } else if constraints.is_gated || constraints.canary_count.is_some() {
            handover.wait_in_slot(place, WaitKind::Gate);
        } else if is_relieved
            && !is_last_resort
            && !constraints.is_paused
            && (homes.is_empty() || may_take(handover, &replica, budget))
        {
            if may_stop(handover, service, &replica) {
                handover.retire(replica);
            }
        } else {
            handover.wait_in_slot(place, WaitKind::Cover);
        }
    }
}

/// Outdated replicas of a slot that stays, which have nothing to hand over to its successor.
pub(super) fn retire_needless(handover: &mut Handover, service: &Service, slot: &mut Occupants) {
    for unused in
        slot.outdated.extract_if(.., |old| old.phase == Phase::Starting && old.stale_pid.is_none())
    {
        slot.leaving.push(unused.clone());
        handover.retire(unused);
    }
    if slot.current.is_none() {
        keep_one_outdated(handover, service, slot);
    }
}

/// A roll-back can find a slot in mid-handover, with neither replica wanted. The two would use up
/// the surge that their successor needs.
fn keep_one_outdated(handover: &mut Handover, service: &Service, slot: &mut Occupants) {
    let available = slot.outdated.iter().filter(|old| handover.facts().is_available(old));
    let Some(best) = available.max_by_key(|old| old.revision == service.run_revision) else {
        return;
    };
    let best = best.id;
    for spare in slot.outdated.extract_if(.., |old| old.id != best).collect::<Vec<_>>() {
        slot.leaving.push(spare.clone());
        handover.retire(spare);
    }
}

/// Retires a slot's other replicas once `current` can take their traffic.
pub(super) fn retire_succeeded(
    handover: &mut Handover,
    assignment: Assignment,
    current: &Replica,
    outdated: Vec<Replica>,
) {
    let condition = handover.step.observed.condition(current);
    let arriving = match current.phase {
        Phase::Starting => current.restart_pid.is_none(),
        // After a restart of the coordinator, its node may not have been heard from yet.
        Phase::Routing => !handover.facts().is_out_of_action(current),
        _ => false,
    };
    // A replica that was sick before the operation began is not the operation's to mend.
    let owed = current.operation.is_some() && current.operation == handover.constraints.operation;
    let available = handover.facts().is_available(current);
    let must_end = handover.constraints.must_end;
    let is_spare = |old| {
        handover.facts().is_out_of_action(old) && (must_end || !is_last_resort(handover, old))
    };
    let is_excused = handover.constraints.only_moves
        && current.operation.is_none()
        && outdated.iter().all(is_spare);
    if available || is_excused {
        for old in outdated {
            handover.retire(old);
        }
        return;
    } else if arriving {
        handover.progress.slots_to_go += 1;
    } else if owed || !outdated.is_empty() {
        handover.progress.slots_to_go += 1;
        handover.wait_in_slot(assignment, WaitKind::Cover);
    }
    for old in outdated {
        if condition == Condition::Unready
            && !arriving
            && !handover.facts().is_healthy(&old)
            && !is_last_resort(handover, &old)
        {
            handover.retire(old);
        }
    }
}
