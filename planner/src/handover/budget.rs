//! How many replicas a change may add, and how many it may take away.

use std::collections::{BTreeMap, BTreeSet};

use shared::base::ids::{NodeId, Slot};
use shared::wire::replica::RunState;
use state::records::{Assignment, Phase, Replica, Service};

use super::crowding::Crowding;
use super::pass::Handover;
use super::slots::{Occupants, Slots};

pub(super) struct UpdateBudget {
    /// Slots that may still run a second replica.
    pub surge: usize,
    /// Available replicas that may still be taken away.
    spare: isize,
    is_any_available: bool,
}

impl UpdateBudget {
    pub fn of(handover: &Handover, service: &Service, slots: &Slots) -> Self {
        let Slots { homes, occupants } = slots;
        // A persistent slot can only be replaced by being down for a while.
        let exclusive = |slot: &Occupants| slot.is_exclusive(service) && !slot.outdated.is_empty();
        let replacing =
            occupants.iter().any(|(number, slot)| homes.contains_key(number) && exclusive(slot));
        let unavailable = unavailable(handover, service).max(replacing.into());
        let is_available =
            |slot: &&Occupants| slot.staying().any(|it| handover.facts().is_available(it));
        let available = occupants.values().filter(is_available).count();
        let starved =
            if replacing { starved_count(handover, service, homes, occupants) } else { 0 };
        let doubled = occupants.values().filter(|slot| slot.len() > 1).count();
        Self {
            surge: (service.spec.update.surge as usize).saturating_sub(doubled),
            spare: (available + starved) as isize + unavailable as isize - homes.len() as isize,
            is_any_available: available > 0,
        }
    }
}

/// Whether a replica can go without leaving too few; if so, the budget pays for it.
pub(super) fn may_take(handover: &Handover, replica: &Replica, budget: &mut UpdateBudget) -> bool {
    if handover.step.observed.node(replica.node).lost {
        // Its node may only be cut off, and it the last that serves.
        return budget.is_any_available || !replica.exposed;
    } else if is_last_resort(handover, replica) {
        return last_resorts(handover).any(|other| other.id != replica.id);
    } else if handover.facts().is_out_of_action(replica) {
        return true;
    }
    // One that has not been serving was never counted.
    if replica.phase != Phase::Serving {
        return budget.spare >= 0;
    }
    let allowed = budget.spare > 0;
    budget.spare -= isize::from(allowed);
    allowed
}

/// Empty slots that lack the room which a larger, outdated sibling holds. If they counted as
/// unavailable, that one could never be replaced.
fn starved_count(
    handover: &Handover,
    service: &Service,
    homes: &BTreeMap<Slot, NodeId>,
    slots: &BTreeMap<Slot, Occupants>,
) -> usize {
    let need = service.spec.run.reserve;
    let outdated = slots.values().flat_map(|slot| &slot.outdated);
    let hogged: BTreeSet<_> =
        outdated.filter(|old| !old.reserve.fits_in(need)).map(|old| old.node).collect();
    let empty = homes.iter().filter(|(slot, _)| !slots.contains_key(slot));
    let lacks_room = |node| !Crowding::on(handover.step.fleet, node).will_hold(need);
    empty.filter(|(_, node)| hogged.contains(node) && lacks_room(**node)).count()
}

pub(super) fn unavailable(handover: &Handover, service: &Service) -> u32 {
    let is_full = |slot: &Assignment| {
        !Crowding::on(handover.step.fleet, slot.node).will_hold(service.spec.run.reserve)
    };
    let granted = handover.constraints.unavailable.filter(|_| service.slots.iter().any(is_full));
    granted.unwrap_or(service.spec.update.unavailable)
}

pub(super) fn is_last_resort(handover: &Handover, replica: &Replica) -> bool {
    is_unhealthy(handover, replica) && last_resorts(handover).any(|it| it.id == replica.id)
}

/// Those that fail their checks, and still take the requests since no replica passes.
fn last_resorts<'a>(handover: &'a Handover) -> impl Iterator<Item = &'a Replica> {
    let own = || handover.step.fleet.replicas_of(handover.name);
    let is_needed = !own().any(|it| handover.facts().is_available(it));
    own().filter(move |it| {
        is_needed && it.exposed && it.phase.is_rendered() && is_unhealthy(handover, it)
    })
}

fn is_unhealthy(handover: &Handover, replica: &Replica) -> bool {
    let report = handover.step.observed.replica(replica);
    report.is_some_and(|it| matches!(it.state, RunState::Unhealthy | RunState::Stuck))
}
