//! What starts in the slots that a service has.

use std::collections::BTreeSet;

use rand::Rng;
use shared::base::ids::{OperationId, ReplicaId, Slot};
use shared::haproxy::render::server_id;
use state::observed::Condition;
use state::records::{Assignment, Lifecycle, Phase, Replica, Service, origin_of};

use super::WaitKind;
use super::budget::{UpdateBudget, is_last_resort, may_take, unavailable};
use super::crowding::Crowding;
use super::pass::Handover;
use super::queue::{is_queued_caller, may_stop};
use super::retire::{retire_needless, retire_succeeded};
use super::slots::{Occupants, Slots, is_wanted};
use crate::ports::{self, open_local_ports};

pub(super) fn fill(
    handover: &mut Handover,
    service: &Service,
    slots: Slots,
    budget: &mut UpdateBudget,
) {
    let Slots { homes, mut occupants } = slots;
    let constraints = handover.constraints.clone();
    let canaries: BTreeSet<_> = homes.keys().take(constraints.canary_count.unwrap_or(0)).collect();
    let is_queued = is_queued_caller(handover.step.fleet, service.name());
    let has_canary = constraints.canary_count.is_some();
    let is_replaced_in_place = |(number, slot): (&Slot, &Occupants)| {
        let home = homes.get(number)?;
        slot.outdated.iter().any(|old| old.node == *home && slot.current.is_none()).then_some(*home)
    };
    let replacing_on: BTreeSet<_> = occupants.iter().filter_map(is_replaced_in_place).collect();
    for assignment in homes.iter().map(|(&slot, &node)| Assignment { slot, node }) {
        let mut slot = occupants.remove(&assignment.slot).unwrap_or_default();
        // A replica that restarts with a used service is not out of action, and lends no budget.
        if is_queued && slot.staying().any(|it| it.stale_pid.is_some()) {
            if !slot.outdated.is_empty() {
                handover.progress.slots_to_go += 1;
                handover.wait_in_slot(assignment, WaitKind::Turn);
            }
            continue;
        }
        retire_needless(handover, service, &mut slot);
        let (facts, observed) = (handover.facts(), handover.step.observed);
        let can_return = |it: &&Replica| {
            it.phase == Phase::Withdrawn
                && is_wanted(service, &homes, it)
                && observed.condition(it) == Condition::Ready
        };
        let lost = observed.node(assignment.node).lost;
        let lifecycle = handover.step.fleet.node(assignment.node).map(|node| node.lifecycle);
        let is_moving_in = slot.outdated.iter().all(|old| old.node != assignment.node)
            && slot.outdated.iter().any(|old| !facts.is_out_of_action(old));
        let is_gated = match &slot.current {
            Some(current) => has_canary && facts.is_available(current),
            None => constraints.is_gated || (has_canary && !canaries.contains(&assignment.slot)),
        };
        if is_gated {
            handover.progress.slots_to_go += 1;
            handover.wait_in_slot(assignment, WaitKind::Gate);
        } else if let Some(current) = slot.current.take() {
            if lost {
                handover.wait_in_slot(assignment, WaitKind::Return);
            }
            retire_succeeded(handover, assignment, &current, slot.outdated);
        } else if let Some(withdrawn) = slot.leaving.iter().find(can_return) {
            handover.offer(service, withdrawn.clone());
        } else if lost || lifecycle != Some(Lifecycle::Ready) {
            handover.progress.slots_to_go += 1;
            let is_coming = matches!(lifecycle, Some(Lifecycle::Expected | Lifecycle::Joining));
            handover.wait_in_slot(
                assignment,
                if is_coming { WaitKind::Arrival } else { WaitKind::Node },
            );
        } else if is_moving_in && replacing_on.contains(&assignment.node) {
            // The plan may have given it the room that its siblings there need first.
            handover.progress.slots_to_go += 1;
            handover.wait_in_slot(assignment, WaitKind::Turn);
        } else {
            handover.progress.slots_to_go += 1;
            begin(handover, service, assignment, slot, budget);
        }
    }
}

/// Starts the slot's successor, or makes way for it.
fn begin(
    handover: &mut Handover,
    service: &Service,
    assignment: Assignment,
    slot: Occupants,
    budget: &mut UpdateBudget,
) {
    let observed = handover.step.observed;
    let unready = |replica: &Replica| observed.condition(replica) == Condition::Unready;
    let idle = slot.outdated.iter().all(|old| handover.facts().is_out_of_action(old));
    if handover.constraints.is_paused && !idle {
        return handover.wait_in_slot(assignment, WaitKind::Turn);
    }
    let must_empty = slot.is_exclusive(service) && slot.len() > 0;
    // Replacing a replica that serves nobody spends no budget, unless it is still on its way
    // out: waiting for that is what `surge = 0` asks for.
    let within_budget = !must_empty && ((idle && slot.leaving.is_empty()) || budget.surge > 0);
    // A move does not make a broken service its own concern, or no node could be drained of one.
    let was_failing = handover.constraints.only_moves
        && !slot.outdated.is_empty()
        && slot.outdated.iter().all(unready);
    let operation = handover.constraints.operation.filter(|_| !was_failing);
    let is_planned = handover.constraints.is_planned;
    let (need, crowding) =
        (service.spec.run.reserve, || Crowding::on(handover.step.fleet, assignment.node));
    let may_crowd = within_budget && !is_planned;
    let in_place = slot.staying().find(|old| old.node == assignment.node);
    let growing = in_place.filter(|old| may_crowd && !need.fits_in(old.reserve));
    if growing.is_some_and(|old| crowding().bars_growth(service, old)) {
        return handover.wait_in_slot(assignment, WaitKind::Room);
    }
    let gives_way = may_crowd && in_place.is_none() && crowding().bars_arrival(need);
    if within_budget && !gives_way && start(handover, service, assignment, &slot, operation) {
        budget.surge = budget.surge.saturating_sub(usize::from(slot.len() > 0));
        return;
    }
    handover.wait_in_slot(assignment, if within_budget { WaitKind::Room } else { WaitKind::Turn });
    let is_canary = handover.constraints.canary_count.is_some();
    let may_stop_first = must_empty || (unavailable(handover, service) > 0 && !is_canary);
    for old in slot.outdated {
        let may_go = if is_last_resort(handover, &old) {
            // One at a time, and only if its successor could not start otherwise.
            (may_stop_first || within_budget)
                && handover.replicas().iter().all(|it| {
                    it.phase.is_rendered() || it.phase == Phase::Gone || it.restart_pid.is_some()
                })
                && (may_stop_first || may_take(handover, &old, budget))
        } else {
            (unready(&old) || may_stop_first) && may_take(handover, &old, budget)
        };
        if may_go && may_stop(handover, service, &old) {
            handover.retire(old);
        }
    }
}

/// Returns false if the node has no room for it now.
fn start(
    handover: &mut Handover,
    service: &Service,
    Assignment { slot, node }: Assignment,
    occupants: &Occupants,
    operation: Option<OperationId>,
) -> bool {
    let (fleet, run) = (&*handover.step.fleet, &service.spec.run);
    let reserved = fleet.contents(node).map(|contents| contents.reserved).unwrap_or_default();
    if !fleet.node(node).is_some_and(|node| run.reserve.fits_in(node.host.capacity - reserved)) {
        return false;
    }
    // A plan never asks for this. It keeps a fault elsewhere from costing anyone's data.
    if fleet.data_of(service, slot).any(|volume| volume.purging || volume.node != node) {
        return false;
    }
    if fleet.is_data_lent(service, slot)
        || (!run.borrowed.is_empty() && fleet.node_of_borrowed(run) != Some(node))
        || handover.step.observed.awaits_image_volume(fleet, service, Assignment { slot, node })
        || !open_local_ports(handover.step, handover.rng, node, run)
    {
        return false;
    }
    let Some((port, further_ports)) = ports::of_replica(handover.step, handover.rng, node, run)
    else {
        return false;
    };
    let mut ids = std::iter::repeat_with(|| ReplicaId::from_bits(handover.rng.random()));
    let as_server = |id: ReplicaId| server_id(&id.to_string(), Some(slot));
    let siblings = || occupants.staying().chain(&occupants.leaving);
    let is_free = |id: &ReplicaId| {
        handover.step.fleet.replica(*id).is_none()
            && siblings().all(|other| as_server(other.id) != as_server(*id))
    };
    let Some(id) = ids.find(is_free) else { return false };
    let replica = Replica {
        id,
        service: service.name().clone(),
        slot,
        node,
        port,
        further_ports,
        plane: handover.step.fleet.plane(),
        revision: service.run_revision,
        reserve: run.reserve,
        origin: origin_of(&service.spec),
        phase: Phase::Starting,
        exposed: false,
        internal_only: false,
        failed_starts: 0,
        has_exited: false,
        lost_callers: BTreeSet::new(),
        restart_pid: None,
        stale_pid: None,
        operation,
    };
    handover.log(&replica, "starting");
    handover.step.fleet.set_replica(replica);
    handover.step.fleet.record_volumes(service, slot, node);
    handover.step.fleet.record_borrowed(run, node);
    true
}
