//! Where a service's slots are to run now, and what is in each.

use std::collections::BTreeMap;

use shared::base::ids::{NodeId, Slot};
use shared::spec::service::Count;
use state::records::{Assignment, Phase, Replica, Service};

use super::pass::Handover;

/// The replicas of one slot that have a process, or are about to.
#[derive(Default)]
pub(super) struct Occupants {
    /// Of the wanted revision, on the wanted node.
    pub current: Option<Replica>,
    pub outdated: Vec<Replica>,
    pub leaving: Vec<Replica>,
}

impl Occupants {
    pub fn len(&self) -> usize {
        usize::from(self.current.is_some()) + self.outdated.len() + self.leaving.len()
    }

    /// Whether it must be empty before a replica starts.
    pub fn is_exclusive(&self, service: &Service) -> bool {
        let mut old = self.outdated.iter().chain(&self.leaving);
        service.spec.run.persistent
            || old.any(|replica| service.run_of(replica.revision).persistent)
    }

    pub fn staying(&self) -> impl Iterator<Item = &Replica> {
        self.current.iter().chain(&self.outdated)
    }
}

fn occupants(
    handover: &Handover,
    service: &Service,
    is_wanted: impl Fn(&Replica) -> bool,
) -> BTreeMap<Slot, Occupants> {
    // A global replica has no other node to go to, so it is left for its own to return.
    let is_parked = |replica: &Replica| {
        service.count == Count::Global
            && handover.step.observed.node(replica.node).lost
            && handover
                .step
                .fleet
                .node(replica.node)
                .is_some_and(|node| !node.admission.stops(service))
            && (replica.phase, replica.revision) == (Phase::Serving, service.run_revision)
            && service.home_of(replica.slot) == Some(replica.node)
    };
    let mut slots = BTreeMap::<Slot, Occupants>::new();
    for replica in handover.replicas() {
        if replica.phase == Phase::Gone
            || handover.facts().is_stranded(&replica)
            || is_parked(&replica)
        {
            continue;
        }
        let slot = slots.entry(replica.slot).or_default();
        if replica.phase.is_retiring() {
            slot.leaving.push(replica);
        } else if is_wanted(&replica) && slot.current.is_none() {
            slot.current = Some(replica);
        } else {
            slot.outdated.push(replica);
        }
    }
    slots
}

pub(super) struct Slots {
    /// Those that are to run.
    pub homes: BTreeMap<Slot, NodeId>,
    pub occupants: BTreeMap<Slot, Occupants>,
}

impl Slots {
    pub fn of(handover: &Handover, service: &Service) -> Self {
        let (fleet, observed) = (&*handover.step.fleet, handover.step.observed);
        let present_home = |slot: &Assignment| {
            let detour = handover.constraints.detours.iter().find(|it| it.slot == slot.slot);
            Some(Assignment { node: detour.map_or(Some(slot.node), |it| it.node)?, ..*slot })
        };
        let awake = service.slots.iter().filter_map(present_home).filter(|slot| {
            !observed.is_dormant(fleet, service, slot.node)
                && !fleet.must_yield_data(service, slot.slot)
        });
        let homes = awake.map(|slot| (slot.slot, slot.node)).collect();
        let occupants = occupants(handover, service, |replica| is_wanted(service, &homes, replica));
        Self { homes, occupants }
    }
}

pub(super) fn is_wanted(
    service: &Service,
    homes: &BTreeMap<Slot, NodeId>,
    replica: &Replica,
) -> bool {
    replica.revision == service.run_revision && homes.get(&replica.slot) == Some(&replica.node)
}
