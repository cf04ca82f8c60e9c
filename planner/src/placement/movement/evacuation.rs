//! Finds other nodes for slots that must leave theirs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use shared::api::plan::{Destination, Move};
use state::fleet::Fleet;
use state::records::{Assignment, Service};

use super::move_of;
use crate::placement::{Room, Rule, Shortage};

pub struct Evacuee {
    pub service: Arc<Service>,
    /// In order of slot.
    pub slots: Vec<Assignment>,
}

/// Which slots get the room first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turns {
    /// The largest replicas, which packs best.
    BySize,
    /// One slot of each service in turn, so that short room leaves no service with nothing.
    ByService,
}

/// Both in order of service, then slot.
#[derive(Default)]
pub struct Evacuation {
    pub moves: Vec<Move>,
    pub stuck: Vec<(Arc<Service>, Assignment, Shortage)>,
}

impl Evacuee {
    pub fn of(service: &Arc<Service>, leaves: impl FnMut(&Assignment) -> bool) -> Option<Self> {
        let slots: Vec<_> = service.slots.iter().copied().filter(leaves).collect();
        (!slots.is_empty()).then(|| Self { service: service.clone(), slots })
    }
}

/// The caller has closed the nodes that are being left.
pub fn evacuate(fleet: &Fleet, room: &mut Room, evacuees: &[Evacuee], turns: Turns) -> Evacuation {
    let (mut loads, mut queue) = (Vec::new(), Vec::new());
    for (number, Evacuee { service, slots }) in evacuees.iter().enumerate() {
        let staying = service.slots.iter().filter(|slot| slots.binary_search(slot).is_err());
        loads.push(room.load(&service.spec, staying));
        let (need, remaining) = (service.spec.run.reserve, service.slots.len() - slots.len());
        queue.extend(slots.iter().enumerate().map(|(turn, slot)| {
            let turn = if turns == Turns::ByService { remaining + turn } else { 0 };
            ((turn, Reverse((need.memory, need.cpu)), service.name(), *slot), number)
        }));
    }
    queue.sort_unstable();

    let mut outcome = Evacuation::default();
    for ((.., slot), number) in queue {
        let service = &evacuees[number].service;
        match room.place(&mut loads[number]) {
            Ok(to) => outcome.moves.push(move_of(fleet, room, service, slot, Some(to))),
            Err(shortage) => outcome.stuck.push((service.clone(), slot, shortage)),
        }
    }
    outcome.sorted()
}

/// A slot that has a destination goes there or nowhere. The others are placed as usual.
pub fn evacuate_to(
    fleet: &Fleet,
    room: &mut Room,
    mut evacuees: Vec<Evacuee>,
    destinations: &[Destination],
) -> Evacuation {
    let destinations: BTreeMap<_, _> =
        destinations.iter().map(|it| ((&it.service, it.slot), it.node)).collect();
    let mut pinned = Evacuation::default();
    for Evacuee { service, slots } in &mut evacuees {
        slots.retain(|&slot| {
            let Some(&to) = destinations.get(&(service.name(), slot.slot)) else { return true };
            let is_open = room.space(to).is_some_and(|space| {
                space.eligible && space.is_permitted(&Rule::of(&service.spec))
            });
            let claimed = if is_open {
                room.claim_on(to, service.spec.run.reserve)
            } else {
                Err(Shortage::Closed(fleet.node_name(to)))
            };
            match claimed {
                Ok(()) => pinned.moves.push(move_of(fleet, room, service, slot, Some(to))),
                Err(shortage) => pinned.stuck.push((service.clone(), slot, shortage)),
            }
            false
        });
    }
    let mut outcome = evacuate(fleet, room, &evacuees, Turns::BySize);
    outcome.moves.extend(pinned.moves);
    outcome.stuck.extend(pinned.stuck);
    outcome.sorted()
}

impl Evacuation {
    fn sorted(mut self) -> Self {
        self.moves.sort_by(|a, b| (&a.service, a.slot).cmp(&(&b.service, b.slot)));
        self.stuck.sort_by(|a, b| (a.0.name(), a.1).cmp(&(b.0.name(), b.1)));
        self
    }
}
